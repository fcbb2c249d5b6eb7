"""What the statistics of users and items together have in common.

Users and items are *nodes* of one graph. The target's keep their indexes. So do the sources' where the column is
shared, and otherwise they are numbered after the target's. Node 0 stands for a missing or unknown id.
"""

import abc
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from cctl_tf.statistics.base import Provenance, Remapping, Statistic
from cctl_tf.statistics.rows import Rows
from cctl_tf.statistics.schema import TARGET_DOMAIN, Schema

_MERGED_ENTRIES = 2**22  # At once. Sorting them takes some 200 MB.
_SAMPLED_ENTRY = 2**10  # Every so-manyth entry is enough to cut even pieces.


class Nodes(NamedTuple):
    """How the users or the items are numbered.

    Attributes:
        target: The nodes that the target's rows may have.
        source_start: What is added to a source's index; None if the sources' ids are no nodes.
    """

    total: int
    target: int
    source_start: int | None


def by_user_ranges(users: Sequence[np.ndarray], count: int) -> Iterator[tuple[range, list[slice]]]:
    """Cuts several histories into pieces that can be merged one at a time, which bounds the memory of that.

    Args:
        users: The rising user nodes of each history's entries.
        count: The number of user nodes.

    Yields:
        A range of users, and where each history has their entries.
    """
    sample = np.sort(np.concatenate([own[::_SAMPLED_ENTRY] for own in users]))
    step = _MERGED_ENTRIES // _SAMPLED_ENTRY
    edges = np.unique([0, *sample[step::step], count]).astype(np.int32)
    for first, stop in itertools.pairwise(edges):
        yield range(first, stop), [slice(own.searchsorted(first), own.searchsorted(stop)) for own in users]


@dataclasses.dataclass(frozen=True)
class GraphStatistic(Statistic):
    @property
    @abc.abstractmethod
    def with_sources(self) -> bool:
        """Whether the sources' rows are counted."""

    def nodes(self, token: str) -> Nodes:
        """For "user" or "item"."""
        name = self.schema.target.ids[token]
        field = self.schema.target.fields[name]
        source_name = self.schema.source.ids.get(token)
        if field.shared and source_name == name:
            return Nodes(field.categories, field.categories, 0)
        if source_name and self.with_sources:
            count = field.categories + self.schema.source.fields[source_name].categories
            return Nodes(count, field.categories, field.categories)
        return Nodes(field.categories, field.categories, None)

    @property
    def candidates(self) -> int:
        """The first so many item nodes, which include all of the target's items."""
        field = self.schema.target.fields[self.schema.target.ids["item"]]
        return min(field.in_target or field.categories, field.categories)

    def to_nodes(self, indexes: Any, token: str, is_source: bool, library: Any = np) -> Any:
        """From one side's indexes of users or items to their nodes. `library` is NumPy or TensorFlow."""
        nodes = self.nodes(token)
        start = nodes.source_start if is_source else 0
        return library.where((indexes > 0) & (indexes + start < nodes.total), indexes + start, 0)

    def without_source_ids(self, schema: Schema) -> Self:
        """One that has counted no source, for a schema with only the target's ids. Those come first in every table."""
        narrowed = dataclasses.replace(self, schema=schema)
        cut = {name: self.array(name)[: spec.shape[0]] for name, spec in narrowed.table_specs().items()}
        return narrowed.with_arrays({**self.arrays, **cut})

    def _provenance(self, of_user: range, of_item: range) -> list[Provenance]:
        """Numbers other than these are of the user and the item together."""
        user = self.schema.target.ids["user"]
        item = self.schema.target.ids["item"]
        columns = dict.fromkeys(of_user, (user,)) | dict.fromkeys(of_item, (item,))
        return [Provenance(columns.get(number, (user, item)), self.with_sources) for number in range(self.width)]

    def _new_nodes(self, token: str, remapped: Self, remapping: Remapping) -> np.ndarray:
        """For each node, its number in the remapped statistic, or 0 for a forgotten id."""
        old = self.nodes(token)
        new = remapped.nodes(token)
        indexes = remapping.target[self.schema.target.ids[token]][: old.target]
        parts = [np.where(indexes < new.target, indexes, 0)]
        if old.source_start:
            indexes = remapping.source[self.schema.source.ids[token]]
            parts.append(np.where(indexes > 0, indexes + new.target, 0))
        return np.concatenate(parts)

    def _ids(self, rows: Rows, domain: int) -> tuple[np.ndarray, np.ndarray]:
        """Each row's user and item node."""

        def nodes_of(token: str) -> np.ndarray:
            is_source = domain != TARGET_DOMAIN
            if is_source and self.nodes(token).source_start is None:
                return np.zeros(len(rows), np.int32)
            return self.to_nodes(rows.columns[self.schema.side(domain).ids[token]].astype(np.int32), token, is_source)

        return nodes_of("user"), nodes_of("item")

    def _users_of(self, logs: Sequence[Rows]) -> np.ndarray:
        """Whether these logs have each user node, [users]."""
        occurs = np.zeros(self._shape[0], bool)
        for domain, rows in enumerate(logs):
            occurs[self._ids(rows, domain)[0]] = True
        return occurs

    @property
    def _shape(self) -> tuple[int, int]:
        return self.nodes("user").total, self.nodes("item").total
