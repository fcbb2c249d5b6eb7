"""Staging the rows that an update is given, less those that have been counted."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from cctl_tf.dataset import continuing, counted, event_splits, kept, staging
from cctl_tf.dataset.manifest import Manifest
from cctl_tf.dataset.opening import NO_FILES, new_files
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.dataset.repeats import Repeats
from cctl_tf.dataset.staging import Staged
from cctl_tf.errors import UserError, nearest
from cctl_tf.io import sql
from cctl_tf.settings import Logs, Reading, is_frame
from cctl_tf.spec import DOMAINS, SOURCE, TARGET


def logs_of(manifest: Manifest, given: Mapping[str, Any], reading: Reading | None) -> Logs:
    """The run's own flags, with the `given` "source", "target" and their clicks in place of its files.

    Fields of `reading` that differ from the defaults replace the run's.
    """
    flags = manifest.origin.flags
    given = {name: rows for name, rows in given.items() if is_frame(rows) or rows}
    if not given.keys() & set(DOMAINS):
        raise UserError("update needs --source, --target or both")
    for domain in DOMAINS:
        clicks = f"{domain}_clicks"
        if domain in given and flags.gives(clicks) and clicks not in given:
            raise UserError(f"the run's {domain} logs its clicks apart, so update needs --{clicks} too")
    if SOURCE in given and not flags.gives(SOURCE):
        why = "its --target holds both domains" if flags.domain_column else "it has none"
        raise UserError(f"this run takes no --source, as {why}")

    changed = {name: value for name, value in vars(reading or Reading()).items() if _is_set(name, value)}
    reading = dataclasses.replace(flags.reading, **changed)
    for name in ("user_table", "item_table"):
        stored = getattr(flags.reading, name)
        if stored and name not in changed and not new_files(stored, (), may_be_absent=True):
            raise UserError(f"{stored}: the run's {name} is not there now; give --{name}, or in Python `reading`")
    return dataclasses.replace(
        flags,
        source=_sources(flags, manifest, given.get(SOURCE)),
        target=given.get(TARGET, NO_FILES),
        valid="",
        test="",
        stream=False,
        target_clicks=given.get("target_clicks", ""),
        source_clicks=given.get("source_clicks", ""),
        reading=reading,
        label=flags.label or ("" if flags.events else flags.task().labels[0]),
    )


def _is_set(name: str, value: Any) -> bool:
    return is_frame(value) or value != getattr(Reading, name)


def _sources(flags: Logs, manifest: Manifest, given: Any) -> Any:
    """One entry for each --source of the run. Those that are given are in its order, or by name."""
    if not flags.gives(SOURCE):
        return ""
    count = len(flags.source_specs)
    names = manifest.source_names.names
    if isinstance(given, dict) and count > 1:
        if unknown := sorted(given.keys() - set(names)):
            raise UserError(f"the run has no source {unknown[0]!r}; {nearest(unknown[0], names)}")
        return [given.get(name, NO_FILES) for name in names]
    if given is None:
        return [NO_FILES] * count
    listed = list(given.values()) if isinstance(given, dict) else given if isinstance(given, list | tuple) else [given]
    if len(listed) != count:
        raise UserError(f"update needs one --source for each of the run's, in order: {', '.join(names[:count])}")
    return listed


def stage(
    db: sql.Database,
    logs: Logs,
    skipped: Collection[str],
    data: Prepared,
    refit_splits: Sequence[str] | None,
    earlier_updates: Sequence[continuing.Counted],
) -> Staged:
    """Stages the files of `logs` but the `skipped` ones, and deletes the rows that a run has counted.

    Args:
        data: The run's training data.
        refit_splits: The held-out splits that its refit has learnt; None if it had no refit.
    """
    manifest = data.manifest
    staged = staging.stage(db, logs, skipped, manifest, is_update=True)
    if logs.events:
        event_splits.drop_blank_items(db, staged, logs)
    held_out = _refitted_rows(db, data, refit_splits)
    earlier_rows = {}
    for domain in DOMAINS:
        since = counted.earliest(db, staged, domain)
        paths = [part.path for part in earlier_updates if part.domain == domain and not part.ends_before(since)]
        updated = [kept.read(db, paths, manifest, manifest.task, domain)] if paths else []
        earlier_rows[domain] = counted.drop(db, staged, logs, data, domain, held_out[domain] + updated)
    if db.count(staged.rows[SOURCE]):
        target = sql.union([staged.rows[TARGET], earlier_rows[TARGET]])
        Repeats(db, staged, logs).drop_known_from_sources(manifest.links.sources, target)
        if logs.source_events and not logs.events:
            event_splits.draw_for_sources(db, staged, logs)
    return staged


def _refitted_rows(db: sql.Database, data: Prepared, refit_splits: Sequence[str] | None) -> dict[str, list[str]]:
    """For each domain, queries of the held-out rows that a run's refit has counted."""
    if refit_splits is None:
        return {domain: [] for domain in DOMAINS}
    held_out = continuing.held_out(db, data, data.manifest.task)
    is_logged = "label" if data.manifest.has_events else "true"
    target = [f"FROM ({held_out[split]}) WHERE {is_logged}" for split in refit_splits if split in held_out]
    return {TARGET: target, SOURCE: [held_out[SOURCE]]}
