"""A column of numbers."""

import dataclasses
from typing import Self

import numpy as np
import tensorflow as tf

from cctl_tf.features.base import Feature, Fitting, Lookup, Slot
from cctl_tf.io import cells, sql
from cctl_tf.io.tables import Table
from cctl_tf.settings import Logs
from cctl_tf.statistics.schema import HALF_RANGE

_KNOTS = 33  # The rank is linear between this many quantiles, which follow any distribution to within 1/32.
_SAMPLE_ROWS = 200_000  # Thousands of rows between each two knots.
_FLOAT32_LIMIT = "3e38"  # SQL. Requests hold float32, in which larger numbers are infinite.
_BINS = 12  # The categories for target encodings: few enough that each has many rows.


@dataclasses.dataclass(frozen=True)
class Numeric(Feature):
    """A number, as its rank from −2 to 2 and a 1 where it is missing.

    The rank is the mean of the rank among the training rows and that among their distinct values. By rows alone, all
    other values of a column that is mostly one value would get nearly the same rank.

    Attributes:
        quantiles: Rising values, and their ranks from 0 to 1.
    """

    kind = "numeric"
    slot = Slot.DENSE
    staged_type = "DOUBLE"

    width: int = 2
    example_type: str = "float32"
    quantiles: list[list[float]] = dataclasses.field(default_factory=list)

    def parse(self, table: Table, logs: Logs) -> cells.Parsed:
        return cells.number(table.need(self.name), logs.reading.decimal_mark)

    def fit(self, fitting: Fitting) -> Self:
        """Finds the knots of the piecewise linear function from a value to its rank."""
        finite = f"FROM ({fitting.rows}) WHERE abs({self.staged}) < {_FLOAT32_LIMIT}"
        sample = sql.even_sample(fitting.db, finite, _SAMPLE_ROWS)
        values = fitting.db.table(f"SELECT {self.staged} FROM ({sample})")[0].to_numpy().astype(np.float32)
        distinct, counts = np.unique(values if len(values) else [0.0], return_counts=True)
        masses = (counts / counts.sum() + 1 / len(counts)) / 2  # The mean of its share of the rows and of the values
        cumulative = np.cumsum(masses)
        midranks = cumulative - masses / 2
        evenly_spaced = np.searchsorted(cumulative, np.linspace(0, 1, _KNOTS))
        heavy = np.flatnonzero(masses > 1 / _KNOTS)  # Their neighbours are knots too, to keep the step beside them.
        knots = np.concatenate([evenly_spaced, heavy - 1, heavy + 1])
        knots = np.unique(np.clip(knots, 0, len(distinct) - 1))
        return dataclasses.replace(self, quantiles=[distinct[knots].tolist(), midranks[knots].tolist()])

    def encode(self, values: tf.Tensor, lookup: Lookup) -> tf.Tensor:
        """From [batch] to [batch, 2]. The rank is interpolated back from the first knot at or above the value."""
        knots, ranks = np.array(self.quantiles)
        slopes = np.diff(ranks, prepend=ranks[0]) / np.diff(knots, prepend=-np.inf)
        missing = tf.math.is_nan(values)
        clipped = tf.clip_by_value(tf.cast(tf.where(missing, 0.0, values), tf.float64), knots[0], knots[-1])
        segments = tf.gather(np.stack([knots, ranks, slopes], axis=1), tf.searchsorted(knots, clipped))
        knot, knot_rank, slope = tf.unstack(segments, axis=1)
        rank = knot_rank - slope * (knot - clipped)
        scaled = tf.cast(2 * HALF_RANGE * rank - HALF_RANGE, tf.float32)
        return tf.stack([tf.where(missing, 0.0, scaled), tf.cast(missing, tf.float32)], axis=1)

    def category(self, cells: tf.Tensor) -> tf.Tensor:
        """Categories 1 to _BINS are equal spans of the rank, and the next is for missing numbers."""
        bins_per_unit = _BINS / (2 * HALF_RANGE)
        span = tf.minimum(tf.cast((cells[:, 0] + HALF_RANGE) * bins_per_unit, tf.int32), _BINS - 1)
        return tf.where(cells[:, 1] > 0, _BINS + 1, span + 1)

    def categories(self, vocabulary_size: int) -> int:
        return _BINS + 2

    def is_blank(self, cells: np.ndarray) -> np.ndarray:
        return cells[:, 1] > 0

    def describe(self, category: int) -> str:
        knots, ranks = self.quantiles
        low, high = np.interp([(category - 1) / _BINS, category / _BINS], ranks, knots)
        return f"{low:.4g} to {high:.4g}" if category <= _BINS else ""
