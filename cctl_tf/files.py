"""Writing files whole or not at all, through tf.io.gfile so that paths may be remote."""

import contextlib
import dataclasses
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

import filelock
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf

from cctl_tf.errors import UserError

gfile = tf.io.gfile
PathLike = str | os.PathLike[str]
LOCK = ".lock"
PARTIAL = ".partial"
_MARKS_WHOLE = ("manifest.json", "saved_model.pb")


def is_remote(path: str) -> bool:
    return "://" in path


def check_scheme(path: str) -> None:
    scheme = re.match(r"(\w+)://", path)
    if scheme and scheme[1] not in gfile.get_registered_schemes():
        raise UserError(f"{path}: TensorFlow cannot reach {scheme[0]} paths; use gs://, or a local or mounted folder")


def remove(path: str) -> None:
    if gfile.isdir(path):
        gfile.rmtree(path)
    elif gfile.exists(path):
        gfile.remove(path)


def entries(folder: str) -> list[str]:
    """The names in a folder, but for the lock, half-written files and a disk's own. None if there is no such folder."""
    names = {name.split("/")[0] for name in (gfile.listdir(folder) if gfile.isdir(folder) else [])}
    return sorted(name for name in names if name not in (LOCK, "lost+found") and not name.endswith(PARTIAL))


@contextlib.contextmanager
def replacing(path: str) -> Iterator[str]:
    """Yields a local path to write a file or folder at, and moves that to `path` if all goes well.

    Locally that is one rename. An object store cannot rename a folder, and TF Serving takes one as soon as it has a
    file. So there a folder is uploaded under another name, and its files then move within the store, with the one
    that marks it as whole last. Files move so too into a local folder that exists, since nothing can be renamed onto
    a mount point or the working folder.
    """
    check_scheme(path)
    final = path if is_remote(path) else os.path.realpath(path)
    folder, name = os.path.split(final.rstrip("/"))
    gfile.makedirs(folder)
    if is_remote(path):
        with tempfile.TemporaryDirectory(prefix="cctl-tf-") as scratch:
            yield (partial := os.path.join(scratch, name))
            remove(uploaded := os.path.join(folder, f".{name}{PARTIAL}"))
            if os.path.isdir(partial):
                copy_folder(partial, uploaded)
                _move_files(partial, uploaded, path)
                with contextlib.suppress(tf.errors.NotFoundError):  # In a store, a folder goes with its last file.
                    remove(uploaded)
            else:
                gfile.copy(partial, uploaded)
                gfile.rename(uploaded, path, overwrite=True)
        return
    folder = final if os.path.isdir(final) else folder
    partial, lock = (os.path.join(folder, f".{name}{part}{PARTIAL}") for part in ("", LOCK))
    with contextlib.ExitStack() as stack, _holding(lock, path):
        stack.callback(_remove_lock, lock)
        try:
            remove(partial)
            yield partial
            if os.path.isfile(final):
                shutil.copymode(final, partial)
            if os.path.isdir(final) and os.path.isdir(partial):
                _move_files(partial, partial, final)
            else:
                os.replace(partial, final)
        finally:
            remove(partial)


def _remove_lock(lock: str) -> None:
    """Once it is released: Windows cannot delete a file that is held, and deletes a lock itself."""
    with contextlib.suppress(OSError):
        os.remove(lock)


def _move_files(original: str, source: str, destination: str) -> None:
    """Moves a local folder, or its uploaded copy."""
    gfile.makedirs(destination)
    for name in sorted(entries(original), key=_MARKS_WHOLE.__contains__):
        own, *paths = (os.path.join(folder, name) for folder in (original, source, destination))
        if os.path.isdir(own):
            _move_files(own, *paths)
        else:
            gfile.rename(*paths, overwrite=True)


@contextlib.contextmanager
def _holding(lock: str, path: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(lock, timeout=0))
        except filelock.Timeout:
            raise UserError(f"another process is at work in {path}") from None
        yield


def write_text(path: str, text: str) -> None:
    with replacing(path) as partial, open(partial, "w", encoding="utf-8") as file:
        file.write(text)


def write_json(path: str, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, allow_nan=False, default=dataclasses.asdict) + "\n")


def read_json(path: str, version: int | None = None) -> Any:
    """Reads a JSON file, whose "format" must be at most `version` if that is given."""
    with gfile.GFile(path) as file:
        try:
            value = json.load(file)
        except ValueError as error:
            raise UserError(f"{path} is damaged: {error}") from error
    if version is not None and value.get("format") not in range(1, version + 1):
        raise UserError(f"{path} has format {value.get('format')}, and this release of cctl-tf reads up to {version}")
    return value


@contextlib.contextmanager
def local_copy(path: str) -> Iterator[str]:
    """A local path to a file's content, for libraries that do not know gfile."""
    if not is_remote(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        gfile.copy(path, copy := os.path.join(scratch, os.path.basename(path)))
        yield copy


def read_parquet(path: str, columns: list[str] | None = None) -> pa.Table:
    with local_copy(path) as local, open(local, "rb") as file:
        return pq.ParquetFile(file).read(columns)


def check_folder(folder: str) -> None:
    check_scheme(folder)
    if gfile.exists(folder) and not gfile.isdir(folder):
        raise UserError(f"{folder} is a file; expected a folder")


@contextlib.contextmanager
def locked(folder: str) -> Iterator[None]:
    """Keeps other processes out of a local folder. Remote file systems offer no lock."""
    check_folder(folder)
    gfile.makedirs(folder)
    with contextlib.nullcontext() if is_remote(folder) else _holding(os.path.join(folder, LOCK), folder):
        yield


def copy_folder(source: str, destination: str, link: bool = False) -> None:
    """With `link`, files on the same local disk are hard-linked, which suits those that never change."""
    gfile.makedirs(destination)
    for name in sorted(entries(source), key=_MARKS_WHOLE.__contains__):
        paths = os.path.join(source, name), os.path.join(destination, name)
        if gfile.isdir(paths[0]):
            copy_folder(*paths, link)
        elif not (link and _linked(*paths)):
            gfile.copy(*paths, overwrite=True)


def _linked(source: str, destination: str) -> bool:
    """Only trying tells: a link also fails between two mounts of one disk, and some file systems have none."""
    try:
        os.link(source, destination)
    except OSError:
        return False
    return True


def first_bytes(path: str) -> bytes:
    """Enough of a file's start to tell its format."""
    with gfile.GFile(path, "rb") as file:
        return bytes(file.read(8))
