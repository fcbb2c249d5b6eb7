"""Rows straight from tf.Example, for training with no preparing pass."""

import dataclasses
import functools
import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from cctl_tf import files
from cctl_tf.dataset import opening, sketch
from cctl_tf.dataset.events import GROUP, Folding, Identity
from cctl_tf.dataset.manifest import Manifest
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.dataset.records import NO_USER, Batch, take
from cctl_tf.errors import UserError
from cctl_tf.features import tensors
from cctl_tf.features.base import staged_name
from cctl_tf.features.columns import Columns, from_examples
from cctl_tf.features.encoder import Encoder
from cctl_tf.io import examples, times
from cctl_tf.io.parallel import map_ahead
from cctl_tf.settings import Logs
from cctl_tf.spec import SOURCE, TARGET, Thresholds, fold_name

CHUNK_ROWS = 8192
_BLOCK_ROWS = 512
_OPEN_FILES = 16
_SIZE_SAMPLE = 2000


@dataclasses.dataclass(frozen=True)
class Stream:
    """The files of the target, or of one source.

    Attributes:
        rows: As many as their sizes suggest.
        names: The key in their examples of each feature that they have.
        labels, weight, time, group: The key and the type of each, or None where they lack it.
        prefix: What goes before ids that are the source's own.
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
    """Each domain's streams, in the form that is stored. `rounded_up` is as in `Staged`."""
    found: dict[str, list[dict[str, Any]]] = {}
    for domain, specs in ((TARGET, [logs.target]), (SOURCE, logs.source_specs)):
        for number, spec in enumerate(specs):
            if paths := [path for path in opening.new_files(spec, learnt, True) if files.gfile.stat(path).length]:
                thresholds = manifest.thresholds[str(number) if domain == SOURCE else TARGET]
                renames = logs.renames() if domain == SOURCE else {}
                stream = _describe(paths, logs, manifest.columns[domain], renames, thresholds)
                if domain == SOURCE:
                    prefix = manifest.source_names.prefix(number, logs)
                    delay = rounded_up.get(number, 0) + manifest.clock_offsets[number]
                    stream = dataclasses.replace(stream, source=number, prefix=prefix, delay=delay)
                found.setdefault(domain, []).append(dataclasses.asdict(stream))
    return found


def _describe(
    paths: list[str], logs: Logs, columns: Columns, renames: dict[str, list[str]], thresholds: Thresholds
) -> Stream:
    types, wanted = dict[str, str](), logs.wanted_names()
    for path in (sample := opening.stream_sample(paths, logs)):
        types |= examples.feature_types(path, wanted, opening.STREAM_SAMPLE_ROWS // len(sample))
    spelt = {fold_name(name): name for name in types}

    def key(name: str) -> str | None:
        return next(filter(None, (spelt.get(fold_name(one)) for one in renames.get(fold_name(name), [name]))), None)

    def number(name: str, role: str) -> list[str] | None:
        if (found := key(name)) and types[found] == "string":
            raise UserError(f"{paths[0]}, column {found!r}: --stream needs the {role} as an int64 or float feature")
        return [found, types[found]] if found else None

    if time := number(logs.time, "time"):
        with examples.blaming(paths[0]):
            first = _number(next(iter(examples.records(paths, paths[0]).batch(1))), time)[0]
        if logs.reading.time_format not in ("", times.PLAIN_NUMBERS) or times.is_spelt(float(first)):
            raise UserError(f"{paths[0]}, column {time[0]!r}: --stream needs epoch times, not spelt dates")
    return Stream(
        [path if files.is_remote(path) else os.path.abspath(path) for path in paths],
        _estimate_rows(paths),
        {feature.name: found for feature in columns if (found := key(feature.name))},
        [number(label, "label") for label in logs.task().labels],
        number(logs.weight, "weight"),
        time,
        thresholds,
        group=[group, types[group]] if (group := key(logs.group)) else None,
    )


def _estimate_rows(paths: list[str]) -> int:
    sizes = [files.gfile.stat(path).length for path in paths]
    largest = paths[sizes.index(max(sizes))]
    with examples.blaming(largest):
        if examples.is_gzipped(largest):  # Record sizes say nothing of a compressed file, so one is counted.
            count = int(examples.records([largest], largest).batch(4096).reduce(0, lambda n, b: n + tf.size(b)))
            row_bytes = max(sizes) / max(count, 1)
        else:
            head = list(examples.records([largest], largest).take(_SIZE_SAMPLE).as_numpy_iterator())
            row_bytes = 16 + sum(map(len, head)) / len(head)
    return max(round(sum(sizes) / row_bytes), 1)


def _number(serialized: tf.Tensor, feature: list[str] | None) -> tf.Tensor:
    """One feature as float64, [batch], with NaN where it is missing."""
    if not feature:
        return tf.fill(tf.shape(serialized), tf.constant(float("nan"), tf.float64))
    name, dtype = feature
    return tensors.as_numbers(tensors.parse_examples(serialized, {name: dtype})[name], 1, tf.float64)[:, 0]


def of_domain(manifest: Manifest, domain: str) -> list[Stream]:
    return [Stream(**stored) for stored in manifest.streams.get(domain, [])]


def chunks(data: Prepared, domain: str, stream: Stream, first: int = 0) -> Iterator[Batch]:
    """A stream's rows as records with their `compared_cells`, CHUNK_ROWS at a time from chunk `first` on.

    Source rows that are too late are left out.
    """
    manifest = data.manifest
    encode = tf.function(functools.partial(_encode, stream, manifest, domain, data.encoder(domain)), autograph=False)
    encode = encode.get_concrete_function(tf.TensorSpec([None], tf.string))

    def read(chunk: tuple[tf.Tensor, tf.Tensor, tf.Tensor]) -> Batch:
        serialized, file, row = chunk
        batch = {name: column.numpy() for name, column in encode(serialized).items()}
        for problem, is_bad in _problems(batch, stream, manifest).items():
            if is_bad.any():
                place = int(is_bad.argmax())
                raise UserError(f"{stream.files[int(file[place])]}, row {int(row[place]) + 1}, {problem}")
        clicked = batch["label"] >= [1 if threshold is None else threshold for threshold in stream.thresholds]
        batch |= {
            "label": np.where(np.isnan(batch["label"]), np.nan, clicked),
            "position": _positions(batch, manifest.links.folding[domain], file.numpy(), row.numpy()),
            "source": np.full(len(clicked), stream.source),
            "user": np.full(len(clicked), NO_USER),
        }
        return take(batch, batch["time"] < manifest.source_cut) if domain == SOURCE and stream.time else batch

    with examples.blaming(stream.files[0] + " or a later file" * (len(stream.files) > 1)):
        yield from map_ahead(read, _serialized(stream).skip(first).with_options(examples.plain_options()))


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


def _problems(batch: Batch, stream: Stream, manifest: Manifest) -> dict[str, np.ndarray]:
    """Which rows have each, [rows]. Labels after the first may be missing, and a source may lack any altogether."""
    found, task = {}, manifest.task
    for number, (name, values) in enumerate(zip(task.labels, batch["label"].T, strict=True)):
        readable = np.isin(values, (0, 1)) if stream.thresholds[number] is None else np.isfinite(values)
        if number or not stream.labels[number]:
            readable |= np.isnan(values)
        found[f"column {name!r}: the label is missing or of a third value"] = ~readable
    found[f"column {task.weight!r}: the weight is missing or negative"] = ~(batch["weight"] >= 0)
    found[f"column {task.time!r}: the time is missing"] = np.isnan(batch["time"]) & bool(stream.time)
    return found


def compared_cells(raw: Mapping[str, tf.Tensor], group: tf.Tensor | None, encoder: Encoder) -> Batch:
    """A hash of each cell, [batch], under the name that an `Identity` has for its column."""
    named = {staged_name(name): cells for name, cells in raw.items()} | ({} if group is None else {GROUP: group})
    hashes = {}
    for name, cells in named.items():
        if cells.dtype == tf.string:
            hashes[name] = tensors.fingerprint(encoder.tidy(cells))
        else:
            numbers = tf.where(tf.math.is_nan(cells), float("inf"), cells)  # NaN has many spellings in bits.
            hashes[name] = tf.bitcast(tf.fingerprint(numbers), tf.int64)
    return hashes


def keys(batch: Batch, identity: Identity) -> np.ndarray:
    """From `compared_cells` to a hash of those that an identity compares, [rows]."""
    return sketch.mix(np.zeros(1), [batch[name] for name in identity.columns])


def _positions(batch: Batch, folding: Folding, file: np.ndarray, row: np.ndarray) -> np.ndarray:
    """Evenly spread from 0 to 1, [rows]. Rows that stay in one fold have the same."""
    hashes = keys(batch, folding.identity) if folding.identity else sketch.mix(np.ones(1), [file, row])
    if folding.by_group and GROUP in batch:
        hashes = np.where(batch[GROUP] % 2**31 == NO_USER, hashes, sketch.mix(np.zeros(1), [batch[GROUP]]))
    return (hashes >> np.uint64(40)) / 2**24


def _encode(stream: Stream, manifest: Manifest, domain: str, encoder: Encoder, serialized: tf.Tensor) -> Batch:
    """The features as records have them, and the other columns as they are given."""
    features, separator = manifest.columns[domain].features, manifest.list_separator
    time = _number(serialized, stream.time)
    group = tf.fill(tf.shape(serialized), "") if manifest.task.group else None
    for least, scale in times.EPOCH_SCALES:
        time = tf.where(tf.abs(time) > least, time / scale, time)
    if stream.group:
        (cells,) = tensors.parse_examples(serialized, {stream.group[0]: stream.group[1]}).values()
        group = tensors.join_rows(cells.with_values(tensors.as_text(cells.values)), separator)
    raw = from_examples(serialized, features, separator, stream.names)
    compared = compared_cells(raw, group, encoder)
    for feature in features:
        if stream.prefix and feature.vocabulary and not feature.shared:
            marked = tf.strings.regex_replace(raw[feature.name], re.escape(separator), separator + stream.prefix)
            raw[feature.name] = tf.where(marked == "", "", stream.prefix + marked)
    return (
        encoder(raw)
        | compared
        | {
            "label": tf.stack([_number(serialized, one) for one in stream.labels], axis=1),
            "weight": _number(serialized, stream.weight) if stream.weight else tf.ones_like(time),
            "time": time + stream.delay,
        }
    )
