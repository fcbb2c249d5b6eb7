"""Raw columns to indexes and scaled numbers. Preparing and serving both run this one definition."""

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

_REQUEST_CLICKS = 128  # The latest clicks that are read of a request's history. Older ones should be stored by now.
_FRESH_CLICKS = 32  # Those of them that join a match's profile, where no stored history sets the length


def _row_count(raw: Mapping[str, tf.Tensor]) -> tf.Tensor:
    """The rows that the columns broadcast to: those of the longest, or 0 if any is empty."""
    # One gather from all the shapes takes fewer ops than a slice of each.
    dimensions = tf.concat([tf.shape(column) for column in raw.values()], axis=0)
    first_dimensions = np.cumsum([0, *(column.shape.rank for column in raw.values())])[:-1]
    lengths = tf.gather(dimensions, first_dimensions)
    return tf.reduce_max(lengths) * tf.minimum(tf.reduce_min(lengths), 1)


class Encoder(tf.Module):
    """Encodes the rows of one domain.

    Args:
        tidy_ids: Whether ids such as " 7" and "7.0" are respelt.
        ids: For each vocabulary that is not hashed, its ids as `tensors.Indexes` takes them.
        histories: For each derived feature, its value for each user index. One that is left out is empty.
    """

    def __init__(
        self,
        columns: Columns,
        vocabularies: Mapping[str, Vocabulary],
        separator: str,
        tidy_ids: bool,
        ids: Mapping[str, pa.ChunkedArray | pa.Table],
        histories: Mapping[str, np.ndarray],
    ) -> None:
        super().__init__()
        self._columns = columns
        self._separator = separator
        self._tidy_ids = tidy_ids
        self._buckets = {key: vocabulary.size for key, vocabulary in vocabularies.items() if vocabulary.hashed}
        self._indexes = tensors.Indexes(ids)
        self._histories = {name: tf.Variable(table, trainable=False) for name, table in histories.items()}

    def __call__(self, raw: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """From columns of [batch] to `ids` and `numbers`, laid out as `Columns.cells` says.

        A column of one row stands for every row. A feature that is not served may be left out, and a derived
        history may be given, to stand in for the stored one wherever it is not empty.
        """
        rows = _row_count(raw)
        encoded: dict[str, tf.Tensor] = {}
        parts = {"ids": [tf.zeros([rows, 0], tf.int32)], "numbers": [tf.zeros([rows, 0])]}
        shapes = {width: tf.stack([rows, width]) for width in sorted({feature.width for feature in self._columns})}
        for feature in self._columns:
            if feature.derived:
                feature_cells = self._history(feature, raw, encoded[self._columns.id_names["user"]])
            elif feature.name in raw:
                feature_cells = self.encode(feature, raw[feature.name])
            else:
                feature_cells = tf.fill([1, feature.width], tensors.PADDING)
            encoded[feature.name] = feature_cells
            parts["numbers" if feature.is_dense else "ids"].append(
                tf.broadcast_to(feature_cells, shapes[feature.width])
            )
        return {name: tf.concat(columns, axis=1) for name, columns in parts.items()}

    def encode(self, feature: Feature, values: tf.Tensor) -> tf.Tensor:
        """Encodes one column of a request, from [batch] to [batch, width]."""
        index = functools.partial(self._index, feature.vocabulary)
        return feature.encode(values, Lookup(self._separator, self.tidy, index))

    def listed_items(self, history: tf.Tensor, vocabulary: str) -> tf.Tensor:
        """From a request's history, [batch or 1], to the indexes of its latest items, [batch or 1, _REQUEST_CLICKS]."""
        return self.encode(Sequence(HISTORY, width=_REQUEST_CLICKS, vocabulary=vocabulary), history)

    def fresh_clicks(self, listed: tf.Tensor, batch: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """From `listed_items` of the target to the latest of them that the stored history lacks.

        `batch` is what `__call__` made of the request. Returns [batch or 1, length], with 0 or less in the other cells.
        """
        stored = self._columns.get(HISTORY)
        listed = listed[:, -(stored.width if stored else _FRESH_CLICKS) :]
        if HISTORY not in self._histories:
            return listed
        users = self._columns.read(batch, self._columns.id_names["user"])[:, 0]
        known = tf.gather(self._histories[HISTORY], users)
        is_known = tf.reduce_any(tf.expand_dims(listed, 2) == tf.expand_dims(known, 1), axis=2)
        return tf.where(is_known, 0, listed)

    def tidy(self, texts: tf.Tensor) -> tf.Tensor:
        """Respells ids as they are when files are read, if the training logs had any that needed it."""
        if not self._tidy_ids:
            return texts
        for pattern, replacement in cells.TIDYING:
            texts = tf.strings.regex_replace(texts, pattern, replacement)
        return texts

    def _index(self, vocabulary: str, texts: tf.Tensor) -> tf.Tensor:
        """From ids to their indexes, of the same shape. Index 0 is for blank ids and, unless hashed, unknown ones."""
        hashes = tensors.fingerprint(texts)
        if vocabulary in self._buckets:
            return tf.where(texts == "", 0, 1 + tf.cast(hashes % (self._buckets[vocabulary] - 1), tf.int32))
        return self._indexes(vocabulary, hashes)

    def _history(self, feature: Feature, raw: Mapping[str, tf.Tensor], user: tf.Tensor) -> tf.Tensor:
        """The request's history where it gives one, and else the user's stored one: [batch or 1, width]."""
        stored = tf.fill([1, feature.width], tensors.PADDING)
        if feature.name in self._histories:
            stored = tf.gather(self._histories[feature.name], user[:, 0])
        if feature.name not in raw:
            return stored
        return tf.where(raw[feature.name][:, None] == "", stored, self.encode(feature, raw[feature.name]))
