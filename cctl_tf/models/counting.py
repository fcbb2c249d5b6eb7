"""One label's target encodings in one domain: their priors, their sums, and what each training row reads of them."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from cctl_tf.dataset.categories import Rows
from cctl_tf.features import effects, folds, graph_prior
from cctl_tf.features.effects import Observations
from cctl_tf.features.folds import Folds
from cctl_tf.features.graph_prior import Places
from cctl_tf.features.target_encoding import CLICKS, EFFECT, GRAPH_PRIOR, ROWS, Counter, Estimates

_LEVEL_ROWS = 200_000
_LEVEL_PRECISION = 4.0  # A standard deviation of 0.5, which holds back only a label with a handful of clicks
_HALF_RELIANT_CLICKS = 200  # They tell a column's multiple to within about 0.2.
_HALF_TRUSTED_Z = 3.0  # Chance gives a z-score of 2 in one of a few dozen columns.
_UNPROVEN_VARIANCE = 0.02  # So small that a value needs some hundred rows to move far
_NO_ROWS = Estimates(variance=0.1, spread=0.1)


def reliance(rows: Observations) -> float:
    """How far a target must rely on the sources: about 1 with a few dozen clicks, and 0 with thousands."""
    information = float(effects.residuals(rows, rows.offset)[1].sum())
    return 1 / (1 + (information / _HALF_RELIANT_CLICKS) ** 2)


def estimate(
    indexes: Mapping[int, np.ndarray],
    sizes: Mapping[int, int],
    rows: Observations,
    is_thin: bool = False,
    reliance: float = 0.0,
) -> dict[int, Estimates]:
    """Each encoding's priors, by empirical Bayes on a sample of rows, which `is_thin` if it has few of each id's.

    A target with a `reliance` on the sources departs from their effects only where it shows that beyond chance. A
    few hundred rows would otherwise drown what the sources know in their own noise.
    """
    if not rows.weight.any():
        return {number: dataclasses.replace(_NO_ROWS) for number in indexes}
    columns = {number: effects.compact(index, sizes[number]) for number, index in indexes.items()}
    found, variances, logits = effects.fit(columns, rows)
    for number, column in columns.items() if is_thin else ():
        if len(rows.weight) > 1.2 * len(column.values):  # With hardly a pair, there is nothing to go by.
            variances[number] = effects.variance_by_pairs(column, rows, logits - found[number][column.places])
    if reliance:
        for number, column in columns.items():
            z = effects.variance_z_score(column, rows, logits - found[number][column.places])
            doubt = reliance / (1 + (max(z, 0) / _HALF_TRUSTED_Z) ** 2)
            variances[number] -= doubt * max(variances[number] - _UNPROVEN_VARIANCE, 0)
    level = np.full_like(rows.offset, effects.log_odds(float(np.average(rows.label, weights=rows.weight))))
    slope, curvature = effects.residuals(rows, level)
    spreads = {
        n: effects.variance(column, column.total(slope), column.total(curvature)) for n, column in columns.items()
    }
    return {number: Estimates(variances[number], spreads[number]) for number in columns}


def click_rate(rows: Rows, label: int, carried: Sequence[np.ndarray]) -> float:
    """Over these rows and those of earlier runs. A half is added, so that it is never 0 or 1."""
    values, weight, _ = rows.observations(label, rate=0.5)
    clicks, count = (float(carried[0][name].sum(dtype=float)) if carried else 0.0 for name in (CLICKS, ROWS))
    return (clicks + float(np.sum(values * weight, dtype=float)) + 0.5) / (
        count + float(np.sum(weight, dtype=float)) + 1
    )


def change_of_level(
    counter: Counter, indexes: Mapping[int, np.ndarray], rows: Observations, lent: Mapping[int, np.ndarray]
) -> float:
    """The shift of all logits that fits new rows, given the effects so far.

    Without it, a change of the click rate would go into the effects of just those ids that the new rows have.
    """
    sample = effects.evenly(len(rows.label), _LEVEL_ROWS)
    rows, shift = rows.take(sample), 0.0
    logits = rows.offset + sum(counter.sums[number][EFFECT][index[sample]] for number, index in indexes.items())
    for number, suggested in lent.items():
        logits += suggested[sample] * counter.openness(number, indexes[number][sample])
    for _ in range(8):
        slope, curvature = effects.residuals(rows, logits + np.float32(shift))
        step = (slope.sum(dtype=float) - _LEVEL_PRECISION * shift) / (curvature.sum(dtype=float) + _LEVEL_PRECISION)
        shift += float(np.clip(step, -1, 1))
    return shift


@dataclasses.dataclass(frozen=True)
class Counting:
    """A domain's rows, about to be counted for one label.

    Attributes:
        indexes: Each encoding's index of each row.
        lent: For each shared encoding of the target, the effect that the sources suggest for each row.
        places: For the target's user and item id, by their encodings' numbers, where they lie in the graph.
    """

    counter: Counter
    indexes: Mapping[int, np.ndarray]
    observations: Observations
    by_fold: Sequence[np.ndarray]
    lent: Mapping[int, np.ndarray]
    places: Mapping[int, Places]

    def views(self, all_folds: Folds) -> Iterator[Counter]:
        """Yields each view. Afterwards `counter` has all the rows."""
        before = {n: self.counter.sums[n][[ROWS, GRAPH_PRIOR]] for n in self.places}

        def add(counter: Counter, fold: int) -> None:
            if len(rows := self.by_fold[fold].astype(np.intp)):
                indexes, lent = ({n: one[rows] for n, one in each.items()} for each in (self.indexes, self.lent))
                counter.add(indexes, self.observations.take(rows), lent)

        def with_graph_prior(counter: Counter) -> Counter:
            for number, places in self.places.items():
                at, usual = graph_prior.usual_effects(counter, number, places)
                sums, (rows, earlier) = counter.sums[number], before[number]
                sums[GRAPH_PRIOR][at] = earlier[at] + (sums[ROWS][at] - rows[at]) * usual
            return counter

        yield from map(with_graph_prior, all_folds.views(self.counter, add))
        with_graph_prior(self.counter)


class Readers:
    """The first rows of a domain, in the order of their views, and what they have read.

    Attributes:
        values: [columns, rows], in that order.
    """

    def __init__(self, rows: Rows, count: int, all_folds: Folds, values: np.ndarray) -> None:
        self.by_view = folds.group(all_folds.view(rows.position[:count], rows.time[:count]), all_folds.count)
        self.values, self._starts = values, np.cumsum([0, *map(len, self.by_view)])

    def part(self, view: int) -> np.ndarray:
        """The `values` of the rows that read a view."""
        return self.values[:, self._starts[view] : self._starts[view + 1]]

    def ranks(self) -> np.ndarray:
        """For each row, its place in `values`."""
        order = np.concatenate(self.by_view)
        found = np.empty_like(order)
        found[order] = np.arange(len(order), dtype=order.dtype)
        return found
