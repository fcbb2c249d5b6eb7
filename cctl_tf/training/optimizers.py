"""Adam for dense weights, and row-sparse Adagrad with a prior for embeddings.

Both work on the calling replica's own copy of the variables, through ops that XLA compiles. They change
a variable in place and never write back what they have read, which would undo the overlapping steps of other workers.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tf_keras as keras

from cctl_tf.layers.embeddings import Embedded, Embeddings
from cctl_tf.layers.tables import add_to_rows, read_rows, scale_rows
from cctl_tf.models.layout import COMMON, Layout
from cctl_tf.settings import Optimizer

_ADAM_BETA_2 = 0.999  # Keras's default
_ADAM_EPSILON = 1e-7  # Keras's default
_FIRST_ACCUMULATOR = 0.1  # Adagrad's Σ g² starts here, as in Keras, which bounds a row's first step.
_HALF_WORD = 2**16  # float32 is exact only up to 2**24, so an int32 travels as two halves of 16 bits.
_PACKED_SCALARS = 4  # The columns before the vector: a row's two halves, its bias's gradient and its occurrences.


class Adam:
    """Adam over weights that are given by name."""

    def __init__(self, weights: Mapping[str, Any], beta_1: float = 0.9) -> None:
        self._names = list(weights)
        self.weights = list(weights.values())
        self._beta_1 = beta_1
        self._steps = tf.Variable(0.0, trainable=False)
        self._moments = []
        for weight in self.weights:
            with tf.distribute.get_strategy().extended.colocate_vars_with(getattr(weight, "_variable", weight)):
                self._moments.append([tf.Variable(tf.zeros(weight.shape), trainable=False) for _ in range(2)])

    def named_slots(self, prefix: str) -> dict[str, Any]:
        """Returns the count of steps and each weight's two moments, under their names in a checkpoint."""
        slots = {f"{prefix}/steps": self._steps}
        for name, (mean, square) in zip(self._names, self._moments, strict=True):
            slots[f"{prefix}/{name}/mean"] = mean
            slots[f"{prefix}/{name}/square"] = square
        return slots

    def apply(self, gradients: Sequence[tf.Tensor | None], rate: float | tf.Tensor) -> None:
        """Takes a gradient of each weight's shape, in the order of `weights`."""
        tf.raw_ops.AssignAddVariableOp(resource=self._steps.handle, value=tf.constant(1.0))
        steps = tf.convert_to_tensor(self._steps)
        beta_1, beta_2, epsilon, rate = map(tf.convert_to_tensor, (self._beta_1, _ADAM_BETA_2, _ADAM_EPSILON, rate))
        beta_1_power = beta_1**steps
        beta_2_power = beta_2**steps
        for weight, (mean, square), gradient in zip(self.weights, self._moments, gradients, strict=True):
            if gradient is not None:
                tf.raw_ops.ResourceApplyAdam(
                    var=weight.handle,
                    m=mean.handle,
                    v=square.handle,
                    beta1_power=beta_1_power,
                    beta2_power=beta_2_power,
                    lr=rate,
                    beta1=beta_1,
                    beta2=beta_2,
                    epsilon=epsilon,
                    grad=tf.convert_to_tensor(gradient),
                    use_locking=True,
                )


class RowGradients(NamedTuple):
    """Gradients of single lookups, with the weight that each counts for as an occurrence of its id.

    `vectors` is [lookups, size], and the others are [lookups].
    """

    rows: tf.Tensor
    vectors: tf.Tensor
    biases: tf.Tensor
    occurrences: tf.Tensor

    @classmethod
    def of(
        cls,
        rows: Mapping[str, tf.Tensor],
        gradients: Mapping[str, Embedded],
        weights: Mapping[str, tf.Tensor],
        size: int,
    ) -> "RowGradients":
        """Flattens groups of lookups, each [batch, cells]. `weights` has each group's weight of each row, [batch]."""
        # Row 0 is never updated. It is always listed, because TensorFlow crashes when replicas gather empty tensors.
        parts = [cls(tf.zeros([1], tf.int32), tf.zeros([1, size]), tf.zeros([1]), tf.zeros([1]))]
        for group, group_rows in rows.items():
            vectors, biases = gradients[group]  # Either is None if the loss does not depend on it.
            flat_rows = tf.reshape(group_rows, [-1])
            vectors = tf.zeros([tf.size(flat_rows), size]) if vectors is None else tf.reshape(vectors, [-1, size])
            biases = tf.zeros_like(flat_rows, tf.float32) if biases is None else tf.reshape(biases, [-1])
            occurrences = tf.reshape(tf.broadcast_to(weights[group][:, None], tf.shape(group_rows)), [-1])
            parts.append(cls(flat_rows, vectors, biases, occurrences))
        return cls(*(tf.concat(columns, axis=0) for columns in zip(*parts, strict=True)))

    def pack(self) -> tf.Tensor:
        """Puts all four fields in one float tensor, [lookups, 4 + size].

        Replicas must gather them as one: `all_gather` orders integers by replica, but floats by the GPUs' ring.
        """
        high = tf.cast(self.rows // _HALF_WORD, tf.float32)
        low = tf.cast(self.rows % _HALF_WORD, tf.float32)
        return tf.concat([_as_columns([high, low, self.biases, self.occurrences]), self.vectors], axis=1)

    @classmethod
    def unpack(cls, packed: tf.Tensor) -> "RowGradients":
        """Undoes `pack`."""
        high, low, biases, occurrences = tf.unstack(packed[:, :_PACKED_SCALARS], axis=1)
        rows = tf.cast(high, tf.int32) * _HALF_WORD + tf.cast(low, tf.int32)
        return cls(rows, packed[:, _PACKED_SCALARS:], biases, occurrences)


def distinct(rows: tf.Tensor, static: bool) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the distinct values of `rows`, [n], and each element's index among them, [n], as `tf.unique` does.

    If `static`, the distinct values are padded with zeros to [n], because XLA needs shapes that it knows beforehand.
    """
    if not static:
        return tuple(tf.unique(rows))
    order = tf.argsort(rows)
    sorted_rows = tf.gather(rows, order)
    previous_rows = tf.concat([sorted_rows[:1], sorted_rows[:-1]], axis=0)
    sorted_indexes = tf.cumsum(tf.cast(sorted_rows != previous_rows, tf.int32))
    padded = tf.tensor_scatter_nd_update(tf.zeros_like(rows), sorted_indexes[:, None], sorted_rows)
    indexes = tf.scatter_nd(order[:, None], sorted_indexes, tf.shape(rows))
    return padded, indexes


def _as_columns(vectors: Sequence[tf.Tensor]) -> tf.Tensor:
    """Returns `tf.stack(vectors, axis=1)`, but faster: on a CPU that op copies one number at a time."""
    return tf.transpose(tf.stack(vectors))


def sum_by(values: tf.Tensor, segments: tf.Tensor, count: tf.Tensor, static: bool) -> tf.Tensor:
    """Sums `values`, [n, ...], by their `segments`, [n], into [count, ...].

    For vectors, a product with a sparse one-hot matrix is three times as fast on a CPU, but XLA has no such op.
    """
    if static or values.shape.rank == 1:
        return tf.math.unsorted_segment_sum(values, segments, count)
    return tf.raw_ops.SparseTensorDenseMatMul(
        a_indices=_as_columns([segments, tf.range(tf.size(segments))]),
        a_values=tf.ones_like(segments, tf.float32),
        a_shape=tf.cast([count, tf.size(segments)], tf.int64),
        b=values,
    )


class TablePriors(NamedTuple):
    """For each block of a table, its first row and the L2 on its vectors and on its biases. All are [blocks]."""

    starts: np.ndarray
    vectors: np.ndarray
    biases: np.ndarray


def table_priors(layout: Layout, settings: Optimizer) -> TablePriors:
    """Returns each block's L2: the setting, times its vocabulary's scale, times `domain_prior` for a domain's part."""
    unscaled = [1.0, 1.0]  # For vectors and for biases
    scales = [unscaled]  # The first block is the rows before any vocabulary's.
    for table in layout.tables:
        table_scales = layout.architecture.priors.get(table.vocabulary, unscaled)
        if table.part != COMMON:
            table_scales = [scale * settings.domain_prior for scale in table_scales]
        scales.append(table_scales)
    vector_scales, bias_scales = np.array(scales, np.float32).T
    starts = np.array([0, *(rows.start for rows in layout.tables.values())], np.int32)
    return TablePriors(starts, vector_scales * settings.vector_prior, bias_scales * settings.bias_prior)


class RowAdagrad(keras.layers.Layer):
    """Adagrad with a proximal L2 on the rows that a batch touches.

        rate = embedding_rate / √(0.1 + Σ g²)
        w   ← (w − rate · g) / (1 + rate · L2 · epoch · n / N)

    `n` is an id's occurrences in the batch, and `N` those so far. In the first epoch N is still growing, so an id
    is charged its L2 a harmonic sum of times, about 1 + ln N. Later epochs tend to once each, and so converge rather
    than overfit.

    Attributes:
        slots: [rows, 3]: Σ g² of a row's vector (the mean over coordinates), Σ g² of its bias, and N.
    """

    def __init__(self, embeddings: Embeddings, rate: float, priors: TablePriors, static: bool) -> None:
        super().__init__()
        self._tables = embeddings
        self._rate = rate
        self.static = static
        self._starts, self._vector_priors, self._bias_priors = priors
        self.slots = self.add_weight("slots", [embeddings.biases.shape[0], 3], initializer="zeros", trainable=False)

    def priors(self, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the L2 on the vectors and on the biases of some table rows. All three are [n]."""
        block = tf.searchsorted(self._starts, rows, side="right") - 1
        return tf.gather(self._vector_priors, block), tf.gather(self._bias_priors, block)

    def apply(self, gradients: RowGradients, epoch: tf.Tensor) -> tf.Tensor:
        """Takes one step, and returns the rows that it touched, [n]."""
        rows, segments = distinct(gradients.rows, self.static)
        vector_gradients = sum_by(gradients.vectors, segments, tf.size(rows), self.static)
        bias_gradients = sum_by(gradients.biases, segments, tf.size(rows), self.static)
        occurrences = sum_by(gradients.occurrences, segments, tf.size(rows), self.static)
        is_updated = tf.cast(rows > 0, tf.float32)  # Row 0 is padding.

        increments = [
            is_updated * tf.reduce_mean(tf.square(vector_gradients), axis=1),
            is_updated * tf.square(bias_gradients),
            is_updated * occurrences,
        ]
        add_to_rows(self.slots, rows, _as_columns(increments))
        vector_squares, bias_squares, total_occurrences = tf.unstack(read_rows(self.slots, rows), axis=1)

        l2_share = tf.math.divide_no_nan(occurrences * epoch, total_occurrences)  # epoch · n / N
        vector_rate = is_updated * self._rate * tf.math.rsqrt(vector_squares + _FIRST_ACCUMULATOR)
        bias_rate = is_updated * self._rate * tf.math.rsqrt(bias_squares + _FIRST_ACCUMULATOR)
        vector_l2, bias_l2 = self.priors(rows)
        vector_shrinkage = 1 / (1 + vector_rate * vector_l2 * l2_share)
        bias_shrinkage = 1 / (1 + bias_rate * bias_l2 * l2_share)

        add_to_rows(self._tables.vectors, rows, -vector_rate[:, None] * vector_gradients)
        scale_rows(self._tables.vectors, rows, tf.broadcast_to(vector_shrinkage[:, None], tf.shape(vector_gradients)))
        add_to_rows(self._tables.biases, rows, -bias_rate * bias_gradients)
        scale_rows(self._tables.biases, rows, bias_shrinkage)
        return rows
