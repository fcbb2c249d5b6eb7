"""Going on from an earlier run's data: whether today's logs may, and what becomes of the rows that it held out."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cctl_tf.dataset import counted, kept, origin, staging
from cctl_tf.dataset.counted import LATE_SHARE, share_learnt
from cctl_tf.dataset.manifest import Manifest
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.dataset.repeats import Repeats
from cctl_tf.dataset.staging import Staged, spec_of
from cctl_tf.errors import UserError
from cctl_tf.features.columns import Columns
from cctl_tf.io import sql
from cctl_tf.settings import Logs, Preparation
from cctl_tf.spec import DOMAINS, HELD_OUT, SOURCE, TARGET, Task, domain_of

# A change in any of these would change the meaning of what the earlier model has learnt.
_FIXED_SETTINGS = ("Logs.label", "Logs.label_threshold", "Logs.negative_rate", "Logs.list_separator", "Logs.events")
_NEWEST_QUANTILE = 0.98  # Stands for the newest learnt time, as the very newest rows may have had a wrong clock.
_SAMPLE_ROWS = 100_000  # Enough to estimate that quantile.


class Counted(NamedTuple):
    """A file of the staged rows that an update counted, and the time of its newest if they have times."""

    domain: str
    path: str
    newest: float | None

    def ends_before(self, time: float | None) -> bool:
        return time is not None and self.newest is not None and self.newest < time


def can_recount(logs: Logs, preparation: Preparation, earlier: Manifest) -> bool:
    """Whether a warm start can train on all the rows of its chain. Ids expire only from counts that are carried on."""
    return bool(logs.target and preparation.kept_rows and not preparation.expire_after) and kept.are_all(earlier)


def add_counted(db: sql.Database, staged: Staged, logs: Logs, earlier: Manifest, updates: Sequence[Counted]) -> bool:
    """Adds to today's rows those that updates have counted into the earlier run, unless today's logs have them.

    Returns whether it has added any.
    """
    added = 0
    for domain in DOMAINS:
        paths = [part.path for part in updates if part.domain == domain]
        if not paths:
            continue
        todays = sql.union(query for role, query in staged.rows.items() if domain_of(role) == domain)
        updated = staging.add_carried(db, staged, domain, kept.read(db, paths, earlier, logs.task(), domain))
        Repeats(db, staged, logs).drop_same(domain, todays, updated)
        if count := staging.promote_carried(db, staged, domain):
            staged.notes.append(f"{count:,} {domain} rows that updates have counted are learnt with today's.")
            added += count
            if logs.impressions:
                staging.pair_counts(db, domain, staged.columns[domain])
    return bool(added)


def drop_learnt_early(db: sql.Database, staged: Staged, logs: Logs, earlier: Prepared) -> None:
    """A run that started late has learnt from updates the first rows of the next day's logs. They count once."""
    if earlier.manifest.has_updated_rows:
        for domain in DOMAINS:
            counted.drop(db, staged, logs, earlier, domain)


def check_same_task(staged: Staged, today: origin.Origin, earlier: Manifest) -> None:
    """Refuses logs whose columns or labels are not read as the earlier run's were."""
    for domain in DOMAINS:
        differing = sorted(_signatures(staged.columns[domain]) ^ _signatures(earlier.columns[domain]))
        if differing:
            name = differing[0][0]
            raise UserError(f"a warm start needs the earlier run's columns, in order; the {domain}'s {name!r} differs")
    if bool(today.logs["time"]) != bool(earlier.task.time):
        raise UserError("a warm start needs --time if the earlier run had it, and only then")
    changed = origin.difference(earlier.origin.identity, {key: today.identity[key] for key in _FIXED_SETTINGS})
    if changed:
        raise UserError(f"a warm start must read logs as the earlier run did, but {changed}")


def _signatures(columns: Columns) -> set[tuple[object, ...]]:
    """What must stay the same of each feature, with its name first."""
    return {
        (feature.name, feature.kind, feature.token, feature.served, feature.vocabulary, tuple(feature.spec().shape[1:]))
        for feature in columns.logged
    }


def check_new_rows(db: sql.Database, staged: Staged, logs: Logs, earlier: Prepared) -> None:
    """Refuses logs of which the earlier run has already learnt a good part.

    Such rows would count twice in the statistics, and would flatter the figures if they were held out now.
    """
    before = earlier.manifest
    for role, query in staged.rows.items():
        domain = domain_of(role)
        if domain == TARGET and not (before.has_target and logs.target):
            continue  # The earlier run's rows only stood in for the target's.
        reason = ""
        has_times = logs.time and before.timed and before.splits[domain].rows
        if has_times and (role in DOMAINS or before.origin.refitted):
            share = _share_older(db, query, earlier, domain)
            if share > LATE_SHARE:
                reason = f"rows that are newer than {share:.0%} of these"
        if not reason and domain == TARGET and (logs.time or not before.users_repeat):
            share = share_learnt(db, query, before)
            if share > LATE_SHARE:
                reason = f"about {share:.0%} of these rows"
        if reason:
            raise UserError(
                f"{spec_of(logs, role)}: the earlier run has already learnt {reason}, from other files. "
                "A warm start takes newer rows alone; to train on all of them, leave out --warm_start"
            )


def _share_older(db: sql.Database, query: str, earlier: Prepared, domain: str) -> float:
    """The share of some staged rows that are older than the newest that the earlier run trained on."""
    learnt_times = earlier.sample(domain, _SAMPLE_ROWS)["time"]
    if len(learnt_times) < 1 / (1 - _NEWEST_QUANTILE):  # Then one wrong clock would decide.
        return 0.0
    newest = float(np.quantile(learnt_times, _NEWEST_QUANTILE, method="lower"))
    return db.count(f"FROM ({query}) WHERE time < {newest!r}::DOUBLE") / max(db.count(query), 1)


def held_out(db: sql.Database, data: Prepared, task: Task) -> dict[str, str]:
    """Returns queries of the staged rows that were not trained on: of each domain, and of each held-out split."""
    manifest = data.manifest
    rows = {
        split: kept.read(db, data.held_out_paths(split), manifest, task, domain_of(split), first=int(split == "test"))
        for split in (SOURCE, *HELD_OUT)
        if split in manifest.splits
    }
    return rows | {TARGET: " UNION ALL ".join(rows[split] for split in HELD_OUT if split in rows)}


def most_carried_rows(earlier: Prepared) -> int:
    """The rows that `carried_rows` may give."""
    manifest = earlier.manifest
    held_out_splits = set() if manifest.origin.refitted else manifest.splits.keys() & {SOURCE, *HELD_OUT}
    return sum(map(earlier.held_out_rows, held_out_splits)) + sum(manifest.kept_rows.values())


def carried_rows(db: sql.Database, staged: Staged, logs: Logs, earlier: Prepared, recounts: bool) -> dict[str, str]:
    """Returns a query of each domain's earlier rows that now train.

    They are those that the earlier data held out, which are none after a refit; and if it `recounts`, all others.
    """
    parts = {domain: [f"SELECT *, place AS key FROM ({staged.rows[domain]}) LIMIT 0"] for domain in DOMAINS}
    if recounts:
        for domain, query in kept.rows(db, earlier, logs.task()).items():
            parts[domain].append(query)
    if not earlier.manifest.origin.refitted:
        rows = held_out(db, earlier, logs.task())
        for domain in DOMAINS:
            parts[domain].append(f"FROM ({rows[domain]}) WHERE {'label' if logs.events else 'true'}")
    return {domain: sql.union(queries) for domain, queries in parts.items()}
