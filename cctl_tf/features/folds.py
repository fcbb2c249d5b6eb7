"""Which training rows' labels a training row's encodings may draw on.

With times, the folds are spans of time, and a row reads only those that ended some while before it, as a served row
will. Without, the folds are random, and a row reads all but its own. Served rows read every fold.
"""

import dataclasses
import pickle
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, Self, TypeVar

import numpy as np

_EARLY_SPANS = 4  # For source rows from before the target's first


class _Sums(Protocol):
    def empty(self) -> Self: ...

    def __add__(self, other: Self) -> Self: ...


_State = TypeVar("_State", bound=_Sums)


@dataclasses.dataclass(frozen=True)
class Folds:
    """The folds of all domains' rows.

    Attributes:
        edges: The times between spans; None for random folds.
        horizon: The longest time by which a row's view lags behind it.
    """

    count: int
    edges: np.ndarray | None = None
    horizon: float = 0.0

    @classmethod
    def by_time(cls, count: int, times: Sequence[np.ndarray], horizon: float) -> "Folds":
        """From a sample of each domain's times, the target's first. The target's rows fill `count` spans evenly."""
        edges = [np.quantile(times[0], np.linspace(0, 1, count + 1)[:-1], method="higher")]
        if len(early := np.concatenate([own[own < times[0].min()] for own in times])):
            edges.append(np.quantile(early, np.linspace(0, 1, _EARLY_SPANS + 1)[1:-1], method="higher"))
        distinct = np.unique(np.concatenate(edges))
        return cls(len(distinct) + 1, distinct, horizon)

    def fold(self, position: np.ndarray, time: np.ndarray) -> np.ndarray:
        """The fold that each row is counted in, [rows]."""
        if self.edges is None:
            return np.minimum(position * np.float32(self.count), self.count - 1).astype(np.uint8)
        return np.searchsorted(self.edges, time, side="right").astype(np.uint8)

    def view(self, position: np.ndarray, time: np.ndarray) -> np.ndarray:
        """The view that each row reads, [rows]. Rows take lags at random, since served rows have all of them."""
        return self.fold(position, time - position * np.float32(self.horizon))

    def views(self, state: _State, add: Callable[[_State, int], None]) -> Iterator[_State]:
        """Yields each view in turn. `add` counts a fold's rows into sums, and in the end `state` has them all."""
        with tempfile.TemporaryFile() as spilled:
            later, starts = state.empty(), []
            for fold in reversed(range(self.count if self.edges is None else 0)):
                starts.append(spilled.tell())
                pickle.dump(later, spilled, pickle.HIGHEST_PROTOCOL)
                if fold:
                    add(later, fold)
            del later
            for fold in range(self.count):
                if starts:
                    spilled.seek(starts.pop())
                    yield state + pickle.load(spilled)
                else:
                    yield state
                add(state, fold)


def group(numbers: np.ndarray, count: int) -> list[np.ndarray]:
    """The places of the rows with each of `count` small numbers, in order."""
    order = np.argsort(numbers, kind="stable").astype(np.min_scalar_type(len(numbers)))
    return np.split(order, np.cumsum(np.bincount(numbers, minlength=count))[:-1])
