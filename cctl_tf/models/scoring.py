"""Applying a function of records to any number of them."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from cctl_tf.dataset.records import Batch
from cctl_tf.features.columns import Columns

COLUMNS = ("ids", "numbers", "source")  # The record columns that scoring reads
_CHUNK_ROWS = 8192  # Bounds the memory of the activations, while spreading the cost of a call over many rows.


def in_chunks(function: Callable[[Batch], tf.Tensor], batch: Batch, columns: Sequence[str] = COLUMNS) -> np.ndarray:
    """Calls the function on some columns of a few rows at a time, and joins its results."""
    # An empty batch still gets one call, so that the result has the right shape.
    starts = range(0, max(len(batch["ids"]), 1), _CHUNK_ROWS)
    chunks = ({name: batch[name][start : start + _CHUNK_ROWS] for name in columns} for start in starts)
    return np.concatenate([function(chunk).numpy() for chunk in chunks])


def in_chunks_by_user(function: Callable[[Batch], tf.Tensor], batch: Batch, columns: Columns) -> np.ndarray:
    """As `in_chunks`, with each user's rows together, since the rows of a chunk share the work on a history."""
    if "user" not in columns.id_names:
        return in_chunks(function, batch)
    order = np.argsort(np.asarray(columns.read(batch, columns.id_names["user"]))[:, 0], kind="stable")
    results = in_chunks(function, {name: np.asarray(batch[name])[order] for name in COLUMNS})
    return results[np.argsort(order)]
