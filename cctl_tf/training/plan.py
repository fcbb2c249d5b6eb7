"""Batch sizes and lengths that follow from the data's size."""

import dataclasses
import math
from typing import NamedTuple

from cctl_tf.settings import Settings
from cctl_tf.transfer.base import method_class

_MOST_STEPS_PER_ROUND = 128
_EPOCHS = 8
_LEAST_STEPS = 200


class _Limits(NamedTuple):
    """The most that the defaults allow. Where ids are learnt, one whole epoch goes before `steps`."""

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
        windows: The parts that a stream is read in. The rounds, or those of pre-training, are spread evenly over them.
    """

    target_batch: int
    source_batch: int
    steps: int
    rounds: int
    rounds_per_evaluation: int
    rounds_per_epoch: float
    pretraining: int = 0
    windows: int = 1

    def window(self, round_number: int) -> int:
        """The last window that has been counted when a round starts. Both count from 0."""
        return min(math.ceil((round_number + 1) * self.windows / (self.pretraining or self.rounds)), self.windows) - 1

    def epoch(self, round_number: int) -> int:
        """The epochs begun by the end of a round, counting from 0. They start anew after pre-training."""
        since = round_number - self.pretraining * (round_number >= self.pretraining)
        return math.floor(since / self.rounds_per_epoch + 1e-9) + 1


def make_plan(
    settings: Settings, target_rows: int, source_rows: int, replicas: int = 1, learns_ids: bool = True
) -> Plan:
    """Both domains end an epoch together, unless the source is too many times larger for that to pay.

    Args:
        learns_ids: Whether many ids have embeddings, which need their own rows. Dense weights alone need few steps.
    """
    schedule, multiple, limits = settings.schedule, math.lcm(8, replicas), _WITH_IDS if learns_ids else _DENSE_ONLY

    def shared_out(rows: float, given: int) -> int:
        return math.ceil(given / replicas) * replicas or math.ceil(rows / multiple) * multiple

    target = min(2 ** round(math.log2(2 * math.sqrt(target_rows))), limits.target_batch)
    target = shared_out(target, schedule.target_batch)
    source = shared_out(target * min(max(source_rows / target_rows, 1e-9), limits.source_ratio), schedule.source_batch)
    steps_per_epoch = math.ceil(target_rows / target)
    epochs: float = schedule.passes
    steps_per_evaluation = math.ceil(steps_per_epoch / schedule.evaluations)
    if not epochs:
        usual = min(max(_EPOCHS * steps_per_epoch, _LEAST_STEPS), limits.steps)
        epochs = max(usual / steps_per_epoch, 1 if learns_ids else 0)
        steps_per_evaluation = max(min(steps_per_evaluation, round(epochs * steps_per_epoch / 10)), usual // 20)
    rounds_per_evaluation = math.ceil(steps_per_evaluation / _MOST_STEPS_PER_ROUND)
    steps = schedule.sync_every or math.ceil(steps_per_evaluation / rounds_per_evaluation)
    per_evaluation, per_epoch = max(round(steps_per_evaluation / steps), 1), steps_per_epoch / steps
    method = method_class(settings)
    source = source if method.reads_source and source_rows else 0
    pretraining = math.ceil(min(epochs, method.pretraining_epochs) * per_epoch) if source else 0
    rounds = pretraining + math.ceil(epochs * per_epoch - 1e-9)
    return Plan(target, source, steps, rounds, per_evaluation, per_epoch, pretraining)
