"""The outer loop: it evaluates, saves, stops and resumes."""

import contextlib
import dataclasses
import signal
import threading
import time
from collections.abc import Generator, Iterator

import numpy as np
import psutil
import tensorflow as tf
import tqdm

from cctl_tf.data.prepared import Prepared
from cctl_tf.data.records import NO_USER, Batch
from cctl_tf.errors import Preempted, UserError
from cctl_tf.evaluation import metrics
from cctl_tf.layers.layout import Layout
from cctl_tf.schema import SOURCE, TARGET
from cctl_tf.settings import Settings
from cctl_tf.training import tallies
from cctl_tf.training.checkpoints import Checkpoints, Progress
from cctl_tf.training.devices import Devices
from cctl_tf.training.plan import Plan, make_plan
from cctl_tf.training.trainer import Trainer
from cctl_tf.training.warm_start import Earlier, carry_over

_WITNESS_ROWS = 256
_LONG_STEPS = 1000


@dataclasses.dataclass(frozen=True)
class Job:
    """One model to train.

    Attributes:
        tensorboard: The folder for its scalars.
        earlier: A model to go on from.
        share: For a refit, the share that each sync takes. Validation rows then steer nothing.
    """

    data: Prepared
    settings: Settings
    checkpoints: Checkpoints
    tensorboard: str
    earlier: Earlier | None = None
    share: float | None = None


def outcomes(batch: Batch) -> metrics.Outcomes:
    """Rows with a blank user id each get a user of their own."""
    user = np.where(batch["user"] == NO_USER, -1 - np.arange(len(batch["user"])), batch["user"])
    return metrics.Outcomes(batch["label"], batch["weight"], user)


def check_memory(layout: Layout, settings: Settings) -> None:
    towers = 2 if settings.transfer.rows == "selected" else 1
    needed = 4 * towers * layout.rows * (layout.size + 4) + 20 * (layout.folds + 1) * layout.statistic_rows
    if needed > psutil.virtual_memory().total or max(layout.rows, layout.statistic_rows * (layout.folds + 1)) >= 2**31:
        raise UserError(
            f"the tables have {layout.rows:,} rows and need {needed / 1e9:.0f} GB, which is more than this machine "
            "holds; declare large columns as hashed, lower Network.embedding_size, or use parameter servers"
        )


@contextlib.contextmanager
def _noting_sigterm() -> Iterator[threading.Event]:
    asked = threading.Event()
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, lambda *_: asked.set()))
        yield asked


def fit(job: Job, devices: Devices, show_progress: bool = False) -> Progress:
    """Trains from where the checkpoints left off, to the end.

    Raises:
        Preempted: On SIGTERM.
    """
    progress = job.checkpoints.progress()
    if progress and progress.finished:
        return progress
    if not devices.asynchronous:
        check_memory(Layout(job.data.manifest, job.settings), job.settings)
    with _noting_sigterm() as terminated:
        return _Loop(job, devices, progress).run(terminated, show_progress and devices.is_chief)


class _Loop:
    def __init__(self, job: Job, devices: Devices, progress: Progress | None) -> None:
        self.job, self.devices, self.progress = job, devices, progress or Progress()
        self.plan = make_plan(
            job.settings, job.data.training_rows(TARGET), job.data.training_rows(SOURCE), devices.replicas
        )
        self.trainer = Trainer(
            job.data, job.settings, devices, job.share, self.plan.rounds * self.plan.steps >= _LONG_STEPS
        )
        model = self.trainer.model
        if progress:
            job.checkpoints.statistics().load({"statistics": model.statistics.table})
            job.checkpoints.restore(model.variables(), progress)
            if model.selector:
                job.checkpoints.restore(model.pure.tables() | model.pure.dense(), progress)
        else:
            carried = carry_over(job.earlier, job.data, model) if job.earlier else {}
            if carried:  # The tower that the selector reads through was trained with its statistics in place.
                model.statistics.table.assign(tallies.compute(job.data, model.layout, None, carried)["statistics"])
            self.trainer.rehearse()
            arrays = tallies.compute(job.data, model.layout, self.trainer.weigh, carried)
            model.statistics.table.assign(arrays["statistics"])
            if devices.is_chief:
                job.checkpoints.save_statistics(arrays)
            self._evaluate()
        # No worker may find a checkpoint where another found none.
        devices.agree([0])
        if not progress:
            self._save()

    def run(self, terminated: threading.Event, show_progress: bool) -> Progress:
        job, plan, progress, schedule = self.job, self.plan, self.progress, self.job.settings.schedule
        writer = tf.summary.create_file_writer(job.tensorboard) if self.devices.is_chief else None
        bar = tqdm.tqdm(
            desc=job.settings.method,
            total=plan.rounds * plan.steps,
            initial=progress.step,
            unit="step",
            leave=False,
            disable=None if show_progress else True,
        )
        saved, ticked, warm = time.monotonic(), time.monotonic(), False
        with bar, contextlib.closing(_batches(job, plan, progress.round)) as rounds:
            for batches in rounds:
                rows = plan.steps * sum(batch["label"].shape[1] for batch in batches.values())
                figures = self.trainer.round(progress.round, batches, plan.passes(progress.round), progress.baseline)
                if warm or plan.rounds - progress.round == 1:
                    progress.timed_rows += rows
                    progress.timed_seconds += time.monotonic() - ticked
                ticked, warm = time.monotonic(), True
                progress.round, progress.step = progress.round + 1, progress.step + plan.steps
                progress.rows += rows

                since = progress.round - plan.pretraining
                if progress.round == plan.rounds or (since > 0 and since % plan.rounds_per_evaluation == 0):
                    figures["valid_auc"] = self._evaluate()
                    bar.set_postfix(valid_auc=f"{progress.best_auc:.4f}", refresh=False)
                progress.history.append(figures | {"step": progress.step})
                progress.finished = progress.round == plan.rounds or 0 < schedule.patience <= progress.stale
                if writer:
                    with writer.as_default(step=progress.step):
                        for name, value in figures.items():
                            tf.summary.scalar(name, value)
                bar.update(plan.steps)

                stopping = self.devices.agree([terminated.is_set()])[0] > 0
                due = time.monotonic() - saved >= schedule.checkpoint_seconds
                if stopping or due or progress.finished or progress.best_round == progress.round:
                    self._save()
                    saved = time.monotonic()
                if stopping:
                    raise Preempted(f"stopped by SIGTERM and saved at step {progress.step}; the same command resumes")
                if progress.finished:
                    break
        if writer:
            writer.close()
        return progress

    def _evaluate(self) -> float:
        progress, logits = self.progress, self.trainer.logits(self.trainer.valid)
        auc = float(self.devices.agree([metrics.auc(outcomes(self.trainer.valid), logits) or 0.5])[0])
        if not tf.reduce_all(tf.math.is_finite(logits)):
            raise UserError(
                "the scores stopped being finite; the last good checkpoint is kept. Lower the learning rates"
            )
        progress.stale += 1
        if auc > progress.best_auc or self.job.share is not None:
            progress.best_auc, progress.best_round, progress.stale = auc, progress.round, 0
            progress.best_passes = self.plan.passes(max(progress.round - 1, 0))
            progress.witness = logits[:_WITNESS_ROWS].tolist()
        return auc

    def _save(self) -> None:
        if self.devices.is_chief:
            self.job.checkpoints.save(self.trainer.model.variables(), self.progress)


def _batches(job: Job, plan: Plan, first: int) -> Generator[dict[str, Batch], None, None]:
    """Each round's batches. Pre-training gives target rows no weight, and source rows are left out after it."""
    seed, source_end = job.settings.seed, plan.pretraining or plan.rounds
    if not plan.source_batch or not job.data.training_rows(SOURCE):
        source_end = 0
    target = job.data.rounds(TARGET, plan.steps, plan.target_batch, seed, range(first, plan.rounds))
    source = job.data.rounds(SOURCE, plan.steps, plan.source_batch, seed + 1, range(first, source_end))
    for number, batch in enumerate(target, first):
        if number < plan.pretraining:
            batch = batch | {"weight": tf.zeros_like(batch["weight"])}
        yield {TARGET: batch} | ({SOURCE: next(source)} if number < source_end else {})
