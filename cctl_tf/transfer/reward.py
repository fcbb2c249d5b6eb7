"""The towers' reward over a round."""

import numpy as np

_MEMORY = 0.8


def accumulate(rewards: np.ndarray, gamma: float) -> np.ndarray:
    """`r_accu(t) = r_t + γ r_{t+1} + γ² r_{t+2} + …`, to the end of the round. Both are [k]."""
    accumulated = np.array(rewards, float)
    for step in range(len(rewards) - 2, -1, -1):
        accumulated[step] += gamma * accumulated[step + 1]
    return accumulated


def advantage(accumulated: np.ndarray, baseline: dict[str, float]) -> np.ndarray:
    """`r_accu − baseline`, [k], in standard deviations, the scale that credits have.

    Moves on the running "mean" and "variance" in `baseline`.
    """
    gap = accumulated - baseline.get("mean", 0.0)
    spread = float(np.mean(gap**2))
    baseline["variance"] = _MEMORY * (baseline.get("variance") or spread) + (1 - _MEMORY) * spread
    baseline["mean"] = baseline.get("mean", 0.0) + (1 - _MEMORY) * float(np.mean(gap))
    return gap / (np.sqrt(baseline["variance"]) + 1e-12)
