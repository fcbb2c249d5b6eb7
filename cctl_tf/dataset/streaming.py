"""Rows straight from tf.Example, for training with no preparing pass."""

import dataclasses
import os
import re
from collections.abc import Collection
from typing import Any

import tensorflow as tf

from cctl_tf import files
from cctl_tf.dataset import opening
from cctl_tf.dataset.manifest import Manifest
from cctl_tf.dataset.records import Batch
from cctl_tf.errors import UserError
from cctl_tf.features import tensors
from cctl_tf.features.columns import Columns, from_examples
from cctl_tf.features.encoder import Encoder
from cctl_tf.io import examples, times
from cctl_tf.settings import Logs
from cctl_tf.spec import SOURCE, TARGET, fold_name

_SHUFFLE_ROWS = 50_000
_CHUNK_ROWS = 4096
_OPEN_FILES = 16
_SIZE_SAMPLE = 2000


@dataclasses.dataclass(frozen=True)
class Stream:
    """The files of the target, or of one source.

    Attributes:
        rows: As many as their sizes suggest.
        names: The key in their examples of each feature that they have.
        labels, weight, time: The key and the type of each, or None where they lack it.
        prefix: What goes before ids that are the source's own.
    """

    files: list[str]
    rows: int
    names: dict[str, str]
    labels: list[list[str] | None]
    weight: list[str] | None
    time: list[str] | None
    threshold: float | None
    prefix: str = ""
    source: int = 0


def describe(logs: Logs, manifest: Manifest, learnt: Collection[str]) -> dict[str, list[dict[str, Any]]]:
    """Each domain's streams, in the form that is stored."""
    found: dict[str, list[dict[str, Any]]] = {}
    for domain, specs in ((TARGET, [logs.target]), (SOURCE, logs.source_specs)):
        for number, spec in enumerate(specs):
            if paths := [path for path in opening.new_files(spec, learnt, True) if files.gfile.stat(path).length]:
                stream = _describe(paths, logs, manifest.columns[domain], logs.renames() if domain == SOURCE else {})
                prefix = manifest.source_names.prefix(number, logs) if domain == SOURCE else ""
                found.setdefault(domain, []).append(dataclasses.asdict(stream) | {"source": number, "prefix": prefix})
    return found


def _describe(paths: list[str], logs: Logs, columns: Columns, renames: dict[str, list[str]]) -> Stream:
    types = examples.feature_types(paths[0])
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
        logs.label_threshold,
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


def shuffled(manifest: Manifest, domain: str, encoder: Encoder, seed: int, start: int) -> tf.data.Dataset:
    """Chunks of endless epochs over a domain's files, from row `start` of an order that the seed fixes."""
    streams = [Stream(**stored) for stored in manifest.streams[domain]]
    if len(streams) == 1:
        return _shuffled(streams[0], manifest, domain, encoder, seed, start)
    total = sum(stream.rows for stream in streams)
    parts = [_shuffled(one, manifest, domain, encoder, seed, 0).rebatch(64) for one in streams]
    mixed = tf.data.Dataset.sample_from_datasets(parts, [stream.rows / total for stream in streams], seed=seed)
    return _skip(mixed, start, 64)


def _skip(chunks: tf.data.Dataset, rows: int, size: int) -> tf.data.Dataset:
    whole, part = divmod(rows, size)

    def trim(place: tf.Tensor, chunk: Any) -> Any:
        return tf.nest.map_structure(lambda column: column[tf.cast(place == 0, tf.int32) * part :], chunk)

    return chunks.skip(whole).enumerate().map(trim)


def _shuffled(
    stream: Stream, manifest: Manifest, domain: str, encoder: Encoder, seed: int, start: int
) -> tf.data.Dataset:
    paths, features, separator = stream.files, manifest.columns[domain].features, manifest.list_separator

    def earlier_than_cut(serialized: tf.Tensor) -> tf.Tensor:
        time = _number(serialized, stream.time)
        for least, scale in times.EPOCH_SCALES:
            time = tf.where(tf.abs(time) > least, time / scale, time)
        return tf.boolean_mask(serialized, time < manifest.source_cut)

    def encode(serialized: tf.Tensor) -> Batch:
        label = tf.stack([_number(serialized, one) for one in stream.labels], axis=1)
        weight = _number(serialized, stream.weight) if stream.weight else tf.ones_like(label[:, 0])
        missing = tf.math.is_nan(label)
        readable = (label == 0) | (label == 1) if stream.threshold is None else tf.math.is_finite(label)
        readable |= missing & (len(stream.labels) > 1)
        problem = f"column {manifest.task.labels[0]!r} has a missing or third value, or a weight is missing or negative"
        with tf.control_dependencies([tf.Assert(tf.reduce_all(readable & (weight[:, None] >= 0)), [problem])]):
            clicked = tf.cast(label >= (1 if stream.threshold is None else stream.threshold), tf.float32)
        raw = from_examples(serialized, features, separator, stream.names)
        for feature in features:
            if stream.prefix and feature.vocabulary and not feature.shared:
                marked = tf.strings.regex_replace(raw[feature.name], re.escape(separator), separator + stream.prefix)
                raw[feature.name] = tf.where(marked == "", "", stream.prefix + marked)
        return encoder(raw) | {
            "label": tf.where(missing, float("nan"), clicked),
            "weight": tf.cast(weight, tf.float32),
            "source": tf.fill(tf.shape(weight), stream.source),
        }

    def one_epoch(number: tf.Tensor) -> tf.data.Dataset:
        order = tf.argsort(tf.random.stateless_uniform([len(paths)], tf.stack([seed, number])))
        serialized = tf.data.Dataset.from_tensor_slices(tf.gather(paths, order)).interleave(
            lambda path: examples.records(path, paths[0]), cycle_length=_OPEN_FILES
        )
        return serialized.shuffle(_SHUFFLE_ROWS, seed=seed + 1, reshuffle_each_iteration=False)

    chunks = tf.data.Dataset.counter().flat_map(one_epoch).batch(_CHUNK_ROWS)
    if domain == SOURCE and stream.time:
        chunks = chunks.map(earlier_than_cut).rebatch(_CHUNK_ROWS)
    return _skip(chunks, start, _CHUNK_ROWS).map(encode, num_parallel_calls=tf.data.AUTOTUNE)
