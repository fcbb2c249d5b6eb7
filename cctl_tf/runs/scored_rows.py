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

_BATCH_ROWS = 2**16


def write(run: Run, scores: np.ndarray, refitted: str | None) -> None:
    """Takes the test rows' scores, [rows, labels], and the folder of an export that has been refitted since."""
    data, export, start = run.data(), Export(refitted) if refitted else None, 0
    names, parts = score_names(data.manifest.task.labels), []
    with files.local_copy(data.held_out_path("test")) as path, open(path, "rb") as file:
        for rows in pq.ParquetFile(file).iter_batches(_BATCH_ROWS):
            own, start = scores[start : start + len(rows)].astype(np.float32), start + len(rows)
            added = dict(zip(names, (export(raw_tensors(rows, export.inputs)) if export else own).T, strict=True))
            added |= {"score_before_refit": own[:, 0]} if export else {}
            columns = {
                f"input_{name}" if fold_name(name) in added else name: cells
                for name, cells in _named(rows, data.manifest).items()
            }
            parts.append(pa.table(columns | added))
    with files.replacing(run.path("test-scores.parquet")) as partial, open(partial, "wb") as file:
        pq.write_table(pa.concat_tables(parts), file)


def _named(rows: pa.RecordBatch, manifest: Manifest) -> dict[str, pa.Array]:
    task = manifest.task
    staged = {feature.name: feature.staged for feature in manifest.columns[TARGET].logged}
    others = {task.time: "time", task.weight: "weight", task.group: "group", task.baseline: "baseline"}
    labels, ratings = outcomes.label_names(len(task.labels)), outcomes.rating_names(len(task.labels))
    for name, label, rating, threshold in zip(task.labels, labels, ratings, manifest.thresholds[TARGET], strict=True):
        others[name] = rating if threshold is not None and rating in rows.schema.names else label
    others = {name: outcomes.slice_name(name) for name in task.slices} | others
    taken = set(map(fold_name, staged))
    staged |= {name: column for name, column in others.items() if name and fold_name(name) not in taken}
    found = {
        name: rows[column].cast(pa.int8()) if rows[column].type == pa.bool_() else rows[column]
        for name, column in staged.items()
    }
    if staged.get(task.time) == "time" and times.is_date(manifest.source_cut or 0):
        found[task.time] = pc.round(pc.multiply(rows["time"], 1e6)).cast(pa.int64()).cast(pa.timestamp("us", "UTC"))
    return found
