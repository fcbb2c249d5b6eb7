"""The Semantic Align Network."""

import numpy as np
import tensorflow as tf
import tf_keras as keras


class SemanticAlign(keras.layers.Layer):
    """One small MLP for each token, which maps a source row's token into the target's.

        aligned_t = slots_t + W2_t relu(W1_t [slots_t, extra_t] + b_t)    for source rows
        aligned_t = slots_t                                               for target rows

    `W2` starts at zero. The three MLPs run as one block-diagonal product.

    Args:
        tokens: The token of each column of `slots`, which is [batch, len(tokens)].
        extra_tokens: Likewise for `extra`, the columns that only the source has.
        units: Hidden units for each token.
    """

    def __init__(self, tokens: np.ndarray, extra_tokens: np.ndarray, units: int) -> None:
        super().__init__()
        hidden = np.repeat(np.unique(tokens), units)
        self._inward_mask = (np.concatenate([tokens, extra_tokens])[:, None] == hidden).astype(np.float32)
        self._outward_mask = (hidden[:, None] == tokens).astype(np.float32)
        self._inward = self.add_weight("inward", self._inward_mask.shape)
        self._bias = self.add_weight("bias", [len(hidden)], initializer="zeros")
        self._outward = self.add_weight("outward", self._outward_mask.shape, initializer="zeros")

    def call(self, slots: tf.Tensor, extra: tf.Tensor, is_source: tf.Tensor) -> tf.Tensor:
        both = tf.concat([slots, extra], axis=1) if extra.shape[1] else slots
        hidden = tf.nn.relu(tf.nn.bias_add(both @ (self._inward * self._inward_mask), self._bias))
        return slots + (hidden * is_source[:, None]) @ (self._outward * self._outward_mask)
