"""Writing files whole or not at all, through tf.io.gfile so that paths may be remote."""

import contextlib
import dataclasses
import errno
import functools
import json
import os
import pathlib
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from typing import Any

import filelock
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf

from cctl_tf.errors import UserError

gfile = tf.io.gfile
PathLike = str | os.PathLike[str]
LOCK = ".lock"  # The file by which a process claims a folder.
PARTIAL = ".partial"  # The suffix of what is still being written.
# Readers take a folder to be complete once it has one of these files, so they are moved or copied last.
_COMPLETION_MARKERS = ("manifest.json", "saved_model.pb")
# How mounts say that they cannot rename a folder; gcsfuse says EMFILE. A full disk must not be taken for one.
_RENAME_REFUSALS = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM, errno.EXDEV, errno.EMFILE)
_MAGIC_BYTES = 8  # Every format and compression that is recognised shows within this many leading bytes.


def is_remote(path: str) -> bool:
    return "://" in path


@functools.cache
def _can_rename_folders(folder: str) -> bool:
    """Tries it, since nothing else tells a mounted bucket from a disk."""
    with tempfile.TemporaryDirectory(PARTIAL, ".", folder, ignore_cleanup_errors=True) as probe:
        before = pathlib.Path(probe, "before")
        before.mkdir()
        (before / "file").touch()  # Some mounts rename a folder only while it is empty.
        try:
            before.rename(before.with_name("after"))
        except OSError as error:
            return error.errno not in _RENAME_REFUSALS
    return True


def is_mounted_bucket(folder: str) -> bool:
    """Whether a local folder, which is to be written in, is on a mount that cannot rename, as those of S3 and GCS."""
    return not is_remote(folder) and os.path.isdir(folder) and not _can_rename_folders(os.path.abspath(folder))


def is_object_store(folder: str) -> bool:
    """Whether a folder is in a bucket, by URL or mounted. There is no lock there, and a write may be cut short."""
    return is_remote(folder) or is_mounted_bucket(folder)


def check_scheme(path: str) -> None:
    """Raises `UserError` for a URL whose file system TensorFlow does not have."""
    scheme = re.match(r"(\w+)://", path)
    if scheme and scheme[1] not in gfile.get_registered_schemes():
        raise UserError(f"{path}: TensorFlow cannot reach {scheme[0]} paths; use gs://, or a local or mounted folder")


def remove(path: str) -> None:
    """Removes a file or a whole folder, if it exists."""
    if gfile.isdir(path):
        gfile.rmtree(path)
    elif gfile.exists(path):
        gfile.remove(path)


def entries(folder: str) -> list[str]:
    """Lists a folder, leaving out the lock, half-written files and lost+found. A missing folder gives an empty list."""
    if not gfile.isdir(folder):
        return []
    names = {name.split("/")[0] for name in gfile.listdir(folder)}  # An object store lists a subfolder as "name/".
    return sorted(name for name in names if name not in (LOCK, "lost+found") and not name.endswith(PARTIAL))


def checksum(folder: str) -> int:
    """A CRC-32 of the names of all that is in a folder, and of the content of its JSON files, which alone change."""
    parts = []
    for name in entries(folder):
        path = os.path.join(folder, name)
        parts.append(name.encode())
        if name.endswith(".json"):
            with gfile.GFile(path, "rb") as file:
                parts.append(file.read())
        elif "." not in name:  # It may be a folder. Asking of each file would be slow in an object store.
            parts.append(str(checksum(path)).encode())
    return zlib.crc32(b"/".join(parts))


def _entries_with_markers_last(folder: str) -> list[str]:
    return sorted(entries(folder), key=lambda name: name in _COMPLETION_MARKERS)


@contextlib.contextmanager
def replacing(path: str) -> Iterator[str]:
    """Yields a local path to write a file or folder at, and moves that to `path` if the block raises nothing."""
    check_scheme(path)
    if is_remote(path):
        replace = _replacing_remote
    elif is_mounted_bucket(_work_folder(path)):
        replace = _replacing_mounted
    else:
        replace = _replacing_local
    with replace(path) as partial:
        yield partial


def _work_folder(path: str) -> str:
    """The folder in which a local path gets written: itself if it is one, or else its parent, which is made."""
    final = os.path.realpath(path)
    gfile.makedirs(os.path.dirname(final))
    return final if os.path.isdir(final) else os.path.dirname(final)


@contextlib.contextmanager
def _replacing_mounted(path: str) -> Iterator[str]:
    """Writes on a local disk, and then copies to the mount, the completion marker last."""
    with tempfile.TemporaryDirectory(prefix="cctl-tf-") as scratch:
        partial = os.path.join(scratch, os.path.basename(os.path.realpath(path)))
        yield partial
        if os.path.isdir(partial):
            copy_folder(partial, path)
        else:
            gfile.copy(partial, path, overwrite=True)


@contextlib.contextmanager
def _replacing_remote(path: str) -> Iterator[str]:
    """Uploads under a hidden name, and then moves the files within the store, the completion marker last.

    An object store cannot rename a folder, and TF Serving loads a version as soon as its folder has a file. Moves
    within the store keep that moment much shorter than an upload would.
    """
    parent, name = os.path.split(path.rstrip("/"))
    gfile.makedirs(parent)
    with tempfile.TemporaryDirectory(prefix="cctl-tf-") as scratch:
        partial = os.path.join(scratch, name)
        yield partial
        uploaded = os.path.join(parent, f".{name}{PARTIAL}")
        remove(uploaded)  # An interrupted upload may have left it.
        if os.path.isdir(partial):
            copy_folder(partial, uploaded)
            _move_files(partial, uploaded, path)
            with contextlib.suppress(tf.errors.NotFoundError):  # In a store, a folder goes with its last file.
                remove(uploaded)
        else:
            gfile.copy(partial, uploaded)
            gfile.rename(uploaded, path, overwrite=True)


@contextlib.contextmanager
def _replacing_local(path: str) -> Iterator[str]:
    """Writes under a hidden name on the same disk, and then renames that, which is atomic.

    A folder that already exists is filled file by file instead, because nothing can be renamed onto a mount point or
    the working folder.
    """
    final = os.path.realpath(path)
    name = os.path.basename(final)
    work_folder = _work_folder(path)
    partial = os.path.join(work_folder, f".{name}{PARTIAL}")
    lock = os.path.join(work_folder, f".{name}{LOCK}{PARTIAL}")
    with contextlib.ExitStack() as after_release, _holding(lock, path):
        after_release.callback(_remove_lock, lock)
        try:
            remove(partial)  # An interrupted write may have left it.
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
    """Deletes a released lock file. Windows cannot delete one that is held, and deletes a released one itself."""
    with contextlib.suppress(OSError):
        os.remove(lock)


def _move_files(local_folder: str, source: str, destination: str) -> None:
    """Moves the files of `source`, which is `local_folder` or its uploaded copy. Only `local_folder` is listed."""
    gfile.makedirs(destination)
    for name in _entries_with_markers_last(local_folder):
        local_path = os.path.join(local_folder, name)
        source_path = os.path.join(source, name)
        destination_path = os.path.join(destination, name)
        if os.path.isdir(local_path):
            _move_files(local_path, source_path, destination_path)
        else:
            gfile.rename(source_path, destination_path, overwrite=True)


@contextlib.contextmanager
def _holding(lock: str, path: str, seconds: float = 0) -> Iterator[None]:
    """Holds the file `lock` for the block. If another process has it, raises a `UserError` that names `path`."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(lock, timeout=seconds))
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
    """Yields a local path to a file's content, for libraries that do not know gfile."""
    if not is_remote(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        copy = os.path.join(scratch, os.path.basename(path))
        gfile.copy(path, copy)
        yield copy


def read_parquet(path: str, columns: list[str] | None = None) -> pa.Table:
    with local_copy(path) as local, open(local, "rb") as file:
        return pq.ParquetFile(file).read(columns)


def check_folder(folder: str) -> None:
    """Raises `UserError` unless the path is a folder or could become one."""
    check_scheme(folder)
    if gfile.exists(folder) and not gfile.isdir(folder):
        raise UserError(f"{folder} is a file; expected a folder")


@contextlib.contextmanager
def locked(folder: str, seconds: float = 0) -> Iterator[None]:
    """Keeps other processes out of a local folder, and waits so long for one to leave. A bucket has no lock."""
    check_folder(folder)
    gfile.makedirs(folder)
    if is_object_store(folder):
        yield
        return
    with _holding(os.path.join(folder, LOCK), folder, seconds):
        yield


def copy_folder(source: str, destination: str, link: bool = False) -> None:
    """Copies a folder. With `link`, files are hard-linked where possible, which suits those that never change."""
    gfile.makedirs(destination)
    for name in _entries_with_markers_last(source):
        source_path = os.path.join(source, name)
        destination_path = os.path.join(destination, name)
        if gfile.isdir(source_path):
            copy_folder(source_path, destination_path, link)
            continue
        is_linked = link and _try_link(source_path, destination_path)
        if not is_linked:
            gfile.copy(source_path, destination_path, overwrite=True)


def _try_link(source: str, destination: str) -> bool:
    """Makes a hard link, and returns whether that worked.

    There is no telling beforehand: a link also fails between two mounts of one disk, and some file systems have none.
    """
    try:
        os.link(source, destination)
    except OSError:
        return False
    return True


def first_bytes(path: str) -> bytes:
    """Returns enough of a file's start to tell its format."""
    with gfile.GFile(path, "rb") as file:
        return bytes(file.read(_MAGIC_BYTES))
