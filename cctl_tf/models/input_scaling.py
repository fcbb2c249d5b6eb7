"""Bringing the statistics' columns to like sizes before the network reads them.

A shrunk statistic may be so small that no weight could grow large enough to use it. Standardising mends that, but it
also makes pure noise as loud as the best input. So each column is divided by the square root of its size, which goes
half the way. The size is the root mean square rather than the standard deviation: a new id reads 0, and that must not
become an extreme value.
"""

import numpy as np

_LEAST_SIZE = 1e-3  # So no column grows by more than about 30 times.


def measure(values: np.ndarray) -> list[list[float]]:
    """From training rows, [rows, width], to each column's mean and scale. A column of zeros stays as it is."""
    values = values.astype(float)
    means = values.sum(axis=0) / max(len(values), 1)
    sizes = np.sqrt((values**2).sum(axis=0) / max(len(values), 1))
    return [means.tolist(), np.where(sizes > 0, np.maximum(sizes, _LEAST_SIZE) ** -0.5, 1).tolist()]
