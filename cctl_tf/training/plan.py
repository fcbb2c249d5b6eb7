"""Batch sizes and lengths that follow from the data's size."""

import dataclasses
import math

from cctl_tf.settings import Settings
from cctl_tf.transfer.base import method_class

_MOST_SOURCE_PER_TARGET = 8
_MOST_STEPS_PER_ROUND = 128
_MOST_EPOCHS = 8
_ROW_BUDGET = 8_000_000  # Target rows. Fewer epochs are made where more would go past this.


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
        """The epochs begun by the end of a round, counting from 0. They start anew after pre-training."""
        since = round_number - self.pretraining * (round_number >= self.pretraining)
        return math.floor(since / self.rounds_per_epoch + 1e-9) + 1


def make_plan(settings: Settings, target_rows: int, source_rows: int, replicas: int = 1) -> Plan:
    """Both domains end an epoch together, unless the source is too many times larger for that to pay."""
    schedule, multiple = settings.schedule, math.lcm(8, replicas)

    def shared_out(rows: float, given: int) -> int:
        return math.ceil(given / replicas) * replicas or math.ceil(rows / multiple) * multiple

    target = shared_out(min(2 ** round(math.log2(2 * math.sqrt(target_rows))), 4096), schedule.target_batch)
    ratio = min(max(source_rows / target_rows, 1e-9), _MOST_SOURCE_PER_TARGET)
    source = shared_out(target * ratio, schedule.source_batch)
    steps_per_epoch = math.ceil(target_rows / target)
    steps_per_evaluation = math.ceil(steps_per_epoch / schedule.evaluations)
    steps = schedule.sync_every or math.ceil(
        steps_per_evaluation / math.ceil(steps_per_evaluation / _MOST_STEPS_PER_ROUND)
    )
    per_evaluation = max(round(steps_per_evaluation / steps), 1)
    per_epoch = steps_per_epoch / steps
    epochs = schedule.passes or min(max(_ROW_BUDGET // target_rows, 1), _MOST_EPOCHS)
    method = method_class(settings)
    source = source if method.reads_source and source_rows else 0
    pretraining = math.ceil(min(epochs, method.pretraining_epochs) * per_epoch) if source else 0
    rounds = pretraining + math.ceil(epochs * per_epoch - 1e-9)
    return Plan(target, source, steps, rounds, per_evaluation, per_epoch, pretraining)
