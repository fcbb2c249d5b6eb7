"""From logits to click probabilities of the target."""

import dataclasses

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


@dataclasses.dataclass(frozen=True)
class Level:
    """A belief about the shift of all logits that makes the mean score the click rate: a normal distribution."""

    shift: float = 0.0
    variance: float = 1e3


def _in_clicks(outcomes: Outcomes) -> np.ndarray:
    """The weights, scaled so that a row of the rarer class counts once. Those rows hold nearly all the information."""
    counted = outcomes.weight > 0
    is_rare = outcomes.label == (np.average(outcomes.label, weights=outcomes.weight) < 0.5)
    rows = counted & is_rare if (counted & is_rare).any() else counted
    return outcomes.weight / outcomes.weight[rows].mean(dtype=float)


def information(outcomes: Outcomes, score: np.ndarray) -> float:
    """Fisher's, about the level: Σ p(1 − p), which for rare clicks is about their number."""
    return float(_in_clicks(outcomes) @ (score * (1 - score))) if outcomes.weight.any() else 0.0


def measure_level(outcomes: Outcomes, logits: np.ndarray, prior: Level) -> Level:
    """The belief after seeing some rows."""
    fitted = calibrate(outcomes, logits, prior, slope=1.0)
    return Level(fitted.intercept, 1 / (1 / prior.variance + information(outcomes, fitted(logits))))


def calibrate(outcomes: Outcomes, logits: np.ndarray, prior: Level, slope: float | None = None) -> Calibration:
    """Platt scaling by Newton's method. A `slope` that is given stays, and only the intercept is fitted."""
    if not outcomes.weight.any():
        return Calibration(intercept=prior.shift)
    weight = _in_clicks(outcomes)
    centre = float(np.average(logits, weights=weight))
    design = np.stack([logits - centre, np.ones(len(logits))], axis=1)
    precision = np.array([1e12 if slope else _SLOPE_PRIOR, 1 / prior.variance])
    start = np.array([slope or 1.0, centre + prior.shift])
    fitted = start.copy()
    for _ in range(50):
        score = expit(design @ fitted)
        gradient = design.T @ (weight * (outcomes.label - score)) - precision * (fitted - start)
        step = np.linalg.solve((design.T * (weight * score * (1 - score))) @ design + np.diag(precision), gradient)
        fitted += step / max(np.abs(step).max(), 1)
        if np.abs(step).max() < 1e-8:
            break
    if not slope and not _SLOPES[0] <= fitted[0] <= _SLOPES[1]:
        return calibrate(outcomes, logits, prior, float(np.clip(fitted[0], *_SLOPES)))
    return Calibration(float(fitted[0]), float(fitted[1] - fitted[0] * centre))
