"""The logistic model `logit = offset + Σ effect(column)`, with each column's prior estimated by empirical Bayes."""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import numpy as np

_Key = TypeVar("_Key")
_VARIANCES = (1e-3, 4.0)
_SWEEPS = 3


class Observations(NamedTuple):
    """Labels, weights, and the logits that effects add to. Each is float32, [rows]."""

    label: np.ndarray
    weight: np.ndarray
    offset: np.ndarray

    def take(self, rows: np.ndarray) -> "Observations":
        return Observations(*(column[rows] for column in self))


class Column(NamedTuple):
    """A column of categories, as each row's `places` [rows] among the sorted `values` [n] that may occur."""

    places: np.ndarray
    values: np.ndarray

    def total(self, amounts: np.ndarray) -> np.ndarray:
        """From [rows] to the sum for each value, [n]."""
        return np.bincount(self.places, amounts, len(self.values)).astype(np.float32)


def compact(categories: np.ndarray, size: int) -> Column:
    """Of a column with `size` categories. Where most cannot occur in so few rows, only those that do are kept."""
    if size <= len(categories) // 4 + 256:
        return Column(categories.astype(np.intp), np.arange(size))
    if size > 16 * len(categories):
        values, index = np.unique(categories, return_inverse=True)
        return Column(index, values)
    occurs = np.zeros(size, bool)
    occurs[categories] = True
    return Column((np.cumsum(occurs) - 1)[categories], np.flatnonzero(occurs))


def evenly(count: int, most: int) -> np.ndarray:
    """The indexes of at most `most` of `count` rows, at even steps. The first rows of a sorted log are its earliest."""
    return np.arange(count) if count <= most else np.arange(most) * count // most


def distinct(values: np.ndarray) -> np.ndarray:
    """In order. Plain `np.unique` hashes, which is many times slower than the sort that counting takes."""
    return np.unique(values, return_counts=True)[0]


def sigmoid(logits: np.ndarray) -> np.ndarray:
    """Several times as fast as SciPy's, and less exact near 0, which sums of residuals can bear."""
    return 0.5 + 0.5 * np.tanh(0.5 * logits)


def log_odds(rate: float) -> float:
    rate = min(max(rate, 1e-6), 1 - 1e-6)
    return float(np.log(rate / (1 - rate)))


def residuals(rows: Observations, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The slope and the curvature of each row's log likelihood, each [rows]."""
    score = sigmoid(logits)
    return rows.weight * (rows.label - score), rows.weight * score * (1 - score)


def centred_losses(label: np.ndarray, weight: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """Each row's log loss, [rows], less what a shift of all logits would mend, since calibration will see to that."""
    shifted = logits.astype(float)
    for _ in range(3):
        slope, curvature = residuals(Observations(label, weight, shifted), shifted)
        shifted += np.clip(slope.sum() / (curvature.sum() + 1e-9), -2, 2)
    return np.logaddexp(0, shifted) - label * shifted


def derivatives(column: Column, rows: Observations, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Those, summed for each value."""
    slope, curvature = residuals(rows, logits)
    return column.total(slope), column.total(curvature)


def variance(column: Column, slope: np.ndarray, curvature: np.ndarray) -> float:
    """Of a column's effects, from the `derivatives` without them: E slope² = curvature + v · curvature²."""
    return _solve_variance(column, slope**2 - curvature, curvature**2, curvature)


def variance_z_score(column: Column, rows: Observations, logits: np.ndarray) -> float:
    """The score test that a column has any effects, given the `logits` without them. It is about N(0, 1) if not."""
    slope, curvature = (total[column.values > 0] for total in derivatives(column, rows, logits))
    return float(np.sum(slope**2 - curvature) / np.sqrt(np.sum(curvature + 2 * curvature**2) + 1e-9))


def variance_by_pairs(column: Column, rows: Observations, logits: np.ndarray) -> float:
    """The same from pairs of different rows of a value, given the `logits` without the column's effects.

    Where ids have only a row or two, the other columns' effects fit each row a little, and `variance` comes out low.
    """
    slope, curvature = residuals(rows, logits)
    excess, squares = (column.total(own) ** 2 - column.total(own**2) for own in (slope, curvature))
    return _solve_variance(column, excess, squares, column.total(curvature))


def _solve_variance(column: Column, excess: np.ndarray, squares: np.ndarray, curvature: np.ndarray) -> float:
    """The v for which each value's E excess = v · squares."""
    found, known = 0.1, column.values > 0
    excess, squares, curvature = excess[known], squares[known], curvature[known]
    for _ in range(5):
        weights = 1 / (1 + found * curvature) ** 2
        found = float(np.clip(weights @ excess / (max(weights @ squares, 0) + 1e-9), *_VARIANCES))
    return found


def fit(
    columns: Mapping[_Key, Column], rows: Observations, sweeps: int = _SWEEPS
) -> tuple[dict[_Key, np.ndarray], dict[_Key, float], np.ndarray]:
    """Backfitting. Returns each column's effects and their variance, and each row's logit."""
    found = {name: np.zeros(len(column.values), np.float32) for name, column in columns.items()}
    variances, logits = {}, rows.offset.copy()
    for _ in range(sweeps):
        for name in sorted(columns, key=lambda name: len(columns[name].values)):
            column, effect = columns[name], found[name]
            slope, curvature = derivatives(column, rows, logits)
            slope += curvature * effect
            variances[name] = variance(column, slope, curvature)
            step = np.clip(slope / (curvature + 1 / variances[name]) - effect, -1, 1) * (column.values > 0)
            effect += step
            logits += step[column.places]
    return found, variances, logits


def multiples(inputs: np.ndarray, rows: Observations, expected: float, precision: float) -> np.ndarray:
    """A logistic regression on [rows, n], whose n weights have a normal prior. Its intercept is dropped."""
    design = np.column_stack([inputs, np.ones(len(inputs), np.float32)])
    start, prior = (
        np.append(np.full(inputs.shape[1], expected), 0),
        np.append(np.full(inputs.shape[1], precision), 1e-3),
    )
    found = np.zeros(len(start))
    for _ in range(5):
        slope, curvature = residuals(rows, rows.offset + design @ found.astype(np.float32))
        step = np.linalg.solve(
            (design.T * curvature) @ design + np.diag(prior), design.T @ slope - prior * (found - start)
        )
        found += step / max(np.abs(step).max(), 1)
    return found[:-1]
