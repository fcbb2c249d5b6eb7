"""Rows straight from tf.Example, for training with no preparing pass."""

import dataclasses
import functools
import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from cctl_tf import files
from cctl_tf.dataset import opening, prefixes, records, sketch
from cctl_tf.dataset.events import GROUP, Folding, Identity
from cctl_tf.dataset.manifest import Manifest
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.dataset.records import NO_USER, Batch, take
from cctl_tf.dataset.stream_outcomes import OutcomeReader
from cctl_tf.errors import UserError
from cctl_tf.features import tensors
from cctl_tf.features.base import staged_name
from cctl_tf.features.columns import Columns, from_examples
from cctl_tf.features.encoder import Encoder
from cctl_tf.io import examples, sql, times
from cctl_tf.io.parallel import map_ahead
from cctl_tf.settings import Logs
from cctl_tf.spec import SOURCE, TARGET, Thresholds, fold_name

CHUNK_ROWS = 8192  # The unit in which rows are encoded, and in which a resumed job finds its position.
_BLOCK_ROWS = 512  # The rows that are taken from one file before the next has its turn.
_OPEN_FILES = 16  # The untimed files that are read side by side, so that a chunk mixes their rows.
_SIZE_SAMPLE = 2000  # Enough records to know their mean size.
_COUNTING_BATCH = 4096  # Counting records one at a time would be slow.
_RECORD_FRAMING_BYTES = 16  # A TFRecord's length and its two checksums.


@dataclasses.dataclass(frozen=True)
class Stream:
    """The files of the target, or of one source.

    Attributes:
        rows: An estimate of their rows, from their sizes.
        names: The key in their examples of each feature that they have.
        labels, weight, time, group: The key and the type of each, or None where they lack it.
        thresholds: For each label, the least rating that counts as a click; None where it is logged as 0 or 1.
        prefix: What goes before the ids that this source shares with no other.
        source: The source's number.
        delay: The seconds that are added to its times, as they were to those of its sample.
    """

    files: list[str]
    rows: int
    names: dict[str, str]
    labels: list[list[str] | None]
    weight: list[str] | None
    time: list[str] | None
    thresholds: Thresholds
    prefix: str = ""
    source: int = 0
    group: list[str] | None = None
    delay: float = 0.0


def describe(
    logs: Logs, manifest: Manifest, learnt: Collection[str], rounded_up: Mapping[int, float]
) -> dict[str, list[dict[str, Any]]]:
    """Returns each domain's streams, in the form that the manifest stores. `rounded_up` is as in `Staged`."""
    streams: dict[str, list[dict[str, Any]]] = {}
    for domain, specs in ((TARGET, [logs.target]), (SOURCE, logs.source_specs)):
        for number, spec in enumerate(specs):
            paths = opening.new_files(spec, learnt, may_be_absent=True)
            paths = [path for path in paths if files.gfile.stat(path).length]
            if not paths:
                continue
            columns = manifest.columns[domain]
            if domain == TARGET:
                stream = _describe(paths, logs, columns, {}, manifest.thresholds[TARGET])
            else:
                stream = _describe(paths, logs, columns, logs.renames(), manifest.thresholds[str(number)])
                prefix = manifest.source_names.prefix(number, logs)
                delay = rounded_up.get(number, 0) + manifest.clock_offsets[number]
                stream = dataclasses.replace(stream, source=number, prefix=prefix, delay=delay)
            streams.setdefault(domain, []).append(dataclasses.asdict(stream))
    return streams


def _describe(
    paths: list[str], logs: Logs, columns: Columns, renames: dict[str, list[str]], thresholds: Thresholds
) -> Stream:
    """Finds the key and the type that each column has in a sample of the files' examples."""
    types: dict[str, str] = {}
    sampled_paths = opening.stream_sample(paths, logs)
    for path in sampled_paths:
        types |= examples.feature_types(path, logs.wanted_names(), opening.STREAM_SAMPLE_ROWS // len(sampled_paths))
    key_by_folded_name = {fold_name(key): key for key in types}

    def key_of(name: str) -> str | None:
        for alias in renames.get(fold_name(name), [name]):
            if key := key_by_folded_name.get(fold_name(alias)):
                return key
        return None

    def key_and_type(name: str) -> list[str] | None:
        key = key_of(name)
        return [key, types[key]] if key else None

    def numeric_key_and_type(name: str, role: str) -> list[str] | None:
        key = key_of(name)
        if key and types[key] == "string":
            raise UserError(f"{paths[0]}, column {key!r}: --stream needs the {role} as an int64 or float feature")
        return key_and_type(name)

    time = numeric_key_and_type(logs.time, "time")
    if time:
        _check_epoch_times(paths, time, logs.reading.time_format)
    keys_by_name = {feature.name: key_of(feature.name) for feature in columns}
    return Stream(
        files=[path if files.is_remote(path) else os.path.abspath(path) for path in paths],
        rows=_estimate_rows(paths),
        names={name: key for name, key in keys_by_name.items() if key},
        labels=[numeric_key_and_type(label, "label") for label in logs.task().labels],
        weight=numeric_key_and_type(logs.weight, "weight"),
        time=time,
        thresholds=thresholds,
        group=key_and_type(logs.group),
    )


def _check_epoch_times(paths: list[str], time: list[str], time_format: str) -> None:
    """Refuses times such as 20260101, which a stream would take for seconds."""
    with examples.blaming(paths[0]):
        first_example = next(iter(examples.records(paths, paths[0]).batch(1)))
        first_time = float(_number(first_example, time)[0])
    if time_format not in ("", times.PLAIN_NUMBERS) or times.is_spelt(first_time):
        raise UserError(f"{paths[0]}, column {time[0]!r}: --stream needs epoch times, not spelt dates")


def _estimate_rows(paths: list[str]) -> int:
    """Divides the files' bytes by the mean bytes of a row in the largest."""
    sizes = [files.gfile.stat(path).length for path in paths]
    largest = paths[sizes.index(max(sizes))]
    with examples.blaming(largest):
        serialized = examples.records([largest], largest)
        if examples.is_gzipped(largest):  # Record sizes say nothing of a compressed file, so its rows are counted.
            count = int(serialized.batch(_COUNTING_BATCH).reduce(0, lambda total, batch: total + tf.size(batch)))
            row_bytes = max(sizes) / max(count, 1)
        else:
            head = list(serialized.take(_SIZE_SAMPLE).as_numpy_iterator())
            row_bytes = _RECORD_FRAMING_BYTES + sum(map(len, head)) / len(head)
    return max(round(sum(sizes) / row_bytes), 1)


def _number(serialized: tf.Tensor, feature: list[str] | None) -> tf.Tensor:
    """Parses one feature, given as its key and type, to float64 [batch], with NaN where it is missing."""
    if not feature:
        return tf.fill(tf.shape(serialized), tf.constant(float("nan"), tf.float64))
    name, dtype = feature
    return tensors.as_numbers(tensors.parse_examples(serialized, {name: dtype})[name], 1, tf.float64)[:, 0]


def of_domain(manifest: Manifest, domain: str) -> list[Stream]:
    return [Stream(**stored) for stored in manifest.streams.get(domain, [])]


def chunks(data: Prepared, domain: str, stream: Stream, first: int = 0) -> Iterator[Batch]:
    """Yields a stream's rows as records with their `compared_cells`, CHUNK_ROWS at a time from chunk `first` on.

    Source rows that are not earlier than the held-out rows are left out.

    Raises:
        UserError: A row has a bad label, weight or time. The message names its file and row.
    """
    manifest = data.manifest
    encode = tf.function(functools.partial(_encode, stream, manifest, domain, data.encoder(domain)), autograph=False)
    encode = encode.get_concrete_function(tf.TensorSpec([None], tf.string))

    def read(reader: OutcomeReader, chunk: tuple[tf.Tensor, tf.Tensor, tf.Tensor]) -> Batch:
        serialized, file, row = chunk
        batch = {name: column.numpy() for name, column in encode(serialized).items()}
        outcomes = reader.read(batch["label"], batch["weight"], batch["time"])
        for message, is_bad in outcomes.faults.items():
            if is_bad.any():
                index = int(is_bad.argmax())
                raise UserError(f"{stream.files[int(file[index])]}, row {int(row[index]) + 1}, {message}")
        fold_keys = _fold_keys(batch, manifest.links.folding[domain], file.numpy(), row.numpy())
        batch |= {
            "label": outcomes.labels,
            "time": outcomes.times + stream.delay,
            "position": records.positions(fold_keys),
            "source": np.full(len(fold_keys), stream.source),
            "user": np.full(len(fold_keys), NO_USER),
        }
        if domain == SOURCE and stream.time:
            return take(batch, batch["time"] < manifest.source_cut)
        return batch

    blamed = f"{stream.files[0]} or a later file" if len(stream.files) > 1 else stream.files[0]
    with sql.Database() as db, examples.blaming(blamed):
        reader = OutcomeReader(db, manifest.task, stream.thresholds, bool(stream.labels[0]), bool(stream.time))
        remaining = _serialized(stream).skip(first).with_options(examples.plain_options())
        yield from map_ahead(functools.partial(read, reader), remaining)


def _serialized(stream: Stream) -> tf.data.Dataset:
    """Chunks of examples, with each one's file and row.

    With times, files are read one after another. Without, several are read side by side, which mixes them.
    """

    @tf.autograph.experimental.do_not_convert
    def read(file: tf.Tensor, path: tf.Tensor) -> tf.data.Dataset:
        def numbered(block: tf.Tensor, serialized: tf.Tensor) -> tuple[tf.Tensor, ...]:
            rows = block * _BLOCK_ROWS + tf.range(tf.size(serialized, tf.int64))
            return serialized, tf.fill(tf.shape(rows), file), rows

        return examples.records(path, stream.files[0]).batch(_BLOCK_ROWS).enumerate().map(numbered)

    paths = tf.data.Dataset.from_tensor_slices(stream.files).enumerate()
    return paths.interleave(read, cycle_length=1 if stream.time else _OPEN_FILES).rebatch(CHUNK_ROWS)


def compared_cells(raw: Mapping[str, tf.Tensor], group: tf.Tensor | None, encoder: Encoder) -> Batch:
    """Returns a hash of each cell, [batch], under the name that an `Identity` has for its column."""
    columns = {staged_name(name): cells for name, cells in raw.items()}
    if group is not None:
        columns[GROUP] = group
    hashes = {}
    for name, cells in columns.items():
        if cells.dtype == tf.string:
            hashes[name] = tensors.fingerprint(encoder.tidy(cells))
        else:
            numbers = tf.where(tf.math.is_nan(cells), float("inf"), cells)  # NaN has many spellings in bits.
            hashes[name] = tf.bitcast(tf.fingerprint(numbers), tf.int64)
    return hashes


def keys(batch: Batch, identity: Identity) -> np.ndarray:
    """Combines those of the `compared_cells` that an identity compares into one hash for each row, [rows]."""
    return sketch.mix(np.zeros(1), [batch[name] for name in identity.columns])


def _fold_keys(batch: Batch, folding: Folding, file: np.ndarray, row: np.ndarray) -> np.ndarray:
    """Returns a 64-bit hash of each row, [rows], which is equal for rows that must stay in one fold."""
    hashes = keys(batch, folding.identity) if folding.identity else sketch.mix(np.ones(1), [file, row])
    if folding.by_group and GROUP in batch:
        is_blank = batch[GROUP] % records.USER_CODES == NO_USER
        hashes = np.where(is_blank, hashes, sketch.mix(np.zeros(1), [batch[GROUP]]))
    return hashes


def _groups(stream: Stream, manifest: Manifest, serialized: tf.Tensor) -> tf.Tensor | None:
    """Each example's --group as text, [batch]. It is blank where the stream lacks it, and None without the flag."""
    if not stream.group:
        return tf.fill(tf.shape(serialized), "") if manifest.task.group else None
    key, dtype = stream.group
    cells = tensors.parse_examples(serialized, {key: dtype})[key]
    return tensors.join_rows(cells.with_values(tensors.as_text(cells.values)), manifest.list_separator)


def _encode(stream: Stream, manifest: Manifest, domain: str, encoder: Encoder, serialized: tf.Tensor) -> Batch:
    """Returns the features as records have them, the `compared_cells`, and the labels, weights and times as logged."""
    features = manifest.columns[domain].features
    separator = manifest.list_separator
    raw = from_examples(serialized, features, separator, stream.names)
    compared = compared_cells(raw, _groups(stream, manifest, serialized), encoder)
    for feature in features:
        if stream.prefix and manifest.source_names.has_prefix(feature):
            raw[feature.name] = prefixes.add_in_tensorflow(raw[feature.name], feature, stream.prefix, separator)
    logged = {
        "label": tf.stack([_number(serialized, label) for label in stream.labels], axis=1),
        "weight": _number(serialized, stream.weight) if stream.weight else tf.ones_like(serialized, tf.float64),
        "time": _number(serialized, stream.time),
    }
    return encoder(raw) | compared | logged
