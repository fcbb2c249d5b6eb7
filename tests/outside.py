"""A column kind, a transfer method and a backbone, each added from outside the package."""

import gin
import tensorflow as tf
import tf_keras as keras

from cctl_tf.features import Feature, Slot
from cctl_tf.io import cells
from cctl_tf.layers import MLP
from cctl_tf.transfer import Method


class Hour(Feature):
    """An epoch time, as the sine of its hour of the day."""

    kind, slot, staged_type = "hour", Slot.DENSE, "DOUBLE"

    def parse(self, table, logs):
        return cells.number(table.need(self.name))

    def encode(self, values, lookup):
        return tf.expand_dims(tf.sin(values % 86_400 * (6.2832 / 86_400)), 1)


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
