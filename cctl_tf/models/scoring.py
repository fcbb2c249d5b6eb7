"""Applying a function of records to any number of them."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from cctl_tf.dataset.records import Batch
from cctl_tf.features.columns import Columns
from cctl_tf.io.parallel import map_ahead

COLUMNS = ("ids", "numbers", "source")  # The record columns that scoring reads
_CHUNK_ROWS = 8192  # Bounds the memory of the activations, while spreading the cost of a call over many rows.


def in_chunks(
    function: Callable[[Batch], tf.Tensor], batch: Batch, columns: Sequence[str] = COLUMNS, threaded: bool = False
) -> np.ndarray:
    """Calls the function on some columns of a few rows at a time, and joins its results.

    Args:
        threaded: Whether chunks may run side by side. Those then run outside the caller's `tf.device` and strategy.
    """
    # An empty batch still gets one call, so that the result has the right shape.
    starts = range(0, max(len(batch["ids"]), 1), _CHUNK_ROWS)
    chunks = ({name: batch[name][start : start + _CHUNK_ROWS] for name in columns} for start in starts)
    results = map_ahead(function, chunks) if threaded and len(starts) > 1 else map(function, chunks)
    return np.concatenate([result.numpy() for result in results])


def in_chunks_by_user(
    function: Callable[[Batch], tf.Tensor], batch: Batch, columns: Columns, threaded: bool = False
) -> np.ndarray:
    """As `in_chunks`, with each user's rows together, since the rows of a chunk share the work on a history."""
    if "user" not in columns.id_names:
        return in_chunks(function, batch, threaded=threaded)
    order = np.argsort(np.asarray(columns.read(batch, columns.id_names["user"]))[:, 0], kind="stable")
    results = in_chunks(function, {name: np.asarray(batch[name])[order] for name in COLUMNS}, threaded=threaded)
    return results[np.argsort(order)]
