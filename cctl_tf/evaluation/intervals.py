"""How sure a difference in AUC is."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from cctl_tf.evaluation.metrics import Outcomes, Ranking

_RESAMPLES = 300
_MOST_ROWS = 100_000  # Beyond this the spread comes from a sample of users, and is scaled to all of them.


@dataclasses.dataclass(frozen=True)
class Difference:
    """A difference in AUC, its standard error, and its 95% interval."""

    value: float
    error: float
    low: float
    high: float


def difference(outcomes: Outcomes, scores: Sequence[np.ndarray], baselines: Sequence[np.ndarray]) -> Difference | None:
    """The mean AUC of `scores` less that of `baselines`, with a paired bootstrap that resamples whole users."""

    def gap(rows: np.ndarray | slice) -> tuple[list[Ranking], np.ndarray]:
        rankings = [Ranking(outcomes.label[rows], score[rows]) for score in (*scores, *baselines)]
        return rankings, np.array([1 / len(scores)] * len(scores) + [-1 / len(baselines)] * len(baselines))

    rankings, signs = gap(slice(None))
    found = [ranking.auc(outcomes.weight) for ranking in rankings]
    if found[0] is None:
        return None
    value = float(signs @ np.array(found))

    random = np.random.default_rng(0)
    _, owner, sizes = np.unique(outcomes.user, return_inverse=True, return_counts=True)
    # An id with a tenth of all rows is a crowd, such as "guest", and its rows are resampled one by one.
    crowd = sizes[owner] > len(owner) / 10
    users, owner = np.unique(np.where(crowd, -1 - np.arange(len(owner)), owner), return_inverse=True)
    kept = np.flatnonzero((random.random(len(users)) < _MOST_ROWS / len(owner))[owner])
    rankings, _ = gap(kept)
    sampled, owner = np.unique(owner[kept], return_inverse=True)
    draws = []
    for _ in range(_RESAMPLES):
        counts = np.bincount(random.integers(0, len(sampled), len(sampled)), minlength=len(sampled))
        found = [ranking.auc(outcomes.weight[kept] * counts[owner]) for ranking in rankings]
        if found[0] is not None:
            draws.append(signs @ np.array(found))
    error = float(np.std(draws) * np.sqrt(len(sampled) / len(users))) if len(draws) > 1 else 1.0
    return Difference(value, error, value - 1.96 * error, value + 1.96 * error)
