"""Raw columns to indexes and scaled numbers. Preparing, streaming and serving all run this one definition."""

import functools
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import tensorflow as tf

from cctl_tf.features import tensors
from cctl_tf.features.base import Feature, Lookup
from cctl_tf.features.columns import Columns
from cctl_tf.features.kinds.history import HISTORY
from cctl_tf.features.kinds.lists import Sequence
from cctl_tf.features.vocabulary import Vocabulary
from cctl_tf.io import cells

_FRESH_CLICKS = 32


class Encoder(tf.Module):
    """Encodes the rows of one domain.

    Args:
        tidy_ids: Whether ids such as " 7" and "7.0" are respelt.
        ids: For each vocabulary that is not hashed, its ids in order from index 1. They are kept as 64-bit hashes.
        histories: For each derived feature, its value for each user index. One that is left out is empty.
    """

    def __init__(
        self,
        columns: Columns,
        vocabularies: Mapping[str, Vocabulary],
        separator: str,
        tidy_ids: bool,
        ids: Mapping[str, pa.ChunkedArray],
        histories: Mapping[str, np.ndarray],
    ) -> None:
        super().__init__()
        self._columns, self._separator, self._tidy_ids = columns, separator, tidy_ids
        self._buckets = {key: vocabulary.size for key, vocabulary in vocabularies.items() if vocabulary.hashed}
        self._indexes = tensors.Indexes(ids)
        self._histories = {name: tf.Variable(table, trainable=False) for name, table in histories.items()}

    def __call__(self, raw: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """From columns of [batch] to `ids` and `numbers`, laid out as `Columns.cells` says.

        A column of one row stands for every row. A feature that is not served may be left out, and a derived
        history may be given, to stand in for the stored one wherever it is not empty.
        """
        sizes = tf.concat([tf.shape(column) for column in raw.values()], axis=0)
        sizes = tf.gather(sizes, np.cumsum([0, *(column.shape.rank for column in raw.values())])[:-1])
        rows = tf.reduce_max(sizes) * tf.minimum(tf.reduce_min(sizes), 1)
        encoded: dict[str, tf.Tensor] = {}
        parts = {"ids": [tf.zeros([rows, 0], tf.int32)], "numbers": [tf.zeros([rows, 0])]}
        shapes = {width: tf.stack([rows, width]) for width in sorted({feature.width for feature in self._columns})}
        for feature in self._columns:
            if feature.derived:
                found = self._history(feature, raw, encoded[self._columns.id_names["user"]])
            elif feature.name in raw:
                found = self.encode(feature, raw[feature.name])
            else:
                found = tf.fill([1, feature.width], tensors.PADDING)
            encoded[feature.name] = found
            parts["numbers" if feature.is_dense else "ids"].append(tf.broadcast_to(found, shapes[feature.width]))
        return {name: tf.concat(columns, axis=1) for name, columns in parts.items()}

    def encode(self, feature: Feature, values: tf.Tensor) -> tf.Tensor:
        """One column, to [batch, width]."""
        index = functools.partial(self._index, feature.vocabulary)
        return feature.encode(values, Lookup(self._separator, self.tidy, index))

    def fresh_clicks(self, history: tf.Tensor, batch: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """From a request's history, [batch or 1], to the indexes of its items that the stored one lacks.

        Takes what `__call__` made of the request. Returns [batch or 1, n], with 0 or less in the other places.
        """
        item, stored = self._columns.ids["item"], self._columns.get(HISTORY)
        listed = self.encode(
            Sequence(HISTORY, width=stored.width if stored else _FRESH_CLICKS, vocabulary=item.vocabulary), history
        )
        if HISTORY not in self._histories:
            return listed
        known = tf.gather(self._histories[HISTORY], self._columns.read(batch, self._columns.id_names["user"])[:, 0])
        return tf.where(tf.reduce_any(tf.expand_dims(listed, 2) == tf.expand_dims(known, 1), axis=2), 0, listed)

    def tidy(self, texts: tf.Tensor) -> tf.Tensor:
        """Respells ids as files are read."""
        for pattern, replacement in cells.TIDYING if self._tidy_ids else ():
            texts = tf.strings.regex_replace(texts, pattern, replacement)
        return texts

    def _index(self, vocabulary: str, texts: tf.Tensor) -> tf.Tensor:
        hashes = tensors.fingerprint(texts)
        if vocabulary in self._buckets:
            return tf.where(texts == "", 0, 1 + tf.cast(hashes % (self._buckets[vocabulary] - 1), tf.int32))
        return self._indexes(vocabulary, hashes)

    def _history(self, feature: Feature, raw: Mapping[str, tf.Tensor], user: tf.Tensor) -> tf.Tensor:
        stored = tf.fill([1, feature.width], tensors.PADDING)
        if feature.name in self._histories:
            stored = tf.gather(self._histories[feature.name], user[:, 0])
        if feature.name not in raw:
            return stored
        return tf.where(raw[feature.name][:, None] == "", stored, self.encode(feature, raw[feature.name]))
