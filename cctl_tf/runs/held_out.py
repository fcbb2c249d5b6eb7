"""The validation and test rows, and trained models' scores of them."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from cctl_tf import files
from cctl_tf.dataset import outcomes, records
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.evaluation.calibration import Calibration, Level, calibrate, information
from cctl_tf.evaluation.metrics import Outcomes
from cctl_tf.io import times
from cctl_tf.serving.trained import Trained
from cctl_tf.settings import Settings
from cctl_tf.spec import HELD_OUT, TARGET
from cctl_tf.storage.checkpoints import Checkpoints, Progress
from cctl_tf.storage.replayed import Replayed

# How far a click rate's log-odds are assumed to move, as standard deviations.
_DRIFT = 0.2  # From the training rows to the time when the model serves
_NIGHTLY_DRIFT = 0.06  # The same in a nightly warm start, whose training rows are only a day old
_HOURLY_SWING = 0.25  # From a few hours to their whole day


class HeldOut:
    """The held-out splits in the order of the logs, less their features.

    Attributes:
        rows: For each split, the records' labels, weights and users, and the indexes of their "user id" and "item id".
        verdict_split: "test" where there are test rows of both classes, else "valid".
    """

    def __init__(self, data: Prepared) -> None:
        manifest = data.manifest
        columns = manifest.columns[TARGET]
        self.data = data
        self.labels = manifest.task.labels
        self.negative_rate = float(manifest.origin.logs["negative_rate"])
        self.rows: dict[str, records.Batch] = {}
        self._order: dict[str, np.ndarray] = {}
        for split in filter(manifest.splits.get, HELD_OUT):
            shards = [
                {name: shard[name] for name in ("label", "weight", "user", "row")}
                | {f"{token} id": columns.read(shard, name)[:, 0].copy() for token, name in columns.id_names.items()}
                for shard in data.records(split)
            ]
            rows = records.concatenate(shards)
            if "user" not in columns.id_names:
                rows["user"][:] = records.NO_USER
            self._order[split] = np.argsort(rows["row"])
            self.rows[split] = records.take(rows, self._order[split])
            if manifest.task.group:
                self.rows[split]["group"] = outcomes.codes(self.column(split, "group"))
        test = manifest.splits.get("test")
        self.verdict_split = "test" if test and 0 < test.rate < 1 else "valid"

    def column(self, split: str, staged: str) -> pa.ChunkedArray:
        return files.read_parquet(self.data.held_out_path(split), [staged])[0]

    def outcomes(self, split: str, label: int = 0) -> Outcomes:
        """One label of a split's rows, weighted to undo any down-sampling."""
        return Outcomes.of(self.rows[split], label, self.negative_rate)

    @property
    def digest(self) -> str:
        """The digest of the --valid files. It is empty if the run split off its own validation rows."""
        return str(self.data.manifest.origin.identity.get("Logs.valid", ""))

    def apply(self, function: Callable[[records.Batch], Any], split: str) -> np.ndarray:
        """Applies a function to each shard of a split's records, and returns its rows in the order of the logs."""
        return np.concatenate(list(map(function, self.data.records(split))))[self._order[split]]

    def calibrations(self, valid_logits: np.ndarray, progress: Progress) -> list[Calibration]:
        """Fits a calibration for each label to the validation logits, [rows, labels].

        If the level was measured on training rows, that is its prior, with the variance widened by drift². The fitted
        level is then a mean of what the training rows and the validation rows say, weighted by precision.
        """
        manifest = self.data.manifest
        calibrations = []
        # The last hours of one day's logs have a click rate of their own, which the next day will not keep.
        is_warm = manifest.origin.identity["--warm_start"] and manifest.timed
        is_brief = is_warm and np.ptp(self.data.steering_rows()["time"]) < times.DAY
        for label, logits in enumerate(valid_logits.T):
            outcomes = self.outcomes("valid", label)
            prior = Level(math.log(self.negative_rate))
            if progress.levels:
                trained = Level(**progress.levels[label])
                variance = trained.variance + (_NIGHTLY_DRIFT if is_brief else _DRIFT) ** 2
                if is_brief:  # However many rows they have, those hours give the day's level only to within the swing.
                    variance /= 1 + information(outcomes, Calibration(1, trained.shift)(logits)) * _HOURLY_SWING**2
                prior = Level(trained.shift, variance)
            calibrations.append(calibrate(outcomes, logits, prior))
        return calibrations


def calibrated(calibrations: list[Calibration], logits: np.ndarray) -> np.ndarray:
    """From logits to scores, both [rows, labels]."""
    scores = [calibration(column) for calibration, column in zip(calibrations, logits.T, strict=True)]
    return np.stack(scores, axis=1)


@dataclasses.dataclass(frozen=True)
class Scored:
    """A finished model, with its calibrated scores of each held-out split, [rows, labels].

    Under --update_every they are from a replay, and `frozen_scores` are those of the verdict's rows without updates.
    """

    settings: Settings
    checkpoints: Checkpoints
    progress: Progress
    calibrations: list[Calibration]
    scores: dict[str, np.ndarray]
    frozen_scores: np.ndarray | None = None

    @classmethod
    def of(
        cls, held_out: HeldOut, settings: Settings, checkpoints: Checkpoints, model: Trained | None = None
    ) -> "Scored":
        """Calibrates and applies a model, which it loads unless the caller has."""
        model = model or Trained(held_out.data, settings, checkpoints)
        replayed = Replayed(held_out.data, checkpoints)

        def logits_of(split: str) -> np.ndarray:
            return held_out.apply(lambda rows: model(replayed(rows, split)), split)

        logits = {split: logits_of(split) for split in held_out.rows}
        calibrations = held_out.calibrations(logits["valid"], checkpoints.finished())
        scores = {split: calibrated(calibrations, split_logits) for split, split_logits in logits.items()}
        frozen = calibrated(calibrations, held_out.apply(model, held_out.verdict_split)) if replayed else None
        return cls(settings, checkpoints, checkpoints.finished(), calibrations, scores, frozen)
