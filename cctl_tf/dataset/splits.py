"""Which rows train and which are held out, so that no held-out event reaches the model from any file."""

import dataclasses
import os

import numpy as np

from cctl_tf import files
from cctl_tf.dataset import events, sampling, staging
from cctl_tf.dataset.events import Folding, Identity, Links
from cctl_tf.dataset.linkage import Fields
from cctl_tf.dataset.repeats import Repeats
from cctl_tf.dataset.staging import Staged, spec_of
from cctl_tf.errors import UserError
from cctl_tf.io import readers, sql, times
from cctl_tf.settings import Logs
from cctl_tf.spec import DOMAINS, HELD_OUT, SOURCE, TARGET, domain_of

MIN_ROWS = 20  # With fewer, a tenth would be a single row or none.
_SAMPLE_ROWS = 2_000_000  # Times enough to cut a log exactly where it is smaller, and nearly so where it is not.
_GROUP = f"nullif({events.GROUP}, '')"
_SHARES = (0.8, 0.9)  # The shares of the rows that come before validation and before the test.
_SHARES_WITH_TEST = (0.9,)  # The same where --test is given, so that only validation rows are cut off.
_LEAST_TRAINING_SHARE = 0.3  # Of a night's rows. They show its click rate, and what is new in it.
_HASH_BUCKETS = 10  # Untimed rows are dealt into this many, of which each split takes its share.
_MOST_HELD_OUT_ROWS = 4_000_000  # One machine scores them, and more would add no precision that matters.
_LARGEST_GROUP = 0.05  # As a share of all rows. A larger group would be half of a held-out split.
_MOST_MOVED = 0.25  # The share of the held-out rows that may go to an earlier split to stay with their groups.
_BULK_QUANTILES = (0.01, 0.99)  # Times outside these may be strays from a wrong clock.
_TICK = 1e-3  # Seconds. A row that stays with its group counts as this long before the cut.


@dataclasses.dataclass
class Splits:
    """Queries of staged rows. Those with one `key` stay in one fold.

    Attributes:
        rows: For "source", "target" (its training rows), "valid" and, if there are any, "test".
        withheld: The source rows that are too late to train on, and wait for a refit or a warm start.
        source_cut: The time at which validation starts.
        unkeyed: For some of the `rows`, a quicker query of the same ones without the key, which may take a join.
        users_repeat: As in `Manifest`.
    """

    rows: dict[str, str]
    withheld: str
    source_cut: float | None
    unkeyed: dict[str, str]
    links: Links
    users_repeat: bool = False


def sample_times(db: sql.Database, query: str) -> np.ndarray:
    """The times of all rows, or of an even sample of very many, in order."""
    sample = db.gather(f"SELECT time FROM ({sql.even_sample(db, query, _SAMPLE_ROWS)})")
    return np.sort(db.table(sample)["time"].to_numpy())


def split(
    db: sql.Database, staged: Staged, logs: Logs, carried: dict[str, str] | None = None, earlier_rows: int = 0
) -> Splits:
    """Splits the staged rows, and deletes those that repeat an event of another log.

    Args:
        carried: For each domain, a query of staged rows that an earlier run held out. They now train.
        earlier_rows: In a warm start, the target rows of the runs before. More of today's are then held out.
    """
    check_disjoint_files(logs)
    if not carried:  # A night's rows may happen to be of one class.
        _check_both_classes(db, staged, logs)
    repeats = Repeats(db, staged, logs)
    rows = dict(staged.rows)
    todays_target = sql.union(query for role, query in rows.items() if role != SOURCE)

    # Given held-out rows are dealt with before the fold keys are chosen. A cut of our own needs those keys first.
    if logs.valid:
        held_out = sql.union(rows[role] for role in HELD_OUT if role in rows)
        with_held_out = repeats.drop_held_out(rows[TARGET], held_out)
    folding = {TARGET: _folding(db, repeats, logs, TARGET, rows[TARGET])}
    keys = {TARGET: _key(db, folding[TARGET], repeats.fields(TARGET), TARGET, rows[TARGET])}
    if not logs.valid:
        rows |= _cut(db, rows[TARGET], keys[TARGET], logs, staged.notes, earlier_rows)
        held_out = sql.union(rows[role] for role in HELD_OUT if role in rows)
        with_held_out = repeats.drop_held_out(rows[TARGET], held_out)
    rows |= sampling.align(db, rows, logs, staged.notes)

    for domain, query in (carried or {}).items():
        earlier = staging.add_carried(db, staged, domain, query)
        if logs.impressions:
            staging.pair_counts(db, domain, staged.columns[domain])
        repeats.drop_given_again(domain, earlier, todays_target if domain == TARGET else rows[SOURCE])
        rows[domain] = sql.union([earlier, rows[domain]])
    with_sources = repeats.drop_from_sources(rows[SOURCE], rows[TARGET], held_out)
    folding[SOURCE] = _folding(db, repeats, logs, SOURCE, rows[SOURCE])
    keys[SOURCE] = _key(db, folding[SOURCE], repeats.fields(SOURCE), SOURCE, rows[SOURCE])

    # Source rows from the time of the held-out rows would show the model the future.
    cut = None
    withheld = f"FROM ({rows[SOURCE]}) WHERE false"
    if logs.time:
        cut = start_of(sample_times(db, held_out))
        withheld = f"FROM ({rows[SOURCE]}) WHERE time >= {cut!r}::DOUBLE"
        rows[SOURCE] = f"FROM ({rows[SOURCE]}) WHERE time < {cut!r}::DOUBLE"
        if count := db.count(f"FROM ({rows[TARGET]}) WHERE time > {cut!r}::DOUBLE"):
            staged.notes.append(f"{count:,} target training rows are later than the first held-out row.")
    if count := db.count(withheld):
        why = "are not earlier than the held-out rows"
        if not carried and not db.has_rows(rows[SOURCE]):
            raise UserError(f"{spec_of(logs, SOURCE)}: no source row is left, because all {count:,} {why}")
        staged.notes.append(f"{count:,} source rows {why}, and were kept out of training.")

    def keyed(query: str, role: str) -> str:
        return f"SELECT *, {keys[domain_of(role)]} AS key FROM ({query})"

    return Splits(
        rows={role: keyed(query, role) for role, query in rows.items()},
        withheld=keyed(withheld, SOURCE),
        source_cut=cut,
        unkeyed={domain: rows[domain] for domain in DOMAINS},
        links=Links(with_held_out, with_sources, folding),
    )


def _folding(db: sql.Database, repeats: Repeats, logs: Logs, domain: str, query: str) -> Folding:
    """Chooses which of a domain's rows stay in one fold.

    With times, folds are spans of time and need no such rule.
    """
    if logs.time:
        return Folding()
    if logs.impressions:  # The two rows of one count share their `place`.
        return Folding(bool(logs.group) and _groups_are_small(db, query))
    identity = repeats.within(domain, query)
    if domain == TARGET and not logs.valid and not (identity and identity.has_copies):
        # Keeping look-alikes together in a split of our own loses no row, so it needs no proof that they are copies.
        identity = Identity(repeats.fields(TARGET).features)
    copies_cross_groups = identity and identity.has_copies and events.GROUP not in identity.columns
    by_group = bool(logs.group) and not copies_cross_groups and _groups_are_small(db, query)
    return Folding(by_group, identity)


def _groups_are_small(db: sql.Database, query: str) -> bool:
    members = f"SELECT {_GROUP} AS name, 1 AS n FROM ({query}) WHERE {_GROUP} NOT NULL"
    sizes = _sizes(db.together(members, "hash(name)", _sizes))
    largest = db.row(f"SELECT max(n) FROM ({db.gather(f'SELECT max(n) AS n FROM ({sizes})')})")[0] or 0
    return bool(largest <= max(_LARGEST_GROUP * db.count(query), events.MOST_REPEATS))


def _sizes(members: str) -> str:
    return f"SELECT name, sum(n)::BIGINT AS n FROM ({members}) GROUP BY name"


def _spans(members: str) -> str:
    return f"SELECT name, min(first) AS first, max(last) AS last FROM ({members}) GROUP BY name"


def _key(db: sql.Database, folding: Folding, fields: Fields, domain: str, query: str) -> str:
    """Returns SQL for a row's fold key, a hash that is equal for rows that must stay in one fold.

    Where too many rows have the same identity to be one event, each is keyed by its own `place`.
    """
    key = "place"
    if folding.identity and not folding.identity.lags:
        key = folding.identity.key
        crowded = f"crowded_{domain}"
        keys = fields.together(db, f"SELECT {key} AS key FROM ({query})")
        if db.broadcast(crowded, db.gather(f"FROM ({keys}) GROUP BY key HAVING count(*) > {events.MOST_REPEATS}")):
            key = f"CASE WHEN {key} IN (FROM {crowded}) THEN place ELSE {key} END"
    return _by_group(key) if folding.by_group else f"hash({key})"


def _by_group(key: str) -> str:
    return f"CASE WHEN {_GROUP} IS NULL THEN hash({key}) ELSE hash({_GROUP}) END"


def check_disjoint_files(logs: Logs) -> None:
    for role in HELD_OUT:
        if in_both := sorted(_paths(getattr(logs, role)) & _paths(logs.target)):
            raise UserError(f"{in_both[0]} is in both --target and --{role}, so held-out rows would be trained on")


def _check_both_classes(db: sql.Database, staged: Staged, logs: Logs) -> None:
    """A source of non-clicks alone may go beside others. One of clicks alone is a log of events."""
    for role in (TARGET, SOURCE):
        labels = db.gather(f"SELECT DISTINCT source, label FROM ({staged.rows[role]})")
        by_source = db.run(f"SELECT source, min(label), max(label) FROM ({labels}) GROUP BY 1 ORDER BY 1")
        all_clicks = [number for number, low, _ in by_source if low]
        where = f"{spec_of(logs, role)}, column {logs.task().labels[0]!r}"
        if all_clicks:
            is_source = role == SOURCE
            which = f" of {staged.sources.names[all_clicks[0]]}" if is_source and len(by_source) > 1 else ""
            flag = "--source_events" if is_source else "--events in place of --label"
            raise UserError(
                f"{where}: every {role} label{which} is 1; both classes are needed. For events alone, give {flag}"
            )
        if by_source and {high for *_, high in by_source} - {None} == {False}:
            hint = f". No row has a value of --positive={logs.positive}" if logs.positive else ""
            raise UserError(f"{where}: every {role} label is 0; both classes are needed{hint}")


def _paths(spec: str) -> set[str]:
    paths = readers.expand(spec) if spec else []
    return {path if files.is_remote(path) else os.path.realpath(path) for path in paths}


def start_of(held_out_times: np.ndarray) -> float:
    """Returns the first of some sorted times, ignoring strays from a wrong clock.

    A stray comes before the bulk of the times by more than the bulk's own span, and by more than a day.
    """
    low, high = np.quantile(held_out_times, _BULK_QUANTILES, method="nearest")
    earliest_plausible = low - max(high - low, times.DAY)
    return float(held_out_times[np.searchsorted(held_out_times, earliest_plausible)])


def _cut(db: sql.Database, target: str, key: str, logs: Logs, notes: list[str], earlier_rows: int) -> dict[str, str]:
    """Cuts the target into training, validation and test rows, by time or else by hash. Returns a query of each.

    The shares are 80/10/10, or 90/10 where test rows were given. Rows with one time, key or group stay together.
    With `earlier_rows`, as many rows are held out as if those were among them, and validation takes the further ones.
    """
    total = db.count(target)
    training, *others = _SHARES_WITH_TEST if logs.test else _SHARES
    # The last hours of one night are too few, and too soon after its training rows, to stand for the day to come.
    held_out = (1 - training) * (1 + earlier_rows / max(total, 1))
    shares = (max(round(1 - held_out, 1), _LEAST_TRAINING_SHARE), *others)
    buckets = _HASH_BUCKETS
    if (excess := (1 - shares[0]) * total / _MOST_HELD_OUT_ROWS) > 1:
        shares = tuple(1 - (1 - share) / excess for share in shares)
        buckets = total
    if logs.time and total:
        cuts = _times_at(db, target, shares, logs)
        order = _time_of_group(db, target, cuts) if logs.group else "time"
        keeps_groups = order != "time"
    else:
        cuts = [float(round(buckets * share)) for share in shares]
        keeps_groups = bool(logs.group) and _groups_are_small(db, target)
        hashed = _by_group(key) if keeps_groups else f"hash({key})"
        order = f"{hashed} % {buckets}"
    if logs.group and not keeps_groups:
        notes.append(
            f"The groups of --group={logs.group} are too large or last too long to be held out whole, so the split "
            "cuts across them. Ranking is still measured within each."
        )
    bounds = ["'-inf'", *map(repr, cuts), "'inf'"]
    parts = {
        role: f"FROM ({target}) WHERE {order} >= {low}::DOUBLE AND {order} < {high}::DOUBLE"
        for role, low, high in zip((TARGET, *HELD_OUT), bounds, bounds[1:], strict=False)
    }
    parts = {role: query for role, query in parts.items() if db.has_rows(query)}
    if total < MIN_ROWS or not {TARGET, "valid"} <= parts.keys():
        raise UserError(
            f"{spec_of(logs, TARGET)}: {total:,} target rows are too few to split; add rows or give --valid"
        )
    return parts


def _times_at(db: sql.Database, target: str, shares: tuple[float, ...], logs: Logs) -> list[float]:
    """Returns a rising time for each of the `shares`, with about that share of the rows before it."""
    ordered = sample_times(db, target)
    candidates = np.unique(ordered)[1:]  # A cut at the first time would leave no row before it.
    cuts = []
    for share in shares:
        if len(candidates):
            index = np.searchsorted(candidates, ordered[int(share * len(ordered))])
            cuts.append(float(candidates[min(index, len(candidates) - 1)]))
            candidates = candidates[candidates > cuts[-1]]
    if not cuts:
        raise UserError(f"{spec_of(logs, TARGET)}, column {logs.time!r}: every row has the same time; leave out --time")
    return cuts


def _time_of_group(db: sql.Database, target: str, cuts: list[float]) -> str:
    """SQL for a time that puts a row in the split of its group's first row; plain "time" if too many would move."""
    order = "time"
    members = f"SELECT {_GROUP} AS name, time AS first, time AS last FROM ({target}) WHERE {_GROUP} NOT NULL"
    spans = _spans(db.together(members, "hash(name)", _spans))
    for number, cut in enumerate(cuts):
        straddling = f"begun_{number}"
        begun = f"SELECT name FROM ({spans}) WHERE first < {cut!r}::DOUBLE AND last >= {cut!r}::DOUBLE"
        db.broadcast(straddling, db.gather(begun))
        moves = f"coalesce({_GROUP} IN (FROM {straddling}), false)"
        later = f"FROM ({target}) WHERE time >= {cut!r}::DOUBLE"
        if db.count(f"{later} AND {moves}") > _MOST_MOVED * db.count(later):
            return "time"
        order = f"least({order}, CASE WHEN {moves} THEN {cut - _TICK!r}::DOUBLE END)"
    return order
