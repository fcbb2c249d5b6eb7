"""Rows straight from tf.Example, for training with no preparing pass."""

import dataclasses
import functools
import os
import re
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from cctl_tf import files
from cctl_tf.dataset import opening
from cctl_tf.dataset.events import MOST_REPEATS
from cctl_tf.dataset.manifest import Manifest
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.dataset.records import NO_USER, Batch, take
from cctl_tf.errors import UserError
from cctl_tf.features import tensors
from cctl_tf.features.columns import Columns, from_examples
from cctl_tf.features.encoder import Encoder
from cctl_tf.io import examples, times
from cctl_tf.io.parallel import map_ahead
from cctl_tf.settings import Logs
from cctl_tf.spec import HELD_OUT, SOURCE, TARGET, fold_name

CHUNK_ROWS = 8192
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
    types, wanted = dict[str, str](), opening.wanted_names(logs.task(), logs)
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


def chunks(data: Prepared, domain: str, stream: Stream, first: int) -> Iterator[Batch]:
    """A stream's rows as records, CHUNK_ROWS at a time from chunk `first` on, less those that may not be trained on.

    With times, files are read one after another. Without, several are read side by side, which mixes them.
    """
    manifest, encoder, paths = data.manifest, data.encoder(domain), stream.files
    columns, held_out = manifest.columns[domain], _held_out_events(data, domain)
    encode = tf.function(functools.partial(_encode, stream, manifest, domain, encoder), autograph=False)
    encode = encode.get_concrete_function(tf.TensorSpec([None], tf.string))
    serialized = tf.data.Dataset.from_tensor_slices(paths).interleave(
        lambda path: examples.records(path, paths[0]), cycle_length=1 if stream.time else _OPEN_FILES
    )
    with examples.blaming(paths[0] if len(paths) == 1 else f"{paths[0]} or a later file"):
        raw = serialized.batch(CHUNK_ROWS).skip(first).with_options(examples.plain_options())
        for number, encoded in enumerate(map_ahead(encode, raw), first):
            batch = {name: column.numpy() for name, column in encoded.items()}
            batch |= {"position": _positions(batch, columns, number), "user": np.full_like(batch["source"], NO_USER)}
            if domain == SOURCE and stream.time:
                batch = take(batch, batch["time"] < manifest.source_cut)
            elif len(held_out):
                events = _events(batch, columns)
                batch = take(batch, held_out[np.searchsorted(held_out, events) % len(held_out)] != events)
            yield batch


def _events(batch: Batch, columns: Columns) -> np.ndarray:
    """A number for each record's user, item and second, [rows]."""
    user, item = (columns.read(batch, name)[:, 0].astype(np.int64) for name in columns.id_names.values())
    return (user * 2**31 + item) * 1_000_000_007 + np.nan_to_num(batch["time"]).astype(np.int64)


def _held_out_events(data: Prepared, domain: str) -> np.ndarray:
    """Sorted, as `_events`. There are none unless the domain has the target's user and item ids."""
    columns, splits = data.manifest.columns[TARGET], filter(data.manifest.splits.get, HELD_OUT)
    ours, theirs = ([one.vocabulary for one in data.manifest.columns[d].ids.values()] for d in (TARGET, domain))
    if len(ours) < 2 or ours != theirs:
        return np.zeros(0, np.int64)
    found = [_events(batch, columns) for split in splits for batch in data.records(split)]
    events, counts = np.unique(np.concatenate(found), return_counts=True)
    return events[counts <= MOST_REPEATS]  # So many rows cannot all be one event.


def _positions(batch: Batch, columns: Columns, seed: int) -> np.ndarray:
    """Random numbers from 0 to 1, [rows]. Rows of one user and item have the same, and so share a fold."""
    found = np.random.default_rng(seed).random(len(batch["weight"]))
    if len(columns.ids) < 2:
        return found
    user, item = (columns.read(batch, name)[:, 0].astype(float) for name in columns.id_names.values())
    return np.where(user * item > 0, (user * 0.7548776662 + item * 0.5698402910) % 1, found)


def _encode(stream: Stream, manifest: Manifest, domain: str, encoder: Encoder, serialized: tf.Tensor) -> Batch:
    features, separator = manifest.columns[domain].features, manifest.list_separator
    label = tf.stack([_number(serialized, one) for one in stream.labels], axis=1)
    weight = _number(serialized, stream.weight) if stream.weight else tf.ones_like(label[:, 0])
    time, missing = _number(serialized, stream.time), tf.math.is_nan(label)
    for least, scale in times.EPOCH_SCALES:
        time = tf.where(tf.abs(time) > least, time / scale, time)
    readable = (label == 0) | (label == 1) if stream.threshold is None else tf.math.is_finite(label)
    checks = {
        f"column {manifest.task.labels[0]!r} has a missing or third value": readable | (missing & (label.shape[1] > 1)),
        "a weight is missing or negative": weight >= 0,
        "a time is missing": tf.math.is_finite(time) | (not stream.time),
    }
    with tf.control_dependencies([tf.Assert(tf.reduce_all(holds), [problem]) for problem, holds in checks.items()]):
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
        "time": time,
    }
