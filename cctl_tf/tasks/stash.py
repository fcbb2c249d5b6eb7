"""Python values as files whose arrays are memory-mapped, so that a task reads only those that it touches.

A file holds the arrays' bytes, then a pickle of the rest, and last where that starts. Such files live only while a job
is unfinished, and only the release that wrote them reads them.
"""

import mmap
import os
import pickle
import struct
import uuid
from typing import Any

from cctl_tf import files

_ALIGNMENT = 64  # Bytes. Vector instructions want arrays to start at a multiple of this.
_TRAILER = struct.Struct("<Q8s")
_END_MARK = b"complete"


def save(path: str, value: Any) -> None:
    """Where the mount allows, it replaces the file and does not overwrite it, since a task may have it mapped."""
    if files.is_mounted_bucket(os.path.dirname(path)):
        _write(path, value)
        return
    own = f"{path}-{uuid.uuid4().hex}"
    _write(own, value)
    os.replace(own, path)


def _write(path: str, value: Any) -> None:
    buffers: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    spans = []
    with open(path, "wb") as file:
        for buffer in buffers:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            start = file.tell()
            spans.append((start, start + file.write(buffer.raw())))
        start = file.tell()
        pickle.dump((spans, pickled), file)
        file.write(_TRAILER.pack(start, _END_MARK))


def is_whole(path: str) -> bool:
    """False for a file that is absent, or whose writer was killed."""
    try:
        with open(path, "rb") as file:
            file.seek(-len(_END_MARK), 2)
            return file.read() == _END_MARK
    except OSError:
        return False


def load(path: str, mapped: bool = True) -> Any:
    """Changes to its arrays stay in this process. Unless `mapped`, it is read whole, and keeps no file open."""
    with open(path, "rb") as file:
        content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) if mapped else bytearray(file.read()))
    start, _ = _TRAILER.unpack(content[-_TRAILER.size :])
    spans, pickled = pickle.loads(content[start:])
    return pickle.loads(pickled, buffers=[content[first:stop] for first, stop in spans])
