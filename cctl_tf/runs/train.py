"""From logs to a finished run folder."""

import contextlib
import dataclasses
import datetime
import gc
import os
from typing import Any

import numpy as np

from cctl_tf import files
from cctl_tf.arguments import checked
from cctl_tf.dataset.prepare import prepare, prepare_refit
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.errors import Say, UserError, silent
from cctl_tf.io import frames
from cctl_tf.layers.backbones import BACKBONES
from cctl_tf.layers.statistics import STATISTIC_LAYERS
from cctl_tf.report import page, words
from cctl_tf.report.results import RunResults
from cctl_tf.runs import assessment, chain, choice, publish, scored_rows
from cctl_tf.runs.folder import CONTROL, MODEL, Run, models
from cctl_tf.runs.held_out import HeldOut, Scored
from cctl_tf.settings import Logs, Settings, bindings
from cctl_tf.spec import TARGET, parse_names
from cctl_tf.training.fit import fit
from cctl_tf.training.job import Earlier, Job
from cctl_tf.training.strategies import Devices
from cctl_tf.transfer.base import METHODS


@checked
def train(
    logs: Logs | files.PathLike,
    output_dir: files.PathLike,
    settings: Settings | None = None,
    *,
    warm_start: files.PathLike | None = None,
    refit: bool = False,
    export_dir: files.PathLike | None = None,
    strategy: str = "auto",
    say: Say | None = None,
) -> dict[str, Any]:
    """Trains, exports and reports. An unfinished run is resumed, and a finished one is left as it is.

    Args:
        logs: The logs, or a folder that `prepare` wrote.
        warm_start: A finished run to go on from with newer logs, or a folder of such runs.
        refit: Once the model is chosen, train it on the held-out rows too.
        export_dir: A base path to publish the export under.
        strategy: "auto", "single", "mirrored", "multi_worker", "parameter_server" or "tpu".
        say: Receives the data summary and the closing summary. With it, a terminal also shows a progress bar.

    Returns:
        The content of metrics.json. Workers other than the chief return an empty dict.
    """
    run, devices = Run(output_dir), Devices(strategy)
    tell = say if say and devices.is_chief else silent
    before = chain.last_sound_run(warm_start, run, tell) if warm_start else None
    chosen = chain.go_on_from(before, logs, settings or Settings()) if before else settings or Settings()
    check_settings(chosen)
    if export_dir:
        files.check_folder(os.fspath(export_dir))
    with contextlib.ExitStack() as stack:

        def start() -> None:
            stack.enter_context(files.locked(run.folder))
            run.claim({"command": "train", "--refit": refit}, {"": chosen}, before)
            take_data(run, logs, run.settings(), before.data(bool(before.results().refit)) if before else None)

        devices.on_chief(start)
        if run.finished:
            advice = " To publish it now, use `cctl-tf export`." if export_dir else ""
            tell(f"{run.folder} is already finished; nothing was changed.{advice}")
            return run.metrics() if devices.is_chief else {}
        words.tell_data(run.data().manifest.summary, tell)
        chosen = run.settings(chosen)
        saved = (run.checkpoints(name, again).progress() for name in models(chosen) for again in (False, True))
        if resumed := sum(progress.step for progress in saved if progress):
            tell(f"Resuming from step {resumed:,}.")

        for name, own in models(chosen).items():
            earlier = _earlier(before, name, bool(before.results().refit)) if before else None
            fit(Job(run.data(), own, run.checkpoints(name), run.path("tensorboard", name), earlier), devices, bool(say))
            gc.collect()
        if refit:
            _refit(run, devices, bool(say))
        if not devices.is_chief:
            return {}

        results, test_scores = _assess(run, refit, before)
        results.resumed_from_step = resumed
        gc.collect()
        publish.export_run(run, results, export_dir)
        if test_scores is not None:
            scored_rows.write(run, test_scores, results.export if refit else None)
        finish(run, results, chosen)
        tell(words.closing_summary(results, run.path("report.html")))
        return run.metrics()


def check_settings(settings: Settings) -> None:
    """Finds the classes that they name, before any work is done."""
    BACKBONES.find(settings.network.backbone)
    METHODS.find(settings.transfer.rows or "")
    for name in parse_names(settings.network.extra_statistics):
        STATISTIC_LAYERS.find(name)


def check_source(logs: Logs, settings: Settings) -> None:
    if settings.uses_source and not logs.source_specs:
        raise UserError(f"--source is required by {settings.method}, unless --domain_column splits --target in two")


def take_data(run: Run, logs: Logs | files.PathLike, settings: Settings, earlier: Prepared | None = None) -> None:
    """Prepares the run's data, or makes sure that what it has is this."""
    if isinstance(logs, Logs):
        with frames.scratch() as scratch:
            logs = scratch.logs(logs)
            check_source(logs, settings)
            data = prepare(logs, run.path("data"), settings.preparation, earlier)
    else:
        check_source(Prepared(logs).manifest.origin.flags, settings)
        data = run.adopt(Prepared(logs), settings)
    for name, rows in ((TARGET, "training"), ("valid", "validation")):
        if not 0 < (split := data.manifest.splits[name]).rate < 1:
            files.remove(run.path("data"))
            given = data.manifest.origin.logs
            raise UserError(
                f"{given[name] or given[TARGET]}, column {data.manifest.task.labels[0]!r}: the {split.rows:,} {rows} "
                f"rows hold {split.clicks:,} clicks; training needs both classes there. Add rows, or give --valid"
            )
    if not run.finished:
        run.write_config(settings)


def finish(run: Run, results: RunResults, settings: Settings) -> None:
    results.name = os.path.basename(
        run.folder.rstrip("/") if files.is_remote(run.folder) else os.path.abspath(run.folder)
    )
    results.date = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%d %H:%M UTC")
    files.write_text(run.path("report.html"), page.render(results, bindings(settings)))
    run.write_results(results)


def _earlier(run: Run, name: str, refit: bool) -> Earlier:
    checkpoints = run.checkpoints(name, refit)
    return Earlier(checkpoints, checkpoints.layout(run.data(refit).manifest, models(run.settings())[name]))


def _refit(run: Run, devices: Devices, show_progress: bool) -> None:
    """Counts the held-out rows, and makes one epoch over them for the embeddings.

    Dense weights stay, and so the calibration holds. Every model is refitted, for a warm start to go on from.
    """
    devices.on_chief(lambda: prepare_refit(run.data(), run.path("refit-data"), run.settings().preparation))
    for name, settings in models(run.settings()).items():
        schedule = dataclasses.replace(settings.schedule, passes=1, evaluations=1)
        job = Job(
            run.data(refit=True),
            dataclasses.replace(
                settings, schedule=schedule, optimizer=dataclasses.replace(settings.optimizer, dense_rate=0.0)
            ),
            run.checkpoints(name, refit=True),
            run.path("tensorboard", f"{name}-refit"),
            _earlier(run, name, refit=False),
            run.checkpoints(name).finished().mean_sync_share(),
        )
        fit(job, devices, show_progress)
        gc.collect()


def _assess(run: Run, refit: bool, before: Run | None) -> tuple[RunResults, np.ndarray | None]:
    """The results, and the chosen model's scores of any test rows."""
    held_out = HeldOut(run.data())
    scored = {
        name: Scored.of(held_out, own, run.checkpoints(name), explain=True)
        for name, own in models(run.settings()).items()
    }
    chosen = choice.choose(held_out, scored[MODEL], scored.get(CONTROL), before.results() if before else None)
    results = assessment.assess(held_out, scored[MODEL], scored.get(CONTROL), chosen)
    if refit:  # No row is held out from it, so it keeps the calibration that unseen rows gave.
        results.refit = {"rows": run.checkpoints(results.exported, refit=True).finished().rows}
    return results, chosen.scores.get("test")
