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
from cctl_tf.runs.ledger import Ledger
from cctl_tf.runs.loading import Model
from cctl_tf.serving.scoring import Description, Export, live_version, made_by
from cctl_tf.settings import Serving

_WAIT_SECONDS = 600  # For a base path, which an update and a nightly run may both want at once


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
    folder = (isinstance(model, Model) and model.run_folder) or os.fspath(model)
    if made_by(folder):  # It is an export already, and not a run.
        publication = _roll_back(folder, export_dir, serving, force)
        return {"export": publication.published or folder} | dataclasses.asdict(publication)
    run = Run(folder)
    results = run.results()
    serving = serving or run.settings().serving
    with files.locked(run.folder):
        write = functools.partial(exporting.write, run, results, serving, Ledger(run).current())
        if export_dir is None:
            return {"export": add_version(run.path("export"), write)}
        base = os.fspath(export_dir)
        with files.locked(base, _WAIT_SECONDS), tempfile.TemporaryDirectory(prefix="cctl-tf-") as scratch:
            candidate = os.path.join(scratch, "export")
            write(candidate)
            publication = _publish(run, results, serving, candidate, base, force)
        was_held_back = results.publication and not results.publication.published
        if publication.published and was_held_back:
            run.write_results(dataclasses.replace(results, publication=publication))  # The user has vouched for it.
        return {"export": publication.published or live_version(run.path("export"))} | dataclasses.asdict(publication)


def export_run(run: Run, results: RunResults, export_dir: files.PathLike | None) -> None:
    """Ends `train`: exports the run, offers it to any `export_dir`, and notes both in `results`.

    A version that this run wrote before it was interrupted is kept, and not written a second time.
    """
    serving = run.settings().serving
    run_base = run.path("export")
    write = functools.partial(exporting.write, run, results, serving, run.stage(bool(results.refit)))
    results.export = live_version(run_base) or add_version(run_base, write)
    if export_dir is None:
        return
    base = os.fspath(export_dir)
    with files.locked(base, _WAIT_SECONDS):
        live = live_version(base)
        if live and made_by(live) == run.digest():
            results.publication = Publication(live, "")
        else:
            results.publication = _publish(run, results, serving, results.export, base)


def _roll_back(version: str, export_dir: files.PathLike | None, serving: Serving | None, force: bool) -> Publication:
    """Publishes a copy of an export as the newest version. To replace another base path's live one takes `force`."""
    if export_dir is None or serving:
        raise UserError(f"{version} is an export: it can only be published again as it is, under --export_dir")
    base = os.fspath(export_dir)
    version_base = os.path.dirname(version.rstrip("/"))
    Export(version)  # Raises if it is damaged.
    with files.locked(base, _WAIT_SECONDS):
        if live_version(base) and not force and os.path.realpath(base) != os.path.realpath(version_base):
            return Publication(None, f"{version} comes with no held-out rows, so it cannot be compared.")
        copy = add_version(base, functools.partial(files.copy_folder, version))
        return Publication(copy, f"It is a copy of {version}.")


def _publish(
    run: Run, results: RunResults, serving: Serving, export: str, base: str, force: bool = False
) -> Publication:
    """Copies an export under `base` as the next version, unless the gate holds it back.

    There is no check with `force`, or if no version is live, or if the live one is from this same run.
    """
    note = ""
    live = live_version(base)
    if live and not force:
        live_run = made_by(live)
        if not live_run:
            return Publication(None, f"{live} is not an export of cctl-tf, so it cannot be compared.")
        if live_run != run.digest():
            verdict = gate.check(run, results, serving, export, live)
            if not verdict.published:
                return dataclasses.replace(verdict, live=live)
            note = verdict.note
    return Publication(add_version(base, functools.partial(files.copy_folder, export)), note, live=live)


def publish_update(run: Run, export: str, base: str, keep: int, is_new: bool) -> Publication:
    """Publishes a run's newest export if that run is the live one there, or if none is and it was not held back.

    Args:
        is_new: Whether it has just been written. If not, it is published only if an earlier update failed to.
    """
    with files.locked(base, _WAIT_SECONDS):
        live = live_version(base)
        publication = run.results().publication
        if live and made_by(live) != run.digest():
            return Publication(None, f"{live} is live, and is not of {run.folder}. Update the run that it is of.")
        if not live and publication and not publication.published:
            return Publication(None, f"{run.folder} was held back.")
        if live and not is_new:
            own = (version for version in _updates_under(base) if made_by(version) == run.digest())
            if max((Description.read(version).update for version in own), default=0) >= Description.read(export).update:
                return Publication(live, "")
        published = add_version(base, functools.partial(files.copy_folder, export))
        prune(base, keep)
        return Publication(published, "", live=live)


def _updates_under(base: str) -> list[str]:
    """The versions that updates wrote, from the oldest."""
    versions = (os.path.join(base, name) for name in sorted(filter(str.isdecimal, files.entries(base)), key=int))
    return [version for version in versions if made_by(version) and Description.read(version).update]


def prune(base: str, keep: int) -> None:
    """Deletes the versions that updates wrote, but for the newest. Those of training stay, to roll back to."""
    for version in _updates_under(base)[:-keep]:
        files.remove(os.path.join(version, "saved_model.pb"))  # From here on it is no version, whatever is left.
        files.remove(version)


def add_version(base: str, write: Callable[[str], None]) -> str:
    """Has `write` fill the next numbered folder under `base`, which appears only once it is whole. Returns its path."""
    versions = [int(name) for name in files.entries(base) if name.isdecimal()]
    folder = os.path.join(base, str(max(versions, default=0) + 1))
    with files.replacing(folder) as partial:
        write(partial)
    return folder
