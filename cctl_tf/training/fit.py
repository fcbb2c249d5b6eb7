"""Training a model, from its start or from where its checkpoints left off."""

import contextlib
import dataclasses
import functools
import gc
import threading
from collections.abc import Sequence

from cctl_tf.errors import Preempted
from cctl_tf.io.parallel import meanwhile
from cctl_tf.storage.checkpoints import Progress
from cctl_tf.training import actions, levels, side_by_side, warm_start
from cctl_tf.training.controller import Action, Controller
from cctl_tf.training.handover import Handover
from cctl_tf.training.inputs import TrainingRows, encoded_parts, left_out, trained_shards
from cctl_tf.training.job import Job
from cctl_tf.training.plan import Plan
from cctl_tf.training.statistics import fit_statistics
from cctl_tf.training.strategies import Devices
from cctl_tf.training.trainer import Trainer


def fit(job: Job, devices: Devices, show_progress: bool = False, further: Sequence[Action] = ()) -> Progress:
    """Fits a model's statistics, and then trains its network to the end. A finished model is left as it is.

    Args:
        further: Actions to run after each round, following the usual ones.

    Raises:
        Preempted: On SIGTERM.
    """
    saved = job.checkpoints.progress()
    if saved and saved.finished:
        return saved
    _fit_statistics_on_chief(job, devices)
    trainer, plan = _build_trainer(job, devices, saved)
    with actions.noting_sigterm() as terminated:
        return _train_in_rounds(job, devices, trainer, plan, saved, terminated, show_progress, further)


def fit_with_control(model: Job, control: Job, devices: Devices, show_progress: bool = False) -> None:
    """Does `fit` for both: side by side if they are small, and else with one in memory at a time."""
    saved = [job.checkpoints.progress() for job in (model, control)]
    is_either_finished = any(progress and progress.finished for progress in saved)
    if is_either_finished or devices.name != "single" or not side_by_side.is_small(model.data.manifest):
        for job in (model, control):
            fit(job, devices, show_progress)
            gc.collect()
        return

    handover = Handover()
    count_control = functools.partial(fit_statistics, dataclasses.replace(control, takes_from=handover), True)
    with side_by_side.blas_threads(model.data.manifest), meanwhile(count_control), contextlib.closing(handover):
        fit_statistics(dataclasses.replace(model, gives_to=handover), trains_here=True)

    # Building a trainer resets TensorFlow's seed and its caches, so no other thread may be running meanwhile.
    train_model, train_control = (
        functools.partial(_train_in_rounds, job, devices, *_build_trainer(job, devices, progress), progress)
        for job, progress in zip((model, control), saved, strict=True)
    )
    is_abandoned = threading.Event()

    def stop_if_abandoned(_: Progress) -> None:
        if is_abandoned.is_set():
            raise Preempted("the run has stopped")

    with (
        actions.noting_sigterm() as terminated,
        meanwhile(lambda: train_control(terminated, False, [stop_if_abandoned])) as trained_control,
    ):

        def stop_if_control_failed(_: Progress) -> None:
            if trained_control.done():
                trained_control.result()

        try:
            train_model(terminated, show_progress, [stop_if_control_failed])
            trained_control.result()
        finally:
            is_abandoned.set()  # After an error or an interruption, the control ends with its current round.


def set_up(job: Job, devices: Devices) -> tuple[Trainer, Plan]:
    """Takes the first two steps of `fit`, for a caller that runs the rounds itself."""
    saved = job.checkpoints.progress()
    _fit_statistics_on_chief(job, devices)
    return _build_trainer(job, devices, saved)


def _fit_statistics_on_chief(job: Job, devices: Devices) -> None:
    """The chief stores the statistics beside the checkpoints, where every worker then reads them."""
    with side_by_side.blas_threads(job.data.manifest):
        devices.on_chief(lambda: fit_statistics(job, trains_here=not devices.asynchronous), job.checkpoints.folder)


def _build_trainer(job: Job, devices: Devices, saved: Progress | None) -> tuple[Trainer, Plan]:
    """Builds a trainer with the weights of the saved round, else those of the earlier model, else new ones."""
    data = job.data
    checkpoints = job.checkpoints
    layout = checkpoints.layout(data.manifest, job.settings)
    plan = job.plan(layout.architecture, devices.replicas)
    # The shards follow the plan for one replica, as they did when their out-of-fold features were written.
    shards = trained_shards(data, job.plan(layout.architecture), layout.architecture)
    parts = encoded_parts(data, layout, checkpoints.encoded_prefix, shards)
    rows = TrainingRows(data, layout, parts, left_out(data.manifest, job.settings), devices.worker, devices.workers)
    trainer = Trainer(job, rows, devices, plan)
    if saved:
        trainer.restore(checkpoints.round(saved.round, trainer.ranker))
    elif job.earlier:
        warm_start.carry_weights(job.earlier, data, trainer)
    return trainer, plan


def _train_in_rounds(
    job: Job,
    devices: Devices,
    trainer: Trainer,
    plan: Plan,
    saved: Progress | None,
    terminated: threading.Event,
    show_progress: bool,
    further: Sequence[Action],
) -> Progress:
    """Runs the remaining rounds. A new model is first evaluated and saved untrained, as the score to beat."""
    progress = saved or Progress()
    progress.round = min(progress.round, plan.rounds - 1)  # A stream of format 2 was planned for an estimate of rows.
    level_meter = levels.Levels(trainer) if levels.are_needed(job) else None
    evaluate = actions.Evaluate(trainer, plan, level_meter)
    with contextlib.ExitStack() as stack:
        save = actions.Save(trainer, job.checkpoints, devices, terminated)
        if progress.best_loss is None:  # A new model, or one of an older format whose encodings have been counted anew
            if level_meter and job.earlier and not saved:
                level_meter.follow()
            evaluate.measure(progress)
            save(progress)

        # Embeddings start near 0, and their gain may come well after that of the dense weights has levelled off.
        patience = job.settings.schedule.patience * (2 if trainer.rows.layout.architecture.learns_ids else 1)
        after_round: list[Action] = [evaluate, actions.StopEarly(patience)]
        if devices.is_chief:
            logger = actions.logging_to(job.tensorboard, job.settings.method, plan.rounds * plan.steps, show_progress)
            after_round.append(stack.enter_context(logger))
        after_round += [save, *further]
        batches = trainer.rows.batches(plan, job.settings.seed, done=progress.round)
        Controller(trainer, plan, after_round).run(progress, batches)
    return progress
