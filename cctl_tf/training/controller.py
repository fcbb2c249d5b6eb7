"""The outer loop. It runs rounds, and after each one the actions that evaluate, stop, log and save."""

import contextlib
import time
from collections.abc import Callable, Generator, Sequence

from cctl_tf.dataset.records import Batch
from cctl_tf.spec import SOURCE
from cctl_tf.storage.checkpoints import Progress
from cctl_tf.training.plan import Plan
from cctl_tf.training.trainer import Trainer

# Gets the progress after a round, whose figures are the last of its history. It may change the progress.
Action = Callable[[Progress], None]


class Controller:
    """Trains from `progress` until the plan ends or an action marks it as finished."""

    def __init__(self, trainer: Trainer, plan: Plan, actions: Sequence[Action]) -> None:
        self._trainer = trainer
        self._plan = plan
        self._actions = actions

    def run(self, progress: Progress, rounds: Generator[dict[str, Batch], None, None]) -> None:
        """Trains on `rounds`, which yields each domain's batches for each remaining round, and updates `progress`."""
        trainer = self._trainer
        plan = self._plan
        last_round_end = time.monotonic()
        traced = False
        with contextlib.closing(rounds):
            for batches in rounds:
                rows = plan.steps * (plan.target_batch + (plan.source_batch if SOURCE in batches else 0))
                figures = trainer.round(progress.round, batches, plan.epoch(progress.round), progress.memory)
                # The first round also traces the graph, so it counts towards the speed only if no other follows.
                if traced or plan.rounds - progress.round == 1:
                    progress.timed_rows += rows
                    progress.timed_seconds += time.monotonic() - last_round_end
                last_round_end = time.monotonic()
                traced = True
                progress.round += 1
                progress.step += plan.steps
                progress.rows += rows
                progress.history.append(figures | {"step": progress.step})
                progress.finished = progress.round == plan.rounds
                for action in self._actions:
                    action(progress)
                if progress.finished:
                    break
