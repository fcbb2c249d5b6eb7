"""What is fitted to all users' histories."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from cctl_tf.statistics import svd
from cctl_tf.statistics.affinities import links
from cctl_tf.statistics.tastes.item_model import in_groups

MOST_DIRECTIONS = 2**18  # Of the commonest items. Comparing a user with so many takes a few milliseconds.

_MOST_ENTRIES = 4_000_000  # Beyond that, factors and links are fitted to a sample of the users.
_MOST_PAIRS = 2**25  # Of items within histories. Beyond that, long histories are paired within random groups.
_GROUP_SIZES = [2**power for power in range(12, 2, -1)]
_DEGREE_DAMPING = 20.0  # Added to each degree, so that rare ids do not take the leading factors
_CHUNK_ITEMS = 2**12
_NEWEST_SHARE = 0.1  # Of the target's entries, which show what is popular now
_LONGEST_GAP = 16  # Between two events of a transition. Each step counts this much less:
_GAP_DECAY = 0.85
_TRANSITION_PRIOR = 10.0  # Added to an item's degree, so that one user's path is not a certainty


class Histories(NamedTuple):
    """Each user's items, the latest first. An *entry* is a user and an item with an event.

    Attributes:
        users, items, times: Of each entry, [entries]. Its time is that of its latest event.
        counts: Its events in the target and in the sources, [entries, 2].
    """

    users: np.ndarray
    items: np.ndarray
    counts: np.ndarray
    times: np.ndarray

    def take(self, entries: np.ndarray | slice) -> "Histories":
        return Histories(*(column[entries] for column in self))

    def starts(self, users: int) -> np.ndarray:
        """Where each user's entries start, and where the last one's end, [users + 1]."""
        return np.concatenate([[0], np.cumsum(np.bincount(self.users, minlength=users))]).astype(np.int32)

    def matrix(self, shape: tuple[int, int]) -> scipy.sparse.csr_array:
        return scipy.sparse.csr_array((np.ones(len(self.items), np.float32), self.items, self.starts(shape[0])), shape)


class ItemModel(NamedTuple):
    """Its arrays are float32, apart from the two tables of `links`.

    Attributes:
        item_totals: Each item's users in the target and in the sources, and its newest entries, [items, 3].
        factors: V/√d, [items, rank], whose sum over a history is the user's vector.
        directions: Those of the first candidates, times the singular values and of length 1. Retrieval reads this
            table whole. Reading the factors so would copy them, as TensorFlow does with a table that is gathered from.
    """

    item_totals: Any
    factors: Any
    singular_values: Any
    directions: Any
    neighbours: Any
    transitions: Any


def scale(degrees: Any) -> Any:
    """What the entries of users or items with these degrees are multiplied by, for the SVD."""
    return (degrees + _DEGREE_DAMPING) ** -0.5


class Others(NamedTuple):
    """What a model takes of the users that its histories lack: their `totals`, and the `sampling_step` of all."""

    totals: np.ndarray
    sampling_step: int


def sampling_step(histories: Histories) -> int:
    """Factors and links are fitted to the users whose node is a multiple of this."""
    return max(-(-len(histories.items) // _MOST_ENTRIES), 1)


def totals_of(histories: Histories, items: int, timed: bool) -> np.ndarray:
    """`ItemModel.item_totals`."""
    is_on_side = histories.counts > 0
    is_newest = is_on_side[:, 0] & timed
    if is_newest.any():
        is_newest &= histories.times >= np.quantile(histories.times[is_newest], 1 - _NEWEST_SHARE)
    return np.stack([np.bincount(histories.items[mask], minlength=items) for mask in (*is_on_side.T, is_newest)], 1)


def fit(
    histories: Histories,
    shape: tuple[int, int],
    candidates: int,
    rank: int,
    slots: int,
    timed: bool,
    others: Others | None = None,
) -> ItemModel:
    """Links lead to the first `candidates` items alone."""
    totals = totals_of(histories, shape[1], timed) + (others.totals if others else 0)
    degrees = totals[:, :2].sum(axis=1).astype(np.float32)
    every = others.sampling_step if others else sampling_step(histories)
    if every > 1:
        histories = histories.take(histories.users % every == 0)
    matrix = histories.matrix(shape)
    with ThreadPoolExecutor(1) as pool:  # SciPy's sparse products use one core each, and release the GIL.
        factoring = pool.submit(_factors, matrix, scale(degrees), rank)
        neighbours = _neighbours(matrix, degrees, candidates, slots)
        transitions = _transitions(histories, degrees, candidates, slots if timed else 0)
    factors, singular_values = factoring.result()
    weighted = factors[: min(candidates, MOST_DIRECTIONS)] * singular_values
    directions = weighted / np.linalg.norm(weighted, axis=1, keepdims=True).clip(np.finfo(np.float32).tiny)
    return ItemModel(totals.astype(np.float32), factors, singular_values, directions, neighbours, transitions)


def _scaled(matrix: scipy.sparse.csr_array, of_user: np.ndarray, of_item: np.ndarray) -> scipy.sparse.csr_array:
    values = matrix.data * np.repeat(of_user, np.diff(matrix.indptr)) * of_item[matrix.indices]
    return scipy.sparse.csr_array((values.astype(np.float32), matrix.indices, matrix.indptr), matrix.shape)


def _factors(matrix: scipy.sparse.csr_array, item_scale: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
    factors = np.zeros((matrix.shape[1], rank), np.float32)
    singular_values = np.zeros(rank, np.float32)
    if rank and matrix.nnz:
        lengths = np.diff(matrix.indptr)
        items = np.flatnonzero(np.bincount(matrix.indices))
        normalised = _scaled(matrix, scale(lengths), item_scale)[np.flatnonzero(lengths)][:, items]
        _, values, item_factors = svd.of_flat_spectrum(normalised, rank)
        singular_values[: len(values)] = values
        factors[items, : len(values)] = item_factors * item_scale[items, None]
    return factors, singular_values


def _neighbours(matrix: scipy.sparse.csr_array, degrees: np.ndarray, candidates: int, slots: int) -> np.ndarray:
    table = np.zeros((matrix.shape[1], slots), np.int32)
    if not slots or not matrix.nnz:
        return table
    lengths = np.diff(matrix.indptr)
    candidate_counts = matrix @ (np.arange(matrix.shape[1]) < candidates)
    affordable = (size for size in _GROUP_SIZES if candidate_counts @ np.minimum(lengths, size) <= _MOST_PAIRS)
    by_group = in_groups(
        _scaled(matrix, (lengths + 1.0) ** -0.25, np.ones_like(degrees)), next(affordable, _GROUP_SIZES[-1])
    )
    by_item = by_group.T.tocsr()
    to_candidates = by_group[:, :candidates]
    for first in range(0, len(table), _CHUNK_ITEMS):
        chunk = slice(first, first + _CHUNK_ITEMS)
        strengths = _scaled(by_item[chunk] @ to_candidates, (degrees[chunk] + 1) ** -0.5, (degrees + 1) ** -0.25)
        own_items = np.repeat(np.arange(first, first + strengths.shape[0]), np.diff(strengths.indptr))
        strengths.data[strengths.indices == own_items] = 0  # An item is no neighbour of itself.
        links.fill(table[chunk], strengths)
    return table


def _transitions(histories: Histories, degrees: np.ndarray, candidates: int, slots: int) -> np.ndarray:
    table = np.zeros((len(degrees), slots), np.int32)
    if not slots:
        return table
    entries = np.flatnonzero(histories.items < candidates).astype(np.int32)
    earlier: np.ndarray = entries[:, None] + np.arange(1, _LONGEST_GAP + 1, dtype=np.int32)
    is_own = np.pad(histories.users, (0, _LONGEST_GAP), constant_values=-1)[earlier] == histories.users[entries, None]
    weights = np.broadcast_to(np.float32(_GAP_DECAY) ** np.arange(1, _LONGEST_GAP + 1, dtype=np.float32), is_own.shape)
    starts = np.concatenate([[0], np.cumsum(is_own.sum(axis=1))])
    # A product of (items × entries) and (entries × earlier items) adds up the pairs without sorting them.
    before = scipy.sparse.csr_array(
        (weights[is_own], histories.items[earlier[is_own]], starts), (len(entries), len(degrees))
    )
    ones = np.ones(len(entries), np.float32)
    later = scipy.sparse.csr_array((ones, (histories.items[entries], np.arange(len(entries)))), (candidates, len(ones)))
    counts = (later @ before).T.tocsr()
    links.fill(table, _scaled(counts, 1 / (degrees + _TRANSITION_PRIOR), np.ones(candidates, np.float32)))
    return table
