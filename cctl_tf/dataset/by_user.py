"""Scoring a stream of rows with each user's together, since the rows of one call share the work on a history."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from cctl_tf.features import Feature
from cctl_tf.io.parallel import map_ahead

_Result = TypeVar("_Result")
_WINDOW_BYTES = 2**25  # Rows are sorted within so much of the stream: some 250,000 rows of a dozen ids.


class _Window(NamedTuple):
    """Rows that follow one another, and the indexes of those that each call takes."""

    rows: pa.RecordBatch
    calls: list[np.ndarray]


def map_by_user(
    function: Callable[[pa.RecordBatch], _Result], batches: Iterable[pa.RecordBatch], user: Feature | None
) -> Iterator[tuple[pa.RecordBatch, _Result]]:
    """Calls a function in threads, on batches no larger than those given. Yields all rows in order, with their results.

    Args:
        function: Takes staged rows, and returns arrays of [rows, ...]: one, a list or a dict.
        user: The user id. With None, the batches are taken as they come.
    """
    if user is None:
        yield from map_ahead(lambda rows: (rows, function(rows)), batches)
        return
    calls = ((window, indexes) for window in _windows(batches, user) for indexes in window.calls)
    results = []
    for window, result in map_ahead(lambda call: (call[0], function(call[0].rows.take(call[1]))), calls):
        results.append(result)
        if len(results) == len(window.calls):
            yield window.rows, _in_first_order(results, window)
            results = []


def _windows(batches: Iterable[pa.RecordBatch], user: Feature) -> Iterator[_Window]:
    waiting: list[pa.RecordBatch] = []
    size = 0
    for batch in batches:
        if waiting and (size >= _WINDOW_BYTES or batch.schema != waiting[0].schema):
            yield _sorted(waiting, user)
            waiting = []
            size = 0
        waiting.append(batch)
        size += batch.nbytes
    if waiting:
        yield _sorted(waiting, user)


def _sorted(batches: list[pa.RecordBatch], user: Feature) -> _Window:
    rows = pa.concat_batches(batches)
    users = pc.dictionary_encode(rows[user.staged], null_encoding="encode").indices.to_numpy()
    call_rows = max(1, *map(len, batches))
    return _Window(rows, np.split(np.argsort(users, kind="stable"), range(call_rows, len(rows), call_rows)))


def _in_first_order(results: list[_Result], window: _Window) -> _Result:
    places = np.argsort(np.concatenate(window.calls))
    return tf.nest.map_structure(lambda *parts: np.concatenate(parts)[places], *results)
