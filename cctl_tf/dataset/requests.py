"""Files of rows to score, in the form that a model takes."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa

from cctl_tf.errors import Note, Say
from cctl_tf.features.columns import Columns
from cctl_tf.io import readers, sql, tables
from cctl_tf.io.cells import Parsed
from cctl_tf.io.tables import Table
from cctl_tf.settings import Logs

_BATCH_ROWS = 16384


@dataclasses.dataclass(frozen=True)
class Request:
    """The columns to read, and how.

    Attributes:
        others: Further columns that may be read.
    """

    columns: Columns
    logs: Logs
    others: Sequence[str] = ()
    renames: Mapping[str, list[str]] = dataclasses.field(default_factory=dict)

    def open(self, db: sql.Database, spec: str, say: Say) -> list[Table]:
        reading, renames = self.logs.reading, self.renames
        wanted = [
            *(feature.name for feature in self.columns),
            *self.others,
            *(n for ns in renames.values() for n in ns),
        ]
        joins = tables.load_joins(db, reading, self.columns.id_names, wanted)
        opened = [
            Table(db, file, joins, renames) for file in tables.open_all(db, readers.expand(spec), reading, wanted)
        ]
        for table in opened:
            with sql.blaming(table.file.path):
                for note in table.unmatched():
                    say(Note(note))
        return opened

    def cells(self, table: Table) -> dict[str, Parsed | str]:
        """SQL for each feature's staged cells."""
        for feature in self.columns:
            table.need(feature.name, " (the model reads it; a table to join must be given again)")
        return {feature.staged: feature.parse(table, self.logs) for feature in self.columns}


def batches(table: Table, columns: Mapping[str, Parsed | str], keep: str = "true") -> Iterator[pa.RecordBatch]:
    """A file's rows in order. A file of no rows yields one empty batch."""
    with table.selecting(columns, keep) as query:
        reader = table.db.batches(query, _BATCH_ROWS)
        yield next(reader, pa.RecordBatch.from_pylist([], table.db.table(f"FROM ({query}) LIMIT 0").schema))
        yield from reader
