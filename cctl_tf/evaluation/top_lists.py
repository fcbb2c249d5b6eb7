"""Recall and NDCG of top lists over a whole catalogue. Each held-out event is judged by itself."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from cctl_tf.evaluation import intervals

TOP = 10
POPULAR = "popular"


def gains(lists: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Each event's NDCG, [events], from its list of items, [events, top], and its own item, or −1 for none."""
    is_hit = (lists == wanted[:, None]) & (lists >= 0)
    return is_hit @ (1 / np.log2(np.arange(lists.shape[1]) + 2))


def measure(lists: Mapping[str, np.ndarray], wanted: np.ndarray, user: np.ndarray, catalogue: int) -> dict[str, Any]:
    """The figures of each named set of lists, and the first one's gain in NDCG over each other, with 95% intervals.

    Its `coverage` is the share of the catalogue that is in any list.
    """

    def mean(values: np.ndarray) -> dict[str, float]:
        return dataclasses.asdict(intervals.mean(values, user))

    ndcgs = {name: gains(items, wanted) for name, items in lists.items()}
    first, *others = lists
    figures = {
        name: {
            "recall": mean(ndcgs[name] > 0),
            "ndcg": mean(ndcgs[name]),
            "coverage": len(np.unique(items[items >= 0])) / catalogue,
        }
        for name, items in lists.items()
    }
    over = {name: mean(ndcgs[first] - ndcgs[name]) for name in others}
    return {"events": len(wanted), "catalogue": catalogue, "lists": figures, "gain_over": over}
