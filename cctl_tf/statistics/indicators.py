"""One-hot codes of the columns that have few values.

A column's target encoding is next to 0 where it has no effect of its own. These let the network see it all the same,
and so find what no test of pairs can, such as three columns that matter only together.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from cctl_tf.statistics.arrays import move_rows
from cctl_tf.statistics.base import ArraySpec, Provenance, Remapping, Statistic, fit_part
from cctl_tf.statistics.folds import Folds, OutOfFold
from cctl_tf.statistics.partitions import Partitions
from cctl_tf.statistics.rows import Rows
from cctl_tf.statistics.schema import TARGET_DOMAIN, Schema


@dataclasses.dataclass(frozen=True)
class Indicators(Statistic):
    """It reads no label. The first fit gives a column's commonest values a place each, which they then keep.

    Its table of "places" has the categories of one column after another. A place is a column of the output, counted
    from 1, and 0 is for a value that has none.

    Attributes:
        sizes: The places of each column.
    """

    token = "context"

    sizes: Mapping[str, int]

    @property
    def width(self) -> int:
        return sum(self.sizes.values())

    @property
    def spans(self) -> dict[str, range]:
        """The rows of the table that each column has."""
        counts = [self.schema.target.fields[name].categories for name in self.sizes]
        ends = np.cumsum(counts).tolist()
        return {name: range(end - count, end) for name, count, end in zip(self.sizes, counts, ends, strict=True)}

    def read_by(self, is_source: bool) -> list[str]:
        """The columns that a row has. A source's values mean the same only where they are shared."""
        return [name for name in self.sizes if not is_source or self.schema.target.fields[name].shared]

    @property
    def provenance(self) -> list[Provenance]:
        return [Provenance([name]) for name, size in self.sizes.items() for _ in range(size)]

    def table_specs(self, served: bool = False) -> dict[str, ArraySpec]:
        return {"places": ArraySpec((sum(map(len, self.spans.values())),), np.int32)}

    def empty(self) -> Self:
        return self

    def partial_fit(self, logs: Sequence[Rows], folds: Folds) -> Self:
        if self.array("places").any():
            return self
        places = self.array("places").copy()
        first_place = 1
        for name, span in self.spans.items():
            counts = np.bincount(logs[TARGET_DOMAIN].columns[name], minlength=1)[1:]
            commonest = np.argsort(-counts, kind="stable")[: min(self.sizes[name], np.count_nonzero(counts))]
            places[span.start + 1 + commonest] = first_place + np.arange(len(commonest))
            first_place += self.sizes[name]
        return self.with_arrays({"places": places})

    def fit_transform(
        self, logs: Sequence[Rows], folds: Folds, first: Sequence[int] | None = None
    ) -> tuple[Self, list[OutOfFold]]:
        fitted = self.partial_fit(logs, folds)
        outputs = self._outputs(logs, folds, first)
        for domain, (rows, output) in enumerate(zip(logs, outputs, strict=True)):
            for view, readers in enumerate(output.rows_by_view):
                output.view(view)[:] = fitted.transform(rows.take(readers), domain).T
        return fitted, outputs

    def fit_apart(self, partitions: Partitions, folds: Folds) -> Self:
        fitted = self
        if not self.array("places").any():
            fitted = partitions.on_sample(fit_part, self, folds, with_sources=False)
        partitions.for_each(fit_part, fitted, folds, readers_only=True)
        return fitted

    def transform(self, rows: Rows, domain: int = TARGET_DOMAIN) -> np.ndarray:
        codes = np.zeros((len(rows), 1 + self.width), np.float16)
        for name in self.read_by(domain != TARGET_DOMAIN):
            span = self.spans[name]
            categories = np.where(rows.columns[name] < len(span), rows.columns[name], 0).astype(np.intp)
            codes[np.arange(len(rows)), self.array("places")[span.start + categories]] = 1
        return codes[:, 1:]

    def merge(self, other: Self) -> Self:
        if not np.array_equal(self.array("places"), other.array("places")):
            raise ValueError("indicators with different places cannot be merged; fit each part from the same `empty()`")
        return self

    def remap(self, schema: Schema, remapping: Remapping) -> Self:
        remapped = dataclasses.replace(self, schema=schema)
        places = self.array("places")
        moved = [
            move_rows(places[span.start : span.stop], remapping.target[name], len(remapped.spans[name]))
            for name, span in self.spans.items()
        ]
        return remapped.with_arrays({"places": np.concatenate(moved)})
