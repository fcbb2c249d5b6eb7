"""Refusing a model that will not fit, before any of it is made."""

import contextlib
import pathlib

import psutil

from cctl_tf.errors import UserError
from cctl_tf.models.encodings import EncodingLayout
from cctl_tf.settings import Settings

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def available() -> int:
    """The machine's bytes, or its container's if those are fewer."""
    limits = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # No such limit, or "max"
            limits.append(int(pathlib.Path(path).read_text()))
    return min(limits)


def needed(layout: EncodingLayout, settings: Settings) -> int:
    """What this process holds now, which includes the training rows' categories, and two towers and the encodings."""
    tables = 8 * layout.layout.rows * (settings.network.embedding_size + 4) + 100 * layout.rows
    return int(psutil.Process().memory_info().rss + tables)


def check(layout: EncodingLayout, settings: Settings, on_this_machine: bool) -> None:
    rows, size = max(layout.layout.rows, layout.rows), needed(layout, settings)
    if (on_this_machine and size > available()) or rows >= 2**31:
        raise UserError(
            f"the tables have {rows:,} rows and need {size / 1e9:.1f} GB, which is more than this machine "
            "holds; declare large columns as hashed, lower Network.embedding_size, or use parameter servers"
        )
