"""The selector's reward over a round of k steps, as REINFORCE uses it: discounted returns, less a baseline."""

import numpy as np

_DECAY = 0.8  # Of the baseline's moving averages, which so follow about the last five rounds.
_EPSILON = 1e-12  # Keeps the division finite when every reward is zero.


def accumulate(rewards: np.ndarray, gamma: float) -> np.ndarray:
    """Returns each step's discounted return to the end of the round, `r_t + γ r_{t+1} + γ² r_{t+2} + …`, [k]."""
    accumulated = np.array(rewards, float)
    for step in range(len(rewards) - 2, -1, -1):
        accumulated[step] += gamma * accumulated[step + 1]
    return accumulated


def advantage(accumulated: np.ndarray, baseline: dict[str, float]) -> np.ndarray:
    """Returns the standardised returns, `(return − mean) / √variance`, [k], which are on the scale of the credits.

    Args:
        accumulated: The discounted returns, [k].
        baseline: The exponential moving "mean" and "variance" of the returns. It starts empty, and is updated in place.
    """
    mean = baseline.get("mean", 0.0)
    deviation = accumulated - mean
    round_variance = float(np.mean(deviation**2))
    variance = baseline.get("variance") or round_variance
    baseline["variance"] = _DECAY * variance + (1 - _DECAY) * round_variance
    baseline["mean"] = mean + (1 - _DECAY) * float(np.mean(deviation))
    return deviation / (np.sqrt(baseline["variance"]) + _EPSILON)
