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

_FIRST_ACCUMULATOR = 0.1
_HALF_WORD = 2**16


class Adam:
    """Adam over weights that are given by name."""

    def __init__(self, weights: Mapping[str, Any], beta_1: float = 0.9) -> None:
        self._names, self.weights, self._beta_1 = list(weights), list(weights.values()), beta_1
        self._steps = tf.Variable(0.0, trainable=False)
        self._moments = []
        for weight in self.weights:
            with tf.distribute.get_strategy().extended.colocate_vars_with(getattr(weight, "_variable", weight)):
                self._moments.append([tf.Variable(tf.zeros(weight.shape), trainable=False) for _ in range(2)])

    def named_slots(self, prefix: str) -> dict[str, Any]:
        found = {f"{prefix}/steps": self._steps}
        for name, (mean, square) in zip(self._names, self._moments, strict=True):
            found |= {f"{prefix}/{name}/mean": mean, f"{prefix}/{name}/square": square}
        return found

    def apply(self, gradients: Sequence[tf.Tensor | None], rate: float | tf.Tensor) -> None:
        """Takes a gradient of each weight's shape, in the order of `weights`."""
        tf.raw_ops.AssignAddVariableOp(resource=self._steps.handle, value=tf.constant(1.0))
        steps = tf.convert_to_tensor(self._steps)
        beta_1, beta_2, epsilon, rate = map(tf.convert_to_tensor, (self._beta_1, 0.999, 1e-7, rate))
        powers = beta_1**steps, beta_2**steps
        for weight, (mean, square), gradient in zip(self.weights, self._moments, gradients, strict=True):
            if gradient is not None:
                tf.raw_ops.ResourceApplyAdam(
                    var=weight.handle,
                    m=mean.handle,
                    v=square.handle,
                    beta1_power=powers[0],
                    beta2_power=powers[1],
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
        for group, at in rows.items():
            vectors, biases = gradients[group]
            flat = tf.reshape(at, [-1])
            parts.append(
                cls(
                    flat,
                    tf.zeros([tf.size(flat), size]) if vectors is None else tf.reshape(vectors, [-1, size]),
                    tf.zeros_like(flat, tf.float32) if biases is None else tf.reshape(biases, [-1]),
                    tf.reshape(tf.broadcast_to(weights[group][:, None], tf.shape(at)), [-1]),
                )
            )
        return cls(*(tf.concat(columns, axis=0) for columns in zip(*parts, strict=True)))

    def pack(self) -> tf.Tensor:
        """All in one float tensor, [lookups, size + 4]. A row's number goes as two halves, which float32 holds exactly.

        Replicas must gather them as one: `all_gather` orders integers by replica, but floats by the GPUs' ring.
        """
        halves = (tf.cast(half, tf.float32) for half in (self.rows // _HALF_WORD, self.rows % _HALF_WORD))
        return tf.concat([_as_columns([*halves, self.biases, self.occurrences]), self.vectors], axis=1)

    @classmethod
    def unpack(cls, packed: tf.Tensor) -> "RowGradients":
        high, low, biases, occurrences = tf.unstack(packed[:, :4], axis=1)
        return cls(tf.cast(high, tf.int32) * _HALF_WORD + tf.cast(low, tf.int32), packed[:, 4:], biases, occurrences)


def distinct(rows: tf.Tensor, static: bool) -> tuple[tf.Tensor, tf.Tensor]:
    """The distinct ones of [n] rows, and each one's place among them, [n]. If `static`, they are padded to [n]."""
    if not static:
        return tuple(tf.unique(rows))
    order = tf.argsort(rows)
    ordered = tf.gather(rows, order)
    places = tf.cumsum(tf.cast(ordered != tf.concat([ordered[:1], ordered[:-1]], axis=0), tf.int32))
    padded = tf.tensor_scatter_nd_update(tf.zeros_like(rows), places[:, None], ordered)
    return padded, tf.scatter_nd(order[:, None], places, tf.shape(rows))


def _as_columns(vectors: Sequence[tf.Tensor]) -> tf.Tensor:
    """`tf.stack(vectors, axis=1)`, which on a CPU copies one number at a time."""
    return tf.transpose(tf.stack(vectors))


def sum_by(values: tf.Tensor, places: tf.Tensor, count: tf.Tensor, static: bool) -> tf.Tensor:
    """From [n, ...] to [count, ...]. For vectors a sparse product is three times as fast on a CPU, but XLA has none."""
    if static or values.shape.rank == 1:
        return tf.math.unsorted_segment_sum(values, places, count)
    return tf.raw_ops.SparseTensorDenseMatMul(
        a_indices=_as_columns([places, tf.range(tf.size(places))]),
        a_values=tf.ones_like(places, tf.float32),
        a_shape=tf.cast([count, tf.size(places)], tf.int64),
        b=values,
    )


class Priors(NamedTuple):
    """For each block of a table, its first row and the L2 on its vectors and on its biases. All are [blocks]."""

    starts: np.ndarray
    vectors: np.ndarray
    biases: np.ndarray


def table_priors(layout: Layout, settings: Optimizer) -> Priors:
    scales = [[1.0, 1.0]]
    for table in layout.tables:
        own = layout.architecture.priors.get(table.vocabulary, [1.0, 1.0])
        scales.append(own if table.part == COMMON else [scale * settings.domain_prior for scale in own])
    vectors, biases = np.array(scales, np.float32).T
    starts = np.array([0, *(rows.start for rows in layout.tables.values())], np.int32)
    return Priors(starts, vectors * settings.vector_prior, biases * settings.bias_prior)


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

    def __init__(self, embeddings: Embeddings, rate: float, priors: Priors, static: bool) -> None:
        super().__init__()
        self._tables, self._rate, self.static = embeddings, rate, static
        self._starts, self._vector_priors, self._bias_priors = priors
        self.slots = self.add_weight("slots", [embeddings.biases.shape[0], 3], initializer="zeros", trainable=False)

    def priors(self, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """From table rows, [n], to the L2 on their vectors and on their biases, each [n]."""
        block = tf.searchsorted(self._starts, rows, side="right") - 1
        return tf.gather(self._vector_priors, block), tf.gather(self._bias_priors, block)

    def apply(self, gradients: RowGradients, epoch: tf.Tensor) -> tf.Tensor:
        """Returns the rows that it touched, [n]."""
        rows, places = distinct(gradients.rows, self.static)
        vectors, biases, occurrences = (sum_by(g, places, tf.size(rows), self.static) for g in gradients[1:])
        real = tf.cast(rows > 0, tf.float32)
        added = real * tf.reduce_mean(tf.square(vectors), axis=1), real * tf.square(biases), real * occurrences
        add_to_rows(self.slots, rows, _as_columns(added))
        *squares, seen = tf.unstack(read_rows(self.slots, rows), axis=1)
        charged = tf.math.divide_no_nan(occurrences * epoch, seen)
        rates = [real * self._rate * tf.math.rsqrt(total + _FIRST_ACCUMULATOR) for total in squares]
        kept = [1 / (1 + rate * prior * charged) for rate, prior in zip(rates, self.priors(rows), strict=True)]
        add_to_rows(self._tables.vectors, rows, -rates[0][:, None] * vectors)
        scale_rows(self._tables.vectors, rows, tf.broadcast_to(kept[0][:, None], tf.shape(vectors)))
        add_to_rows(self._tables.biases, rows, -rates[1] * biases)
        scale_rows(self._tables.biases, rows, kept[1])
        return rows
