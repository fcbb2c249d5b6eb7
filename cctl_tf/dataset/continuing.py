"""Going on from an earlier run's data: whether today's logs may, and what becomes of the rows that it held out."""

import numpy as np

from cctl_tf import files
from cctl_tf.dataset import origin, sketch, staging
from cctl_tf.dataset.manifest import Manifest
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.dataset.staging import Staged, spec_of
from cctl_tf.errors import UserError
from cctl_tf.features.columns import Columns
from cctl_tf.io import sql
from cctl_tf.settings import Logs
from cctl_tf.spec import DOMAINS, HELD_OUT, SOURCE, TARGET, Task, domain_of

# A change in any of these would change the meaning of what the earlier model has learnt.
_FIXED_SETTINGS = ("Logs.label", "Logs.label_threshold", "Logs.negative_rate", "Logs.list_separator", "Logs.events")
_LATE_SHARE = 0.1  # The share of a log that may have arrived late, and so be older than rows that were learnt.
_NEWEST_QUANTILE = 0.98  # Stands for the newest learnt time, as the very newest rows may have had a wrong clock.
_SAMPLE_ROWS = 100_000  # Enough to estimate that quantile.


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
            if share > _LATE_SHARE:
                reason = f"rows that are newer than {share:.0%} of these"
        if not reason and domain == TARGET and (logs.time or not before.users_repeat):
            share = _share_learnt(db, query, before)
            if share > _LATE_SHARE:
                reason = f"about {share:.0%} of these rows"
        if reason:
            raise UserError(
                f"{spec_of(logs, role)}: the earlier run has already learnt {reason}, from other files. "
                "A warm start takes newer rows alone; to train on all of them, leave out --warm_start"
            )


def _share_older(db: sql.Database, query: str, earlier: Prepared, domain: str) -> float:
    """The share of some staged rows that are older than the newest that the earlier run trained on."""
    learnt_times = earlier.sample(domain, _SAMPLE_ROWS)["time"]
    newest = float(np.quantile(learnt_times, _NEWEST_QUANTILE, method="lower"))
    return db.row(f"SELECT avg((time < {newest!r}::DOUBLE)::INT) FROM ({query})")[0] or 0


def _share_learnt(db: sql.Database, query: str, earlier: Manifest) -> float:
    """The share of some staged target rows that the earlier run trained on, as estimated by its sketch."""
    features = earlier.columns[TARGET].inputs
    timed = bool(earlier.task.time)
    fingerprints = [sketch.fingerprints(rows, features, timed) for rows in db.batches(query, _SAMPLE_ROWS)]
    return earlier.trained_on.share_seen(np.concatenate(fingerprints))


def held_out(db: sql.Database, data: Prepared, task: Task) -> dict[str, str]:
    """Returns queries of the staged rows that were not trained on: of each domain, and of "valid" alone.

    They have the staged columns of `task`. Those that the stored rows lack are null, except `source`, which is 0.
    """
    rows = {}
    for split in data.manifest.splits.keys() & {SOURCE, *HELD_OUT}:
        path = data.held_out_path(split)
        if not files.gfile.exists(path):
            raise UserError(f"{path}: no such file")
        local_path = db.scratch("rows.parquet")
        files.gfile.copy(path, local_path)
        stored = f"FROM read_parquet({sql.path(local_path)}, hive_partitioning = false)"
        types = staging.staged_types(task, data.manifest.columns[domain_of(split)]) | {"place": "", "key": ""}
        absent = types.keys() - db.types(stored).keys()
        defaults = {name: f"{0 if name == 'source' else 'NULL'}::{types[name]}" for name in absent}
        selected = ", ".join(f"{defaults.get(name, sql.name(name))} AS {sql.name(name)}" for name in types)
        rows[split] = f"SELECT {selected} {stored}"
    target = " UNION ALL ".join(rows[split] for split in HELD_OUT if split in rows)
    return {TARGET: target, SOURCE: rows[SOURCE], "valid": rows["valid"]}


def carried_rows(db: sql.Database, staged: Staged, logs: Logs, earlier: Prepared) -> dict[str, str]:
    """Returns a query of each domain's rows that the earlier run has yet to learn. After a refit there are none."""
    if earlier.manifest.origin.refitted:
        return {domain: f"SELECT *, place AS key FROM ({staged.rows[domain]}) LIMIT 0" for domain in DOMAINS}
    rows = held_out(db, earlier, logs.task())
    return {domain: rows[domain] for domain in DOMAINS}
