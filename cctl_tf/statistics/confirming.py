"""Checking on validation rows what the training rows suggest.

Training rows can mislead: those of one request are alike, and the past differs from the future. So a term that they
call for is dropped if the validation rows speak against it. It need not be proven there, as they may be few.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from cctl_tf.statistics import additive, logistic
from cctl_tf.statistics.logistic import Observations
from cctl_tf.statistics.rows import Rows

_LEAST_SHARE = 0.5  # A term that holds by less than half raises the loss, unless the model learns to shrink it.
_DOUBT = 1.0  # The standard errors by which a term may fall short of that


class Baseline(NamedTuple):
    """A sample of training rows and the validation rows, with the logits of the sample's additive model as offsets."""

    training: Observations
    valid: Observations

    @classmethod
    def fit(cls, categories: Mapping[str, int], sample: Rows, valid: Rows, label: int) -> "Baseline":
        both = Rows.concatenate([sample, valid])
        observations = both.observations(label)
        is_training = np.arange(len(both)) < len(sample)
        fitted_to = observations._replace(weight=observations.weight * is_training)
        observations = observations.with_offset(additive.fit(both.codes(categories), fitted_to, sweeps=2).logits)
        return cls(observations.take(is_training), observations.take(~is_training))


def score_test(term: np.ndarray, rows: Observations) -> tuple[float, float]:
    """The z-score of adding a term, [rows], to the logits; and its expectation if the term's coefficient is 1."""
    gradient, hessian = logistic.derivatives(rows, rows.offset)
    centred = term - term @ hessian / (hessian.sum() + 1e-9)  # Calibration will set the level.
    root_information = float(np.sqrt(centred**2 @ hessian + 1e-9))
    return float(centred @ gradient) / root_information, root_information


def holds(term: np.ndarray, valid: Observations) -> bool:
    """Whether a term of the logit, [rows], that was fitted to training rows may well hold in the validation rows."""
    z, expected_z = score_test(term, valid)
    return z + _DOUBT >= _LEAST_SHARE * expected_z
