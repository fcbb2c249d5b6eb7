"""Where tasks run."""

import contextlib
import contextvars
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import psutil
import tqdm

from cctl_tf.errors import UserError
from cctl_tf.io.parallel import map_ahead

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_TASK_BYTES = 4e9  # A thread is started for each so much memory. A task takes about half, and the driver needs some.
_PROGRESS_DELAY = 1.0  # Seconds. Most steps are too short for a bar to be worth drawing.


class Pool:
    """Runs tasks in threads of this process. DuckDB, NumPy and TensorFlow release the GIL while they work."""

    is_cluster = False

    def __init__(self, show_progress: bool = False) -> None:
        self._show_progress = show_progress

    def map(
        self, title: str, function: Callable[..., _Result], items: Sequence[Any], *shared: Any
    ) -> Iterator[_Result]:
        """Yields `function(item, *shared)` for each item, in order. `title` names the step in a progress bar."""
        yield from tqdm.tqdm(
            self._results(function, items, shared),
            title,
            len(items),
            leave=False,
            disable=None if self._show_progress else True,
            unit="task",
            delay=_PROGRESS_DELAY,
        )

    def _results(self, function: Callable[..., _Result], items: Iterable[_Item], shared: tuple) -> Iterator[_Result]:
        threads = min(os.cpu_count() or 1, max(int(psutil.virtual_memory().total / _TASK_BYTES), 1))
        return map_ahead(lambda item: function(item, *shared), items, threads)


_current: contextvars.ContextVar[Pool] = contextvars.ContextVar("pool")


def current() -> Pool:
    """The pool of the enclosing `using` block, or else one of threads."""
    return _current.get(Pool())


@contextlib.contextmanager
def using(cluster: str | None, show_progress: bool = False) -> Iterator[None]:
    """Runs the block's tasks on the Ray cluster at the address `cluster`. Without one, the pool stays the same."""
    with contextlib.ExitStack() as stack:
        pool = _current.get(Pool(show_progress))
        if cluster:
            try:
                from cctl_tf.tasks import ray_pool
            except ModuleNotFoundError as error:
                raise UserError('--cluster needs Ray: pip install ".[ray]"') from error
            pool = stack.enter_context(ray_pool.connected(cluster, show_progress))
        stack.callback(_current.reset, _current.set(pool))
        yield
