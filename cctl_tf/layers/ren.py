"""The Representation Enhancement Network."""

import tensorflow as tf
import tf_keras as keras

# Added to squared lengths. The prior draws vectors to zero, where a plain cosine's gradient has no bound.
_SOFTENING = 1e-2


def cosine(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    """Returns the softened cosine `a · b / √((‖a‖² + ε)(‖b‖² + ε))`, [...], of two tensors of [..., size]."""
    left_squared_length = tf.reduce_sum(tf.square(left), axis=-1) + _SOFTENING
    right_squared_length = tf.reduce_sum(tf.square(right), axis=-1) + _SOFTENING
    return tf.reduce_sum(left * right, axis=-1) * tf.math.rsqrt(left_squared_length * right_squared_length)


@keras.saving.register_keras_serializable("cctl_tf")
class RepresentationEnhancement(keras.layers.Layer):
    """Keeps a shared id's per-domain parts distinct, and makes one user's pooled histories agree.

        loss = mean over shared ids of cos(id_source, id_target) − cos(history_source, history_target)

    Takes a dict with either or both of two pairs, and returns a loss for each row, [batch].

        RepresentationEnhancement()({
            "source_ids": tf.ones([4, 2, 8]), "target_ids": tf.ones([4, 2, 8]),  # [batch, ids, size]
            "source_history": tf.ones([4, 8]), "target_history": tf.ones([4, 8]),  # [batch, size]
        })
    """

    def call(self, vectors: dict[str, tf.Tensor]) -> tf.Tensor:
        terms = []
        if "source_ids" in vectors:
            terms.append(tf.reduce_mean(cosine(vectors["source_ids"], vectors["target_ids"]), axis=1))
        if "source_history" in vectors:
            terms.append(-cosine(vectors["source_history"], vectors["target_history"]))
        return tf.add_n(terms)
