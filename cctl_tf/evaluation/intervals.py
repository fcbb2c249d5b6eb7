"""Confidence intervals for the difference between two models on the same rows: paired, and clustered by user."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from cctl_tf.evaluation.metrics import Groups, Outcomes
from cctl_tf.statistics.auc import placements

NEGLIGIBLE = 0.001  # A smaller difference in AUC is within what another seed gives, however many rows show it.
_Z_95 = 1.96  # A normal variable is within this many standard deviations of its mean 95% of the time.
_LEAST_CLUSTERS = 10  # A clustered error needs many clusters, so none may hold more than one part in this many.
_LEAST_GROUPS = 10  # With fewer, the standard error of a mean over groups is itself too uncertain.


@dataclasses.dataclass(frozen=True)
class Difference:
    """A difference, its standard error, and its 95% interval."""

    value: float
    error: float
    low: float
    high: float

    @classmethod
    def of(cls, value: float, error: float) -> "Difference":
        return cls(value, error, value - _Z_95 * error, value + _Z_95 * error)


def _interval(value: float, influence: np.ndarray, user: np.ndarray) -> Difference:
    """Gives `value` its cluster-robust standard error, which is what a bootstrap over users tends to.

        error² = Σ_users (Σ_{i of that user} influence_i)²

    Args:
        influence: Each row's or group's first-order contribution to the error of `value`, [n].
        user: Each one's user, [n]. An id with over a tenth of them is taken as a crowd, such as "guest", and its rows
            count as independent.
    """
    _, user_index, user_sizes = np.unique(user, return_inverse=True, return_counts=True)
    in_crowd = user_sizes[user_index] > len(user_index) / _LEAST_CLUSTERS
    user_influence = np.bincount(user_index[~in_crowd], influence[~in_crowd])
    variance = np.sum(user_influence**2) + np.sum(influence[in_crowd] ** 2)
    return Difference.of(value, float(np.sqrt(variance)))


def mean(values: np.ndarray, user: np.ndarray) -> Difference:
    """The mean of some values, [n], with its interval."""
    value = float(np.mean(values))
    return _interval(value, (values - value) / len(values), user)


def difference(outcomes: Outcomes, scores: Sequence[np.ndarray], baselines: Sequence[np.ndarray]) -> Difference | None:
    """Returns the mean AUC of `scores` less that of `baselines`, by DeLong's method, or None if a class is absent.

    A row's placement value is the share of the other class that it is ranked correctly against. The AUC is the mean
    placement of either class, so its error follows from how the placements vary.

    Args:
        scores, baselines: Each holds one or more arrays of [rows], such as one for each seed.
    """
    click_weight = outcomes.weight * outcomes.label
    non_click_weight = outcomes.weight * (1 - outcomes.label)
    if not (click_weight.any() and non_click_weight.any()):
        return None

    def mean_placements(models: Sequence[np.ndarray]) -> np.ndarray:
        return np.mean([placements(outcomes.label, score, outcomes.weight) for score in models], axis=0)

    placement_gain = mean_placements(scores) - mean_placements(baselines)
    auc_gain = float(np.average(placement_gain, weights=click_weight))
    share_of_class = click_weight / click_weight.sum() + non_click_weight / non_click_weight.sum()
    influence = (placement_gain - auc_gain) * share_of_class
    return _interval(auc_gain, influence, outcomes.user)


def ranking_difference(outcomes: Outcomes, score: np.ndarray, baseline: np.ndarray) -> Difference | None:
    """Returns the GAUC of `score` less that of `baseline`, or None if too few groups have both classes."""
    groups = Groups.of(outcomes, score)
    baseline_groups = Groups.of(outcomes, baseline)
    if len(groups.auc) < _LEAST_GROUPS:
        return None
    group_gain = groups.auc - baseline_groups.auc
    gauc_gain = float(np.average(group_gain, weights=groups.weight))
    influence = (group_gain - gauc_gain) * groups.weight / groups.weight.sum()
    return _interval(gauc_gain, influence, groups.user)
