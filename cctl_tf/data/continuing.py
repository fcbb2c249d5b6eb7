"""Going on from an earlier run's data: whether today's logs may, and what becomes of the rows that it held out."""

import dataclasses

from cctl_tf import files
from cctl_tf.data import origin, sql
from cctl_tf.data.manifest import Field, Manifest, domain_of
from cctl_tf.data.prepared import Prepared
from cctl_tf.data.splits import Splits
from cctl_tf.data.staging import Staged, specs
from cctl_tf.errors import UserError
from cctl_tf.schema import DOMAINS, SOURCE, TARGET
from cctl_tf.settings import Logs

_KEPT = ("Logs.label", "Logs.label_threshold", "Logs.negative_rate", "Logs.list_separator")
_LATE_SHARE = 0.1  # Of a log, what may have arrived late and so be older than rows that were learnt.
_SAMPLE_ROWS = 100_000


def check_same_columns(today: Manifest, earlier: Manifest) -> None:
    def outline(fields: list[Field]) -> set[tuple[object, ...]]:
        return {(f.name, f.kind, f.token, f.vocabulary, f.served, f.width if f.is_number else 0) for f in fields}

    for domain in DOMAINS:
        if differing := outline(today.fields[domain]) ^ outline(earlier.fields[domain]):
            name = str(min(differing)[0]).strip()
            raise UserError(f"a warm start needs the earlier run's columns, in order; the {domain}'s {name!r} differs")
    if changed := origin.difference(earlier.origin["identity"], {key: today.origin["identity"][key] for key in _KEPT}):
        raise UserError(f"a warm start must read logs as the earlier run did, but {changed}")


def check_new_rows(db: sql.Database, staged: Staged, logs: Logs, today: Manifest, earlier: Prepared) -> None:
    """Rows that were learnt would count twice in the statistics, and would flatter the figures if held out now."""
    before, now = earlier.manifest.origin, today.origin["identity"]
    learnt = [role for role in ("valid", "test") if before.get("refitted")] + list(DOMAINS)
    timed = today.timed and earlier.manifest.timed
    digests = {before["identity"][f"Logs.{role}"] for role in learnt} - {""}
    for role, spec in specs(logs).items():
        reason = "these same files" if now[f"Logs.{role}"] in digests else ""
        if not reason and role in learnt and timed and earlier.manifest.splits[domain_of(role)].rows:
            newest = float(earlier.sample(domain_of(role), _SAMPLE_ROWS)["time"].max())
            share = db.row(f"SELECT avg((time < {newest!r}::DOUBLE)::INT) FROM ({staged.rows[role]})")[0]
            reason = f"rows that are newer than {share:.0%} of these" if share > _LATE_SHARE else ""
        if reason:
            raise UserError(
                f"{spec}: the earlier run has already learnt {reason}. A warm start takes newer logs alone; "
                "to train on all of them, leave out --warm_start"
            )


def copy_held_out(db: sql.Database, data: Prepared, split: str) -> str:
    files.gfile.copy(data.held_out_path(split), copy := db.scratch("rows.parquet"))
    return f"SELECT * FROM read_parquet({sql.path(copy)}, hive_partitioning = false)"


def held_out(db: sql.Database, data: Prepared) -> dict[str, str]:
    """For each domain, a query of the staged rows that were not trained on."""
    target = [copy_held_out(db, data, split) for split in data.manifest.splits if split not in DOMAINS]
    return {TARGET: " UNION ALL ".join(target), SOURCE: copy_held_out(db, data, SOURCE)}


def add_held_out(db: sql.Database, splits: Splits, staged: Staged, today: Manifest, earlier: Prepared) -> Splits:
    """Adds the earlier held-out rows to the training rows.

    Those that today's logs give again count once, as today's. Source rows that would leak wait for the next run.
    """
    digests = {earlier.manifest.origin["identity"][f"Logs.{role}"] for role in ("valid", "test")}
    files_of = {role: f"Logs.{role if role in staged.rows else TARGET}" for role in splits.rows if role != SOURCE}
    # Without times, a row is known to be the same only if its file is.
    roles = [role for role, name in files_of.items() if today.timed or today.origin["identity"][name] in digests]
    todays = {SOURCE: [splits.rows[SOURCE], splits.withheld] * today.timed, TARGET: [splits.rows[r] for r in roles]}
    rows = held_out(db, earlier)
    for domain in DOMAINS:
        if given := " UNION ALL ".join(f"SELECT hash(key, time) FROM ({query})" for query in todays[domain]):
            if count := db.row(f"SELECT count(*) FROM ({rows[domain]}) WHERE hash(key, time) IN ({given})")[0]:
                staged.notes.append(
                    f"{count:,} {domain} rows that the earlier run held out are given again, and count once."
                )
            rows[domain] = f"FROM ({rows[domain]}) WHERE hash(key, time) NOT IN ({given})"
    withheld, rows[SOURCE] = (f"FROM ({rows[SOURCE]}) WHERE {side} ({splits.leaks})" for side in ("", "NOT"))
    if count := db.row(f"SELECT count(*) FROM ({withheld})")[0]:
        staged.notes.append(f"{count:,} source rows that the earlier run kept out are kept out once more.")
    added = {domain: f"({rows[domain]}) UNION ALL BY NAME ({splits.rows[domain]})" for domain in DOMAINS}
    return dataclasses.replace(
        splits, rows=splits.rows | added, withheld=f"({withheld}) UNION ALL BY NAME ({splits.withheld})"
    )
