"""Exact metrics over every row."""

import dataclasses

import numpy as np

from cctl_tf.dataset import records

_EPSILON = 1e-7


@dataclasses.dataclass(frozen=True)
class Outcomes:
    """What happened in some rows: a label, a weight and a code for the user, each [rows]."""

    label: np.ndarray
    weight: np.ndarray
    user: np.ndarray

    @classmethod
    def of(cls, rows: records.Batch, label: int = 0, negative_rate: float = 1.0) -> "Outcomes":
        """Of one label in some records. Rows with a blank user id each get a user of their own.

        Rows that were not clicked are weighted to stand also for those that `negative_rate` took out.
        """
        values, weight = records.observed(rows, label)
        user = np.where(rows["user"] == records.NO_USER, -1 - np.arange(len(values)), rows["user"])
        return cls(values, np.where(rows["label"][:, 0] == 0, weight / negative_rate, weight), user)

    def __getitem__(self, rows: np.ndarray) -> "Outcomes":
        return Outcomes(self.label[rows], self.weight[rows], self.user[rows])


class Ranking:
    """Rows sorted by score once, for the AUC under any weights. Tied scores count a half."""

    def __init__(self, label: np.ndarray, score: np.ndarray) -> None:
        self._order = np.argsort(score)
        ordered = score[self._order]
        self._ties = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1]]))
        self._label = label[self._order].astype(float)

    def auc(self, weight: np.ndarray) -> float | None:
        """None unless both classes have weight."""
        if not len(weight):
            return None
        weight = weight[self._order].astype(float)
        clicks = np.add.reduceat(weight * self._label, self._ties)
        others = np.add.reduceat(weight, self._ties) - clicks
        pairs = clicks.sum() * others.sum()
        return float(np.sum(clicks * (np.cumsum(others) - others / 2)) / pairs) if pairs > 0 else None


def auc(outcomes: Outcomes, score: np.ndarray) -> float | None:
    return Ranking(outcomes.label, score).auc(outcomes.weight)


def gauc(outcomes: Outcomes, score: np.ndarray) -> float | None:
    """The mean of each user's own AUC, weighted by their rows, over the users who have both classes."""
    order = np.lexsort((score, outcomes.user))
    user, score, weight = outcomes.user[order], score[order], outcomes.weight[order].astype(float)
    new_user = np.concatenate([[True], user[1:] != user[:-1]])
    ties = np.flatnonzero(new_user | np.concatenate([[True], score[1:] != score[:-1]]))
    clicks = np.add.reduceat(weight * outcomes.label[order], ties)
    others = np.add.reduceat(weight * (1 - outcomes.label[order]), ties)
    starts, owner = np.flatnonzero(new_user[ties]), np.cumsum(new_user[ties]) - 1
    below = np.cumsum(others) - others
    wins = np.add.reduceat(clicks * (below - below[starts][owner] + others / 2), starts)
    clicks, others = np.add.reduceat(clicks, starts), np.add.reduceat(others, starts)
    both = clicks * others > 0
    return (
        float(np.average(wins[both] / (clicks * others)[both], weights=(clicks + others)[both])) if both.any() else None
    )


def log_loss(outcomes: Outcomes, score: np.ndarray) -> float:
    score = np.clip(score.astype(float), _EPSILON, 1 - _EPSILON)
    return float(np.average(-np.log(np.where(outcomes.label > 0, score, 1 - score)), weights=outcomes.weight))


def measure(outcomes: Outcomes, score: np.ndarray) -> dict[str, float | None]:
    observed = np.sum(outcomes.label * outcomes.weight, dtype=float)
    return {
        "rows": len(score),
        "auc": auc(outcomes, score),
        "gauc": gauc(outcomes, score),
        "log_loss": log_loss(outcomes, score) if outcomes.weight.any() else None,
        "predicted_over_observed": float(np.sum(score * outcomes.weight, dtype=float) / observed) if observed else None,
    }
