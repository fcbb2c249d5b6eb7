"""Named arrays on disk, as TensorFlow tensor bundles. A large table is stored in chunks, a bundle each.

An array called `name` is stored in one of three ways:

    whole     `name` in the main bundle
    sparse    `name` has only the rows that are not all zero, and the mask `name:kept` says which they are
    chunked   `name:rows` in the main bundle is its length, and each chunk is `name` in a bundle of its own,
              whole or sparse
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from cctl_tf import files
from cctl_tf.errors import UserError
from cctl_tf.layers import tables
from cctl_tf.migrations import checkpoints as migrations

_LEAST_SPARSE_ROWS = 2**14  # An array no longer than this is too small to be worth storing sparsely.
_MOST_SPARSE_DENSITY = 0.5  # The sparse form is used only where it drops more than half of the rows.


def _chunk_prefix(prefix: str, name: str, number: int) -> str:
    return f"{prefix}.{name.replace('/', '-')}-{number}"


def _save(prefix: str, tensors: Mapping[str, Any]) -> None:
    folder, name = os.path.split(prefix)
    if files.is_mounted_bucket(folder):  # TensorFlow would rename its files there.
        with files.replacing(folder) as local:
            os.mkdir(local)
            _save_in_place(os.path.join(local, name), tensors)
    else:
        _save_in_place(prefix, tensors)


def _save_in_place(prefix: str, tensors: Mapping[str, Any]) -> None:
    with tf.device("CPU"):
        values = [tf.convert_to_tensor(value) for value in tensors.values()]
        tf.raw_ops.SaveV2(
            prefix=prefix, tensor_names=list(tensors), shape_and_slices=[""] * len(values), tensors=values
        )


def _without_blank_rows(name: str, array: Any) -> dict[str, Any]:
    """Returns the entries to store for an array: sparse if most rows are zero, as in the counts of a hashed column."""
    if isinstance(array, np.ndarray) and array.ndim == 2 and len(array) > _LEAST_SPARSE_ROWS:
        kept = array.any(axis=1)
        if kept.mean() < _MOST_SPARSE_DENSITY:
            return {name: array[kept], f"{name}:kept": kept}
    return {name: array}


def write(prefix: str, arrays: Mapping[str, Any]) -> None:
    """Writes variables and arrays. Every file's name is `prefix` and a suffix that starts with a dot."""
    main_bundle: dict[str, Any] = {}
    for name, array in arrays.items():
        if not len(array.shape) or array.shape[0] <= tables.chunk_rows(array.shape):
            main_bundle |= _without_blank_rows(name, array)
            continue
        main_bundle[f"{name}:rows"] = np.int64(array.shape[0])
        for number, rows in enumerate(tables.chunks(array.shape)):
            chunk = array[rows] if isinstance(array, np.ndarray) else tables.read_rows(tables.copies(array)[0], rows)
            _save(_chunk_prefix(prefix, name, number), _without_blank_rows(name, chunk))
    _save(prefix, main_bundle)


class Stored:
    """Reads the arrays that `write` wrote, or a checkpoint of format 1.

    Args:
        old_names: For each current name, the name that format 1 used.
    """

    def __init__(self, prefix: str, old_names: Mapping[str, str]) -> None:
        self._prefix = prefix
        with self._reporting_damage():
            self._dtypes = tf.compat.v1.train.NewCheckpointReader(prefix).get_variable_to_dtype_map()
        self._keys = set(self._dtypes)
        self.is_format_1 = migrations.FORMAT_1_MARK in self._keys
        self._old_names = old_names

    @contextlib.contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        """Turns the errors of reading a damaged bundle into a message for the user."""
        try:
            yield
        except (tf.errors.OpError, IndexError, RuntimeError, ValueError) as error:
            raise UserError(
                f"{self._prefix}: the checkpoint is damaged or incomplete; train again in another folder"
            ) from error

    def _key(self, name: str) -> str:
        return migrations.format_1_key(name, self._old_names) if self.is_format_1 else name

    def __contains__(self, name: str) -> bool:
        return self._key(name) in self._keys or f"{name}:rows" in self._keys

    def _read(self, prefix: str, key: str, dtype: tf.DType) -> tf.Tensor:
        with tf.device("CPU"), self._reporting_damage():
            return tf.raw_ops.RestoreV2(prefix=prefix, tensor_names=[key], shape_and_slices=[""], dtypes=[dtype])[0]

    def chunks(self, name: str, dtype: tf.DType = tf.float32) -> Iterator[tuple[int, np.ndarray]]:
        """Yields an array a chunk at a time, as the index of the chunk's first row and the chunk."""
        if name not in self:
            raise UserError(f"{self._prefix}: the checkpoint has no weight {name!r}; has the backbone's code changed?")
        if f"{name}:rows" not in self._keys:
            yield 0, self._read_unchunked(name, dtype)
            return
        total_rows = int(self._read(self._prefix, f"{name}:rows", tf.int64))
        start = 0
        number = 0
        while start < total_rows:
            chunk = Stored(_chunk_prefix(self._prefix, name, number), {})._read_unchunked(name, dtype)
            yield start, chunk
            start += len(chunk)
            number += 1

    def _read_unchunked(self, name: str, dtype: tf.DType) -> np.ndarray:
        """Reads an array from the main bundle, and puts back the zero rows of a sparse one."""
        stored = np.asarray(self._read(self._prefix, self._key(name), dtype))
        if f"{name}:kept" not in self._keys:
            return stored
        kept = np.asarray(self._read(self._prefix, f"{name}:kept", tf.bool))
        array = np.zeros((len(kept), stored.shape[1]), stored.dtype)
        array[kept] = stored
        return array

    def array(self, name: str, dtype: tf.DType = tf.float32) -> np.ndarray:
        parts = [chunk for _, chunk in self.chunks(name, dtype)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def arrays(self, is_wanted: Callable[[str], bool]) -> dict[str, np.ndarray]:
        """Those whose names are wanted. Format 1 does not list its names."""
        names = sorted({key.partition(":")[0] for key in self._keys})
        return {name: self.array(name, self._dtypes.get(name, tf.float32)) for name in names if is_wanted(name)}

    def _mismatch(self, name: str, stored_shape: tuple[int, ...], variable: Any) -> UserError:
        return UserError(
            f"{self._prefix}: {name!r} has the shape {list(stored_shape)}, and the model needs {list(variable.shape)}"
        )

    def load(self, variables: Mapping[str, Any]) -> None:
        """Sets small variables, whose shapes must be the stored ones."""
        for name, variable in variables.items():
            array = self.array(name, variable.dtype.base_dtype)
            if self.is_format_1 and not array.shape:  # Format 1 had one source, and stored its offset as a scalar.
                array = array.reshape(variable.shape)
            if array.shape != tuple(variable.shape):
                raise self._mismatch(name, array.shape, variable)
            variable.assign(array)

    def load_first_rows(self, variables: Mapping[str, Any]) -> None:
        """Fills tables with the first rows of the stored ones, which may have more but not fewer."""
        for name, table in variables.items():
            filled = 0
            for start, chunk in self.chunks(name, table.dtype):
                if chunk.shape[1:] != tuple(table.shape[1:]):
                    raise self._mismatch(name, chunk.shape, table)
                filled = min(start + len(chunk), table.shape[0])
                for rows in tables.chunks([filled - start, *chunk.shape[1:]]):
                    tables.fill_rows(table, start + rows, chunk[int(rows[0]) : int(rows[-1]) + 1])
                if filled == table.shape[0]:
                    break
            if filled < table.shape[0]:
                raise self._mismatch(name, (filled, *table.shape[1:]), table)
