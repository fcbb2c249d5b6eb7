"""Columns with a list of ids in each cell."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Self

import tensorflow as tf

from cctl_tf.errors import UserError
from cctl_tf.features import tensors
from cctl_tf.features.base import KINDS, Feature, Fitting, Lookup, Slot
from cctl_tf.io import lists, sql
from cctl_tf.io.cells import Parsed
from cctl_tf.io.tables import Table
from cctl_tf.settings import Logs
from cctl_tf.spec import Column


class Tags(Feature):
    """A set of ids, of which the first `width` are kept. A request joins them with the list separator."""

    kind = "tags"
    slot = Slot.MEAN

    def parse(self, table: Table, logs: Logs) -> Parsed:
        return lists.joined(table.need(self.name), logs.list_separator)

    def fit(self, fitting: Fitting) -> Self:
        parts = f"max(len(string_split({self.staged}, {sql.text(fitting.separator)})))"
        longest = max(fitting.db.row(f"SELECT {parts} FROM ({rows})")[0] or 1 for rows in fitting.all_rows.values())
        return dataclasses.replace(self, width=min(longest, fitting.preparation.list_length))

    def split(self, values: tf.Tensor, lookup: Lookup) -> tuple[tf.Tensor, tf.Tensor]:
        """From [batch] to the parts in order, and the row of each. Both are [parts]."""
        split = tf.raw_ops.StringSplitV2(input=values, sep=lookup.separator)
        texts = lookup.tidy(split.values)
        kept = tf.where(texts != "")[:, 0]
        return tf.gather(texts, kept), tf.gather(split.indices[:, 0], kept)

    def encode(self, values: tf.Tensor, lookup: Lookup) -> tf.Tensor:
        texts, row = self.split(values, lookup)
        index, place = lookup.index(texts), self._places(row)
        fits = tf.where((place >= 0) & (place < self.width))[:, 0]
        where = tf.gather(tf.stack([tf.cast(row, tf.int32), place], axis=1), fits)
        empty = tf.fill([tf.size(values), self.width], tensors.PADDING)
        return tf.tensor_scatter_nd_update(empty, where, tf.gather(index, fits))

    def _places(self, row: tf.Tensor) -> tf.Tensor:
        """Each part's cell, given the row that it is in. Both are [parts]."""
        return tf.range(tf.size(row)) - tf.searchsorted(row, row, side="left")

    def count_ids(self, db: sql.Database, rows: str, separator: str) -> str:
        parts = f"SELECT unnest(string_split({self.staged}, {sql.text(separator)})) AS id FROM ({rows})"
        return f"SELECT id, count(*) AS n FROM ({parts}) GROUP BY id"

    def qualify(self, value: str, prefix: str, separator: str) -> str:
        mark = sql.text(separator)
        return f"CASE WHEN {value} = '' THEN '' ELSE {prefix} || replace({value}, {mark}, {mark} || {prefix}) END"

    def from_example(self, values: tf.RaggedTensor, separator: str) -> tf.Tensor:
        if values.dtype == tf.string:  # One value alone may be a list that is already joined.
            several = tf.gather(values.row_lengths(), tensors.row_of_each(values)) > 1
            whole = tf.strings.regex_replace(values.values, re.escape(separator), lists.SEPARATOR_IN_PART)
            values = values.with_values(tf.where(several, whole, values.values))
        return super().from_example(values, separator)

    def category(self, cells: tf.Tensor) -> tf.Tensor:
        return tf.maximum(cells[:, 0], 0)

    def categories(self, vocabulary_size: int) -> int:
        return vocabulary_size


class Sequence(Tags):
    """Ids of another column, oldest first, of which the last `width` are kept. By default they are the item's."""

    kind = "sequence"
    slot = Slot.ATTENTION

    @classmethod
    def owner(cls, column: Column, columns: Mapping[str, Column], item_id: str | None) -> Column:
        listed = columns[column.lists or item_id or column.name]
        if listed is not column and KINDS.find(listed.kind).slot is not Slot.ID:
            raise UserError(f"sequence {column.name!r} lists {listed.name!r}, which is not an id column")
        return listed

    def _places(self, row: tf.Tensor) -> tf.Tensor:
        return tf.range(tf.size(row)) + self.width - tf.searchsorted(row, row, side="right")

    def categories(self, vocabulary_size: int) -> int:
        return 0
