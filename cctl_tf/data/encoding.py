"""Raw columns to indexes and scaled numbers. Preparing, streaming and serving all run this one definition."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from cctl_tf.data import cells
from cctl_tf.data.manifest import HISTORY, SOURCE_HISTORY, Field, Manifest
from cctl_tf.data.staging import staged_name
from cctl_tf.schema import SOURCE

PADDING = -1


def text_tensor(texts: pa.Array | pa.ChunkedArray) -> tf.Tensor:
    """Arrow strings as a tensor, cut from their buffer with no Python object for each."""
    texts = (texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts).cast(pa.large_binary())
    ends = np.frombuffer(texts.buffers()[1], np.int64)[texts.offset : texts.offset + len(texts) + 1]
    data = texts.buffers()[2][ends[0] : ends[-1]].to_pybytes()
    return tf.strings.substr(tf.constant([data]), ends[:-1] - ends[0], np.diff(ends))


def raw_tensors(rows: pa.RecordBatch | pa.Table, fields: list[Field]) -> dict[str, tf.Tensor]:
    """Staged rows in the form that a request has."""
    raw = {}
    for field in fields:
        column = rows[staged_name(field.name)]
        if field.kind == "vector":
            values = np.full((len(column), field.width), np.nan, np.float32)
            full = pc.list_value_length(column).fill_null(0).to_numpy() > 0
            values[full] = pc.list_flatten(column).to_numpy(zero_copy_only=False).reshape(-1, field.width)
            raw[field.name] = tf.constant(values)
        elif field.kind == "numeric":
            raw[field.name] = tf.cast(column.to_numpy(zero_copy_only=False), tf.float32)
        else:
            raw[field.name] = text_tensor(column)
    return raw


def raw_spec(field: Field, name: str | None = None) -> tf.TensorSpec:
    shape = [None, field.width] if field.kind == "vector" else [None]
    return tf.TensorSpec(shape, tf.float32 if field.is_number else tf.string, name)


def fingerprint(texts: tf.Tensor) -> tf.Tensor:
    return tf.strings.to_hash_bucket_fast(texts, 2**63 - 1)


def scale_number(values: tf.Tensor, quantiles: list[list[float]]) -> tf.Tensor:
    """[batch] to [batch, 2]: the value's rank among the training rows, from −2 to 2, and 1 where it is missing."""
    knots, ranks = tf.constant(quantiles[0], tf.float64), tf.constant(quantiles[1], tf.float64)
    missing = tf.math.is_nan(values)
    inside = tf.clip_by_value(tf.cast(tf.where(missing, 0.0, values), tf.float64), knots[0], knots[-1])
    right = tf.searchsorted(knots, inside)
    left = tf.maximum(right - 1, 0)
    share = tf.math.divide_no_nan(inside - tf.gather(knots, left), tf.gather(knots, right) - tf.gather(knots, left))
    rank = tf.cast(tf.gather(ranks, left) * (1 - share) + tf.gather(ranks, right) * share, tf.float32)
    return tf.stack([tf.where(missing, 0.0, 4 * rank - 2), tf.cast(missing, tf.float32)], axis=1)


def scale_vector(values: tf.Tensor) -> tf.Tensor:
    """To unit length, with 0 for what is not finite."""
    finite = tf.cast(tf.where(tf.math.is_finite(values), values, 0.0), tf.float64)
    return tf.cast(tf.math.l2_normalize(finite, axis=1), tf.float32)


class Encoder(tf.Module):
    """Encodes the rows of one domain.

    Args:
        ids: For each vocabulary that is not hashed, its ids in order from index 1. They are kept as 64-bit hashes.
        histories: For each derived field, its value for each user index. A field left out is empty.
    """

    def __init__(
        self, manifest: Manifest, domain: str, ids: Mapping[str, pa.ChunkedArray], histories: Mapping[str, np.ndarray]
    ) -> None:
        super().__init__()
        self._manifest, self._domain = manifest, domain
        self._tables = {}
        for key, texts in ids.items():
            buckets = 2 ** (int(len(texts) / 0.8) + 2).bit_length()
            table = tf.lookup.experimental.DenseHashTable(tf.int64, tf.int32, 0, -1, -2, initial_num_buckets=buckets)
            for start in range(0, len(texts), 2**20):
                chunk = texts[start : start + 2**20]
                table.insert(fingerprint(text_tensor(chunk)), tf.range(len(chunk)) + start + 1)
            self._tables[key] = table
        self._histories = {name: tf.Variable(table, trainable=False) for name, table in histories.items()}

    def __call__(self, raw: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """Returns `ids` and `numbers`, laid out as `Manifest.cells` says.

        A column of one row stands for every row. A field that is not served may be left out, and a derived
        history may be given, to stand in for the stored one wherever it is not empty.
        """
        manifest, encoded = self._manifest, dict[str, tf.Tensor]()
        rows = tf.reduce_max([tf.shape(column)[0] for column in raw.values()])
        rows *= tf.reduce_min([tf.minimum(tf.shape(column)[0], 1) for column in raw.values()])
        for field in manifest.fields[self._domain]:
            if field.derived:
                encoded[field.name] = self._history(field, raw, encoded[manifest.ids[self._domain]["user"]])
            elif field.name in raw:
                encoded[field.name] = self.encode(field, raw[field.name])
            else:
                encoded[field.name] = tf.fill([1, field.width], PADDING)
        parts = {"ids": [tf.zeros([rows, 0], tf.int32)], "numbers": [tf.zeros([rows, 0])]}
        for field in manifest.fields[self._domain]:
            parts["numbers" if field.is_number else "ids"].append(
                tf.broadcast_to(encoded[field.name], [rows, field.width])
            )
        return {name: tf.concat(columns, axis=1) for name, columns in parts.items()}

    def encode(self, field: Field, values: tf.Tensor) -> tf.Tensor:
        """One column, to [batch, width]."""
        if field.kind == "numeric":
            return scale_number(values, field.quantiles)
        if field.kind == "vector":
            return scale_vector(values)
        if field.is_scalar:
            return tf.expand_dims(self._index(field, self._tidy(values)), 1)
        # Tags keep their first parts and sequences their last, with the padding on the side that would be cut.
        split = tf.raw_ops.StringSplitV2(input=values, sep=self._manifest.list_separator)
        texts = self._tidy(split.values)
        kept = tf.where(texts != "")[:, 0]
        row, index = tf.gather(split.indices[:, 0], kept), self._index(field, tf.gather(texts, kept))
        place = tf.range(tf.size(row))
        if field.kind == "tags":
            place -= tf.searchsorted(row, row, side="left")
        else:
            place += field.width - tf.searchsorted(row, row, side="right")
        fits = tf.where((place >= 0) & (place < field.width))[:, 0]
        where = tf.gather(tf.stack([tf.cast(row, tf.int32), place], axis=1), fits)
        return tf.tensor_scatter_nd_update(
            tf.fill([tf.size(values), field.width], PADDING), where, tf.gather(index, fits)
        )

    def _tidy(self, texts: tf.Tensor) -> tf.Tensor:
        for pattern, replacement in cells.TIDYING * self._manifest.tidy_ids:
            texts = tf.strings.regex_replace(texts, pattern, replacement)
        return texts

    def _index(self, field: Field, texts: tf.Tensor) -> tf.Tensor:
        vocabulary = self._manifest.vocabularies[field.vocabulary]
        if vocabulary.hashed:
            return tf.where(texts == "", 0, 1 + tf.cast(fingerprint(texts) % (vocabulary.size - 1), tf.int32))
        return self._tables[field.vocabulary].lookup(fingerprint(texts))

    def _history(self, field: Field, raw: Mapping[str, tf.Tensor], user: tf.Tensor) -> tf.Tensor:
        stored = tf.fill([1, field.width], PADDING)
        if field.name in self._histories:
            stored = tf.gather(self._histories[field.name], user[:, 0])
        if field.name not in raw:
            return stored
        return tf.where(raw[field.name][:, None] == "", stored, self.encode(field, raw[field.name]))


def history_domain(domain: str, field: Field) -> str:
    """The domain whose clicks a derived field lists."""
    return {HISTORY: domain, SOURCE_HISTORY: SOURCE}[field.name]
