"""What the report reads straight from a model's target encodings: items' click rates, and position bias."""

from typing import Any

import numpy as np

from cctl_tf.dataset.prepared import Prepared
from cctl_tf.features import Feature
from cctl_tf.runs.held_out import Scored
from cctl_tf.spec import TARGET
from cctl_tf.statistics import logistic
from cctl_tf.statistics.encodings import Block, Priors
from cctl_tf.statistics.encodings.statistic import sums_name
from cctl_tf.statistics.encodings.sums import CLICKS, EFFECT, ROWS
from cctl_tf.statistics.schema import TARGET_DOMAIN

_MOST_POSITIONS = 50  # The commonest. Later places of a list have too few rows to draw.


class Counts:
    """The first label's sums over the target's training rows."""

    def __init__(self, data: Prepared, model: Scored) -> None:
        self._data = data
        self._columns = data.manifest.columns[TARGET]
        self._layout = model.checkpoints.layout(data.manifest, model.settings)
        self._stored = model.checkpoints.statistics(self._layout)

    def _sums(self, feature: Feature) -> tuple[np.ndarray, Priors] | None:
        """Those of each of a column's values, [values, len(SUMS)], with their prior; None if it is not counted."""
        architecture = self._layout.architecture
        for number, encoding in enumerate(architecture.encodings):
            block = Block(0, TARGET_DOMAIN, number)
            if encoding.columns == [feature.name] and sums_name(block) in self._stored:
                return self._stored.array(sums_name(block)), architecture.estimates[block.name]
        return None

    def item_rates(self, items: np.ndarray | None, negative_rate: float) -> np.ndarray | None:
        """From items' indexes to their click rates, shrunk towards that of all rows. A new item gets the latter.

        It returns None where no item's clicks are counted, as in logs of events alone.
        """
        counted = None if items is None else self._sums(self._columns.ids["item"])
        if items is None or not counted:
            return None
        sums, priors = counted
        rate = logistic.smoothed_rate(sums[:, CLICKS].sum(dtype=float), sums[:, ROWS].sum(dtype=float))
        prior_rows = 1 / (priors.spread * rate * (1 - rate))  # As in an encoding's lift
        rates = (sums[:, CLICKS] + prior_rows * rate) / (sums[:, ROWS] + prior_rows)
        rates[0] = rate
        kept = rates[np.where(items < len(rates), items, 0)]
        return kept / (kept + (1 - kept) / negative_rate)  # Among all impressions, before any down-sampling

    def position_bias(self) -> dict[str, list[dict[str, Any]]]:
        """For each --training_only column: each value's rows, and the odds of a click there over those at the first.

        The odds are of rows that are alike in all other columns. Numbers are in their order, and names by their odds.
        """
        biases = {}
        for feature in self._columns.logged:
            if feature.served or not (counted := self._sums(feature)):
                continue
            sums, _ = counted
            values = self._data.ids_by_index(TARGET, feature)
            commonest = np.argsort(-sums[:, ROWS], kind="stable")[:_MOST_POSITIONS]
            indexes = [index for index in commonest if values[index] and sums[index, ROWS]]
            if all(values[index].isdecimal() for index in indexes):
                indexes.sort(key=lambda index: int(values[index]))
            else:
                indexes.sort(key=lambda index: -sums[index, EFFECT])
            if len(indexes) > 1:
                odds = np.exp(sums[:, EFFECT] - sums[indexes[0], EFFECT])
                biases[feature.name] = [
                    {"value": values[index], "rows": round(float(sums[index, ROWS])), "odds": float(odds[index])}
                    for index in indexes
                ]
        return biases
