"""Record files as endless shuffled epochs, whole or shared out among workers.

Writing deals rows to shards at random and reading permutes each shard, which together shuffle the whole data.
The order is a function of the seed alone, so a position in it is just a count of rows.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from cctl_tf.dataset import records
from cctl_tf.dataset.records import Batch, Records

_COUNTERS_PER_EPOCH = 256  # Each shard of an epoch has a shuffle of its own, and each shard another in each epoch.
_PHILOX = 1  # TensorFlow's number for that generator. Naming one keeps the order the same on every device.


class Part(NamedTuple):
    """The rows from `start` to `stop` of a shard that has `rows` rows, with each file that holds columns of it."""

    paths: list[str]
    rows: int
    start: int
    stop: int


def parts_of(stored: Records) -> list[Part]:
    return [Part(stored.paths(shard), rows, 0, rows) for shard, rows in enumerate(stored.shards) if rows]


def share(parts: Sequence[Part], worker: int, workers: int) -> list[Part]:
    """Cuts the rows of whole shards into equal consecutive runs, and returns one worker's.

    Only a shard at either end of the run is shared with another worker.
    """
    total = sum(part.rows for part in parts)
    # These two count from the first row of the part at hand.
    start = total * worker // workers
    stop = total * (worker + 1) // workers
    worker_parts = []
    for part in parts:
        if start < part.rows and stop > 0:
            worker_parts.append(part._replace(start=max(start, 0), stop=min(stop, part.rows)))
        start -= part.rows
        stop -= part.rows
    return worker_parts


def shuffled(parts: Sequence[Part], widths: Mapping[str, int], seed: int, start: int, rows: int) -> tf.data.Dataset:
    """Returns chunks that hold at least the rows from `start` to `start + rows` of endless epochs.

    Each epoch takes the parts in a new order, and each chunk is one part with its rows shuffled anew.
    """
    epoch_rows = sum(part.stop - part.start for part in parts)
    epoch, skip = divmod(start, epoch_rows)
    reads = []  # The arguments of each call of `read`
    while rows > 0:
        for index in np.random.default_rng([seed, epoch]).permutation(len(parts)).tolist():
            size = parts[index].stop - parts[index].start
            if skip < size:
                reads.append((*parts[index], epoch * _COUNTERS_PER_EPOCH + index, skip))
                rows -= size - skip
            skip = max(skip - size, 0)
        epoch += 1

    def read(
        paths: tf.Tensor, size: tf.Tensor, first: tf.Tensor, stop: tf.Tensor, counter: tf.Tensor, skip: tf.Tensor
    ) -> Batch:
        batch = records.read_shard(tf.unstack(paths), size, records.TRAINING_COLUMNS, widths)
        key = tf.constant([seed], tf.uint64)
        counter = tf.cast([0, counter], tf.uint64)
        order = tf.raw_ops.StatelessShuffle(value=tf.range(first, stop), key=key, alg=_PHILOX, counter=counter)[skip:]
        return {name: tf.gather(column, order) for name, column in batch.items()}

    arguments = tuple(map(list, zip(*reads, strict=True)))
    return tf.data.Dataset.from_tensor_slices(arguments).map(tf.autograph.experimental.do_not_convert(read))
