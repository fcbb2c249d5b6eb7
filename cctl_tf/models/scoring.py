"""Applying a function of records to any number of them."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from cctl_tf.dataset.records import Batch

COLUMNS = ("ids", "numbers", "source")  # The record columns that scoring reads
_CHUNK_ROWS = 8192  # Bounds the memory of the activations, while spreading the cost of a call over many rows.


def in_chunks(function: Callable[[Batch], tf.Tensor], batch: Batch, columns: Sequence[str] = COLUMNS) -> np.ndarray:
    """Calls the function on some columns of a few rows at a time, and joins its results."""
    # An empty batch still gets one call, so that the result has the right shape.
    starts = range(0, max(len(batch["ids"]), 1), _CHUNK_ROWS)
    chunks = ({name: batch[name][start : start + _CHUNK_ROWS] for name in columns} for start in starts)
    return np.concatenate([function(chunk).numpy() for chunk in chunks])
