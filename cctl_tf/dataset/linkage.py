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
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import scipy.special

from cctl_tf.dataset.events import Identity
from cctl_tf.dataset.sketch import mix
from cctl_tf.io import sql

# These three keep the work to a fraction of a second.
_SAMPLE_ROWS = 100_000
_MOST_PAIRS = 400_000
_MOST_CELLS = 12_000_000  # Pairs times columns.

_LAG_STEP = 900.0  # Lags are binned by this many seconds, as time zones are multiples of a quarter of an hour apart.
_MOST_LAG = 26 * 3600.0  # No two time zones are further apart.
_TIME_TOLERANCE = 1e-4  # Seconds. It keeps times that are one whole unit of rounding apart from counting as one.
_SPIKE_DISTANCE = 2  # In bins. The very next bins are skipped, as a lag on a bin's edge spills into one.
_SPIKE_RATIO = 3  # Visits' lags thin out smoothly, and do not fall this many times over so short a distance.
_COMMON_LAG_RATIO = 5  # Nor does the daily rhythm of visits make one bin this many times as full as the median one.

# Agreement is the share of the pairs with a click on either side that have one on both (Jaccard's index).
_COPY_AGREEMENT = 0.9  # It is under 1, as a few of a pattern's pairs may be visits.
_VISIT_AGREEMENT = 0.5  # What separate visits give where users have strong habits.
_COPY_P_VALUE = 1e-5  # How surely copies must beat that. It is small because many patterns are tested.
_ENOUGH_PAIRS = 60  # The pairs tested of a pattern, from the smallest blocks. Larger ones mix copies with visits.

_VISIT_CORRELATION = 0.6  # Labels that are surely less alike than this are those of visits.
_VISIT_STANDARD_ERRORS = 2  # What "surely" means there.
_LEAST_EXCESS = 0.03  # A correlation across logs that is less above that within them leaks nothing measurable.
_EXCESS_STANDARD_ERRORS = 3  # Nor does an excess count that is within this many standard errors of none.
_LEAST_CLICKS = 5  # With fewer of either class, the normal approximation to a correlation's error fails.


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
        """SQL for the hash that names a block: of the user and item or, if either is missing, of all features."""
        everything = f"hash({', '.join(self.features)})"
        if not self.ids:
            return everything
        user, item = self.ids
        return f"CASE WHEN {user} = '' OR {item} = '' THEN {everything} ELSE hash({user}, {item}) END"

    def together(self, db: sql.Database, query: str) -> str:
        """Moves rows with one `key` into one partition, unless they are there because it includes their ids."""
        return query if self.ids else db.together(query, "key")

    def returned(self, db: sql.Database, query: str) -> str:
        """Undoes `together`, for rows that have the number of their partition as `home`."""
        return query if self.ids else db.together(query, "home")

    @property
    def same_time(self) -> list[list[float]]:
        """The lags of rows whose times may be one, given how they are rounded."""
        if self.precision is None:
            return []
        reach = max(self.precision, 1) - _TIME_TOLERANCE
        return [[-reach, reach]]


class _Pairs(NamedTuple):
    """Every pair of rows within some blocks.

    Attributes:
        block: The number of the pair's block, [pairs].
        block_size: The rows in that block, [pairs].
        labels: Those of the first row and the second, [pairs, 2].
        lag: The second row's time minus the first's, [pairs].
        differs: Whether the rows differ in each of the `Fields`' features and then of its others, [pairs, columns].
    """

    block: np.ndarray
    block_size: np.ndarray
    labels: np.ndarray
    lag: np.ndarray
    differs: np.ndarray

    def take(self, pairs: np.ndarray) -> "_Pairs":
        return _Pairs(*(column[pairs] for column in self))


def identify(db: sql.Database, fields: Fields, originals: str, others: str | None = None) -> Identity | None:
    """Finds how the staged rows of the query `others` repeat those of `originals`. Returns None if they do not.

    Without `others`, it finds how the rows of `originals` repeat each other.
    """
    pairs, within_logs = _sample_pairs(db, fields, originals, others)
    has_lags = others and fields.precision is not None and len(pairs.block)
    earliest, latest = sql.time_span(db, originals) if has_lags else (None, None)
    span = (latest or 0.0) - (earliest or 0.0)
    copies = _find_copies(pairs, fields, span, is_one_log=others is None)
    if copies:
        return copies
    if not fields.is_complete:
        return None
    for columns in (fields.features, fields.features + fields.others):
        equal = _equal_in(pairs, len(columns), fields)
        equal_within = _equal_in(within_logs, len(columns), fields)
        if not _are_visits(equal, equal_within):
            is_seen = bool(len(equal.block))
            return Identity(columns, fields.same_time, is_seen) if is_seen or columns == fields.features else None
    return None


def _common_label(db: sql.Database, fields: Fields, queries: list[str]) -> str:
    """The staged name of the first label that every query has observed, or else of the last label."""
    for name in fields.labels[:-1]:
        if all(db.has_rows(f"FROM ({query}) WHERE {name} NOT NULL") for query in queries):
            return name
    return fields.labels[-1]


def _sample_blocks(db: sql.Database, fields: Fields, originals: str, others: str | None) -> pa.Table:
    """Returns all rows of a sample of the blocks that have several, sorted by block.

    The columns are `block`, `side` (0 for `originals`, 1 for `others`), `label`, `time`, and a hash of each compared
    cell as `cell0`, `cell1` and so on. If there are too many pairs, the largest blocks are left out.
    """
    columns = fields.features + fields.others
    stride = 1 + db.count(originals) // _SAMPLE_ROWS
    queries = [originals, others] if others else [originals]
    label_name = _common_label(db, fields, queries)
    logs = [f"SELECT *, {fields.block} AS block FROM ({query}) WHERE {label_name} NOT NULL" for query in queries]
    sampled = f"SELECT block, count(*) AS n FROM ({logs[0]}) WHERE block % {stride} = 0 GROUP BY block"
    db.broadcast("sampled_blocks", db.gather(sampled))
    sizes = "FROM sampled_blocks"
    if others:
        in_sample = f"block % {stride} = 0 AND block IN (SELECT block FROM sampled_blocks)"
        sizes += f" UNION ALL {db.gather(f'SELECT block, count(*) FROM ({logs[1]}) WHERE {in_sample} GROUP BY block')}"
    budget = min(_MOST_PAIRS, _MOST_CELLS // len(columns))
    db.broadcast(
        "compared_blocks",
        f"SELECT block FROM (SELECT block, sum(n) AS total FROM ({sizes}) GROUP BY block HAVING total > 1)"
        f" QUALIFY sum(total * (total - 1) // 2) OVER (ORDER BY total, block) <= {budget}",
    )
    cells = ", ".join(f"(hash({column}) >> 32)::UINTEGER AS cell{index}" for index, column in enumerate(columns))
    selected = " UNION ALL ".join(
        f"SELECT block, {side} AS side, {label_name} AS label, coalesce(time, 0) AS time, place, {cells} FROM ({log})"
        " WHERE block IN (FROM compared_blocks)"
        for side, log in enumerate(logs)
    )
    return db.table(f"FROM ({db.gather(selected)}) ORDER BY block, side, time, place")


def _sample_pairs(db: sql.Database, fields: Fields, originals: str, others: str | None) -> tuple[_Pairs, _Pairs]:
    """Returns the pairs with one row in each log, and those with both in the same. One log has only the first."""
    rows = _sample_blocks(db, fields, originals, others)
    side = rows["side"].to_numpy()
    label = rows["label"].to_numpy()
    time = rows["time"].to_numpy()
    _, block, block_sizes = np.unique(rows["block"].to_numpy(), return_inverse=True, return_counts=True)

    # Each row is paired with every later row of its block.
    later_rows = np.cumsum(block_sizes)[block] - np.arange(len(block)) - 1
    first = np.repeat(np.arange(len(block)), later_rows)
    first_pair_of_row = np.cumsum(later_rows) - later_rows
    second = first + 1 + np.arange(len(first)) - first_pair_of_row[first]
    columns = (rows[f"cell{index}"].to_numpy() for index in range(len(fields.features + fields.others)))
    pairs = _Pairs(
        block=block[first],
        block_size=block_sizes[block[first]],
        labels=np.stack([label[first], label[second]], axis=1),
        lag=time[second] - time[first],
        differs=np.stack([cells[first] != cells[second] for cells in columns], axis=1),
    )
    in_question = side[first] != side[second] if others else np.ones(len(first), bool)
    return pairs.take(in_question), pairs.take(~in_question)


def _is_same_time(pairs: _Pairs, fields: Fields) -> np.ndarray:
    return np.abs(pairs.lag) <= (fields.same_time[0][1] if fields.same_time else 0)


def _equal_in(pairs: _Pairs, column_count: int, fields: Fields) -> _Pairs:
    """The pairs that agree in their time and in their first `column_count` columns."""
    return pairs.take(_is_same_time(pairs, fields) & ~pairs.differs[:, :column_count].any(axis=1))


def _agreeing_patterns(pairs: _Pairs, patterns: np.ndarray, longest_lag: float) -> Iterator[int]:
    """Yields the index of one pair of each pattern whose labels agree as those of copies do.

    It is a one-sided binomial test of the pattern's agreement against _VISIT_AGREEMENT. `patterns` is [pairs].
    """
    rarer_label = pairs.labels.mean() < 0.5  # It takes the part of the click, even where most rows are clicks.
    is_click = pairs.labels == rarer_label
    tested = np.flatnonzero(is_click.any(axis=1) & (np.abs(pairs.lag) <= longest_lag))
    tested = tested[np.lexsort((pairs.block[tested], pairs.block_size[tested], patterns[tested]))]
    # Only one pair of each block and pattern is kept, so that the pairs are independent.
    is_first = np.diff(mix(patterns[tested], [pairs.block[tested]]), prepend=np.uint64(0)) != 0
    tested = tested[is_first]
    _, starts, counts = np.unique(patterns[tested], return_index=True, return_counts=True)
    can_pass = _VISIT_AGREEMENT**counts < _COPY_P_VALUE
    for start, count in zip(starts[can_pass], counts[can_pass], strict=True):
        sample = tested[start : start + min(count, _ENOUGH_PAIRS)]
        agreeing = int(is_click[sample].all(axis=1).sum())
        p_value = scipy.special.bdtrc(agreeing - 1, len(sample), _VISIT_AGREEMENT)
        if agreeing >= _COPY_AGREEMENT * len(sample) and p_value <= _COPY_P_VALUE:
            yield int(sample[0])


def _find_copies(pairs: _Pairs, fields: Fields, span: float, is_one_log: bool) -> Identity | None:
    """Returns the identity that covers all patterns of copies, if there are any. The log spans `span` seconds."""
    if not len(pairs.block):
        return None
    bin_seconds = max(fields.precision or 0, _LAG_STEP)
    is_same_time = _is_same_time(pairs, fields)
    lag_bins = np.round(pairs.lag / bin_seconds).astype(np.int64)
    lag_bins[is_same_time] = 0
    patterns = mix(is_same_time, [lag_bins, *np.packbits(pairs.differs, axis=1).T])

    columns = np.array(fields.features + fields.others)
    copies_differ = np.zeros(len(columns), bool)
    has_copies = False
    fixed_bins: set[int] = set()  # Of copies at one lag, as in a log that keeps another clock.
    spread_bins: set[int] = set()  # Of copies whose lag varies, as in a log that has only the start of each session.
    for pair in _agreeing_patterns(pairs, patterns, longest_lag=_MOST_LAG + bin_seconds):
        lag_bin = int(lag_bins[pair])
        if not is_same_time[pair]:
            if _is_spike(lag_bins[~is_same_time], lag_bin):
                fixed_bins.add(lag_bin)
            elif _is_common_lag(lag_bins, lag_bin, reach=int(min(span / 2, _MOST_LAG) / bin_seconds)):
                spread_bins.add(lag_bin)
            else:
                continue
        has_copies = True
        copies_differ |= pairs.differs[pair]
    # A user alone, say, names no event: a time must go with it, or a column that differs between their other rows.
    is_specific = fields.is_complete or fields.precision is not None or pairs.differs[:, ~copies_differ].any()
    if not (has_copies and is_specific):
        return None

    earliest_bin = min(fixed_bins, default=0)
    clock_offset = -float(np.median(pairs.lag[lag_bins == earliest_bin])) if earliest_bin < 0 else 0.0
    if is_one_log:  # Either row of a pair may be the one that is looked up.
        fixed_bins |= {-lag_bin for lag_bin in fixed_bins}
    lags = fields.same_time + _lag_intervals(fixed_bins, spread_bins, bin_seconds)
    return Identity(columns[~copies_differ].tolist(), lags, is_seen=True, has_copies=True, clock_offset=clock_offset)


def _lag_intervals(fixed_bins: set[int], spread_bins: set[int], bin_seconds: float) -> list[list[float]]:
    """The seconds [low, high] of each fixed bin, and of all spread bins together with one more bin on either side."""
    intervals = [[(lag_bin - 0.5) * bin_seconds, (lag_bin + 0.5) * bin_seconds] for lag_bin in sorted(fixed_bins)]
    if spread_bins:
        intervals.append([(min(spread_bins) - 1.5) * bin_seconds, (max(spread_bins) + 1.5) * bin_seconds])
    return intervals


def _is_spike(lag_bins: np.ndarray, lag_bin: int) -> bool:
    """Whether many more pairs have one lag than those around it. Labels that never change agree at every lag."""
    before = np.count_nonzero(lag_bins == lag_bin - _SPIKE_DISTANCE)
    after = np.count_nonzero(lag_bins == lag_bin + _SPIKE_DISTANCE)
    return bool(np.count_nonzero(lag_bins == lag_bin) > _SPIKE_RATIO * max(before, after))


def _is_common_lag(lag_bins: np.ndarray, lag_bin: int, reach: int) -> bool:
    """Whether many more pairs are in one bin than in the median of the bins from −`reach` to `reach`."""
    counts = np.bincount(lag_bins[np.abs(lag_bins) <= reach] + reach, minlength=2 * reach + 1)
    return bool(reach and np.count_nonzero(lag_bins == lag_bin) > _COMMON_LAG_RATIO * np.median(counts))


class _Correlation(NamedTuple):
    value: float
    standard_error: float


def _correlation(pairs: _Pairs) -> _Correlation | None:
    """Pearson's correlation r of the pairs' two labels, or None if either class is too rare.

    With standardised labels x and y, a pair's influence on r is xy − r(x² + y²)/2. The standard error sums the
    influences within each block, whose pairs are not independent. It is at least that of independent labels, 1/√pairs.
    """
    clicks = pairs.labels.sum(axis=0)
    non_clicks = len(pairs.block) - clicks
    if min(*clicks, *non_clicks) < _LEAST_CLICKS:
        return None
    x, y = ((pairs.labels - pairs.labels.mean(axis=0)) / pairs.labels.std(axis=0)).T
    correlation = float(np.mean(x * y))
    influence = x * y - correlation * (x**2 + y**2) / 2
    standard_error = float(np.linalg.norm(np.bincount(pairs.block, influence))) / len(x)
    return _Correlation(correlation, max(standard_error, len(x) ** -0.5))


def _are_visits(pairs: _Pairs, within_logs: _Pairs) -> bool:
    """Whether their labels are surely too unlike for copies, and no more alike than those of visits within a log.

    The second condition finds copies that are hidden among many visits.
    """
    across = _correlation(pairs)
    if across is None or across.value + _VISIT_STANDARD_ERRORS * across.standard_error >= _VISIT_CORRELATION:
        return False
    within = _correlation(within_logs)
    if within is None:
        return True
    excess = across.value - max(within.value, 0)
    standard_error = float(np.hypot(across.standard_error, within.standard_error))
    return excess <= max(_EXCESS_STANDARD_ERRORS * standard_error, _LEAST_EXCESS)
