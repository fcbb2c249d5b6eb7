"""How much a model leans on each column."""

from collections.abc import Callable

import numpy as np

from cctl_tf.dataset.records import Batch
from cctl_tf.evaluation import metrics
from cctl_tf.features.columns import Columns

_SCORED_ROWS = 120_000  # Over all columns


def sample_size(columns: Columns) -> int:
    return min(max(_SCORED_ROWS // len(columns.inputs), 2000), 20_000)


def permutation_importance(model: Callable[[Batch], np.ndarray], columns: Columns, rows: Batch) -> dict[str, float]:
    """The AUC that is lost when one column is shuffled among the rows.

    All that the model derives from the column goes with it: its target encodings, its crosses and its matches, and
    for the user id the history.
    """
    outcomes, order = metrics.Outcomes.of(rows), np.random.default_rng(0).permutation(len(rows["ids"]))
    whole, found = metrics.auc(outcomes, model(rows)[:, 0]) or 0.5, {}
    for feature in columns.inputs:
        shuffled = rows | {"ids": rows["ids"].copy(), "numbers": rows["numbers"].copy()}
        derived = [one.name for one in columns if one.derived and feature.name == columns.id_names.get("user")]
        for name in (feature.name, *derived):
            columns.read(shuffled, name)[:] = columns.read(rows, name)[order]
        found[feature.name] = whole - (metrics.auc(outcomes, model(shuffled)[:, 0]) or 0.5)
    return dict(sorted(found.items(), key=lambda entry: -entry[1]))
