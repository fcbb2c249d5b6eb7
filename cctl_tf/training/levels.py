"""Measuring a model's level: the shift in its logits that makes its mean score match the training rows' click rate."""

import math

import numpy as np

from cctl_tf.dataset import records
from cctl_tf.dataset.records import Batch
from cctl_tf.evaluation.calibration import Level, measure_level
from cctl_tf.evaluation.metrics import Outcomes
from cctl_tf.spec import TARGET
from cctl_tf.statistics.arrays import evenly
from cctl_tf.training.job import Job
from cctl_tf.training.trainer import Trainer

_SAMPLE_ROWS = 2**17  # The sample is scored in one batch at each new best, so it is kept small.
_ENOUGH_CLICKS = 400  # So many validation clicks give the level to within 5% by themselves.
_NIGHTLY_CHANGE = Level(0.0, 0.5**2)  # It holds back only a label with a handful of clicks.
_VAGUE = 2.0**2  # The variance of a weak prior on the log-odds, which leaves the level to the data.


def are_needed(job: Job) -> bool:
    """Whether validation rows cannot settle the calibration alone. A refit keeps the one that it has."""
    manifest = job.data.manifest
    valid = manifest.splits["valid"]
    is_thin = min(min(rate, 1 - rate) for rate in valid.rates) * valid.rows < _ENOUGH_CLICKS
    return job.refit_share is None and (is_thin or bool(job.earlier) or manifest.recounts)


class Levels:
    """Scores a sample of the target's training rows with their out-of-fold encodings, as if they were served."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        rows = trainer.rows
        ranker = trainer.method.served.ranker
        names = (*records.TRAINING_COLUMNS, "user", "time", "row")
        parts = rows.parts[TARGET]
        needed = int(np.searchsorted(np.cumsum([part.rows for part in parts]), _SAMPLE_ROWS // 2)) + 1
        shard = records.concatenate(
            [records.read_shard(part.paths, part.rows, names, rows.widths(TARGET)) for part in parts[:needed]]
        )
        is_new = rows.data.is_new(shard)  # The earlier nights' click rate may have passed.
        numbers = np.flatnonzero(is_new) if is_new.any() else np.arange(len(is_new))
        self._sample = records.take(shard, numbers[evenly(len(numbers), _SAMPLE_ROWS)])

        def forward(batch: Batch) -> np.ndarray:
            return ranker.forward(batch, TARGET, training=True).logits

        self._forward = trainer.everywhere(forward)

    def _measure(self, priors: list[Level], negative_rate: float) -> list[Level]:
        inputs = {name: cells for name, cells in self._sample.items() if name != "time"}  # A TPU has no float64.
        logits = np.asarray(self._forward(inputs))
        return [
            measure_level(Outcomes.of(self._sample, label, negative_rate), logits[:, label], prior)
            for label, prior in enumerate(priors)
        ]

    def measure(self) -> list[Level]:
        """Returns each label's level among all impressions, including those that down-sampling took out."""
        manifest = self._trainer.rows.data.manifest
        rate = manifest.origin.logs["negative_rate"]
        return self._measure([Level(math.log(rate), _VAGUE)] * len(manifest.task.labels), rate)

    def follow(self) -> None:
        """Shifts a warm-started model's offsets to the new click rates, so that the ids need not learn the change."""
        levels = self._measure([_NIGHTLY_CHANGE] * self._trainer.ranker.layout.labels, negative_rate=1.0)
        for learner in self._trainer.method.learners:
            for head, level in zip(learner.ranker.heads, levels, strict=True):
                head.offset.assign_add(level.shift)
                if head.source:  # Theirs add to the target's, and stay where they were.
                    head.source.offsets.assign_sub(np.full(head.source.offsets.shape, level.shift, np.float32))
