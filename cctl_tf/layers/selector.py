"""The selector, which weighs source rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras as keras

_ROW_SCALE = 0.1  # The aligned row has many noisy columns, so the selector learns from it slowly.
_EMBEDDING_STDDEV = 0.3  # Large enough that a column's values differ in the hidden layer from the first step.
_INITIAL_BIAS = 0.1  # Above zero, so that most ReLUs start active.


@keras.saving.register_keras_serializable("cctl_tf")
class Selector(keras.layers.Layer):
    """The logit of `p_i`, the weight of a source row.

        logit = w · relu(W_row aligned + W_own [e_1(value_1), e_2(value_2), ...] + b) + c

    `e` are embeddings of its own, for columns of low cardinality. Takes the aligned rows [batch, width] and those
    columns' indexes [batch, len(cardinalities)], and returns [batch]. It starts at 0.

        Selector(width=3, cardinalities=[5, 2])(tf.ones([4, 3]), tf.zeros([4, 2], tf.int32))  # [4]

    Attributes:
        starts: Each column's first row in `table`.
        table: The embeddings `e` of all columns, one block after another.
        own, row, bias, top, offset: `W_own`, `W_row`, `b`, `w` and `c`. Checkpoints hold them under these names.
    """

    def __init__(
        self, width: int, cardinalities: Sequence[int], size: int = 8, units: int = 32, **options: Any
    ) -> None:
        super().__init__(**options)
        self._sizes = {"width": width, "cardinalities": list(cardinalities), "size": size, "units": units}
        self.starts = np.cumsum([0, *cardinalities], dtype=np.int32)[:-1]
        normal = keras.initializers.RandomNormal(stddev=_EMBEDDING_STDDEV)
        rows = max(sum(cardinalities), 1)
        self.table = self.add_weight("table", [rows, size], initializer=normal)
        self.own = self.add_weight("own", [max(len(cardinalities), 1) * size, units])
        self.row = self.add_weight("row", [width, units], initializer="zeros")
        self.bias = self.add_weight("bias", [units], initializer=keras.initializers.Constant(_INITIAL_BIAS))
        self.top = self.add_weight("top", [units, 1], initializer="zeros")
        self.offset = self.add_weight("offset", [], initializer="zeros")

    def call(self, aligned: tf.Tensor, indexes: tf.Tensor) -> tf.Tensor:
        hidden = aligned @ (_ROW_SCALE * self.row)
        if len(self.starts):
            embedded = tf.gather(tf.convert_to_tensor(self.table), indexes + self.starts)
            hidden += tf.reshape(embedded, [-1, self.own.shape[0]]) @ self.own
        hidden = tf.nn.relu(tf.nn.bias_add(hidden, self.bias))
        return tf.squeeze(hidden @ self.top, 1) + self.offset

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | dict(self._sizes)
