"""Writing a run's model as an export, and making sure that it gives the trainer's scores."""

import dataclasses
import gc
import os

import numpy as np
import tensorflow as tf

from cctl_tf import files
from cctl_tf.dataset import records
from cctl_tf.dataset.manifest import Manifest
from cctl_tf.errors import UserError
from cctl_tf.features.columns import raw_tensors
from cctl_tf.features.tensors import PADDING
from cctl_tf.report.results import RunResults
from cctl_tf.runs.folder import Run, models
from cctl_tf.runs.held_out import calibrated
from cctl_tf.serving import signatures
from cctl_tf.serving.scoring import DESCRIPTION, Description, Export
from cctl_tf.serving.trained import Trained
from cctl_tf.settings import Serving
from cctl_tf.spec import TARGET

# The export must match the checkpoint closely when both run on the CPU in float32. Training may have multiplied in
# TF32 or bfloat16, so its own scores are matched loosely.
_TOLERANCE = 1e-4
_TRAINING_TOLERANCE = 5e-2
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


def write(run: Run, results: RunResults, serving: Serving, folder: str) -> None:
    name, refit = results.exported, bool(results.refit)
    data, checkpoints, calibrations = run.data(refit), run.checkpoints(name, refit), results.calibrations(refit)
    reference = np.array(checkpoints.finished().reference_logits)
    rows = records.take(data.steering_rows(), np.arange(len(reference)))
    with tf.device("CPU"):
        trained = Trained(data, models(run.settings())[name], checkpoints, profiles=serving.histories)
        signatures.save(trained, calibrations, serving.histories, folder)
        files.write_json(os.path.join(folder, DESCRIPTION), _describe(run, results, data.manifest))
        expected = calibrated(calibrations, trained(as_served(rows, data.manifest, serving)))
        drift = np.abs(expected[:, 0] - calibrations[0](reference)).max() if serving.histories else 0
        del trained
        gc.collect()
        raw = raw_tensors(data.raw_rows("valid", rows["row"]), data.manifest.columns[TARGET].inputs)
        gap = np.abs(Export(folder)(raw) - expected).max()
    if not (gap <= _TOLERANCE and drift <= _TRAINING_TOLERANCE):
        raise UserError(f"the export's scores differ from the trainer's by {max(gap, drift):.2g}, so it was not kept")


def _describe(run: Run, results: RunResults, manifest: Manifest) -> Description:
    columns, training, flags = manifest.columns[TARGET], run.data().manifest.splits[TARGET], manifest.origin.flags
    return Description(
        [feature.to_dict() for feature in columns.inputs],
        columns.id_names,
        {flag: getattr(flags, flag) for flag in _KEPT_FLAGS},
        run.digest(),
        {name: label["valid_auc"] for name, label in results.labels.items()}
        or {manifest.task.labels[0]: results.valid_auc},
        [training.rows * training.rate, training.rows * (1 - training.rate)],
        dataclasses.asdict(manifest.trained_on),
    )


def as_served(rows: records.Batch, manifest: Manifest, serving: Serving) -> records.Batch:
    """Blanks the histories of records, if the export goes without them."""
    for feature in manifest.columns[TARGET]:
        if feature.derived and not serving.histories:
            manifest.columns[TARGET].read(rows, feature.name)[:] = PADDING
    return rows
