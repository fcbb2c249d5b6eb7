"""Serving target encodings: one gather from one table."""

import numpy as np
import tensorflow as tf

from cctl_tf.dataset.records import Batch
from cctl_tf.layers.statistics.base import StatisticLayer
from cctl_tf.layers.tables import read_rows
from cctl_tf.spec import SOURCE
from cctl_tf.statistics.encodings import FEATURES, TargetEncodings
from cctl_tf.statistics.encodings.statistic import TABLE, pairs_name
from cctl_tf.statistics.pairs import pair_keys
from cctl_tf.statistics.schema import TARGET_DOMAIN


class TargetEncodingsLayer(StatisticLayer):
    """Looks up each row's features in each block of the table that it reads."""

    statistic_class = TargetEncodings
    statistic: TargetEncodings

    def call(self, batch: Batch, side: str) -> tf.Tensor:
        layout = self.statistic.layout
        domains = range(1, 1 + layout.schema.sources) if side == SOURCE else [TARGET_DOMAIN]
        # All sources fill the same columns, each from blocks of its own.
        by_column = list(zip(*(layout.readings(domain) for domain in domains), strict=True))
        if not by_column:
            return tf.zeros([tf.shape(batch["ids"])[0], layout.width])

        # A lookup reads one row of the table. It has a block for each domain that the row may be from.
        blocks_by_column = [tuple(reading.block for reading in readings) for readings in by_column]
        lookups = list(dict.fromkeys(blocks_by_column))
        index = self._indexes(batch, side, [blocks[0].encoding for blocks in lookups])
        is_known = (index > 0) & (index < [len(layout.blocks[blocks[0]]) for blocks in lookups])
        starts = np.array([[layout.blocks[block].start for block in blocks] for blocks in lookups], np.int32).T
        start = tf.gather(starts, batch["source"]) if len(starts) > 1 else tf.constant(starts)
        # One more lookup, of row 0, gives the zeros for the columns that stay empty.
        table_rows = tf.pad(tf.where(is_known, start + index, 0), [[0, 0], [0, 1]])
        values = tf.reshape(read_rows(self.tables[TABLE], table_rows), [-1, (len(lookups) + 1) * len(FEATURES)])

        picks = np.full(layout.width, len(lookups) * len(FEATURES))
        for (reading, *_), blocks in zip(by_column, blocks_by_column, strict=True):
            picks[reading.column] = lookups.index(blocks) * len(FEATURES) + FEATURES.index(reading.feature)
        return tf.gather(values, picks, axis=1)

    def _indexes(self, batch: Batch, side: str, numbers: list[int]) -> tf.Tensor:
        """Each row's value in some encodings, [batch, len(numbers)]. It is 0 for a missing or unknown one."""
        columns = self.columns[side]
        ids = batch["ids"]
        picks = {}
        computed: list[tf.Tensor] = []
        for number in dict.fromkeys(numbers):
            encoding = self.statistic.encodings[number]
            if not encoding.is_cross and columns[encoding.columns[0]].is_id:  # Its cell is its category.
                picks[number] = columns.cells(encoding.columns[0]).start
                continue
            categories = [self.categories(batch, side, name) for name in encoding.columns]
            index = self._pair_indexes(number, *categories) if encoding.is_cross else categories[0]
            picks[number] = ids.shape[1] + len(computed)
            computed.append(tf.expand_dims(index, 1))
        return tf.gather(tf.concat([ids, *computed], axis=1), [picks[number] for number in numbers], axis=1)

    def _pair_indexes(self, number: int, left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
        pairs = tf.convert_to_tensor(self.tables[pairs_name(number)])
        keys = pair_keys(tf.cast(left, tf.int64), tf.cast(right, tf.int64), library=tf)
        index = tf.searchsorted(pairs, keys, side="right") - 1
        return tf.where(tf.gather(pairs, index) == keys, index, 0)
