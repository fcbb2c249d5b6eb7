"""Where each user and item lies in the graph of who was shown what. No label is read.

Items with one audience lie close together, and so do users who were shown the same items. The source's rows join
the graph wherever a shared id links them to the target's.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse

from cctl_tf.dataset.prepared import Prepared
from cctl_tf.spec import TARGET

_RANK = 16
_ITERATIONS = 5
_DAMPING = 5  # Added to each degree, so that small islands of rare ids do not take the leading directions.
_MOST_EDGES = 1_000_000  # of each domain
_SOURCE_ONLY = 2**31  # Ids of a column that is not shared are numbered from here in the source.


class Places(NamedTuple):
    """Indexes of an id column, [ids], and their coordinates, [ids, rank], each of unit length."""

    indexes: np.ndarray
    coordinates: np.ndarray


def locate(data: Prepared, domains: Sequence[str]) -> dict[str, Places]:
    """The target's user and item ids, in the leading singular vectors of the graph's normalised adjacency.

    Of large logs it takes an even sample, and ids outside the sample get no place.
    """
    manifest = data.manifest
    keys = {d: [f.vocabulary for f in manifest.columns[d].ids.values()] for d in domains}
    if len(keys[TARGET]) < 2:
        return {}
    edges = []
    for domain, own in keys.items():
        apart = [ours != theirs for ours, theirs in zip(keys[TARGET], own, strict=False)]
        if len(own) == 2 and not all(apart):
            edges.append(_edges(data, domain) + np.array(apart) * _SOURCE_ONLY)
    nodes, ends, degrees = zip(
        *(np.unique(side, return_inverse=True, return_counts=True) for side in np.concatenate(edges).T), strict=True
    )
    if min(map(len, nodes)) <= _RANK:
        return {}
    strength = np.prod([(degree[end] + _DAMPING) ** -0.5 for degree, end in zip(degrees, ends, strict=True)], axis=0)
    adjacency = scipy.sparse.csr_array((strength.astype(np.float32), ends))

    def orthonormal(basis: np.ndarray) -> np.ndarray:
        return scipy.linalg.qr(basis, mode="economic", check_finite=False)[0]

    items = np.random.default_rng(0).standard_normal((len(nodes[1]), _RANK), np.float32)
    for _ in range(_ITERATIONS):
        users = adjacency @ orthonormal(items)
        items = adjacency.T @ orthonormal(users)
    places = {}
    for name, node, found in zip(manifest.columns[TARGET].id_names.values(), nodes, (users, items), strict=True):
        found = found[node < _SOURCE_ONLY]
        places[name] = Places(node[node < _SOURCE_ONLY], found / (np.linalg.norm(found, axis=1, keepdims=True) + 1e-20))
    return places


def _edges(data: Prepared, domain: str) -> np.ndarray:
    """[rows, 2], the user and the item of training rows that have both."""
    cells = [data.manifest.columns[domain].cells(name)[0] for name in data.manifest.columns[domain].id_names.values()]
    found = [np.zeros((0, 2), np.int64)]
    for batch in data.records(domain):
        pairs = batch["ids"][:, cells].astype(np.int64)
        found.append(pairs[(pairs > 0).all(axis=1) & (batch["weight"] > 0)])
        if sum(map(len, found)) >= _MOST_EDGES:
            break
    return np.concatenate(found)
