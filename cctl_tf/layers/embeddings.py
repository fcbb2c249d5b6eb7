"""A vector and a bias for each id."""

from typing import Any, NamedTuple

import tensorflow as tf
import tf_keras as keras

from cctl_tf.layers import tables

_INITIAL_SCALE = 0.05


class Embedded(NamedTuple):
    """Table rows: `vectors` is [..., size] and `biases` is [...]."""

    vectors: tf.Tensor
    biases: tf.Tensor


@keras.saving.register_keras_serializable("cctl_tf")
class Embeddings(keras.layers.Layer):
    """Looks up indexes of any shape, or a dict of such. The biases are meant to add straight to the logit.

        embedded = Embeddings(rows=100, size=8)(tf.constant([[3, 7]]))
        embedded.vectors  # [1, 2, 8]
        embedded.biases   # [1, 2]

    Args:
        seed: Draws the first vectors. With None they are zero, for a table that is about to be loaded.
        trainable: False suits an optimiser that writes rows back itself, as `training.optimizers` does.
    """

    def __init__(self, rows: int, size: int, seed: int | None = 0, **options: Any) -> None:
        super().__init__(**options)
        self.rows, self.size, self.seed = rows, size, seed
        self.vectors = self.add_weight("vectors", [rows, size], initializer="zeros", trainable=self.trainable)
        self.biases = self.add_weight("biases", [rows], initializer="zeros", trainable=self.trainable)
        # An initializer would have a large table in memory twice.
        for at in tables.chunks([rows, size]) if seed is not None else ():
            drawn = tf.random.stateless_uniform([len(at), size], [seed, at[0]], -_INITIAL_SCALE, _INITIAL_SCALE)
            tables.fill_rows(self.vectors, at, drawn)

    def call(self, indexes: Any) -> Any:
        def look_up(rows: tf.Tensor) -> Embedded:
            return Embedded(tables.read_rows(self.vectors, rows), tables.read_rows(self.biases, rows))

        return tf.nest.map_structure(look_up, indexes)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"rows": self.rows, "size": self.size, "seed": self.seed}
