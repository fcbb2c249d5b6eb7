"""Files of rows to score, in the form that a model takes."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa
import tensorflow as tf

from cctl_tf.errors import Note, Say
from cctl_tf.features import Feature
from cctl_tf.features.columns import Columns, raw_tensors
from cctl_tf.io import readers, sql, tables
from cctl_tf.io.cells import Parsed
from cctl_tf.io.frames import Scratch
from cctl_tf.io.tables import Table
from cctl_tf.settings import Logs

_BATCH_ROWS = 16384  # Enough that the cost of each call to the model does not count.


@dataclasses.dataclass(frozen=True)
class Request:
    """The columns to read, and how.

    Attributes:
        others: Further columns that may be read.
        histories: The columns that may bring each row's fresher histories, as far as the model takes any.
    """

    columns: Columns
    logs: Logs
    others: Sequence[str] = ()
    renames: Mapping[str, list[str]] = dataclasses.field(default_factory=dict)
    histories: Sequence[Feature] = ()

    @property
    def wanted(self) -> list[str]:
        """Every column that may be read."""
        renamed = (name for names in self.renames.values() for name in names)
        return [*(feature.name for feature in self.columns), *self.others, *renamed]

    def with_tables(self, scratch: Scratch) -> "Request":
        """Returns the request with a file in place of each user or item table that is a data frame."""
        reading = scratch.reading(self.logs.reading, self.wanted)
        return dataclasses.replace(self, logs=dataclasses.replace(self.logs, reading=reading))

    def open(self, db: sql.Database, spec: str, say: Say) -> list[Table]:
        """Opens the files that `spec` names with their tables joined, and says how many rows those tables lack."""
        joins = tables.load_joins(db, self.logs.reading, self.columns.id_names, self.wanted)
        files = tables.open_all(db, readers.expand(spec), self.logs.reading, self.wanted)
        opened = [Table(db, file, joins, self.renames) for file in files]
        for table in opened:
            with sql.blaming(table.file.path):
                for note in table.unmatched().notes():
                    say(Note(note))
        return opened

    def cells(self, table: Table) -> dict[str, Parsed | str]:
        """SQL for each feature's staged cells."""
        for feature in self.columns:
            table.need(feature.name, " (the model reads it; if training joined a table, give that too)")
        histories = [history for history in self.histories if table.find(history.name)]
        return {feature.staged: feature.parse(table, self.logs) for feature in (*self.columns, *histories)}

    def tensors(self, rows: pa.RecordBatch) -> dict[str, tf.Tensor]:
        """From rows that were staged by `cells` to the model's inputs."""
        histories = [history for history in self.histories if history.staged in rows.schema.names]
        return raw_tensors(rows, [*self.columns, *histories])


def batches(table: Table, columns: Mapping[str, Parsed | str], keep: str = "true") -> Iterator[pa.RecordBatch]:
    """A file's rows in order. A file of no rows yields one empty batch."""
    with table.selecting(columns, keep) as query:
        reader = table.db.batches(query, _BATCH_ROWS)
        schema = table.db.table(f"FROM ({query}) LIMIT 0").schema
        yield next(reader, pa.RecordBatch.from_pylist([], schema))
        yield from reader
