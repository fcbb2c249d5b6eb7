"""TFRecords in column blocks: each tf.Example holds many rows, with each column as raw little-endian bytes."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from cctl_tf.dataset.manifest import Split
from cctl_tf.io import examples
from cctl_tf.io.parallel import map_ahead

# Columns with the same leading dimensions, as arrays or tensors.
Batch = dict[str, Any]

COLUMNS = {
    "ids": "<i4",  # [rows, cells]
    "numbers": "<f4",  # [rows, cells]
    "label": "<f4",  # [rows, labels], NaN where one was not observed
    "weight": "<f4",
    "source": "<i4",  # The number of a source row's source. Format 1 lacks it.
    "position": "<f4",  # A hash from 0 to 1, which gives the row's fold where there are no times.
    "user": "<i4",  # A hash of the user's id, known or not. Metrics group rows by it.
    "time": "<f8",
    "row": "<i8",  # Its place in the split before shuffling.
}
# What a model adds to each training row, in files of its own with one block for each shard.
ADDED_COLUMNS = {"encodings": "<f2", "offset": "<f4"}
TRAINING_COLUMNS = ("ids", "numbers", "label", "weight", "source", *ADDED_COLUMNS)
NO_USER = 0x9AE16A3B2F90404F % (2**63 - 1) % 2**31  # The `user` of a blank id.
_SHARD_ROWS = 2**17
_MOST_SHARDS = 128  # All are open at once while writing, and macOS allows a process 256 open files.


def shard_path(prefix: str, shard: int) -> str:
    return f"{prefix}-{shard:05}.tfrecord"


def take(batch: Batch, rows: Any) -> Batch:
    return {name: np.asarray(column)[rows] for name, column in batch.items()}


def concatenate(batches: Sequence[Batch]) -> Batch:
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def observed(batch: Batch, label: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """One label and the weights, each [rows], with both 0 where it was not observed."""
    values = batch["label"][:, label]
    missing = np.isnan(values)
    return np.where(missing, np.float32(0), values), np.where(missing, np.float32(0), batch["weight"])


def _block(batch: Batch, types: Mapping[str, str]) -> bytes:
    example = tf.train.Example()
    for name, dtype in types.items():
        example.features.feature[name].bytes_list.value.append(batch[name].astype(dtype, copy=False).tobytes())
    return example.SerializeToString(deterministic=True)


def write(prefix: str, batches: Iterable[Batch], rows: int, labels: int) -> Split:
    """Writes about `rows` rows. Every shard is an even sample of them."""
    shards = np.zeros(min(-(-rows // _SHARD_ROWS), _MOST_SHARDS) or 1, int)
    random, clicks, total, sums = np.random.default_rng(0), 0, 0.0, np.zeros((labels, 2))
    with contextlib.ExitStack() as stack:
        writers = [stack.enter_context(tf.io.TFRecordWriter(shard_path(prefix, n))) for n in range(len(shards))]
        for batch in batches:
            batch = batch | {"row": shards.sum() + np.arange(len(batch["label"]))}
            clicks += int(np.count_nonzero(batch["label"][:, 0] == 1))
            total += float(np.sum(batch["weight"], dtype=float))
            for label in range(labels):
                values, weight = observed(batch, label)
                sums[label] += np.sum(values * weight, dtype=float), np.sum(weight, dtype=float)
            blocks = np.array_split(random.permutation(len(batch["label"])), len(shards))
            for shard, block in zip(np.argsort(shards, kind="stable"), blocks, strict=True):
                writers[shard].write(_block({name: np.take(batch[name], block, axis=0) for name in COLUMNS}, COLUMNS))
                shards[shard] += len(block)
    rates = [float(weighted / weight) if weight else 0.0 for weighted, weight in sums]
    return Split(int(shards.sum()), clicks, rates, float(total / shards.sum()) if total else 1.0, shards.tolist())


def write_added(prefix: str, shard: int, batch: Batch) -> None:
    """Writes the ADDED_COLUMNS of a shard's rows."""
    with tf.io.TFRecordWriter(shard_path(prefix, shard)) as writer:
        writer.write(_block(batch, ADDED_COLUMNS))


def read_shard(paths: Sequence[Any], rows: Any, names: Iterable[str], widths: Mapping[str, int]) -> Batch:
    """Some columns as tensors, from a shard's file and, if there is a second path, that of its ADDED_COLUMNS."""
    batch = {}
    for path, types in zip(paths, (COLUMNS, ADDED_COLUMNS), strict=False):
        blocks = tf.data.TFRecordDataset(path, buffer_size=2**20).batch(2**20).get_single_element()
        wanted = {name: tf.io.FixedLenFeature([], tf.string, "") for name in names if name in types}
        for name, parts in tf.io.parse_example(blocks, wanted).items():
            cells = tf.io.decode_raw(tf.strings.reduce_join(parts), tf.as_dtype(np.dtype(types[name])))
            if name == "source":
                cells = tf.pad(cells, [[0, rows - tf.size(cells)]])
            batch[name] = tf.reshape(cells, [rows, widths[name]] if name in widths else [rows])
    return batch


@dataclasses.dataclass(frozen=True)
class Records:
    """The record files of one split.

    Attributes:
        shards: The rows in each file to read, from the first.
        widths: The cells in a row of each column that has several.
        added: The prefix of the files with the ADDED_COLUMNS, if those are to be read too.
    """

    prefix: str
    shards: list[int]
    widths: Mapping[str, int]
    added: str = ""

    def paths(self, shard: int) -> list[str]:
        return [shard_path(prefix, shard) for prefix in (self.prefix, self.added) if prefix]

    def read(self, shard: int) -> Batch:
        """One shard as arrays. It is an even sample of the split."""
        types = COLUMNS | ADDED_COLUMNS if self.added else COLUMNS
        if not (rows := self.shards[shard]):
            return {n: np.zeros([0, self.widths[n]] if n in self.widths else [0], dtype) for n, dtype in types.items()}
        with examples.blaming(f"{self.prefix}-*.tfrecord"):
            return {name: own.numpy() for name, own in read_shard(self.paths(shard), rows, types, self.widths).items()}

    def __iter__(self) -> Iterator[Batch]:
        return map_ahead(self.read, range(len(self.shards)))

    def sample(self, rows: int) -> Batch:
        """All rows, or an even sample of `rows`."""
        needed = int(np.searchsorted(np.cumsum(self.shards), rows)) + 1
        batch = concatenate(list(dataclasses.replace(self, shards=self.shards[:needed])))
        count = len(batch["label"])
        return batch if count <= rows else take(batch, np.random.default_rng(0).permutation(count)[:rows])
