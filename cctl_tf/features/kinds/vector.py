"""A column of vectors, such as a pretrained encoder's."""

import dataclasses
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from cctl_tf.errors import UserError
from cctl_tf.features import tensors
from cctl_tf.features.base import Feature, Lookup, Slot
from cctl_tf.io import lists, sql
from cctl_tf.io.cells import Parsed
from cctl_tf.io.tables import Table
from cctl_tf.settings import Logs


@dataclasses.dataclass(frozen=True)
class Vector(Feature):
    """A vector of `width` numbers, scaled to unit length. A missing one is all zeros."""

    kind = "vector"
    slot = Slot.DENSE
    staged_type = "FLOAT[]"
    is_content = True

    width: int = 0
    example_type: str = "float32"

    def survey(self, table: Table, logs: Logs) -> Self:
        """Takes `width` from the first row that holds a vector."""
        vector = lists.vector(table.need(self.name), logs.separator, None).value
        with sql.blaming(table.file.path):
            lengths = table.db.run(f"SELECT len({vector}) {table.rows} WHERE len({vector}) > 0 LIMIT 1")
        if not lengths:
            raise UserError(f"{table.file.path}, column {self.name!r}: no row holds a vector")
        return dataclasses.replace(self, width=lengths[0][0])

    def parse(self, table: Table, logs: Logs) -> Parsed:
        return lists.vector(table.need(self.name), logs.separator, self.width)

    def encode(self, values: tf.Tensor, lookup: Lookup) -> tf.Tensor:
        finite = tf.cast(tf.where(tf.math.is_finite(values), values, 0.0), tf.float64)
        return tf.cast(tf.math.l2_normalize(finite, axis=1), tf.float32)

    def spec(self, name: str | None = None) -> tf.TensorSpec:
        return tf.TensorSpec([None, self.width], tf.float32, name)

    def raw(self, column: pa.Array | pa.ChunkedArray) -> tf.Tensor:
        values = np.full((len(column), self.width), np.nan, np.float32)
        is_given = pc.list_value_length(column).fill_null(0).to_numpy() > 0
        values[is_given] = pc.list_flatten(column).to_numpy(zero_copy_only=False).reshape(-1, self.width)
        return tf.constant(values)

    def from_example(self, values: tf.RaggedTensor, separator: str) -> tf.Tensor:
        return tensors.as_numbers(values, self.width)
