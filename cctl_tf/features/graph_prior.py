"""A prior for a rare id's effect, from where it lies in the graph of who was shown what.

Items with one audience lie close together, and so do users who were shown the same items. The source's rows join
the graph wherever a shared id links them to the target's. The graph itself reads no label.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse

from cctl_tf.features.effects import evenly
from cctl_tf.features.target_encoding import EFFECT, POPULARITY, PRECISION, ROWS, Counter

_RANK = 16
_ITERATIONS = 5
_DAMPING = 5  # Added to each degree, so that small islands of rare ids do not take the leading directions.
_MOST_EDGES = 400_000  # of each domain
_APART = 2**31  # The ids of a column that is not shared are numbered from a multiple of this in each source.
_PRIOR = 4.0


class Places(NamedTuple):
    """Indexes of an id column, [ids], and their coordinates, [ids, rank], each of unit length."""

    indexes: np.ndarray
    coordinates: np.ndarray


def locate(edges: Sequence[tuple[np.ndarray, np.ndarray]], shared: tuple[bool, bool]) -> list[Places]:
    """The target's users and items, in the leading singular vectors of the graph's normalised adjacency.

    Of large logs it takes an even sample, and ids outside that get no place. A tiny graph gives none at all.

    Args:
        edges: Each domain's user and item indexes, the target's first.
        shared: Whether users are shared, and whether items are.
    """
    parts = []
    for domain, (users, items) in enumerate(edges if any(shared) else edges[:1]):
        sample = evenly(len(users), _MOST_EDGES)
        pairs = np.stack([users[sample], items[sample]], axis=1).astype(np.int64)
        parts.append(pairs[(pairs > 0).all(axis=1)] + domain * _APART * ~np.array(shared))
    nodes, ends, degrees = zip(
        *(np.unique(side, return_inverse=True, return_counts=True) for side in np.concatenate(parts).T), strict=True
    )
    if min(map(len, nodes)) <= _RANK:
        return []
    strength = np.prod([(degree[end] + _DAMPING) ** -0.5 for degree, end in zip(degrees, ends, strict=True)], axis=0)
    adjacency = scipy.sparse.csr_array((strength.astype(np.float32), ends))

    def orthonormal(basis: np.ndarray) -> np.ndarray:
        values, vectors = scipy.linalg.eigh((basis.T @ basis).astype(float))
        return basis @ (vectors / np.sqrt(np.maximum(values, 1e-6 * values[-1]))).astype(np.float32)

    items = np.random.default_rng(0).standard_normal((len(nodes[1]), _RANK), np.float32)
    for _ in range(_ITERATIONS):
        users = adjacency @ orthonormal(items)
        items = adjacency.T @ orthonormal(users)
    places = []
    for node, found in zip(nodes, (users, items), strict=True):
        own = found[node < _APART]
        places.append(Places(node[node < _APART], own / (np.linalg.norm(own, axis=1, keepdims=True) + 1e-20)))
    return places


def usual_effects(counter: Counter, number: int, places: Places) -> tuple[np.ndarray, np.ndarray]:
    """A ridge regression of effects on coordinates, beyond what counts and popularity explain.

    Returns the placed ids that have rows, and the effect that is usual at the place of each.
    """
    sums, prior = counter.sums[number], 1 / counter.estimates[number].variance
    counted = sums[ROWS][places.indexes] > 0
    at, coordinates = places.indexes[counted], places.coordinates[counted]
    rows, precision, effect, popularity = (sums[name][at] for name in (ROWS, PRECISION, EFFECT, POPULARITY))
    weight = precision * prior / (precision + prior)
    popularity = (popularity - counter.mean_popularity(number) * rows) / (rows + 2)
    known = np.stack([np.ones_like(rows), np.log1p(rows), popularity], axis=1)
    rest = coordinates - known @ _ridge(known, weight, weight[:, None] * coordinates, 1e-3)
    return at, rest @ _ridge(rest, weight, prior * effect, _PRIOR / counter.estimates[number].variance ** 0.5)


def _ridge(design: np.ndarray, weight: np.ndarray, weighted_values: np.ndarray, prior: float) -> np.ndarray:
    curvature = (design.T * weight) @ design + prior * np.eye(design.shape[1])
    return np.linalg.solve(curvature, design.T @ weighted_values).astype(np.float32)
