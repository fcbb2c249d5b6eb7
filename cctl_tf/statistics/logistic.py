"""The pieces of logistic regression.

For a row with label y, weight w and predicted probability p, the log likelihood has the *gradient* w·(y − p) with
respect to the logit. Its second derivative, negated, is the *Hessian* w·p·(1 − p). A Newton step is their ratio.
"""

from typing import NamedTuple

import numpy as np

_LEAST_RATE = 1e-6  # Keeps log-odds finite
_NEWTON_STEPS = 5  # Logistic regressions of a few weights have converged by then.
_CENTRING_STEPS = 3
_MOST_SHIFT = 2.0  # In one centring step. Newton's method overshoots where the predictions are far off.
_INTERCEPT_PRECISION = 1e-3  # Next to no prior, but it keeps the Hessian invertible.


class Observations(NamedTuple):
    """Labels, weights, and the logits that a model's terms add to. Each is float32, [rows]."""

    label: np.ndarray
    weight: np.ndarray
    offset: np.ndarray

    def take(self, rows: np.ndarray) -> "Observations":
        return Observations(self.label[rows], self.weight[rows], self.offset[rows])

    def with_offset(self, offset: np.ndarray) -> "Observations":
        return self._replace(offset=offset)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    """Several times as fast as SciPy's `expit`, and less exact near 0, which sums of gradients can bear."""
    return 0.5 + 0.5 * np.tanh(0.5 * logits)


def log_odds(rate: float) -> float:
    rate = min(max(rate, _LEAST_RATE), 1 - _LEAST_RATE)
    return float(np.log(rate / (1 - rate)))


def smoothed_rate(clicks: float, rows: float) -> float:
    """The click rate under Jeffreys' prior, which is never 0 or 1."""
    return (clicks + 0.5) / (rows + 1)


def derivatives(rows: Observations, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's gradient and Hessian at these logits, each [rows]."""
    probability = sigmoid(logits)
    gradient = rows.weight * (rows.label - probability)
    hessian = rows.weight * probability * (1 - probability)
    return gradient, hessian


def centred_losses(label: np.ndarray, weight: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """Each row's log loss, [rows], after the best shift of all logits, since calibration will make that shift."""
    shifted = logits.astype(float)
    for _ in range(_CENTRING_STEPS):
        gradient, hessian = derivatives(Observations(label, weight, shifted), shifted)
        shifted += np.clip(gradient.sum() / (hessian.sum() + 1e-9), -_MOST_SHIFT, _MOST_SHIFT)
    return np.logaddexp(0, shifted) - label * shifted


def regress(inputs: np.ndarray, rows: Observations, prior_mean: float, prior_precision: float) -> np.ndarray:
    """The coefficients, [n], of a logistic regression on `inputs`, [rows, n], by Newton's method.

    Each coefficient has the prior N(prior_mean, 1 / prior_precision). An intercept is fitted too, and not returned.
    """
    count = inputs.shape[1]
    design = np.column_stack([inputs, np.ones(len(inputs), np.float32)])
    means = np.append(np.full(count, prior_mean), 0)
    precisions = np.append(np.full(count, prior_precision), _INTERCEPT_PRECISION)
    coefficients = np.zeros(count + 1)
    for _ in range(_NEWTON_STEPS):
        gradient, hessian = derivatives(rows, rows.offset + design @ coefficients.astype(np.float32))
        total_hessian = (design.T * hessian) @ design + np.diag(precisions)
        total_gradient = design.T @ gradient - precisions * (coefficients - means)
        step = np.linalg.solve(total_hessian, total_gradient)
        coefficients += step / max(np.abs(step).max(), 1)  # No coefficient moves by more than 1 in a step.
    return coefficients[:-1]
