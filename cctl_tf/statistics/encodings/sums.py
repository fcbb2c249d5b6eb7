"""The running sums behind one label's target encodings in one domain. Encodings are known by their numbers."""

import dataclasses
from collections.abc import Iterable, Mapping

import numpy as np

from cctl_tf.statistics import logistic
from cctl_tf.statistics.additive import Codes
from cctl_tf.statistics.logistic import Observations

FEATURES = ("lift", "count", "effect", "popularity", "company", "graph_prior")
# What is kept of each value. The effect leaves out what is borrowed, and the others are sums over the value's rows.
SUMS = ("rows", "clicks", "effect", "hessian", "popularity", "company", "graph_prior")
ROWS, CLICKS, EFFECT, HESSIAN, POPULARITY, COMPANY, GRAPH_PRIOR = range(len(SUMS))
PRIOR_PARTNERS = 2  # A mean over a value's partners counts this many more with a value of 0, which shrinks it.

# For each encoding, some of its values, [n], and their sums, [len(SUMS), n]
Touched = dict[int, tuple[np.ndarray, np.ndarray]]

_MOST_STEP = 2.0  # Newton's method overshoots for a value whose rows are all of one class.
# These bring the features to about ±2.
_COUNT_SCALE = 0.25
_POPULARITY_SCALE = 0.5
_COMPANY_SCALE = 2.0
_GRAPH_PRIOR_SCALE = 2.5


@dataclasses.dataclass(frozen=True)
class Priors:
    """Of one encoding, for one label in one domain.

    Attributes:
        variance: Of its effects.
        spread: The variance of its lifts.
        borrowed: For a source, the multiple of its effect that goes into the prior mean of the target's.
    """

    variance: float
    spread: float
    borrowed: float | None = None

    def shrinkage(self, hessian: np.ndarray) -> np.ndarray:
        """The weight of the prior mean in an effect, 1 / (1 + v·H). It is 1 with no rows, and nears 0 with many."""
        return 1 / (1 + self.variance * hessian)


def add_borrowed(
    effect: np.ndarray, shrinkage: np.ndarray | float, lenders: Iterable[tuple[np.float32, np.ndarray]]
) -> None:
    """Adds the prior mean's part to the target's effects, in place: shrinkage · Σ multiple · the source's effect."""
    for multiple, source_effect in lenders:
        effect += multiple * shrinkage * source_effect


@dataclasses.dataclass
class Sums:
    """They grow by a fold of rows at a time, in place. So whoever counts makes them from copies.

    Attributes:
        tables: For each encoding, [len(SUMS), values]. Value 0 stands for missing ones.
        log_counts: For the user and the item id, where the domain has both, log(1 + rows) of each value in the end.
    """

    tables: dict[int, np.ndarray]
    priors: Mapping[int, Priors]
    click_rate: float
    log_counts: Mapping[int, np.ndarray] = dataclasses.field(default_factory=dict)

    def empty(self) -> "Sums":
        return dataclasses.replace(self, tables={number: np.zeros_like(table) for number, table in self.tables.items()})

    def copy(self) -> "Sums":
        return dataclasses.replace(self, tables={number: table.copy() for number, table in self.tables.items()})

    def touched_by(
        self, indexes: Mapping[int, np.ndarray], rows: Observations, prior_means: Mapping[int, np.ndarray]
    ) -> Touched:
        """The sums of some rows' values with those rows counted, and after a Newton step on each encoding in turn.

        What earlier rows said of an effect serves as its prior (a Laplace approximation), so no row is needed again:

            effect ← (effect·(H + 1/v) + Σ(g + h·term)) / (H + Σh + 1/v)

        Here g and h are the new rows' gradients and Hessians, and `term` is the effect with its borrowed part.

        Args:
            indexes: Each encoding's value of each row, [rows].
            prior_means: For the encodings that borrow, the prior mean of each row's value, [rows].
        """
        columns = {number: Codes.of(indexes[number], table.shape[1]) for number, table in self.tables.items()}
        touched = {number: self.tables[number][:, column.values] for number, column in columns.items()}

        def term(number: int) -> np.ndarray:
            codes = columns[number].codes
            effect = touched[number][EFFECT][codes]
            if number not in prior_means:
                return effect
            return effect + prior_means[number] * self.priors[number].shrinkage(touched[number][HESSIAN])[codes]

        terms = {number: term(number) for number in columns}
        logits = rows.offset + sum(terms.values())
        for number in sorted(columns, key=lambda number: len(columns[number].values)):
            column = columns[number]
            sums = touched[number]
            precision = 1 / self.priors[number].variance
            gradient, hessian = logistic.derivatives(rows, logits)
            evidence = sums[EFFECT] * (sums[HESSIAN] + precision) + column.total(gradient + hessian * terms[number])
            sums[HESSIAN] += column.total(hessian)
            step = evidence / (sums[HESSIAN] + precision) - sums[EFFECT]
            sums[EFFECT] += np.clip(step, -_MOST_STEP, _MOST_STEP) * column.is_known
            sums[ROWS] += column.total(rows.weight)
            sums[CLICKS] += column.total(rows.weight * rows.label)
            logits += term(number) - terms[number]

        ids = list(self.log_counts)
        for number, partner in zip(ids, reversed(ids), strict=True):
            partner_log_count = self.log_counts[partner][indexes[partner]]
            partner_effect = touched[partner][EFFECT][columns[partner].codes]
            touched[number][POPULARITY] += columns[number].total(rows.weight * partner_log_count)
            touched[number][COMPANY] += columns[number].total(rows.weight * partner_effect)
        return {number: (column.values, touched[number]) for number, column in columns.items()}

    def assign(self, touched: Touched) -> None:
        for number, (values, sums) in touched.items():
            self.tables[number][:, values] = sums

    def differences(self, touched: Touched) -> Touched:
        """What `touched_by` has added. In place of an effect's step it has the step times its precision, H + 1/v."""
        differences = {}
        for number, (values, sums) in touched.items():
            difference = sums - self.tables[number][:, values]
            difference[EFFECT] *= sums[HESSIAN] + 1 / self.priors[number].variance
            differences[number] = values.astype(np.int32), difference
        return differences

    def add_differences(self, parts: Iterable[Touched]) -> None:
        """Adds the `differences` of several parts' rows: effect ← effect + Σ step · precision / (H + Σh + 1/v).

        With one encoding, that is the Newton step of all their rows together. With more, each part has stepped given
        its own steps on the smaller encodings, and not their sum.
        """
        added = {number: np.zeros(table.shape, np.float32) for number, table in self.tables.items()}
        for part in parts:  # Tasks are still reading the tables.
            for number, (values, difference) in part.items():
                for total, row in zip(added[number], difference, strict=True):
                    total[values] += row
        for number, table in self.tables.items():
            precision = table[HESSIAN] + added[number][HESSIAN] + 1 / self.priors[number].variance
            added[number][EFFECT] = np.clip(added[number][EFFECT] / precision, -_MOST_STEP, _MOST_STEP)
            table += added[number]

    def merge(self, other: "Sums") -> "Sums":
        """The sums of the rows of both. Effects are weighted by their precisions, with the prior counted once."""
        tables = {}
        for number, first in self.tables.items():
            second = other.tables[number]
            precision = 1 / self.priors[number].variance
            evidence = first[EFFECT] * (first[HESSIAN] + precision) + second[EFFECT] * (second[HESSIAN] + precision)
            tables[number] = first + second
            tables[number][EFFECT] = evidence / (tables[number][HESSIAN] + precision)
        return dataclasses.replace(self, tables=tables)

    def occupied(self, number: int) -> np.ndarray | slice:
        """The values that have rows, or all if most do. A hashed column may have few."""
        values = np.flatnonzero(self.tables[number][ROWS])
        return values if 2 * len(values) < self.tables[number].shape[1] else slice(None)

    def shrinkage(self, number: int, index: np.ndarray | slice) -> np.ndarray:
        return self.priors[number].shrinkage(self.tables[number][HESSIAN][index])

    def popularity(self, number: int, index: np.ndarray | slice) -> np.ndarray:
        """The mean log count of some values' partners, less that of all rows."""
        table = self.tables[number]
        usual = float(table[POPULARITY].sum() / (table[ROWS].sum() + 1e-9))
        rows = table[ROWS][index]
        return (table[POPULARITY][index] - usual * rows) / (rows + PRIOR_PARTNERS)

    def feature(self, number: int, name: str, index: np.ndarray | slice = slice(None)) -> np.ndarray:
        """One of FEATURES for some values, or for all. The effect is without its borrowed part."""
        table = self.tables[number]
        if isinstance(index, np.ndarray) and len(index) > table.shape[1]:  # It is quicker to work out each value once.
            return self.feature(number, name)[index]
        rows = table[ROWS][index]
        if name == "lift":
            rate = self.click_rate
            excess_clicks = table[CLICKS][index] - rate * rows
            values = np.arcsinh(excess_clicks / (rows * rate * (1 - rate) + 1 / self.priors[number].spread))
        elif name == "count":
            values = _COUNT_SCALE * np.log1p(rows)
        elif name == "popularity":
            values = _POPULARITY_SCALE * self.popularity(number, index)
        elif name == "company":
            values = _COMPANY_SCALE * table[COMPANY][index] / (rows + PRIOR_PARTNERS)
        else:
            graph_prior = table[GRAPH_PRIOR][index] / (rows + 1e-9) * self.shrinkage(number, index)
            values = table[EFFECT][index] + graph_prior if name == "effect" else _GRAPH_PRIOR_SCALE * graph_prior
        # Missing values have nothing in common with the unknown ones that share their index.
        values[index == 0 if isinstance(index, np.ndarray) else 0] = 0
        return values


def with_new_prior(sums: np.ndarray, old_variance: float, new_variance: float) -> np.ndarray:
    """A copy of stored sums, [values, len(SUMS)], whose effects, Σ evidence / (H + 1/v), are shrunk for another v."""
    sums = sums.copy()
    sums[:, EFFECT] *= (sums[:, HESSIAN] + 1 / old_variance) / (sums[:, HESSIAN] + 1 / new_variance)
    return sums


def totals(tables: Iterable[np.ndarray]) -> tuple[float, float]:
    """The clicks and the rows that some encodings of one domain have counted. Each has counted every row."""
    table = next(iter(tables), None)
    if table is None:
        return 0.0, 0.0
    return float(table[CLICKS].sum(dtype=float)), float(table[ROWS].sum(dtype=float))
