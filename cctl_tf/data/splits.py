"""Which rows train and which are held out, so that no held-out label reaches the model by way of the source."""

import dataclasses
import os

import numpy as np

from cctl_tf import files
from cctl_tf.data import readers, sql
from cctl_tf.data.staging import Staged, even_sample, specs, staged_name
from cctl_tf.errors import UserError
from cctl_tf.schema import SOURCE, TARGET, Schema
from cctl_tf.settings import Logs

MIN_ROWS = 20
_SAMPLE_ROWS = 2_000_000


@dataclasses.dataclass
class Splits:
    """Queries of staged rows with a `key`, which is the same for the repeats of a user-item pair.

    Attributes:
        rows: For "source", "target" (its training rows), "valid" and, if there are any, "test".
        withheld: The source rows that were kept out of training.
        leaks: The condition that kept them out.
        source_cut: The time at which validation starts.
    """

    rows: dict[str, str]
    withheld: str
    leaks: str
    source_cut: float | None = None


def keyed(query: str, staged: Staged, domain: str) -> str:
    schema = Schema(tuple(staged.columns[domain]))
    user, item = schema.id_of("user"), schema.id_of("item")
    key = "place"
    if user and item:
        pair = staged_name(user.name), staged_name(item.name)
        key = f"CASE WHEN {pair[0]} = '' OR {pair[1]} = '' THEN place ELSE hash({pair[0]} || chr(31) || {pair[1]}) END"
    return f"SELECT *, hash({key}) AS key FROM ({query})"


def sample_times(db: sql.Database, query: str) -> np.ndarray:
    """The times of all rows, or of an even sample of very many, in order."""
    return np.sort(db.table(f"SELECT time FROM ({even_sample(db, query, _SAMPLE_ROWS)})")["time"].to_numpy())


def split(db: sql.Database, staged: Staged, logs: Logs) -> Splits:
    for role in ("valid", "test"):
        for path in sorted(_paths(getattr(logs, role)) & _paths(logs.target)):
            raise UserError(f"{path} is in both --target and --{role}, so held-out rows would be trained on")
    rows = {role: keyed(query, staged, SOURCE if role == SOURCE else TARGET) for role, query in staged.rows.items()}
    for role in (TARGET, SOURCE):
        low, high = db.row(f"SELECT min(label), max(label) FROM ({rows[role]})")
        if low == high and not logs.stream:
            raise UserError(
                f"{specs(logs)[role]}, column {logs.label!r}: every {role} label is {int(low)}; both classes are needed"
            )
    if "valid" not in rows:
        rows |= _cut(db, rows[TARGET], logs)
    held_out = " UNION ALL ".join(f"SELECT key, time FROM ({rows[role]})" for role in ("valid", "test") if role in rows)

    cut, leaks = None, "false"
    if logs.time:
        cut = db.row(f"SELECT min(time) FROM ({held_out})")[0]
        leaks = f"time >= {cut!r}::DOUBLE"
    elif _may_repeat_target(staged, logs):
        leaks = f"key IN (SELECT key FROM ({held_out}))"
    withheld = f"FROM ({rows[SOURCE]}) WHERE {leaks}"
    rows[SOURCE] = f"FROM ({rows[SOURCE]}) WHERE NOT ({leaks})"
    if count := db.row(f"SELECT count(*) FROM ({withheld})")[0]:
        why = "are not earlier than the held-out rows" if logs.time else "repeat a held-out row of the target"
        if not db.run(f"SELECT 1 FROM ({rows[SOURCE]}) LIMIT 1"):
            raise UserError(f"{specs(logs)[SOURCE]}: no source row is left, because all {count:,} {why}")
        staged.notes.append(f"{count:,} source rows {why}, and were kept out of training.")
    if logs.time and (count := db.row(f"SELECT count(*) FROM ({rows[TARGET]}) WHERE time > {cut!r}::DOUBLE")[0]):
        staged.notes.append(f"{count:,} target training rows are later than the first held-out row.")
    return Splits(rows, withheld, leaks, cut)


def _paths(spec: str) -> set[str]:
    return (
        {path if files.is_remote(path) else os.path.realpath(path) for path in readers.expand(spec)} if spec else set()
    )


def _may_repeat_target(staged: Staged, logs: Logs) -> bool:
    """Whether a source row can be a target row over again: the same pair of ids, or the same file."""
    schema = Schema(tuple(staged.columns[TARGET]))
    if all((column := schema.id_of(token)) and column.shared for token in ("user", "item")):
        return True
    paths = {role: _paths(spec) for role, spec in specs(logs).items()}
    return not logs.domain_column and bool(paths.pop(SOURCE) & set().union(*paths.values()))


def _cut(db: sql.Database, target: str, logs: Logs) -> dict[str, str]:
    """80/10/10, or 90/10 where test rows were given. Rows with one time, or one key, stay together."""
    total = db.row(f"SELECT count(*) FROM ({target})")[0]
    shares = [0.9] if logs.test else [0.8, 0.9]
    order, cuts = "key % 10", [10 * share for share in shares]
    if logs.time and total:
        times = sample_times(db, target)
        order, cuts, later = "time", [], np.unique(times)[1:]
        for share in shares:
            if len(later):
                cuts.append(float(later[min(np.searchsorted(later, times[int(share * len(times))]), len(later) - 1)]))
                later = later[later > cuts[-1]]
        if not cuts:
            raise UserError(f"{logs.target}, column {logs.time!r}: every row has the same time; leave out --time")
    bounds = ["'-inf'", *map(repr, cuts), "'inf'"]
    parts = {
        role: f"FROM ({target}) WHERE {order} >= {low}::DOUBLE AND {order} < {high}::DOUBLE"
        for role, low, high in zip((TARGET, "valid", "test"), bounds, bounds[1:], strict=False)
    }
    parts = {role: query for role, query in parts.items() if db.run(f"SELECT 1 FROM ({query}) LIMIT 1")}
    if total < MIN_ROWS or not {TARGET, "valid"} <= parts.keys():
        raise UserError(f"{logs.target}: {total:,} target rows are too few to split; add rows or give --valid")
    return parts
