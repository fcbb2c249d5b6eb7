"""Arrow tables and pandas or Polars frames, which go wherever files do by way of a scratch Parquet file."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from cctl_tf.errors import UserError
from cctl_tf.settings import Logs, Reading, is_frame


def _save(frame: Any, folder: str, name: str) -> str:
    try:
        is_pandas = hasattr(frame, "reset_index")
        table = pa.Table.from_pandas(frame, preserve_index=any(frame.index.names)) if is_pandas else pa.table(frame)
        path = os.path.join(folder, f"{name}.parquet")
        pq.write_table(table.replace_schema_metadata(), path)
    except (pa.ArrowException, ValueError) as error:
        raise UserError(f"the {name} frame cannot be read as a table: {error}") from error
    return path


def _replace(value: Any, folder: str, name: str) -> Any:
    if is_frame(value):
        return _save(value, folder, name)
    if isinstance(value, dict):
        return {key: _replace(one, folder, f"{name}{n}") for n, (key, one) in enumerate(value.items(), 1)}
    if isinstance(value, tuple):
        return tuple(_replace(one, folder, f"{name}{n}") for n, one in enumerate(value, 1))
    if isinstance(value, Logs | Reading):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return dataclasses.replace(value, **{key: _replace(one, folder, key) for key, one in fields.items()})
    return os.fspath(value) if isinstance(value, os.PathLike) else value


@contextlib.contextmanager
def as_files(**values: Any) -> Iterator[list[Any]]:
    """Yields the values with a path in place of each frame, also inside `Logs` and `Reading`."""
    with tempfile.TemporaryDirectory(prefix="cctl-tf-") as folder:
        try:
            yield [_replace(value, folder, name) for name, value in values.items()]
        except UserError as error:
            message = str(error).replace(os.path.join(folder, ""), "the frame ")
            if message == str(error):
                raise
            raise UserError(message.replace(".parquet", "")) from error
