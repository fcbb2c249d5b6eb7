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

# Lists that are written with another separator:
_SURVEYED_ROWS = 20_000  # Enough for the parts of lists to recur.
_OTHER_SEPARATORS = ",;\x02^ /"  # \x02 is Hive's.
_COMMON_IN_TAGS = " /"  # These occur inside single tags too, so they count only if the parts between them recur.
_LIST_SHARE = 0.25  # A mark that is in no more of the distinct cells than this is taken to be part of a tag.
_SHOWN_CHARACTERS = 60  # Of a cell in a message.
# Sequences that are padded to one length:
_PADDING_SAMPLE_ROWS = 2000  # Enough to tell whether all have the same length.
_PADDED_SHARE = 0.1  # An id that fills an end of no more of them than this may just be popular.


def _may_separate(mark: str, cells: set[str]) -> bool:
    """Whether some distinct cells look like lists that are joined by `mark`."""
    is_frequent = sum(mark in cell for cell in cells) > _LIST_SHARE * len(cells)
    parts = {part.strip() for cell in cells for part in cell.split(mark)}
    return is_frequent and (mark not in _COMMON_IN_TAGS or len(parts) < len(cells))


def _leading_padding(sequences: list[list[str]]) -> str | None:
    """The commonest first id, if it occurs only in runs at the start, in many sequences and at times repeated."""
    filler = statistics.mode(ids[0] for ids in sequences)
    runs = [ids[: ids.count(filler)] for ids in sequences if filler in ids]
    is_frequent = len(runs) / len(sequences) > _PADDED_SHARE
    is_repeated = max(map(len, runs)) > 1
    is_only_at_start = all(set(run) == {filler} for run in runs)
    return filler if is_frequent and is_repeated and is_only_at_start else None


class Tags(Feature):
    """A set of ids, of which the first `width` are kept. A request joins them with the list separator."""

    kind = "tags"
    slot = Slot.MEAN

    def survey(self, table: Table, logs: Logs) -> Self:
        """Refuses cells that may be lists with another separator, unless one is stated."""
        if logs.list_separator or table.need(self.name).element:
            return self
        written = as_text(table.need(self.name))
        unchanged = f"SELECT {written} {table.rows} WHERE {written} = nullif({self.parse(table, logs).value}, '')"
        with sql.blaming(table.file.path):
            cells = {cell for (cell,) in table.db.run(f"{unchanged} LIMIT {_SURVEYED_ROWS}")}
        if any(logs.separator in cell for cell in cells):
            return self
        for mark in _OTHER_SEPARATORS:
            if _may_separate(mark, cells):
                shown = min(cell for cell in cells if mark in cell)[:_SHOWN_CHARACTERS]
                raise UserError(
                    f"{table.file.path}, column {self.name!r}: cells such as {shown!r}"
                    f" may be lists; give --list_separator={mark!r}, or --list_separator='|' if each is one value"
                )
        return self

    def parse(self, table: Table, logs: Logs) -> Parsed:
        return lists.joined(table.need(self.name), logs.separator)

    def fit(self, fitting: Fitting) -> Self:
        """Sets `width` to the length of the longest list in any domain, up to `Preparation.list_length`."""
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
        indexes = lookup.index(texts)
        positions = self._positions(row)
        kept = tf.where((positions >= 0) & (positions < self.width))[:, 0]
        coordinates = tf.gather(tf.stack([tf.cast(row, tf.int32), positions], axis=1), kept)
        empty = tf.fill([tf.size(values), self.width], tensors.PADDING)
        return tf.tensor_scatter_nd_update(empty, coordinates, tf.gather(indexes, kept))

    def _positions(self, row: tf.Tensor) -> tf.Tensor:
        """From each part's row to its cell in that row, with the first part in cell 0. Both are [parts]."""
        return tf.range(tf.size(row)) - tf.searchsorted(row, row, side="left")

    def count_ids(self, db: sql.Database, rows: str, separator: str) -> str:
        parts = f"SELECT unnest(string_split({self.staged}, {sql.text(separator)})) AS id FROM ({rows})"
        return f"SELECT id, count(*) AS n FROM ({parts}) GROUP BY id"

    def id_boundaries(self, separator: str) -> tuple[str, ...]:
        return re.escape(separator), "^"

    def from_example(self, values: tf.RaggedTensor, separator: str) -> tf.Tensor:
        if values.dtype == tf.string:  # One value alone may be a list that is already joined.
            is_one_of_several = tf.gather(values.row_lengths(), tensors.row_of_each(values)) > 1
            escaped = tf.strings.regex_replace(values.values, re.escape(separator), lists.SEPARATOR_IN_PART)
            values = values.with_values(tf.where(is_one_of_several, escaped, values.values))
        return super().from_example(values, separator)

    def category(self, cells: tf.Tensor) -> tf.Tensor:
        """A row is counted under its first tag."""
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
        """Sets `width` as for tags, and finds the `padding` at either end if all sequences have the same length."""
        fitted = super().fit(fitting)
        listed = f"SELECT string_split({self.staged}, {sql.text(fitting.separator)}) FROM ({fitting.rows})"
        sample = fitting.db.run(f"{listed} WHERE {self.staged} <> '' LIMIT {_PADDING_SAMPLE_ROWS}")
        sequences = [ids for (ids,) in sample]
        if len(set(map(len, sequences))) != 1 or len(sequences[0]) == 1:
            return fitted
        padding = _leading_padding(sequences)
        if padding is None:
            padding = _leading_padding([ids[::-1] for ids in sequences])
        return fitted if padding is None else dataclasses.replace(fitted, padding=padding)

    def split(self, values: tf.Tensor, lookup: Lookup) -> tuple[tf.Tensor, tf.Tensor]:
        texts, row = super().split(values, lookup)
        if not self.padding:
            return texts, row
        is_id = texts != self.padding
        return texts[is_id], row[is_id]

    def count_ids(self, db: sql.Database, rows: str, separator: str) -> str:
        return f"FROM ({super().count_ids(db, rows, separator)}) WHERE id <> {sql.text(self.padding)}"

    @classmethod
    def owner(cls, column: Column, columns: Mapping[str, Column], item_id: str | None) -> Column:
        listed = columns[column.lists or item_id or column.name]
        if listed is not column and KINDS.find(listed.kind).slot is not Slot.ID:
            raise UserError(f"sequence {column.name!r} lists {listed.name!r}, which is not an id column")
        return listed

    def _positions(self, row: tf.Tensor) -> tf.Tensor:
        """A row's last part goes in its last cell. Parts that do not fit get negative positions."""
        return tf.range(tf.size(row)) + self.width - tf.searchsorted(row, row, side="right")

    def category(self, cells: tf.Tensor) -> tf.Tensor:
        """A row is counted under its last id, so that a cross can say what follows what."""
        return tf.maximum(cells[:, -1], 0)
