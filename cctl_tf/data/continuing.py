"""Going on from an earlier run's data: whether today's logs may, and what becomes of the rows that it held out."""

from typing import Any

import numpy as np

from cctl_tf import files
from cctl_tf.data import origin, sketch, sql
from cctl_tf.data.manifest import Manifest, domain_of
from cctl_tf.data.prepared import Prepared
from cctl_tf.data.staging import Staged, specs
from cctl_tf.data.vocabularies import vocabulary_key
from cctl_tf.errors import UserError
from cctl_tf.schema import DOMAINS, SOURCE, TARGET
from cctl_tf.settings import Logs

_KEPT = ("Logs.label", "Logs.label_threshold", "Logs.negative_rate", "Logs.list_separator")
_LATE_SHARE = 0.1  # Of a log, what may have arrived late and so be older than rows that were learnt.
_SAMPLE_ROWS = 100_000


def check_same_columns(staged: Staged, logs: Logs, described: dict[str, Any], earlier: Manifest) -> None:
    for domain in DOMAINS:
        before = {(f.name, f.kind, f.token, f.served, f.vocabulary) for f in earlier.logged(domain)}
        now = {(c.name, c.kind, c.token, c.served, vocabulary_key(logs, domain, c)) for c in staged.columns[domain]}
        resized = [
            (f.name,) for f in earlier.logged(domain) if staged.lengths.get((domain, f.name), f.width) != f.width
        ]
        if differing := sorted(before ^ now) or resized:
            name = differing[0][0]
            raise UserError(f"a warm start needs the earlier run's columns, in order; the {domain}'s {name!r} differs")
    if bool(logs.time) != earlier.timed:
        raise UserError("a warm start needs --time if the earlier run had it, and only then")
    if changed := origin.difference(earlier.origin["identity"], {key: described["identity"][key] for key in _KEPT}):
        raise UserError(f"a warm start must read logs as the earlier run did, but {changed}")


def check_new_rows(db: sql.Database, staged: Staged, logs: Logs, earlier: Prepared) -> None:
    """Rows that were learnt would count twice in the statistics, and would flatter the figures if held out now."""
    before = earlier.manifest
    for role, query in staged.rows.items():
        reason, domain = "", domain_of(role)
        if logs.time and before.timed and before.splits[domain].rows and (role in DOMAINS or before.refitted):
            # Not the very newest, which may have had a wrong clock.
            newest = float(np.quantile(earlier.sample(domain, _SAMPLE_ROWS)["time"], 0.98, method="lower"))
            share = db.row(f"SELECT avg((time < {newest!r}::DOUBLE)::INT) FROM ({query})")[0] or 0
            reason = f"rows that are newer than {share:.0%} of these" if share > _LATE_SHARE else ""
        if not reason and domain == TARGET:
            batches = db.batches(query, _SAMPLE_ROWS)
            found = [sketch.fingerprints(rows, before.inputs(TARGET), before.timed) for rows in batches]
            share = sketch.Sketch(**before.trained_on).share_seen(np.concatenate(found))
            reason = f"about {share:.0%} of these rows" if share > _LATE_SHARE else ""
        if reason:
            raise UserError(
                f"{specs(logs)[role]}: the earlier run has already learnt {reason}, from other files. "
                "A warm start takes newer rows alone; to train on all of them, leave out --warm_start"
            )


def copy_held_out(db: sql.Database, data: Prepared, split: str) -> str:
    files.gfile.copy(data.held_out_path(split), copy := db.scratch("rows.parquet"))
    query = f"SELECT * FROM read_parquet({sql.path(copy)}, hive_partitioning = false)"
    return query if "detail" in db.types(query) else f"SELECT *, NULL::UBIGINT AS detail FROM ({query})"


def held_out(db: sql.Database, data: Prepared) -> dict[str, str]:
    """For each domain, a query of the staged rows that were not trained on."""
    target = [copy_held_out(db, data, split) for split in data.manifest.splits if split not in DOMAINS]
    return {TARGET: " UNION ALL ".join(target), SOURCE: copy_held_out(db, data, SOURCE)}


def carried_rows(db: sql.Database, staged: Staged, earlier: Prepared) -> dict[str, str]:
    """The rows that the earlier run has yet to learn, less their keys, which another DuckDB may have made."""
    if earlier.manifest.refitted:
        return {domain: f"{staged.rows[domain]} LIMIT 0" for domain in DOMAINS}
    return {domain: f"SELECT * EXCLUDE (key) FROM ({query})" for domain, query in held_out(db, earlier).items()}
