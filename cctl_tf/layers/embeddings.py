"""Tables with a row for each id, read and written a few rows at a time."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import tensorflow as tf
import tf_keras as keras

from cctl_tf.data.statistics import FEATURES

_INITIAL_SCALE = 0.05


def _is_sharded(table: Any) -> bool:
    return hasattr(table, "variables")


def read_rows(table: Any, rows: tf.Tensor) -> tf.Tensor:
    """`table[rows]`. The stock lookup would read the whole of a mirrored table."""
    if _is_sharded(table):
        return tf.nn.embedding_lookup(table, rows)
    found = tf.raw_ops.ResourceGather(resource=table.handle, indices=rows, dtype=table.dtype)
    return tf.ensure_shape(found, rows.shape + table.shape[1:])


def write_rows(table: Any, rows: tf.Tensor, values: tf.Tensor) -> None:
    """`table[rows] = values`, in this replica's copy of the table."""
    shards, start = table.variables if _is_sharded(table) else [table], 0
    for shard in shards:
        kept = rows, values
        if len(shards) > 1:
            inside = tf.where((rows >= start) & (rows < start + shard.shape[0]))[:, 0]
            kept = tf.gather(rows, inside) - start, tf.gather(values, inside)
        tf.raw_ops.ResourceScatterUpdate(resource=shard.handle, indices=kept[0], updates=kept[1])
        start += shard.shape[0]


class Embedded(NamedTuple):
    """Table rows: `vectors` is [..., size] and `biases` is [...]."""

    vectors: tf.Tensor
    biases: tf.Tensor


class _SmallRandom(keras.initializers.Initializer):
    """The same for a seed, and made in place, so that a large table is never in memory twice."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def __call__(
        self, shape: Any, dtype: Any = None, partition_shape: Any = None, partition_offset: Any = (0,)
    ) -> tf.Tensor:
        def draw() -> tf.Tensor:
            seed = [self._seed, partition_offset[0]]
            return tf.random.stateless_uniform(partition_shape or shape, seed, -_INITIAL_SCALE, _INITIAL_SCALE)

        rows = (partition_shape or shape)[0]
        return tf.function(draw, autograph=False)() if rows > 2**20 else draw()


class Embeddings(keras.layers.Layer):
    """A vector and a bias for each id. The biases add straight to the logit.

        embedded = Embeddings(rows=100, size=8)({"ids": tf.constant([[3, 7]])})
        embedded["ids"].vectors  # [1, 2, 8]
        embedded["ids"].biases   # [1, 2]

    Gradients are taken with respect to the result, and `training.optimizers` writes them back by row.
    """

    def __init__(self, rows: int, size: int, seed: int | None = None) -> None:
        super().__init__()
        initializer = "zeros" if seed is None else _SmallRandom(seed)
        self.vectors = self.add_weight("vectors", [rows, size], initializer=initializer, trainable=False)
        self.biases = self.add_weight("biases", [rows], initializer="zeros", trainable=False)

    def call(self, rows: Mapping[str, tf.Tensor]) -> dict[str, Embedded]:
        return {name: Embedded(read_rows(self.vectors, at), read_rows(self.biases, at)) for name, at in rows.items()}


class IdStatistics(keras.layers.Layer):
    """The table of `data.statistics`, one view after another: [batch, slots] rows to [batch, slots × features]."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.table = self.add_weight("statistics", [rows, len(FEATURES)], initializer="zeros", trainable=False)

    def call(self, rows: tf.Tensor) -> tf.Tensor:
        return tf.reshape(read_rows(self.table, rows), [-1, rows.shape[1] * len(FEATURES)])
