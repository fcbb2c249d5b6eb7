"""Rows straight from tf.Example, for training with no preparing pass."""

import os
from typing import Any

import tensorflow as tf

from cctl_tf import files
from cctl_tf.data import examples, times
from cctl_tf.data.decoding import decode, decode_number
from cctl_tf.data.encoding import Encoder
from cctl_tf.data.manifest import Field, Manifest
from cctl_tf.data.records import Batch
from cctl_tf.errors import UserError
from cctl_tf.schema import SOURCE, fold_name
from cctl_tf.settings import Logs

_SHUFFLE_ROWS = 50_000
_OPEN_FILES = 16
_SIZE_SAMPLE = 2000


def describe(paths: list[str], logs: Logs, domain: str, fields: list[Field]) -> dict[str, Any]:
    """A domain's files, the features to read, and the rows that the files' sizes suggest."""
    paths = [path for path in paths if files.gfile.stat(path).length]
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
    if "time" in roles:
        with examples.blaming(paths[0]):
            time = decode_number(next(iter(examples.records(paths, paths[0]).batch(1))), *roles["time"])[0]
        if logs.reading.time_format or 19_000_000 < time < 21_000_000:
            raise UserError(f"{paths[0]}, column {roles['time'][0]!r}: --stream needs epoch times, not spelt dates")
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
        return decode_number(serialized, *roles[role])

    def earlier_than_cut(serialized: tf.Tensor) -> tf.Tensor:
        time = column(serialized, "time")
        for least, scale in times.EPOCH_SCALES:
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
