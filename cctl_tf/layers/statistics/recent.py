"""Serving decayed counts: one gather from one table."""

import tensorflow as tf

from cctl_tf.dataset.records import Batch
from cctl_tf.layers.statistics.base import StatisticLayer
from cctl_tf.layers.tables import read_rows
from cctl_tf.spec import SOURCE
from cctl_tf.statistics.recent import RecentCounts


class RecentCountsLayer(StatisticLayer):
    statistic_class = RecentCounts
    statistic: RecentCounts

    def call(self, batch: Batch, side: str) -> tf.Tensor:
        statistic = self.statistic
        if side == SOURCE and statistic.sides == 1:
            return tf.zeros([tf.shape(batch["ids"])[0], statistic.width])
        values = tf.convert_to_tensor(self.categories(batch, side, statistic.recent.column))
        features = read_rows(self.tables["features"], tf.where(values < statistic.size, values, 0))
        return tf.gather(features, statistic.order(side == SOURCE), axis=1)
