"""Writing a run's model as an export, and making sure that it gives the trainer's scores."""

import dataclasses
import gc
import math
import os
from typing import Any

import numpy as np
import tensorflow as tf

from cctl_tf import files
from cctl_tf.dataset import records
from cctl_tf.dataset.manifest import Manifest
from cctl_tf.errors import UserError
from cctl_tf.features.columns import raw_tensors
from cctl_tf.features.tensors import PADDING
from cctl_tf.report.results import RunResults
from cctl_tf.runs.folder import MODEL, Run, models
from cctl_tf.serving import signatures
from cctl_tf.serving.chosen import Calibrated, Chosen, SourceOnlyIds
from cctl_tf.serving.scoring import DESCRIPTION, Description, Export
from cctl_tf.serving.trained import Trained
from cctl_tf.settings import Serving
from cctl_tf.spec import HELD_OUT, TARGET

# The export must match the checkpoint closely when both run on the CPU in float32. Training may have multiplied in
# TF32 or bfloat16, so its own scores are matched loosely.
_TOLERANCE = 1e-4
_TRAINING_TOLERANCE = 5e-2
_DESCRIBED_ROWS = 20_000  # They give a share to within 1%.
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
)


def chosen_model(run: Run, results: RunResults, serving: Serving, refit: bool) -> Chosen:
    """What the run exports, from before its refit or after."""
    data, settings = run.data(refit), models(run.settings())

    def load(name: str) -> Calibrated:
        trained = Trained(data, settings[name], run.checkpoints(name, refit), profiles=serving.histories)
        return Calibrated(trained, results.calibrations(name, refit))

    if results.keeps_source_ids:
        source_only = SourceOnlyIds(data, settings[MODEL], run.checkpoints(MODEL, refit))
        if source_only.tables:  # After a refit the target may know them all.
            return Chosen(load(results.exported), load(MODEL), source_only)
    return Chosen(load(results.exported))


def write(run: Run, results: RunResults, serving: Serving, folder: str) -> None:
    data = run.data(refit := bool(results.refit))
    reference = np.array(run.checkpoints(results.exported, refit).finished().reference_logits)
    rows = as_served(records.take(data.steering_rows(), np.arange(len(reference))), data.manifest, serving)
    with tf.device("CPU"):
        chosen = chosen_model(run, results, serving, refit)
        signatures.save(chosen, serving.histories, folder)
        files.write_json(os.path.join(folder, DESCRIPTION), _describe(run, results, data.manifest))
        expected, calibration = chosen(rows), chosen.main.calibrations[0]
        drift = np.abs(calibration(chosen.main.model(rows)[:, 0]) - calibration(reference)).max() * serving.histories
        del chosen
        gc.collect()
        raw = raw_tensors(data.raw_rows("valid", rows["row"]), data.manifest.columns[TARGET].inputs)
        gap = np.abs(Export(folder)(raw) - expected).max()
    if not (gap <= _TOLERANCE and drift <= _TRAINING_TOLERANCE):
        raise UserError(f"the export's scores differ from the trainer's by {max(gap, drift):.2g}, so it was not kept")


def _describe(run: Run, results: RunResults, manifest: Manifest) -> Description:
    columns, training, flags = manifest.columns[TARGET], run.data().manifest.splits[TARGET], manifest.origin.flags
    rows = run.data().sample(TARGET, _DESCRIBED_ROWS)
    cells = {feature.name: columns.read(rows, feature.name) for feature in columns.inputs}
    return Description(
        [feature.to_dict() for feature in columns.inputs],
        columns.id_names,
        {flag: getattr(flags, flag) for flag in _KEPT_FLAGS},
        run.digest(),
        {name: label["valid_auc"] for name, label in results.labels.items()}
        or {manifest.task.labels[0]: results.valid_auc},
        [training.rows * training.rate, training.rows * (1 - training.rate)],
        dataclasses.asdict(manifest.trained_on),
        {name: _least_aucs(label["models"][results.exported]) for name, label in results.labels.items()},
        manifest.thresholds[TARGET],
        {feature.name: float(feature.is_blank(cells[feature.name]).mean()) for feature in columns.inputs},
        {name: float(np.bincount(cells[name][:, 0]).max() / len(cells[name])) for name in columns.id_names.values()},
    )


def _least_aucs(figures: dict[str, Any]) -> dict[str, float]:
    """From one model's figures. An AUC's variance is at most about 1 / (12 · the rows of the rarer class)."""
    least = {}
    for split in filter(figures.get, HELD_OUT):
        if "clicks" in (own := figures[split]):  # Format 2 lacks them.
            rarer = min(own["clicks"], own["rows"] - own["clicks"])
            least[split] = max(own["auc"] - 2 / math.sqrt(12 * rarer), 0.5) if rarer else 0.5
    return least


def as_served(rows: records.Batch, manifest: Manifest, serving: Serving) -> records.Batch:
    """Blanks the histories of records, if the export goes without them."""
    for feature in manifest.columns[TARGET]:
        if feature.derived and not serving.histories:
            manifest.columns[TARGET].read(rows, feature.name)[:] = PADDING
    return rows
