"""test-scores.parquet: the test rows under the user's column names, with their scores."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cctl_tf import files
from cctl_tf.dataset import outcomes
from cctl_tf.dataset.manifest import Manifest
from cctl_tf.features.columns import raw_tensors
from cctl_tf.io import times
from cctl_tf.runs.folder import Run
from cctl_tf.serving.scoring import Export
from cctl_tf.serving.signatures import score_names
from cctl_tf.spec import TARGET, fold_name

_BATCH_ROWS = 2**16  # Rows that are read and scored at once, which bounds the model's memory.
_MICROSECONDS_PER_SECOND = 1e6


def write(run: Run, scores: np.ndarray, refitted: str | None) -> None:
    """Writes the file into the run's folder.

    Args:
        scores: The test rows' scores, [rows, labels], from before any refit.
        refitted: The folder of the export, if it has been refitted since. Its scores are then the ones written, and
            the first label's earlier ones go under "score_before_refit".
    """
    data = run.data()
    export = Export(refitted) if refitted else None
    names = score_names(data.manifest.task.labels)
    parts = []
    start = 0
    with files.local_copy(data.held_out_path("test")) as path, open(path, "rb") as file:
        for rows in pq.ParquetFile(file).iter_batches(_BATCH_ROWS):
            held_out_scores = scores[start : start + len(rows)].astype(np.float32)
            start += len(rows)
            served_scores = export(raw_tensors(rows, export.inputs)) if export else held_out_scores
            added = dict(zip(names, served_scores.T, strict=True))
            if export:
                added["score_before_refit"] = held_out_scores[:, 0]
            columns = {
                f"input_{name}" if fold_name(name) in added else name: cells
                for name, cells in _under_logged_names(rows, data.manifest).items()
            }
            parts.append(pa.table(columns | added))
    with files.replacing(run.path("test-scores.parquet")) as partial, open(partial, "wb") as file:
        pq.write_table(pa.concat_tables(parts), file)


def _under_logged_names(rows: pa.RecordBatch, manifest: Manifest) -> dict[str, pa.Array]:
    """Returns staged rows' columns under their names in the logs, with booleans as 0 or 1 and dates as timestamps."""
    staged_names = _staged_names(manifest, rows.schema.names)
    columns = {}
    for name, staged_name in staged_names.items():
        cells = rows[staged_name]
        columns[name] = cells.cast(pa.int8()) if cells.type == pa.bool_() else cells
    time = manifest.task.time
    if staged_names.get(time) == "time" and times.is_date(manifest.source_cut or pc.max(rows["time"]).as_py()):
        microseconds = pc.round(pc.multiply(rows["time"], _MICROSECONDS_PER_SECOND)).cast(pa.int64())
        columns[time] = microseconds.cast(pa.timestamp("us", "UTC"))
    return columns


def _staged_names(manifest: Manifest, available: list[str]) -> dict[str, str]:
    """Maps each column's name in the logs to its staged one: the features first, and then the task's other columns.

    A label that was made from a rating maps to that rating, if it is among the `available` staged columns.
    """
    task = manifest.task
    features = {feature.name: feature.staged for feature in manifest.columns[TARGET].logged}
    others = {name: outcomes.slice_name(name) for name in task.slices}
    others |= {task.time: "time", task.weight: "weight", task.group: "group", task.baseline: "baseline"}
    labels = outcomes.label_names(len(task.labels))
    ratings = outcomes.rating_names(len(task.labels))
    for name, label, rating, threshold in zip(task.labels, labels, ratings, manifest.thresholds[TARGET], strict=True):
        others[name] = rating if threshold is not None and rating in available else label
    feature_names = set(map(fold_name, features))
    return features | {name: staged for name, staged in others.items() if name and fold_name(name) not in feature_names}
