"""Record files as endless shuffled epochs, whole or shared out among workers.

Writing deals rows to shards at random and reading permutes each shard, which together shuffle the whole data.
The order is a function of the seed alone, so a position in it is just a count of rows.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from cctl_tf.dataset import records
from cctl_tf.dataset.records import Batch, Records

_COUNTERS_PER_EPOCH = 256  # Each shard of each epoch has a shuffle of its own. No format has more shards than this.


class Part(NamedTuple):
    """The rows from `start` to `stop` of a shard that has `rows` rows, with each file that holds columns of it."""

    paths: list[str]
    rows: int
    start: int
    stop: int


def parts_of(stored: Records) -> list[Part]:
    return [Part(stored.paths(shard), rows, 0, rows) for shard, rows in enumerate(stored.shards) if rows]


def share(parts: Sequence[Part], worker: int, workers: int) -> list[Part]:
    """One of several equal runs of the rows of whole shards. Only a shard at either end is another worker's too."""
    total, found = sum(part.rows for part in parts), []
    start, stop = total * worker // workers, total * (worker + 1) // workers
    for part in parts:
        if start < part.rows and stop > 0:
            found.append(part._replace(start=max(start, 0), stop=min(stop, part.rows)))
        start, stop = start - part.rows, stop - part.rows
    return found


def shuffled(parts: Sequence[Part], widths: Mapping[str, int], seed: int, start: int, rows: int) -> tf.data.Dataset:
    """Chunks that hold at least the rows from `start` to `start + rows` of endless epochs, each in a new order."""
    first_epoch, skip = divmod(start, sum(part.stop - part.start for part in parts))
    reads, epochs = [], itertools.count(first_epoch)
    while rows > 0:
        epoch = next(epochs)
        for number in np.random.default_rng([seed, epoch]).permutation(len(parts)).tolist():
            size = parts[number].stop - parts[number].start
            if skip < size:
                reads.append((*parts[number], epoch * _COUNTERS_PER_EPOCH + number, skip))
                rows -= size - skip
            skip = max(skip - size, 0)

    def read(
        paths: tf.Tensor, size: tf.Tensor, first: tf.Tensor, stop: tf.Tensor, counter: tf.Tensor, skip: tf.Tensor
    ) -> Batch:
        batch = records.read_shard(tf.unstack(paths), size, records.TRAINING_COLUMNS, widths)
        key, counter = tf.constant([seed], tf.uint64), tf.cast([0, counter], tf.uint64)
        order = tf.raw_ops.StatelessShuffle(value=tf.range(first, stop), key=key, alg=1, counter=counter)[skip:]
        return {name: tf.gather(column, order) for name, column in batch.items()}

    columns = tuple(map(list, zip(*reads, strict=True)))
    return tf.data.Dataset.from_tensor_slices(columns).map(tf.autograph.experimental.do_not_convert(read))
