"""How sure a difference between two models is. Errors are paired, and allow for one user's rows being alike."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from cctl_tf.evaluation.metrics import Groups, Outcomes, Ranking

NEGLIGIBLE = 0.001  # A smaller difference in AUC is within what another seed gives, however many rows show it.


@dataclasses.dataclass(frozen=True)
class Difference:
    """A difference, its standard error, and its 95% interval."""

    value: float
    error: float
    low: float
    high: float

    @classmethod
    def of(cls, value: float, error: float) -> "Difference":
        return cls(value, error, value - 1.96 * error, value + 1.96 * error)


def _interval(value: float, influence: np.ndarray, user: np.ndarray) -> Difference:
    """From each row's or group's part in the value's error. It is what a bootstrap over users tends to."""
    _, owner, sizes = np.unique(user, return_inverse=True, return_counts=True)
    # An id with a tenth of all rows is a crowd, such as "guest", and its rows count one by one.
    crowd = sizes[owner] > len(owner) / 10
    error = float(np.sqrt(np.sum(np.bincount(owner[~crowd], influence[~crowd]) ** 2) + np.sum(influence[crowd] ** 2)))
    return Difference.of(value, error)


def difference(outcomes: Outcomes, scores: Sequence[np.ndarray], baselines: Sequence[np.ndarray]) -> Difference | None:
    """The mean AUC of `scores` less that of `baselines`, by DeLong's method. None unless both classes are there."""
    clicks, others = outcomes.weight * outcomes.label, outcomes.weight * (1 - outcomes.label)
    if not (clicks.any() and others.any()):
        return None
    ours, theirs = (
        np.mean([Ranking(outcomes.label, score).placements(outcomes.weight) for score in side], axis=0)
        for side in (scores, baselines)
    )
    value = float(np.average(ours - theirs, weights=clicks))
    influence = (ours - theirs - value) * (clicks / clicks.sum() + others / others.sum())
    return _interval(value, influence, outcomes.user)


def ranking_difference(outcomes: Outcomes, score: np.ndarray, baseline: np.ndarray) -> Difference | None:
    """The GAUC of `score` less that of `baseline`. None unless ten groups have both classes."""
    ours, theirs = Groups.of(outcomes, score), Groups.of(outcomes, baseline)
    if len(ours.auc) < 10:
        return None
    value = float(np.average(ours.auc - theirs.auc, weights=ours.weight))
    return _interval(value, (ours.auc - theirs.auc - value) * ours.weight / ours.weight.sum(), ours.user)
