"""Which rows train and which are held out, so that no held-out event reaches the model from any file."""

import dataclasses
import os

import numpy as np

from cctl_tf import files
from cctl_tf.dataset import sampling, staging
from cctl_tf.dataset.events import Identity
from cctl_tf.dataset.staging import Staged, spec_of
from cctl_tf.errors import UserError
from cctl_tf.io import readers, sql, times
from cctl_tf.settings import Logs
from cctl_tf.spec import HELD_OUT, SOURCE, TARGET

MIN_ROWS = 20
# Rows with one value of this stay together in a split and in a fold.
UNIT = """CASE WHEN coalesce("group", '') = '' THEN key ELSE hash("group") END"""
_SAMPLE_ROWS = 2_000_000


@dataclasses.dataclass
class Splits:
    """Queries of staged rows, with the `key` of `events.Identity`.

    Attributes:
        rows: For "source", "target" (its training rows), "valid" and, if there are any, "test".
        withheld: The source rows that were kept out of training.
        source_cut: The time at which validation starts.
        unkeyed: For some of the `rows`, a quicker query of the same ones without the key, which may take a join.
    """

    rows: dict[str, str]
    withheld: str
    source_cut: float | None
    unkeyed: dict[str, str]


def sample_times(db: sql.Database, query: str) -> np.ndarray:
    """The times of all rows, or of an even sample of very many, in order."""
    return np.sort(db.table(f"SELECT time FROM ({sql.even_sample(db, query, _SAMPLE_ROWS)})")["time"].to_numpy())


def split(db: sql.Database, staged: Staged, logs: Logs, carried: dict[str, str] | None = None) -> Splits:
    """Splits the staged rows.

    Args:
        carried: For each domain, a query of staged rows that an earlier run held out. They now train.
    """
    _check(db, staged, logs, both_classes=not carried)
    everything = " UNION ALL ".join(f"({query})" for role, query in staged.rows.items() if role != SOURCE)
    ours, theirs = staged.columns[TARGET], staged.columns[SOURCE]
    identity = Identity.of(db, ours.inputs, ours.ids, everything, TARGET)
    rows = {role: identity.keyed(query) for role, query in staged.rows.items() if role != SOURCE}
    if "valid" not in rows:
        rows |= _cut(db, rows[TARGET], logs)
    rows |= sampling.align(db, rows, logs, staged.notes)
    held_out = " UNION ALL ".join(f"({rows[role]})" for role in HELD_OUT if role in rows)
    cut = _start(sample_times(db, held_out)) if logs.time else None

    event = identity.event(staged.precision[TARGET])
    if carried:
        rows[TARGET] = _add(db, rows[TARGET], identity.keyed(carried[TARGET]), event, TARGET, staged.notes)
    if logs.valid or logs.test or carried:
        rows[TARGET] = _without_repeats(db, rows[TARGET], held_out, event, logs, staged.notes, bool(carried))
    if logs.time and (count := db.count(f"FROM ({rows[TARGET]}) WHERE time > {cut!r}::DOUBLE")):
        staged.notes.append(f"{count:,} target training rows are later than the first held-out row.")

    # A source row is compared on the columns that both domains have. One alone would match unrelated rows.
    common = [feature for feature in ours.inputs if theirs.get(feature.name)]
    comparable = len(common) > 1 or common == ours.inputs
    if not comparable:
        identity = Identity.of(db, theirs.inputs, theirs.ids, f"{staged.rows[SOURCE]} LIMIT 0", SOURCE)
    elif common != ours.inputs:
        identity = Identity.of(db, common, ours.ids, everything, SOURCE)
    source, event = identity.keyed(staged.rows[SOURCE]), identity.event(max(staged.precision.values()))
    if carried:
        source = _add(db, source, identity.keyed(carried[SOURCE]), event, SOURCE, staged.notes)
    leaks = ["false" if cut is None else f"time >= {cut!r}::DOUBLE"]
    if comparable:
        early = "true" if cut is None else f"time < {cut!r}::DOUBLE"
        candidates = identity.keyed(f"SELECT * EXCLUDE (key) FROM ({held_out}) WHERE {early}")
        events = f"SELECT {event} FROM ({candidates})"
        leaks += [f"{event} IN ({events})"] if db.run(f"{events} LIMIT 1") else []
    withheld, rows[SOURCE] = (f"FROM ({source}) WHERE {side} ({' OR '.join(leaks)})" for side in ("", "NOT"))
    if len(leaks) > 1:
        rows[SOURCE], withheld = _take_out(db, SOURCE, source, " OR ".join(leaks), bool(carried))
    if count := db.count(withheld):
        why = "are not earlier than the held-out rows" if logs.time else "repeat a held-out row of the target"
        if not carried and not db.run(f"SELECT 1 FROM ({rows[SOURCE]}) LIMIT 1"):
            raise UserError(f"{spec_of(logs, SOURCE)}: no source row is left, because all {count:,} {why}")
        staged.notes.append(f"{count:,} source rows {why}, and were kept out of training.")
    unkeyed = {SOURCE: f"FROM ({staged.rows[SOURCE]}) WHERE NOT {leaks[0]}"}
    unkeyed |= {TARGET: staged.rows[TARGET]} if logs.valid else {}
    return Splits(rows, withheld, cut, {} if carried else unkeyed)


def _take_out(db: sql.Database, role: str, query: str, condition: str, has_carried: bool) -> tuple[str, str]:
    """Queries of the rows that stay, and of those that meet a condition with a subquery.

    Those are deleted from the staged table, so that later passes need no join. Carried rows are not in that table.
    """
    db.run(f"CREATE TABLE taken_{role} AS FROM ({query}) WHERE {condition} ORDER BY place")
    if has_carried:
        return f"FROM ({query}) WHERE NOT ({condition})", f"FROM taken_{role}"
    staging.delete(db, role, f"SELECT place FROM taken_{role}")
    return query, f"FROM taken_{role}"


def _check(db: sql.Database, staged: Staged, logs: Logs, both_classes: bool) -> None:
    for role in HELD_OUT:
        for path in sorted(_paths(getattr(logs, role)) & _paths(logs.target)):
            raise UserError(f"{path} is in both --target and --{role}, so held-out rows would be trained on")
    for role in (TARGET, SOURCE) if both_classes and not logs.stream else ():
        low, high = db.row(f"SELECT min(label), max(label) FROM ({staged.rows[role]})")
        if low is not None and low == high:
            raise UserError(
                f"{spec_of(logs, role)}, column {logs.task().labels[0]!r}: "
                f"every {role} label is {int(low)}; both classes are needed"
            )


def _paths(spec: str) -> set[str]:
    paths = readers.expand(spec) if spec else []
    return {path if files.is_remote(path) else os.path.realpath(path) for path in paths}


def _start(held_out_times: np.ndarray) -> float:
    """The first of some sorted times, but for stray ones far before the rest, which a wrong clock gave."""
    low, high = np.quantile(held_out_times, [0.01, 0.99], method="nearest")
    return float(held_out_times[np.searchsorted(held_out_times, low - max(high - low, times.DAY))])


def _add(db: sql.Database, todays: str, earlier: str, event: str, domain: str, notes: list[str]) -> str:
    """Today's rows and the earlier ones. Those that today's logs give again count once, as today's."""
    given_again = f"{event} IN (SELECT {event} FROM ({todays}))"
    if count := db.count(f"FROM ({earlier}) WHERE {given_again}"):
        notes.append(f"{count:,} {domain} rows that the earlier run held out are given again, and count once.")
    return f"(FROM ({earlier}) WHERE NOT {given_again}) UNION ALL BY NAME ({todays})"


def _without_repeats(
    db: sql.Database, target: str, held_out: str, event: str, logs: Logs, notes: list[str], has_carried: bool
) -> str:
    kept, repeats = _take_out(db, TARGET, target, f"{event} IN (SELECT {event} FROM ({held_out}))", has_carried)
    if count := db.count(repeats):
        given = " or ".join(filter(None, [logs.valid, logs.test])) or "the held-out rows"
        if not db.count(kept):
            raise UserError(f"{logs.target}: no training row is left, because all {count:,} repeat a row of {given}")
        notes.append(f"{count:,} target rows repeat a row of {given}, and were kept out of training.")
    return kept


def _cut(db: sql.Database, target: str, logs: Logs) -> dict[str, str]:
    """80/10/10, or 90/10 where test rows were given. Rows with one time, key or group stay together."""
    total = db.count(target)
    shares = [0.9] if logs.test else [0.8, 0.9]
    order, cuts = f"{UNIT} % 10", [10 * share for share in shares]
    if logs.time and total:
        ordered = sample_times(db, target)
        order, cuts, later = "time", [], np.unique(ordered)[1:]
        for share in shares:
            if len(later):
                place = np.searchsorted(later, ordered[int(share * len(ordered))])
                cuts.append(float(later[min(place, len(later) - 1)]))
                later = later[later > cuts[-1]]
        if not cuts:
            raise UserError(f"{logs.target}, column {logs.time!r}: every row has the same time; leave out --time")
        if logs.group:  # A group goes by the time of its first row.
            for cut in cuts:
                begun = f"""SELECT "group" FROM ({target}) WHERE "group" <> '' AND time < {cut!r}::DOUBLE"""
                order = f"""least({order}, CASE WHEN "group" IN ({begun}) THEN {cut - 1e-3!r}::DOUBLE END)"""
    bounds = ["'-inf'", *map(repr, cuts), "'inf'"]
    parts = {
        role: f"FROM ({target}) WHERE {order} >= {low}::DOUBLE AND {order} < {high}::DOUBLE"
        for role, low, high in zip((TARGET, *HELD_OUT), bounds, bounds[1:], strict=False)
    }
    parts = {role: query for role, query in parts.items() if db.run(f"SELECT 1 FROM ({query}) LIMIT 1")}
    if total < MIN_ROWS or not {TARGET, "valid"} <= parts.keys():
        raise UserError(f"{logs.target}: {total:,} target rows are too few to split; add rows or give --valid")
    return parts
