"""Reading and writing a few rows of a table, which may be mirrored on replicas or sharded over servers."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

# A whole table is moved a chunk at a time, so that it is never held twice, or sent to a server as one message.
CHUNK_ROWS = 2**20
_CHUNK_CELLS = 2**25  # 128 MiB of float32, which bounds the chunks of a wide table.


def _is_sharded(table: Any) -> bool:
    return hasattr(table, "variables")


def is_mirrored(table: Any) -> bool:
    """Whether each replica has a copy of its own. On a parameter server they all share one."""
    return isinstance(table, tf.distribute.DistributedValues)


def copies(table: Any) -> list[Any]:
    """Returns each replica's copy of a mirrored table, or else the table alone."""
    return list(table.values) if is_mirrored(table) else [table]


def chunk_rows(shape: Sequence[int]) -> int:
    """Returns how many rows make one chunk of a table of this shape."""
    return min(CHUNK_ROWS, _CHUNK_CELLS // max(math.prod(shape[1:]), 1))


def chunks(shape: Sequence[int]) -> Iterator[tf.Tensor]:
    """Yields the row indexes of each chunk of a table of this shape."""
    size = chunk_rows(shape)
    return (tf.range(start, min(start + size, shape[0])) for start in range(0, shape[0], size))


def read_rows(table: Any, rows: tf.Tensor) -> tf.Tensor:
    """`table[rows]`, from [...] to [..., width]. The stock lookup would read the whole of a mirrored table."""
    if _is_sharded(table) or table.trainable:
        return tf.nn.embedding_lookup(table, rows)
    values = tf.raw_ops.ResourceGather(resource=table.handle, indices=rows, dtype=table.dtype)
    return tf.ensure_shape(values, rows.shape + table.shape[1:])


def write_rows(table: Any, rows: tf.Tensor, values: tf.Tensor) -> None:
    """`table[rows] = values`, for rows [n] and values [n, width], in this replica's copy of the table."""
    _scatter(tf.raw_ops.ResourceScatterUpdate, table, rows, values)


def add_to_rows(table: Any, rows: tf.Tensor, values: tf.Tensor) -> None:
    """`table[rows] += values`, in place, so that on a parameter server it keeps what other workers have just added."""
    _scatter(tf.raw_ops.ResourceScatterAdd, table, rows, values)


def scale_rows(table: Any, rows: tf.Tensor, factors: tf.Tensor) -> None:
    """`table[rows] *= factors`, in place. The shapes are as for `write_rows`."""
    _scatter(tf.raw_ops.ResourceScatterMul, table, rows, factors)


def _scatter(operation: Callable[..., Any], table: Any, rows: tf.Tensor, values: tf.Tensor) -> None:
    """Runs a scatter op on each shard of a table, with the rows that lie in that shard."""
    shards = table.variables if _is_sharded(table) else [table]
    first_row = 0
    for shard in shards:
        shard_rows = rows
        shard_values = values
        if len(shards) > 1:
            inside = tf.where((rows >= first_row) & (rows < first_row + shard.shape[0]))[:, 0]
            shard_rows = tf.gather(rows, inside) - first_row
            shard_values = tf.gather(values, inside)
        operation(resource=shard.handle, indices=shard_rows, updates=shard_values)
        first_row += shard.shape[0]


def fill_rows(table: Any, rows: Any, values: Any) -> None:
    """Does `write_rows` in every replica's copy. Call it from outside the replicas."""
    for copy in copies(table):
        write_rows(copy, tf.cast(rows, tf.int32), tf.cast(values, table.dtype))


def assign(variable: tf.Variable, value: tf.Tensor) -> None:
    """Sets this replica's copy of a variable."""
    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)
