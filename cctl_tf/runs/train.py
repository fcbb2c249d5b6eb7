"""The pipeline from logs to a finished run folder: prepare, fit statistics, train, refit, evaluate, export."""

import contextlib
import dataclasses
import datetime
import functools
import gc
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cctl_tf import files
from cctl_tf.arguments import checked
from cctl_tf.dataset.continuing import Counted
from cctl_tf.dataset.prepare import complete_stream, prepare, scratch_for
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.dataset.staging import spec_of
from cctl_tf.errors import Say, UserError, silent
from cctl_tf.io.parallel import meanwhile
from cctl_tf.layers import recommenders
from cctl_tf.layers.backbones import BACKBONES
from cctl_tf.models.statistics import find_layer
from cctl_tf.report import page, words
from cctl_tf.report.notebook import RunMetrics
from cctl_tf.report.results import RunResults
from cctl_tf.runs import assessment, chain, choice, diagnostics, publish, ranking, scored_rows
from cctl_tf.runs import refit as refits
from cctl_tf.runs.folder import CONTROL, MODEL, Run, models
from cctl_tf.runs.held_out import HeldOut, Scored
from cctl_tf.runs.ledger import Ledger
from cctl_tf.serving.trained import Trained
from cctl_tf.settings import Logs, Settings, bindings, with_bindings
from cctl_tf.spec import DOMAINS, TARGET, parse_names
from cctl_tf.storage.checkpoints import Checkpoints
from cctl_tf.tasks import pools, work
from cctl_tf.training import side_by_side
from cctl_tf.training.fit import fit, fit_with_control
from cctl_tf.training.job import Job
from cctl_tf.training.strategies import Devices
from cctl_tf.transfer.base import METHODS


@checked
def train(
    logs: Logs | files.PathLike,
    output_dir: files.PathLike,
    settings: Settings | None = None,
    *,
    warm_start: files.PathLike | None = None,
    refit: bool | None = None,
    export_dir: files.PathLike | None = None,
    strategy: str = "auto",
    cluster: str | None = None,
    say: Say | None = None,
) -> RunMetrics:
    """Trains, exports and reports. An unfinished run is resumed, and a finished one is left as it is.

    Args:
        logs: The logs, or a folder that `prepare` wrote.
        warm_start: A finished run to go on from with newer logs, or a folder of such runs.
        refit: Which held-out rows are learnt before the export. By default those that the run itself held out; with
            True also the files given as `valid` and `test`; with False none. Events, or no target, imply True.
        export_dir: A base path to publish the export under.
        strategy: "auto", "single", "mirrored", "multi_worker", "parameter_server" or "tpu".
        cluster: The address of a Ray cluster to prepare and count on.
        say: Receives the data summary and the closing summary. With it, a terminal also shows a progress bar.

    Returns:
        The content of metrics.json, which is empty for workers other than the chief. It also stands for the folder.
    """
    run = Run(output_dir)
    devices = Devices(strategy)
    tell = say if say and devices.is_chief else silent
    earlier_run = chain.last_sound_run(warm_start, run, tell) if warm_start else None
    settings = settings or Settings()
    if earlier_run:
        settings = chain.go_on_from(earlier_run, logs, settings)
    if not _flags_of(logs).gives("target"):  # A model of the stand-ins alone would be no control.
        settings = with_bindings(settings, {"Transfer.control": False})
    check_settings(settings)
    if export_dir:
        files.check_folder(os.fspath(export_dir))

    with contextlib.ExitStack() as lock:
        # 1. Prepare: read and split the logs, and write them as records.
        def start() -> None:
            lock.enter_context(pools.using(cluster, show_progress=bool(say)))
            _claim_and_prepare(run, logs, settings, refit, earlier_run, lock)

        devices.on_chief(start, run.folder)
        if run.finished:
            advice = " To publish it now, use `cctl-tf export`." if export_dir else ""
            tell(f"{run.folder} is already finished; nothing was changed.{advice}")
            return RunMetrics(run.metrics() if devices.is_chief else {}, run.folder)
        words.tell_data(run.data().manifest.summary, tell)
        run_settings = run.settings(settings)
        saved_steps = _saved_steps(run, run_settings)
        if saved_steps:
            tell(f"Resuming from step {saved_steps:,}.")

        # 2. Fit statistics, and 3. train: both for the transfer model and for its control.
        _fit_statistics_and_train(run, run_settings, earlier_run, devices, show_progress=bool(say))

        # 4. Refit the embeddings, where there are many, on the held-out rows.
        refit_splits = refits.splits_to_learn(run)
        if refit_splits is not None:
            refits.train_embeddings(run, refit_splits, devices, show_progress=bool(say))
        if not devices.is_chief:
            return RunMetrics({}, run.folder)

        # 5. Evaluate: calibrate, choose between the two models, and measure them on held-out rows.
        results, test_scores, diagnose = _evaluate(run, earlier_run)
        results.resumed_from_step = saved_steps
        with meanwhile(diagnose, in_thread=side_by_side.is_small(run.data().manifest)) as diagnosed:
            gc.collect()

            # 6. Count the held-out rows into what is exported. It keeps the calibration that unseen rows gave.
            if refit_splits is not None:
                refits.count(run, refit_splits, results.served_models)
                rows = sum(run.data(refit=True).manifest.splits[domain].rows for domain in DOMAINS)
                results.refit = {"rows": rows, "splits": refit_splits}

            # 7. Export, and report.
            publish.export_run(run, results, export_dir)
            if test_scores is not None:
                scored_rows.write(run, test_scores, results.export if results.refit else None)
        results = dataclasses.replace(results, **diagnosed.result())
        finish(run, results, run_settings)
        tell(words.closing_summary(results, run.path("report.html")))
        return RunMetrics(run.metrics(), run.folder)


def _flags_of(logs: Logs | files.PathLike) -> Logs:
    return logs if isinstance(logs, Logs) else Prepared(logs).manifest.origin.flags


def _claim_and_prepare(
    run: Run,
    logs: Logs | files.PathLike,
    settings: Settings,
    refit: bool | None,
    earlier_run: Run | None,
    lock: contextlib.ExitStack,
) -> None:
    """Locks the run's folder until `lock` closes, checks that it holds no other run, and prepares the data in it."""
    work.check_folder(run.folder)
    lock.enter_context(files.locked(run.folder))
    run.claim({"command": "train", "--refit": bool(refit), "--norefit": refit is False}, {"": settings}, earlier_run)
    stored_settings = run.settings()
    if earlier_run:
        earlier_data = earlier_run.data(earlier_run.goes_on_from_refit)
        take_data(run, logs, stored_settings, earlier_data, Ledger(earlier_run).counted())
    else:
        take_data(run, logs, stored_settings)


def _saved_steps(run: Run, settings: Settings) -> int:
    """The steps that an interrupted run has already taken, over all of its models and their refits."""
    saved = (run.checkpoints(name, refit).progress() for name in models(settings) for refit in (False, True))
    return sum(progress.step for progress in saved if progress)


def _fit_statistics_and_train(
    run: Run, settings: Settings, earlier_run: Run | None, devices: Devices, show_progress: bool
) -> None:
    jobs = []
    for name, model_settings in models(settings).items():
        earlier = None
        # A run with no target has no control.
        if earlier_run and name in models(earlier_run.settings()) and not run.data().manifest.recounts:
            earlier = refits.earlier_model(earlier_run, name, earlier_run.stage(earlier_run.goes_on_from_refit))
        jobs.append(Job(run.data(), model_settings, run.checkpoints(name), run.path("tensorboard", name), earlier))
    if len(jobs) == 1:
        fit(jobs[0], devices, show_progress)
    else:
        fit_with_control(jobs[0], jobs[1], devices, show_progress)
    gc.collect()


def check_settings(settings: Settings) -> None:
    """Looks up each class that the settings name, so that a wrong name fails before any work is done."""
    recommenders.load()  # So does the wrong Keras, and the classes' own modules may need the right one.
    BACKBONES.find(settings.network.backbone)
    METHODS.find(settings.transfer.rows or "")
    for name in parse_names(settings.network.extra_statistics):
        find_layer(name)


def check_source(logs: Logs, settings: Settings) -> None:
    if settings.uses_source and not logs.source_specs:
        raise UserError(f"--source is required by {settings.method}, unless --domain_column splits --target in two")


def take_data(
    run: Run,
    logs: Logs | files.PathLike,
    settings: Settings,
    earlier: Prepared | None = None,
    updates: Sequence[Counted] = (),
) -> None:
    """Prepares the logs in the run's folder, or adopts prepared data. Data that is already there must be the same."""
    if isinstance(logs, Logs):
        with scratch_for(run.path("data")) as scratch:
            logs = scratch.logs(logs)
            if not earlier or earlier.manifest.has_target:
                check_source(logs, settings)
            data = prepare(logs, run.path("data"), settings.preparation, earlier, updates)
    else:
        check_source(Prepared(logs).manifest.origin.flags, settings)
        data = run.adopt(Prepared(logs), settings)
    if data.manifest.streams and not run.finished:
        for name in files.entries(run.path("checkpoints")):
            if not name.endswith(run.stage(refit=True).suffix):
                Checkpoints(run.path("checkpoints", name)).forget_counts()
        data = complete_stream(data, settings.preparation, earlier)
    _require_both_classes(run, data)
    if not run.finished:
        run.write_config(settings)


def _require_both_classes(run: Run, data: Prepared) -> None:
    """Refuses training or validation rows of one class, and removes the data so that the folder can be used again."""
    for name, purpose in ((TARGET, "training"), ("valid", "validation")):
        split = data.manifest.splits[name]
        if not 0 < split.rate < 1:
            files.remove(run.path("data"))
            given = data.manifest.origin.flags
            spec = spec_of(given, name) or spec_of(given, TARGET)
            raise UserError(
                f"{spec}, column {data.manifest.task.labels[0]!r}: the {split.rows:,} "
                f"{purpose} rows hold {split.clicks:,} clicks; training needs both classes there. "
                "Add rows, or give --valid"
            )


def finish(run: Run, results: RunResults, settings: Settings) -> None:
    """Writes report.html, and last metrics.json, which marks the run as finished."""
    results.name = os.path.basename(
        run.folder.rstrip("/") if files.is_remote(run.folder) else os.path.abspath(run.folder)
    )
    results.date = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%d %H:%M UTC")
    files.write_text(run.path("report.html"), page.render(results, bindings(settings)))
    run.write_results(results)


def _evaluate(run: Run, earlier_run: Run | None) -> tuple[RunResults, np.ndarray | None, Callable[[], dict[str, Any]]]:
    """Returns the results; the chosen model's scores of any test rows, [rows, labels]; and a call for `diagnostics`."""
    held_out = HeldOut(run.data())
    settings = models(run.settings())
    loaded = {name: Trained(held_out.data, settings[name], run.checkpoints(name)) for name in settings}
    scored = {name: Scored.of(held_out, settings[name], run.checkpoints(name), loaded[name]) for name in settings}
    earlier_results = earlier_run.results() if earlier_run else None
    chosen = choice.choose(held_out, scored[MODEL], scored.get(CONTROL), earlier_results)
    results = assessment.assess(held_out, scored[MODEL], scored.get(CONTROL), chosen)
    if held_out.data.manifest.has_events:
        results.ranking = ranking.of_run(held_out.data, held_out.verdict_split, scored)
    diagnose = functools.partial(diagnostics.measure, held_out, scored[MODEL], loaded, chosen.exported)
    return results, chosen.scores.get("test"), diagnose
