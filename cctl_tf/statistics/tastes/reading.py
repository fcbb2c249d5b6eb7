"""From users' histories and the item model to each row's numbers. The package's docstring has the formulas.

The functions that take a `library` work on NumPy's arrays and on TensorFlow's tensors, so serving uses them too.
"""

from typing import Any

import numpy as np

from cctl_tf.statistics.tastes import item_model
from cctl_tf.statistics.tastes.histories import SUMS, Histories
from cctl_tf.statistics.tastes.item_model import ItemModel

DEGREES = 6  # The numbers of that part: three of the user, and three of the item
USER_DEGREES = 3  # The last of them is the bias.
NEIGHBOURS = 2  # Of C, and then of R
MEETINGS = len(SUMS)
_PRODUCT_BANDS = (0, 4, 16, 64)  # The first factor of each. Later ones weigh more alike.
_COSINE_BANDS = (0, 8, 24)
# Products are mostly tiny with long tails. asinh(x / this) is linear in the noise, and logarithmic in the tails.
_FACTOR_UNIT = 2e-4
_NEIGHBOUR_UNIT = 3e-4
_LEAST_SQUARED_NORM = 1e-10  # Keeps the cosine finite for an id with no clicks
_LOG_SCALE = 0.25  # It brings log counts to within about 2.
_BIAS_SCALE = 4.0  # About a logit
_CHUNK_ROWS = 2**13  # Their factors and neighbours take some 25 MB.
FILTER_CELLS_PER_ENTRY = 16  # At least. At most one in so many of the pairs that have not met then passes the filter.
_FILTER_STRIDE = 40_503  # 2¹⁶ over the golden ratio, which spreads users evenly


def _bands(firsts: tuple[int, ...], rank: int) -> np.ndarray:
    """Which band each factor is in, one-hot: [rank, the bands that are not empty]."""
    band = np.searchsorted(firsts, np.arange(rank), side="right") - 1
    return (band[:, None] == np.unique(band)).astype(np.float32)


def product_width(rank: int) -> int:
    """The bands of each product. The first product is the one that reads the user's residuals."""
    return _bands(_PRODUCT_BANDS, rank).shape[1]


def factor_width(rank: int) -> int:
    return 2 * product_width(rank) + _bands(_COSINE_BANDS, rank).shape[1]


def degree_features(totals: Any, library: Any = np) -> list[Any]:
    """From users' or items' totals, [rows, 3], to blocks of [rows, ...]."""
    return [_LOG_SCALE * library.log1p(totals[:, :2]), _BIAS_SCALE * totals[:, 2:]]


def factor_features(
    clicks: Any, residuals: Any, factors: Any, audiences: Any, singular_values: Any, library: Any = np
) -> list[Any]:
    """From the users' C·V and R·V, and the items' V and Rᵀ·W, each [rows, rank], to blocks of [rows, bands]."""
    rank = factors.shape[1]
    bands = _bands(_PRODUCT_BANDS, rank) / np.float32(_FACTOR_UNIT)
    item_vectors = factors * singular_values
    ones = np.ones((rank, 1), np.float32)
    squared_norms = ((clicks * clicks) @ ones) * ((item_vectors * item_vectors) @ ones)
    return [
        library.arcsinh((residuals * factors) @ bands),
        library.arcsinh((clicks / singular_values * audiences) @ bands),
        (clicks * item_vectors) @ _bands(_COSINE_BANDS, rank) / library.sqrt(squared_norms + _LEAST_SQUARED_NORM),
    ]


def neighbour_feature(sums: Any, library: Any = np) -> Any:
    """From the user's C or R at the item's neighbours, summed with their similarities as weights, to [rows, 1]."""
    return library.arcsinh(sums / _NEIGHBOUR_UNIT)[:, None]


def filter_cells(users: Any, items: Any, size: Any) -> Any:
    """A hash of users and items, which are int32 and may wrap around, below a `size` that is a power of two.

    Few of an item's neighbours are in a user's history. A table of the cells that the histories occupy, which is a
    Bloom filter with one hash, rules out most of the others at a fraction of the cost of a search.
    """
    return (users * _FILTER_STRIDE + items) & (size - 1)


def meeting_order(is_source: bool) -> list[int]:
    """The columns of SUMS as a row reads them: those of its own side first."""
    return [2, 3, 0, 1] if is_source else [0, 1, 2, 3]


def read(
    histories: Histories, model: ItemModel, users: np.ndarray, items: np.ndarray, meetings: list[int], out: np.ndarray
) -> None:
    """Fills `out`, [width, rows], for rows with these users and items.

    Args:
        meetings: The `meeting_order`; empty for no such part.
    """
    order = np.argsort(users)  # Each history is then worked on in one chunk, or in two.
    for start in range(0, len(order), _CHUNK_ROWS):
        rows = order[start : start + _CHUNK_ROWS]
        distinct, numbers = np.unique(users[rows], return_inverse=True)
        out[:, rows] = _read_chunk(histories.of_users(distinct), model, numbers, items[rows], meetings).T


def _read_chunk(
    histories: Histories, model: ItemModel, users: np.ndarray, items: np.ndarray, meetings: list[int]
) -> np.ndarray:
    values = item_model.scaled_histories(histories, item_model.outcomes_of(histories, model.rates), model.item_totals)
    features = degree_features(values.user_totals[users]) + degree_features(model.item_totals[items])
    if model.factors.shape[1]:
        clicks, residuals = ((histories.matrix(matrix) @ model.factors)[users] for matrix in values[:2])
        features += factor_features(
            clicks, residuals, model.factors[items], model.audiences[items], model.singular_values
        )

    # Entries are numbered from 1, so that 0 stands for a pair that has not met.
    numbered = histories.matrix(np.arange(1, len(histories.items) + 1, dtype=np.int32))
    if model.neighbours.shape[1]:
        size = 1 << (FILTER_CELLS_PER_ENTRY * len(histories.items)).bit_length()
        is_occupied = np.zeros(size, bool)
        is_occupied[filter_cells(histories.users, histories.items, size)] = True
        neighbours = model.neighbours[items]
        cells = np.flatnonzero(is_occupied.take(filter_cells(users.astype(np.int32)[:, None], neighbours, size)))
        row, place = np.divmod(cells, neighbours.shape[1])
        entries = numbered[users[row], neighbours.take(cells)] if len(cells) else cells
        similarities = model.similarities[items[row], place]
        for matrix in values[:2]:
            sums = np.bincount(row, np.pad(matrix, (1, 0))[entries] * similarities, len(users))
            features.append(neighbour_feature(sums.astype(np.float32)))
    if meetings:
        sums = np.pad(histories.sums, ((1, 0), (0, 0)))[numbered[users, items]]
        features.append(np.log1p(sums[:, meetings].astype(np.float32)))
    return np.concatenate(features, axis=1)
