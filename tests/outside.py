"""A column kind, a statistic, a transfer method and a backbone, each added from outside the package."""

import dataclasses

import gin
import numpy as np
import tensorflow as tf
import tf_keras as keras

from cctl_tf.features import Feature, Slot
from cctl_tf.io import cells
from cctl_tf.layers import MLP
from cctl_tf.layers.statistics import StatisticLayer
from cctl_tf.layers.tables import read_rows
from cctl_tf.statistics import ArraySpec, Statistic
from cctl_tf.statistics.arrays import move_rows
from cctl_tf.transfer import Method


class Hour(Feature):
    """An epoch time, as the sine of its hour of the day."""

    kind, slot, staged_type = "hour", Slot.DENSE, "DOUBLE"

    def parse(self, table, logs):
        return cells.number(table.need(self.name))

    def encode(self, values, lookup):
        return tf.expand_dims(tf.sin(values % 86_400 * (6.2832 / 86_400)), 1)


class UserRate(Statistic):
    """A user's click rate in all domains together, as (clicks − non-clicks) / (rows + 2). Users must be shared."""

    token, width = "user", 1

    @property
    def user(self):
        return self.schema.target.ids["user"]

    def table_specs(self, served=False):
        return {"sums": ArraySpec((self.schema.target.fields[self.user].categories, 2))}

    def partial_fit(self, logs, folds):
        sums = self.array("sums").copy()
        for rows in logs:
            label, weight, _ = rows.observations()
            np.add.at(sums, rows.columns[self.user], np.stack([weight * (2 * label - 1), weight], axis=1))
        sums[0] = 0  # Unknown users have nothing in common.
        return self.with_arrays({"sums": sums})

    def transform(self, rows, domain=0):
        sums = self.array("sums")[rows.columns[self.user]]
        return sums[:, :1] / (sums[:, 1:] + 2)

    def remap(self, schema, remapping):
        sums = move_rows(self.array("sums"), remapping.target[self.user], schema.target.fields[self.user].categories)
        return dataclasses.replace(self, schema=schema, arrays={"sums": sums})


class UserRateLayer(StatisticLayer):
    statistic_class = UserRate
    personal_tables = ("sums",)

    def call(self, batch, side):
        if "sums" not in self.tables:  # An export without histories
            return tf.zeros([tf.shape(batch["ids"])[0], 1])
        user, table = self.categories(batch, side, self.statistic.user), self.tables["sums"]
        # The control's table has no rows for the ids that only a source has.
        sums = read_rows(table, tf.where(user < table.shape[0], user, 0))
        return sums[:, :1] / (sums[:, 1:] + 2)


@gin.configurable
class Discounted(Method):
    """Every source row counts for the same fraction of a target row."""

    def __init__(self, context, fraction=0.5):
        super().__init__(context)
        self._fraction = fraction

    def source_weights(self, source):
        return self._fraction * source["weight"]


@gin.configurable
class Deep(MLP):
    def __init__(self, units, fields, size, depth=1, l2=0.0):
        super().__init__(units, fields, size)
        self.norm, self.drop = keras.layers.BatchNormalization(), keras.layers.Dropout(0.1)
        self.stack = [keras.layers.Dense(4, "tanh", kernel_regularizer=keras.regularizers.L2(l2)) for _ in range(depth)]

    def call(self, inputs, training=False):
        hidden = self.drop(self.norm(inputs, training=training), training=training)
        for layer in self.stack:
            hidden = layer(hidden)
        return super().call(hidden)
