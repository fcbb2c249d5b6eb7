"""Counting the target's own collaborative filtering once, for the transfer model and for its control."""

import dataclasses
import threading
from typing import NamedTuple

from cctl_tf.statistics import Folds, Statistic
from cctl_tf.statistics.folds import OutOfFold
from cctl_tf.statistics.graph import GraphStatistic


class Fitted(NamedTuple):
    """A statistic before and after its rows were counted, and what the target's rows read of it."""

    start: Statistic
    end: Statistic
    values: OutOfFold


def _is_of_target_alone(statistic: Statistic, folds: Folds) -> bool:
    """Sources only add earlier folds, which change nothing unless several views must share one fit."""
    is_new = isinstance(statistic, GraphStatistic) and not statistic.with_sources and not statistic.arrays
    return is_new and all(map(folds.refits_at, range(folds.count)))


class Handover:
    """The transfer model gives, and the control takes, in another thread. It gets just what it would have counted."""

    def __init__(self) -> None:
        self._given: list[Fitted] = []
        self._is_closed = threading.Event()

    def give(self, fitted: Fitted, folds: Folds) -> None:
        if _is_of_target_alone(fitted.start, folds):
            self._given.append(fitted)

    def close(self) -> None:
        """Says that no more is to come."""
        self._is_closed.set()

    def take(self, start: Statistic, folds: Folds, readers: int) -> Fitted | None:
        """Waits for the transfer model. Returns None if that has not counted the same, for so many `readers`."""
        if not _is_of_target_alone(start, folds):
            return None
        self._is_closed.wait()
        for given in self._given:
            if dataclasses.replace(given.start, schema=start.schema) == start and len(given.values) == readers:
                assert isinstance(given.end, GraphStatistic)
                return Fitted(start, given.end.without_source_ids(start.schema), given.values)
        return None
