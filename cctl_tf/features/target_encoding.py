"""Target encodings: what the training rows say about each value of a column, or of a pair of columns.

For a value with n rows, in a domain whose click rate is ȳ:

    lift         Σ(y − ȳ) / (n·ȳ(1 − ȳ) + 1/spread), about its log-odds against the domain's
    count        log(1 + n)
    effect       its term in the logistic model `logit = μ + Σ effect(column)`, which unlike the lift does not credit
                 a user with the appeal of the items that they happened to see
    popularity   the mean log count of its partners: a user's items, an item's users
    company      the mean effect of its partners
    graph_prior  the effect that is usual at its place in the user-item graph, fading as its own rows grow

The last three are for the user id and the item id only.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from cctl_tf.features import effects
from cctl_tf.features.columns import Columns

FEATURES = ("lift", "count", "effect", "popularity", "company", "graph_prior")
# What is kept of each value, and what a warm start goes on from. The last three are sums over its rows.
SUMS = ("rows", "clicks", "effect", "precision", "popularity", "company", "graph_prior")
ROWS, CLICKS, EFFECT, PRECISION, POPULARITY, COMPANY, GRAPH_PRIOR = range(len(SUMS))
PAIR_BASE = 2**31


@dataclasses.dataclass(frozen=True)
class TargetEncoding:
    """The declaration of one.

    Attributes:
        columns: One name; or two, for a cross.
        features: Those of FEATURES that the model reads. With none, it only keeps its effect out of the others'.
        shared: Whether a row also reads what the other domains say about its value.
        pairs: For a cross, how many pairs of values the training rows have.
    """

    columns: list[str]
    features: list[str]
    shared: bool = False
    pairs: int = 0

    @property
    def is_cross(self) -> bool:
        return len(self.columns) == 2

    def is_in(self, columns: Columns) -> bool:
        return all(columns.get(name) for name in self.columns)


def pair_keys(left: Any, right: Any) -> tf.Tensor:
    """From two columns of categories, [batch], to one int64 for each pair. It is 0 where either is missing."""
    left, right = tf.cast(left, tf.int64), tf.cast(right, tf.int64)
    return (left * PAIR_BASE + right) * tf.sign(left * right)


def pair_indexes(pairs: Any, keys: tf.Tensor) -> tf.Tensor:
    """Each key's place, [batch], among the sorted `pairs`, whose first is 0. Unknown pairs get 0."""
    place = tf.searchsorted(pairs, keys, side="right") - 1
    return tf.where(tf.gather(pairs, place) == keys, place, 0)


@dataclasses.dataclass
class Estimates:
    """What one encoding's priors are, for one label in one domain.

    Attributes:
        variance: Of its effects.
        spread: The variance of its lifts.
        borrowed: For a source, the multiple of its effect that the target's effect starts from.
    """

    variance: float
    spread: float
    borrowed: float | None = None

    def openness(self, precision: np.ndarray) -> np.ndarray:
        """How much of a prior mean goes into effects of this precision: 1 with no rows, and towards 0 with many."""
        return 1 / (1 + self.variance * precision)


@dataclasses.dataclass
class Counter:
    """One label's sums in one domain, which grow by a fold of rows at a time.

    Attributes:
        sums: For each encoding's number, [len(SUMS), values]. Value 0 stands for missing ones.
        rate: The domain's click rate.
        log_counts: For the user and the item id, where the domain has both, log(1 + rows) of each value in the end.
    """

    sums: dict[int, np.ndarray]
    estimates: Mapping[int, Estimates]
    rate: float
    log_counts: Mapping[int, np.ndarray]

    def empty(self) -> "Counter":
        return dataclasses.replace(self, sums={number: np.zeros_like(sums) for number, sums in self.sums.items()})

    def add(
        self, indexes: Mapping[int, np.ndarray], rows: effects.Observations, lent: Mapping[int, np.ndarray]
    ) -> None:
        """Counts more rows, and takes a Newton step on each column's effects, from the smallest column to the largest.

        What earlier rows said of an effect is its prior, so no row is needed again.

        Args:
            lent: For some encodings, the effect that other domains suggest for each row. It is the mean of the first
                prior, and is not kept in the sums: see `openness`.
        """
        columns = {n: effects.compact(indexes[n], self.sums[n].shape[1]) for n in self.sums}
        found = {n: self.sums[n][:, column.values] for n, column in columns.items()}

        def effect(number: int) -> np.ndarray:
            own, places = found[number], columns[number].places
            if number not in lent:
                return own[EFFECT][places]
            return own[EFFECT][places] + lent[number] * self.estimates[number].openness(own[PRECISION])[places]

        terms = {number: effect(number) for number in columns}
        logits = rows.offset + sum(terms.values())
        for number in sorted(columns, key=lambda n: len(columns[n].values)):
            column, own, prior = columns[number], found[number], 1 / self.estimates[number].variance
            slope, curvature = effects.residuals(rows, logits)
            evidence = own[EFFECT] * (own[PRECISION] + prior) + column.total(slope + curvature * terms[number])
            own[PRECISION] += column.total(curvature)
            own[EFFECT] += np.clip(evidence / (own[PRECISION] + prior) - own[EFFECT], -2, 2) * (column.values > 0)
            own[ROWS] += column.total(rows.weight)
            own[CLICKS] += column.total(rows.weight * rows.label)
            logits += effect(number) - terms[number]
        for number, other in zip(self.log_counts, reversed(list(self.log_counts)), strict=True):
            found[number][POPULARITY] += columns[number].total(rows.weight * self.log_counts[other][indexes[other]])
            found[number][COMPANY] += columns[number].total(rows.weight * found[other][EFFECT][columns[other].places])
        for number, column in columns.items():
            self.sums[number][:, column.values] = found[number]

    def __add__(self, other: "Counter") -> "Counter":
        """Of the rows of both, which must be different rows."""
        sums = {}
        for number, ours in self.sums.items():
            theirs, prior = other.sums[number], 1 / self.estimates[number].variance
            sums[number] = both = ours + theirs
            evidence = ours[EFFECT] * (ours[PRECISION] + prior) + theirs[EFFECT] * (theirs[PRECISION] + prior)
            both[EFFECT] = evidence / (both[PRECISION] + prior)
        return dataclasses.replace(self, sums=sums)

    def openness(self, number: int, index: np.ndarray | slice) -> np.ndarray:
        return self.estimates[number].openness(self.sums[number][PRECISION][index])

    def mean_popularity(self, number: int) -> float:
        return float(self.sums[number][POPULARITY].sum() / (self.sums[number][ROWS].sum() + 1e-9))

    def feature(self, number: int, name: str, index: np.ndarray | slice) -> np.ndarray:
        """One of FEATURES for some values, scaled to lie roughly within ±2."""
        sums, estimates, rate = self.sums[number], self.estimates[number], self.rate
        if isinstance(index, np.ndarray) and len(index) > sums.shape[1]:
            return self.feature(number, name, slice(None))[index]
        rows = sums[ROWS][index]
        if name == "lift":
            found = np.arcsinh((sums[CLICKS][index] - rate * rows) / (rows * rate * (1 - rate) + 1 / estimates.spread))
        elif name == "count":
            found = np.log1p(rows) / 4
        elif name == "popularity":
            found = (sums[POPULARITY][index] - self.mean_popularity(number) * rows) / (rows + 2) / 2
        elif name == "company":
            found = 2 * sums[COMPANY][index] / (rows + 2)
        else:
            usual = sums[GRAPH_PRIOR][index] / (rows + 1e-9) * self.openness(number, index)
            found = sums[EFFECT][index] + usual if name == "effect" else 2.5 * usual
        # Missing values have nothing in common with the unknown ones that share their index.
        found[index == 0 if isinstance(index, np.ndarray) else 0] = 0
        return found
