"""Learning the held-out rows once the model is chosen, so that the export has seen the newest rows.

Dense weights stay, and so the calibration holds. The rows are counted, and where many ids have embeddings these get one
epoch over them.
"""

import dataclasses
import gc
from collections.abc import Iterable

from cctl_tf.dataset import further
from cctl_tf.dataset.manifest import Manifest
from cctl_tf.runs.folder import Run, Stage, models
from cctl_tf.spec import HELD_OUT, SOURCE
from cctl_tf.training import side_by_side
from cctl_tf.training.counting_on import count_on
from cctl_tf.training.fit import fit
from cctl_tf.training.job import Earlier, Job
from cctl_tf.training.strategies import Devices


def splits_to_learn(run: Run) -> list[str] | None:
    """The held-out splits that the refit learns, besides the source rows that were kept out. None for no refit."""
    data = run.data()
    manifest = data.manifest
    if run.goes_on_from_refit:
        return [split for split in HELD_OUT if split in manifest.splits]
    if run.record()["identity"].get("--norefit", True):  # Older runs had no refit by default.
        return None
    own = _own_splits(manifest)
    has_source_rows = run.settings().uses_source and data.held_out_rows(SOURCE)
    return own if own or has_source_rows else None


def _own_splits(manifest: Manifest) -> list[str]:
    return [split for split in HELD_OUT if split in manifest.splits and not manifest.origin.logs[split]]


def earlier_model(run: Run, name: str, stage: Stage) -> Earlier:
    checkpoints = stage.checkpoints(name)
    return Earlier(checkpoints, checkpoints.layout(stage.data.manifest, models(run.settings())[name]))


def prepare(run: Run, splits: list[str]) -> None:
    preparation = run.settings().preparation
    if not run.goes_on_from_refit:
        preparation = dataclasses.replace(preparation, kept_rows=0)
    further.prepare_refit(run.data(), splits, run.stage(refit=True).data_folder, preparation)


def train_embeddings(run: Run, splits: list[str], devices: Devices, show_progress: bool) -> None:
    """Refits each model that has embeddings of many ids, if there are target rows for them. All workers call it."""
    for name, settings in models(run.settings()).items():
        earlier = earlier_model(run, name, run.stage())
        checkpoints = run.checkpoints(name, refit=True)
        if not (splits and earlier.layout.architecture.learns_ids) and not _is_half_trained(run, name):
            continue
        devices.on_chief(lambda: prepare(run, splits), run.folder)
        schedule = dataclasses.replace(settings.schedule, passes=1, evaluations=1)
        optimizer = dataclasses.replace(settings.optimizer, dense_rate=0.0)
        job = Job(
            run.data(refit=True),
            dataclasses.replace(settings, schedule=schedule, optimizer=optimizer),
            checkpoints,
            run.path("tensorboard", f"{name}-refit"),
            earlier,
            earlier.checkpoints.finished().mean_sync_share(),
        )
        fit(job, devices, show_progress)
        gc.collect()


def _is_half_trained(run: Run, name: str) -> bool:
    progress = run.checkpoints(name, refit=True).progress()
    return bool(progress and not progress.finished)


def count(run: Run, splits: list[str], served: Iterable[str]) -> None:
    """Refits, by counting alone, any other model that is `served`, or that a warm start will go on from."""
    prepare(run, splits)
    settings = models(run.settings())

    def count_model(name: str) -> None:
        earlier = earlier_model(run, name, run.stage())
        count_on(earlier, run.data(refit=True), settings[name], run.checkpoints(name, refit=True), is_update=False)
        gc.collect()

    with side_by_side.blas_threads(run.data().manifest):
        side_by_side.each(run.data().manifest, count_model, settings if run.goes_on_from_refit else served)
