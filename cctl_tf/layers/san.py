"""The Semantic Align Network."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras as keras


@keras.saving.register_keras_serializable("cctl_tf")
class SemanticAlign(keras.layers.Layer):
    """One small MLP for each source and token, which maps a source row's token into the target's.

        aligned_t = slots_t + W2_t relu(W1_t [slots_t, extra_t] + b_t)    for source rows
        aligned_t = slots_t                                               for target rows

    Takes `slots` [batch, len(tokens)], `extra` [batch, len(extra_tokens)] and `source` [batch, sources], which is
    one-hot for a source row and zero for a target row. Returns [batch, len(tokens)]. `W2` starts at zero, and all the
    MLPs run as one block-diagonal product.

        SemanticAlign([0, 0, 1], [1], units=8)(tf.ones([4, 3]), tf.ones([4, 1]), tf.ones([4, 1]))  # [4, 3]

    Args:
        tokens: A number for the token of each column of `slots`.
        extra_tokens: Likewise for `extra`, the columns that only sources have.
        units: Hidden units for each token.
    """

    def __init__(
        self, tokens: Sequence[int], extra_tokens: Sequence[int], units: int, sources: int = 1, **options: Any
    ) -> None:
        super().__init__(**options)
        self._sizes = {
            "tokens": list(map(int, tokens)),
            "extra_tokens": list(map(int, extra_tokens)),
            "units": units,
            "sources": sources,
        }
        # The hidden layer has `units` units for each token, once for each source. The masks connect a unit only to
        # the columns of its own token, and switch it on only for rows of its own source.
        unit_tokens_of_one_source = np.repeat(np.unique(tokens), units)
        unit_tokens = np.tile(unit_tokens_of_one_source, sources)  # [hidden]
        input_tokens = np.concatenate([tokens, extra_tokens])
        self._inward_mask = (input_tokens[:, None] == unit_tokens).astype(np.float32)  # [inputs, hidden]
        self._outward_mask = (unit_tokens[:, None] == np.array(tokens)).astype(np.float32)  # [hidden, slots]
        units_per_source = len(unit_tokens_of_one_source)
        self._source_mask = np.repeat(np.eye(sources, dtype=np.float32), units_per_source, axis=1)  # [sources, hidden]
        self.inward = self.add_weight("inward", self._inward_mask.shape)
        self.bias = self.add_weight("bias", [len(unit_tokens)], initializer="zeros")
        self.outward = self.add_weight("outward", self._outward_mask.shape, initializer="zeros")

    def call(self, slots: tf.Tensor, extra: tf.Tensor, source: tf.Tensor) -> tf.Tensor:
        inputs = tf.concat([slots, extra], axis=1) if extra.shape[1] else slots
        hidden = tf.nn.relu(tf.nn.bias_add(inputs @ (self.inward * self._inward_mask), self.bias))
        hidden = hidden * (source @ self._source_mask)  # All zero for a target row
        return slots + hidden @ (self.outward * self._outward_mask)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | dict(self._sizes)
