"""Accepting Arrow tables and pandas or Polars frames in place of files, by saving them as scratch Parquet files.

Neither pandas nor Polars is imported here. Their objects are recognised by their attributes.
"""

import contextlib
import dataclasses
import functools
import math
import os
import re
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from cctl_tf import files
from cctl_tf.errors import UserError
from cctl_tf.settings import Logs, Reading, are_paths, is_frame
from cctl_tf.spec import HELD_OUT, fold_name, top_level_names

# Each column's name, with a function that converts it to Arrow. Those of unused columns are never called.
_Columns = list[tuple[str, Callable[[], pa.Array | pa.ChunkedArray]]]
_open_folders: list[str] = []  # Of the scratches in use


def _is_pandas(value: Any) -> bool:
    """Returns whether it is a pandas DataFrame or Series."""
    return hasattr(value, "iloc")


def _to_arrow(values: Any) -> pa.Array | pa.ChunkedArray:
    """Converts a pandas column or a list. A mix of numbers and text becomes text, as it would in a CSV file."""
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        if not all(value is None or isinstance(value, str | int | float) for value in values):
            raise
        return pa.array([None if _is_missing(value) else str(value) for value in values])


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _is_list(value: Any) -> bool:
    return isinstance(value, Collection) and not isinstance(value, str | bytes | Mapping)


def _python_columns(rows: Any) -> _Columns:
    """Returns the columns of a dict of columns, of one row as a dict or a pandas Series, or of a list of rows."""
    if _is_pandas(rows):
        rows = rows.to_dict()
    is_one_row = isinstance(rows, Mapping) and not all(map(_is_list, rows.values()))
    if is_one_row:
        rows = [rows]
    if isinstance(rows, Mapping):
        columns = rows
    else:
        names = dict.fromkeys(name for row in rows for name in row)
        columns = {name: [row.get(name) for row in rows] for name in names}
    return [(str(name), functools.partial(_to_arrow, values)) for name, values in columns.items()]


def _columns(frame: Any) -> _Columns:
    if hasattr(frame, "collect_schema"):  # Polars
        names = frame.collect_schema().names()
        return [(name, frame.get_column(name).to_arrow) for name in names]
    if _is_pandas(frame) and hasattr(frame, "columns"):  # A DataFrame, whose named index levels count as columns
        series = [(str(name), column) for name, column in frame.items()]
        levels = (name for name in frame.index.names if name is not None and name not in frame.columns)
        series += [(str(name), frame.index.get_level_values(name)) for name in levels]
        return [(name, functools.partial(_to_arrow, column)) for name, column in series]
    if is_frame(frame) and not _is_pandas(frame):  # Anything else that Arrow can read
        table = pa.table(frame)
        return [(name, functools.partial(table.column, index)) for index, name in enumerate(table.column_names)]
    return _python_columns(frame)


def _without_views(arrow_type: pa.DataType) -> pa.DataType:
    """Returns the same type with plain strings for string views, which Parquet's writer takes only in some places."""
    if pa.types.is_string_view(arrow_type):
        return pa.large_string()
    if pa.types.is_binary_view(arrow_type):
        return pa.large_binary()
    if pa.types.is_dictionary(arrow_type):
        return pa.dictionary(arrow_type.index_type, _without_views(arrow_type.value_type))
    if pa.types.is_struct(arrow_type):
        return pa.struct([field.with_type(_without_views(field.type)) for field in arrow_type])
    if pa.types.is_large_list(arrow_type):
        return pa.large_list(_without_views(arrow_type.value_type))
    if pa.types.is_list(arrow_type):
        return pa.list_(_without_views(arrow_type.value_type))
    return arrow_type


def to_table(frame: Any, name: str, wanted: Collection[str] | None, takes_paths: bool = False) -> pa.Table:
    """Converts a frame, which messages call `name`, to Arrow.

    If `wanted` is given, other columns become nulls. They then cost nothing to convert, and a message about a misspelt
    column can still suggest them. `takes_paths` is for the message about a value that is no frame.
    """
    if not _holds_rows(frame):
        raise UserError(
            f"{name} must be {'a path, ' * takes_paths}a pandas, Polars or Arrow frame, a dict of columns or a list of "
            f"dicts, not {type(frame).__name__}"
        )
    used_names = None if wanted is None else top_level_names(wanted)

    def is_used(column: str) -> bool:
        return used_names is None or fold_name(column) in used_names

    unused_columns: list[str] = []
    if hasattr(frame, "collect"):  # A Polars LazyFrame, whose unused columns need never be computed
        unused_columns = [column for column in frame.collect_schema().names() if not is_used(column)]
        frame = frame.drop(unused_columns).collect()
    try:
        columns = _columns(frame)
    except pa.ArrowException as error:  # As for a single column that was passed in place of a table
        raise UserError(f"the frame {name} cannot be read as a table: {error}") from error

    arrays: dict[str, Any] = {}
    for column, convert in columns:
        if not is_used(column):
            unused_columns.append(column)
            continue
        if fold_name(column) in map(fold_name, arrays):
            raise UserError(f"the frame {name} has two columns named {column!r}")
        try:
            array = convert()
            arrays[column] = array.cast(_without_views(array.type))
        except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
            raise UserError(f"the frame {name}, column {column!r}: it cannot be read: {error}") from error

    row_count = max(map(len, arrays.values()), default=0)
    arrays |= dict.fromkeys(unused_columns, pa.nulls(row_count, pa.string()))
    if not arrays:
        raise UserError(f"the frame {name} has no columns")
    try:
        return pa.table(arrays)
    except pa.ArrowException as error:
        raise UserError(f"the frame {name} cannot be read as a table: {error}") from error


def like(given: Any, table: pa.Table, added: Collection[str] | None = None) -> Any:
    """Returns a table as a pandas or a Polars frame if the `given` rows were one, and else as it is.

    Args:
        added: If it is the given rows with some columns added, their names. pandas' index and types are then kept.
    """
    if hasattr(given, "collect_schema"):
        return sys.modules["polars"].from_arrow(table)
    if not _is_pandas(given):
        return table
    frame = table.to_pandas(integer_object_nulls=True)  # As floats, long ids would be rounded.
    if added is not None and hasattr(given, "columns"):
        frame = frame.drop(columns=[name for name in given.index.names if name in frame and name not in given])
        frame.index = given.index
        for name in set(frame.columns).intersection(given.columns).difference(added):
            frame[name] = given[name].array
    return frame


def _holds_rows(value: Any) -> bool:
    is_records = isinstance(value, list | tuple) and all(isinstance(row, Mapping) for row in value)
    return is_frame(value) or is_records or isinstance(value, Mapping) or _is_pandas(value)


class Scratch:
    """Saves frames in a scratch folder, and gives their paths in place of them."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def path(self, rows: Any, name: str, wanted: Collection[str] | None = None) -> str:
        """Returns a path as it is, or saves a frame and returns the path of that.

        Messages call the frame `name`. Only its `wanted` columns are read, or all of them if that is None.
        """
        if isinstance(rows, str | os.PathLike):
            return os.fspath(rows)
        if are_paths(rows):
            return ",".join(map(os.fspath, rows))
        path = os.path.join(self._folder, f"{name}.parquet")
        try:
            pq.write_table(to_table(rows, name, wanted, takes_paths=True), path)
        except pa.ArrowException as error:
            raise UserError(f"the frame {name} cannot be read as a table: {error}") from error
        return path

    def reading(self, reading: Reading | None, wanted: Collection[str]) -> Reading:
        """Returns `reading` with paths for its user and item tables."""
        reading = reading or Reading()
        tables = {name: self.path(getattr(reading, name), name, wanted) for name in ("user_table", "item_table")}
        return dataclasses.replace(reading, **tables)

    def logs(self, logs: Logs) -> Logs:
        """Returns `logs` with a path for each of its frames."""
        wanted = logs.wanted_names()
        names = ("target", *HELD_OUT, "target_clicks", "source_clicks")
        paths: dict[str, Any] = {name: self.path(getattr(logs, name), name, wanted) for name in names}
        paths["source"] = self._source_paths(logs, wanted)
        return dataclasses.replace(logs, reading=self.reading(logs.reading, wanted), **paths)

    def _source_paths(self, logs: Logs, wanted: Collection[str]) -> str | list[str] | dict[str, str]:
        """Returns paths in the shape that the sources were given in: one, several in order, or several by name."""
        if not isinstance(logs.source, dict | tuple):
            return self.path(logs.source, "source", wanted)
        paths = [self.path(rows, f"source{number}", wanted) for number, rows in enumerate(logs.source_specs, start=1)]
        if isinstance(logs.source, dict):
            return dict(zip(logs.source, paths, strict=True))
        return paths


@contextlib.contextmanager
def scratch(parent: str | None = None) -> Iterator[Scratch]:
    """Yields a `Scratch` whose files last as long as the block. Errors in it name the frames, not those files.

    Args:
        parent: The folder to keep them in, if not the temporary one.
    """
    with tempfile.TemporaryDirectory(files.PARTIAL, ".cctl-tf-", parent) as folder:
        _open_folders.append(folder)
        try:
            yield Scratch(folder)
        except UserError as error:
            message = with_frames_named(str(error))
            if message == str(error):
                raise
            raise type(error)(message) from error
        finally:
            _open_folders.remove(folder)


def with_frames_named(text: str) -> str:
    """With "the frame NAME" in place of the path of each scratch file."""
    for folder in _open_folders:
        text = re.sub(re.escape(os.path.join(folder, "")) + r"(\w+)\.parquet", r"the frame \1", text)
    return text
