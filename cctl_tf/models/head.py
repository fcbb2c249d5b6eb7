"""The dense part of a tower for one label: from a row's embeddings and numbers to its logit."""

import dataclasses

import numpy as np
import tensorflow as tf
import tf_keras as keras

from cctl_tf.layers.san import SemanticAlign


def _linear_weight(layer: keras.layers.Layer, first: np.ndarray) -> tf.Variable | np.ndarray:
    """With no numbers to weigh it is no variable: TensorFlow crashes when workers exchange an empty tensor."""
    if not first.size:
        return first
    return layer.add_weight("linear", first.shape, initializer=keras.initializers.Constant(first))


class SourceSide(keras.layers.Layer):
    """All of a head that only source rows use, which an export leaves out."""

    def __init__(self, offsets: list[float], linear: np.ndarray, san: SemanticAlign | None) -> None:
        super().__init__()
        self.offsets = self.add_weight("offsets", [len(offsets), 1], initializer=keras.initializers.Constant(offsets))
        self.linear = _linear_weight(self, linear)
        self.san = san


@dataclasses.dataclass(frozen=True)
class HeadInputs:
    """A batch, as a head takes it.

    Attributes:
        vectors: [batch, fields × size], the embeddings.
        dense: [batch, width], the numbers and target encodings.
        extra: [batch, width], what only sources have; None if no row is a source's.
        source: [batch, sources], one-hot for a source row and zero for a target row.
    """

    vectors: tf.Tensor
    dense: tf.Tensor
    extra: tf.Tensor | None
    source: tf.Tensor


class Head(keras.layers.Layer):
    """Returns the logits, [batch], and the aligned rows `x`, [batch, width].

        x     = SAN([vectors, dense])
        logit = backbone(x) + w · dense + the domain's offset

    The target and the sources each have their own `w`. It starts at 1 on the effects and the backbone near 0, so an
    untrained head is already the additive model of the target encodings.

    Args:
        linear: The first `w`, [dense width, 1].
        offset: The target's first offset.
        source: The part for source rows; None for a head that takes none.
    """

    def __init__(
        self, backbone: keras.layers.Layer, linear: np.ndarray, offset: float, source: SourceSide | None
    ) -> None:
        super().__init__()
        self.offset = self.add_weight("offset", [], initializer=keras.initializers.Constant(offset))
        self.linear = _linear_weight(self, linear)
        self.backbone, self.source = backbone, source

    def call(self, inputs: HeadInputs, training: bool = False) -> tuple[tf.Tensor, tf.Tensor]:
        aligned = tf.concat([inputs.vectors, inputs.dense], axis=1)
        linear = inputs.dense @ self.linear
        if inputs.extra is not None:
            assert self.source is not None
            is_source = tf.reduce_sum(inputs.source, axis=1, keepdims=True) > 0
            linear = tf.where(
                is_source, inputs.dense @ self.source.linear + inputs.source @ self.source.offsets, linear
            )
            if self.source.san:
                aligned = self.source.san(aligned, inputs.extra, inputs.source)
        deep = tf.cast(self.backbone(aligned, training=training), tf.float32)
        return deep + tf.squeeze(linear, 1) + self.offset, aligned
