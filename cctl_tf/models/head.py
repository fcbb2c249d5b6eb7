"""The dense part of a tower for one label: from a row's embeddings and numbers to its logit."""

import dataclasses

import numpy as np
import tensorflow as tf
import tf_keras as keras

from cctl_tf.layers.san import SemanticAlign


def _linear_weight(layer: keras.layers.Layer, initial: np.ndarray) -> tf.Variable | np.ndarray:
    """Adds the weight of the linear term, [dense width, 1], to a layer.

    An empty weight stays a plain array, because TensorFlow crashes when workers exchange an empty tensor.
    """
    if not initial.size:
        return initial
    return layer.add_weight("linear", initial.shape, initializer=keras.initializers.Constant(initial))


class SourceSide(keras.layers.Layer):
    """The weights of a head that only source rows use. An export leaves them out.

    Args:
        offsets: For each source, the initial difference between its intercept and the target's.
        linear: The initial weight of the sources' linear term, [dense width, 1].
        san: The semantic align network; None to pass source rows to the backbone unchanged.
    """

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

    The target and the sources each have their own `w`. It starts at 1 on the additive model's effects and at 0
    elsewhere, and the backbone's output starts near 0, so an untrained head already computes the additive model.

    Args:
        linear: The initial `w`, [dense width, 1].
        offset: The target's initial intercept.
        source: The part for source rows; None for a head that takes none.
    """

    def __init__(
        self, backbone: keras.layers.Layer, linear: np.ndarray, offset: float, source: SourceSide | None
    ) -> None:
        super().__init__()
        self.offset = self.add_weight("offset", [], initializer=keras.initializers.Constant(offset))
        self.linear = _linear_weight(self, linear)
        self.backbone = backbone
        self.source = source

    def call(self, inputs: HeadInputs, training: bool = False) -> tuple[tf.Tensor, tf.Tensor]:
        aligned = tf.concat([inputs.vectors, inputs.dense], axis=1)
        linear = inputs.dense @ self.linear
        if inputs.extra is not None:
            assert self.source is not None
            is_source = tf.reduce_sum(inputs.source, axis=1, keepdims=True) > 0
            source_linear = inputs.dense @ self.source.linear + inputs.source @ self.source.offsets
            linear = tf.where(is_source, source_linear, linear)
            if self.source.san:
                aligned = self.source.san(aligned, inputs.extra, inputs.source)
        deep = tf.cast(self.backbone(aligned, training=training), tf.float32)
        return deep + tf.squeeze(linear, 1) + self.offset, aligned
