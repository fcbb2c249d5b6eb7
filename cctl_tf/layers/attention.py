"""Pooling a list of embeddings into one."""

from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras as keras

_MASK_PENALTY = 1e4  # Taken off the score of padding, so that the softmax gives it no weight and stays finite.


def masked_mean(values: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Averages `values`, [batch, length, size], where `mask`, [batch, length], is 1. An empty row gives zeros."""
    weights = mask / tf.maximum(tf.reduce_sum(mask, axis=1, keepdims=True), 1.0)
    return tf.reduce_sum(values * tf.expand_dims(weights, 2), axis=1)


@keras.saving.register_keras_serializable("cctl_tf")
class HistoryAttention(keras.layers.Layer):
    """The candidate item attends over a history, as in DIN.

        score_j = w · relu(W_q q + W_k k_j + W_p (q ⊙ k_j) + b) + r_j
        output  = Σ_j softmax(score)_j k_j

    Takes the query [batch, size], the keys [batch, length, size] and a mask [batch, length], and returns
    [batch, size]. An empty history gives zeros. `w` starts at zero, so the layer starts as a mean.

    With `positions`, histories have that length and end with their latest item. `r` is then a learnt preference for
    each place, which starts as −log(1 + age): the weights fall off as 1, 1/2, 1/3 and so on.

        HistoryAttention(size=8)(tf.ones([4, 8]), tf.ones([4, 10, 8]), tf.ones([4, 10]))  # [4, 8]
    """

    def __init__(self, size: int, units: int = 8, positions: int = 0, **options: Any) -> None:
        super().__init__(**options)
        self.size = size
        self.units = units
        self.query = self.add_weight("query", [size, units])
        self.bias = self.add_weight("bias", [units], initializer="zeros")
        self.keys = self.add_weight("keys", [2 * size, units])
        self.score = self.add_weight("score", [units, 1], initializer="zeros")
        self.positions = positions
        if positions:
            start = keras.initializers.Constant(-np.log(np.arange(positions, 0, -1)))
            self.recency = self.add_weight("recency", [positions], initializer=start)

    def call(self, query: tf.Tensor, keys: tf.Tensor, present: tf.Tensor) -> tf.Tensor:
        length = keys.shape[1]
        keys_and_products = tf.concat([keys, keys * tf.expand_dims(query, 1)], axis=2)
        keys_and_products = tf.reshape(keys_and_products, [-1, 2 * self.size])
        query_term = tf.expand_dims(query @ self.query + self.bias, 1)  # [batch, 1, units]
        key_term = tf.reshape(keys_and_products @ self.keys, [-1, length, self.units])
        hidden = tf.nn.relu(key_term + query_term)
        scores = tf.reshape(tf.reshape(hidden, [-1, self.units]) @ self.score, [-1, length])
        if self.positions:
            scores += self.recency
        weights = tf.nn.softmax(scores + _MASK_PENALTY * (present - 1)) * present
        return tf.reduce_sum(keys * tf.expand_dims(weights, 2), axis=1)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"size": self.size, "units": self.units, "positions": self.positions}
