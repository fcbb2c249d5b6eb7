"""A prior for a rare id's effect, from where it lies in the graph of who was shown what.

Items with one audience lie close together in the graph's spectral embedding, and so do users who were shown the same
items. A source's rows join the graph wherever a shared id links them to the target's. The graph reads no label.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse

from cctl_tf.statistics import svd
from cctl_tf.statistics.arrays import evenly
from cctl_tf.statistics.encodings.sums import EFFECT, HESSIAN, ROWS, Sums

_RANK = 16  # The ridge regression has so many inputs, which a few hundred ids can fit.
_ITERATIONS = 5
_DAMPING = 5  # Added to each degree, so that small islands of rare ids do not take the leading directions.
MOST_EDGES = 400_000  # Of each domain. They keep the SVD to a fraction of a second.
_DOMAIN_STRIDE = 2**31  # The ids of a column that is not shared are numbered from a multiple of this in each source.
_RIDGE = 4.0  # Over the standard deviation of the effects, so that larger effects allow larger coefficients
_NO_RIDGE = 1e-3  # It only keeps a matrix invertible.


class Embedding(NamedTuple):
    """Indexes of an id column, [ids], and their coordinates, [ids, rank], each of unit length."""

    indexes: np.ndarray
    coordinates: np.ndarray


def embed(edges: Sequence[tuple[np.ndarray, np.ndarray]], shared: tuple[bool, bool]) -> list[Embedding]:
    """The target's users and its items, in the leading singular vectors of the normalised adjacency D^-½ A D^-½.

    Of large logs it takes an even sample, and ids outside that get no coordinates. A tiny graph gives none at all.

    Args:
        edges: Each domain's user and item indexes, the target's first.
        shared: Whether users are shared, and whether items are.
    """
    parts = []
    for domain, (users, items) in enumerate(edges if any(shared) else edges[:1]):
        sample = evenly(len(users), MOST_EDGES)
        pairs = np.stack([users[sample], items[sample]], axis=1).astype(np.int64)
        parts.append(pairs[(pairs > 0).all(axis=1)] + domain * _DOMAIN_STRIDE * ~np.array(shared))
    users, items = np.concatenate(parts).T
    user_nodes, user_of_edge, user_degree = np.unique(users, return_inverse=True, return_counts=True)
    item_nodes, item_of_edge, item_degree = np.unique(items, return_inverse=True, return_counts=True)
    if min(len(user_nodes), len(item_nodes)) <= _RANK:
        return []
    strength = (user_degree[user_of_edge] + _DAMPING) ** -0.5 * (item_degree[item_of_edge] + _DAMPING) ** -0.5
    adjacency = scipy.sparse.csr_array((strength.astype(np.float32), (user_of_edge, item_of_edge)))
    user_vectors, item_vectors = svd.leading_subspaces(adjacency, _RANK, _ITERATIONS)
    return [_of_target(user_nodes, user_vectors), _of_target(item_nodes, item_vectors)]


def _of_target(nodes: np.ndarray, vectors: np.ndarray) -> Embedding:
    in_target = nodes < _DOMAIN_STRIDE
    vectors = vectors[in_target]
    return Embedding(nodes[in_target], vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-20))


def usual_effects(sums: Sums, number: int, embedding: Embedding) -> tuple[np.ndarray, np.ndarray]:
    """A ridge regression of an id column's effects on its coordinates, beyond what count and popularity explain.

    Returns:
        The indexes that have both coordinates and rows, and the effect that the regression gives each.
    """
    table = sums.tables[number]
    variance = sums.priors[number].variance
    precision = 1 / variance
    has_rows = table[ROWS][embedding.indexes] > 0
    indexes = embedding.indexes[has_rows]
    coordinates = embedding.coordinates[has_rows]
    rows = table[ROWS][indexes]
    hessian = table[HESSIAN][indexes]

    # An id's unshrunk estimate has the variance v + 1/H. Its inverse is the id's weight, and the two multiplied
    # come to the shrunk effect over v.
    weight = hessian * precision / (hessian + precision)
    weighted_estimates = precision * table[EFFECT][indexes]
    controls = np.stack([np.ones_like(rows), np.log1p(rows), sums.popularity(number, indexes)], axis=1)
    inputs = coordinates - controls @ _ridge(controls, weight, weight[:, None] * coordinates, _NO_RIDGE)
    return indexes, inputs @ _ridge(inputs, weight, weighted_estimates, _RIDGE / variance**0.5)


def _ridge(design: np.ndarray, weight: np.ndarray, weighted_values: np.ndarray, penalty: float) -> np.ndarray:
    """(XᵀWX + penalty·I)⁻¹ Xᵀ(Wy)"""
    normal_matrix = (design.T * weight) @ design + penalty * np.eye(design.shape[1])
    return np.linalg.solve(normal_matrix, design.T @ weighted_values).astype(np.float32)
