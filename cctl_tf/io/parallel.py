"""Keeping the cores busy while chunks stream through libraries that release the GIL."""

import collections
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_In = TypeVar("_In")
_Out = TypeVar("_Out")
_MAX_THREADS = 4  # Each thread holds a chunk in memory, and the libraries have threads of their own.
_THREADS = min(os.cpu_count() or 1, _MAX_THREADS)


def map_ahead(function: Callable[[_In], _Out], chunks: Iterable[_In], threads: int = _THREADS) -> Iterator[_Out]:
    """Maps in threads, in order and a few chunks ahead. `Executor.map` would first read all chunks into memory."""
    pending: collections.deque[Future[_Out]] = collections.deque()
    with ThreadPoolExecutor(threads) as pool:
        for chunk in chunks:
            pending.append(pool.submit(function, chunk))
            if len(pending) > threads:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()
