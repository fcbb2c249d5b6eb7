"""A vector and a bias for each id."""

from typing import Any, NamedTuple

import tensorflow as tf
import tf_keras as keras

from cctl_tf.layers import tables

_INITIAL_SCALE = 0.05  # Vectors start uniform within ± this, as those of Keras's own Embedding do.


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
        self.rows = rows
        self.size = size
        self.seed = seed
        self.vectors = self.add_weight("vectors", [rows, size], initializer="zeros", trainable=self.trainable)
        self.biases = self.add_weight("biases", [rows], initializer="zeros", trainable=self.trainable)
        if seed is not None:
            self._draw_vectors(seed)

    def _draw_vectors(self, seed: int) -> None:
        """Fills the table a chunk at a time. A Keras initializer would have a large table in memory twice."""
        for rows in tables.chunks([self.rows, self.size]):
            chunk_seed = [seed, rows[0]]
            vectors = tf.random.stateless_uniform([len(rows), self.size], chunk_seed, -_INITIAL_SCALE, _INITIAL_SCALE)
            tables.fill_rows(self.vectors, rows, vectors)

    def call(self, indexes: Any) -> Any:
        def look_up(rows: tf.Tensor) -> Embedded:
            return Embedded(tables.read_rows(self.vectors, rows), tables.read_rows(self.biases, rows))

        return tf.nest.map_structure(look_up, indexes)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"rows": self.rows, "size": self.size, "seed": self.seed}
