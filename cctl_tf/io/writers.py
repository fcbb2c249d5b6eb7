"""Writing rows back out with a column added, in the format that the file's name asks for."""

import itertools
import os
from collections.abc import Iterator

import pyarrow as pa

from cctl_tf import files
from cctl_tf.errors import UserError
from cctl_tf.io import formulas, lists, readers, sql
from cctl_tf.io.tables import Table
from cctl_tf.settings import Reading
from cctl_tf.spec import fold_name


def _format(output: str) -> str:
    kind = readers.format_of(output, Reading())
    is_no_file = files.gfile.isdir(output) or (os.path.exists(output) and not os.path.isfile(output))
    if kind not in ("csv", "json", "parquet") or output.lower().endswith((".bz2", ".xz")) or is_no_file:
        raise UserError(f"{output}: the output must be a .csv, .tsv, .jsonl or .parquet file; text may add .gz or .zst")
    return kind


def kept_columns(
    tables: list[Table], output: str, added: list[str], separator: str
) -> tuple[list[dict[str, str]], list[str]]:
    """For each table, SQL for the columns of all of them; and the columns that hold JSON to write as it is.

    A column named as an `added` one becomes input_<name>.
    """
    kind, as_json = _format(output), []
    found = [{fold_name(cell.name): cell for cell in table.own} for table in tables]
    kept: list[dict[str, str]] = [{} for _ in tables]
    for key in dict.fromkeys(key for own in found for key in own):
        present = [own[key] for own in found if key in own]
        name = present[0].name
        while fold_name(name) in map(fold_name, added) or (
            name != present[0].name and any(fold_name(name) in own for own in found)
        ):
            name = f"input_{name}"
        alike = len(present) == len(found) and len({(cell.type, cell.element) for cell in present}) == 1
        if is_json := kind == "json" and all(cell.type == "json" for cell in present):
            as_json.append(name)
        for own, columns in zip(found, kept, strict=True):
            if not (cell := own.get(key)):
                columns[name] = "NULL::VARCHAR"
            elif is_json or (alike and cell.type not in ("json", "blob") and cell.element != "blob" and kind != "csv"):
                columns[name] = cell.value
            else:
                columns[name] = lists.as_delimited(cell, separator)
    return kept, as_json


def write(db: sql.Database, batches: Iterator[pa.RecordBatch], output: str, as_json: list[str]) -> int:
    """Replaces `output` only once every row is written. Returns how many there were."""
    kind, name, failure = _format(output), output.lower(), list[BaseException]()
    options = "FORMAT parquet"
    if kind != "parquet":
        codec = {".gz": "gzip", ".zst": "zstd"}.get(os.path.splitext(name)[1], "none")
        options = f"FORMAT {kind}, COMPRESSION {codec}" + (", DELIMITER '\t'" if ".tsv" in name else "")

    def watched() -> Iterator[pa.RecordBatch]:
        """DuckDB would wrap an error of ours in one of its own."""
        try:
            yield from batches
        except BaseException as error:
            failure.append(error)

    first = next(batches)
    cells = {name: sql.name(name) + "::JSON" * (name in as_json) for name in first.schema.names}
    if kind == "csv":
        cells = {
            db.row(f"SELECT {formulas.escape(sql.text(name))}")[0]: formulas.escape(cell)
            if "string" in str(field.type)
            else cell
            for (name, cell), field in zip(cells.items(), first.schema, strict=True)
        }
    columns = ", ".join(f"{cell} AS {sql.name(name)}" for name, cell in cells.items())
    with files.replacing(output) as partial:
        connection = db.connection.cursor()
        connection.register(
            "scored", pa.RecordBatchReader.from_batches(first.schema, itertools.chain([first], watched()))
        )
        with sql.blaming(output):
            (count,) = connection.execute(
                f"COPY (SELECT {columns} FROM scored) TO {sql.text(os.path.abspath(partial))} ({options})"
            ).fetchall()[0]
        if failure:
            raise failure[0]
    return int(count)
