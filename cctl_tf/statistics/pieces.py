"""Target encodings of the *pieces* of a column: each word of a text, each tag of a list, or fine bins of a number.

Target encodings proper count a row under one category. Here a row reads, for each label and side,

    asinh(Σ lift · z² / (z² + 9))

over its pieces. A piece's lift is Σ(y − ȳ) / (n·ȳ(1 − ȳ) + 2), and z is that lift's z-score. The second factor leaves
out the many words that say nothing, whose noise would drown the few that do.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import scipy.sparse

from cctl_tf.statistics import confirming, logistic
from cctl_tf.statistics.arrays import move_rows
from cctl_tf.statistics.base import ArraySpec, Provenance, Remapping, Statistic
from cctl_tf.statistics.folds import Folds
from cctl_tf.statistics.rows import Rows, observed
from cctl_tf.statistics.schema import HALF_RANGE, TARGET_DOMAIN, Schema

_BINS = 96  # Eight to each of a number's categories
_PRIOR_HESSIAN = 2.0
_HALF_TRUSTED_Z = 3.0  # Chance gives a z-score of 2 to one word in twenty.
_SIGNIFICANT_Z = 3.5  # On validation rows, for one of up to hundreds of columns


def bin_of(cells: Any, library: Any = np) -> Any:
    """From a number's cells, [rows, 2], to its bin from 1, or 0 where it is missing: [rows, 1], as floats."""
    bins = library.minimum(library.floor((cells[:, :1] + HALF_RANGE) * (_BINS / (2 * HALF_RANGE))), _BINS - 1.0)
    return (bins + 1) * (1 - cells[:, 1:])


@dataclasses.dataclass(frozen=True)
class PieceEncodings(Statistic):
    """Its "sums" are [pieces, 2 × width]: the rows, and then the clicks. Piece 0 has those of all rows.

    Its table of "lifts", [pieces, width], has each label's on the target, and then each label's on the sources.

    Attributes:
        shared: Whether the sources' rows are counted too. A source's row reads its own side first.
    """

    column: str
    shared: bool = False

    @property
    def is_number(self) -> bool:
        return self.schema.target.fields[self.column].is_dense

    @property
    def size(self) -> int:
        return _BINS + 1 if self.is_number else self.schema.target.fields[self.column].size

    @property
    def width(self) -> int:
        return self.schema.labels * (1 + self.shared)

    @property
    def whole_columns(self) -> list[str]:
        return [self.column]

    @property
    def provenance(self) -> list[Provenance]:
        return [Provenance([self.column], number >= self.schema.labels) for number in range(self.width)]

    def table_specs(self, served: bool = False) -> dict[str, ArraySpec]:
        return {"lifts": ArraySpec((self.size, self.width))}

    def state_types(self) -> dict[str, type]:
        return {"sums": np.float64}

    def order(self, is_source: bool) -> np.ndarray:
        """The columns of the lifts as a row reads them."""
        return np.roll(np.arange(self.width), self.schema.labels * is_source)

    def partial_fit(self, logs: Sequence[Rows], folds: Folds) -> Self:
        sums = self._sums().copy()
        labels = self.schema.labels
        for domain, rows in enumerate(logs if self.shared else logs[:1]):
            pieces, value = self._pieces(rows)
            for label in range(labels):
                column = labels * (domain != TARGET_DOMAIN) + label
                clicked, weight = observed(rows.label[:, label], rows.weight)
                for start, amounts in ((0, weight), (self.width, weight * clicked)):
                    sums[:, start + column] += pieces.T @ np.bincount(value, amounts, pieces.shape[0])
                    sums[0, start + column] += amounts.sum(dtype=float)
        return self._with_sums(sums)

    def transform(self, rows: Rows, domain: int = TARGET_DOMAIN) -> np.ndarray:
        if domain != TARGET_DOMAIN and not self.shared:
            return np.zeros((len(rows), self.width), np.float32)
        pieces, value = self._pieces(rows)
        return np.arcsinh(pieces @ self._lifts()[:, self.order(domain != TARGET_DOMAIN)])[value]

    def merge(self, other: Self) -> Self:
        return self._with_sums(self._sums() + other._sums())

    def remap(self, schema: Schema, remapping: Remapping) -> Self:
        remapped = dataclasses.replace(self, schema=schema)
        if self.is_number:
            return remapped
        return remapped._with_sums(move_rows(self._sums(), remapping.target[self.column], remapped.size))

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {"sums": self._sums(), "lifts": self._lifts()}

    def _pieces(self, rows: Rows) -> tuple[scipy.sparse.csr_array, np.ndarray]:
        """The pieces of each distinct value of the rows, [values, pieces], and each row's value, [rows]."""
        cells = rows.cells[self.column]
        used, value = np.unique(cells.index, return_inverse=True)
        indexes = bin_of(cells.distinct[used]).astype(np.int32) if self.is_number else cells.distinct[used]
        number, cell = np.nonzero((indexes > 0) & (indexes < self.size))
        ones = np.ones(len(number), np.float32)
        return scipy.sparse.csr_array((ones, (number, indexes[number, cell])), (len(used), self.size)), value

    def _sums(self) -> np.ndarray:
        return self.arrays["sums"] if "sums" in self.arrays else np.zeros((self.size, 2 * self.width))

    def _with_sums(self, sums: np.ndarray) -> Self:
        return self.with_arrays({"sums": sums})

    def _lifts(self) -> np.ndarray:
        rows, clicks = np.split(self._sums(), 2, axis=1)
        rate = np.array(list(map(logistic.smoothed_rate, clicks[0], rows[0])))
        gradient = clicks - rate * rows
        hessian = rows * rate * (1 - rate) + _PRIOR_HESSIAN
        squared_z = gradient**2 / hessian
        lifts = gradient / hessian * squared_z / (squared_z + _HALF_TRUSTED_Z**2)
        lifts[0] = 0
        return lifts.astype(np.float32)


def adds_to_categories(column: str, sample: Rows, valid: Rows, baseline: confirming.Baseline) -> bool:
    """Whether a number's fine bins predict the validation rows beyond the additive model, which has its coarse ones."""
    fitted_bins, tested_bins = (bin_of(rows.cells[column].distinct)[:, 0].astype(int) for rows in (sample, valid))
    gradient, hessian = logistic.derivatives(baseline.training, baseline.training.offset)
    sums = [np.bincount(fitted_bins[sample.cells[column].index], amounts, _BINS + 1) for amounts in (gradient, hessian)]
    effects = sums[0] / (sums[1] + _PRIOR_HESSIAN)
    z, _ = confirming.score_test(effects[tested_bins[valid.cells[column].index]], baseline.valid)
    return z > _SIGNIFICANT_Z
