"""The training rows in *parts*, each with all the rows of some users, and how a statistic has work done on them.

A *task* is a function that gets one part. Tasks may run side by side, on other machines, and more than once. So they
must be module-level functions or methods, and must not change their arguments. What a task leaves for a later one on
the same part, it `keep`s.
"""

import abc
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from cctl_tf.statistics.rows import Rows

OUT_OF_FOLD = "out-of-fold"  # Under this name a part keeps what each domain's `first` rows have read of a statistic.
_Result = TypeVar("_Result")


class Part(abc.ABC):
    """Some users' rows.

    Attributes:
        number: Among the parts, from 0.
        first: For each domain, how many of its rows, from the first, need out-of-fold values. They are its *readers*.
    """

    number: int = 0
    first: Sequence[int]

    @property
    @abc.abstractmethod
    def logs(self) -> Sequence[Rows]:
        """The target's rows, and then each source's."""

    @abc.abstractmethod
    def keep(self, name: str, value: Any) -> None: ...

    @abc.abstractmethod
    def kept(self, name: str, is_last_use: bool = False) -> Any: ...

    def share(self, value: _Result) -> Callable[[], _Result]:
        """Stores a large value. Returns a small function by which any task can load it."""
        return functools.partial(_same, value)


def _same(value: _Result) -> _Result:
    return value


class Partitions(abc.ABC):
    """All parts.

    Attributes:
        count: Of the parts.
        rows: Of each domain, in all of them.
        has_readers: Whether any row needs out-of-fold values.
    """

    count: int
    rows: Sequence[int]
    has_readers: bool

    @abc.abstractmethod
    def map(self, task: Callable[..., _Result], *arguments: Any, readers_only: bool = False) -> Iterator[_Result]:
        """Yields `task(part, *arguments)` for each part in order, or only for those that have readers."""

    @abc.abstractmethod
    def on_sample(self, task: Callable[..., _Result], *arguments: Any, with_sources: bool = True) -> _Result:
        """Runs a task on one part that has some millions of rows, or all if there are no more.

        They are all the rows of a random sample of the users: `with_sources`, in every domain, and else in the target.
        """

    @abc.abstractmethod
    def run(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        """Runs `function(*arguments)` where tasks run."""

    def for_each(self, task: Callable[..., object], *arguments: Any, readers_only: bool = False) -> None:
        """As `map`, for a task that returns nothing."""
        list(self.map(task, *arguments, readers_only=readers_only))

    def share_of(self, rows: int) -> int:
        """The rows that each part adds to a sample of so many."""
        return -(-rows // self.count)


class InMemory(Part, Partitions):
    """Rows that are one part, whose tasks are plain calls."""

    count = 1

    def __init__(self, logs: Sequence[Rows], first: Sequence[int] | None = None) -> None:
        self._logs = logs
        self._kept: dict[str, Any] = {}
        self.rows = list(map(len, logs))
        self.first = self.rows if first is None else first
        self.has_readers = any(self.first)

    @property
    def logs(self) -> Sequence[Rows]:
        return self._logs

    def keep(self, name: str, value: Any) -> None:
        self._kept[name] = value

    def kept(self, name: str, is_last_use: bool = False) -> Any:
        return self._kept.pop(name) if is_last_use else self._kept[name]

    def map(self, task: Callable[..., _Result], *arguments: Any, readers_only: bool = False) -> Iterator[_Result]:
        if self.has_readers or not readers_only:
            yield task(self, *arguments)

    def on_sample(self, task: Callable[..., _Result], *arguments: Any, with_sources: bool = True) -> _Result:
        return task(self, *arguments)

    def run(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        return function(*arguments)
