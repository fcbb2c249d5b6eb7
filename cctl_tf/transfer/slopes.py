"""How far parts of the source agree with the target.

A part's *slope* is its summed credit, scaled to be the coefficient of its labels on a reference logit: about 1 where
it behaves like the target, 0 where its labels are noise, and −1 where they are inverted.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse
import scipy.special

from cctl_tf.dataset import categories
from cctl_tf.dataset.categories import Rows
from cctl_tf.dataset.manifest import Manifest
from cctl_tf.features import effects
from cctl_tf.spec import SOURCE
from cctl_tf.transfer import segments
from cctl_tf.transfer.credit import Reference, standardised
from cctl_tf.transfer.segments import SOURCE_NUMBER, Segment

SURELY = 3.0  # standard errors
_SAMPLE_ROWS = 300_000
_LEAST_CLICKS = 5
_LEAST_CLUSTERS = 30


class Slopes(NamedTuple):
    """Of those cells of a partition that have enough clicks. Each is [cells]."""

    cells: np.ndarray
    slope: np.ndarray
    variance: np.ndarray

    def pooled(self, among: np.ndarray | slice = slice(None)) -> tuple[float, float]:
        """The slope of some cells together, and its standard error."""
        precision = 1 / self.variance[among]
        return float(precision @ self.slope[among] / precision.sum()), float(precision.sum() ** -0.5)

    def chi_squared(self) -> float:
        return float(np.sum((self.slope - self.pooled()[0]) ** 2 / self.variance)) if len(self.cells) else 0.0

    def chance(self) -> float:
        """The probability of slopes that differ so much, were they all the same."""
        return float(scipy.special.chdtrc(len(self.cells) - 1, self.chi_squared())) if len(self.cells) > 1 else 1.0


@dataclasses.dataclass(frozen=True)
class Sample:
    """Rows of all sources together. Arrays are [rows].

    Attributes:
        columns, sizes: Each column's categories, and how many it has.
        second: Which rows are in the second of two random halves.
        logits: The reference that slopes are taken on.
    """

    columns: dict[str, np.ndarray]
    sizes: dict[str, int]
    label: np.ndarray
    weight: np.ndarray
    second: np.ndarray
    logits: np.ndarray
    clusters: list[np.ndarray]
    reference: Reference

    @classmethod
    def of(cls, manifest: Manifest, sources: Sequence[Rows], reference: Reference) -> "Sample":
        parts = [rows.sample(_SAMPLE_ROWS // len(sources)) for rows in sources]
        columns = {name: np.concatenate([part.columns[name] for part in parts]) for name in parts[0].columns}
        columns[SOURCE_NUMBER] = np.repeat(np.arange(len(parts)), list(map(len, parts)))
        sizes = categories.sizes(manifest, SOURCE) | {SOURCE_NUMBER: len(parts)}
        label, weight, _ = map(np.concatenate, zip(*(part.observations() for part in parts), strict=True))
        ids = (columns[name] for name in manifest.columns[SOURCE].id_names.values() if name in reference.effects)
        clusters = [
            one.astype(np.intp)
            for one in ids
            if len(np.unique(one[effects.evenly(len(one), 10_000)])) > _LEAST_CLUSTERS
        ]
        second = np.concatenate([part.position > 0.5 for part in parts])
        return cls(columns, sizes, label, weight, second, reference.logits(columns, len(label)), clusters, reference)

    def remaining(self, distrusted: Sequence[Segment]) -> np.ndarray:
        """The rows' weights, with 0 in these parts of the source."""
        parts = [segment for segment in distrusted if segment.columns]
        return self.weight * (np.asarray(segments.weights(parts, self.columns)) > 0.99)

    def cells(self, names: Sequence[str]) -> np.ndarray:
        """Each row's cell in the partition by some columns."""
        found = np.zeros(len(self.label), np.intp)
        for name in names:
            found = found * self.sizes[name] + self.columns[name]
        return found

    def slopes(self, names: Sequence[str], weight: np.ndarray, clustered: bool = True) -> Slopes:
        """If `clustered`, variances allow for the reference's errors being the same for all rows of a user or item."""
        cell, z, y = self.cells(names), self.logits, self.label
        n, clicks, sum_z, sum_zz, sum_zy = (np.bincount(cell, weight * one) for one in (1, y, z, z * z, z * y))
        rate, mean = clicks / (n + 1e-9), sum_z / (n + 1e-9)
        information = rate * (1 - rate) * (sum_zz - mean * sum_z) + 1e-9
        slope, variance = (sum_zy - mean * clicks) / information, 1 / information
        for cluster in self.clusters if clustered else ():
            centred = z - mean[cell]
            error = weight * centred * (y - rate[cell] - (rate * (1 - rate) * slope)[cell] * centred)
            both = effects.compact(cluster * len(n) + cell, (int(cluster.max()) + 1) * len(n))
            spread = np.bincount(both.values % len(n), both.total(error) ** 2, len(n))
            variance = np.maximum(variance, spread / information**2)
        usable = np.flatnonzero((np.minimum(clicks, n - clicks) >= _LEAST_CLICKS) & (information > 1e-3))
        return Slopes(usable, slope[usable], variance[usable])

    def camp(self, name: str) -> np.ndarray | None:
        """If some of a column's values surely contradict each other on users or items, the rows of one side."""
        cell, agreement = self.cells([name]), 0.0
        rate = (np.bincount(cell, self.weight * self.label) / (np.bincount(cell, self.weight) + 1e-9))[cell]
        for cluster in self.clusters:
            residuals = scipy.sparse.csr_array((self.weight * (self.label - rate), (cell, cluster)))
            residuals.data = np.tanh(residuals.data)
            agreement += (residuals @ residuals.T).toarray() / np.sqrt((residuals**2 @ residuals.T**2).toarray() + 1e-9)
        if np.min(agreement) > -2 * SURELY:
            return None
        return (np.linalg.eigh(agreement - np.diag(np.diag(agreement)))[1][:, -1] > 0)[cell]

    def teaches(self, names: Sequence[str], cells: np.ndarray, weight: np.ndarray) -> bool:
        """Whether some cells' rows surely agree with the target on one shared column, and surely disagree on none.

        The reference may lean on users, say, while these rows know about items.
        """
        cell = self.cells(names)
        weight = weight * np.isin(cell, cells)
        rate = (np.bincount(cell, weight * self.label) / (np.bincount(cell, weight) + 1e-9))[cell]
        slope, curvature, agreements = weight * (self.label - rate), weight * rate * (1 - rate), []
        for name, theirs in self.reference.residuals.items():
            terms = theirs * standardised(self.columns[name], len(theirs), slope, curvature)
            agreements.append(terms.sum() / (np.linalg.norm(terms) + 1e-9))
        return bool(max(agreements) > SURELY and min(agreements) > -SURELY)
