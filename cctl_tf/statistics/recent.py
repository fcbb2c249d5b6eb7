"""Decayed counts of a user's or an item's rows and clicks, for models that are updated every *period*.

With ages in whole periods, a value has on each side and for each half-life

    n = Σ weight · 2^(−age / half-life)        c = the same sum over its clicks

A row reads log(1 + n) / 4 and the lift asinh((c − ȳ·n) / (n·ȳ(1 − ȳ) + 0.15)), as they were at the start of its own
period. So it never reads its own label, and needs no folds.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from cctl_tf.statistics import logistic, narrowing
from cctl_tf.statistics.arrays import evenly, move_rows
from cctl_tf.statistics.base import ArraySpec, Provenance, Remapping, Statistic
from cctl_tf.statistics.folds import Folds, OutOfFold
from cctl_tf.statistics.partitions import OUT_OF_FOLD, Part, Partitions
from cctl_tf.statistics.rows import Rows
from cctl_tf.statistics.schema import TARGET_DOMAIN, Schema

_HALF_LIVES = (0.5, 2.0, 8.0, 64.0)  # In periods. Hourly, they span the life of a news item.
_PRIOR_HESSIAN = 0.15  # Weak, since the network reads the count too. With 2, news lost 0.004 of AUC.
_COUNT_SCALE = 0.25  # It brings log counts to within about 2.
_NEWEST_QUANTILE = 0.99  # Stands for the newest time, so that a row with a wrong clock cannot decay all counts to 0
_TRIAL_ROWS = 100_000  # That read the counts in a trial
_LEAST_GAIN = 1e-3  # Nats a row, about 0.003 of AUC
_LEAST_NATS = 25.0  # In all. Chance gives sixteen inputs about eight.


@dataclasses.dataclass(frozen=True)
class Recent:
    """The declaration of one, as it is stored.

    Attributes:
        period: In seconds.
        rates: The click rate of the target and, if their rows are counted, of the sources.
    """

    column: str
    period: float
    rates: list[float]
    half_lives: list[float] = dataclasses.field(default_factory=lambda: list(_HALF_LIVES))


def _decayed_before(
    values: np.ndarray, periods: np.ndarray, amounts: np.ndarray, asked: tuple[np.ndarray, np.ndarray], kept: np.ndarray
) -> np.ndarray:
    """For each asked value and period, the decayed sums over that value's earlier periods: [asked, half-lives, 2].

    Args:
        values, periods, amounts: Of the counted rows: [rows], [rows] and [rows, 2].
        kept: The share that lasts one period, [half-lives].
    """
    if not len(values):
        return np.zeros((len(asked[0]), len(kept), 2), np.float32)
    first = periods.min()
    span = periods.max() - first + 2
    cells, cell = np.unique(values.astype(np.int64) * span + (periods - first), return_inverse=True)
    value, period = np.divmod(cells, span)
    totals = np.stack([np.bincount(cell, amount) for amount in amounts.T], axis=1).astype(np.float32)
    sums = np.repeat(totals[:, None], len(kept), axis=1)

    def decay(ages: np.ndarray) -> np.ndarray:
        return (kept ** ages.astype(np.float32)[:, None])[:, :, None]

    # A prefix scan by doubling. After the step of distance d, each cell holds its value's last 2d cells.
    distance = 1
    later = np.flatnonzero(value[1:] == value[:-1]) + 1
    while len(later):
        sums[later] += sums[later - distance] * decay(period[later] - period[later - distance])
        distance *= 2
        later = later[later >= distance]
        later = later[value[later] == value[later - distance]]

    asked_values, asked_periods = asked
    keys = asked_values.astype(np.int64) * span + np.clip(asked_periods - first, 0, span - 1)
    last = np.searchsorted(cells, keys) - 1
    is_found = (last >= 0) & (value[last] == asked_values)
    ages = np.where(is_found, asked_periods - first - period[last] - 1, 0)
    return sums[last] * decay(ages) * is_found[:, None, None]


@dataclasses.dataclass(frozen=True)
class RecentCounts(Statistic):
    """Its "sums" are [values, sides × half-lives × 2], as of the start of the period whose number is its "clock".

    Its table of "features" has the same shape. A source's row reads its own side first.
    """

    recent: Recent

    @property
    def size(self) -> int:
        return self.schema.target.fields[self.recent.column].categories

    @property
    def sides(self) -> int:
        return len(self.recent.rates)

    @property
    def width(self) -> int:
        return self.sides * len(self.recent.half_lives) * 2

    @property
    def provenance(self) -> list[Provenance]:
        return [Provenance([self.recent.column], number >= self.width // self.sides) for number in range(self.width)]

    def table_specs(self, served: bool = False) -> dict[str, ArraySpec]:
        return {"features": ArraySpec((self.size, self.width))}

    def state_types(self) -> dict[str, type]:
        return {"sums": np.float32, "clock": np.int64}

    def to_arrays(self) -> dict[str, np.ndarray]:
        return dict(self.arrays) | {"features": self._features(self._sums())}

    def order(self, is_source: bool) -> np.ndarray:
        """The columns of the table as a row reads them."""
        return np.roll(np.arange(self.width), self.width // self.sides * is_source)

    def partial_fit(self, logs: Sequence[Rows], folds: Folds) -> Self:
        times = np.concatenate([rows.time[evenly(len(rows), _TRIAL_ROWS)] for rows in logs])
        if not len(times):
            return self
        clock = max(self._clock, int(self._periods(np.quantile(times, _NEWEST_QUANTILE, method="higher"))) + 1)
        sums = self._sums_at(clock)
        for side, (values, periods, amounts) in enumerate(self._by_side(logs)):
            ages = np.maximum(clock - 1 - periods, 0).astype(np.float32)
            for number, kept in enumerate(self._kept):
                for column, amount in enumerate(amounts.T * kept**ages):
                    sums[:, side, number, column] += np.bincount(values, amount, self.size)
        return self._with_sums(sums, clock)

    def fit_transform(
        self, logs: Sequence[Rows], folds: Folds, first: Sequence[int] | None = None
    ) -> tuple[Self, list[OutOfFold]]:
        outputs = self._outputs(logs, folds, first)
        self._read(logs, outputs)
        return self.partial_fit(logs, folds), outputs

    def _read(self, logs: Sequence[Rows], outputs: Sequence[OutOfFold]) -> None:
        readers = range(len(logs) if self.sides > 1 else 1)
        asked = [logs[domain].take(slice(len(outputs[domain]))) for domain in readers]
        values = np.concatenate([self._values(rows) for rows in asked])
        periods = np.concatenate([self._periods(rows.time) for rows in asked])
        ages = np.maximum(periods - self._clock, 0).astype(np.float32)
        sums = self._sums()[values] * (self._kept ** ages[:, None])[:, None, :, None]
        for side, counted in enumerate(self._by_side(logs)):
            sums[:, side] += _decayed_before(*counted, (values, periods), self._kept)
        by_domain = np.split(self._features(sums), np.cumsum(list(map(len, asked)))[:-1])
        for domain, features in zip(readers, by_domain, strict=True):
            for view, rows in enumerate(outputs[domain].rows_by_view):
                outputs[domain].view(view)[:] = features[rows].T[self.order(domain != TARGET_DOMAIN)]

    def fit_apart(self, partitions: Partitions, folds: Folds) -> Self:
        """A user's rows are all in one part. Readers of any other column get all parts' totals for each period."""
        if self.recent.column == self.schema.target.ids.get("user"):
            partitions.for_each(narrowing.read_own_users, self, folds, readers_only=True)
        elif partitions.has_readers:
            totals: list[Rows] = []
            for of_part in partitions.map(self.empty()._totals_of):
                pairs = zip(totals, of_part, strict=False)
                totals = [self._by_period(Rows.concatenate(pair)) for pair in pairs] or of_part
            partitions.for_each(self._read_totals, totals, folds, readers_only=True)
        clock = self._clock
        sums = self._sums_at(clock)
        for values, counted in partitions.map(self.empty()._count_part, folds):
            if counted._clock > clock:
                sums = self._with_sums(sums, clock)._sums_at(counted._clock)
                clock = counted._clock
            sums[values] += counted._sums_at(clock)
        return self._with_sums(sums, clock)

    def _count_part(self, part: Part, folds: Folds) -> tuple[np.ndarray, Self]:
        narrow, logs, values = narrowing.narrow(self, part.logs, self.recent.column)
        return values, narrow.partial_fit(logs, folds)

    def _totals_of(self, part: Part) -> list[Rows]:
        return list(map(self._by_period, part.logs if self.sides > 1 else part.logs[:1]))

    def _by_period(self, rows: Rows) -> Rows:
        """One row for each value and period, which counts as all of theirs do."""
        label, weight, _ = rows.observations()
        periods = self._periods(rows.time)
        first = periods.min(initial=np.iinfo(np.int32).max)
        span = periods.max(initial=first) - first + 1
        cells, cell = np.unique(self._values(rows) * span + (periods - first), return_inverse=True)
        values, periods = np.divmod(cells, span)
        total = np.bincount(cell, weight, len(cells)).astype(np.float32)
        rate = (np.bincount(cell, weight * label, len(cells)) / np.where(total > 0, total, 1)).astype(np.float32)
        middle = (first + periods + 0.5) * self.recent.period - self.schema.time_origin
        return Rows({self.recent.column: values.astype(np.int32)}, rate[:, None], total, np.zeros_like(total), middle)

    def _read_totals(self, part: Part, totals: Sequence[Rows], folds: Folds) -> None:
        """The readers come first and with no weight, since the totals have them already."""
        logs = []
        for domain, (rows, first) in enumerate(zip(part.logs, part.first, strict=True)):
            readers = rows.take(slice(first))
            if domain < len(totals):
                readers = readers.without_columns(but=[self.recent.column])
                readers = dataclasses.replace(readers, label=readers.label[:, :1], weight=np.zeros(first, np.float32))
                readers = Rows.concatenate([readers, totals[domain]])
            logs.append(readers)
        outputs = self._outputs(part.logs, folds, part.first)
        self._read(logs, outputs)
        part.keep(OUT_OF_FOLD, outputs)

    def transform(self, rows: Rows, domain: int = TARGET_DOMAIN) -> np.ndarray:
        if domain != TARGET_DOMAIN and self.sides == 1:
            return np.zeros((len(rows), self.width), np.float32)
        return self._features(self._sums()[self._values(rows)])[:, self.order(domain != TARGET_DOMAIN)]

    def going_on_from(self, earlier: Statistic) -> Self | None:
        """Sums do not depend on the click rates."""
        if not isinstance(earlier, RecentCounts) or earlier.sides != self.sides:
            return None
        is_same = dataclasses.replace(earlier.recent, rates=self.recent.rates) == self.recent
        return self.with_arrays(earlier.arrays) if is_same else None

    def merge(self, other: Self) -> Self:
        clock = max(self._clock, other._clock)
        return self._with_sums(self._sums_at(clock) + other._sums_at(clock), clock)

    def remap(self, schema: Schema, remapping: Remapping) -> Self:
        remapped = dataclasses.replace(self, schema=schema)
        sums = move_rows(self._sums(), remapping.target[self.recent.column], remapped.size)
        return remapped._with_sums(sums, self._clock)

    @property
    def _kept(self) -> np.ndarray:
        return (0.5 ** (1 / np.array(self.recent.half_lives))).astype(np.float32)

    @property
    def _clock(self) -> int:
        return int(self.arrays["clock"][0]) if "clock" in self.arrays else np.iinfo(np.int32).min

    def _periods(self, times: np.ndarray) -> np.ndarray:
        return ((np.asarray(times, float) + self.schema.time_origin) // self.recent.period).astype(np.int64)

    def _values(self, rows: Rows) -> np.ndarray:
        values = rows.columns[self.recent.column].astype(np.intp)
        return np.where(values < self.size, values, 0)

    def _by_side(self, logs: Sequence[Rows]) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Each side's values, periods and amounts, as `_decayed_before` takes them. A missing value has no weight."""
        sides = []
        for of_side in (logs[:1], logs[1:])[: min(self.sides, len(logs))]:
            values = np.concatenate([self._values(rows) for rows in of_side])
            label, weight, _ = map(np.concatenate, zip(*(rows.observations() for rows in of_side), strict=True))
            amounts = np.stack([weight, weight * label], axis=1) * (values > 0)[:, None]
            sides.append((values, np.concatenate([self._periods(rows.time) for rows in of_side]), amounts))
        return sides

    def _sums(self) -> np.ndarray:
        """[values, sides, half-lives, 2]"""
        sums = self.arrays.get("sums", np.zeros((self.size, self.width), np.float32))
        return sums.reshape(self.size, self.sides, -1, 2)

    def _sums_at(self, clock: int) -> np.ndarray:
        return self._sums() * (self._kept ** np.float32(clock - self._clock))[:, None]

    def _with_sums(self, sums: np.ndarray, clock: int) -> Self:
        return self.with_arrays({"sums": sums.reshape(len(sums), -1), "clock": np.array([clock], np.int64)})

    def _features(self, sums: np.ndarray) -> np.ndarray:
        """From [n, sides, half-lives, 2] to [n, width]."""
        rows, clicks = sums[..., 0], sums[..., 1]
        rate = np.array(self.recent.rates, np.float32)[:, None]
        lift = np.arcsinh((clicks - rate * rows) / (rows * rate * (1 - rate) + _PRIOR_HESSIAN))
        return np.stack([_COUNT_SCALE * np.log1p(rows), lift], axis=3).reshape(len(sums), self.width)


def choose(schema: Schema, logs: Sequence[Rows], period: float) -> list[Recent]:
    """One for the user id and one for the item id, if decayed counts of it predict clicks beyond lasting ones."""
    target = logs[TARGET_DOMAIN]
    chosen = []
    for name in schema.target.ids.values():
        counted = logs if schema.target.fields[name].shared else logs[:1]
        rates = [_rate(side) for side in (counted[:1], counted[1:]) if side]
        trial = RecentCounts(schema, Recent(name, period, rates, [*_HALF_LIVES, math.inf]))
        readers = min(len(target), _TRIAL_ROWS)  # Records are in random order.
        _, (output, *_) = trial.fit_transform(counted, Folds(1), [readers, *[0] * (len(counted) - 1)])
        features = output[:].astype(np.float32).reshape(readers, len(rates), -1, 2)
        rows = target.take(slice(readers)).observations()
        gain = _loss(features[:, :, -1], rows) - _loss(features, rows)
        if gain > max(_LEAST_NATS, _LEAST_GAIN * readers):
            chosen.append(Recent(name, period, rates))
    return chosen


def _rate(logs: Sequence[Rows]) -> float:
    observations = [rows.observations() for rows in logs]
    clicks = sum(float(part.label @ part.weight) for part in observations)
    return logistic.smoothed_rate(clicks, sum(float(part.weight.sum(dtype=float)) for part in observations))


def _loss(features: np.ndarray, rows: logistic.Observations) -> float:
    """The summed log loss of a logistic regression on the features."""
    inputs = features.reshape(len(features), -1)
    inputs = inputs - inputs.mean(axis=0)
    logits = rows.offset + inputs @ logistic.regress(inputs, rows, prior_mean=0.0, prior_precision=1.0)
    return float(logistic.centred_losses(rows.label, rows.weight, logits) @ rows.weight)
