"""Giving exports their version numbers, in a run's folder or under a base path."""

import dataclasses
import functools
import os
import tempfile
from collections.abc import Callable
from typing import Any

from cctl_tf import files
from cctl_tf.arguments import checked
from cctl_tf.errors import UserError
from cctl_tf.report.results import Publication, RunResults
from cctl_tf.runs import exporting, gate
from cctl_tf.runs.folder import Run
from cctl_tf.serving.scoring import DESCRIPTION, Description, Export, live_version
from cctl_tf.settings import Serving


@checked
def export(
    model: files.PathLike,
    export_dir: files.PathLike | None = None,
    serving: Serving | None = None,
    *,
    force: bool = False,
) -> dict[str, Any]:
    """Exports a finished run once more, as the next version in its own folder or under `export_dir`.

    Args:
        model: A run folder; or, to roll back, a published version's folder.
        export_dir: A base path to publish under, unless the check against the version that is live there fails.
        serving: In place of the run's own settings for the export.
        force: Publish without that check.

    Returns:
        The "export" folder and, with `export_dir`, the "published" folder (None if held back) and a "note".
    """
    if _made_by(folder := os.fspath(model)):
        offered = _roll_back(folder, export_dir, serving, force)
        return {"export": offered.published or folder} | dataclasses.asdict(offered)
    run = Run(folder)
    results, serving = run.results(), serving or run.settings().serving
    write = functools.partial(exporting.write, run, results, serving)
    with files.locked(run.folder):
        if export_dir is None:
            return {"export": _add_version(run.path("export"), write)}
        with files.locked(base := os.fspath(export_dir)), tempfile.TemporaryDirectory(prefix="cctl-tf-") as scratch:
            write(written := os.path.join(scratch, "export"))
            offered = _publish(run, results, serving, written, base, force)
        if offered.published and results.publication and not results.publication.published:
            run.write_results(dataclasses.replace(results, publication=offered))  # The user has vouched for it.
        return {"export": offered.published or live_version(run.path("export"))} | dataclasses.asdict(offered)


def export_run(run: Run, results: RunResults, export_dir: files.PathLike | None) -> None:
    """The end of `train`. A version that this run wrote before it was interrupted is kept rather than doubled."""
    serving, own = run.settings().serving, run.path("export")
    results.export = live_version(own) or _add_version(own, functools.partial(exporting.write, run, results, serving))
    if export_dir is not None:
        with files.locked(base := os.fspath(export_dir)):
            if (live := live_version(base)) and _made_by(live) == run.digest():
                results.publication = Publication(live, "")
            else:
                results.publication = _publish(run, results, serving, results.export, base)


def _roll_back(version: str, export_dir: files.PathLike | None, serving: Serving | None, force: bool) -> Publication:
    if export_dir is None or serving:
        raise UserError(f"{version} is an export: it can only be published again as it is, under --export_dir")
    base, own_base = os.fspath(export_dir), os.path.dirname(version.rstrip("/"))
    Export(version)  # Says so if it is damaged.
    with files.locked(base):
        if live_version(base) and not force and os.path.realpath(base) != os.path.realpath(own_base):
            return Publication(None, f"{version} comes with no held-out rows, so it cannot be compared.")
        return Publication(
            _add_version(base, functools.partial(files.copy_folder, version)), f"It is a copy of {version}."
        )


def _made_by(export: str) -> str | None:
    return Description.read(export).run if files.gfile.exists(os.path.join(export, DESCRIPTION)) else None


def _publish(
    run: Run, results: RunResults, serving: Serving, export: str, base: str, force: bool = False
) -> Publication:
    checked = Publication(export, "")
    if (live := live_version(base)) and not force and (maker := _made_by(live)) != run.digest():
        checked = Publication(None, f"{live} is not an export of cctl-tf, so it cannot be compared.")
        if maker:
            checked = gate.check(run, results, serving, export, live)
    if not checked.published:
        return checked
    return Publication(_add_version(base, functools.partial(files.copy_folder, export)), checked.note)


def _add_version(base: str, write: Callable[[str], None]) -> str:
    taken = (int(name) for name in files.entries(base) if name.isdecimal())
    with files.replacing(folder := os.path.join(base, str(max(taken, default=0) + 1))) as partial:
        write(partial)
    return folder
