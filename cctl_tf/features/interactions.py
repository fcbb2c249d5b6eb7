"""Whether two columns interact beyond their own effects, judged by one half of the rows on the other half."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse

from cctl_tf.features import effects
from cctl_tf.features.effects import Column, Observations

BEYOND_CHANCE = 3.5  # standard errors; some hundreds of pairs may be tried
_WITHIN = 2.0
_CROSS_PRIOR = 5.0
_RETRIED = 16
_RANK = 4
_ITERATIONS = 12


class Cross(NamedTuple):
    """Two columns, the standard errors by which they interact, and how many pairs of values the rows have."""

    columns: tuple[str, str]
    evidence: float
    pairs: int


def _paired(left: Column, right: Column) -> Column:
    keys = (left.places * len(right.values) + right.places + 1) * (left.values[left.places] > 0)
    return effects.compact(keys, len(left.values) * len(right.values) + 1)


def _first_half_effects(column: Column, slope: np.ndarray, curvature: np.ndarray, second: np.ndarray) -> np.ndarray:
    """What the first half says of the value of each row of the second half."""
    first = Column(column.places[~second], column.values)
    effect = first.total(slope[~second]) / (first.total(curvature[~second]) + _CROSS_PRIOR) * (column.values > 0)
    return effect[column.places[second]]


def _evidence(column: Column, slope: np.ndarray, curvature: np.ndarray, second: np.ndarray) -> float:
    halves = Column(2 * column.places + second, np.arange(2 * len(column.values)))
    slopes, curvatures = (halves.total(amounts).reshape(-1, 2).T for amounts in (slope, curvature))
    effect = slopes[0] / (curvatures[0] + _CROSS_PRIOR) * (column.values > 0)
    return float(effect @ slopes[1] / np.sqrt(effect**2 @ curvatures[1] + 1e-6))


def _evidence_within(column: Column, larger: Column, rows: Observations, second: np.ndarray) -> float:
    """From contrasts within each value of the cross's larger column, whose own effects, being shrunk, leave a trace."""
    slope, curvature = effects.residuals(rows, rows.offset)
    effect = _first_half_effects(column, slope, curvature, second)
    slope, curvature, larger = slope[second], curvature[second], Column(larger.places[second], larger.values)
    effect -= (larger.total(curvature * effect) / (larger.total(curvature) + 1e-9))[larger.places]
    return float(effect @ slope / np.sqrt(effect**2 @ curvature + 1e-6))


def find_crosses(
    columns: Mapping[str, Column],
    candidates: Sequence[tuple[str, str]],
    rows: Observations,
    second: np.ndarray,
    most: int,
) -> list[Cross]:
    """The crosses that are beyond chance, each given those before it.

    Args:
        rows: With the columns' own effects in their offset.
        second: Which rows are in the second half, [rows].
    """
    slope, curvature = effects.residuals(rows, rows.offset)
    first = {pair: _evidence(_paired(*map(columns.__getitem__, pair)), slope, curvature, second) for pair in candidates}
    found: list[Cross] = []
    for pair in itertools.islice(sorted(first, key=lambda pair: -first[pair]), _RETRIED):
        if first[pair] > BEYOND_CHANCE and len(found) < most:
            column = _paired(*map(columns.__getitem__, pair))
            larger = max(map(columns.__getitem__, pair), key=lambda one: len(one.values))
            evidence = _evidence(column, *effects.residuals(rows, rows.offset), second)
            if evidence > BEYOND_CHANCE and _evidence_within(column, larger, rows, second) > _WITHIN:
                found.append(Cross(pair, evidence, int(np.count_nonzero(np.bincount(column.places)))))
                rows = rows._replace(offset=effects.fit({pair: column}, rows, sweeps=1)[2])
    return found


def latent_evidence(left: Column, right: Column, rows: Observations, second: np.ndarray) -> float:
    """The standard errors by which a low-rank product, such as tastes times flavours, explains what is left.

    Unlike a cross, it can show where no pair of values occurs twice. The arguments are as for `find_crosses`.
    """
    slope, curvature = effects.residuals(rows, rows.offset)
    scales = [(column.total(curvature * ~second) + 1) ** -0.5 * (column.values > 0) for column in (left, right)]
    scale, shape = scales[0][left.places] * scales[1][right.places], (len(left.values), len(right.values))
    matrix = scipy.sparse.csr_array(((slope * scale)[~second], (left.places[~second], right.places[~second])), shape)
    basis = np.random.default_rng(0).standard_normal((shape[1], min(_RANK, shape[1])), np.float32)
    for _ in range(_ITERATIONS):
        basis = np.linalg.qr(matrix.T @ (matrix @ basis))[0]
    product = np.einsum("ij,ij->i", (matrix @ basis)[left.places[second]], basis[right.places[second]]) * scale[second]
    return float(product @ slope[second] / np.sqrt(product**2 @ curvature[second] + 1e-12))
