"""The contract of a statistic, after scikit-learn's `TargetEncoder`."""

import abc
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple, Self, TypeVar

import numpy as np

from cctl_tf.statistics.folds import Folds, OutOfFold
from cctl_tf.statistics.partitions import OUT_OF_FOLD, Part, Partitions
from cctl_tf.statistics.rows import Rows
from cctl_tf.statistics.schema import TARGET_DOMAIN, Schema

_Statistic = TypeVar("_Statistic", bound="Statistic")


class ArraySpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: type = np.float32


class Remapping(NamedTuple):
    """For each column of each side, an array from every old index to the new one, or to −1 for a forgotten value."""

    target: Mapping[str, np.ndarray]
    source: Mapping[str, np.ndarray] = {}

    def side(self, domain: int) -> Mapping[str, np.ndarray]:
        return self.target if domain == TARGET_DOMAIN else self.source


class Provenance(NamedTuple):
    """Of one of a statistic's numbers: the target's columns that it follows from, and whether it counts source rows."""

    columns: Sequence[str]
    is_from_source: bool = False


@dataclasses.dataclass(frozen=True)
class Statistic(abc.ABC):
    """Something that is counted over the training rows, and gives each row `width` numbers for the model to read.

    No method changes the statistic or its arguments: those that learn return a new statistic. Each takes `logs`: the
    target's rows, and then those of each source if the model uses any. Everything that training does is a few calls:

        a first run                   fit_transform
        a warm start                  remap, and then fit_transform of the newer rows
        a refit or an update          remap, and then partial_fit of the newer rows
        logs in partitions            partial_fit of each from `empty`, and then merge

    A subclass needs `width`, `table_specs`, `partial_fit`, `transform` and `remap`.

    Attributes:
        arrays: What it has counted, by name. It is empty until it has been fitted.
        token: Which of the model's groups of inputs it joins: "user", "item" or "context".
        counts_events: In logs of events alone, whether it counts all of those, or only queries and their non-events.
    """

    token: ClassVar[str] = "item"
    counts_events: ClassVar[bool] = False

    schema: Schema
    arrays: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict, kw_only=True)

    @property
    @abc.abstractmethod
    def width(self) -> int:
        """The numbers that it gives each row. They are stored as float16, and scaled for the network."""

    @property
    def offsets(self) -> int:
        """Further columns of `fit_transform`, none or one for each label, which add to a training row's logits."""
        return 0

    @property
    def whole_columns(self) -> list[str]:
        """The columns that it needs in `Rows.cells`, because one category for each row is not enough."""
        return []

    @property
    def likeness_columns(self) -> list[int]:
        """Those that say how like the candidate is to its user's clicks in all domains. Screening reads them."""
        return []

    @property
    def provenance(self) -> list[Provenance]:
        """That of each of its numbers, for `predict --explain`. By default its whole columns, or its token's id."""
        target = self.schema.target
        columns = [target.ids[self.token]] if self.token in target.ids else list(target.fields)
        return [Provenance(self.whole_columns or columns)] * self.width

    @abc.abstractmethod
    def table_specs(self, served: bool = False) -> dict[str, ArraySpec]:
        """The arrays that its layer reads. With `served`, an array may end after the rows that the target needs."""

    def state_types(self) -> dict[str, type]:
        """The arrays that it needs to go on counting, with their types. By default they are its tables."""
        return {name: spec.dtype for name, spec in self.table_specs().items()}

    def array(self, name: str) -> np.ndarray:
        """One of its tables, which is all zeros until it has been fitted."""
        if name in self.arrays:
            return self.arrays[name]
        return np.zeros(*self.table_specs()[name])

    def with_arrays(self, arrays: Mapping[str, np.ndarray]) -> Self:
        return dataclasses.replace(self, arrays=arrays)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """All that is to be stored: its tables and its state."""
        return {name: self.array(name) for name in self.table_specs()} | dict(self.arrays)

    def empty(self) -> Self:
        """The same statistic with no rows counted. It keeps what parts must have in common to be merged."""
        return self.with_arrays({})

    @abc.abstractmethod
    def partial_fit(self, logs: Sequence[Rows], folds: Folds) -> Self:
        """The statistic with these rows counted too. `folds` gives the order, for a statistic to which that matters."""

    @abc.abstractmethod
    def transform(self, rows: Rows, domain: int = TARGET_DOMAIN) -> np.ndarray:
        """What rows that it has not counted read, [rows, width]. Its layer computes the same."""

    @abc.abstractmethod
    def remap(self, schema: Schema, remapping: Remapping) -> Self:
        """The same counts for new vocabularies."""

    def merge(self, other: Self) -> Self:
        """The statistic of the rows of both, which must be different rows. By default their tables are added.

        A minimum, a mean or a state outside `table_specs` needs a merge of its own. Random folds call it for each view.
        """
        return self.with_arrays({name: self.array(name) + other.array(name) for name in self.table_specs()})

    def fit_transform(
        self, logs: Sequence[Rows], folds: Folds, first: Sequence[int] | None = None
    ) -> tuple[Self, list[OutOfFold]]:
        """As `partial_fit`, and also returns what each domain's rows read out of fold.

        Args:
            first: For each domain, how many of its rows, from the first, need values. By default all do.
        """
        outputs = self._outputs(logs, folds, first)
        rows_by_fold = [folds.split(rows) for rows in logs]

        def add(statistic: Self, fold: int) -> Self:
            parts = [rows.take(indexes[fold]) for rows, indexes in zip(logs, rows_by_fold, strict=True)]
            return statistic.partial_fit(parts, folds)

        return folds.cross_fit(self, add, functools.partial(_read_view, logs, outputs)), outputs

    def fit_partitions(self, partitions: Partitions, folds: Folds) -> Self:
        """As `fit_transform`, for rows in parts. Each part that has readers keeps their values as OUT_OF_FOLD."""
        if partitions.count > 1:
            return self.fit_apart(partitions, folds)
        (fitted,) = partitions.map(fit_part, self, folds)
        return fitted

    def fit_apart(self, partitions: Partitions, folds: Folds) -> Self:
        """`fit_partitions` for several. By default each part counts each fold from `empty`, and those are merged.

        That sends all tables once for each part and fold, so a statistic with a table of users should do better.
        """
        blank = partitions.on_sample(_blank, self, folds)
        start = self if self.arrays else blank
        counted_folds = folds if partitions.has_readers else Folds(1)
        by_fold = [blank] * counted_folds.count
        for of_part in partitions.map(_count_each_fold, blank, counted_folds):
            by_fold = [merged.merge(other) for merged, other in zip(by_fold, of_part, strict=True)]
        partitions.for_each(_read_merged_folds, start, by_fold, folds, readers_only=True)
        return functools.reduce(lambda merged, other: merged.merge(other), by_fold, start)

    def with_room(self, earlier: Self) -> Self:
        """For an update: with spare rows in any table whose size follows the rows, as `arrays.room_for` gives them.

        Where no table's shape changes, the next export needs no tracing. `earlier` has only the last update's sizes.
        """
        return self

    def still_holds(self, logs: Sequence[Rows]) -> bool:
        """In a warm start, whether what its first fit settled suits these rows. If not, it is counted anew."""
        return True

    def going_on_from(self, earlier: "Statistic") -> Self | None:
        """This newly declared statistic with the counts of an `earlier` one, if those are what it would count."""
        is_same = type(earlier) is type(self) and earlier.with_arrays({}) == self.with_arrays({})
        return self.with_arrays(earlier.arrays) if is_same else None

    def augment(self, values: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """The target's out-of-fold values, [rows, width + offsets], as training should see them."""
        return values

    def _outputs(self, logs: Sequence[Rows], folds: Folds, first: Sequence[int] | None) -> list[OutOfFold]:
        counts = list(map(len, logs)) if first is None else first
        width = self.width + self.offsets
        return [OutOfFold(rows, count, folds, width) for rows, count in zip(logs, counts, strict=True)]


def _read_view(logs: Sequence[Rows], outputs: Sequence[OutOfFold], view: int, statistic: Statistic) -> None:
    for domain, output in enumerate(outputs):
        output.view(view)[:] = statistic.transform(logs[domain].take(output.rows_by_view[view]), domain).T


def fit_part(part: Part, statistic: _Statistic, folds: Folds) -> _Statistic:
    """A task that counts a part as if it had all rows."""
    if not any(part.first):
        return statistic.partial_fit(part.logs, folds)
    fitted, outputs = statistic.fit_transform(part.logs, folds, part.first)
    part.keep(OUT_OF_FOLD, outputs)
    return fitted


def _blank(sample: Part, statistic: _Statistic, folds: Folds) -> _Statistic:
    """With no rows, but with what a first fit settles, which all parts must have in common."""
    return fit_part(sample, statistic, folds).empty()


def _count_each_fold(part: Part, blank: _Statistic, folds: Folds) -> list[_Statistic]:
    by_domain = [map(rows.take, folds.split(rows)) for rows in part.logs]
    return [blank.partial_fit(logs, folds) for logs in zip(*by_domain, strict=True)]


def _read_merged_folds(part: Part, start: Statistic, by_fold: Sequence[Statistic], folds: Folds) -> None:
    outputs = start._outputs(part.logs, folds, part.first)
    read = functools.partial(_read_view, part.logs, outputs)
    folds.cross_fit(start, lambda statistic, fold: statistic.merge(by_fold[fold]), read)
    part.keep(OUT_OF_FOLD, outputs)
