"""The batches of a whole run: of prepared records, or of a stream's windows in turn."""

import dataclasses
import itertools
from collections.abc import Generator

from cctl_tf.dataset.records import Batch
from cctl_tf.spec import DOMAINS
from cctl_tf.training.inputs import TrainingRows
from cctl_tf.training.job import Job
from cctl_tf.training.plan import Plan
from cctl_tf.training.strategies import Devices
from cctl_tf.training.trainer import Trainer
from cctl_tf.training.windows import Windows


class Feed:
    """Gives a trainer its rows and, as a stream goes on, the counts so far. Prepared data is one window."""

    def __init__(self, job: Job, trainer: Trainer, plan: Plan, devices: Devices) -> None:
        self._job = job
        self._trainer = trainer
        self._plan = plan
        self._devices = devices
        self._windows = Windows(job, trainer.rows.layout, plan) if job.data.manifest.streams else None

    def enter(self, window: int) -> TrainingRows:
        """Counts a stream up to and including `window`, loads the counts into the trainer, and returns its rows."""
        rows = self._trainer.rows
        windows = self._windows
        if not windows:
            return rows
        checkpoints = self._job.checkpoints
        self._devices.on_chief(lambda: windows.count_through(window), checkpoints.folder)
        self._trainer.load_statistics(checkpoints.statistics(rows.layout))
        pool = checkpoints.stream_position().pool
        # The sample's rows stand in for a domain that has had none yet.
        parts = {domain: pool[domain] or sample for domain, sample in rows.parts.items()}
        return dataclasses.replace(rows, parts=parts)

    def batches(self, first: int) -> Generator[dict[str, Batch], None, None]:
        """Each domain's rows for each round from `first` on."""
        for window, numbers in itertools.groupby(range(self._plan.rounds), self._plan.window):
            rounds = list(numbers)
            if rounds[-1] >= first:
                window_rounds = range(rounds[0], rounds[-1] + 1)
                seed = self._job.settings.seed + len(DOMAINS) * window  # Each domain shuffles with a seed of its own.
                done = max(first - window_rounds.start, 0)
                yield from self.enter(window).batches(self._plan, seed, window_rounds, done)
