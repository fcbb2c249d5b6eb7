"""Columns with a list of ids in each cell."""

import dataclasses
import re
import statistics
from collections.abc import Mapping
from typing import Self

import tensorflow as tf

from cctl_tf.errors import UserError
from cctl_tf.features import tensors
from cctl_tf.features.base import KINDS, Feature, Fitting, Lookup, Slot
from cctl_tf.io import lists, sql
from cctl_tf.io.cells import Parsed, as_text
from cctl_tf.io.tables import Table
from cctl_tf.settings import Logs
from cctl_tf.spec import Column

_SAMPLE = "LIMIT 20000"


class Tags(Feature):
    """A set of ids, of which the first `width` are kept. A request joins them with the list separator."""

    kind = "tags"
    slot = Slot.MEAN

    def survey(self, table: Table, logs: Logs) -> Self:
        """Refuses cells that may be lists with another separator, unless one is stated."""
        if logs.list_separator or table.need(self.name).element:
            return self
        written = as_text(table.need(self.name))
        plain = f"SELECT {written} {table.rows} WHERE {written} = nullif({self.parse(table, logs).value}, '')"
        with sql.blaming(table.file.path):
            cells = {cell for (cell,) in table.db.run(f"{plain} {_SAMPLE}")}
        for mark in "" if any(logs.separator in cell for cell in cells) else ",;\x02^ /":
            parts = {part.strip() for cell in cells for part in cell.split(mark)}
            # Spaces and slashes are common inside one tag, so there the parts must also recur.
            if sum(mark in cell for cell in cells) > len(cells) / 4 and (mark not in " /" or len(parts) < len(cells)):
                shown = min(cell for cell in cells if mark in cell)[:60]
                raise UserError(
                    f"{table.file.path}, column {self.name!r}: cells such as {shown!r}"
                    f" may be lists; give --list_separator={mark!r}, or --list_separator='|' if each is one value"
                )
        return self

    def parse(self, table: Table, logs: Logs) -> Parsed:
        return lists.joined(table.need(self.name), logs.separator)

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

    def id_boundaries(self, separator: str) -> tuple[str, ...]:
        return re.escape(separator), "^"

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


@dataclasses.dataclass(frozen=True)
class Sequence(Tags):
    """Ids of another column, oldest first, of which the last `width` are kept. By default they are the item's.

    Attributes:
        padding: An id that only ever fills one end of lists that all have the same length. It is dropped.
    """

    kind = "sequence"
    slot = Slot.ATTENTION

    padding: str = ""

    def fit(self, fitting: Fitting) -> Self:
        listed = f"SELECT string_split({self.staged}, {sql.text(fitting.separator)}) FROM ({fitting.rows})"
        found = [ids for (ids,) in fitting.db.run(f"{listed} WHERE {self.staged} <> '' LIMIT 2000")]
        if len(set(map(len, found))) == 1 and len(found[0]) > 1:
            for rows in (found, [ids[::-1] for ids in found]):
                filler = statistics.mode(ids[0] for ids in rows)
                runs = [ids[: ids.count(filler)] for ids in rows if filler in ids]
                if len(runs) > len(rows) / 10 and max(map(len, runs)) > 1 and all(set(run) == {filler} for run in runs):
                    return dataclasses.replace(super().fit(fitting), padding=filler)
        return super().fit(fitting)

    def split(self, values: tf.Tensor, lookup: Lookup) -> tuple[tf.Tensor, tf.Tensor]:
        texts, row = super().split(values, lookup)
        return (texts[texts != self.padding], row[texts != self.padding]) if self.padding else (texts, row)

    def count_ids(self, db: sql.Database, rows: str, separator: str) -> str:
        return f"FROM ({super().count_ids(db, rows, separator)}) WHERE id <> {sql.text(self.padding)}"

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
