"""Serialized tf.Example to raw columns, in the graph: for streams and for the `examples` signature."""

import re
from collections.abc import Mapping

import tensorflow as tf

from cctl_tf.data.cells import SEPARATOR_IN_PART
from cctl_tf.data.manifest import Field


def _ragged(dtype: str) -> tf.io.RaggedFeature:
    return tf.io.RaggedFeature(tf.as_dtype(dtype), row_splits_dtype=tf.int32)


def _as_text(values: tf.Tensor) -> tf.Tensor:
    if values.dtype == tf.float32:
        # The fewest digits that give the number back, which is how it is spelt when read from a file.
        text = tf.strings.as_string(values, precision=9, shortest=True)
        for digits in (8, 7, 6):
            shorter = tf.strings.as_string(values, precision=digits, shortest=True)
            text = tf.where(tf.strings.to_number(shorter) == values, shorter, text)
        text = tf.where(values == tf.round(values), tf.strings.as_string(tf.cast(values, tf.int64)), text)
        return tf.where(tf.math.is_nan(values), "", text)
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
            parts, owners = _as_text(feature.values), rows.sparse_indices[:, 0]
            if field.is_list and field.example_type == "string":  # One value alone may be a list that is joined.
                several = tf.gather(feature.row_lengths(), owners) > 1
                parts = tf.where(
                    several, tf.strings.regex_replace(parts, re.escape(separator), SEPARATOR_IN_PART), parts
                )
            raw[field.name] = tf.strings.unsorted_segment_join(parts, owners, tf.size(serialized), separator)
    return raw


def decode_number(serialized: tf.Tensor, name: str, dtype: str) -> tf.Tensor:
    """One feature as float64, [batch]."""
    return _as_numbers(tf.io.parse_example(serialized, {name: _ragged(dtype)})[name], 1, tf.float64)[:, 0]
