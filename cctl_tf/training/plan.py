"""Batch sizes and lengths that follow from the data's size."""

import dataclasses
import math
from typing import NamedTuple

from cctl_tf.settings import Settings
from cctl_tf.transfer.base import method_class

_MOST_STEPS_PER_ROUND = 128  # A round's batches are all in memory at once, and the towers drift apart until it ends.
_EPOCHS = 8  # The default length of training, within the limits on steps.
_LEAST_STEPS = 200  # Dense weights need some steps, however few the rows are.
_BATCH_MULTIPLE = 8  # Default batches are a multiple of this, so that they can be cut into equal microbatches.
_BATCH_PER_ROOT_ROW = 2  # The default target batch is about this many times √rows, so batch and steps grow alike.
_LEAST_SOURCE_RATIO = 1e-9  # Above zero, so that rounding up never gives an empty source batch.
_LEAST_EVALUATIONS = 10  # A run of the default length has about this many at least, to choose a checkpoint from.
_MOST_EVALUATIONS = 20  # It has about this many at most in its usual steps, as each one takes time.
_ROUNDING_SLACK = 1e-9  # Keeps a whole number, computed in floats, from being rounded to its neighbour.


class _Limits(NamedTuple):
    """Upper limits on the defaults. A model that learns ids gets one whole epoch, even if that exceeds `steps`."""

    target_batch: int
    source_ratio: int
    steps: int


_WITH_IDS = _Limits(target_batch=4096, source_ratio=8, steps=2000)
_DENSE_ONLY = _Limits(target_batch=1024, source_ratio=3, steps=500)


@dataclasses.dataclass(frozen=True)
class Plan:
    """Training goes in rounds: `steps` steps, then a selector update and a sync.

    Attributes:
        source_batch: 0 where source rows are unused.
        pretraining: The first rounds, which read source rows alone.
    """

    target_batch: int
    source_batch: int
    steps: int
    rounds: int
    rounds_per_evaluation: int
    rounds_per_epoch: float
    pretraining: int = 0

    def epoch(self, round_number: int) -> int:
        """Returns the epoch, from 1, of a round that is numbered from 0. Epochs start anew after pre-training."""
        if round_number >= self.pretraining:
            round_number -= self.pretraining
        return math.floor(round_number / self.rounds_per_epoch + _ROUNDING_SLACK) + 1


def make_plan(
    settings: Settings, target_rows: int, source_rows: int, replicas: int = 1, learns_ids: bool = True
) -> Plan:
    """Works out the batch sizes and the rounds of a run. What the schedule's settings give overrides the defaults.

    Args:
        learns_ids: Whether many ids have embeddings, which need their own rows. Dense weights alone need few steps.
    """
    limits = _WITH_IDS if learns_ids else _DENSE_ONLY
    target_batch, source_batch = _batch_sizes(settings, target_rows, source_rows, replicas, limits)
    steps_per_epoch = math.ceil(target_rows / target_batch)
    epochs, steps_per_evaluation = _length(settings, steps_per_epoch, limits, learns_ids)

    least_rounds_per_evaluation = math.ceil(steps_per_evaluation / _MOST_STEPS_PER_ROUND)
    steps = settings.schedule.sync_every or math.ceil(steps_per_evaluation / least_rounds_per_evaluation)
    rounds_per_evaluation = max(round(steps_per_evaluation / steps), 1)
    rounds_per_epoch = steps_per_epoch / steps

    method = method_class(settings)
    if not (method.reads_source and source_rows):
        source_batch = 0
    pretraining = math.ceil(min(epochs, method.pretraining_epochs) * rounds_per_epoch) if source_batch else 0
    rounds = pretraining + math.ceil(epochs * rounds_per_epoch - _ROUNDING_SLACK)
    return Plan(target_batch, source_batch, steps, rounds, rounds_per_evaluation, rounds_per_epoch, pretraining)


def _batch_sizes(
    settings: Settings, target_rows: int, source_rows: int, replicas: int, limits: _Limits
) -> tuple[int, int]:
    """Returns the target's batch size and the source's, each a multiple of the replicas.

    By default both domains end an epoch together, unless the source is too many times larger for that to pay.
    """

    def batch_size(given: int, default: float) -> int:
        if given:
            return _round_up(given, replicas)
        return _round_up(default, math.lcm(_BATCH_MULTIPLE, replicas))

    power_of_two = 2 ** round(math.log2(_BATCH_PER_ROOT_ROW * math.sqrt(target_rows)))
    target_batch = batch_size(settings.schedule.target_batch, min(power_of_two, limits.target_batch))
    source_ratio = min(max(source_rows / target_rows, _LEAST_SOURCE_RATIO), limits.source_ratio)
    source_batch = batch_size(settings.schedule.source_batch, target_batch * source_ratio)
    return target_batch, source_batch


def _length(settings: Settings, steps_per_epoch: int, limits: _Limits, learns_ids: bool) -> tuple[float, int]:
    """Returns the number of epochs, which may be a fraction, and the steps between two evaluations."""
    steps_per_evaluation = math.ceil(steps_per_epoch / settings.schedule.evaluations)
    if settings.schedule.passes:
        return settings.schedule.passes, steps_per_evaluation
    usual_steps = min(max(_EPOCHS * steps_per_epoch, _LEAST_STEPS), limits.steps)
    epochs = max(usual_steps / steps_per_epoch, 1 if learns_ids else 0)
    steps_per_evaluation = min(steps_per_evaluation, round(epochs * steps_per_epoch / _LEAST_EVALUATIONS))
    steps_per_evaluation = max(steps_per_evaluation, usual_steps // _MOST_EVALUATIONS)
    return epochs, steps_per_evaluation


def _round_up(value: float, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple
