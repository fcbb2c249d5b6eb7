"""TFRecords in column blocks: each tf.Example holds many rows, with each column as raw little-endian bytes.

Writing deals rows to shards at random and reading permutes each shard, which together shuffle the whole data.
The order is a function of the seed alone, so a position in it is just a count of rows.
"""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from cctl_tf.data.manifest import Split

# Columns with the same leading dimensions, as arrays or tensors.
Batch = dict[str, Any]

COLUMNS = {
    "ids": "<i4",
    "numbers": "<f4",
    "label": "<f4",
    "weight": "<f4",
    "position": "<f4",  # From 0 to 1, by time or by hash. It gives the row's fold.
    "user": "<i4",  # A hash of the user's id, known or not. Metrics group rows by it.
    "time": "<f8",
    "row": "<i8",  # Its place in the split before shuffling.
}
TRAINING_COLUMNS = ("ids", "numbers", "label", "weight", "position")
NO_USER = 0x9AE16A3B2F90404F % (2**63 - 1) % 2**31  # The `user` of a blank id.
_SHARD_ROWS = 2**17
_MAX_SHARDS = 256  # All are open at once while writing.


def shard_path(prefix: str, shard: int) -> str:
    return f"{prefix}-{shard:05}.tfrecord"


def take(batch: Batch, rows: Any) -> Batch:
    return {name: np.asarray(column)[rows] for name, column in batch.items()}


def concatenate(batches: Sequence[Batch]) -> Batch:
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def write(prefix: str, batches: Iterator[Batch], rows: int) -> Split:
    """Writes about `rows` rows. Every shard is an even sample of them."""
    shards = np.zeros(min(-(-rows // _SHARD_ROWS), _MAX_SHARDS) or 1, int)
    random, clicks, weighted_clicks, weights = np.random.default_rng(0), 0, 0.0, 0.0
    with contextlib.ExitStack() as stack:
        writers = [stack.enter_context(tf.io.TFRecordWriter(shard_path(prefix, n))) for n in range(len(shards))]
        for batch in batches:
            batch = batch | {"row": shards.sum() + np.arange(len(batch["label"]))}
            clicks += int(np.count_nonzero(batch["label"]))
            weighted_clicks += float(np.sum(batch["label"] * batch["weight"], dtype=float))
            weights += float(np.sum(batch["weight"], dtype=float))
            blocks = np.array_split(random.permutation(len(batch["label"])), len(shards))
            for shard, block in zip(np.argsort(shards, kind="stable"), blocks, strict=True):
                example = tf.train.Example()
                for name, dtype in COLUMNS.items():
                    column = np.take(batch[name], block, axis=0).astype(dtype, copy=False)
                    example.features.feature[name].bytes_list.value.append(column.tobytes())
                writers[shard].write(example.SerializeToString(deterministic=True))
                shards[shard] += len(block)
    rows = int(shards.sum())
    rate, mean_weight = (weighted_clicks / weights, weights / rows) if weights else (0.0, 1.0)
    return Split(rows, clicks, rate, mean_weight, shards.tolist())


def read_shard(path: str | tf.Tensor, widths: Mapping[str, int], names: Sequence[str] = tuple(COLUMNS)) -> Batch:
    blocks = (
        tf.data.TFRecordDataset(path, buffer_size=2**20).batch(2**20).reduce(tf.zeros([0], tf.string), lambda _, b: b)
    )
    parsed = tf.io.parse_example(blocks, {name: tf.io.FixedLenFeature([], tf.string) for name in names})
    flat = {
        name: tf.io.decode_raw(tf.strings.reduce_join(parsed[name]), tf.as_dtype(np.dtype(COLUMNS[name])))
        for name in names
    }
    rows = tf.size(flat["label"])
    return {name: tf.reshape(cells, [rows, widths[name]]) if name in widths else cells for name, cells in flat.items()}


def shuffled(prefix: str, split: Split, widths: Mapping[str, int], seed: int, start: int, rows: int) -> tf.data.Dataset:
    """Chunks that hold at least the rows from `start` to `start + rows` of endless passes, each in a new order."""
    first_pass, skip = divmod(start, split.rows)
    paths, seeds, skips = [], [], []
    passes = itertools.count(first_pass)
    while rows > 0:
        number = next(passes)
        for shard in np.random.default_rng([seed, number]).permutation(len(split.shards)).tolist():
            size = split.shards[shard]
            if skip < size:
                paths.append(shard_path(prefix, shard))
                seeds.append([seed, number * _MAX_SHARDS + shard])
                skips.append(skip)
                rows -= size - skip
            skip = max(skip - size, 0)

    def read(path: tf.Tensor, seed: tf.Tensor, skip: tf.Tensor) -> Batch:
        batch = read_shard(path, widths, TRAINING_COLUMNS)
        order = tf.raw_ops.StatelessShuffle(
            value=tf.range(tf.size(batch["label"])),
            key=tf.cast(seed[:1], tf.uint64),
            alg=1,
            counter=tf.cast([0, seed[1]], tf.uint64),
        )[skip:]
        return {name: tf.gather(column, order) for name, column in batch.items()}

    return tf.data.Dataset.from_tensor_slices((paths, np.array(seeds, np.int64), skips)).map(read)
