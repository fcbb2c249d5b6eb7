"""From declared columns to features, and where each feature's cells lie in a record."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa
import tensorflow as tf

from cctl_tf.errors import UserError, nearest
from cctl_tf.features import tensors
from cctl_tf.features.base import KINDS, Feature, Slot
from cctl_tf.spec import Column, Task, id_names


def id_columns(columns: Iterable[Column]) -> dict[str, str]:
    """The names of the "user" and the "item" id, where there are such."""
    return id_names(columns, [kind for kind, cls in KINDS.all().items() if cls.slot is Slot.ID])


def declare(task: Task, domain: str) -> dict[str, Feature]:
    """Each declared column as a feature of a domain, yet to be fitted."""
    kinds = {kind: cls for kind, cls in KINDS.all().items() if not cls.derived}
    for column in task.columns:
        if column.kind not in kinds:
            raise UserError(
                f"column {column.name!r} has the unknown kind {column.kind!r}; {nearest(column.kind, kinds)} "
                "(a name that holds a colon goes in double quotes)"
            )
    by_name = {column.name: column for column in task.columns}
    item_id = id_columns(task.columns).get("item")
    features = {}
    for column in task.columns:
        cls = kinds[column.kind]
        owner = cls.owner(column, by_name, item_id)
        scope = "shared" if owner.shared else domain
        key = "" if cls.slot is Slot.DENSE else f"{scope}-{task.columns.index(owner)}"
        features[column.name] = cls(
            column.name, column.token, vocabulary=key, shared=owner.shared, served=column.served
        )
    return features


@dataclasses.dataclass(frozen=True)
class Columns:
    """The features of one domain, in the order of their cells.

    A record has `ids`, [rows, cells] int32, and `numbers`, [rows, cells] float32.

    Attributes:
        id_names: The names of the "user" and the "item" id, where it has them.
    """

    features: list[Feature]
    id_names: dict[str, str]

    def __iter__(self) -> Iterator[Feature]:
        return iter(self.features)

    def get(self, name: str | None) -> Feature | None:
        return next((feature for feature in self if feature.name == name), None)

    def __getitem__(self, name: str) -> Feature:
        feature = self.get(name)
        if not feature:
            raise KeyError(name)
        return feature

    @property
    def ids(self) -> dict[str, Feature]:
        """The features of the "user" and the "item" id, where it has them."""
        return {token: self[name] for token, name in self.id_names.items()}

    @property
    def logged(self) -> list[Feature]:
        """The features that are read from files, and not derived."""
        return [feature for feature in self if not feature.derived]

    @property
    def inputs(self) -> list[Feature]:
        """The features that a request holds."""
        return [feature for feature in self.logged if feature.served]

    @property
    def widths(self) -> dict[str, int]:
        """The cells in a row of a record's `ids` and of its `numbers`."""
        numbers = sum(feature.width for feature in self if feature.is_dense)
        return {"ids": sum(feature.width for feature in self) - numbers, "numbers": numbers}

    def cells(self, name: str) -> range:
        """Where a feature lies in a record's `numbers` if it is dense, and else in its `ids`."""
        wanted = self[name]
        start = 0
        for feature in self:
            if feature is wanted:
                break
            if feature.is_dense == wanted.is_dense:
                start += feature.width
        return range(start, start + wanted.width)

    def read(self, batch: Mapping[str, Any], name: str) -> Any:
        """A feature's cells of some records, [rows, width]."""
        cells = self.cells(name)
        return batch["numbers" if self[name].is_dense else "ids"][:, cells.start : cells.stop]


def raw_tensors(rows: pa.RecordBatch | pa.Table, features: Iterable[Feature]) -> dict[str, tf.Tensor]:
    """Converts staged rows to the columns of a request."""
    return {feature.name: feature.raw(rows[feature.staged]) for feature in features}


def from_examples(
    serialized: tf.Tensor, features: list[Feature], separator: str, names: Mapping[str, str] | None = None
) -> dict[str, tf.Tensor]:
    """Parses serialized tf.Example, [batch], to the columns of a request.

    `names` gives the key of each feature that the examples know by another name.
    """
    keys = {feature.name: (names or {}).get(feature.name, feature.name) for feature in features}
    parsed = tensors.parse_examples(serialized, {keys[feature.name]: feature.example_type for feature in features})
    return {feature.name: feature.from_example(parsed[keys[feature.name]], separator) for feature in features}
