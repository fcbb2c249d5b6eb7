"""Backbones: from a row's aligned input to its logit."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
import tf_keras as keras

from cctl_tf.layers import recommenders
from cctl_tf.registry import Registry

BACKBONES = Registry("backbone", "cctl_tf.layers")
_OUTPUT_STDDEV = 0.05  # Small output weights start the logit near zero.
_CROSS_LAYERS = 2  # Each adds a degree, so two give products of up to three inputs.


class MLP(keras.layers.Layer):
    """`logit = w · mlp(x)`, from [batch, width] to [batch]. The other backbones build on it, and so can yours.

        MLP([64, 32], fields=2, size=8)(tf.ones([4, 20]))  # [4]

    Its layers get `training` from Keras, and their regularisers add to the loss. A subclass in this package is found
    by its name in lower case.

    Args:
        units: The width of each hidden layer.
        fields: The input starts with this many embeddings.
        size: The width of each embedding.
    """

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("cctl_tf."):
            BACKBONES.add(cls.__name__.lower(), keras.saving.register_keras_serializable("cctl_tf")(cls))

    def __init__(self, units: Sequence[int], fields: int, size: int, **options: Any) -> None:
        super().__init__(**options)
        self.units = tuple(units)
        self.fields = fields
        self.size = size
        self.hidden = recommenders.load().layers.blocks.MLP(list(units), final_activation="relu")
        self.top = keras.layers.Dense(
            1, use_bias=False, kernel_initializer=keras.initializers.RandomNormal(stddev=_OUTPUT_STDDEV)
        )

    def embeddings(self, inputs: tf.Tensor) -> tf.Tensor:
        """Returns the embeddings that the input starts with, [batch, fields, size]."""
        return tf.reshape(inputs[:, : self.fields * self.size], [tf.shape(inputs)[0], self.fields, self.size])

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        return tf.squeeze(self.top(self.hidden(inputs)), axis=1)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"units": list(self.units), "fields": self.fields, "size": self.size}


BACKBONES.add("mlp", keras.saving.register_keras_serializable("cctl_tf")(MLP))


class DeepFM(MLP):
    """`logit = w · mlp(x) + Σ_{i<j} e_i · e_j`. The first-order terms are the tower's biases."""

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        if self.fields < 2:
            return super().call(inputs)
        embeddings = self.embeddings(inputs)
        # The factorisation machine's identity: Σ_{i<j} e_i · e_j = (‖Σ e_i‖² − Σ ‖e_i‖²) / 2.
        square_of_sum = tf.reduce_sum(tf.square(tf.reduce_sum(embeddings, axis=1)), axis=1)
        deep_logit = super().call(inputs)
        sum_of_squares = tf.reduce_sum(tf.square(embeddings), axis=[1, 2])
        return deep_logit + (square_of_sum - sum_of_squares) / 2


class DCN(MLP):
    """DCN-v2, stacked: two cross layers `x ← x₀ ⊙ (W x + b) + x`, then the MLP."""

    def __init__(self, units: Sequence[int], fields: int, size: int, **options: Any) -> None:
        super().__init__(units, fields, size, **options)
        self.crosses = [recommenders.load().layers.dcn.Cross() for _ in range(_CROSS_LAYERS)]

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        crossed = inputs
        for cross in self.crosses:
            crossed = cross(inputs, crossed)
        return super().call(crossed)


class DLRM(MLP):
    """`logit = w · mlp([x, every e_i · e_j])`."""

    def __init__(self, units: Sequence[int], fields: int, size: int, **options: Any) -> None:
        super().__init__(units, fields, size, **options)
        self.interaction = recommenders.load().layers.feature_interaction.DotInteraction(skip_gather=True)

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        if self.fields > 1:
            dot_products = self.interaction(tf.unstack(self.embeddings(inputs), axis=1))
            inputs = tf.concat([inputs, dot_products], axis=1)
        return super().call(inputs)
