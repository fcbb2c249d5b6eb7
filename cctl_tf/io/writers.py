"""Writing rows back out with a column added, in the format that the file's name asks for."""

import itertools
import os
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from cctl_tf import files
from cctl_tf.errors import UserError
from cctl_tf.io import formulas, lists, readers, sql
from cctl_tf.io.cells import Cell
from cctl_tf.io.tables import Table
from cctl_tf.settings import Reading
from cctl_tf.spec import fold_name

_CODECS = {".gz": "gzip", ".zst": "zstd"}  # DuckDB's name for each compression that it can write
_UNWRITTEN_CODECS = (".bz2", ".xz")  # These are read, but DuckDB cannot write them.


def _output_format(output: str) -> str:
    """Returns "csv", "json" or "parquet", or raises `UserError` if the path cannot be written as one of those."""
    file_format = readers.format_of(output, Reading())
    is_supported = file_format in ("csv", "json", "parquet") and not output.lower().endswith(_UNWRITTEN_CODECS)
    is_folder_or_device = files.gfile.isdir(output) or (os.path.exists(output) and not os.path.isfile(output))
    if not is_supported or is_folder_or_device:
        raise UserError(f"{output}: the output must be a .csv, .tsv, .jsonl or .parquet file; text may add .gz or .zst")
    return file_format


def kept_columns(
    tables: list[Table], output: str | None, added: list[str], separator: str
) -> tuple[list[dict[str, str]], list[str]]:
    """Works out how to carry the input's columns over to the output, which has the columns of all the `tables`.

    A column keeps its type where all tables agree on it and the output can store it. Otherwise it becomes text. A
    column with the name of an `added` one is renamed to input_<name>.

    Returns:
        For each table, the SQL of each output column by name; and the columns that hold JSON to write as it is.
    """
    file_format = "parquet" if output is None else _output_format(output)  # A table in memory holds the same types.
    cells_by_table = [{fold_name(cell.name): cell for cell in table.own} for table in tables]
    input_names = list(dict.fromkeys(name for table_cells in cells_by_table for name in table_cells))
    columns_by_table: list[dict[str, str]] = [{} for _ in tables]
    json_columns = []
    for input_name in input_names:
        cells = [table_cells[input_name] for table_cells in cells_by_table if input_name in table_cells]
        name = _output_name(cells[0].name, added, input_names)
        stays_json = file_format == "json" and all(cell.type == "json" for cell in cells)
        if stays_json:
            json_columns.append(name)
        tables_agree = len(cells) == len(tables) and len({(cell.type, cell.element) for cell in cells}) == 1
        keeps_type = stays_json or (tables_agree and _can_store(file_format, cells[0]))
        for table_cells, columns in zip(cells_by_table, columns_by_table, strict=True):
            cell = table_cells.get(input_name)
            if cell is None:
                columns[name] = "NULL::VARCHAR"
            elif keeps_type:
                columns[name] = cell.value
            else:
                columns[name] = lists.as_delimited(cell, separator)
    return columns_by_table, json_columns


def _output_name(name: str, added: list[str], input_names: list[str]) -> str:
    """Returns `name`, unless it is among the `added`. Then it gets the prefix "input_" until it is unique."""
    added_names = set(map(fold_name, added))
    if fold_name(name) not in added_names:
        return name
    taken = added_names.union(input_names)
    while fold_name(name) in taken:
        name = f"input_{name}"
    return name


def _can_store(file_format: str, cell: Cell) -> bool:
    """Returns whether a column is written in its own type. CSV holds only text, and JSON and bytes become text."""
    return file_format != "csv" and cell.type not in ("json", "blob") and cell.element != "blob"


def _copy_options(output: str, file_format: str) -> str:
    """Returns the options of DuckDB's COPY statement for an output file."""
    if file_format == "parquet":
        return "FORMAT parquet"
    name = output.lower()
    codec = _CODECS.get(os.path.splitext(name)[1], "none")
    options = f"FORMAT {file_format}, COMPRESSION {codec}"
    if ".tsv" in name:
        options += ", DELIMITER '\t'"
    return options


def _select_list(db: sql.Database, schema: pa.Schema, file_format: str, as_json: list[str]) -> str:
    """Returns SQL for the output's columns. In CSV, names and texts that a spreadsheet would run are escaped."""
    columns = {}
    for field in schema:
        name = field.name
        value = f"{sql.name(name)}::JSON" if name in as_json else sql.name(name)
        if file_format == "csv":
            name = db.row(f"SELECT {formulas.escape(sql.text(name))}")[0]
            if "string" in str(field.type):
                value = formulas.escape(value)
        columns[name] = value
    return ", ".join(f"{value} AS {sql.name(name)}" for name, value in columns.items())


def deliver(db: sql.Database, batches: Iterator[pa.RecordBatch], output: str | None, as_json: list[str]) -> Any:
    """As `write`; or with no `output`, returns the rows as one table."""
    if output is None:
        return pa.concat_tables((pa.table(batch) for batch in batches), promote_options="permissive")
    return write(db, batches, output, as_json)


def write(db: sql.Database, batches: Iterator[pa.RecordBatch], output: str, as_json: list[str]) -> int:
    """Writes the batches, and returns the number of rows. `output` is replaced only once every row is written."""
    file_format = _output_format(output)
    errors: list[BaseException] = []

    def remaining_batches() -> Iterator[pa.RecordBatch]:
        """Keeps any error to be raised afterwards, because DuckDB would wrap it in one of its own."""
        try:
            yield from batches
        except BaseException as error:
            errors.append(error)

    first_batch = next(batches)
    columns = _select_list(db, first_batch.schema, file_format, as_json)
    options = _copy_options(output, file_format)
    with files.replacing(output) as partial:
        all_batches = itertools.chain([first_batch], remaining_batches())
        cursor = db.connection.cursor()
        cursor.register("scored", pa.RecordBatchReader.from_batches(first_batch.schema, all_batches))
        copy = f"COPY (SELECT {columns} FROM scored) TO {sql.text(os.path.abspath(partial))} ({options})"
        with sql.blaming(output):
            (row_count,) = cursor.execute(copy).fetchall()[0]
        if errors:
            raise errors[0]
    return int(row_count)
