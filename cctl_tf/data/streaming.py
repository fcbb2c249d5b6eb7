"""Rows straight from tf.Example, for training with no preparing pass and for the `examples` signature."""

import os
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from cctl_tf import files
from cctl_tf.data import cells, examples, readers
from cctl_tf.data.encoding import Encoder
from cctl_tf.data.manifest import Field, Manifest
from cctl_tf.data.records import Batch
from cctl_tf.errors import UserError
from cctl_tf.schema import SOURCE, fold_name
from cctl_tf.settings import Logs

_SHUFFLE_ROWS = 50_000
_OPEN_FILES = 16
_SIZE_SAMPLE = 2000


def _ragged(dtype: str) -> tf.io.RaggedFeature:
    return tf.io.RaggedFeature(tf.as_dtype(dtype), row_splits_dtype=tf.int32)


def _as_text(values: tf.Tensor) -> tf.Tensor:
    if values.dtype == tf.float32:
        whole = tf.strings.as_string(tf.cast(values, tf.int64))
        return tf.where(values == tf.round(values), whole, tf.strings.as_string(values, shortest=True))
    return values if values.dtype == tf.string else tf.strings.as_string(values)


def _as_numbers(feature: tf.RaggedTensor, width: int, dtype: tf.DType = tf.float32) -> tf.Tensor:
    values = feature.values
    if values.dtype == tf.string:
        values = tf.strings.to_number(tf.where(values == "", "nan", values), dtype)
    return feature.with_values(tf.cast(values, dtype)).to_tensor(float("nan"), shape=[None, width])


def decode(
    serialized: tf.Tensor, fields: list[Field], separator: str, names: Mapping[str, str] | None = None
) -> dict[str, tf.Tensor]:
    """Examples as raw columns. `names` has the features that are not named as their fields are."""
    keys = {field.name: (names or {}).get(field.name, field.name) for field in fields}
    parsed = tf.io.parse_example(serialized, {keys[field.name]: _ragged(field.example_type) for field in fields})
    raw = {}
    for field in fields:
        feature = parsed[keys[field.name]]
        if field.kind == "vector":
            raw[field.name] = _as_numbers(feature, field.width)
        elif field.kind == "numeric":
            raw[field.name] = _as_numbers(feature, 1)[:, 0]
        else:
            rows = tf.raw_ops.RaggedTensorToSparse(
                rt_nested_splits=[feature.row_splits], rt_dense_values=feature.values
            )
            raw[field.name] = tf.strings.unsorted_segment_join(
                _as_text(feature.values), rows.sparse_indices[:, 0], tf.size(serialized), separator
            )
    return raw


def describe(spec: str, logs: Logs, domain: str, fields: list[Field]) -> dict[str, Any]:
    """A domain's files, the features to read, and the rows that the files' sizes suggest."""
    paths = [path for path in readers.expand(spec) if files.gfile.stat(path).length]
    types = examples.feature_types(paths[0])
    spelt, renames = {fold_name(name): name for name in types}, logs.renames() if domain == SOURCE else {}

    def feature(name: str) -> str | None:
        return spelt.get(fold_name(renames.get(fold_name(name), name)))

    roles = {
        role: [name, types[name]] for role in ("label", "weight", "time") if (name := feature(getattr(logs, role)))
    }
    for role, (name, dtype) in roles.items():
        if dtype == "string":
            raise UserError(f"{paths[0]}, column {name!r}: --stream needs the {role} as an int64 or float feature")
    sizes = [files.gfile.stat(path).length for path in paths]
    largest = paths[sizes.index(max(sizes))]
    with examples.blaming(largest):
        if largest.lower().endswith(".gz"):  # Record sizes say nothing of a compressed file, so one is counted.
            count = int(examples.records([largest], largest).batch(4096).reduce(0, lambda n, b: n + tf.size(b)))
            row_bytes = max(sizes) / max(count, 1)
        else:
            head = list(examples.records([largest], largest).take(_SIZE_SAMPLE).as_numpy_iterator())
            row_bytes = 16 + sum(map(len, head)) / len(head)
    return {
        "files": [path if files.is_remote(path) else os.path.abspath(path) for path in paths],
        "names": {field.name: feature(field.name) for field in fields},
        "roles": roles,
        "threshold": logs.label_threshold,
        "rows": max(round(sum(sizes) / row_bytes), 1),
    }


def shuffled(manifest: Manifest, domain: str, encoder: Encoder, seed: int, start: int) -> tf.data.Dataset:
    """Chunks of endless passes over the files, from row `start` of an order that the seed fixes."""
    stream = manifest.streams[domain]
    paths, roles = stream["files"], stream["roles"]

    def column(serialized: tf.Tensor, role: str) -> tf.Tensor:
        name, dtype = roles[role]
        return _as_numbers(tf.io.parse_example(serialized, {name: _ragged(dtype)})[name], 1, tf.float64)[:, 0]

    def earlier_than_cut(serialized: tf.Tensor) -> tf.Tensor:
        time = column(serialized, "time")
        for least, scale in cells.EPOCH_SCALES:
            time = tf.where(tf.abs(time) > least, time / scale, time)
        return tf.boolean_mask(serialized, time < manifest.source_cut)

    def encode(serialized: tf.Tensor) -> Batch:
        label, threshold = column(serialized, "label"), stream["threshold"]
        weight = column(serialized, "weight") if "weight" in roles else tf.ones_like(label)
        readable = (label == 0) | (label == 1) if threshold is None else tf.math.is_finite(label)
        problem = f"column {roles['label'][0]!r} has a missing or third value, or a weight is missing or negative"
        with tf.control_dependencies([tf.Assert(tf.reduce_all(readable & (weight >= 0)), [problem])]):
            label = tf.cast(label >= (1 if threshold is None else threshold), tf.float32)
        raw = decode(serialized, manifest.fields[domain], manifest.list_separator, stream["names"])
        return encoder(raw) | {"label": label, "weight": tf.cast(weight, tf.float32), "position": tf.zeros_like(label)}

    def one_pass(number: tf.Tensor) -> tf.data.Dataset:
        order = tf.argsort(tf.random.stateless_uniform([len(paths)], tf.stack([seed, number])))
        serialized = tf.data.Dataset.from_tensor_slices(tf.gather(paths, order)).interleave(
            lambda path: examples.records(path, paths[0]), cycle_length=_OPEN_FILES
        )
        return serialized.shuffle(_SHUFFLE_ROWS, seed=seed + 1, reshuffle_each_iteration=False)

    chunks = tf.data.Dataset.counter().flat_map(one_pass).batch(4096)
    if domain == SOURCE and "time" in roles:
        chunks = chunks.map(earlier_than_cut).rebatch(4096)
    whole, part = divmod(start, 4096)
    chunks = chunks.skip(whole).enumerate().map(lambda place, rows: rows[tf.cast(place == 0, tf.int32) * part :])
    return chunks.map(encode, num_parallel_calls=tf.data.AUTOTUNE)
