"""Cross-fitting: which training rows' labels a training row's statistics may draw on.

A row that read a statistic of its own label would teach the model to trust that statistic far too much. So each row
is *counted* in one fold, and *reads* a view: the statistic of some of the other folds.

    Without times, folds are random, and view k has every fold but k.
    With times, folds are spans of time, and view k has the folds before k. A row reads the view of a moment some
    while before its own, since a served row also reads statistics that are some while old.

Served rows read every fold.
"""

import dataclasses
import pickle
import tempfile
from collections.abc import Callable, Sequence
from typing import Protocol, Self, TypeVar

import numpy as np

from cctl_tf.statistics.arrays import group_indexes
from cctl_tf.statistics.rows import Rows

_EARLY_SPANS = 4  # For the source rows from before the target's first
_MOST_PERIODS = 240  # Each takes time however few rows it has, and a fold's number is one byte.
_COSTLY_FITS = 24  # What is fitted anew for each view is fitted at most so often. Views in between use the last fit.
_IN_MEMORY_CELLS = 2**28  # Half a gigabyte. More go to a temporary file.


class _Mergeable(Protocol):
    def empty(self) -> Self: ...

    def merge(self, other: Self) -> Self: ...


_State = TypeVar("_State", bound=_Mergeable)


@dataclasses.dataclass(frozen=True)
class Folds:
    """The folds of all domains' rows.

    Attributes:
        edges: The times between spans; None for random folds.
        horizon: The longest time by which a row's view lags behind it.
        have_own_levels: Whether each span may have a click rate of its own, which must not go into ids' effects.
    """

    count: int
    edges: np.ndarray | None = None
    horizon: float = 0.0
    have_own_levels: bool = False

    @classmethod
    def by_time(cls, count: int, times: Sequence[np.ndarray], horizon: float) -> "Folds":
        """From a sample of each domain's times, the target's first. The target's rows fill `count` spans evenly."""
        edges = [np.quantile(times[0], np.linspace(0, 1, count + 1)[:-1], method="higher")]
        early_times = np.concatenate([sample[sample < times[0].min()] for sample in times])
        if len(early_times):
            edges.append(np.quantile(early_times, np.linspace(0, 1, _EARLY_SPANS + 1)[1:-1], method="higher"))
        distinct_edges = np.unique(np.concatenate(edges))
        return cls(len(distinct_edges) + 1, distinct_edges, horizon)

    @classmethod
    def by_period(cls, period: float, origin: float, times: Sequence[np.ndarray]) -> "Folds":
        """A span for each period in which the target has rows, or for several if there are too many. Rows have no lag.

        Periods start at the multiples of `period` in epoch seconds, and the `times` count from `origin`.
        """

        def starts(moments: np.ndarray) -> np.ndarray:
            return np.unique(moments - (moments.astype(float) + origin) % period)

        edges = starts(times[0])
        if len(edges) > _MOST_PERIODS:
            edges = starts(np.quantile(times[0], np.arange(_MOST_PERIODS) / _MOST_PERIODS, method="lower"))
        early = cls.by_time(1, times, 0.0).edges
        assert early is not None
        edges = np.union1d(edges, starts(early))
        return cls(len(edges) + 1, edges)

    def refits_at(self, view: int) -> bool:
        """Whether a costly fit is due at this view."""
        return self.are_random or view % -(-self.count // _COSTLY_FITS) == 0

    @property
    def are_random(self) -> bool:
        return self.edges is None

    def fold(self, position: np.ndarray, time: np.ndarray) -> np.ndarray:
        """The fold that each row is counted in, [rows]."""
        if self.edges is None:
            return np.minimum(position * np.float32(self.count), self.count - 1).astype(np.uint8)
        return np.searchsorted(self.edges, time, side="right").astype(np.uint8)

    def view(self, position: np.ndarray, time: np.ndarray) -> np.ndarray:
        """The view that each row reads, [rows]. Rows take lags at random, since served rows have all of them."""
        return self.fold(position, time - position * np.float32(self.horizon))

    def is_in_view(self, fold: np.ndarray, view: int) -> np.ndarray:
        """Whether the rows of these folds, [rows], are counted in a view."""
        return fold != view if self.are_random else fold < view

    def split(self, rows: Rows) -> list[np.ndarray]:
        """The indexes of the rows that are counted in each fold."""
        return group_indexes(self.fold(rows.position, rows.time), self.count)

    def cross_fit(
        self, state: _State, add: Callable[[_State, int], _State], read: Callable[[int, _State], object]
    ) -> _State:
        """Counts every fold into `state`, and returns the result. On the way it calls `read` with each view.

        A view of random folds is the merge of the folds before it and those after it, so each fold is counted twice
        rather than once for each view. The states of the later folds wait in a temporary file.

        Args:
            state: What has been counted before. Every view includes it.
            add: From a state and a fold's number to the state with that fold's rows. It may reuse the state's arrays.
            read: Takes a view's number and its state, which is valid only during the call.
        """
        with tempfile.TemporaryFile() as spill:
            offsets = {}
            if self.are_random:
                later = state.empty()
                for fold in reversed(range(self.count)):
                    offsets[fold] = spill.tell()
                    pickle.dump(later, spill, pickle.HIGHEST_PROTOCOL)
                    if fold > 0:
                        later = add(later, fold)
                del later
            for fold in range(self.count):
                if self.are_random:
                    spill.seek(offsets[fold])
                    read(fold, state.merge(pickle.load(spill)))
                else:
                    read(fold, state)
                state = add(state, fold)
        return state


class OutOfFold:
    """What the first `count` rows of a domain read of a statistic. Indexed by rows, it gives [rows, width] float16.

    The values are stored by view and by column, because that is how they are written.

    Attributes:
        rows_by_view: The indexes of the rows that read each view.
    """

    def __init__(self, rows: Rows, count: int, folds: Folds, width: int) -> None:
        self.rows_by_view = group_indexes(folds.view(rows.position[:count], rows.time[:count]), folds.count)
        self._starts = np.cumsum([0, *map(len, self.rows_by_view)])
        self._values = _zeros(width, count)
        self._ranks: np.ndarray | None = None

    def __len__(self) -> int:
        return self._values.shape[1]

    def view(self, number: int) -> np.ndarray:
        """The values of the rows that read one view, [width, rows], to be written in place."""
        return self._values[:, self._starts[number] : self._starts[number + 1]]

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        return np.take(self._values, self._rank()[rows], axis=1).T

    def fill(self, values: np.ndarray) -> None:
        """Sets all values, from [rows, width] in the order of the rows."""
        self._values[:, self._rank()] = values.T

    def _rank(self) -> np.ndarray:
        """For each row, where its values are stored."""
        if self._ranks is None:
            order = np.concatenate(self.rows_by_view)
            self._ranks = np.empty_like(order)
            self._ranks[order] = np.arange(len(order), dtype=order.dtype)
        return self._ranks


def _zeros(width: int, rows: int) -> np.ndarray:
    if width * rows <= _IN_MEMORY_CELLS:
        return np.zeros((width, rows), np.float16)
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, np.float16, "w+", shape=(width, rows)))
