"""Training one model, from its start or from where its checkpoints left off."""

import contextlib
from collections.abc import Sequence

from cctl_tf.storage.checkpoints import Progress
from cctl_tf.training import actions, levels, warm_start
from cctl_tf.training.controller import Action, Controller
from cctl_tf.training.feed import Feed
from cctl_tf.training.inputs import TrainingRows, encoded_parts, left_out, trained_shards
from cctl_tf.training.job import Job
from cctl_tf.training.plan import Plan
from cctl_tf.training.statistics import fit_statistics
from cctl_tf.training.strategies import Devices
from cctl_tf.training.trainer import Trainer


def fit(job: Job, devices: Devices, show_progress: bool = False, further: Sequence[Action] = ()) -> Progress:
    """Trains to the end. The `further` actions run after each round's own.

    Raises:
        Preempted: On SIGTERM.
    """
    if (saved := job.checkpoints.progress()) and saved.finished:
        return saved
    trainer, plan = set_up(job, devices)
    feed = Feed(job, trainer, plan, devices)
    settings, checkpoints = job.settings, job.checkpoints
    progress, own_levels = saved or Progress(), levels.Levels(trainer) if levels.are_needed(job) else None
    evaluate = actions.Evaluate(trainer, plan, own_levels)
    with contextlib.ExitStack() as stack:
        save = actions.Save(trainer, checkpoints, devices, stack.enter_context(actions.noting_sigterm()))
        if progress.best_loss is None:  # A new model, or one of format 1 whose encodings have been counted anew
            feed.enter(plan.window(progress.round))
            if own_levels and job.earlier and not saved:
                own_levels.follow()
            evaluate.measure(progress)
            save(progress)
        todo: list[Action] = [evaluate, actions.StopEarly(settings.schedule.patience)]
        if devices.is_chief:
            steps = plan.rounds * plan.steps
            todo.append(stack.enter_context(actions.logging_to(job.tensorboard, settings.method, steps, show_progress)))
        Controller(trainer, plan, [*todo, save, *further]).run(progress, feed.batches(progress.round))
    return progress


def set_up(job: Job, devices: Devices) -> tuple[Trainer, Plan]:
    """A trainer that is ready for its next round."""
    data, checkpoints, saved = job.data, job.checkpoints, job.checkpoints.progress()
    devices.on_chief(lambda: fit_statistics(job, trains_here=not devices.asynchronous))
    layout = checkpoints.layout(data.manifest, job.settings)
    architecture = layout.architecture
    plan = job.plan(architecture, devices.replicas)
    shards = trained_shards(data, job.plan(architecture), architecture)
    parts = encoded_parts(data, layout, checkpoints.encoded_prefix, shards)
    rows = TrainingRows(data, layout, parts, left_out(data.manifest, job.settings), devices.worker, devices.workers)
    trainer = Trainer(job, rows, devices, plan)
    if saved:
        trainer.restore(checkpoints.round(saved.round, trainer.ranker))
    elif job.earlier:
        warm_start.carry_weights(job.earlier, data, trainer)
    return trainer, plan
