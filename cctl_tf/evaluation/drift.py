"""How far a column's values have moved from those that a model was trained on."""

import numpy as np

_MOST_VALUES = 20  # The commonest get a bin each, about as many as is customary.
_SMOOTHING = 0.5  # Added to each bin's rows, so that an empty one has a logarithm


def population_stability(before: np.ndarray, after: np.ndarray) -> float:
    """The population stability index of two samples of categories, Σ (p − q)·ln(p / q) over bins.

    By custom, under 0.1 is stable and over 0.25 is a large shift. What chance gives samples of these sizes is taken
    off. Missing values, which are category 0, have a bin of their own, and so do all but the commonest others together.
    """
    size = int(max(before.max(), after.max())) + 1
    counts = np.stack([np.bincount(sample, minlength=size) for sample in (before, after)])
    commonest = 1 + np.argsort(-counts[:, 1:].sum(axis=0), kind="stable")[:_MOST_VALUES]
    named = counts[:, [0, *commonest]]
    bins = np.column_stack([named, counts.sum(axis=1) - named.sum(axis=1)])
    bins = bins[:, bins.any(axis=0)] + _SMOOTHING
    p, q = bins / bins.sum(axis=1, keepdims=True)
    by_chance = (len(p) - 1) * (1 / len(before) + 1 / len(after))
    return max(float(np.sum((p - q) * np.log(p / q))) - by_chance, 0.0)
