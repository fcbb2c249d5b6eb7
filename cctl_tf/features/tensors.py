"""Conversions between Arrow arrays, tf.Example features and the tensors of a request."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import tensorflow as tf

PADDING = -1  # In a list of indexes, a cell with nothing in it.
_MOST_LOAD = 0.8  # A DenseHashTable that is any fuller doubles itself, so it is made large enough from the start.
# It needs two keys that no id has. Fingerprints are never negative.
_EMPTY_KEY = -1
_DELETED_KEY = -2
_INSERT_CHUNK = 2**20  # The ids that are in memory as a tensor at once.
_FLOAT32_DIGITS = 9  # These many always give a float32 back.
_FEWER_DIGITS = (8, 7, 6)  # Trailing zeros are not printed, so the last covers all shorter spellings too.


def from_texts(texts: pa.Array | pa.ChunkedArray) -> tf.Tensor:
    """Arrow strings as a tensor, cut from their buffer with no Python object for each."""
    if isinstance(texts, pa.ChunkedArray):
        texts = texts.combine_chunks()
    texts = texts.cast(pa.large_binary())
    if not len(texts):
        return tf.zeros([0], tf.string)
    offsets = np.frombuffer(texts.buffers()[1], np.int64)[texts.offset : texts.offset + len(texts) + 1]
    data = texts.buffers()[2][offsets[0] : offsets[-1]].to_pybytes()
    return tf.strings.substr(tf.constant([data]), offsets[:-1] - offsets[0], np.diff(offsets))


def fingerprint(texts: tf.Tensor) -> tf.Tensor:
    """A 63-bit hash of each string, which is the same in every release of TensorFlow."""
    return tf.strings.to_hash_bucket_fast(texts, 2**63 - 1)


class Indexes(tf.Module):
    """Maps the `fingerprint` of an id to its index in its vocabulary, counted from 1. Unknown ids give 0.

    The vocabularies share one hash table, since each further table slows down saving and loading an export. An id's
    key in it is its fingerprint XOR that of its vocabulary's name.

    Args:
        vocabularies: The ids of each in order; or a table of the `id` and the `index` of some of them.
    """

    def __init__(self, vocabularies: Mapping[str, pa.ChunkedArray | pa.Table]) -> None:
        super().__init__()
        self._salts = {key: int(fingerprint(tf.constant(key))) for key in vocabularies}
        id_count = sum(len(ids) for ids in vocabularies.values())
        buckets = 2 ** (int(id_count / _MOST_LOAD) + 2).bit_length()  # A power of two, and at least 4
        self._table = tf.lookup.experimental.DenseHashTable(
            tf.int64, tf.int32, 0, _EMPTY_KEY, _DELETED_KEY, initial_num_buckets=buckets
        )
        for key, ids in vocabularies.items():
            for start in range(0, len(ids), _INSERT_CHUNK):
                chunk = ids[start : start + _INSERT_CHUNK]
                indexes = np.arange(len(chunk), dtype=np.int32) + start + 1
                if isinstance(chunk, pa.Table):
                    chunk, indexes = chunk["id"], chunk["index"].to_numpy()
                hashes = fingerprint(from_texts(chunk))
                self._table.insert(hashes.numpy() ^ self._salts[key], indexes)

    def __call__(self, vocabulary: str, hashes: tf.Tensor) -> tf.Tensor:
        return self._table.lookup(tf.bitwise.bitwise_xor(hashes, self._salts[vocabulary]))


def as_text(values: tf.Tensor) -> tf.Tensor:
    """Numbers as they are spelt when read from a file: floats by the fewest digits that give them back."""
    if values.dtype != tf.float32:
        return values if values.dtype == tf.string else tf.strings.as_string(values)
    text = tf.strings.as_string(values, precision=_FLOAT32_DIGITS, shortest=True)
    for digits in _FEWER_DIGITS:
        shorter = tf.strings.as_string(values, precision=digits, shortest=True)
        text = tf.where(tf.strings.to_number(shorter) == values, shorter, text)
    text = tf.where(values == tf.round(values), tf.strings.as_string(tf.cast(values, tf.int64)), text)
    return tf.where(tf.math.is_nan(values), "", text)


def as_numbers(feature: tf.RaggedTensor, width: int, dtype: tf.DType = tf.float32) -> tf.Tensor:
    """Converts a parsed feature, [batch, None], to numbers, [batch, width], with NaN for what is missing."""
    values = feature.values
    if values.dtype == tf.string:
        values = tf.strings.to_number(tf.where(values == "", "nan", values), dtype)
    return feature.with_values(tf.cast(values, dtype)).to_tensor(float("nan"), shape=[None, width])


def row_of_each(feature: tf.RaggedTensor) -> tf.Tensor:
    """Returns the row of each value, [values]. It is `value_rowids()` in a single op."""
    sparse = tf.raw_ops.RaggedTensorToSparse(rt_nested_splits=[feature.row_splits], rt_dense_values=feature.values)
    return sparse.sparse_indices[:, 0]


def find(distinct: tf.Tensor, wanted: tf.Tensor) -> tf.Tensor:
    """Where each wanted key is among some `distinct` ones, [n], or n if it is not. The result has the wanted shape.

    It is a hash join: `unique` numbers the distinct keys first, so any higher number is a key that they lack.
    """
    numbers = tf.unique(tf.concat([distinct, tf.reshape(wanted, [-1])], axis=0))[1][tf.size(distinct) :]
    return tf.reshape(tf.minimum(numbers, tf.size(distinct)), tf.shape(wanted))


def join_rows(texts: tf.RaggedTensor, separator: str) -> tf.Tensor:
    """Joins the strings of each row, from [batch, None] to [batch]."""
    return tf.strings.unsorted_segment_join(texts.values, row_of_each(texts), tf.size(texts.row_splits) - 1, separator)


def parse_examples(serialized: tf.Tensor, types: dict[str, str]) -> dict[str, tf.RaggedTensor]:
    """Each named feature of serialized examples, as [batch, None]."""
    spec = {name: tf.io.RaggedFeature(tf.as_dtype(dtype), row_splits_dtype=tf.int32) for name, dtype in types.items()}
    return tf.io.parse_example(serialized, spec)
