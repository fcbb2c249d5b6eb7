"""Telling copies of one event from a user's separate visits to an item, by whether their labels agree.

It is record linkage after Fellegi and Sunter (1969). Rows with the same user and item form a *block*, and each two
rows of a block have a *pattern*: the columns that they agree in, and the lag between their times. Copies always have
the same label, and separate visits do not. The first of these that applies gives the `Identity`:

1. In some patterns the labels all but always agree. Those are copies, so the columns that they differ in, such as a
   request id, do not count. Their lags show a log that keeps another clock.
2. Rows with equal features and times are one event, unless their labels show them to be visits.
3. The same for rows that are equal in every column.

Labels only choose the rule. Whether a given row is a repeat never depends on its label, or what is left would tell it.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
import scipy.special

from cctl_tf.dataset.events import Identity
from cctl_tf.dataset.sketch import mix
from cctl_tf.io import sql

_SAMPLE_ROWS = 100_000
_MOST_PAIRS, _MOST_CELLS = 400_000, 12_000_000  # They keep the work to a fraction of a second.
_LAG_STEP = 900.0  # Time zones are multiples of a quarter of an hour apart,
_MOST_LAG = 26 * 3600.0  # and at most this far.
# Agreement is the share of the pairs with a click on either side that have one on both (Jaccard's index).
_COPY_AGREEMENT = 0.9  # Under 1, as a few of a pattern's pairs may be visits.
_VISIT_AGREEMENT, _COPY_P_VALUE = 0.5, 1e-5  # What strong habits give, and how surely copies must beat that
_ENOUGH_PAIRS = 60  # with a click. Larger blocks, which mix copies with visits, are read only until there are as many.
_VISIT_CORRELATION = 0.6  # Labels that are surely less alike than this are those of visits.
_LEAST_EXCESS = 0.03  # A correlation across logs that is less above that within them leaks nothing measurable.
_LEAST_CLICKS = 5


@dataclasses.dataclass(frozen=True)
class Fields:
    """SQL for the staged cells that two logs both have.

    Attributes:
        ids: The user and the item id, or none.
        features: All that the model reads, with the ids.
        others: Further columns, which tell rows apart only where the labels say so.
        precision: The seconds that the coarser log's times are rounded to; None without times.
        is_complete: Whether the features are enough to name an event. One column of several is not.
        labels: Their staged names. The first that both logs have is the one that is compared.
    """

    ids: list[str]
    features: list[str]
    others: list[str]
    precision: int | None
    is_complete: bool = True
    labels: tuple[str, ...] = ("label",)

    @property
    def block(self) -> str:
        everything = f"hash({', '.join(self.features)})"
        if not self.ids:
            return everything
        user, item = self.ids
        return f"CASE WHEN {user} = '' OR {item} = '' THEN {everything} ELSE hash({user}, {item}) END"

    @property
    def same_time(self) -> list[list[float]]:
        """The lags of rows whose times may be one, given how they are rounded."""
        if self.precision is None:
            return []
        reach = max(self.precision, 1) - 1e-4
        return [[-reach, reach]]


class _Pairs(NamedTuple):
    """Each two rows of some blocks. `differs` is [pairs, columns], `labels` [pairs, 2], and the others [pairs]."""

    block: np.ndarray
    block_size: np.ndarray
    labels: np.ndarray
    lag: np.ndarray
    differs: np.ndarray

    def take(self, pairs: np.ndarray) -> "_Pairs":
        return _Pairs(*(column[pairs] for column in self))


def identify(db: sql.Database, fields: Fields, originals: str, others: str | None = None) -> Identity | None:
    """How the staged rows of the query `others` repeat those of `originals`, or without `others` those each other.

    Returns None if they do not.
    """
    pairs, within_logs = _sample_pairs(db, fields, originals, others)
    is_lagged = others and fields.precision is not None and len(pairs.block)
    span = db.row(f"SELECT max(time) - min(time) FROM ({originals})")[0] if is_lagged else 0.0
    if copies := _find_copies(pairs, fields, span, is_one_log=others is None):
        return copies
    if not fields.is_complete:
        return None
    for columns in (fields.features, fields.features + fields.others):
        equal, equal_within = (_equal_in(own, len(columns), fields) for own in (pairs, within_logs))
        if not _are_visits(equal, equal_within):
            is_seen = bool(len(equal.block))
            return Identity(columns, fields.same_time, is_seen) if is_seen or columns == fields.features else None
    return None


def _common_label(db: sql.Database, fields: Fields, queries: list[str]) -> str:
    for name in fields.labels[:-1]:
        if all(db.run(f"SELECT 1 FROM ({query}) WHERE {name} NOT NULL LIMIT 1") for query in queries):
            return name
    return fields.labels[-1]


def _sample_pairs(db: sql.Database, fields: Fields, originals: str, others: str | None) -> tuple[_Pairs, _Pairs]:
    """The pairs that are in question and, if there are two logs, those whose rows are in the same one."""
    columns = fields.features + fields.others
    every = 1 + db.count(originals) // _SAMPLE_ROWS
    queries = [originals, others] if others else [originals]
    label_name = _common_label(db, fields, queries)
    logs = [f"SELECT *, {fields.block} AS block FROM ({query}) WHERE {label_name} NOT NULL" for query in queries]
    sampled = f"SELECT block FROM ({logs[0]}) WHERE block % {every} = 0"
    blocks = f"{sampled} UNION ALL SELECT block FROM ({logs[1]}) WHERE block IN ({sampled})" if others else sampled
    budget = min(_MOST_PAIRS, _MOST_CELLS // len(columns))
    db.run(
        f"CREATE OR REPLACE TEMP TABLE blocks AS SELECT block FROM (SELECT block, count(*) AS n FROM ({blocks})"
        f" GROUP BY block HAVING n > 1) QUALIFY sum(n * (n - 1) // 2) OVER (ORDER BY n, block) <= {budget}"
    )
    cells = ", ".join(f"(hash({column}) >> 32)::UINTEGER AS cell{n}" for n, column in enumerate(columns))
    selected = " UNION ALL ".join(
        f"SELECT block, {side} AS side, {label_name} AS label, coalesce(time, 0) AS time, place, {cells} FROM ({log})"
        " WHERE block IN (FROM blocks)"
        for side, log in enumerate(logs)
    )
    rows = db.table(f"FROM ({selected}) ORDER BY block, side, time, place")
    side, label, time = (rows[name].to_numpy() for name in ("side", "label", "time"))
    _, block, sizes = np.unique(rows["block"].to_numpy(), return_inverse=True, return_counts=True)

    later_rows = np.cumsum(sizes)[block] - np.arange(len(block)) - 1
    first = np.repeat(np.arange(len(block)), later_rows)
    second = first + 1 + np.arange(len(first)) - np.repeat(np.cumsum(later_rows) - later_rows, later_rows)
    hashes = (rows[f"cell{n}"].to_numpy() for n in range(len(columns)))
    pairs = _Pairs(
        block[first],
        sizes[block[first]],
        np.stack([label[first], label[second]], axis=1),
        time[second] - time[first],
        np.stack([own[first] != own[second] for own in hashes], axis=1),
    )
    in_question = side[first] != side[second] if others else np.ones(len(first), bool)
    return pairs.take(in_question), pairs.take(~in_question)


def _is_same_time(pairs: _Pairs, fields: Fields) -> np.ndarray:
    return np.abs(pairs.lag) <= (fields.same_time[0][1] if fields.same_time else 0)


def _equal_in(pairs: _Pairs, columns: int, fields: Fields) -> _Pairs:
    """Those that agree in their time and in their first few columns."""
    return pairs.take(_is_same_time(pairs, fields) & ~pairs.differs[:, :columns].any(axis=1))


def _find_copies(pairs: _Pairs, fields: Fields, span: float, is_one_log: bool) -> Identity | None:
    """The identity of all patterns whose labels agree as those of copies do. The log spans `span` seconds."""
    if not len(pairs.block):
        return None
    step = max(fields.precision or 0, _LAG_STEP)
    is_same_time, steps = _is_same_time(pairs, fields), np.round(pairs.lag / step).astype(np.int64)
    steps[is_same_time] = 0
    patterns = mix(is_same_time, [steps, *np.packbits(pairs.differs, axis=1).T])
    rare = pairs.labels == (pairs.labels.mean() < 0.5)  # Clicks, unless most rows are
    telling = np.flatnonzero(rare.any(axis=1) & (np.abs(pairs.lag) <= _MOST_LAG + step))
    telling = telling[np.lexsort((pairs.block[telling], pairs.block_size[telling], patterns[telling]))]
    # One pair of each block and pattern, so that the pairs are independent.
    telling = telling[np.diff(mix(patterns[telling], [pairs.block[telling]]), prepend=np.uint64(0)) != 0]
    _, starts, counts = np.unique(patterns[telling], return_index=True, return_counts=True)
    is_testable = _VISIT_AGREEMENT**counts < _COPY_P_VALUE

    columns = np.array(fields.features + fields.others)
    differs, lagged_steps, has_copies = np.zeros(len(columns), bool), set[int](), False
    spread_steps = set[int]()  # Of copies whose lag varies, as in a log that has only the start of each session
    for start, count in zip(starts[is_testable], counts[is_testable], strict=True):
        sample = telling[start : start + min(count, _ENOUGH_PAIRS)]
        agreeing, pair = int(rare[sample].all(axis=1).sum()), sample[0]
        p_value = scipy.special.bdtrc(agreeing - 1, len(sample), _VISIT_AGREEMENT)
        if agreeing < _COPY_AGREEMENT * len(sample) or p_value > _COPY_P_VALUE:
            continue
        if not is_same_time[pair]:
            if _is_spike(steps[~is_same_time], steps[pair]):
                lagged_steps.add(int(steps[pair]))
            elif _is_common_lag(steps, steps[pair], reach=int(min(span / 2, _MOST_LAG) / step)):
                spread_steps.add(int(steps[pair]))
            else:
                continue
        has_copies, differs = True, differs | pairs.differs[pair]
    # A user alone, say, names no event: a time must go with it, or a column that differs between their other rows.
    is_specific = fields.is_complete or fields.precision is not None or pairs.differs[:, ~differs].any()
    if not (has_copies and is_specific):
        return None
    earliest = min(lagged_steps, default=0)
    offset = -float(np.median(pairs.lag[steps == earliest])) if earliest < 0 else 0.0
    lagged_steps |= {-number for number in lagged_steps} if is_one_log else set()
    lags = [[(number - 0.5) * step, (number + 0.5) * step] for number in sorted(lagged_steps)]
    if spread_steps:
        lags.append([(min(spread_steps) - 1.5) * step, (max(spread_steps) + 1.5) * step])
    return Identity(columns[~differs].tolist(), fields.same_time + lags, True, True, offset)


def _is_spike(steps: np.ndarray, number: int) -> bool:
    """Whether many more pairs have one lag than those around it. Labels that never change agree at every lag."""
    around = max(np.count_nonzero(steps == number + distance) for distance in (-2, 2))
    return bool(np.count_nonzero(steps == number) > 3 * around)


def _is_common_lag(steps: np.ndarray, number: int, reach: int) -> bool:
    """Whether many more pairs have one lag than have most of those within `reach` steps either way."""
    usual = np.median(np.bincount(steps[np.abs(steps) <= reach] + reach, minlength=2 * reach + 1))
    return bool(reach and np.count_nonzero(steps == number) > 5 * usual)


def _correlation(pairs: _Pairs) -> tuple[float, float] | None:
    """Of the pairs' two labels, with a standard error that is clustered by block. None if clicks are too few."""
    clicks = pairs.labels.sum(axis=0)
    if min(*clicks, *(len(pairs.block) - clicks)) < _LEAST_CLICKS:
        return None
    left, right = ((pairs.labels - pairs.labels.mean(axis=0)) / pairs.labels.std(axis=0)).T
    correlation = float(np.mean(left * right))
    influence = left * right - correlation * (left**2 + right**2) / 2
    error = float(np.linalg.norm(np.bincount(pairs.block, influence))) / len(left)
    return correlation, max(error, len(left) ** -0.5)


def _are_visits(pairs: _Pairs, within_logs: _Pairs) -> bool:
    """Whether their labels are surely too unlike for copies, and no more alike than those of visits within a log.

    The second condition finds copies that are hidden among many visits.
    """
    if not (across := _correlation(pairs)) or across[0] + 2 * across[1] >= _VISIT_CORRELATION:
        return False
    if not (within := _correlation(within_logs)):
        return True
    return across[0] - max(within[0], 0) <= max(3 * float(np.hypot(across[1], within[1])), _LEAST_EXCESS)
