"""Finding the run that a warm start or an update goes on from."""

import itertools
import os
from typing import Any

from cctl_tf import files
from cctl_tf.errors import Note, Say, UserError
from cctl_tf.runs.folder import Run
from cctl_tf.serving.scoring import live_version, made_by
from cctl_tf.settings import Logs, Settings, bindings, with_bindings

# Settings that give a model its shape, which a warm start therefore takes from the earlier run.
_SHAPING = (
    "Network.backbone",
    "Network.embedding_size",
    "Network.units",
    "Network.statistics",
    "Network.extra_statistics",
    "Transfer.rows",
    "Transfer.statistics",
    "Transfer.control",
    "Transfer.san_units",
    "Preparation.history_length",
)


def is_run(folder: str) -> bool:
    return bool(files.gfile.exists(os.path.join(folder, "run.json")))


def _is_sound(run: Run) -> bool:
    """Whether the run finished, and its model was not held back for bad labels or scores."""
    if not run.finished:
        return False
    publication = run.results().publication
    return not (publication and publication.spoiled)


def runs_inside(folder: str) -> list[Run]:
    """The `train` runs in a folder, from the last by name to the first."""
    inside = (Run(os.path.join(folder, name)) for name in reversed(files.entries(folder)))
    return [run for run in inside if is_run(run.folder) and run.record()["identity"]["command"] == "train"]


def run_to_update(named: files.PathLike, base: str | None) -> Run:
    """Of a folder of runs, the one whose model is live under `base`, or else the last that passed its checks."""
    run = Run(named)
    if not is_run(run.folder):
        finished = [inside for inside in runs_inside(run.folder) if inside.finished]
        live = made_by(live_version(base) or "") if base else None
        is_live = (inside for inside in finished if inside.digest() == live)
        run = next(itertools.chain(is_live if live else (), filter(_is_sound, finished)), run)
    run.results()  # Raises an error that says what is wrong, if the folder is no run.
    return run


def last_sound_run(named: files.PathLike, output: Run, say: Say) -> Run | None:
    """Finds the run to warm-start from. If the named one is unfinished or spoiled, it goes back to that run's own.

    Given a folder of runs, it uses the last by name that passed its checks. An `output` that is being resumed then
    keeps the run that it started from. There is none if `output` is the first run in that folder.
    """
    run = Run(named)
    if not is_run(run.folder):
        own_path = os.path.realpath(output.folder)
        candidates = [inside for inside in runs_inside(run.folder) if os.path.realpath(inside.folder) != own_path]
        started_from = output.record().get("warm_start") if is_run(output.folder) else None
        if started_from:
            return Run(started_from)
        is_first = not any(inside.finished for inside in candidates)
        if is_first and os.path.dirname(own_path) == os.path.realpath(run.folder):
            say(Note(f"{run.folder} has no finished run yet, so this one starts from nothing."))
            return None
        run = next(filter(_is_sound, candidates), run)
    while is_run(run.folder) and not _is_sound(run):
        why = "was held back" if run.finished else "is unfinished"
        before = run.record().get("warm_start")
        if not before:
            raise UserError(
                f"{run.folder} {why}, and went on from no other run; name an earlier one, or a folder of runs"
            )
        say(Note(f"{run.folder} {why}, so this run goes on from {before}."))
        run = Run(before)
    run.results()  # Raises an error that says what is wrong, if the folder is no run.
    return run


def go_on_from(before: Run, logs: Any, settings: Settings) -> Settings:
    """Today's settings, with the earlier run's wherever they shape the model and were left at their defaults."""
    if not isinstance(logs, Logs):
        raise UserError("--warm_start needs raw logs, not --prepared")
    was = bindings(before.settings())
    now = bindings(settings)
    default = bindings(Settings())
    if not before.data().manifest.has_target:  # It had no control, and this run may start one.
        was["Transfer.control"] = now["Transfer.control"]
    for name in _SHAPING:
        if now[name] not in (was[name], default[name]):
            changed = f"{name} was {was[name]!r} and is now {now[name]!r}"
            raise UserError(f"a warm start must keep the model of {before.folder}, but {changed}")
    inherited = {name: was[name] for name in _SHAPING if now[name] != was[name]}
    if "Transfer.rows" in inherited:
        inherited["Settings.method"] = was["Settings.method"]
    return with_bindings(settings, inherited)
