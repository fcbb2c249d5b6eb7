"""The additive model `logit = offset + Σ effect[column][value]`: a logistic model with random effects.

The effects of a column have the prior N(0, v). With G and H the sums of the gradients and the Hessians of a value's
rows, taken without that column's effects, one Newton step gives

    effect = G / (H + 1/v)

The variance v is itself estimated from the rows (empirical Bayes), by the method of moments: E[G²] = H + v·H².
"""

from collections.abc import Mapping
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from cctl_tf.statistics import logistic
from cctl_tf.statistics.logistic import Observations

_Key = TypeVar("_Key")
_FIRST_VARIANCE = 0.1  # Usual for a column of ids
_LEAST_VARIANCE = 1e-3  # Effects of 0.03, which no AUC shows
_MOST_VARIANCE = 4.0  # Effects of 2. A Newton step from 0 says little about larger ones.
_REWEIGHTINGS = 5
_SWEEPS = 3  # Further ones change the effects by less than their own errors.
_MOST_STEP = 1.0  # Newton's method overshoots for a value whose rows are all of one class.
# `Codes.of` takes the cheapest of three ways, by how the categories compare with the rows.
_ROWS_PER_CATEGORY_TO_KEEP_ALL = 4
_FEW_CATEGORIES = 256
_CATEGORIES_PER_ROW_TO_SORT = 16


class Codes(NamedTuple):
    """A column of categories, like pandas' Categorical: each row's code, [rows], indexes the sorted `values`, [n]."""

    codes: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, categories: np.ndarray, size: int) -> "Codes":
        """From each row's category, which is below `size`. Of many categories, only those that occur are kept."""
        if size <= len(categories) // _ROWS_PER_CATEGORY_TO_KEEP_ALL + _FEW_CATEGORIES:
            return cls(categories.astype(np.intp), np.arange(size))
        if size > _CATEGORIES_PER_ROW_TO_SORT * len(categories):
            values, codes = np.unique(categories, return_inverse=True)
            return cls(codes, values)
        occurs = np.zeros(size, bool)
        occurs[categories] = True
        return cls((np.cumsum(occurs) - 1)[categories], np.flatnonzero(occurs))

    @property
    def is_known(self) -> np.ndarray:
        """For each value, [n], whether it is a real one rather than 0, which stands for missing ones."""
        return self.values > 0

    def take(self, rows: np.ndarray) -> "Codes":
        return Codes(self.codes[rows], self.values)

    def total(self, amounts: np.ndarray) -> np.ndarray:
        """From an amount for each row, [rows], to the sum for each value, [n]."""
        return np.bincount(self.codes, amounts, len(self.values)).astype(np.float32)


class Fit(NamedTuple, Generic[_Key]):
    """A fitted additive model.

    Attributes:
        effects: For each column, the effect of each of its `values`.
        variances: For each column, the variance of its prior.
        logits: Of each row, [rows].
    """

    effects: dict[_Key, np.ndarray]
    variances: dict[_Key, float]
    logits: np.ndarray


def fit(columns: Mapping[_Key, Codes], rows: Observations, sweeps: int = _SWEEPS) -> Fit[_Key]:
    """Fits by backfitting: each sweep takes a Newton step on each column in turn, given the others.

    Columns with few values go first, so that an id is not credited with what its category explains.
    """
    effects = {name: np.zeros(len(column.values), np.float32) for name, column in columns.items()}
    variances = {}
    logits = rows.offset.copy()
    for _ in range(sweeps):
        for name in sorted(columns, key=lambda name: len(columns[name].values)):
            column = columns[name]
            gradient, hessian = summed_derivatives(column, rows, logits)
            gradient += hessian * effects[name]  # To first order, the gradient without this column's effects
            variances[name] = variance(column, gradient, hessian)
            step = gradient / (hessian + 1 / variances[name]) - effects[name]
            step = np.clip(step, -_MOST_STEP, _MOST_STEP) * column.is_known
            effects[name] += step
            logits += step[column.codes]
    return Fit(effects, variances, logits)


def summed_derivatives(column: Codes, rows: Observations, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """G and H: the sums of the gradients and of the Hessians of each value's rows, each [n]."""
    gradient, hessian = logistic.derivatives(rows, logits)
    return column.total(gradient), column.total(hessian)


def variance(column: Codes, gradient: np.ndarray, hessian: np.ndarray) -> float:
    """The v that solves E[G²] = H + v·H², from the `summed_derivatives` without the column's effects."""
    return _solve_moments(column, gradient**2 - hessian, hessian**2, hessian)


def variance_by_pairs(column: Codes, rows: Observations, logits: np.ndarray) -> float:
    """The v that solves E[Σ gᵢgⱼ] = v·Σ hᵢhⱼ, over the pairs of different rows i, j of each value.

    Where ids have only a row or two, the other columns' effects fit each row a little. That shrinks the squares gᵢ²,
    so `variance` comes out too low, and this leaves the squares out.

    Args:
        logits: Without the column's effects.
    """
    gradient, hessian = logistic.derivatives(rows, logits)
    gradient_products = column.total(gradient) ** 2 - column.total(gradient**2)
    hessian_products = column.total(hessian) ** 2 - column.total(hessian**2)
    return _solve_moments(column, gradient_products, hessian_products, column.total(hessian))


def variance_z_score(column: Codes, rows: Observations, logits: np.ndarray) -> float:
    """The score test of v = 0, given the `logits` without the column's effects. It is about N(0, 1) if v is 0."""
    gradient, hessian = summed_derivatives(column, rows, logits)
    gradient = gradient[column.is_known]
    hessian = hessian[column.is_known]
    return float(np.sum(gradient**2 - hessian) / np.sqrt(np.sum(hessian + 2 * hessian**2) + 1e-9))


def _solve_moments(column: Codes, observed: np.ndarray, per_variance: np.ndarray, hessian: np.ndarray) -> float:
    """The v for which E[observed] = v · per_variance holds for each value. All are [n].

    Values are weighted by the inverse of their squared total variance, so that a few with many rows do not decide it.
    """
    observed = observed[column.is_known]
    per_variance = per_variance[column.is_known]
    hessian = hessian[column.is_known]
    estimate = _FIRST_VARIANCE
    for _ in range(_REWEIGHTINGS):
        weights = 1 / (1 + estimate * hessian) ** 2
        ratio = weights @ observed / (max(weights @ per_variance, 0) + 1e-9)
        estimate = float(np.clip(ratio, _LEAST_VARIANCE, _MOST_VARIANCE))
    return estimate
