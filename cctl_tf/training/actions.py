"""What the controller does after each round."""

import contextlib
import dataclasses
import logging
import signal
import threading
import time
from collections.abc import Iterator

import numpy as np
import tensorflow as tf
import tqdm

from cctl_tf.errors import Preempted, UserError
from cctl_tf.evaluation import metrics
from cctl_tf.statistics import logistic
from cctl_tf.storage.checkpoints import Checkpoints, Progress
from cctl_tf.training.controller import Action
from cctl_tf.training.levels import Levels
from cctl_tf.training.plan import Plan
from cctl_tf.training.strategies import Devices
from cctl_tf.training.trainer import Trainer

_REFERENCE_ROWS = 256  # So many validation logits are stored, which the export must then reproduce.
_CHANCE_AUC = 0.5  # Stands in where the AUC is undefined.
# The log likelihood by which training must first beat the untrained model. On a few dozen validation rows, one of
# twenty evaluations beats it by chance.
_NATS_OVER_START = 2.0


@dataclasses.dataclass
class Evaluate:
    """Measures the served tower on validation rows, and records the round if its log loss is the best so far.

    In a refit the latest round always counts as the best.
    """

    trainer: Trainer
    plan: Plan
    levels: Levels | None = None

    def __call__(self, progress: Progress) -> None:
        since = progress.round - self.plan.pretraining
        is_due = since > 0 and since % self.plan.rounds_per_evaluation == 0
        if progress.finished or is_due:
            progress.history[-1]["valid_auc"] = self.measure(progress)

    def measure(self, progress: Progress) -> float:
        """Updates the best round in `progress`, and returns the validation AUC."""
        logits = self.trainer.validation_logits()
        if not np.isfinite(logits).all():
            raise UserError(
                "the scores stopped being finite; the last good checkpoint is kept. Lower the learning rates"
            )
        rows = metrics.Outcomes.of(self.trainer.steering)
        loss = np.average(logistic.centred_losses(rows.label, rows.weight, logits[:, 0]), weights=rows.weight)
        auc, loss = self.trainer.agree([metrics.auc(rows, logits[:, 0]) or _CHANCE_AUC, loss]).tolist()
        progress.stale += 1
        takes_latest = self.trainer.refit_share is not None
        margin = 0.0 if progress.best_round else _NATS_OVER_START / len(logits)
        if takes_latest or progress.best_loss is None or loss < progress.best_loss - margin:
            progress.best_auc = auc
            progress.best_loss = loss
            progress.best_round = progress.round
            progress.stale = 0
            progress.best_epochs = self.plan.epoch(max(progress.round - 1, 0))
            progress.reference_logits = logits[:_REFERENCE_ROWS, 0].tolist()
            progress.levels = list(map(dataclasses.asdict, self.levels.measure())) if self.levels else []
        return auc


@dataclasses.dataclass
class StopEarly:
    """Ends training after `patience` evaluations with no new best; never, if that is 0."""

    patience: int

    def __call__(self, progress: Progress) -> None:
        if 0 < self.patience <= progress.stale:
            progress.finished = True


@dataclasses.dataclass
class Save:
    """Saves a new best, the end, and the latest state every so often or when asked to stop."""

    trainer: Trainer
    checkpoints: Checkpoints
    devices: Devices
    terminated: threading.Event
    saved: float = dataclasses.field(default_factory=time.monotonic)

    def __call__(self, progress: Progress) -> None:
        stopping = self.devices.agree([self.terminated.is_set()])[0] > 0
        due = time.monotonic() - self.saved >= self.trainer.settings.schedule.checkpoint_seconds
        if self.devices.is_chief and (stopping or due or progress.finished or progress.best_round == progress.round):
            self.checkpoints.save(self.trainer.variables(), progress)
            self.saved = time.monotonic()
        if stopping:
            raise Preempted(f"stopped by SIGTERM and saved at step {progress.step}; the same command resumes")


@contextlib.contextmanager
def noting_sigterm() -> Iterator[threading.Event]:
    """Yields an event that SIGTERM sets. Only the main thread may handle signals, so elsewhere it is never set."""
    terminated = threading.Event()
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            previous_handler = signal.signal(signal.SIGTERM, lambda *_: terminated.set())
            stack.callback(signal.signal, signal.SIGTERM, previous_handler)
        yield terminated


@contextlib.contextmanager
def logging_to(tensorboard: str, name: str, steps: int, show_progress: bool) -> Iterator[Action]:
    """An action that gives a round's figures to TensorBoard, to the log and to a progress bar."""
    writer = tf.summary.create_file_writer(tensorboard)
    bar = tqdm.tqdm(desc=name, total=steps, unit="step", leave=False, disable=None if show_progress else True)

    def log(progress: Progress) -> None:
        figures = {key: value for key, value in progress.history[-1].items() if key != "step"}
        with writer.as_default(step=progress.step):
            for key, value in figures.items():
                tf.summary.scalar(key, value)
        text = ", ".join(f"{key} {value:.4f}" for key, value in figures.items())
        logging.getLogger("cctl_tf").info("%s, step %d: %s", name, progress.step, text)
        bar.set_postfix(valid_auc=f"{progress.best_auc:.4f}", refresh=False)
        bar.update(progress.step - bar.n)

    with bar, contextlib.closing(writer):
        yield log
