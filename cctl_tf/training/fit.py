"""Training one model, from its start or from where its checkpoints left off."""

import contextlib
import dataclasses

from cctl_tf import files
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.models import fitting
from cctl_tf.models.architecture import Architecture
from cctl_tf.models.encodings import EncodingLayout
from cctl_tf.models.layout import Layout
from cctl_tf.models.scoring import in_chunks
from cctl_tf.settings import Settings
from cctl_tf.spec import SOURCE, TARGET
from cctl_tf.training import actions, memory, warm_start
from cctl_tf.training.checkpoints import Checkpoints, Progress
from cctl_tf.training.controller import Action, Controller
from cctl_tf.training.inputs import TrainingRows
from cctl_tf.training.plan import Plan, make_plan
from cctl_tf.training.strategies import Devices
from cctl_tf.training.trainer import Trainer
from cctl_tf.training.warm_start import Earlier

_LONG_STEPS = 1000


@dataclasses.dataclass(frozen=True)
class Job:
    """One model to train.

    Attributes:
        tensorboard: The folder for its scalars.
        earlier: A model to go on from.
        refit_share: For a refit, the share that each sync takes. Validation rows then steer nothing.
    """

    data: Prepared
    settings: Settings
    checkpoints: Checkpoints
    tensorboard: str
    earlier: Earlier | None = None
    refit_share: float | None = None


def fit(job: Job, devices: Devices, show_progress: bool = False) -> Progress:
    """Trains to the end.

    Raises:
        Preempted: On SIGTERM.
    """
    if (saved := job.checkpoints.progress()) and saved.finished:
        return saved
    trainer, plan = set_up(job, devices)
    settings, checkpoints = job.settings, job.checkpoints
    progress, evaluate = saved or Progress(), actions.Evaluate(trainer, plan)
    with contextlib.ExitStack() as stack:
        save = actions.Save(trainer, checkpoints, devices, stack.enter_context(actions.noting_sigterm()))
        if not saved:
            evaluate.measure(progress)
            save(progress)
        todo: list[Action] = [evaluate, actions.StopEarly(settings.schedule.patience)]
        if devices.is_chief:
            steps = plan.rounds * plan.steps
            todo.append(stack.enter_context(actions.logging_to(job.tensorboard, settings.method, steps, show_progress)))
        Controller(trainer, plan, [*todo, save]).run(progress)
    return progress


def set_up(job: Job, devices: Devices) -> tuple[Trainer, Plan]:
    data, settings, checkpoints, saved = job.data, job.settings, job.checkpoints, job.checkpoints.progress()
    files.gfile.makedirs(checkpoints.folder)
    architecture = job.earlier.layout.layout.architecture if job.earlier else Architecture.full(data.manifest, settings)
    layout = EncodingLayout(Layout(data.manifest, architecture))
    memory.check(layout, settings)
    plan = make_plan(settings, data.training_rows(TARGET), data.training_rows(SOURCE), devices.replicas)
    rows = TrainingRows(data, layout, checkpoints.encoded_prefix)
    trainer = Trainer(rows, settings, devices, job.refit_share, plan.rounds * plan.steps >= _LONG_STEPS)
    if saved:
        trainer.restore(checkpoints.round(saved.round, trainer.ranker))
    else:
        carried = warm_start.carried_sums(job.earlier, data, trainer.ranker) if job.earlier else {}
        if job.earlier:
            warm_start.carry_weights(job.earlier, data, trainer)
        trainer.method.start()
        weigher = devices.everywhere(trainer.method.weigher) if trainer.method.has_selector else None  # type: ignore
        weigh = (lambda batch: in_chunks(weigher, batch)) if weigher and settings.source_statistics else None
        statistics = fitting.fit(data, trainer.encodings, settings.network.folds, weigh, carried, rows.encoded_prefix)
        devices.on_chief(lambda: checkpoints.save_start(architecture, statistics))
    checkpoints.statistics(trainer.ranker).load_first_rows(trainer.encodings.named_weights())
    return trainer, plan
