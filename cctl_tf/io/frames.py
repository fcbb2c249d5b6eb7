"""Arrow tables and pandas or Polars frames, which go wherever files do by way of a scratch Parquet file."""

import contextlib
import dataclasses
import functools
import os
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from cctl_tf.errors import UserError
from cctl_tf.settings import Logs, Reading, is_frame
from cctl_tf.spec import HELD_OUT, fold_name, top_level_names

# Each column's name, with a function that converts it to Arrow. Those of unused columns are never called.
_Columns = list[tuple[str, Callable[[], pa.Array | pa.ChunkedArray]]]


def _from_python(values: Any) -> pa.Array | pa.ChunkedArray:
    """From a pandas column or a list. One that mixes numbers and text becomes text, as it would in a CSV file."""
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        if not all(value is None or isinstance(value, str | int | float) for value in values):
            raise
        return pa.array([None if value is None or value != value else str(value) for value in values])


def _is_list(value: Any) -> bool:
    return isinstance(value, Collection) and not isinstance(value, str | bytes | Mapping)


def _python_columns(rows: Any) -> _Columns:
    """From a dict of columns, one row as a dict or a pandas Series, or a list of such rows."""
    rows = rows.to_dict() if hasattr(rows, "iloc") else rows
    if isinstance(rows, Mapping) and not all(map(_is_list, rows.values())):
        rows = [rows]
    if not isinstance(rows, Mapping):
        names = dict.fromkeys(name for row in rows for name in row)
        rows = {name: [row.get(name) for row in rows] for name in names}
    return [(str(name), functools.partial(_from_python, values)) for name, values in rows.items()]


def _columns(frame: Any) -> _Columns:
    if hasattr(frame, "collect_schema"):  # Polars
        names = frame.collect_schema().names()
        return [(name, frame.get_column(name).to_arrow) for name in names]
    if hasattr(frame, "iloc") and hasattr(frame, "columns"):  # pandas
        series = [(str(name), column) for name, column in frame.items()]
        levels = (name for name in frame.index.names if name is not None and name not in frame.columns)
        series += [(str(name), frame.index.get_level_values(name)) for name in levels]
        return [(name, functools.partial(_from_python, column)) for name, column in series]
    if is_frame(frame) and not hasattr(frame, "iloc"):
        table = pa.table(frame)
        return [(name, functools.partial(table.column, index)) for index, name in enumerate(table.column_names)]
    return _python_columns(frame)


def _without_views(kind: pa.DataType) -> pa.DataType:
    """The same type with plain strings for string views, which Parquet's writer takes only in some places."""
    if pa.types.is_string_view(kind):
        return pa.large_string()
    if pa.types.is_binary_view(kind):
        return pa.large_binary()
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _without_views(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_without_views(field.type)) for field in kind])
    if pa.types.is_large_list(kind):
        return pa.large_list(_without_views(kind.value_type))
    return pa.list_(_without_views(kind.value_type)) if pa.types.is_list(kind) else kind


def _save(frame: Any, path: str, name: str, wanted: Collection[str] | None) -> None:
    """Writes the `wanted` columns, or all. The others are written empty, so that a message can still suggest them."""
    used = None if wanted is None else top_level_names(wanted)
    empty: list[str] = []
    if hasattr(frame, "collect"):  # A Polars LazyFrame
        empty = [one for one in frame.collect_schema().names() if used is not None and fold_name(one) not in used]
        frame = frame.drop(empty).collect()
    try:
        columns = _columns(frame)
    except pa.ArrowException as error:  # Such as one column alone
        raise UserError(f"the frame {name} cannot be read as a table: {error}") from error
    arrays: dict[str, Any] = {}
    for column, convert in columns:
        if used is not None and fold_name(column) not in used:
            empty.append(column)
            continue
        if fold_name(column) in map(fold_name, arrays):
            raise UserError(f"the frame {name} has two columns named {column!r}")
        try:
            array = convert()
            arrays[column] = array.cast(_without_views(array.type))
        except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
            raise UserError(f"the frame {name}, column {column!r}: it cannot be read: {error}") from error
    rows = max(map(len, arrays.values()), default=0)
    if not (arrays := arrays | dict.fromkeys(empty, pa.nulls(rows, pa.string()))):
        raise UserError(f"the frame {name} has no columns")
    try:
        pq.write_table(pa.table(arrays), path)
    except pa.ArrowException as error:
        raise UserError(f"the frame {name} cannot be read as a table: {error}") from error


def _holds_rows(value: Any) -> bool:
    is_records = isinstance(value, list | tuple) and all(isinstance(row, Mapping) for row in value)
    return is_frame(value) or is_records or isinstance(value, Mapping) or hasattr(value, "iloc")


class Scratch:
    """Gives paths in place of frames."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def path(self, rows: Any, name: str, wanted: Collection[str] | None = None) -> str:
        """Of files or a frame, which messages call `name`. Of a frame only the `wanted` columns are read, or all."""
        if isinstance(rows, str | os.PathLike):
            return os.fspath(rows)
        if not _holds_rows(rows):
            raise UserError(
                f"{name} must be a path, a pandas, Polars or Arrow frame, a dict of columns or a list of dicts, "
                f"not {type(rows).__name__}"
            )
        _save(rows, path := os.path.join(self._folder, f"{name}.parquet"), name, wanted)
        return path

    def reading(self, reading: Reading | None, wanted: Collection[str]) -> Reading:
        reading = reading or Reading()
        tables = {name: self.path(getattr(reading, name), name, wanted) for name in ("user_table", "item_table")}
        return dataclasses.replace(reading, **tables)

    def logs(self, logs: Logs) -> Logs:
        wanted = logs.wanted_names()
        paths: dict[str, Any] = {name: self.path(getattr(logs, name), name, wanted) for name in ("target", *HELD_OUT)}
        if isinstance(logs.source, dict | tuple):
            each = [self.path(rows, f"source{number}", wanted) for number, rows in enumerate(logs.source_specs, 1)]
            paths["source"] = dict(zip(logs.source, each, strict=True)) if isinstance(logs.source, dict) else each
        else:
            paths["source"] = self.path(logs.source, "source", wanted)
        return dataclasses.replace(logs, reading=self.reading(logs.reading, wanted), **paths)


@contextlib.contextmanager
def scratch() -> Iterator[Scratch]:
    """The files last as long as the block. Messages that are raised in it name the frames, not their files."""
    with tempfile.TemporaryDirectory(prefix="cctl-tf-") as folder:
        try:
            yield Scratch(folder)
        except UserError as error:
            message = str(error).replace(os.path.join(folder, ""), "the frame ")
            if message == str(error):
                raise
            raise UserError(message.replace(".parquet", "")) from error
