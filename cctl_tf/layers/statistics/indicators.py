"""Serving the one-hot codes of columns with few values."""

import tensorflow as tf

from cctl_tf.dataset.records import Batch
from cctl_tf.layers.statistics.base import StatisticLayer
from cctl_tf.layers.tables import read_rows
from cctl_tf.spec import SOURCE
from cctl_tf.statistics.indicators import Indicators


class IndicatorsLayer(StatisticLayer):
    """Its columns must be ids, whose one cell is their category."""

    statistic_class = Indicators
    statistic: Indicators

    def call(self, batch: Batch, side: str) -> tf.Tensor:
        statistic = self.statistic
        names = statistic.read_by(side == SOURCE)
        if not names:
            return tf.zeros([tf.shape(batch["ids"])[0], statistic.width])
        categories = tf.gather(batch["ids"], [self.columns[side].cells(name).start for name in names], axis=1)
        spans = [statistic.spans[name] for name in names]
        table_rows = tf.where(categories < list(map(len, spans)), categories, 0) + [span.start for span in spans]
        places = read_rows(self.tables["places"], table_rows)
        return tf.reduce_sum(tf.one_hot(places - 1, statistic.width), axis=1)
