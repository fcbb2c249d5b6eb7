"""The area under the ROC curve: the chance that a click scores above a non-click. Tied scores count a half."""

import numpy as np


def placements(label: np.ndarray, score: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """For a click, the share of the non-clicks that score below it. For a non-click, that of the clicks above it.

    All are [rows]. The mean over either class is the AUC, and their spread gives its standard error by DeLong's method.
    """
    rank = np.unique(score, return_inverse=True)[1]
    clicks = np.bincount(rank, weight * label)
    non_clicks = np.bincount(rank, weight * (1 - label))
    non_clicks_below = (np.cumsum(non_clicks) - non_clicks / 2) / non_clicks.sum()
    clicks_above = 1 - (np.cumsum(clicks) - clicks / 2) / clicks.sum()
    return np.where(label > 0, non_clicks_below[rank], clicks_above[rank])


def auc(label: np.ndarray, score: np.ndarray, weight: np.ndarray) -> float | None:
    """All are [rows]. None unless both classes have weight."""
    clicks = weight.astype(float) * label
    if not (clicks.any() and (weight * (1 - label)).any()):
        return None
    return float(np.average(placements(label, score, weight), weights=clicks))
