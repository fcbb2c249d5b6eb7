"""From logits to click probabilities of the target."""

import dataclasses

import numpy as np
from scipy.special import expit

from cctl_tf.evaluation.metrics import Outcomes

# Precisions (1 / variance) of the normal prior on the slope.
_SLOPE_PRECISION = 100.0  # A trained model's slope is within about 0.1 of 1, until many clicks say otherwise.
_FIXED_SLOPE_PRECISION = 1e12  # So high that a slope that was given does not move.
# A fitted slope is kept within these. It must stay positive, or the ranking would be lost.
_LEAST_SLOPE = 0.25
_MOST_SLOPE = 4.0
_MOST_NEWTON_STEPS = 50  # Newton's method needs a few near the optimum. The rest allow for capped steps from afar.
_LARGEST_NEWTON_STEP = 1  # Far from the optimum the Hessian is nearly zero, and a full step would overshoot.
_CONVERGED_STEP = 1e-8  # Below what float32 logits can show.


@dataclasses.dataclass(frozen=True)
class Calibration:
    """`score = sigmoid(slope · logit + intercept)`. The slope is positive, so the ranking stays."""

    slope: float = 1.0
    intercept: float = 0.0

    def __call__(self, logits: np.ndarray) -> np.ndarray:
        return expit(self.slope * logits.astype(float) + self.intercept)


@dataclasses.dataclass(frozen=True)
class Level:
    """A normal distribution over the shift which, added to all logits, makes the mean score equal the click rate.

    The default is so wide that it says next to nothing.
    """

    shift: float = 0.0
    variance: float = 1e3


def _scaled_weights(outcomes: Outcomes) -> np.ndarray:
    """Returns the weights, scaled to a mean of 1 over the rarer class, whose rows hold nearly all the information."""
    has_weight = outcomes.weight > 0
    clicks_are_rarer = np.average(outcomes.label, weights=outcomes.weight) < 0.5
    is_rare = has_weight & (outcomes.label == clicks_are_rarer)
    reference_rows = is_rare if is_rare.any() else has_weight
    return outcomes.weight / outcomes.weight[reference_rows].mean(dtype=float)


def information(outcomes: Outcomes, score: np.ndarray) -> float:
    """Returns the Fisher information about the shift, `Σ w p (1 − p)`. For rare clicks it is about their number."""
    if not outcomes.weight.any():
        return 0.0
    return float(_scaled_weights(outcomes) @ (score * (1 - score)))


def measure_level(outcomes: Outcomes, logits: np.ndarray, prior: Level) -> Level:
    """Returns the posterior of the shift, by Laplace's approximation: the mode, and 1 / the curvature there."""
    calibration = calibrate(outcomes, logits, prior, slope=1.0)
    precision = 1 / prior.variance + information(outcomes, calibration(logits))
    return Level(calibration.intercept, 1 / precision)


def calibrate(outcomes: Outcomes, logits: np.ndarray, prior: Level, slope: float | None = None) -> Calibration:
    """Fits Platt scaling: a logistic regression of the labels on the logits, [rows], with normal priors.

    Args:
        prior: The prior on the shift at the mean logit. That on the slope is centred on 1.
        slope: If it is given, it stays, and only the intercept is fitted.
    """
    if not outcomes.weight.any():
        return Calibration(intercept=prior.shift)
    weight = _scaled_weights(outcomes)
    # With centred logits the two coefficients are the slope, and the calibrated logit at the mean logit.
    mean_logit = float(np.average(logits, weights=weight))
    design = np.stack([logits - mean_logit, np.ones(len(logits))], axis=1)
    prior_mean = np.array([slope or 1.0, mean_logit + prior.shift])
    prior_precision = np.array([_FIXED_SLOPE_PRECISION if slope else _SLOPE_PRECISION, 1 / prior.variance])
    fitted_slope, logit_at_mean = _fit_logistic(design, outcomes.label, weight, prior_mean, prior_precision)
    if not slope and not _LEAST_SLOPE <= fitted_slope <= _MOST_SLOPE:
        return calibrate(outcomes, logits, prior, float(np.clip(fitted_slope, _LEAST_SLOPE, _MOST_SLOPE)))
    return Calibration(float(fitted_slope), float(logit_at_mean - fitted_slope * mean_logit))


def _fit_logistic(
    design: np.ndarray, label: np.ndarray, weight: np.ndarray, prior_mean: np.ndarray, prior_precision: np.ndarray
) -> np.ndarray:
    """Returns the posterior mode of a logistic regression on `design`, [rows, coefficients], by Newton's method."""
    coefficients = prior_mean.copy()
    for _ in range(_MOST_NEWTON_STEPS):
        score = expit(design @ coefficients)
        gradient = design.T @ (weight * (label - score)) - prior_precision * (coefficients - prior_mean)
        negative_hessian = (design.T * (weight * score * (1 - score))) @ design + np.diag(prior_precision)
        step = np.linalg.solve(negative_hessian, gradient)
        step_size = np.abs(step).max()
        coefficients += step / max(step_size / _LARGEST_NEWTON_STEP, 1)
        if step_size < _CONVERGED_STEP:
            break
    return coefficients
