"""Parts of the source that count for less."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

SOURCE_NUMBER = " source"  # Stands for the number of a row's source, among the names of columns.


@dataclasses.dataclass(frozen=True)
class Segment:
    """The source rows with certain categories in certain columns. With no columns it is all of them.

    Attributes:
        certain: Whether the evidence against this segment alone is beyond chance, given how many were looked at.
    """

    columns: list[str]
    categories: list[int]
    weight: float
    certain: bool


def weights(segments: Sequence[Segment], columns: Mapping[str, Any]) -> tf.Tensor:
    """From each column's categories, [batch], to the product of a row's segments' weights: [batch] or a scalar."""
    found = tf.constant(1.0)
    for names in dict.fromkeys(tuple(segment.columns) for segment in segments):
        own = [segment for segment in segments if tuple(segment.columns) == names]
        inside = tf.constant([[True] * len(own)])
        for place, name in enumerate(names):
            inside &= tf.expand_dims(tf.cast(columns[name], tf.int32), 1) == [one.categories[place] for one in own]
        found *= tf.reduce_prod(tf.where(inside, [segment.weight for segment in own], 1.0), axis=1)
    return found
