"""Columns with one id in each cell."""

import tensorflow as tf

from cctl_tf.features.base import Feature, Lookup, Slot
from cctl_tf.io import cells
from cctl_tf.io.tables import Table
from cctl_tf.settings import Logs


class Id(Feature):
    """An id, with an index for each one that the training rows have."""

    kind = "id"
    slot = Slot.ID

    def parse(self, table: Table, logs: Logs) -> cells.Parsed:
        return cells.identifier(table.need(self.name))

    def encode(self, values: tf.Tensor, lookup: Lookup) -> tf.Tensor:
        return tf.expand_dims(lookup.index(lookup.tidy(values)), 1)

    def categories(self, vocabulary_size: int) -> int:
        return vocabulary_size


class Hashed(Id):
    """An id with too many values for a vocabulary, which is hashed into a fixed number of buckets."""

    kind = "hashed"
    hashed = True
