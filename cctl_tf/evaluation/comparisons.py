"""A model against another's scores, on all rows and on slices of them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cctl_tf.evaluation import intervals, metrics
from cctl_tf.evaluation.metrics import Outcomes
from cctl_tf.io import times

_MOST_VALUES = 30  # Slices of one column. More would not be read, and would have few rows each.
_TIMESTAMP_OR_BLANK = r"^(\d{4}-\d\d-\d\d([ T]\d\d:\d\d.*)?)?$"


def as_dict(difference: intervals.Difference | None) -> dict[str, float] | None:
    return dataclasses.asdict(difference) if difference else None


def against_baseline(outcomes: Outcomes, score: np.ndarray, baseline: np.ndarray) -> dict[str, Any]:
    """Returns the baseline's figures and the model's gains in AUC and GAUC, on the rows that have a baseline score."""
    has_baseline = ~np.isnan(baseline)
    outcomes = outcomes[has_baseline]
    score = score[has_baseline]
    baseline = baseline[has_baseline]
    figures = metrics.measure(outcomes, baseline)
    if ((baseline < 0) | (baseline > 1)).any():  # It ranks, but is no probability.
        figures |= {"log_loss": None, "predicted_over_observed": None}
    auc_gain = intervals.difference(outcomes, [score], [baseline])
    gauc_gain = intervals.ranking_difference(outcomes, score, baseline)
    return figures | {"gain": as_dict(auc_gain), "ranking_gain": as_dict(gauc_gain)}


def by_value(values: pa.Array | pa.ChunkedArray, seconds: np.ndarray | None = None) -> dict[str, np.ndarray]:
    """Returns a mask of rows, [rows], for each of a column's commonest values, and one for all "(other)" values.

    A column of timestamps is cut into days. The latest of those are shown, in their order.

    Args:
        seconds: For the --time column, each row's time. Other columns are known by their spelling.
    """
    texts = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    texts = texts.fill_null("")
    if seconds is not None and len(seconds) and times.is_date(np.median(seconds)):
        moments = pa.array(seconds.astype(np.int64).astype("datetime64[s]"), mask=seconds == 0)  # 0 is an empty cell.
        texts = moments.cast(pa.string()).fill_null("")
    is_by_day = pc.all(pc.match_substring_regex(texts, _TIMESTAMP_OR_BLANK)).as_py()
    if is_by_day:
        texts = pc.utf8_slice_codeunits(texts, 0, len("YYYY-MM-DD"))
    encoded = pc.dictionary_encode(texts)
    codes = encoded.indices.to_numpy()
    if is_by_day:
        shown = pc.sort_indices(encoded.dictionary).to_numpy()[-_MOST_VALUES:]
    else:
        shown = np.argsort(-np.bincount(codes), kind="stable")[:_MOST_VALUES]
    masks = {encoded.dictionary[code].as_py() or "(empty)": codes == code for code in shown.tolist()}
    return masks | {"(other)": ~np.isin(codes, shown)}


def by_slice(
    outcomes: Outcomes,
    slices: Mapping[str, np.ndarray],
    score: np.ndarray,
    gains: Mapping[str, tuple[np.ndarray, np.ndarray]],
) -> dict[str, dict[str, Any]]:
    """Returns the figures of each slice that has rows. One with very few clicks, or non-clicks, gets no AUC.

    Args:
        slices: A mask of rows, [rows], for each slice's name.
        gains: Differences in AUC to add to the figures. Each key has a model's scores and those it is compared with.
    """
    return {name: _slice_figures(outcomes, rows, score, gains) for name, rows in slices.items() if rows.any()}


def _slice_figures(
    outcomes: Outcomes, rows: np.ndarray, score: np.ndarray, gains: Mapping[str, tuple[np.ndarray, np.ndarray]]
) -> dict[str, Any]:
    figures: dict[str, Any] = metrics.measure(outcomes[rows], score[rows])
    if not metrics.has_enough_of_each_class(outcomes[rows]):
        return figures | dict.fromkeys(("auc", "gauc", "ndcg", *gains))
    for key, (model_score, reference_score) in gains.items():
        compared = rows & ~np.isnan(reference_score)
        gain = intervals.difference(outcomes[compared], [model_score[compared]], [reference_score[compared]])
        figures[key] = as_dict(gain)
    return figures
