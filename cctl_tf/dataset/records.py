"""TFRecords in column blocks: each tf.Example holds many rows, with each column as raw little-endian bytes."""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from cctl_tf.dataset.manifest import Split
from cctl_tf.io import examples
from cctl_tf.io.parallel import map_ahead
from cctl_tf.statistics import rows as statistics_rows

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
    "row": "<i8",  # Its index in the split before shuffling. Training rows in partitions have their staged `number`.
}
# What a model adds to each training row, in files of its own with one block for each shard.
ADDED_COLUMNS = {"encodings": "<f2", "offset": "<f4"}
TRAINING_COLUMNS = ("ids", "numbers", "label", "weight", "source", *ADDED_COLUMNS)
USER_CODES = 2**31  # A `user` is a fingerprint modulo this, so that it fits an int32.
_BLANK_FINGERPRINT = 0x9AE16A3B2F90404F % (2**63 - 1)  # What `tensors.fingerprint` gives for "".
NO_USER = _BLANK_FINGERPRINT % USER_CODES  # The `user` of a blank id.
_POSITION_BITS = 24  # A float32 holds this many exactly, so no position rounds up to 1.
_READ_BUFFER_BYTES = 2**20  # Few large reads suit an object store.
_ALL_BLOCKS = 2**20  # More blocks than any shard has, so that one batch holds them all.
_SHARD_ROWS = 2**17  # A shard is read and shuffled whole, so it should be small beside the memory.
_MOST_SHARDS = 128  # All are open at once while writing, and macOS allows a process 256 open files.


def shard_path(prefix: str, shard: int) -> str:
    return f"{prefix}-{shard:05}.tfrecord"


def positions(fold_keys: np.ndarray) -> np.ndarray:
    """Maps each row's unsigned 64-bit fold key to its `position`, which is uniform in [0, 1). Both are [rows]."""
    return (fold_keys >> np.uint64(64 - _POSITION_BITS)) / 2**_POSITION_BITS


def take(batch: Batch, rows: Any) -> Batch:
    return {name: np.asarray(column)[rows] for name, column in batch.items()}


def concatenate(batches: Sequence[Batch]) -> Batch:
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def observed(batch: Batch, label: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Returns one label and the weights, each [rows]. Both are 0 where the label was not observed."""
    return statistics_rows.observed(batch["label"][:, label], batch["weight"])


def _block(batch: Batch, types: Mapping[str, str]) -> bytes:
    """Serializes some rows as one tf.Example, with the columns and dtypes in `types`."""
    example = tf.train.Example()
    for name, dtype in types.items():
        example.features.feature[name].bytes_list.value.append(batch[name].astype(dtype, copy=False).tobytes())
    return example.SerializeToString(deterministic=True)


class Totals(NamedTuple):
    """Of some rows that were written.

    Attributes:
        shards: The rows in each record file, by its number.
        click_weights, observed_weights: For each label, the weight of its clicks, and of the rows that have it.
    """

    shards: dict[int, int]
    clicks: int
    weight: float
    click_weights: np.ndarray
    observed_weights: np.ndarray


def deal_shards(partition_rows: Sequence[int]) -> list[list[int]]:
    """From each partition's rows to its record files' numbers. They take turns, so the first files are of many."""
    counts = [min(math.ceil(rows / _SHARD_ROWS), _MOST_SHARDS) for rows in partition_rows]
    counts[0] = counts[0] if any(counts) else 1
    shards: list[list[int]] = [[] for _ in counts]
    turns = (partition for turn in range(max(counts)) for partition, count in enumerate(counts) if turn < count)
    for number, partition in enumerate(turns):
        shards[partition].append(number)
    return shards


def write(prefix: str, batches: Iterable[Batch], shards: Sequence[int], labels: int) -> Totals:
    """Deals each batch at random among the record files with these numbers, so each is a uniform sample of the rows."""
    shard_rows = np.zeros(len(shards), int)
    random = np.random.default_rng(0)
    clicks = 0
    total_weight = 0.0
    click_weights = np.zeros(labels)
    observed_weights = np.zeros(labels)
    with contextlib.ExitStack() as stack:
        writers = [stack.enter_context(tf.io.TFRecordWriter(shard_path(prefix, shard))) for shard in shards]
        for batch in batches:
            batch_rows = len(batch["label"])
            batch = {"row": shard_rows.sum() + np.arange(batch_rows)} | batch
            clicks += int(np.count_nonzero(batch["label"][:, 0] == 1))
            total_weight += float(np.sum(batch["weight"], dtype=float))
            for label in range(labels):
                values, weights = observed(batch, label)
                click_weights[label] += np.sum(values * weights, dtype=float)
                observed_weights[label] += np.sum(weights, dtype=float)
            blocks = np.array_split(random.permutation(batch_rows), len(shards))
            emptiest_first = np.argsort(shard_rows, kind="stable")  # The first blocks may be a row longer.
            for shard, block in zip(emptiest_first, blocks, strict=True):
                writers[shard].write(_block({name: np.take(batch[name], block, axis=0) for name in COLUMNS}, COLUMNS))
                shard_rows[shard] += len(block)
    rows_by_shard = dict(zip(shards, shard_rows.tolist(), strict=True))
    return Totals(rows_by_shard, clicks, total_weight, click_weights, observed_weights)


def split_of(partitions: Sequence[Totals]) -> Split:
    """Adds up what each partition has written."""
    shards = sorted(
        (shard, rows, partition) for partition, totals in enumerate(partitions) for shard, rows in totals.shards.items()
    )
    shard_rows = [rows for _, rows, _ in shards]
    click_weights = np.sum([totals.click_weights for totals in partitions], axis=0)
    observed_weights = np.sum([totals.observed_weights for totals in partitions], axis=0)
    rates = [
        float(clicked / weight) if weight else 0.0
        for clicked, weight in zip(click_weights, observed_weights, strict=True)
    ]
    weight = sum(totals.weight for totals in partitions)
    return Split(
        rows=sum(shard_rows),
        clicks=sum(totals.clicks for totals in partitions),
        rates=rates,
        mean_weight=weight / sum(shard_rows) if weight else 1.0,
        shards=shard_rows,
        partitions=[partition for *_, partition in shards] if len(partitions) > 1 else [],
    )


def write_added(prefix: str, shard: int, batch: Batch) -> None:
    """Writes the ADDED_COLUMNS of a shard's rows."""
    with tf.io.TFRecordWriter(shard_path(prefix, shard)) as writer:
        writer.write(_block(batch, ADDED_COLUMNS))


def read_shard(paths: Sequence[Any], rows: Any, names: Iterable[str], widths: Mapping[str, int]) -> Batch:
    """Reads the named columns as tensors, from a shard's file and, given a second path, that of its ADDED_COLUMNS."""
    batch = {}
    for path, types in zip(paths, (COLUMNS, ADDED_COLUMNS), strict=False):
        blocks = tf.data.TFRecordDataset(path, buffer_size=_READ_BUFFER_BYTES).batch(_ALL_BLOCKS).get_single_element()
        wanted = {name: tf.io.FixedLenFeature([], tf.string, "") for name in names if name in types}
        for name, parts in tf.io.parse_example(blocks, wanted).items():
            cells = tf.io.decode_raw(tf.strings.reduce_join(parts), tf.as_dtype(np.dtype(types[name])))
            if name == "source":  # Format 1 lacks the column, and has only source 0.
                cells = tf.pad(cells, [[0, rows - tf.size(cells)]])
            batch[name] = tf.reshape(cells, [rows, widths[name]] if name in widths else [rows])
    return batch


@dataclasses.dataclass(frozen=True)
class Records:
    """The record files of one split.

    Attributes:
        numbers: Of the files to read. A `shard` is an index into these.
        shards: The rows in each of them, or in only the first few.
        widths: The cells in a row of each column that has several.
        added: The prefix of the files with the ADDED_COLUMNS, if those are to be read too.
    """

    prefix: str
    numbers: Sequence[int]
    shards: list[int]
    widths: Mapping[str, int]
    added: str = ""

    def paths(self, shard: int) -> list[str]:
        return [shard_path(prefix, self.numbers[shard]) for prefix in (self.prefix, self.added) if prefix]

    def read(self, shard: int) -> Batch:
        """Reads one shard as arrays. It is a uniform sample of the split, or of one of its partitions."""
        types = COLUMNS | ADDED_COLUMNS if self.added else COLUMNS
        rows = self.shards[shard]
        if not rows:
            shapes = {name: [0, width] for name, width in self.widths.items()}
            return {name: np.zeros(shapes.get(name, [0]), dtype) for name, dtype in types.items()}
        with examples.blaming(f"{self.prefix}-*.tfrecord"):
            batch = read_shard(self.paths(shard), rows, types, self.widths)
            return {name: column.numpy() for name, column in batch.items()}

    def __iter__(self) -> Iterator[Batch]:
        return map_ahead(self.read, range(len(self.shards)))

    def sample(self, rows: int) -> Batch:
        """Returns a uniform sample of `rows` rows, or all of them if there are no more."""
        shards_needed = int(np.searchsorted(np.cumsum(self.shards), rows)) + 1
        batch = concatenate(list(dataclasses.replace(self, shards=self.shards[:shards_needed])))
        count = len(batch["label"])
        return batch if count <= rows else take(batch, np.random.default_rng(0).permutation(count)[:rows])
