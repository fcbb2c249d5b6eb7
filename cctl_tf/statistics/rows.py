"""The training rows of one domain, as arrays."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cctl_tf.statistics import logistic
from cctl_tf.statistics.additive import Codes
from cctl_tf.statistics.arrays import evenly
from cctl_tf.statistics.logistic import Observations


def observed(label: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One label and the weights, each [rows], with both set to 0 where the label is NaN, for "not observed"."""
    is_missing = np.isnan(label)
    return np.where(is_missing, np.float32(0), label), np.where(is_missing, np.float32(0), weight)


class Cells(NamedTuple):
    """A column with several cells in a row, such as a text's words: its `distinct` values and each row's `index`.

    They are [n, width] and [rows]. Indexes of words or tags are integers, and those of 0 or less are no word.
    """

    distinct: np.ndarray
    index: np.ndarray  # type: ignore[assignment]

    @classmethod
    def concatenate(cls, parts: Sequence["Cells"]) -> "Cells":
        starts = np.cumsum([0, *(len(part.distinct) for part in parts[:-1])])
        indexes = [start + part.index for start, part in zip(starts, parts, strict=True)]
        return cls(np.concatenate([part.distinct for part in parts]), np.concatenate(indexes))


@dataclasses.dataclass(frozen=True)
class Rows:
    """The rows of the target or of one source. Arrays are [rows] unless it says otherwise.

    Attributes:
        columns: Each row's category in each column that has categories.
        label: [rows, labels], NaN where one was not observed.
        position: A hash from 0 to 1, which stands in for a random draw. Copies of one event have the same.
        time: In seconds from `Schema.time_origin`; 0 where there are no times.
        cells: The columns that a statistic has asked for whole, by `Statistic.whole_columns`.
    """

    columns: Mapping[str, np.ndarray]
    label: np.ndarray
    weight: np.ndarray
    position: np.ndarray
    time: np.ndarray
    cells: Mapping[str, Cells] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.weight)

    def take(self, rows: np.ndarray | slice) -> "Rows":
        return Rows(
            {name: column[rows] for name, column in self.columns.items()},
            self.label[rows],
            self.weight[rows],
            self.position[rows],
            self.time[rows],
            {name: Cells(cells.distinct, cells.index[rows]) for name, cells in self.cells.items()},
        )

    @classmethod
    def concatenate(cls, parts: Sequence["Rows"]) -> "Rows":
        """The rows of several with the same columns, with the `cells` that all have."""
        columns = {name: np.concatenate([part.columns[name] for part in parts]) for name in parts[0].columns}
        arrays = ((part.label, part.weight, part.position, part.time) for part in parts)
        label, weight, position, time = map(np.concatenate, zip(*arrays, strict=True))
        names = [name for name in parts[0].cells if all(name in part.cells for part in parts)]
        cells = {name: Cells.concatenate([part.cells[name] for part in parts]) for name in names}
        return cls(columns, label, weight, position, time, cells)

    def without_columns(self, but: Collection[str] = ()) -> "Rows":
        return dataclasses.replace(self, columns={name: self.columns[name] for name in but}, cells={})

    def sample(self, most: int) -> "Rows":
        """At most `most` rows, evenly from all."""
        return self.take(evenly(len(self), most))

    def cluster_sample(self, about: int, cluster_column: str | None) -> np.ndarray:
        """The indexes of about so many rows. It has all the rows of a value of the column, such as a user, or none."""
        every = -(-len(self) // about)
        if every > 1 and cluster_column is not None and cluster_column in self.columns:
            indexes = np.flatnonzero(self.columns[cluster_column] % np.uint32(every) == every // 2)
            if len(indexes) > about // 4:  # Otherwise a few values have nearly all the rows.
                return indexes[evenly(len(indexes), 2 * about)]
        return evenly(len(self), about)

    def observations(self, label: int = 0, click_rate: float | None = None) -> Observations:
        """One label, with the log-odds of the given click rate, or else of the rows' own, as the offset."""
        values, weight = observed(self.label[:, label], self.weight)
        values = values.astype(np.float32)
        if click_rate is None:
            clicks = float(np.sum(values * weight, dtype=float))
            click_rate = logistic.smoothed_rate(clicks, float(np.sum(weight, dtype=float)))
        return Observations(values, weight, np.full(len(self), logistic.log_odds(click_rate), np.float32))

    def codes(self, categories: Mapping[str, int]) -> dict[str, Codes]:
        """Some columns, which are given with their numbers of categories."""
        return {name: Codes.of(self.columns[name], size) for name, size in categories.items()}
