"""The columns of the logs, as far as a statistic needs to know them.

A *domain* is the target or one source, and is named by a number: 0 for the target, and 1 + its own for a source.
A *side* is the target, or all the sources, which have the same columns.
"""

import dataclasses
from collections.abc import Mapping
from typing import Final

TARGET_DOMAIN: Final = 0
# A number's first cell is its rank, from minus this to this, which has a variance near 1. Its second is 1 if missing.
HALF_RANGE: Final = 2


@dataclasses.dataclass(frozen=True)
class Field:
    """One column on one side. Values are indexes, and index 0 stands for a missing or unknown one.

    Attributes:
        categories: The indexes that a row can be counted under: ids, or the bins of a number. 0 for a text or vector.
        token: "user", "item" or "context".
        shared: Whether both sides have it, and a value means the same on both.
        size: For ids, tags and words, the indexes that a cell may hold. For numbers, the cells in a row.
        is_dense: Whether its cells are numbers rather than indexes.
        is_content: Whether it is a text or a vector.
        low_cardinality: Whether it has so few values that each may be a kind of traffic.
        in_target: The leading categories, among which are all that the target's training rows have.
    """

    categories: int
    token: str = "context"
    shared: bool = False
    size: int = 0
    is_dense: bool = False
    is_content: bool = False
    low_cardinality: bool = False
    in_target: int = 0


@dataclasses.dataclass(frozen=True)
class Side:
    """The columns of the target or of the sources.

    Attributes:
        ids: The names of the "user" and the "item" id, in that order, where there are such.
    """

    fields: Mapping[str, Field] = dataclasses.field(default_factory=dict)
    ids: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @property
    def categories(self) -> dict[str, int]:
        """The number of categories of each column that has any."""
        return {name: field.categories for name, field in self.fields.items() if field.categories}


@dataclasses.dataclass(frozen=True)
class Schema:
    """Both sides, and how many labels and sources there are.

    Attributes:
        source_column: The column whose values the sources are, if there is one.
        time_origin: The epoch seconds at which `Rows.time` is 0.
    """

    target: Side
    source: Side = dataclasses.field(default_factory=Side)
    labels: int = 1
    sources: int = 0
    source_column: str = ""
    time_origin: float = 0.0

    def side(self, domain: int) -> Side:
        return self.target if domain == TARGET_DOMAIN else self.source
