"""The newest training rows, kept in their staged form so that later runs can decide anew from them.

While they are all the rows that a chain of runs has trained on, a warm start counts them again from nothing. Beyond
`Preparation.kept_rows` it goes on from the earlier counts, and the kept rows only choose and fill new statistics.
"""

import os
from collections.abc import Mapping, Sequence

from cctl_tf import files
from cctl_tf.dataset import partitions, staging
from cctl_tf.dataset.inserting import ROW_BITS
from cctl_tf.dataset.manifest import Manifest
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.errors import UserError
from cctl_tf.io import sql
from cctl_tf.settings import Preparation
from cctl_tf.spec import DOMAINS, TARGET, Task, events_of

_DEFAULTS = {"source": "0", "key": "place"}
_TIME_SAMPLE = 100_000  # Enough to find the time from which about so many rows are kept


def read(db: sql.Database, paths: Sequence[str], manifest: Manifest, task: Task, domain: str, first: int = 0) -> str:
    """A query of files of a domain's staged rows, with the staged columns of `task`, `place`, `key` and `number`.

    Those that a file lacks are null, except `source`, which is 0, and `key`, which is the `place`.

    Args:
        first: The number of the first file, for `number`.
    """
    columns = manifest.columns[domain]
    types = staging.staged_types(task, columns) | {"place": "UBIGINT", "key": "UBIGINT"}
    queries = []
    for number, path in enumerate(paths, first):
        if not files.gfile.exists(path):
            raise UserError(f"{path}: no such file")
        local = path
        if files.is_remote(path):
            local = db.scratch("rows.parquet")
            files.gfile.copy(path, local)
        stored = f"FROM read_parquet({sql.path(local)}, hive_partitioning = false)"
        absent = types.keys() - db.types(stored).keys()
        defaults = {name: f"{_DEFAULTS.get(name, 'NULL')}::{types[name]}" for name in absent}
        selected = ", ".join(f"{defaults.get(name, sql.name(name))} AS {sql.name(name)}" for name in types)
        queries.append(f"SELECT {selected}, {number << ROW_BITS} + file_row_number AS number {stored}")
    buckets = partitions.user_buckets(columns, manifest, Preparation.hash_buckets)
    key = partitions.key_of(domain, columns, manifest.source_names, manifest.origin.flags, "place", buckets)
    return f"FROM ({db.spread(queries, key)})"


def rows(db: sql.Database, data: Prepared, task: Task) -> dict[str, str]:
    """A query of the kept rows of each domain that has any."""
    manifest = data.manifest
    return {
        domain: read(db, [data.kept_path(domain)], manifest, task, domain)
        for domain in DOMAINS
        if manifest.kept_rows.get(domain)
    }


def seen_rows(manifest: Manifest, domain: str) -> int:
    """The training rows of this data and of all that it went on from. Formats 1 and 2 record only their own."""
    own = manifest.splits.get(events_of(domain)) or manifest.splits[domain]
    return manifest.seen_rows.get(domain, own.rows)


def are_all(manifest: Manifest) -> bool:
    """Whether every row that was ever trained on is kept."""
    return all(manifest.kept_rows.get(domain) == seen_rows(manifest, domain) for domain in DOMAINS)


def write(db: sql.Database, data: Prepared, training: Mapping[str, str], earlier: Prepared | None, most: int) -> None:
    """Keeps about `most` rows of each domain: the newest or, without times, today's before the `earlier` ones."""
    manifest = data.manifest
    before = rows(db, earlier, manifest.task) if earlier else {}
    for domain in DOMAINS:
        count = db.count(training[domain])
        manifest.seen_rows[domain] = count + (seen_rows(earlier.manifest, domain) if earlier else 0)
        is_made_up = domain == TARGET and not manifest.has_target
        if not most or is_made_up:
            continue
        parts = [training[domain]]
        if domain in before and count < most:
            parts.append(newest(db, before[domain], most - count, bool(manifest.task.time)))
        parts[0] = newest(db, parts[0], most, bool(manifest.task.time))
        stored = f"SELECT COLUMNS(lambda name: name NOT IN ('key', 'number')) FROM ({sql.union(parts)})"
        path = os.path.abspath(data.kept_path(domain))
        manifest.kept_rows[domain] = db.apply_once(sql.Database.save_in_order, db.gather(stored), path)


def newest(db: sql.Database, query: str, most: int, timed: bool) -> str:
    """A query of about `most` of some staged rows: the newest or, without times, an even sample."""
    count = db.count(query)
    if count <= most:
        return query
    if timed:
        sample = db.gather(f"SELECT time FROM ({sql.even_sample(db, query, _TIME_SAMPLE)})")
        (cut,) = db.row(f"SELECT quantile_disc(time, {1 - most / count}) FROM ({sample})")
        query = f"FROM ({query}) WHERE time >= {cut!r}::DOUBLE"
        return sql.even_sample(db, query, 2 * most)  # Very many rows may have that same time.
    return sql.even_sample(db, query, most)
