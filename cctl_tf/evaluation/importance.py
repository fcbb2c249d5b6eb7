"""How much a model leans on each column."""

from collections.abc import Callable

import numpy as np

from cctl_tf.dataset.records import Batch
from cctl_tf.evaluation import metrics
from cctl_tf.features.columns import Columns

_SCORED_ROWS = 120_000  # Summed over all columns. The sample is scored once for each, so this bounds the time.
_LEAST_SAMPLE_ROWS = 2000  # With fewer, the noise in an AUC hides most columns' importance.
_MOST_SAMPLE_ROWS = 20_000  # Enough to put a few columns in order.


def sample_size(columns: Columns) -> int:
    """Returns how many rows to give `permutation_importance`."""
    return min(max(_SCORED_ROWS // len(columns.inputs), _LEAST_SAMPLE_ROWS), _MOST_SAMPLE_ROWS)


def permutation_importance(model: Callable[[Batch], np.ndarray], columns: Columns, rows: Batch) -> dict[str, float]:
    """Returns the AUC that is lost when each column in turn is shuffled among the rows, the largest loss first.

    All that the model derives from the column goes with it: its target encodings, its crosses and its matches, and
    for the user id the history.
    """
    outcomes = metrics.Outcomes.of(rows)
    permutation = np.random.default_rng(0).permutation(len(rows["ids"]))

    def auc(batch: Batch) -> float:
        return metrics.auc(outcomes, model(batch)[:, 0]) or 0.5

    intact_auc = auc(rows)
    importance = {}
    for feature in columns.inputs:
        names = [feature.name]
        if feature.name == columns.id_names.get("user"):
            names += [column.name for column in columns if column.derived]
        shuffled = rows | {"ids": rows["ids"].copy(), "numbers": rows["numbers"].copy()}
        for name in names:
            columns.read(shuffled, name)[:] = columns.read(rows, name)[permutation]
        importance[feature.name] = intact_auc - auc(shuffled)
    return dict(sorted(importance.items(), key=lambda entry: -entry[1]))
