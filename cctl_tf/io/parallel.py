"""Keeping the cores busy while chunks stream through libraries that release the GIL."""

import collections
import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_In = TypeVar("_In")
_Out = TypeVar("_Out")
_MAX_THREADS = 4  # Each thread holds a chunk in memory, and the libraries have threads of their own.
THREADS = min(os.cpu_count() or 1, _MAX_THREADS)


def map_ahead(function: Callable[[_In], _Out], chunks: Iterable[_In], threads: int = THREADS) -> Iterator[_Out]:
    """Maps in threads, in order and a few chunks ahead. `Executor.map` would first read all chunks into memory."""
    pending: collections.deque[Future[_Out]] = collections.deque()
    with ThreadPoolExecutor(threads) as pool:
        for chunk in chunks:
            pending.append(pool.submit(function, chunk))
            if len(pending) > threads:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()


@contextlib.contextmanager
def meanwhile(function: Callable[[], _Out], in_thread: bool = True) -> Iterator[Future[_Out]]:
    """Calls a function beside the block, or without `in_thread` before it. The block's end waits for it.

    Its error is raised there, unless the block has one of its own.
    """
    if not in_thread:
        done: Future[_Out] = Future()
        done.set_result(function())
        yield done
        return
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(function)
        yield future
        future.result()
