"""A statistic for only those values of a column that one part has, so that its tables are the part's size."""

import dataclasses
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from cctl_tf.statistics.arrays import distinct
from cctl_tf.statistics.base import Remapping, Statistic
from cctl_tf.statistics.folds import Folds
from cctl_tf.statistics.partitions import OUT_OF_FOLD, Part
from cctl_tf.statistics.rows import Rows
from cctl_tf.statistics.schema import Side

_Statistic = TypeVar("_Statistic", bound=Statistic)


class Narrowed(NamedTuple, Generic[_Statistic]):
    """A statistic and logs in which index i of the column stands for `values[i]`. The first of those is 0."""

    statistic: _Statistic
    logs: list[Rows]
    values: np.ndarray


def narrow(statistic: _Statistic, logs: Sequence[Rows], column: str) -> Narrowed[_Statistic]:
    """Takes a column of the target. The sources' is narrowed with it if it is shared."""
    schema = statistic.schema
    field = schema.target.fields[column]
    sharing = logs if field.shared else logs[:1]
    values = distinct(np.concatenate([np.zeros(1, np.int32), *(distinct(rows.columns[column]) for rows in sharing)]))
    new_indexes = np.full(field.categories, -1, np.int32)
    new_indexes[values] = np.arange(len(values))
    narrow_field = dataclasses.replace(field, categories=len(values), size=len(values), in_target=len(values))

    def side(whole: Side) -> Side:
        return dataclasses.replace(whole, fields={**whole.fields, column: narrow_field})

    source = side(schema.source) if field.shared else schema.source
    narrow_schema = dataclasses.replace(schema, target=side(schema.target), source=source)
    others = {name: other for name, other in schema.target.fields.items() if name != column}
    unchanged = {name: np.arange(max(other.categories, other.size)) for name, other in others.items()}
    narrow_logs = [
        dataclasses.replace(rows, columns={**rows.columns, column: new_indexes[rows.columns[column]]})
        for rows in sharing
    ]
    remapped = statistic.remap(narrow_schema, Remapping(unchanged | {column: new_indexes}))
    return Narrowed(remapped, [*narrow_logs, *logs[len(sharing) :]], values)


def read_own_users(part: Part, statistic: Statistic, folds: Folds) -> None:
    """A task for a statistic of which a row reads only its own user's rows, which are all in its part."""
    logs = part.logs
    if user := statistic.schema.target.ids.get("user"):
        statistic, logs, _ = narrow(statistic, logs, user)
    part.keep(OUT_OF_FOLD, statistic.fit_transform(logs, folds, part.first)[1])
