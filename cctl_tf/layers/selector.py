"""The selector, which weighs source rows."""

import numpy as np
import tensorflow as tf
import tf_keras as keras

from cctl_tf.data.manifest import Manifest
from cctl_tf.schema import SOURCE

_SIZE, _UNITS = 8, 32
_ROW_SCALE = 0.1  # The aligned row has many noisy columns, so the selector learns from it slowly.


class Selector(keras.layers.Layer):
    """The logit of `p_i`, the weight of a source row.

        logit = w · relu(W_row aligned + W_own [e_1(value_1), e_2(value_2), ...] + b) + c

    `e` are embeddings of its own for the source's columns of few values. Takes the aligned rows [batch, width] and
    the records' ids, and returns [batch]. Every weight starts at one half.

    Attributes:
        blocks: The rows of `table` for each of those columns' vocabularies.
    """

    def __init__(self, manifest: Manifest, width: int) -> None:
        super().__init__()
        self.blocks, self._cells = own_blocks(manifest), []
        starts = []
        for field in manifest.fields[SOURCE]:
            if field.is_scalar and field.vocabulary in self.blocks:
                self._cells.append(manifest.cells(SOURCE, field.name)[0])
                starts.append(self.blocks[field.vocabulary].start)
        self._starts = np.array(starts, np.int32)
        rows = max((block.stop for block in self.blocks.values()), default=1)
        self.table = self.add_weight("table", [rows, _SIZE], initializer=keras.initializers.RandomNormal(stddev=0.3))
        self._own = self.add_weight("own", [max(len(starts), 1) * _SIZE, _UNITS])
        self._row = self.add_weight("row", [width, _UNITS], initializer="zeros")
        self._bias = self.add_weight("bias", [_UNITS], initializer=keras.initializers.Constant(0.1))
        self._output = self.add_weight("output", [_UNITS, 1], initializer="zeros")
        self._offset = self.add_weight("offset", [], initializer="zeros")

    def call(self, aligned: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
        hidden = aligned @ (_ROW_SCALE * self._row)
        if self._cells:
            rows = tf.maximum(tf.gather(ids, self._cells, axis=1), 0) + self._starts
            own = tf.gather(tf.convert_to_tensor(self.table), rows)
            hidden += tf.reshape(own, [-1, len(self._cells) * _SIZE]) @ self._own
        return (tf.nn.relu(tf.nn.bias_add(hidden, self._bias)) @ self._output)[:, 0] + self._offset


def own_blocks(manifest: Manifest) -> dict[str, range]:
    blocks, start = {}, 0
    for field in manifest.fields[SOURCE]:
        if field.is_scalar and (vocabulary := manifest.vocabularies[field.vocabulary]).few:
            blocks[field.vocabulary] = range(start, start := start + vocabulary.size)
    return blocks
