"""Parts of the source that count for less."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from cctl_tf.statistics.rows import Rows

SOURCE_NUMBER = " source"  # Among the names of columns, it stands for the number of a row's source.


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

    def contains(self, columns: Mapping[str, np.ndarray], rows: int) -> np.ndarray:
        """From each column's categories, [rows] or [1], to whether each row is in the segment, [rows]."""
        is_inside = np.ones(rows, bool)
        for name, category in zip(self.columns, self.categories, strict=True):
            is_inside &= columns[name] == category
        return is_inside


def weights(segments: Sequence[Segment], columns: Mapping[str, np.ndarray], rows: int) -> np.ndarray:
    """The product of the weights of the segments that each row is in, [rows]."""
    product = np.ones(rows, np.float32)
    for segment in segments:
        product[segment.contains(columns, rows)] *= np.float32(segment.weight)
    return product


def weigh_down(logs: Sequence[Rows], segments: Sequence[Segment]) -> list[Rows]:
    """The target's and the sources' rows as statistics should count them.

    A segment of all source rows is left out, because the target can borrow an inverted source's effects upside down.
    """
    parts = [segment for segment in segments if segment.columns]
    if not parts:
        return list(logs)
    weighed = [logs[0]]
    for number, rows in enumerate(logs[1:]):
        columns = {**rows.columns, SOURCE_NUMBER: np.array([number])}
        weighed.append(dataclasses.replace(rows, weight=rows.weight * weights(parts, columns, len(rows))))
    return weighed
