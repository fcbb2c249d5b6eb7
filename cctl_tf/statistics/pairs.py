"""The values of a *cross*: pairs of the categories of two columns."""

from typing import Any

import numpy as np

PAIR_BASE = 2**31  # Above every category, and small enough for a pair's key to fit in int64


def pair_keys(left: Any, right: Any, base: int = PAIR_BASE, library: Any = np) -> Any:
    """From two int64 columns of categories, [rows], to one key for each pair. It is 0 if either is missing.

    Args:
        base: A number above every category of `right`.
        library: `numpy`, or `tensorflow` for the serving layer.
    """
    return (left * base + right) * library.sign(left * right)


def pair_indexes(pairs: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Each key's index, [rows], among the sorted keys in `pairs`, whose first is 0. Unknown pairs get 0."""
    index = np.searchsorted(pairs, keys, side="right") - 1
    return np.where(pairs[index] == keys, index, 0)
