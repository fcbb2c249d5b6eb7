"""Finding the run that a warm start goes on from."""

import os

from cctl_tf import files
from cctl_tf.errors import Note, Say, UserError
from cctl_tf.runs.folder import Run


def _is_run(folder: str) -> bool:
    return bool(files.gfile.exists(os.path.join(folder, "run.json")))


def _is_sound(run: Run) -> bool:
    return run.finished and not run.metrics().get("spoiled")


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
    run.metrics()  # Says what is wrong with a folder that is no run.
    return run
