"""AUC, GAUC, NDCG and log loss, computed exactly over every row."""

import dataclasses
from typing import NamedTuple

import numpy as np

from cctl_tf.dataset import records
from cctl_tf.statistics.arrays import distinct
from cctl_tf.statistics.auc import auc as area_under_roc

_EPSILON = 1e-7  # Scores are kept this far from 0 and 1, so that the log loss is finite.
_LEAST_CLICKS = 5  # With fewer rows of either class, an AUC is mostly noise.
LEAST_CLICKS_TO_COMPARE = 10  # A standard error rests on a normal approximation, which needs more.


def separate_blanks(codes: np.ndarray) -> np.ndarray:
    """Rows with a blank id each get a code of their own."""
    return np.where(codes == records.NO_USER, -1 - np.arange(len(codes)), codes)


@dataclasses.dataclass(frozen=True)
class Outcomes:
    """The labels of some rows, with their weights, users and groups. Each array is [rows].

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
        """Reads one label from records. Non-clicks are weighted by 1 ÷ `negative_rate`, which undoes down-sampling."""
        values, weight = records.observed(rows, label)
        weight = np.where(rows["label"][:, 0] == 0, weight / negative_rate, weight)
        return cls(
            values, weight, separate_blanks(rows["user"]), separate_blanks(rows["group"]) if "group" in rows else None
        )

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
        """Ranks each group's rows by `score`, [rows]. Where there are no groups, a user's rows are one."""
        weighted = np.flatnonzero(outcomes.weight > 0)
        if not len(weighted):
            return cls(*[np.zeros(0)] * len(cls._fields))
        group_code = (outcomes.user if outcomes.group is None else outcomes.group)[weighted]
        order = np.lexsort((-score[weighted], group_code))
        rows = outcomes[weighted[order]]
        ranking = _Ranking.of(group_code[order], score[weighted][order])

        ordered_pairs, clicks, non_clicks = _ordered_pairs(rows, ranking)
        all_pairs = clicks * non_clicks
        dcg, ideal_dcg = _discounted_gains(rows, ranking)
        has_both_classes = all_pairs > 0
        return cls(
            auc=ordered_pairs[has_both_classes] / all_pairs[has_both_classes],
            ndcg=dcg[has_both_classes] / ideal_dcg[has_both_classes],
            weight=(clicks + non_clicks)[has_both_classes],
            user=rows.user[ranking.starts][has_both_classes],
        )


class _Ranking(NamedTuple):
    """Where the groups and the ties lie, in rows that are sorted by group and then by falling score.

    Attributes:
        group: The index of each row's group, [rows].
        tie: The index of each row's run of equal scores within its group, [rows].
        starts: The index of each group's first row, [groups].
    """

    group: np.ndarray
    tie: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(cls, group_code: np.ndarray, score: np.ndarray) -> "_Ranking":
        starts_group = np.concatenate([[True], group_code[1:] != group_code[:-1]])
        starts_tie = starts_group | np.concatenate([[True], score[1:] != score[:-1]])
        return cls(np.cumsum(starts_group) - 1, np.cumsum(starts_tie) - 1, np.flatnonzero(starts_group))


def _ordered_pairs(rows: Outcomes, ranking: _Ranking) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each group's Mann-Whitney U, and the weights of its clicks and of its non-clicks. Each is [groups].

    U is the weight of the (click, non-click) pairs in which the click scores higher, with a tie counting half.
    AUC = U ÷ (clicks × non-clicks).
    """
    group = ranking.group
    clicks = rows.weight.astype(float) * rows.label
    non_clicks = rows.weight.astype(float) * (1 - rows.label)
    clicks_in_tie = np.bincount(ranking.tie, clicks)
    clicks_to_middle_of_tie = (np.cumsum(clicks_in_tie) - clicks_in_tie / 2)[ranking.tie]
    clicks_in_earlier_groups = (np.cumsum(clicks) - clicks)[ranking.starts][group]
    clicks_above = clicks_to_middle_of_tie - clicks_in_earlier_groups
    return np.bincount(group, non_clicks * clicks_above), np.bincount(group, clicks), np.bincount(group, non_clicks)


def _discounted_gains(rows: Outcomes, ranking: _Ranking) -> tuple[np.ndarray, np.ndarray]:
    """Returns each group's DCG, and the ideal DCG that it would have with all its clicks first. Each is [groups].

    DCG = Σ label ÷ log₂(rank + 2), with ranks from 0, and NDCG = DCG ÷ ideal DCG. Tied rows share their mean discount.
    """
    group = ranking.group
    rank = np.arange(len(group)) - ranking.starts[group]
    discount = 1 / np.log2(rank + 2)
    tied_discount = (np.bincount(ranking.tie, discount) / np.bincount(ranking.tie))[ranking.tie]
    ideal_label = rank < np.bincount(group, rows.label)[group]
    return np.bincount(group, rows.label * tied_discount), np.bincount(group, discount * ideal_label)


def auc(outcomes: Outcomes, score: np.ndarray) -> float | None:
    """The weighted area under the ROC curve, or None unless both classes have weight."""
    return area_under_roc(outcomes.label, score, outcomes.weight)


def log_loss(outcomes: Outcomes, score: np.ndarray) -> float:
    """The weighted mean of −log p over clicks and −log(1 − p) over non-clicks, where p is the score."""
    score = np.clip(score.astype(float), _EPSILON, 1 - _EPSILON)
    return float(np.average(-np.log(np.where(outcomes.label > 0, score, 1 - score)), weights=outcomes.weight))


def count_clicks(outcomes: Outcomes) -> tuple[int, int]:
    """The clicks and the non-clicks that count: not those with no weight, or whose label was not observed."""
    clicks = int(np.count_nonzero(outcomes.label * outcomes.weight))
    return clicks, int(np.count_nonzero(outcomes.weight)) - clicks


def has_enough_of_each_class(outcomes: Outcomes) -> bool:
    """Whether there are enough clicks and non-clicks for an AUC to be worth showing."""
    return min(count_clicks(outcomes)) >= _LEAST_CLICKS


def can_be_compared(outcomes: Outcomes) -> bool:
    """Whether there are enough of each class for a difference's standard error to hold."""
    return min(count_clicks(outcomes)) >= LEAST_CLICKS_TO_COMPARE


def measure(outcomes: Outcomes, score: np.ndarray) -> dict[str, float | None]:
    """Returns every metric of the scores, [rows]. One that is undefined on these rows is None.

    GAUC (group AUC) = Σ weight × AUC ÷ Σ weight, over the groups that have both classes. NDCG (normalised discounted
    cumulative gain) is the plain mean over the same groups. "groups" counts those, and "users" the user ids.
    """
    observed = np.sum(outcomes.label * outcomes.weight, dtype=float)
    groups = Groups.of(outcomes, score)
    clicks, non_clicks = count_clicks(outcomes)
    return {
        "rows": clicks + non_clicks,
        "clicks": clicks,
        "users": len(distinct(outcomes.user[(outcomes.weight > 0) & (outcomes.user >= 0)])),
        "groups": len(groups.auc),
        "auc": auc(outcomes, score),
        "gauc": float(np.average(groups.auc, weights=groups.weight)) if len(groups.auc) else None,
        "ndcg": float(groups.ndcg.mean()) if len(groups.auc) else None,
        "log_loss": log_loss(outcomes, score) if outcomes.weight.any() else None,
        "predicted_over_observed": float(np.sum(score * outcomes.weight, dtype=float) / observed) if observed else None,
    }
