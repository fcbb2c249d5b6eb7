"""Writing a run's model as an export, and making sure that it gives the trainer's scores."""

import dataclasses
import gc
import math
import os
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from cctl_tf import files
from cctl_tf.dataset import records
from cctl_tf.dataset.manifest import Manifest
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.errors import UserError
from cctl_tf.features.columns import raw_tensors
from cctl_tf.features.tensors import PADDING
from cctl_tf.report.results import RunResults
from cctl_tf.runs.findings import Shares
from cctl_tf.runs.folder import MODEL, Run, Stage, models
from cctl_tf.serving import retrieval, signatures
from cctl_tf.serving.chosen import Calibrated, Chosen, SourceOnlyIds
from cctl_tf.serving.contents import Contents
from cctl_tf.serving.scoring import DESCRIPTION, Description, Export
from cctl_tf.serving.trained import Trained
from cctl_tf.settings import Serving
from cctl_tf.spec import HELD_OUT, TARGET, quote_name
from cctl_tf.statistics.arrays import evenly
from cctl_tf.storage.replayed import Replayed

# The export must match the checkpoint closely when both run on the CPU in float32. Training may have multiplied in
# TF32 or bfloat16, so its own scores are matched loosely.
_TOLERANCE = 1e-4
_TRAINING_TOLERANCE = 5e-2
_CHECKED_ROWS = 256
_UPDATE_ANCHORS = 16  # Each scores hundreds of items, and an update must be quick.
_DESCRIBED_ROWS = 100_000  # They give a share to within 1%, even if only a tenth of them are new.
_STANDARD_ERRORS = 2  # An export is trusted to reach its held-out AUC less this many.
# The flags of `Logs` that an export records, so that new rows can be read as its training rows were.
_KEPT_FLAGS = (
    "label",
    "label_threshold",
    "weight",
    "time",
    "group",
    "list_separator",
    "negative_rate",
    "domain_column",
    "target_values",
    "events",
    "positive",
    "impressions",
)


def chosen_model(run: Run, results: RunResults, serving: Serving, stage: Stage) -> Chosen:
    """Loads the calibrated model that the run exports, as it is at some stage."""
    settings = models(run.settings())

    def load(name: str) -> Calibrated:
        trained = Trained(stage.data, settings[name], stage.checkpoints(name), profiles=serving.histories)
        return Calibrated(trained, results.calibrations(name, stage.refitted))

    if results.keeps_source_ids:
        source_only = SourceOnlyIds(stage.data, settings[MODEL], stage.checkpoints(MODEL))
        if source_only.tables:  # After a refit the target may know them all.
            return Chosen(load(results.exported), load(MODEL), source_only)
    return Chosen(load(results.exported))


def write(run: Run, results: RunResults, serving: Serving, stage: Stage, folder: str) -> None:
    """Writes the export to `folder`, and raises if its scores of some validation rows are not the trainer's.

    Two things are compared: the checkpoint's scores with those recorded in training, and the export's scores of the
    raw rows with the checkpoint's scores of the prepared ones. An update's data has no validation rows.
    """
    if stage.update:
        write_update(run, results, serving, stage, None, folder)
        return
    data = stage.data
    checkpoints = stage.checkpoints(results.exported)
    training_logits = np.array(checkpoints.finished().reference_logits)  # There are none after counting alone.
    rows = records.take(data.steering_rows(), slice(len(training_logits) or _CHECKED_ROWS))
    replayed_rows = Replayed(data, checkpoints)(rows, "valid")
    rows = as_served(rows, data.manifest, serving)
    with tf.device("CPU"):
        chosen = chosen_model(run, results, serving, stage)
        signatures.save(Contents(chosen, serving.histories, _anchors(run, retrieval.ANCHORS)), folder)
        files.write_json(os.path.join(folder, DESCRIPTION), _describe(run, results, serving, stage))
        checkpoint_scores = chosen(rows)
        training_gap = 0.0
        if len(training_logits):
            calibration = chosen.main.calibrations[0]
            logits = chosen.main.model(replayed_rows)[:, 0]
            training_gap = np.abs(calibration(logits) - calibration(training_logits)).max()
        if not serving.histories and np.isfinite(training_gap):
            training_gap = 0.0  # Training scored these rows with their histories, so a difference is expected.
        del chosen  # So that the model is not in memory twice when the export is loaded.
        gc.collect()
        raw = raw_tensors(data.raw_rows("valid", rows["row"]), data.manifest.columns[TARGET].inputs)
        export_gap = np.abs(Export(folder)(raw) - checkpoint_scores).max()
    if not (export_gap <= _TOLERANCE and training_gap <= _TRAINING_TOLERANCE):  # A NaN fails too.
        gap = max(export_gap, training_gap)
        raise UserError(f"the export's scores differ from the trainer's by {gap:.2g}, so it was not kept")


def write_update(
    run: Run, results: RunResults, serving: Serving, stage: Stage, previous: str | None, folder: str
) -> None:
    """Writes an update's export. If it has the graph of the `previous` one, only its variables are new."""
    with tf.device("CPU"):
        chosen = chosen_model(run, results, serving, stage)
        contents = Contents(chosen, serving.histories, _anchors(run, _UPDATE_ANCHORS), is_quick=True)
        graph = contents.graph_digest()
        before = Description.read(previous) if previous else None
        if previous and before and before.graph == graph:
            contents.save_with_graph_of(previous, folder)
        else:
            signatures.save(contents.with_traces(), folder)
    description = before if before and before.update else _describe(run, results, serving, stage)
    trained_on = dataclasses.asdict(stage.data.manifest.trained_on)
    description = dataclasses.replace(description, update=stage.update, graph=graph, trained_on=trained_on)
    files.write_json(os.path.join(folder, DESCRIPTION), description)


def _anchors(run: Run, count: int) -> pa.Table:
    """Staged validation rows, whose users stand for all when a large catalogue is indexed."""
    data = run.data()
    return data.raw_rows("valid", evenly(data.manifest.splits["valid"].rows, count))


def _describe(run: Run, results: RunResults, serving: Serving, stage: Stage) -> Description:
    """Returns what is stored beside an export: how to read its inputs, and figures that later runs are checked by."""
    manifest = stage.data.manifest
    columns = manifest.columns[TARGET]
    training = run.data().manifest.splits[TARGET]
    shares = Shares.of(columns, _own_training_rows(run.data()))

    inputs = [feature.to_dict() for feature in columns.inputs]
    flags = {flag: getattr(manifest.origin.flags, flag) for flag in _KEPT_FLAGS}
    flags["label"] = flags["label"] or quote_name(manifest.task.labels[0])
    valid_aucs: dict[str, float | None] = {name: label["valid_auc"] for name, label in results.labels.items()}
    if not valid_aucs:
        valid_aucs = {manifest.task.labels[0]: results.valid_auc}
    class_counts = [training.rows * training.rate, training.rows * (1 - training.rate)]
    least_aucs = {name: _least_aucs(label["models"][results.exported]) for name, label in results.labels.items()}
    return Description(
        columns=inputs,
        ids=columns.id_names,
        logs=flags,
        run=run.digest(),
        valid_aucs=valid_aucs,
        counts=class_counts,
        trained_on=dataclasses.asdict(manifest.trained_on),
        least_aucs=least_aucs,
        thresholds=manifest.thresholds[TARGET],
        blank_shares=dict(shares.blank),
        top_shares=dict(shares.top),
        click_rows=(TARGET if manifest.has_target else "0") in manifest.click_rows,
        histories=serving.histories,
    )


def _own_training_rows(data: Prepared) -> records.Batch:
    """A sample of the target's training rows, without those that a warm start has only counted again."""
    sample = data.sample(TARGET, _DESCRIBED_ROWS)
    is_new = data.is_new(sample)
    return records.take(sample, is_new) if is_new.any() else sample


def _least_aucs(figures: dict[str, Any]) -> dict[str, float]:
    """Returns a lower confidence bound, of 0.5 at least, on one model's AUC on each held-out split.

    An AUC's variance is at most about 1 / (12 · the rows of the rarer class).
    """
    bounds = {}
    for split in HELD_OUT:
        split_figures = figures.get(split)
        if not split_figures:
            continue
        rarer_rows = min(split_figures["clicks"], split_figures["rows"] - split_figures["clicks"])
        if rarer_rows:
            margin = _STANDARD_ERRORS / math.sqrt(12 * rarer_rows)
            bounds[split] = max(split_figures["auc"] - margin, 0.5)
        else:
            bounds[split] = 0.5
    return bounds


def as_served(rows: records.Batch, manifest: Manifest, serving: Serving) -> records.Batch:
    """Blanks the histories of records in place, if the export goes without them, and returns the records."""
    for feature in manifest.columns[TARGET]:
        if feature.derived and not serving.histories:
            manifest.columns[TARGET].read(rows, feature.name)[:] = PADDING
    return rows
