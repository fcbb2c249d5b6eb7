"""Pooling a list of embeddings into one."""

import tensorflow as tf
import tf_keras as keras


def masked_mean(values: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """The mean of [batch, length, size] over the places where `mask`, [batch, length], is 1. Zero if there are none."""
    shares = mask / tf.maximum(tf.reduce_sum(mask, axis=1, keepdims=True), 1.0)
    return tf.reduce_sum(values * shares[:, :, None], axis=1)


class HistoryAttention(keras.layers.Layer):
    """The candidate item attends over a history, as in DIN.

        score_j = w · relu(W_q q + W_k k_j + W_p (q ⊙ k_j) + b)
        output  = Σ_j softmax(score)_j k_j

    Takes the query [batch, size], the keys [batch, length, size] and a mask [batch, length], and returns
    [batch, size]. An empty history gives zeros. `w` starts at zero, so the layer starts as a mean.
    """

    def __init__(self, size: int, units: int = 8) -> None:
        super().__init__()
        self._query = self.add_weight("query", [size, units])
        self._bias = self.add_weight("bias", [units], initializer="zeros")
        self._keys = self.add_weight("keys", [2 * size, units])
        self._score = self.add_weight("score", [units, 1], initializer="zeros")

    def call(self, query: tf.Tensor, keys: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
        (_, length, size), units = keys.shape, self._score.shape[0]
        pairs = tf.reshape(tf.concat([keys, keys * query[:, None]], axis=2), [-1, 2 * size])
        asked = query @ self._query + self._bias
        hidden = tf.nn.relu(tf.reshape(pairs @ self._keys, [-1, length, units]) + asked[:, None])
        scores = tf.reshape(tf.reshape(hidden, [-1, units]) @ self._score, [-1, length])
        shares = tf.nn.softmax(scores + 1e4 * (mask - 1)) * mask
        return tf.reduce_sum(keys * shares[:, :, None], axis=1)
