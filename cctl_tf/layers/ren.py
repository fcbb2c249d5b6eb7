"""The Representation Enhancement Network."""

from collections.abc import Mapping

import tensorflow as tf
import tf_keras as keras

from cctl_tf.layers.attention import masked_mean
from cctl_tf.layers.embeddings import Embedded

# Added to squared lengths. The prior draws vectors to zero, where a plain cosine's gradient has no bound.
_SOFTENING = 1e-2


def cosine(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    lengths = [tf.reduce_sum(tf.square(vectors), axis=-1) + _SOFTENING for vectors in (left, right)]
    return tf.reduce_sum(left * right, axis=-1) * tf.math.rsqrt(lengths[0] * lengths[1])


class RepresentationEnhancement(keras.layers.Layer):
    """Keeps a shared id's per-domain parts distinct, and makes one user's pooled histories agree.

        loss = mean over shared ids of cos(id_source, id_target) − cos(history_source, history_target)

    Takes the embeddings of `Layout.paired_rows` and those rows, and returns a loss for each row, [batch].
    """

    def call(self, embedded: Mapping[str, Embedded], rows: Mapping[str, tf.Tensor]) -> tf.Tensor:
        loss = 0.0
        if "source_ids" in rows:
            loss += tf.reduce_mean(cosine(embedded["source_ids"].vectors, embedded["target_ids"].vectors), axis=1)
        if "source_history" in rows:
            names = "source_history", "target_history"
            loss -= cosine(
                *(masked_mean(embedded[name].vectors, tf.cast(rows[name] > 0, tf.float32)) for name in names)
            )
        return loss
