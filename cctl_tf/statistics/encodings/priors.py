"""Estimating the priors of target encodings from the rows, by empirical Bayes."""

from collections.abc import Mapping

import numpy as np

from cctl_tf.statistics import additive, logistic
from cctl_tf.statistics.additive import Codes
from cctl_tf.statistics.arrays import evenly
from cctl_tf.statistics.encodings.sums import EFFECT, Priors, Sums
from cctl_tf.statistics.logistic import Observations

_WITHOUT_ROWS = Priors(variance=0.1, spread=0.1)  # Usual for a column of ids
_LEAST_ROWS_PER_VALUE = 1.2  # With fewer there is hardly a pair of rows to estimate a variance from.
_HALF_RELIANT_CLICKS = 200  # They tell a column's multiple to within about 0.2.
_HALF_TRUSTED_Z = 3.0  # Chance gives a z-score of 2 in one of a few dozen columns.
_UNPROVEN_VARIANCE = 0.02  # So small that a value needs some hundred rows to move far
# The prior on how far a source's effects hold in the target, at a `reliance` of 0 and of 1
_MULTIPLE_MEANS = (0.5, 1.0)
_MULTIPLE_PRECISIONS = (10.0, 30.0)
LEVEL_ROWS = 200_000  # They give the level to within a few percent, even at a click rate of 1%.
_LEVEL_PRECISION = 4.0  # A standard deviation of 0.5, which holds back only a label with a handful of clicks
_LEVEL_STEPS = 8  # Of at most 1 each


def reliance(rows: Observations) -> float:
    """How far a target must rely on the sources: about 1 with a few dozen clicks, and 0 with thousands."""
    _, hessian = logistic.derivatives(rows, rows.offset)
    return 1 / (1 + (float(hessian.sum()) / _HALF_RELIANT_CLICKS) ** 2)


def estimate(columns: Mapping[int, Codes], rows: Observations, is_thin: bool, borrows: bool) -> dict[int, Priors]:
    """Each encoding's variance, from the additive model of all of them, and its spread, from the encoding alone.

    Args:
        rows: A sample, with any borrowed effects in its offset.
        is_thin: Whether it is from a log so large that the sample has few rows of each id.
        borrows: Whether these are the target's rows, beside sources. A small target then departs from the sources'
            effects only where it shows that beyond chance, or its noise would drown what they know.
    """
    if not rows.weight.any():
        return dict.fromkeys(columns, _WITHOUT_ROWS)
    model = additive.fit(columns, rows)
    mean_logit = logistic.log_odds(float(np.average(rows.label, weights=rows.weight)))
    gradient, hessian = logistic.derivatives(rows, np.full_like(rows.offset, mean_logit))
    target_reliance = reliance(rows) if borrows else 0.0
    priors = {}
    for number, column in columns.items():
        variance = model.variances[number]
        other_logits = model.logits - model.effects[number][column.codes]
        if is_thin and len(rows.weight) > _LEAST_ROWS_PER_VALUE * len(column.values):
            variance = additive.variance_by_pairs(column, rows, other_logits)
        if borrows:
            z = max(additive.variance_z_score(column, rows, other_logits), 0)
            doubt = target_reliance / (1 + (z / _HALF_TRUSTED_Z) ** 2)
            variance -= doubt * max(variance - _UNPROVEN_VARIANCE, 0)
        priors[number] = Priors(variance, additive.variance(column, column.total(gradient), column.total(hessian)))
    return priors


def multiples(source_effects: np.ndarray, rows: Observations, sources: int) -> list[float]:
    """How far each of the sources' effects, [rows, n], holds in the target's rows: a logistic regression on them."""
    target_reliance = reliance(rows)
    mean = float(np.interp(target_reliance, (0, 1), _MULTIPLE_MEANS))
    precision = float(np.interp(target_reliance, (0, 1), _MULTIPLE_PRECISIONS))
    return logistic.regress(source_effects, rows, mean / sources, precision).tolist()


def change_of_level(
    sums: Sums, indexes: Mapping[int, np.ndarray], rows: Observations, prior_means: Mapping[int, np.ndarray]
) -> float:
    """The shift of all logits that fits new rows, given the effects so far. The arguments are as for `Sums.touched_by`.

    Without it, a change of the click rate would go into the effects of just those ids that the new rows have.
    """
    sample = evenly(len(rows.label), LEVEL_ROWS)
    rows = rows.take(sample)
    logits = rows.offset + sum(sums.tables[number][EFFECT][index[sample]] for number, index in indexes.items())
    for number, prior_mean in prior_means.items():
        logits += prior_mean[sample] * sums.shrinkage(number, indexes[number][sample])
    shift = 0.0
    for _ in range(_LEVEL_STEPS):
        gradient, hessian = logistic.derivatives(rows, logits + np.float32(shift))
        step = (gradient.sum(dtype=float) - _LEVEL_PRECISION * shift) / (hessian.sum(dtype=float) + _LEVEL_PRECISION)
        shift += float(np.clip(step, -1, 1))
    return shift
