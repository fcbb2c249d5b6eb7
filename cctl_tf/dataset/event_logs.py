"""Logs of events alone: which events are held out, and which are *queries* that the network learns to rank.

Statistics count every event. A query is an event that is also ranked against drawn non-events, while it reads a view of
the statistics without its own fold. A user's queries are their latest events, or random ones where there are no times,
and each is in a fold of its own, so a view lacks at most one of them. A *unit* is the rows that count as one event.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cctl_tf.dataset import records
from cctl_tf.dataset.sketch import mix
from cctl_tf.features.columns import Columns
from cctl_tf.io import sql, times

FOLDS = 8
QUERY_FOLDS = 4  # The first folds. Each takes a fit of the statistics. The other events are in every view.

_HELD_OUT_SHARE = 0.25  # Of the users, for each held-out split
_MOST_HELD_OUT_USERS = 2000  # They give NDCG to about 0.005, and each costs a ranking of the catalogue.
_VISIT = 3600  # Seconds. Rows of one user and item within an hour are one event.
_LEAST_REPEATS = 0.1  # The share of the events that must be repeats, for users to count as repeating
_LEAST_THIRDS = 0.2  # Without times, so many of the repeated pairs must occur again. Double logging gives only twos.


class EventLog(NamedTuple):
    """Staged events, in the order of their `place`. Each is [events], and ids are hashes."""

    place: np.ndarray
    user: np.ndarray
    item: np.ndarray
    time: np.ndarray
    source: np.ndarray

    @classmethod
    def read(cls, db: sql.Database, query: str, columns: Columns) -> "EventLog":
        if not db.run(f"SELECT 1 FROM ({query}) LIMIT 1"):
            return cls(*(np.zeros(0, dtype) for dtype in (np.uint64, np.uint64, np.uint64, float, np.int32)))
        user, item = (feature.staged for feature in columns.ids.values())
        cells = f"place, hash({user}), hash({item}), coalesce(time, 0), source"
        return cls(*(column.to_numpy() for column in db.table(f"SELECT {cells} FROM ({query}) ORDER BY place").columns))

    def take(self, rows: np.ndarray) -> "EventLog":
        return EventLog(*(column[rows] for column in self))

    @property
    def pairs(self) -> np.ndarray:
        return pair_keys(self.user, self.item)

    def units(self, repeats: bool) -> np.ndarray:
        """A hash that is equal for the rows of one unit: a user and an item or, if users repeat, one visit of those."""
        if not repeats:
            return self.pairs
        if not self.time.any():
            return self.place
        seconds = _VISIT if times.is_date(float(np.median(self.time))) else 1
        return mix(self.pairs, [(self.time // seconds).astype(np.int64)])


def pair_keys(users: np.ndarray, items: np.ndarray) -> np.ndarray:
    return mix(np.zeros_like(users), [users, items])


class Repetition(NamedTuple):
    """How often some users come back to items. Those of partitions add up.

    Attributes:
        twice, thrice: The pairs of a user and an item with at least so many visits.
        timed: The events that have a time.
    """

    visits: int
    pairs: int
    twice: int
    thrice: int
    timed: int

    @classmethod
    def of(cls, log: EventLog) -> "Repetition":
        _, first_rows = np.unique(log.units(repeats=True), return_index=True)
        _, visits = np.unique(log.pairs[first_rows], return_counts=True)
        twice, thrice, timed = (int(np.count_nonzero(counted)) for counted in (visits > 1, visits > 2, log.time))
        return cls(len(first_rows), len(visits), twice, thrice, timed)


def users_repeat(partitions: Iterable[Repetition]) -> bool:
    """Whether users often come back to an item, as to a song and unlike to a book."""
    total = Repetition(*map(sum, zip(*partitions, strict=True)))
    if total.visits - total.pairs <= _LEAST_REPEATS * total.visits:
        return False
    return bool(total.timed or total.thrice >= _LEAST_THIRDS * total.twice)


class _Units(NamedTuple):
    """A log's units, by user and then from the latest to the earliest.

    Attributes:
        row: The index of each unit's earliest row, [units].
        rank: How many of its user's units come before it in that order, [units].
        of_row: The index of each row's unit, [events].
    """

    row: np.ndarray
    rank: np.ndarray
    of_row: np.ndarray

    @classmethod
    def of(cls, log: EventLog, repeats: bool) -> "_Units":
        by_time = np.argsort(log.time, kind="stable")
        _, first, inverse = np.unique(log.units(repeats)[by_time], return_index=True, return_inverse=True)
        rows = by_time[first]
        order = np.lexsort((-log.time[rows], log.user[rows]))  # Ties stay in the order of their hashes.
        rows = rows[order]
        of_row = np.empty(len(by_time), np.intp)
        of_row[by_time] = np.argsort(order)[inverse]
        users = log.user[rows]
        return cls(rows, np.arange(len(rows)) - np.searchsorted(users, users), of_row)


def hold_out(log: EventLog, repeats: bool, splits: int, has_other_history: bool, partitions: int = 1) -> np.ndarray:
    """Holds out the latest event of some users, with any others of the same time.

    Users who have an earlier event are taken first, unless all may have one in a source. The log may be one
    of so many `partitions`, which each hold out their share.

    Returns:
        For each row, 0 if it trains, and otherwise the number of its held-out split, from 1.
    """
    units = _Units.of(log, repeats)
    user = np.cumsum(units.rank == 0) - 1
    latest = units.row[units.rank == 0]
    is_latest = log.time[units.row] == log.time[latest][user] if log.time.any() else units.rank == 0
    has_history = np.bincount(user, ~is_latest) > 0
    size = math.ceil(min(_HELD_OUT_SHARE * len(latest), _MOST_HELD_OUT_USERS / partitions))
    chosen = np.argsort(~(has_history | has_other_history), kind="stable")[: splits * size]
    split_of_user = np.zeros(len(latest), np.uint8)
    split_of_user[chosen] = 1 + np.arange(len(chosen)) % splits
    return (split_of_user[user] * is_latest)[units.of_row]


class Queries(NamedTuple):
    """Each row's fold `key`, and whether it is a query. Both are [events].

    Attributes:
        discount: What a query's weight is multiplied by. An item whose events all lie in one fold looks new in that
            view, where it always has an event. The items that are truly new share as many events among more of them.
    """

    key: np.ndarray
    is_query: np.ndarray
    discount: np.ndarray


def choose_queries(
    log: EventLog, repeats: bool, most: int, folds: int = QUERY_FOLDS, elsewhere: np.ndarray | None = None
) -> Queries:
    """About `most` queries at most, in the first `folds`. Where there are plenty, it uses fewer folds.

    Args:
        elsewhere: The hashes of the items that have events in other partitions too.
    """
    units = _Units.of(log, repeats)
    user = log.user[units.row]
    fold = (units.rank + (user % np.uint64(QUERY_FOLDS)).astype(int)) % QUERY_FOLDS
    is_candidate = units.rank < folds
    share = most / max(int(is_candidate.sum()), 1)
    used_folds = min(math.ceil(share * QUERY_FOLDS), QUERY_FOLDS)
    draw = records.positions(mix(user, [units.rank, fold]))
    is_query = is_candidate & (fold < used_folds) & (draw < share * QUERY_FOLDS / used_folds)
    if folds < QUERY_FOLDS:
        is_query = is_candidate & (draw < share)
        fold = units.rank
    fold = np.where(is_query, fold, FOLDS - 1)

    _, item, item_units = np.unique(log.item[units.row], return_inverse=True, return_counts=True)
    in_fold = np.bincount(item * FOLDS + fold)[item * FOLDS + fold]
    looks_new = in_fold == item_units[item]
    if elsewhere is not None:
        looks_new &= ~np.isin(log.item[units.row], elsewhere)
    discount = np.where(looks_new, np.bincount(fold)[fold] / max(len(fold), 1), 1.0)

    key = (fold.astype(np.uint64) * np.uint64(2**64 // FOLDS))[units.of_row] + log.place % np.uint64(2**60)
    is_query_row = np.zeros(len(key), bool)
    is_query_row[units.row[is_query]] = True
    return Queries(key, is_query_row, discount[units.of_row])


def register(db: sql.Database, name: str, **columns: np.ndarray) -> str:
    """Makes a DuckDB table of some arrays, and returns its name."""
    db.connection.register("arrays", pa.table(columns))
    db.run(f"CREATE TABLE {name} AS FROM arrays")
    return name
