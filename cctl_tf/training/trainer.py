"""A round of training: k steps, and then whatever the transfer method does between rounds."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from cctl_tf.dataset.records import Batch
from cctl_tf.errors import UserError
from cctl_tf.models.scoring import COLUMNS, in_chunks, in_chunks_by_user
from cctl_tf.spec import SOURCE, TARGET
from cctl_tf.storage.bundles import Stored
from cctl_tf.storage.replayed import Replayed
from cctl_tf.training.inputs import TrainingRows
from cctl_tf.training.job import Job
from cctl_tf.training.learner import Learner
from cctl_tf.training.optimizers import Adam
from cctl_tf.training.plan import Plan
from cctl_tf.training.step import Step, make_steps
from cctl_tf.training.strategies import Devices
from cctl_tf.transfer import Figures, Method, Round
from cctl_tf.transfer.base import METHODS

_STEERING_COLUMNS = ("ids", "numbers", "label", "weight", "source")
_LONG_STEPS = 1000  # A run that repays tracing the step once for each microbatch


class Trainer:
    """Owns a method, its variables and its traced functions. It is the method's `Context`."""

    def __init__(self, job: Job, rows: TrainingRows, devices: Devices, plan: Plan) -> None:
        settings = job.settings
        self.rows = rows
        self.settings = settings
        self.refit_share = job.refit_share
        self.distrusted = job.checkpoints.distrusted()
        self.reference = job.checkpoints.target_model()
        self._devices = devices
        self.everywhere = devices.everywhere
        self.agree = devices.agree
        xla = settings.schedule.xla and not devices.asynchronous
        self._static = xla or devices.name == "tpu"
        self.steering = Replayed(rows.data, job.checkpoints)(rows.data.steering_rows(), "valid")
        self.valid = {name: self.steering[name] for name in _STEERING_COLUMNS}
        # The statistics stay on this machine's CPU. Training rows bring their values along, and so do validation rows.
        with tf.device("CPU"):
            self.statistics = rows.layout.statistic_layers()
        self.load_statistics(job.checkpoints.statistics(rows.layout))
        with devices.strategy.scope():
            self.method: Method = METHODS.find(settings.transfer.rows or "")(self)
        self.ranker = self.method.learners[0].ranker
        is_long = plan.rounds * plan.steps >= _LONG_STEPS
        sizes = {TARGET: plan.target_batch, SOURCE: plan.source_batch}
        microbatches = devices.microbatches if is_long and not xla else 1
        step = Step(self.method, xla, microbatches, sizes)
        self._steps = make_steps(step, devices)
        self._logits = devices.everywhere(self.method.served.ranker)

    def load_statistics(self, stored: Stored) -> None:
        """Fills the statistics' tables, and works out what the validation rows read of them."""
        columns = self.rows.data.manifest.columns[TARGET]
        with tf.device("CPU"):
            stored.load_first_rows(self.statistics.named_weights())
            if "encodings" in self.steering:  # They are from a replay.
                self.valid["encodings"] = self.steering["encodings"]
                return
            self.valid["encodings"] = in_chunks_by_user(lambda rows: self.statistics(rows, TARGET), self.valid, columns)

    def learner(self, source: bool) -> Learner:
        return Learner(self.rows.layout, self.statistics, self.settings, source, self._static)

    def adam(self, weights: Mapping[str, Any], beta_1: float) -> Adam:
        return Adam(weights, beta_1)

    def variables(self) -> dict[str, Any]:
        """What a checkpoint holds. It is written between rounds, when the first learner holds all of the others."""
        learner = self.method.learners[0]
        return learner.named_tables() | learner.named_dense() | self.method.state()

    def restore(self, stored: Stored) -> None:
        for learner in self.method.learners:
            stored.load_first_rows(learner.named_tables())
            stored.load(learner.named_dense())
        stored.load(self.method.state())

    def validation_logits(self) -> np.ndarray:
        """The served tower's logits of the validation rows, [rows, labels]."""
        return in_chunks(self._logits, self.valid, (*COLUMNS, "encodings"))

    def round(
        self, number: int, batches: Mapping[str, Batch], epoch: int, memory: dict[str, float]
    ) -> dict[str, float]:
        """Trains on batches of [k, batch, ...], and returns the round's figures."""
        results = self._devices.run_steps(self._steps, batches, tf.constant(float(epoch)))
        figures, touched = tf.nest.map_structure(lambda *parts: np.concatenate(parts), *results)
        means = {name: float(np.mean(values)) for name, values in zip(Figures._fields, figures, strict=True)}
        if not np.all(np.isfinite(list(means.values()))):
            raise UserError(
                f"the loss stopped being finite in round {number + 1}; the last good checkpoint is kept. "
                "Lower Optimizer.dense_rate or Optimizer.embedding_rate in a new run"
            )
        return means | self.method.after_round(Round(number, batches, figures, touched, memory))
