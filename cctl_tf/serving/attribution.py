"""Sharing a model's logit out among the columns, by integrated gradients (Sundararajan, Taly and Yan, ICML 2017).

The network's inputs x are embeddings, scaled numbers and statistics, all of which are 0 for an average row. So

    logit(x) − logit(0) = Σᵢ xᵢ · ∫₀¹ ∂ᵢ logit(t·x) dt

Each term goes to the column that its input follows from, or in equal parts to several, as for a cross.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from cctl_tf.dataset.records import Batch
from cctl_tf.features import Feature
from cctl_tf.layers.statistics.encodings import TargetEncodingsLayer
from cctl_tf.models.statistics import ENCODINGS, encodings_of
from cctl_tf.serving.chosen import Calibrated
from cctl_tf.spec import TARGET
from cctl_tf.statistics.encodings.statistic import TABLE

_STEPS = 8  # Of the midpoint rule. What it misses of the integral, a few percent, is shared out by the parts' sizes.


class Parts(NamedTuple):
    """Of the first label's calibrated logit.

    Attributes:
        base: The logit of an average row, [batch].
        by_column: The rest, by the export's inputs, [batch, inputs].
        from_source: How much of that rest comes by way of inputs that count source rows, [batch].
    """

    base: np.ndarray
    by_column: np.ndarray
    from_source: np.ndarray


class Attribution:
    """From the target's records to their `Parts`."""

    def __init__(self, calibrated: Calibrated) -> None:
        self._calibration = calibrated.calibrations[0]
        self._ranker = calibrated.model.ranker
        layout = self._ranker.layout
        self._columns = layout.manifest.columns[TARGET]
        provenance = [number for statistic in layout.statistics.values() for number in statistic.provenance]
        self._of_statistics = self._shares(number.columns for number in provenance)
        self._is_from_source = np.array([number.is_from_source for number in provenance], np.float32)
        self._of_numbers = self._shares_of_cells(layout.slots.numbers)
        self._of_lookups = {
            name: self._shares_of_cells(group) for name, (group, _) in layout.served_groups(TARGET).items()
        }

        encodings = encodings_of(calibrated.model.checkpoints.load_statistics(layout))
        stored = self._ranker.statistics.parts[ENCODINGS].tables
        self._borrowed = TargetEncodingsLayer(layout.encodings, layout.manifest.columns, served=True)
        for name, table in self._borrowed.tables.items():
            table.assign(encodings.borrowed_table()[: table.shape[0]] if name == TABLE else stored[name])
        self._scales = layout.scaling(TARGET).scales

    def _shares(self, columns_by_input: Iterable[Sequence[str]]) -> np.ndarray:
        """Each column's share of each of the network's inputs, [inputs, columns]."""
        names = [feature.name for feature in self._columns.inputs]
        belongs = np.array([np.isin(names, columns) for columns in columns_by_input], np.float32).reshape(
            -1, len(names)
        )
        belongs[~belongs.any(axis=1)] = 1  # An input that names no served column goes to all.
        return belongs / belongs.sum(axis=1, keepdims=True)

    def _shares_of_cells(self, features: Sequence[Feature]) -> np.ndarray:
        """The same for each cell of some features. A derived history is its user's."""
        names = [self._columns.id_names["user"] if feature.derived else feature.name for feature in features]
        return self._shares([name] for name, feature in zip(names, features, strict=True) for _ in range(feature.width))

    def __call__(self, batch: Batch) -> Parts:
        inputs = self._ranker.prepare(batch, TARGET)
        end = (self._ranker.embeddings(inputs.lookups), inputs.numbers, inputs.encodings)

        def logits(point: Any) -> tf.Tensor:
            embedded, numbers, encodings = point
            return self._ranker.rank(embedded, inputs._replace(numbers=numbers, encodings=encodings)).logits[:, 0]

        def scaled(share: float) -> Any:
            return tf.nest.map_structure(lambda values: share * values, end)

        gradients = scaled(0.0)
        for step in range(_STEPS):
            point = scaled((step + 0.5) / _STEPS)
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(point)
                at_point = logits(point)
            here = tape.gradient(at_point, point, unconnected_gradients=tf.UnconnectedGradients.ZERO)
            gradients = tf.nest.map_structure(lambda mean, further: mean + further / _STEPS, gradients, here)

        embedded, numbers, statistics = tf.nest.map_structure(lambda x, slope: (x * slope).numpy(), end, gradients)
        by_column = numbers @ self._of_numbers + statistics @ self._of_statistics
        for name, (vectors, biases) in embedded.items():
            by_column += (vectors.sum(axis=2) + biases) @ self._of_lookups[name]
        base = logits(scaled(0.0)).numpy()
        missed = logits(end).numpy() - base - by_column.sum(axis=1)
        sizes = np.abs(by_column) + 1e-12
        by_column += missed[:, None] * sizes / sizes.sum(axis=1, keepdims=True)

        borrowed = self._borrowed(batch, TARGET).numpy()
        weights = (gradients[-1].numpy() * self._scales)[:, : borrowed.shape[1]]
        from_source = statistics @ self._is_from_source + (borrowed * weights).sum(axis=1)
        slope = np.float32(self._calibration.slope)
        return Parts(slope * base + np.float32(self._calibration.intercept), slope * by_column, slope * from_source)
