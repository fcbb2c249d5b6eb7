"""Reference logits for source rows, and each row's *credit*: how far its label agrees with its reference logit."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cctl_tf.statistics import additive, confirming, logistic
from cctl_tf.statistics.additive import Codes
from cctl_tf.statistics.base import Statistic
from cctl_tf.statistics.folds import Folds
from cctl_tf.statistics.logistic import Observations
from cctl_tf.statistics.rows import Rows
from cctl_tf.statistics.schema import Schema

_SAMPLE_ROWS = 500_000  # More would cost time, and hardly sharpen a test of whole segments.
_SHARPENED_COLUMNS = 4  # Those with the most values, of which a small target knows least
_MULTIPLE_PRECISION = 2.0  # A weak prior around 0, so that the target's rows say whether a source is inverted
_DIRECTION_Z = 2.0  # Standard errors at which the target shows which way up the source's own effects hold in it
_RESIDUAL_DAMPING = 5  # Added to a category's Hessian, so that one rare click is not many standard errors
# For `pair_terms`:
_PAIR_ROWS = 2_000_000  # The first of each domain, which bounds its time
_PAIR_FOLDS = 3
REGRESSED_ROWS = 50_000
_PAIR_PRECISION = 300.0  # On the coefficients of standardised inputs, which are seldom over 0.1
_LEAST_DEVIATION = 1e-3
_MOST_Z = 3.0  # A source's inputs may lie far outside the target's, where the regression says nothing.


def _scatter(effects: np.ndarray, column: Codes, size: int) -> np.ndarray:
    """From the effects of the values that occur to those of all `size` categories."""
    by_category = np.zeros(size, np.float32)
    by_category[column.values] = effects
    return by_category


@dataclasses.dataclass(frozen=True)
class TargetModel:
    """An additive model of the target alone.

    Attributes:
        effects: For each column that the sources share, the effect of each category.
        residuals: For those columns, each category's `standardised_residuals` about the click rate. Not stored.
    """

    effects: dict[str, np.ndarray]
    residuals: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @classmethod
    def fit(cls, schema: Schema, target: Rows) -> "TargetModel":
        categories = schema.target.categories
        sample = target.sample(_SAMPLE_ROWS)
        observations = sample.observations()
        columns = sample.codes(categories)
        model = additive.fit(columns, observations)
        gradient, hessian = logistic.derivatives(observations, observations.offset)
        effects = {}
        residuals = {}
        for name, size in categories.items():
            if schema.target.fields[name].shared:
                effects[name] = _scatter(model.effects[name], columns[name], size)
                residuals[name] = standardised_residuals(sample.columns[name], size, gradient, hessian)
        return cls(effects, residuals)

    def logits(self, columns: Mapping[str, np.ndarray], rows: int) -> np.ndarray:
        """From source rows' categories to their reference logits, [rows], up to a constant."""
        return sum((effect[columns[name]] for name, effect in self.effects.items()), np.zeros(rows, np.float32))


class Sharpened(NamedTuple):
    """Reference logits of source rows, [rows], with the source's own effects added.

    Attributes:
        by_target: With each column's effects taken as far as they hold in the target.
        by_source: With all taken in full, and upside down if the target shows that. This also shows parts of a source
            that disagree with the rest of it.
        has_direction: Whether the target shows either way up beyond chance.
    """

    by_target: np.ndarray
    by_source: np.ndarray
    has_direction: bool


def sharpen(
    model: TargetModel, target: Rows, columns: Mapping[str, np.ndarray], source: Observations, is_second: np.ndarray
) -> Sharpened:
    """Adds the source's own effects to the reference logits, since a small target knows little of single ids.

    Each half of the source's rows reads the effects of the other half, so no row reads its own label.

    Args:
        columns, source: The source rows' categories, and their labels and weights.
        is_second: Which of them are in the second half.
    """
    names = sorted(model.effects, key=lambda name: -len(model.effects[name]))[:_SHARPENED_COLUMNS]
    sizes = {name: len(model.effects[name]) for name in names}
    target = target.sample(_SAMPLE_ROWS)
    source_inputs = np.zeros((len(is_second), len(names)), np.float32)
    target_inputs = np.zeros((len(target), len(names)), np.float32)
    for half in (is_second, ~is_second):
        codes = {name: Codes.of(columns[name][half], size) for name, size in sizes.items()}
        effects = additive.fit(codes, source.take(half), sweeps=2).effects
        for index, name in enumerate(names):
            effect = _scatter(effects[name], codes[name], sizes[name])
            source_inputs[~half, index] = effect[columns[name][~half]]
            target_inputs[:, index] += effect[target.columns[name]] / 2

    observations = target.observations()
    multiples = logistic.regress(target_inputs, observations, 0, _MULTIPLE_PRECISION)
    z, _ = confirming.score_test(target_inputs.sum(axis=1), observations)
    logits = model.logits(columns, len(is_second))
    return Sharpened(
        by_target=logits + source_inputs @ multiples.astype(np.float32),
        by_source=logits + source_inputs.sum(axis=1) * (-1 if z < -_DIRECTION_Z else 1),
        has_direction=abs(z) > _DIRECTION_Z,
    )


def pair_terms(statistics: Sequence[Statistic], logs: Sequence[Rows], first: Sequence[int]) -> np.ndarray:
    """What some statistics add to the reference logits of the `first` rows of each source, [rows].

    All rows read them out of fold, and a regression on the target's rows says what they are worth.
    """
    logs = [rows.take(slice(_PAIR_ROWS)) for rows in logs]
    target = logs[0].take(slice(REGRESSED_ROWS))
    outputs = [statistic.fit_transform(logs, Folds(_PAIR_FOLDS), [len(target), *first])[1] for statistic in statistics]
    target_inputs, *source_inputs = (
        np.concatenate([by_domain[domain][:] for by_domain in outputs], axis=1) for domain in range(len(logs))
    )
    return regressed_terms(target_inputs, target, np.concatenate(source_inputs))


def regressed_terms(target_inputs: np.ndarray, target: Rows, source_inputs: np.ndarray) -> np.ndarray:
    """Regresses the target's labels on its inputs, [rows, n], and applies the result to source rows' inputs."""
    means = target_inputs.mean(axis=0, dtype=np.float32)
    deviations = target_inputs.std(axis=0, dtype=np.float32) + _LEAST_DEVIATION
    coefficients = logistic.regress((target_inputs - means) / deviations, target.observations(), 0, _PAIR_PRECISION)
    terms = np.clip((source_inputs - means) / deviations, -_MOST_Z, _MOST_Z) @ coefficients
    return terms.astype(np.float32)


def standardised_residuals(categories: np.ndarray, size: int, gradient: np.ndarray, hessian: np.ndarray) -> np.ndarray:
    """From rows' derivatives, [rows], to each category's G / √H, which is about a z-score, [size]."""
    summed_hessian = np.bincount(categories, hessian, size)
    z = np.bincount(categories, gradient, size) / np.sqrt(summed_hessian + _RESIDUAL_DAMPING)
    z[0] = 0  # Missing values
    return z.astype(np.float32)


def credit(logits: np.ndarray, label: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """`(y − ȳ)(z − z̄)` for the reference logits z, over its root mean square. All are [rows].

    That is the gradient of the row's log likelihood in the direction of the target's model. Credits themselves are
    never centred, or a wholly bad source could not be rejected.
    """
    if not weight.any():
        return np.zeros_like(logits)
    products = (label - np.average(label, weights=weight)) * (logits - np.average(logits, weights=weight))
    return (products / (np.sqrt(np.average(products**2, weights=weight)) + 1e-9)).astype(np.float32)
