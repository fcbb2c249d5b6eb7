"""Backbones: from a row's aligned input to its logit."""

import pkgutil
from collections.abc import Sequence

import tensorflow as tf
import tensorflow_recommenders as tfrs
import tf_keras as keras

from cctl_tf.errors import UserError, nearest


class MLP(keras.layers.Layer):
    """`logit = w · mlp(x)`, from [batch, width] to [batch]. The other backbones build on it, and so can yours.

    Args:
        units: The hidden layers.
        fields: The input starts with this many embeddings.
        size: The width of each.
    """

    def __init__(self, units: Sequence[int], fields: int, size: int) -> None:
        super().__init__()
        self.fields, self.size = fields, size
        self.hidden = tfrs.layers.blocks.MLP(list(units), final_activation="relu")
        self.top = keras.layers.Dense(
            1, use_bias=False, kernel_initializer=keras.initializers.RandomNormal(stddev=0.05)
        )

    def embeddings(self, inputs: tf.Tensor) -> tf.Tensor:
        """[batch, fields, size]"""
        return tf.reshape(inputs[:, : self.fields * self.size], [tf.shape(inputs)[0], self.fields, self.size])

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.squeeze(self.top(self.hidden(inputs)), axis=1)


class DeepFM(MLP):
    """`logit = w · mlp(x) + Σ_{i<j} e_i · e_j`. The first-order terms are the tower's biases."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        embeddings = self.embeddings(inputs)
        squares = tf.reduce_sum(tf.square(tf.reduce_sum(embeddings, axis=1)), axis=1)
        return super().call(inputs) + (squares - tf.reduce_sum(tf.square(embeddings), axis=[1, 2])) / 2


class DCN(MLP):
    """DCN-v2, stacked: two cross layers `x ← x₀ ⊙ (W x + b) + x`, then the MLP."""

    def __init__(self, units: Sequence[int], fields: int, size: int) -> None:
        super().__init__(units, fields, size)
        self.crosses = [tfrs.layers.dcn.Cross() for _ in range(2)]

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        crossed = inputs
        for cross in self.crosses:
            crossed = cross(inputs, crossed)
        return super().call(crossed)


class DLRM(MLP):
    """`logit = w · mlp([x, every e_i · e_j])`."""

    def __init__(self, units: Sequence[int], fields: int, size: int) -> None:
        super().__init__(units, fields, size)
        self.interaction = tfrs.layers.feature_interaction.DotInteraction(skip_gather=True)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        if self.fields > 1:
            inputs = tf.concat([inputs, self.interaction(tf.unstack(self.embeddings(inputs), axis=1))], axis=1)
        return super().call(inputs)


BACKBONES = {"mlp": MLP, "deepfm": DeepFM, "dcn": DCN, "dlrm": DLRM}


def find(name: str) -> type[keras.layers.Layer]:
    """A backbone by its name, or a class by its import path."""
    if ":" not in name:
        if name not in BACKBONES:
            raise UserError(f"Network.backbone cannot be {name!r}; {nearest(name, BACKBONES)}")
        return BACKBONES[name]
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"Network.backbone: cannot import {name!r}: {error}") from error
