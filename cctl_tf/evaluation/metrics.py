"""Exact metrics over every row."""

import dataclasses
from typing import NamedTuple

import numpy as np

from cctl_tf.dataset import records
from cctl_tf.statistics.auc import auc as area_under_roc

_EPSILON = 1e-7
_LEAST_CLICKS = 5
LEAST_CLICKS_TO_COMPARE = 10


def _apart(codes: np.ndarray) -> np.ndarray:
    """Rows with a blank id each get a code of their own."""
    return np.where(codes == records.NO_USER, -1 - np.arange(len(codes)), codes)


@dataclasses.dataclass(frozen=True)
class Outcomes:
    """What happened in some rows. Each is [rows].

    Attributes:
        user: A code for the user.
        group: A code for the rows that were shown together; None where ranking is within a user.
    """

    label: np.ndarray
    weight: np.ndarray
    user: np.ndarray
    group: np.ndarray | None = None

    @classmethod
    def of(cls, rows: records.Batch, label: int = 0, negative_rate: float = 1.0) -> "Outcomes":
        """Of one label in some records. Non-clicks are weighted to stand also for those that sampling took out."""
        values, weight = records.observed(rows, label)
        weight = np.where(rows["label"][:, 0] == 0, weight / negative_rate, weight)
        return cls(values, weight, _apart(rows["user"]), _apart(rows["group"]) if "group" in rows else None)

    def __getitem__(self, rows: np.ndarray) -> "Outcomes":
        group = None if self.group is None else self.group[rows]
        return Outcomes(self.label[rows], self.weight[rows], self.user[rows], group)


class Groups(NamedTuple):
    """The AUC, NDCG, weight and user of each group that has both classes. Each is [groups]."""

    auc: np.ndarray
    ndcg: np.ndarray
    weight: np.ndarray
    user: np.ndarray

    @classmethod
    def of(cls, outcomes: Outcomes, score: np.ndarray) -> "Groups":
        counted = np.flatnonzero(outcomes.weight > 0)
        if not len(counted):
            return cls(*[np.zeros(0)] * 4)
        group = (outcomes.user if outcomes.group is None else outcomes.group)[counted]
        order = np.lexsort((-score[counted], group))
        group, score, rows = group[order], score[counted][order], outcomes[counted[order]]
        is_first = np.concatenate([[True], group[1:] != group[:-1]])
        owner, starts = np.cumsum(is_first) - 1, np.flatnonzero(is_first)
        tie = np.cumsum(is_first | np.concatenate([[True], score[1:] != score[:-1]])) - 1

        def tie_mean(values: np.ndarray) -> np.ndarray:
            return (np.bincount(tie, values) / np.bincount(tie))[tie]

        clicks, others = (rows.weight.astype(float) * side for side in (rows.label, 1 - rows.label))
        in_tie = np.bincount(tie, clicks)
        clicks_above = (np.cumsum(in_tie) - in_tie / 2)[tie] - (np.cumsum(clicks) - clicks)[starts][owner]
        wins, clicks, others = (np.bincount(owner, values) for values in (others * clicks_above, clicks, others))
        place = np.arange(len(owner)) - starts[owner]
        discount = 1 / np.log2(place + 2)
        gained = np.bincount(owner, rows.label * tie_mean(discount))
        ideal = np.bincount(owner, discount * (place < np.bincount(owner, rows.label)[owner]))
        both = clicks * others > 0
        return cls(
            wins[both] / (clicks * others)[both],
            gained[both] / ideal[both],
            (clicks + others)[both],
            rows.user[starts][both],
        )


def auc(outcomes: Outcomes, score: np.ndarray) -> float | None:
    """None unless both classes have weight."""
    return area_under_roc(outcomes.label, score, outcomes.weight)


def log_loss(outcomes: Outcomes, score: np.ndarray) -> float:
    score = np.clip(score.astype(float), _EPSILON, 1 - _EPSILON)
    return float(np.average(-np.log(np.where(outcomes.label > 0, score, 1 - score)), weights=outcomes.weight))


def count_clicks(outcomes: Outcomes) -> tuple[int, int]:
    """The clicks and the non-clicks that count: not those with no weight, or whose label was not observed."""
    clicks = int(np.count_nonzero(outcomes.label * outcomes.weight))
    return clicks, int(np.count_nonzero(outcomes.weight)) - clicks


def has_enough_of_each_class(outcomes: Outcomes) -> bool:
    """For an AUC that is worth showing."""
    return min(count_clicks(outcomes)) >= _LEAST_CLICKS


def can_be_compared(outcomes: Outcomes) -> bool:
    """Whether there are enough of each class for a difference's standard error to hold."""
    return min(count_clicks(outcomes)) >= LEAST_CLICKS_TO_COMPARE


def measure(outcomes: Outcomes, score: np.ndarray) -> dict[str, float | None]:
    """GAUC is the mean of the groups' AUCs, weighted by their rows, and NDCG the plain mean of theirs."""
    observed, groups = np.sum(outcomes.label * outcomes.weight, dtype=float), Groups.of(outcomes, score)
    clicks, others = count_clicks(outcomes)
    return {
        "rows": clicks + others,
        "clicks": clicks,
        "auc": auc(outcomes, score),
        "gauc": float(np.average(groups.auc, weights=groups.weight)) if len(groups.auc) else None,
        "ndcg": float(groups.ndcg.mean()) if len(groups.auc) else None,
        "log_loss": log_loss(outcomes, score) if outcomes.weight.any() else None,
        "predicted_over_observed": float(np.sum(score * outcomes.weight, dtype=float) / observed) if observed else None,
    }
