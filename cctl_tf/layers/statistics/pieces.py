"""Serving the target encodings of words, tags and fine bins: a sum of rows of one table."""

import tensorflow as tf

from cctl_tf.dataset.records import Batch
from cctl_tf.layers.statistics.base import StatisticLayer
from cctl_tf.layers.tables import read_rows
from cctl_tf.spec import SOURCE
from cctl_tf.statistics.pieces import PieceEncodings, bin_of


class PieceEncodingsLayer(StatisticLayer):
    statistic_class = PieceEncodings
    statistic: PieceEncodings

    def call(self, batch: Batch, side: str) -> tf.Tensor:
        statistic = self.statistic
        if side == SOURCE and not statistic.shared:
            return tf.zeros([tf.shape(batch["ids"])[0], statistic.width])
        pieces = tf.convert_to_tensor(self.cells(batch, side, statistic.column))
        if statistic.is_number:
            pieces = tf.cast(bin_of(pieces, tf), tf.int32)
        lifts = read_rows(self.tables["lifts"], tf.where((pieces > 0) & (pieces < statistic.size), pieces, 0))
        return tf.gather(tf.asinh(tf.reduce_sum(lifts, axis=1)), statistic.order(side == SOURCE), axis=1)
