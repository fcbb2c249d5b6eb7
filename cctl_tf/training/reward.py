"""The towers' reward over a round."""

import dataclasses

import numpy as np

_MEMORY = 0.8


def accumulate(rewards: np.ndarray, gamma: float) -> np.ndarray:
    """`r_accu(t) = r_t + γ r_{t+1} + γ² r_{t+2} + …`, to the end of the round."""
    accumulated = np.array(rewards, float)
    for step in range(len(rewards) - 2, -1, -1):
        accumulated[step] += gamma * accumulated[step + 1]
    return accumulated


@dataclasses.dataclass
class Baseline:
    """The running mean and variance of `r_accu`, from round to round."""

    mean: float = 0.0
    variance: float = 0.0

    def advantage(self, accumulated: np.ndarray) -> np.ndarray:
        """`r_accu − baseline` in standard deviations, the scale that credits have. Moves the baseline on."""
        gap = accumulated - self.mean
        self.variance = (
            _MEMORY * self.variance + (1 - _MEMORY) * float(np.mean(gap**2))
            if self.variance
            else float(np.mean(gap**2))
        )
        self.mean += (1 - _MEMORY) * float(np.mean(gap))
        return gap / (np.sqrt(self.variance) + 1e-12)
