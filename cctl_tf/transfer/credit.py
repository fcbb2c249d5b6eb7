"""Per-row credit: how far a source row's label agrees with what the target's rows say about its shared columns."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from cctl_tf.dataset import categories
from cctl_tf.dataset.categories import Rows
from cctl_tf.dataset.manifest import Manifest
from cctl_tf.features import effects
from cctl_tf.features.effects import Observations
from cctl_tf.spec import SOURCE, TARGET

_SAMPLE_ROWS = 500_000
_SHARPENED_COLUMNS = 4


@dataclasses.dataclass(frozen=True)
class Reference:
    """An additive model of the target alone.

    Attributes:
        effects: For each column that the source shares, the effect of each category.
        residuals: For those columns, each category's `standardised` residuals. They are not stored.
    """

    effects: dict[str, np.ndarray]
    residuals: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @classmethod
    def fit(cls, manifest: Manifest, target: Rows) -> "Reference":
        sizes, sample = categories.sizes(manifest, TARGET), target.sample(_SAMPLE_ROWS)
        columns, found = sample.compact(sizes), {}
        for name, effect in effects.fit(columns, sample.observations())[0].items():
            feature = manifest.columns[TARGET][name]
            if manifest.columns[SOURCE].get(name) and (feature.shared or feature.is_dense):
                found[name] = np.zeros(sizes[name], np.float32)
                found[name][columns[name].values] = effect
        slope, curvature = effects.residuals(rows := sample.observations(), rows.offset)
        return cls(found, {name: standardised(sample.columns[name], sizes[name], slope, curvature) for name in found})

    def logits(self, columns: Mapping[str, np.ndarray], rows: int) -> np.ndarray:
        """Of source rows, given by their categories: [rows], up to a constant."""
        return sum((effect[columns[name]] for name, effect in self.effects.items()), np.zeros(rows, np.float32))


def sharpened(
    reference: Reference, target: Rows, columns: Mapping[str, np.ndarray], source: Observations, second: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The reference logits of source rows, [rows], plus the source's own effects: a small target knows little of ids.

    Each half of the source's rows reads the effects of the other half. The first result takes them as far as they
    hold in the target. The second takes them in full, the way up that the target says, and so also shows which
    parts of a source disagree with the rest.

    Args:
        columns, source: The source rows' categories, and their labels and weights.
        second: Which rows are in the second half.
    """
    logits, names = (
        reference.logits(columns, len(second)),
        sorted(reference.effects, key=lambda n: -len(reference.effects[n])),
    )
    sizes, target = (
        {name: len(reference.effects[name]) for name in names[:_SHARPENED_COLUMNS]},
        target.sample(_SAMPLE_ROWS),
    )
    theirs = np.zeros((len(second), len(sizes)), np.float32)
    ours = np.zeros((len(target), len(sizes)), np.float32)
    for half in (second, ~second):
        compact = {name: effects.compact(columns[name][half], size) for name, size in sizes.items()}
        for place, (name, found) in enumerate(effects.fit(compact, source.take(half), sweeps=2)[0].items()):
            effect = np.zeros(sizes[name], np.float32)
            effect[compact[name].values] = found
            theirs[~half, place] = effect[columns[name][~half]]
            ours[:, place] += effect[target.columns[name]] / 2
    each, together = (effects.multiples(one, target.observations(), 0, 2) for one in (ours, ours.sum(axis=1)[:, None]))
    return logits + theirs @ each.astype(np.float32), logits + theirs.sum(axis=1) * np.float32(np.sign(together[0]))


def standardised(categories: np.ndarray, size: int, slope: np.ndarray, curvature: np.ndarray) -> np.ndarray:
    """From rows' residuals, [rows], to each category's sum in about standard errors, [size]."""
    found = np.bincount(categories, slope, size) / np.sqrt(np.bincount(categories, curvature, size) + 5)
    found[0] = 0
    return found.astype(np.float32)


def credit(logits: np.ndarray, label: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """`(y − ȳ)(z − z̄)` for the reference logits z, over its root mean square. All are [rows].

    That is the slope of the row's log likelihood towards the target's model. Credits themselves are never centred,
    or a wholly bad source could not be rejected.
    """
    if not weight.any():
        return np.zeros_like(logits)
    found = (label - np.average(label, weights=weight)) * (logits - np.average(logits, weights=weight))
    return (found / (np.sqrt(np.average(found**2, weights=weight)) + 1e-9)).astype(np.float32)
