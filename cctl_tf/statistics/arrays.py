"""Sampling and grouping the rows of arrays."""

import numpy as np

_GROWTH = 1.25  # A table that has filled up grows by so much, which lasts for many updates.
_LEAST_SPARE = 64


def room_for(count: int, size: int) -> int:
    """The size of a table that must hold `count` rows and had `size`. It changes seldom, and has a row to spare."""
    return size if count < size else int(_GROWTH * count) + _LEAST_SPARE


def padded(table: np.ndarray, size: int) -> np.ndarray:
    """With rows of 0 at its end, up to `size`."""
    return np.pad(table, [(0, size - len(table)), *[(0, 0)] * (table.ndim - 1)])


def evenly(count: int, most: int) -> np.ndarray:
    """The indexes of at most `most` of `count` rows, at even steps. The first rows of a sorted log are its earliest."""
    if count <= most:
        return np.arange(count)
    return np.arange(most) * count // most


def distinct(values: np.ndarray) -> np.ndarray:
    """The distinct values, sorted. Without counts, `np.unique` hashes, which is many times slower than sorting."""
    return np.unique(values, return_counts=True)[0]


def group_indexes(groups: np.ndarray, count: int) -> list[np.ndarray]:
    """From each row's group, a number below `count`, to the rising indexes of the rows in each group."""
    order = np.argsort(groups, kind="stable").astype(np.min_scalar_type(len(groups)))
    ends = np.cumsum(np.bincount(groups, minlength=count))
    return np.split(order, ends[:-1])


def move_rows(table: np.ndarray, new_indexes: np.ndarray, size: int) -> np.ndarray:
    """A table of `size` rows, in which row i of the given one is at `new_indexes[i]`. The others are dropped."""
    new_indexes = new_indexes[: len(table)]
    kept = (new_indexes >= 0) & (new_indexes < size)
    moved = np.zeros((size, *table.shape[1:]), table.dtype)
    moved[new_indexes[kept]] = table[kept]
    return moved
