"""From users' histories and the item model to each row's numbers. The package's docstring has the formulas.

The functions that take a `library` work on NumPy's arrays and on TensorFlow's tensors, so serving uses them too.
"""

import types
from typing import Any, NamedTuple

import numpy as np

from cctl_tf.statistics.affinities import links
from cctl_tf.statistics.affinities.item_model import ItemModel, scale

NUMPY = types.SimpleNamespace(
    arcsinh=np.arcsinh,
    as_float=lambda bits: bits.view(np.float32),
    log1p=np.log1p,
    max=np.max,
    sqrt=np.sqrt,
    take=lambda table, rows: np.take(table, rows, axis=0),
    where=np.where,
)

LATEST = 64  # The items of a history whose neighbours are read. Factors read all of it.
_FOLLOWED = 12  # Those whose transitions are read
_DECAYS = (0.0, 0.6, 0.85)  # Each gives a sum of transitions, in which an item counts so much less than the next.
FADING = np.array(_DECAYS, np.float32) ** np.arange(_FOLLOWED, dtype=np.float32)[:, None]
_RANKS = (8, 16, 32, 64)  # Factors are summed up to each of these, and up to the last.
# Products are mostly tiny with long tails. asinh(x / this) is linear in the noise, and logarithmic in the tails.
_FACTOR_UNIT = 0.01
_NEIGHBOUR_UNIT = 0.01
_TRANSITION_UNIT = 0.003
_LEAST_SQUARED_NORM = 1e-10  # Keeps the cosine finite for an id with no events
_LOG_SCALE = 0.5


class Users(NamedTuple):
    """What is read of some users' histories.

    Attributes:
        totals: Their items in the target and in the sources, [users, 2].
        vectors: The sums of their items' factors, [users, rank].
        latest: Their latest items, from the newest, and then 0: [users, at most LATEST].
    """

    totals: Any
    vectors: Any
    latest: Any


def _leading(rank: int) -> np.ndarray:
    """Whether each factor is among the first so many, [rank, cuts]."""
    cuts = [cut for cut in _RANKS if cut < rank] + [rank] * bool(rank)
    return (np.arange(rank)[:, None] < np.array(cuts)).astype(np.float32)


def widths(rank: int, slots: int, timed: bool) -> dict[str, int]:
    return {
        "user": 2,
        "item": 3,
        "meetings": 2,
        "factors": 2 * _leading(rank).shape[1],
        "neighbours": 2 if slots else 0,
        "transitions": len(_DECAYS) if slots and timed else 0,
    }


def item_degrees(totals: Any) -> Any:
    """From `ItemModel.item_totals` to [items, 1]."""
    return totals @ np.array([[1], [1], [0]], np.float32)


def features(
    model: ItemModel, slots: int, users: Users, user: Any, item: Any, meetings: Any, is_source: bool, library: Any
) -> list[Any]:
    """Blocks of [rows, ...], in the order of `widths`. A row reads the counts of its own side first.

    Args:
        model: With its tables of links flattened, and None for a part that it lacks.
        user, item: Each row's number among `users`, and its item's node. Both are [rows].
        meetings: The counts of the row's own entry, [rows, 2].
    """
    order = [1, 0, 2] if is_source else [0, 1, 2]
    own_side_first = np.eye(3, dtype=np.float32)[order]
    item_totals = library.take(model.item_totals, item)
    blocks = [
        _LOG_SCALE * library.log1p(library.take(users.totals, user)) @ own_side_first[:2, :2],
        _LOG_SCALE * library.log1p(item_totals) @ own_side_first,
        library.log1p(meetings) @ own_side_first[:2, :2],
    ]
    if model.factors is not None:
        leading = _leading(model.factors.shape[1])
        user_vectors = library.take(users.vectors, user)
        item_vectors = library.take(model.factors, item)
        products = user_vectors * item_vectors
        weighted = item_vectors * model.singular_values
        user_norms = library.take((users.vectors * users.vectors) @ leading, user)
        norms = library.sqrt(user_norms * ((weighted * weighted) @ leading) + _LEAST_SQUARED_NORM)
        blocks.append(library.arcsinh(products @ leading / (_FACTOR_UNIT * scale(item_degrees(item_totals)) ** 2)))
        blocks.append((products * model.singular_values) @ leading / norms)
    if model.neighbours is not None:
        latest = library.take(users.latest, user)
        strengths = links.strengths(model.neighbours, slots, latest, item[:, None], library)
        blocks.append(library.arcsinh(strengths @ np.full((LATEST, 1), 1 / _NEIGHBOUR_UNIT, np.float32)))
        blocks.append(library.arcsinh(library.max(strengths, axis=1, keepdims=True) / _NEIGHBOUR_UNIT))
    if model.transitions is not None:
        latest = library.take(users.latest[:, : len(FADING)], user)
        strengths = links.strengths(model.transitions, slots, latest, item[:, None], library)
        blocks.append(library.arcsinh(strengths @ (FADING / np.float32(_TRANSITION_UNIT))))
    return blocks
