"""From logits to click probabilities of the target."""

import dataclasses
import math

import numpy as np
from scipy.special import expit

from cctl_tf.evaluation.metrics import Outcomes

_SLOPE_PRIOR = 100.0  # A trained model's slope is within about 0.1 of 1, until many clicks say otherwise.
_SLOPES = (0.25, 4.0)


@dataclasses.dataclass(frozen=True)
class Calibration:
    """`score = sigmoid(slope · logit + intercept)`. The slope is positive, so the ranking stays."""

    slope: float = 1.0
    intercept: float = 0.0

    def __call__(self, logits: np.ndarray) -> np.ndarray:
        return expit(self.slope * logits.astype(float) + self.intercept)


def calibrate(
    outcomes: Outcomes,
    logits: np.ndarray,
    negative_rate: float = 1.0,
    slope: float | None = None,
    level_prior: float = 1e-3,
) -> Calibration:
    """Platt scaling by Newton's method, on rows whose non-clicks were kept at `negative_rate`.

    A `slope` that is given stays, and only the intercept is fitted. `level_prior` is about how many clicks' worth of
    trust the logits' own level gets.
    """
    if not outcomes.weight.any():
        return Calibration()
    weight = outcomes.weight / outcomes.weight.mean(dtype=float)
    centre = float(np.average(logits, weights=weight))
    design = np.stack([logits - centre, np.ones(len(logits))], axis=1)
    prior, start = np.array([1e12 if slope else _SLOPE_PRIOR, level_prior]), np.array([slope or 1.0, centre])
    fitted = start.copy()
    for _ in range(50):
        score = expit(design @ fitted)
        gradient = design.T @ (weight * (outcomes.label - score)) - prior * (fitted - start)
        step = np.linalg.solve((design.T * (weight * score * (1 - score))) @ design + np.diag(prior), gradient)
        fitted += step / max(np.abs(step).max(), 1)
        if np.abs(step).max() < 1e-8:
            break
    if not slope and not _SLOPES[0] <= fitted[0] <= _SLOPES[1]:
        return calibrate(outcomes, logits, negative_rate, float(np.clip(fitted[0], *_SLOPES)), level_prior)
    return Calibration(float(fitted[0]), float(fitted[1] - fitted[0] * centre + math.log(negative_rate)))
