"""Finding the run that a warm start goes on from."""

import os
from typing import Any

from cctl_tf import files
from cctl_tf.errors import Note, Say, UserError
from cctl_tf.runs.folder import Run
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


def _is_run(folder: str) -> bool:
    return bool(files.gfile.exists(os.path.join(folder, "run.json")))


def _is_sound(run: Run) -> bool:
    publication = run.results().publication if run.finished else None
    return run.finished and not (publication and publication.spoiled)


def last_sound_run(named: files.PathLike, output: Run, say: Say) -> Run:
    """The named run; or, if it failed or its model was held back as spoiled, the one that it went on from.

    A folder of runs stands for the last sound one in it, by name.
    """
    run = Run(named)
    if not _is_run(run.folder):
        inside = (Run(run.path(name)) for name in reversed(files.entries(run.folder)))
        others = (
            one
            for one in inside
            if _is_run(one.folder) and os.path.realpath(one.folder) != os.path.realpath(output.folder)
        )
        if _is_run(output.folder) and (started_from := output.record().get("warm_start")):
            return Run(started_from)
        run = next(filter(_is_sound, others), run)
    while _is_run(run.folder) and not _is_sound(run):
        why = "was held back" if run.finished else "is unfinished"
        if not (before := run.record().get("warm_start")):
            raise UserError(
                f"{run.folder} {why}, and went on from no other run; name an earlier one, or a folder of runs"
            )
        say(Note(f"{run.folder} {why}, so this run goes on from {before}."))
        run = Run(before)
    run.results()  # Says what is wrong with a folder that is no run.
    return run


def go_on_from(before: Run, logs: Any, settings: Settings) -> Settings:
    """Today's settings, with the earlier run's wherever they shape the model and were left at their defaults."""
    if not isinstance(logs, Logs):
        raise UserError("--warm_start needs raw logs, not --prepared")
    if logs.stream != before.data().manifest.streamed or (logs.stream and not before.results().refit):
        raise UserError("with --stream, a warm start goes on from a run that had both --stream and --refit")
    was, now, default = (bindings(one) for one in (before.settings(), settings, Settings()))
    for name in _SHAPING:
        if now[name] not in (was[name], default[name]):
            changed = f"{name} was {was[name]!r} and is now {now[name]!r}"
            raise UserError(f"a warm start must keep the model of {before.folder}, but {changed}")
    method = {"Settings.method": was["Settings.method"]} if now["Transfer.rows"] != was["Transfer.rows"] else {}
    return with_bindings(settings, {name: was[name] for name in _SHAPING if now[name] != was[name]} | method)
