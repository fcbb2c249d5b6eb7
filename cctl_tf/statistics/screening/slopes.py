"""How far each part of the source agrees with the target.

A *partition* cuts the source's rows into *cells* by the categories of some columns. In a cell with the click rate ȳ,
one Newton step from 0 gives the coefficient of its labels y on the reference logits z:

    information = ȳ(1 − ȳ) · Σ(z − z̄)²
    slope       = Σ y·(z − z̄) / information,  with the variance 1 / information
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse
import scipy.special

from cctl_tf.statistics.additive import Codes
from cctl_tf.statistics.arrays import evenly
from cctl_tf.statistics.rows import Rows
from cctl_tf.statistics.schema import Schema
from cctl_tf.statistics.screening import segments
from cctl_tf.statistics.screening.reference import TargetModel, standardised_residuals
from cctl_tf.statistics.screening.segments import SOURCE_NUMBER, Segment

SURE_Z = 3.0  # Standard errors beyond which a single finding is taken as sure
SAMPLE_ROWS = 300_000  # Of all sources together
_LEAST_CLICKS = 5  # And non-clicks, for a cell's slope to be about normal
_LEAST_INFORMATION = 1e-3  # With less, the reference logit is all but constant in the cell.
_LEAST_CLUSTERS = 30  # Clustered variances come out too low with fewer.
_CLUSTER_SAMPLE_ROWS = 10_000  # Enough to tell whether there are that many
_FULL_WEIGHT = 0.99


class Slopes(NamedTuple):
    """Of those cells of a partition that have enough clicks. Each is [cells]."""

    cells: np.ndarray
    slope: np.ndarray
    variance: np.ndarray

    def pooled(self, among: np.ndarray | slice = slice(None)) -> tuple[float, float]:
        """The slope of some cells together, weighted by precision, and its standard error."""
        precision = 1 / self.variance[among]
        return float(precision @ self.slope[among] / precision.sum()), float(precision.sum() ** -0.5)

    def chi_squared(self) -> float:
        """Cochran's Q: how far the slopes differ. It is χ² with one degree less than the cells if they do not."""
        if not len(self.cells):
            return 0.0
        return float(np.sum((self.slope - self.pooled()[0]) ** 2 / self.variance))

    def p_value(self) -> float:
        """Of the hypothesis that all cells have one slope."""
        if len(self.cells) < 2:
            return 1.0
        return float(scipy.special.chdtrc(len(self.cells) - 1, self.chi_squared()))


@dataclasses.dataclass(frozen=True)
class SourceSample:
    """Rows of all sources together. Arrays are [rows].

    Attributes:
        columns, sizes: Each column's categories, and how many it has. SOURCE_NUMBER is among them.
        is_second: Which rows are in the second of two random halves.
        logits: The reference logits that slopes are taken on.
        clusters: The shared user and item ids. An error in the reference is the same for all rows of one of those.
    """

    columns: dict[str, np.ndarray]
    sizes: dict[str, int]
    label: np.ndarray
    weight: np.ndarray
    is_second: np.ndarray
    logits: np.ndarray
    clusters: list[np.ndarray]
    model: TargetModel

    @classmethod
    def of(cls, schema: Schema, sources: Sequence[Rows], model: TargetModel) -> "SourceSample":
        parts = [rows.sample(SAMPLE_ROWS // len(sources)) for rows in sources]
        columns = {name: np.concatenate([part.columns[name] for part in parts]) for name in parts[0].columns}
        columns[SOURCE_NUMBER] = np.repeat(np.arange(len(parts)), list(map(len, parts)))
        sizes = schema.source.categories | {SOURCE_NUMBER: len(parts)}
        observations = [part.observations() for part in parts]
        label = np.concatenate([part.label for part in observations])
        weight = np.concatenate([part.weight for part in observations])
        is_second = np.concatenate([part.position > 0.5 for part in parts])
        clusters = []
        for name in schema.source.ids.values():
            ids = columns[name]
            if name in model.effects and len(np.unique(ids[evenly(len(ids), _CLUSTER_SAMPLE_ROWS)])) > _LEAST_CLUSTERS:
                clusters.append(ids.astype(np.intp))
        return cls(columns, sizes, label, weight, is_second, model.logits(columns, len(label)), clusters, model)

    def weight_outside(self, distrusted: Sequence[Segment]) -> np.ndarray:
        """The rows' weights, with 0 in these segments. A segment of the whole source does not count."""
        parts = [segment for segment in distrusted if segment.columns]
        return self.weight * (segments.weights(parts, self.columns, len(self.label)) > _FULL_WEIGHT)

    def cells(self, partition: Sequence[str]) -> np.ndarray:
        """Each row's cell in the partition by some columns. With no columns, all rows are in one."""
        cell = np.zeros(len(self.label), np.intp)
        for name in partition:
            cell = cell * self.sizes[name] + self.columns[name]
        return cell

    def slopes(self, partition: Sequence[str], weight: np.ndarray, clustered: bool = True) -> Slopes:
        """If `clustered`, each variance is at least the sandwich estimate with clusters by user, and by item."""
        cell = self.cells(partition)
        z = self.logits
        y = self.label
        rows, clicks, sum_z, sum_zz, sum_zy = (np.bincount(cell, weight * term) for term in (1, y, z, z * z, z * y))
        rate = clicks / (rows + 1e-9)
        mean_z = sum_z / (rows + 1e-9)
        information = rate * (1 - rate) * (sum_zz - mean_z * sum_z) + 1e-9
        slope = (sum_zy - mean_z * clicks) / information
        variance = 1 / information
        if clustered and self.clusters:
            centred = z - mean_z[cell]
            scores = weight * centred * (y - rate[cell] - (rate * (1 - rate) * slope)[cell] * centred)
            count = len(rows)
            for cluster in self.clusters:
                cluster_in_cell = Codes.of(cluster * count + cell, (int(cluster.max()) + 1) * count)
                squares = np.bincount(cluster_in_cell.values % count, cluster_in_cell.total(scores) ** 2, count)
                variance = np.maximum(variance, squares / information**2)
        has_both_classes = np.minimum(clicks, rows - clicks) >= _LEAST_CLICKS
        usable = np.flatnonzero(has_both_classes & (information > _LEAST_INFORMATION))
        return Slopes(usable, slope[usable], variance[usable])

    def _cell_rates(self, cell: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """The click rate of each row's cell."""
        return (np.bincount(cell, weight * self.label) / (np.bincount(cell, weight) + 1e-9))[cell]

    def one_side(self, name: str) -> np.ndarray | None:
        """If a column's values fall into two sides that contradict each other, whether each row is on the first.

        Two values contradict each other if their residuals of the same users or items are surely anticorrelated. The
        sides are the signs in the leading eigenvector of those correlations' z-scores.
        """
        cell = self.cells([name])
        residuals = self.weight * (self.label - self._cell_rates(cell, self.weight))
        agreement = 0.0
        for cluster in self.clusters:
            matrix = scipy.sparse.csr_array((residuals, (cell, Codes.of(cluster, int(cluster.max()) + 1).codes)))
            matrix.data = np.tanh(matrix.data)  # So that a few heavy users do not decide it
            agreement += (matrix @ matrix.T).toarray() / np.sqrt((matrix**2 @ matrix.T**2).toarray() + 1e-9)
        if np.min(agreement) > -2 * SURE_Z:  # Twice, since many pairs of values are looked at
            return None
        _, eigenvectors = np.linalg.eigh(agreement - np.diag(np.diag(agreement)))
        return (eigenvectors[:, -1] > 0)[cell]

    def teaches(self, partition: Sequence[str], cells: np.ndarray, weight: np.ndarray) -> bool:
        """Whether some cells' rows surely agree with the target on one shared column, and surely disagree on none.

        Their slope may be low all the same: the reference may lean on users, say, while these rows know about items.
        """
        cell = self.cells(partition)
        weight = weight * np.isin(cell, cells)
        rate = self._cell_rates(cell, weight)
        gradient = weight * (self.label - rate)
        hessian = weight * rate * (1 - rate)
        z_scores = []
        for name, in_target in self.model.residuals.items():
            products = in_target * standardised_residuals(self.columns[name], len(in_target), gradient, hessian)
            z_scores.append(products.sum() / (np.linalg.norm(products) + 1e-9))
        return bool(z_scores and max(z_scores) > SURE_Z and min(z_scores) > -SURE_Z)
