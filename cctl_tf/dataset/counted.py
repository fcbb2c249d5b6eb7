"""Leaving out the rows of a log that a run has counted already."""

from collections.abc import Sequence

import numpy as np

from cctl_tf.dataset import kept, sketch, staging
from cctl_tf.dataset.manifest import Manifest
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.dataset.repeats import Repeats
from cctl_tf.dataset.staging import Staged
from cctl_tf.errors import UserError
from cctl_tf.io import sql
from cctl_tf.settings import Logs
from cctl_tf.spec import TARGET

LATE_SHARE = 0.1  # The share of a log that may have arrived late, and so be older than rows that were learnt.
_BATCH_ROWS = 100_000  # That are in memory at once


def share_learnt(db: sql.Database, query: str, earlier: Manifest) -> float:
    """The share of some staged target rows that the earlier run trained on, as estimated by its sketch."""
    return earlier.trained_on.share_seen(np.concatenate(db.apply(_sketch_rows, query, earlier)))


def _sketch_rows(db: sql.Database, query: str, earlier: Manifest) -> np.ndarray:
    """Those of the rows' fingerprints that the earlier sketch can look up."""
    parts = [np.zeros(0, np.int64)]
    for rows in db.batches(query, _BATCH_ROWS):
        fingerprints = sketch.fingerprints(rows, earlier.columns[TARGET].inputs, bool(earlier.task.time))
        parts.append(fingerprints[fingerprints < earlier.trained_on.limit])
    return np.concatenate(parts)


def earliest(db: sql.Database, staged: Staged, domain: str) -> float | None:
    """No row from before this time can be one of a domain's staged rows. None without times, or without rows."""
    start, _ = sql.time_span(db, staged.rows[domain])
    return None if start is None else start - max(staged.precision[domain], 1)


def drop(db: sql.Database, staged: Staged, logs: Logs, data: Prepared, domain: str, further: Sequence[str] = ()) -> str:
    """Deletes a domain's staged rows that `data` has trained on, or that some `further` queries have.

    Returns:
        A query of all such earlier rows from the time of the staged ones, as far as they were kept.
    """
    rows = staged.rows[domain]
    kept_rows = kept.rows(db, data, logs.task()).get(domain)
    parts = [*filter(None, [kept_rows]), *further] or [f"FROM ({rows}) WHERE false"]
    since = earliest(db, staged, domain)
    originals = f"FROM ({sql.union(parts)})" + ("" if since is None else f" WHERE time >= {since!r}::DOUBLE")
    if db.count(rows):
        _drop_older_than_kept(db, staged, logs, data.manifest, domain, kept_rows)
        if count := Repeats(db, staged, logs).drop_same(domain, originals, rows):
            staged.notes.append(f"{count:,} {domain} rows have been counted already, and were left out.")
    return originals


def _drop_older_than_kept(
    db: sql.Database, staged: Staged, logs: Logs, manifest: Manifest, domain: str, kept_rows: str | None
) -> None:
    """Rows of a time that the run trained on, but has kept none of, are taken to be repeats."""
    rows = staged.rows[domain]
    if manifest.kept_rows.get(domain) == kept.seen_rows(manifest, domain):
        return
    if domain == TARGET and not manifest.has_target:
        return
    if not logs.time:
        share = share_learnt(db, rows, manifest) if domain == TARGET and not manifest.users_repeat else 0
        if share > LATE_SHARE:
            raise UserError(f"{logs.target}: the run has already learnt about {share:.0%} of these rows")
        return
    oldest = sql.time_span(db, kept_rows)[0] if kept_rows else manifest.source_cut
    too_old = f"SELECT place FROM ({rows}) WHERE time < {oldest!r}::DOUBLE"
    if oldest is not None and (count := db.count(too_old)):
        staging.delete(db, domain, too_old)
        staged.notes.append(f"{count:,} {domain} rows are from the time that the run trained on, and were left out.")
