"""Tables with a row for each id, read and written a few rows at a time."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import tensorflow as tf
import tf_keras as keras

from cctl_tf.data.statistics import FEATURES

_INITIAL_SCALE = 0.05
_CHUNK_ROWS = 2**20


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


def _randomise(table: Any, seed: int) -> None:
    """Fills each copy of a table a chunk at a time. An initializer would have a large one in memory twice."""
    rows, size = table.shape
    for start in range(0, rows, _CHUNK_ROWS):
        at = tf.range(start, min(start + _CHUNK_ROWS, rows))
        values = tf.random.stateless_uniform([len(at), size], [seed, start], -_INITIAL_SCALE, _INITIAL_SCALE)
        for copy in tf.distribute.get_strategy().experimental_local_results(table):
            write_rows(copy, at, values)


class Embeddings(keras.layers.Layer):
    """A vector and a bias for each id. The biases add straight to the logit.

        embedded = Embeddings(rows=100, size=8)({"ids": tf.constant([[3, 7]])})
        embedded["ids"].vectors  # [1, 2, 8]
        embedded["ids"].biases   # [1, 2]

    Gradients are taken with respect to the result, and `training.optimizers` writes them back by row.
    """

    def __init__(self, rows: int, size: int, seed: int | None = None) -> None:
        super().__init__()
        self.vectors = self.add_weight("vectors", [rows, size], initializer="zeros", trainable=False)
        self.biases = self.add_weight("biases", [rows], initializer="zeros", trainable=False)
        if seed is not None:
            _randomise(self.vectors, seed)

    def call(self, rows: Mapping[str, tf.Tensor]) -> dict[str, Embedded]:
        return {name: Embedded(read_rows(self.vectors, at), read_rows(self.biases, at)) for name, at in rows.items()}


class IdStatistics(keras.layers.Layer):
    """The table of `data.statistics`, one view after another: [batch, slots] rows to [batch, slots × features]."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.table = self.add_weight("statistics", [rows, len(FEATURES)], initializer="zeros", trainable=False)

    def call(self, rows: tf.Tensor) -> tf.Tensor:
        return tf.reshape(read_rows(self.table, rows), [-1, rows.shape[1] * len(FEATURES)])
