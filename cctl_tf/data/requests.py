"""Files of rows to score, in the form that a model takes."""

import dataclasses
from collections.abc import Iterator, Mapping

import pyarrow as pa

from cctl_tf.data import sql, tables
from cctl_tf.data.cells import Parsed
from cctl_tf.data.manifest import Field
from cctl_tf.data.staging import staged_name
from cctl_tf.errors import Note, Say
from cctl_tf.settings import Logs

_BATCH_ROWS = 16384


@dataclasses.dataclass(frozen=True)
class Request:
    """The fields to read. `ids` names the user and item id, which tables are joined on."""

    fields: list[Field]
    ids: dict[str, str]
    logs: Logs
    renames: dict[str, str] = dataclasses.field(default_factory=dict)

    def open(self, db: sql.Database, spec: str, say: Say) -> list[tables.Table]:
        reading, wanted = self.logs.reading, tables.wanted_names(self.logs, (field.name for field in self.fields))
        joins = tables.load_joins(db, reading, self.ids, wanted)
        opened = [tables.Table(db, file, joins, self.renames) for file in tables.open_all(db, spec, reading, wanted)]
        for table in opened:
            for field in self.fields:
                table.need(field.name, " (the model reads it; a table to join must be given again)")
            with sql.blaming(table.file.path):
                for note in table.unmatched():
                    say(Note(note))
        return opened

    def batches(
        self, table: tables.Table, others: Mapping[str, Parsed | str], keep: str = "true"
    ) -> Iterator[pa.RecordBatch]:
        """Staged rows with the `others` columns. A file of no rows yields one empty batch."""
        features = {staged_name(f.name): table.feature(f.name, f.kind, self.logs, f.width) for f in self.fields}
        with table.selecting(features | dict(others), keep) as query:
            reader = table.db.batches(query, _BATCH_ROWS)
            yield next(reader, pa.RecordBatch.from_pylist([], reader.schema))
            yield from reader
