"""A model against another's scores, on all rows and on slices of them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cctl_tf.evaluation import intervals, metrics
from cctl_tf.evaluation.metrics import Outcomes

_MOST_VALUES = 30


def as_dict(found: intervals.Difference | None) -> dict[str, float] | None:
    return dataclasses.asdict(found) if found else None


def against_baseline(outcomes: Outcomes, score: np.ndarray, baseline: np.ndarray) -> dict[str, Any]:
    """The baseline's figures and the model's gain over it, on the rows that have a baseline score."""
    rows = ~np.isnan(baseline)
    outcomes, score, baseline = outcomes[rows], score[rows], baseline[rows]
    found = metrics.measure(outcomes, baseline)
    if ((baseline < 0) | (baseline > 1)).any():  # It ranks, but is no probability.
        found |= {"log_loss": None, "predicted_over_observed": None}
    gain, ranking = (
        intervals.difference(outcomes, [score], [baseline]),
        intervals.ranking_difference(outcomes, score, baseline),
    )
    return found | {"gain": as_dict(gain), "ranking_gain": as_dict(ranking)}


def by_value(values: pa.Array | pa.ChunkedArray) -> dict[str, np.ndarray]:
    """Which rows have each of a column's commonest values, and which have any other."""
    values = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    coded = pc.dictionary_encode(values.fill_null(""))
    codes = coded.indices.to_numpy()
    common = np.argsort(-np.bincount(codes), kind="stable")[:_MOST_VALUES]
    found = {coded.dictionary[code].as_py() or "(empty)": codes == code for code in common.tolist()}
    return found | {"(other)": ~np.isin(codes, common)}


def by_slice(
    outcomes: Outcomes,
    slices: Mapping[str, np.ndarray],
    score: np.ndarray,
    gains: Mapping[str, tuple[np.ndarray, np.ndarray]],
) -> dict[str, dict[str, Any]]:
    """The figures of each slice that has rows. One with very few clicks, or non-clicks, gets no AUC.

    Args:
        gains: By the key to put it under, the scores of a model and of what it is compared with.
    """
    found: dict[str, dict[str, Any]] = {}
    for name, rows in slices.items():
        if rows.any():
            enough = metrics.has_enough_of_each_class(outcomes[rows])
            found[name] = metrics.measure(outcomes[rows], score[rows]) | (
                {} if enough else dict.fromkeys(("auc", "gauc", "ndcg"))
            )
            for key, (ours, theirs) in gains.items():
                both = rows & ~np.isnan(theirs)
                found[name][key] = (
                    as_dict(intervals.difference(outcomes[both], [ours[both]], [theirs[both]])) if enough else None
                )
    return found
