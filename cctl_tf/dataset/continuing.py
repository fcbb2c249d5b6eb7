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

_KEPT = ("Logs.label", "Logs.label_threshold", "Logs.negative_rate", "Logs.list_separator")
_LATE_SHARE = 0.1  # Of a log, what may have arrived late and so be older than rows that were learnt.
_SAMPLE_ROWS = 100_000


def check_same_task(staged: Staged, today: origin.Origin, earlier: Manifest) -> None:
    def outline(columns: Columns) -> set[tuple[object, ...]]:
        return {(f.name, f.kind, f.token, f.served, f.vocabulary, tuple(f.spec().shape[1:])) for f in columns.logged}

    for domain in DOMAINS:
        if differing := sorted(outline(staged.columns[domain]) ^ outline(earlier.columns[domain])):
            name = differing[0][0]
            raise UserError(f"a warm start needs the earlier run's columns, in order; the {domain}'s {name!r} differs")
    if bool(today.logs["time"]) != earlier.timed:
        raise UserError("a warm start needs --time if the earlier run had it, and only then")
    if changed := origin.difference(earlier.origin.identity, {key: today.identity[key] for key in _KEPT}):
        raise UserError(f"a warm start must read logs as the earlier run did, but {changed}")


def check_new_rows(db: sql.Database, staged: Staged, logs: Logs, earlier: Prepared) -> None:
    """Rows that were learnt would count twice in the statistics, and would flatter the figures if held out now."""
    before = earlier.manifest
    for role, query in staged.rows.items():
        reason, domain = "", domain_of(role)
        if logs.time and before.timed and before.splits[domain].rows and (role in DOMAINS or before.origin.refitted):
            # Not the very newest, which may have had a wrong clock.
            newest = float(np.quantile(earlier.sample(domain, _SAMPLE_ROWS)["time"], 0.98, method="lower"))
            share = db.row(f"SELECT avg((time < {newest!r}::DOUBLE)::INT) FROM ({query})")[0] or 0
            reason = f"rows that are newer than {share:.0%} of these" if share > _LATE_SHARE else ""
        if not reason and domain == TARGET:
            batches = db.batches(query, _SAMPLE_ROWS)
            found = [sketch.fingerprints(rows, before.columns[TARGET].inputs, before.timed) for rows in batches]
            share = before.trained_on.share_seen(np.concatenate(found))
            reason = f"about {share:.0%} of these rows" if share > _LATE_SHARE else ""
        if reason:
            raise UserError(
                f"{spec_of(logs, role)}: the earlier run has already learnt {reason}, from other files. "
                "A warm start takes newer rows alone; to train on all of them, leave out --warm_start"
            )


def held_out(db: sql.Database, data: Prepared, task: Task) -> dict[str, str]:
    """Queries of the staged rows that were not trained on: of each domain, and of "valid" alone.

    They have the staged columns of `task`, with nulls in those that the stored rows lack.
    """
    rows = {}
    for split in data.manifest.splits.keys() - {TARGET}:
        if not files.gfile.exists(data.held_out_path(split)):
            raise UserError(f"{data.held_out_path(split)}: no such file")
        files.gfile.copy(data.held_out_path(split), copy := db.scratch("rows.parquet"))
        stored = f"FROM read_parquet({sql.path(copy)}, hive_partitioning = false)"
        types = staging.staged_types(task, data.manifest.columns[domain_of(split)]) | {"place": "", "key": ""}
        absent = {
            name: f"{0 if name == 'source' else 'NULL'}::{types[name]}" for name in types - db.types(stored).keys()
        }
        rows[split] = f"SELECT {', '.join(f'{absent.get(n, sql.name(n))} AS {sql.name(n)}' for n in types)} {stored}"
    target = " UNION ALL ".join(rows[split] for split in HELD_OUT if split in rows)
    return {TARGET: target, SOURCE: rows[SOURCE], "valid": rows["valid"]}


def carried_rows(db: sql.Database, staged: Staged, logs: Logs, earlier: Prepared) -> dict[str, str]:
    """The rows that the earlier run has yet to learn."""
    if earlier.manifest.origin.refitted:
        return {domain: f"SELECT *, place AS key FROM ({staged.rows[domain]}) LIMIT 0" for domain in DOMAINS}
    rows = held_out(db, earlier, logs.task())
    return {domain: rows[domain] for domain in DOMAINS}
