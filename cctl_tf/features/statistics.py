"""Out-of-fold statistics of each id, which the tower reads as dense inputs.

Every statistic is worked out once from all training rows (view 0, for held-out rows and serving) and once without
each fold (view 1 + fold, for that fold's own rows). Nothing in a view depends on a label of its fold. Where rows
have times the folds are spans of time, and a view counts later folds for less, as serving will have none.

For an id with n rows, in a domain whose click rate is ȳ:

    lift        Σ(y − ȳ) / (n·ȳ(1 − ȳ) + 1), about its log-odds against the domain's
    count       log(1 + n)
    effect      its term in the logistic model `logit = μ + effect(user) + effect(item)`, which unlike the lift does
                not credit a user with the appeal of the items they happened to see
    popularity  the mean log count of its partners: a user's items, an item's users
    company     the mean effect of its partners
    kin         the effect that is usual at its place in `data.graph`, fading as its own rows grow

The last four are for the user id and the item id only, and kin for the target's. The target's effects start from a
multiple of the source's, and lean towards their kin.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
import tensorflow as tf

from cctl_tf.dataset.manifest import Manifest
from cctl_tf.dataset.records import Batch
from cctl_tf.features.graph_prior import Places

FEATURES = ("lift", "count", "effect", "popularity", "company", "kin")
# What a warm start carries on, for each id.
SUMS = ("rows", "clicks", "effect", "precision", "popularity", "company", "kin")
_LATER_WEIGHT = 0.3
_SWEEPS = 3
_EFFECT_PRIOR = 1.0
_BORROWED_PRIOR = 2.0  # On the part of a target's effect that the source's does not explain.
_KIN_PRIOR = 4.0

# Yields chunks of ids [rows, cells], labels [rows, 1] and each row's weight in each view [rows, views].
_Viewed = Callable[[], Iterable[tuple[np.ndarray, np.ndarray, tf.Tensor]]]


@dataclasses.dataclass
class Tally:
    """A field's sums, each [ids, views].

    Attributes:
        cell: Its column in the records' ids.
        carried: [ids, len(SUMS)], the part of the sums that earlier logs gave.
        borrowed: The part of its effect that comes from the source's.
        prior: The L2 on the rest of its effect.
    """

    cell: int
    carried: np.ndarray
    rows: np.ndarray
    clicks: np.ndarray
    effect: np.ndarray
    precision: np.ndarray
    popularity: np.ndarray
    company: np.ndarray
    kin: np.ndarray
    prior: float
    borrowed: np.ndarray | float = 0.0

    def features(self) -> np.ndarray:
        """[views, ids, len(FEATURES)], each scaled to lie roughly within ±2."""
        rate = self.mean(self.clicks)
        kin = self.kin / (self.rows + 1e-9) * self.prior / (self.precision + self.prior)
        found = (
            np.arcsinh((self.clicks - rate * self.rows) / (self.rows * rate * (1 - rate) + 1)),
            np.log1p(self.rows) / 4,
            self.effect + self.borrowed + kin,
            (self.popularity - self.mean(self.popularity) * self.rows) / (self.rows + 2) / 2,
            2 * self.company / (self.rows + 2),
            2.5 * kin,
        )
        stacked = np.stack([feature.T for feature in found], axis=-1)
        stacked[:, 0] = 0  # Missing ids have nothing in common with the unknown ones that share their index.
        return stacked

    def mean(self, total: np.ndarray) -> np.ndarray:
        """Over all rows of each view. A half is added, so that a rate is never 0 or 1."""
        return ((total.sum(axis=0, dtype=float) + 0.5) / (self.rows.sum(axis=0, dtype=float) + 1)).astype(np.float32)

    def sums(self) -> np.ndarray:
        return np.stack([getattr(self, name)[:, 0] for name in SUMS], axis=1)

    def before(self, name: str) -> np.ndarray:
        return self.carried[:, SUMS.index(name), None]


def fold_of(position: np.ndarray, folds: int) -> np.ndarray:
    return (position * np.float32(folds)).astype(np.int32)


def tally(
    manifest: Manifest,
    domain: str,
    sizes: Mapping[str, int],
    shards: Callable[[], Iterable[Batch]],
    folds: int,
    carried: Mapping[str, np.ndarray],
    source: Mapping[str, Tally],
    places: Mapping[str, Places],
) -> dict[str, Tally]:
    """Tallies a domain's training rows in a few passes.

    Args:
        sizes: The fields to tally, and the indexes that each has.
        shards: Yields the rows, each time it is called.
        carried: The `Tally.sums` of earlier logs, for the fields that have them.
        source: For the target, the source's tallies of shared fields.
        places: For the target, its ids' places in the graph.
    """
    later = np.tri(folds, k=-1)
    views = np.concatenate(
        [np.ones((folds, 1)), later.T + later * (_LATER_WEIGHT if manifest.timed else 1)],
        axis=1,
    )
    views = views.astype(np.float32)  # The weight of each fold's rows in each view.
    cells = {name: manifest.columns[domain].cells(name)[0] for name in sizes}
    counts = {name: np.zeros((2, size * folds)) for name, size in sizes.items()}
    for batch in shards():
        fold, weight = fold_of(batch["position"], folds), batch["weight"].astype(float)
        for name, cell in cells.items():
            place = batch["ids"][:, cell].astype(int) * folds + fold
            np.add.at(counts[name][0], place, weight)
            np.add.at(counts[name][1], place, weight * batch["label"])
    tallies = {}
    for name, size in sizes.items():
        before = carried.get(name, np.zeros((size, len(SUMS)), np.float32))
        sums = [np.repeat(column[:, None], folds + 1, axis=1) for column in before.T]
        tallies[name] = Tally(cells[name], before, **dict(zip(SUMS, sums, strict=True)), prior=_EFFECT_PRIOR)
        for total, count in zip(sums, counts.pop(name), strict=False):
            total += count.reshape(size, folds).astype(np.float32) @ views

    def viewed() -> Iterator[tuple[np.ndarray, np.ndarray, tf.Tensor]]:
        for batch in shards():
            weights = tf.gather(views, fold_of(batch["position"], folds)) * batch["weight"][:, None]
            yield batch["ids"], batch["label"][:, None], weights

    if named := [name for name in reversed(manifest.columns[domain].id_names.values()) if name in tallies]:
        pair = [tallies[name] for name in named]
        with tf.device("CPU"):
            _fit_effects(pair, [source[name].effect if name in source else None for name in named], viewed)
            if len(pair) == 2:
                _sum_partners(pair, viewed)
    for name, placed in places.items():
        _fit_kin(tallies[name], placed)
    return tallies


def _add(totals: list[np.ndarray], index: np.ndarray, values: list[tf.Tensor]) -> None:
    ids, places = tf.unique(index)
    for total, value in zip(totals, values, strict=True):
        total[ids.numpy()] += tf.math.unsorted_segment_sum(value, places, len(ids)).numpy()


def _fit_effects(pair: list[Tally], lent: list[np.ndarray | None], viewed: _Viewed) -> None:
    """Newton steps on one id column at a time, in all views at once."""
    rate = pair[0].mean(pair[0].clicks)
    base = np.log(rate / (1 - rate))
    for one, effect in zip(pair, lent, strict=True):
        if effect is not None:
            # How far the source's effects hold in the target: one Newton step from not at all.
            agreement = np.sum((one.clicks - rate * one.rows) * effect, axis=0, dtype=float)
            spread = rate * (1 - rate) * np.sum(one.rows * effect**2, axis=0, dtype=float)
            one.borrowed = (agreement / (spread + 10)).astype(np.float32) * effect
            one.prior = _BORROWED_PRIOR
    for _ in range(_SWEEPS):
        for one in pair:
            totals = [tf.constant(other.effect + other.borrowed) for other in pair]
            slope, curvature = np.zeros_like(one.effect), np.zeros_like(one.effect)
            for ids, label, weights in viewed():
                terms = [tf.gather(total, ids[:, other.cell]) for other, total in zip(pair, totals, strict=True)]
                score = tf.sigmoid(tf.add_n(terms) + base)
                _add([slope, curvature], ids[:, one.cell], [weights * (label - score), weights * score * (1 - score)])
            prior = one.before("precision") + one.prior
            step = (slope - prior * (one.effect - one.before("effect"))) / (curvature + prior)
            one.effect += np.clip(step, -1, 1)
            one.effect[0] = 0
            one.precision = one.before("precision") + curvature


def _sum_partners(pair: list[Tally], viewed: _Viewed) -> None:
    traits = [(tf.math.log1p(one.rows), tf.constant(one.effect + one.borrowed)) for one in pair]
    for ids, _, weights in viewed():
        for one, other, theirs in zip(pair, pair[::-1], traits[::-1], strict=True):
            values = [weights * tf.gather(trait, ids[:, other.cell]) for trait in theirs]
            _add([one.popularity, one.company], ids[:, one.cell], values)


def _fit_kin(one: Tally, places: Places) -> None:
    """A ridge regression of effects on coordinates in each view, beyond what counts and popularity explain."""
    inside = places.indexes < len(one.rows)
    at, coordinates = places.indexes[inside], places.coordinates[inside]
    for view, popular in enumerate(one.mean(one.popularity)):
        rows, precision, effect, popularity = (
            total[at, view] for total in (one.rows, one.precision, one.effect, one.popularity)
        )
        weight = precision * one.prior / (precision + one.prior)
        known = np.stack([np.ones_like(rows), np.log1p(rows), (popularity - popular * rows) / (rows + 2)], axis=1)
        rest = coordinates - known @ _ridge(known, weight, weight[:, None] * coordinates, 1e-3)
        usual = rest @ _ridge(rest, weight, one.prior * effect * (rows > 0), _KIN_PRIOR)
        one.kin[at, view] += (rows - one.before("rows")[at, 0]) * usual


def _ridge(design: np.ndarray, weight: np.ndarray, weighted_values: np.ndarray, prior: float) -> np.ndarray:
    curvature = (design.T * weight) @ design + prior * np.eye(design.shape[1])
    return np.linalg.solve(curvature, design.T @ weighted_values).astype(np.float32)
