"""Conversions between Arrow arrays, tf.Example features and the tensors of a request."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import tensorflow as tf

PADDING = -1  # In a list of indexes, a place with nothing in it.


def from_texts(texts: pa.Array | pa.ChunkedArray) -> tf.Tensor:
    """Arrow strings as a tensor, cut from their buffer with no Python object for each."""
    texts = (texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts).cast(pa.large_binary())
    if not len(texts):
        return tf.zeros([0], tf.string)
    ends = np.frombuffer(texts.buffers()[1], np.int64)[texts.offset : texts.offset + len(texts) + 1]
    data = texts.buffers()[2][ends[0] : ends[-1]].to_pybytes()
    return tf.strings.substr(tf.constant([data]), ends[:-1] - ends[0], np.diff(ends))


def fingerprint(texts: tf.Tensor) -> tf.Tensor:
    """A 63-bit hash of each string, which is the same in every release of TensorFlow."""
    return tf.strings.to_hash_bucket_fast(texts, 2**63 - 1)


class Indexes(tf.Module):
    """From the `fingerprint` of each id of some vocabularies to its place in its own, counted from 1. Others give 0.

    They share one hash table, since each further table slows down saving and loading an export.
    """

    def __init__(self, vocabularies: Mapping[str, pa.ChunkedArray]) -> None:
        super().__init__()
        self._salts = {key: int(fingerprint(tf.constant(key))) for key in vocabularies}
        buckets = 2 ** (int(sum(map(len, vocabularies.values())) / 0.8) + 2).bit_length()
        self._table = tf.lookup.experimental.DenseHashTable(tf.int64, tf.int32, 0, -1, -2, initial_num_buckets=buckets)
        for key, texts in vocabularies.items():
            for start in range(0, len(texts), 2**20):
                hashes = fingerprint(from_texts(texts[start : start + 2**20]))
                self._table.insert(
                    hashes.numpy() ^ self._salts[key], np.arange(len(hashes), dtype=np.int32) + start + 1
                )

    def __call__(self, vocabulary: str, hashes: tf.Tensor) -> tf.Tensor:
        return self._table.lookup(tf.bitwise.bitwise_xor(hashes, self._salts[vocabulary]))


def as_text(values: tf.Tensor) -> tf.Tensor:
    """Numbers as they are spelt when read from a file: floats by the fewest digits that give them back."""
    if values.dtype != tf.float32:
        return values if values.dtype == tf.string else tf.strings.as_string(values)
    text = tf.strings.as_string(values, precision=9, shortest=True)
    for digits in (8, 7, 6):
        shorter = tf.strings.as_string(values, precision=digits, shortest=True)
        text = tf.where(tf.strings.to_number(shorter) == values, shorter, text)
    text = tf.where(values == tf.round(values), tf.strings.as_string(tf.cast(values, tf.int64)), text)
    return tf.where(tf.math.is_nan(values), "", text)


def as_numbers(feature: tf.RaggedTensor, width: int, dtype: tf.DType = tf.float32) -> tf.Tensor:
    """[batch, None] to [batch, width], with NaN for what is missing."""
    values = feature.values
    if values.dtype == tf.string:
        values = tf.strings.to_number(tf.where(values == "", "nan", values), dtype)
    return feature.with_values(tf.cast(values, dtype)).to_tensor(float("nan"), shape=[None, width])


def row_of_each(feature: tf.RaggedTensor) -> tf.Tensor:
    """`value_rowids()`, in one op."""
    sparse = tf.raw_ops.RaggedTensorToSparse(rt_nested_splits=[feature.row_splits], rt_dense_values=feature.values)
    return sparse.sparse_indices[:, 0]


def join_rows(texts: tf.RaggedTensor, separator: str) -> tf.Tensor:
    """[batch, None] to [batch]."""
    return tf.strings.unsorted_segment_join(texts.values, row_of_each(texts), tf.size(texts.row_splits) - 1, separator)


def parse_examples(serialized: tf.Tensor, types: dict[str, str]) -> dict[str, tf.RaggedTensor]:
    """Each named feature of serialized examples, as [batch, None]."""
    spec = {name: tf.io.RaggedFeature(tf.as_dtype(dtype), row_splits_dtype=tf.int32) for name, dtype in types.items()}
    return tf.io.parse_example(serialized, spec)
