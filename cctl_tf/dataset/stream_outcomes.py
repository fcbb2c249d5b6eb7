"""Reading the labels, weights and times of a stream's chunks, by the same SQL that reads those of prepared logs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cctl_tf.dataset import outcomes
from cctl_tf.io import cells, sql, times
from cctl_tf.io.cells import Cell, Parsed
from cctl_tf.spec import Task, Thresholds


class CheckedChunk(NamedTuple):
    """What was read of a chunk.

    Attributes:
        labels: [rows, labels]. Each is 0 or 1, or NaN where it was not observed.
        times: [rows], in epoch seconds. They are NaN if the stream has none.
        faults: For the message of each fault that a row may have, which rows have it, [rows].
    """

    labels: np.ndarray
    times: np.ndarray
    faults: dict[str, np.ndarray]


class OutcomeReader:
    """Checks and converts the numbers that were parsed from a stream's examples. Several threads may use it at once.

    Args:
        has_first_label: Whether the stream's files have it. Only then must every row have it.
        is_timed: Whether they have times.
    """

    def __init__(
        self, db: sql.Database, task: Task, thresholds: Thresholds, has_first_label: bool, is_timed: bool
    ) -> None:
        self._db = db
        self._label_names = outcomes.label_names(len(task.labels))
        self._values = {"time": "time"}  # SQL for each column of the result
        self._faults: dict[str, str] = {}  # SQL for the condition behind each message
        for index, name in enumerate(self._label_names):
            label = cells.label(_double(name), thresholds[index], optional=index > 0 or not has_first_label)
            self._add(name, label, f"column {task.labels[index]!r}: the label is missing or of a third value")
        weight = cells.weight(_double("weight"), decimal_mark="")
        self._add("weight", weight, f"column {task.weight!r}: the weight is missing or negative")
        if is_timed:
            # With the spelling stated, no rows are needed to guess it from.
            time = times.parse(_double("time"), times.PLAIN_NUMBERS, db, "", "")
            self._add("time", time, f"column {task.time!r}: the time is missing")

    def _add(self, name: str, parsed: Parsed, message: str) -> None:
        self._values[name] = parsed.value
        self._faults[message] = " OR ".join(f"({condition})" for condition, _ in parsed.faults)

    def read(self, labels: np.ndarray, weights: np.ndarray, logged_times: np.ndarray) -> CheckedChunk:
        """Takes [rows, labels], [rows] and [rows], all float64 and with NaN where a value is missing."""
        logged = dict(zip(self._label_names, labels.T, strict=True)) | {"weight": weights, "time": logged_times}
        values = [f"coalesce(({value})::DOUBLE, 'nan') AS read_{name}" for name, value in self._values.items()]
        faults = [f"coalesce({test}, false) AS fault{index}" for index, test in enumerate(self._faults.values())]
        columns = self._select([*values, *faults], pa.table(logged))
        return CheckedChunk(
            labels=np.stack([columns[f"read_{name}"] for name in self._label_names], axis=1),
            times=columns["read_time"],
            faults={message: columns[f"fault{index}"] for index, message in enumerate(self._faults)},
        )

    def _select(self, expressions: Sequence[str], rows: pa.Table) -> dict[str, np.ndarray]:
        with self._db.connection.cursor() as cursor:  # Each thread needs its own.
            selected = cursor.from_arrow(rows).project(", ".join(expressions)).to_arrow_table()
        return {name: selected[name].to_numpy() for name in selected.column_names}


def _double(name: str) -> Cell:
    return Cell(name, sql.name(name), "double")
