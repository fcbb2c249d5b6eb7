"""From logs to a finished run folder."""

import contextlib
import dataclasses
import gc
import os
from typing import Any

from cctl_tf import files
from cctl_tf.data import origin
from cctl_tf.data.prepare import prepare, prepare_refit
from cctl_tf.data.prepared import Prepared
from cctl_tf.errors import Say, UserError
from cctl_tf.layers import backbones
from cctl_tf.layers.layout import Layout
from cctl_tf.report import page, words
from cctl_tf.runs import chain, findings, publish
from cctl_tf.runs.folder import CONTROL, MODEL, Run, identity, models
from cctl_tf.schema import TARGET
from cctl_tf.settings import Logs, Settings, bindings, from_dict
from cctl_tf.training.devices import Devices
from cctl_tf.training.loop import Job, fit
from cctl_tf.training.warm_start import Earlier

# Settings that give a model its shape, which a warm start must therefore keep.
_SHAPING = (
    "Network.backbone",
    "Network.embedding_size",
    "Network.units",
    "Network.statistics",
    "Transfer.rows",
    "Transfer.statistics",
    "Transfer.control",
    "Transfer.san_units",
    "Preparation.history_length",
)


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
        warm_start: A finished run to go on from, with newer logs alone.
        refit: Once the model is chosen, train it on the held-out rows too.
        export_dir: A base path to publish the export under.
        strategy: "auto", "single", "mirrored", "multi_worker", "parameter_server" or "tpu".
        say: Receives the data summary and the closing summary. With it, a terminal also shows a progress bar.

    Returns:
        The content of metrics.json. Workers other than the chief return an empty dict.
    """
    run, chosen, devices = Run(output_dir), settings or Settings(), Devices(strategy)
    backbones.find(chosen.network.backbone)
    if export_dir:
        files.check_folder(os.fspath(export_dir))
    tell = say if say and devices.is_chief else lambda _: None
    before = _check_warm_start(chain.last_sound_run(warm_start, run, tell), logs, chosen) if warm_start else None
    with contextlib.ExitStack() as stack:

        def start() -> None:
            stack.enter_context(files.locked(run.folder))
            run.claim({"command": "train", "--refit": refit} | identity(chosen), chosen, before)
            take_data(run, logs, chosen, before.data(bool(before.metrics()["refit"])) if before else None)

        devices.on_chief(start)
        if run.finished:
            advice = " To publish it now, use `cctl-tf export`." * bool(export_dir)
            tell(f"{run.folder} is already finished; nothing was changed.{advice}")
            return run.metrics() if devices.is_chief else {}
        words.tell_data(run.data().manifest.summary, tell)
        saved = (run.checkpoints(name, again).progress() for name in models(chosen) for again in (False, True))
        if resumed := sum(progress.step for progress in saved if progress):
            tell(f"Resuming from step {resumed:,}.")

        for name, own in models(chosen).items():
            earlier = _earlier(before, name, bool(before.metrics()["refit"])) if before else None
            fit(Job(run.data(), own, run.checkpoints(name), run.path("tensorboard", name), earlier), devices, bool(say))
            gc.collect()
        if refit:
            _refit(run, devices, bool(say))
        if not devices.is_chief:
            return {}

        found = _assess(run, refit) | {"resumed_from_step": resumed}
        gc.collect()
        found |= publish.export_run(run, found, export_dir)
        finish(run, found, chosen)
        tell(words.closing_summary(found, run.path("report.html")))
        return found


def take_data(run: Run, logs: Logs | files.PathLike, settings: Settings, earlier: Prepared | None = None) -> None:
    """Prepares the run's data, or makes sure that what it has is this."""
    if isinstance(logs, Logs):
        check_source(logs, settings)
        data = prepare(logs, run.path("data"), settings.preparation, earlier)
    else:
        check_source(from_dict(Logs, Prepared(logs).manifest.origin["logs"]), settings)
        data = run.adopt(Prepared(logs), settings)
    for name, rows in ((TARGET, "training"), ("valid", "validation")):
        if not 0 < (split := data.manifest.splits[name]).rate < 1:
            files.remove(run.path("data"))
            given = data.manifest.origin["logs"]
            raise UserError(
                f"{given[name] or given[TARGET]}, column {given['label']!r}: the {split.rows:,} {rows} rows "
                f"hold {split.clicks:,} clicks; training needs both classes there. Add rows, or give --valid"
            )
    if not run.finished:
        run.write_config(settings)


def check_source(logs: Logs, settings: Settings) -> None:
    if settings.uses_source and not (logs.source or logs.domain_column):
        raise UserError(f"--source is required by {settings.method}, unless --domain_column splits --target in two")


def finish(run: Run, found: dict[str, Any], settings: Settings) -> None:
    files.write_text(run.path("report.html"), page.render(found, bindings(settings)))
    files.write_json(run.path("metrics.json"), found)


def _check_warm_start(before: Run, logs: Logs | files.PathLike, settings: Settings) -> Run:
    refitted = before.metrics()["refit"]
    if not isinstance(logs, Logs):
        raise UserError("--warm_start needs raw logs, not --prepared")
    shaping = {name: value for name, value in identity(settings).items() if name in _SHAPING}
    if changed := origin.difference(before.record()["identity"], shaping):
        raise UserError(f"a warm start must keep the model of {before.folder}, but {changed}")
    if logs.stream != before.data().manifest.streamed or (logs.stream and not refitted):
        raise UserError("with --stream, a warm start goes on from a run that had both --stream and --refit")
    return before


def _earlier(run: Run, name: str, refit: bool) -> Earlier:
    return Earlier(run.checkpoints(name, refit), Layout(run.data(refit).manifest, models(run.settings())[name]))


def _refit(run: Run, devices: Devices, show_progress: bool) -> None:
    """One more pass, over the held-out rows. Every model gets it, so that a warm start finds them all up to date."""
    devices.on_chief(lambda: prepare_refit(run.data(), run.path("refit-data"), run.settings().preparation))
    for name, settings in models(run.settings()).items():
        progress = run.checkpoints(name).progress()
        assert progress
        schedule = dataclasses.replace(settings.schedule, passes=1, evaluations=1)
        job = Job(
            run.data(refit=True),
            dataclasses.replace(settings, schedule=schedule),
            run.checkpoints(name, refit=True),
            run.path("tensorboard", f"{name}-refit"),
            _earlier(run, name, refit=False),
            progress.share_taken(),
        )
        fit(job, devices, show_progress)
        gc.collect()


def _assess(run: Run, refit: bool) -> dict[str, Any]:
    held_out, trained = findings.HeldOut(run.data()), models(run.settings())
    scored = {name: findings.Scored.of(held_out, own, run.checkpoints(name)) for name, own in trained.items()}
    found: dict[str, Any] = findings.gather(held_out, scored[MODEL], scored.get(CONTROL)) | {"refit": None}
    if refit:
        # No row is held out from the refit, so it keeps the calibration that unseen rows gave.
        progress = run.checkpoints(found["exported"], refit=True).progress()
        assert progress
        found["refit"] = {"calibration": found["models"][found["exported"]]["calibration"], "rows": progress.rows}
    return found
