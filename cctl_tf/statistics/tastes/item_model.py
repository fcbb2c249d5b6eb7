"""What is fitted to all users' histories."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from cctl_tf.statistics import logistic, svd
from cctl_tf.statistics.tastes.histories import BIAS_PRIOR_ROWS, CLICKS, ROWS, Histories, Outcomes, scale

MOST_ENTRIES = 8_000_000  # Beyond that it is fitted to a sample of the users, which bounds its time and memory.
_BIAS_SWEEPS = 2
_LEAST_OCCUPIED = 0.5  # Of the users. With fewer, a copy of the histories without the others saves time.
# A user's clicks are paired within random groups of at most so many, so that the pairs grow linearly with the clicks.
_GROUP_CLICKS = 64
# Neighbours are ranked by one sort of 64-bit keys: the item within its chunk, the similarity, and the neighbour.
_CHUNK_BITS = 12
_SIMILARITY_BITS = 21  # The leading bits of a positive float32, which sort as its values do
_NEIGHBOUR_BITS = 31
_FLOAT_BITS = 31  # Those of a float32 besides its sign


class ItemModel(NamedTuple):
    """Its arrays are float32, apart from `neighbours`.

    Attributes:
        rates: The click rate of the target and of the sources, [2].
        item_totals: Each item's clicked and met degrees, and its bias, [items, 3].
        factors: V, [items, rank].
        singular_values: Σ, [rank].
        audiences: Rᵀ·W, [items, rank].
        neighbours: The items that are most like each, [items, count], and 0 where there are fewer.
        similarities: Theirs, [items, count].
    """

    rates: Any
    item_totals: Any
    factors: Any
    singular_values: Any
    audiences: Any
    neighbours: Any
    similarities: Any


class Scaled(NamedTuple):
    """Some users' rows of C and R, each [entries]; and their clicked and met degrees and their biases, [users, 3]."""

    clicks: Any
    residuals: Any
    user_totals: Any


def scaled(outcomes: Outcomes, item_totals: Any, by_user: Any, of_user: Any, library: Any = np) -> Scaled:
    """Works out C and R, for arrays and tensors alike.

    Args:
        item_totals: Those of each entry's item, [3, entries].
        by_user: Sums a value of each entry for each user.
        of_user: Gives each entry its user's value.
    """
    residuals = outcomes.excess - outcomes.rows * item_totals[2]
    bias = by_user(residuals) / (by_user(outcomes.rows) + BIAS_PRIOR_ROWS)
    residuals -= outcomes.rows * of_user(bias)
    residuals /= library.sqrt(library.maximum(outcomes.rows, 1.0))  # The sum of n residuals is √n times as large.
    clicked = by_user(outcomes.clicked)
    met = by_user(outcomes.met)
    return Scaled(
        clicks=outcomes.clicked * of_user(scale(clicked)) * scale(item_totals[0]),
        residuals=residuals * of_user(scale(met)) * scale(item_totals[1]),
        user_totals=library.stack([clicked, met, bias], axis=1),
    )


def outcomes_of(histories: Histories, rates: np.ndarray) -> Outcomes:
    return Outcomes.of(np.ascontiguousarray(histories.sums.T).astype(np.float32), rates)


def scaled_histories(histories: Histories, outcomes: Outcomes, item_totals: np.ndarray) -> Scaled:
    of_entries = np.take(item_totals.T, histories.items, axis=1)
    return scaled(outcomes, of_entries, histories.by_user, histories.of_user)


def fit(histories: Histories, rank: int, neighbours: int) -> ItemModel:
    """Either of `rank` and `neighbours` may be 0."""
    every = -(-len(histories.items) // MOST_ENTRIES)
    if every > 1:
        histories = histories.of_users(np.arange(0, histories.shape[0], every))
    users = np.flatnonzero(np.diff(histories.starts))
    if len(users) < _LEAST_OCCUPIED * histories.shape[0]:  # As in a hashed column, most of whose buckets are empty
        histories = histories.of_users(users)
    totals = np.array([column.sum(dtype=float) for column in histories.sums.T])
    rates = np.array(list(map(logistic.smoothed_rate, totals[CLICKS], totals[ROWS])), np.float32)
    outcomes = outcomes_of(histories, rates)
    degrees = [histories.by_item(outcomes.clicked), histories.by_item(outcomes.met)]
    item_totals = np.stack([*degrees, _item_biases(histories, outcomes)], axis=1)

    values = scaled_histories(histories, outcomes, item_totals)
    clicks = histories.matrix(values.clicks).copy()
    clicks.eliminate_zeros()
    factors = _factors(clicks, histories.matrix(values.residuals), rank)
    return ItemModel(rates, item_totals, *factors, *_nearest(clicks, neighbours))


def _item_biases(histories: Histories, outcomes: Outcomes) -> np.ndarray:
    """Each item's shrunk mean residual, given those of the users, [items]."""
    item_rows = histories.by_item(outcomes.rows) + BIAS_PRIOR_ROWS
    user_rows = histories.by_user(outcomes.rows) + BIAS_PRIOR_ROWS
    item_bias = histories.by_item(outcomes.excess) / item_rows
    for _ in range(_BIAS_SWEEPS - 1):
        user_bias = histories.by_user(outcomes.excess - outcomes.rows * item_bias[histories.items]) / user_rows
        item_bias = histories.by_item(outcomes.excess - outcomes.rows * histories.of_user(user_bias)) / item_rows
    return item_bias


def _factors(
    clicks: scipy.sparse.csr_array, residuals: scipy.sparse.csr_array, rank: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """V, Σ and Rᵀ·W. Factors beyond the rank of the clicks are 0, with a singular value of 1."""
    factors = np.zeros((clicks.shape[1], rank), np.float32)
    audiences = np.zeros_like(factors)
    singular_values = np.ones(rank, np.float32)
    if rank and clicks.nnz:
        users = np.flatnonzero(np.diff(clicks.indptr))
        items = np.flatnonzero(np.bincount(clicks.indices))
        user_factors, values, item_factors = svd.of_flat_spectrum(clicks[users][:, items], rank)
        singular_values[: len(values)] = values
        factors[items, : len(values)] = item_factors
        audiences[:, : len(values)] = residuals[users].T @ user_factors
    return factors, singular_values, audiences


def in_groups(clicks: scipy.sparse.csr_array, size: int) -> scipy.sparse.csr_array:
    """With each long row dealt at random into g rows. Two clicks share one with the chance 1/g, so each gets √g."""
    lengths = np.diff(clicks.indptr)
    groups = -(-lengths // size)
    of_click = np.repeat(groups, lengths)
    rows = np.repeat(np.cumsum(groups) - groups, lengths) + np.random.default_rng(0).integers(of_click)
    values = clicks.data * np.sqrt(of_click, dtype=np.float32)
    return scipy.sparse.csr_array((values, (rows.astype(np.int32), clicks.indices)), (groups.sum(), clicks.shape[1]))


def _nearest(clicks: scipy.sparse.csr_array, count: int) -> tuple[np.ndarray, np.ndarray]:
    """For each item, the `count` others with the largest entries in CᵀC, and those entries. Both are [items, count]."""
    neighbours = np.zeros((clicks.shape[1], count), np.int32)
    similarities = np.zeros(neighbours.shape, np.float32)
    if not count or not clicks.nnz:
        return neighbours, similarities
    by_group = in_groups(clicks, min(count, _GROUP_CLICKS))
    by_item = by_group.T.tocsr()
    for first in range(0, len(neighbours), 2**_CHUNK_BITS):
        products = by_item[first : first + 2**_CHUNK_BITS] @ by_group
        lengths = np.diff(products.indptr)
        rows = np.repeat(np.arange(len(lengths), dtype=np.uint64), lengths)
        products.data[products.indices == rows + np.uint64(first)] = 0  # An item is no neighbour of itself.
        leading_bits = products.data.view(np.uint32) >> (_FLOAT_BITS - _SIMILARITY_BITS)
        keys = (rows << _SIMILARITY_BITS | leading_bits) << _NEIGHBOUR_BITS | products.indices.astype(np.uint64)
        keys.sort()

        row, place = np.nonzero(np.arange(count) < lengths[:, None])
        best = keys[products.indptr[row + 1] - 1 - place]
        leading_bits = (best >> _NEIGHBOUR_BITS & 2**_SIMILARITY_BITS - 1).astype(np.uint32)
        neighbours[first + row, place] = best & 2**_NEIGHBOUR_BITS - 1
        similarities[first + row, place] = (leading_bits << (_FLOAT_BITS - _SIMILARITY_BITS)).view(np.float32)
    return neighbours, similarities
