"""Bringing the statistics' columns to like sizes before the network reads them.

A shrunk statistic may be so small that no weight could grow large enough to use it. Standardising mends that, but it
also makes pure noise as loud as the best input. So each column is divided by the square root of its standard deviation,
which goes half the way. It is also kept near the range that training had: where every id has many rows, a new one's
count of 0 would otherwise become an extreme value.
"""

from typing import NamedTuple

import numpy as np

_LEAST_DEVIATION = 1e-3  # So no column grows by more than about 30 times.
_MARGIN = 3.0  # Standard deviations beyond the range. Served rows read more counts than training rows do.
_UNBOUNDED = 1e30


class Scaling(NamedTuple):
    """A value becomes `(clip(value, low, high) − mean) · scale`. Each is [width]."""

    means: np.ndarray
    scales: np.ndarray
    lows: np.ndarray
    highs: np.ndarray

    @classmethod
    def none(cls, width: int) -> "Scaling":
        return cls(*(np.full(width, value, np.float32) for value in (0, 1, -_UNBOUNDED, _UNBOUNDED)))

    @classmethod
    def of(cls, values: np.ndarray) -> "Scaling":
        """From training rows, [rows, width]. A column that does not vary in them stays as it is."""
        values = values.astype(float)
        deviations = values.std(axis=0)
        scales = np.maximum(deviations, _LEAST_DEVIATION) ** -0.5
        lows = values.min(axis=0) - _MARGIN * deviations
        highs = values.max(axis=0) + _MARGIN * deviations
        measured = cls(values.mean(axis=0), scales, lows, highs)
        return measured.where(deviations > 0, cls.none(values.shape[1]))

    def where(self, is_kept: np.ndarray, other: "Scaling") -> "Scaling":
        """This scaling in some columns, by a mask of [width], and the other in the rest."""
        return Scaling(*np.where(is_kept, self, other).astype(np.float32))
