"""Which items each user has met, and how that went."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

# The sums of an entry. Rows and clicks are weighted, and all sources count as one side.
SUMS = ("target_rows", "target_clicks", "source_rows", "source_clicks")
ROWS = slice(0, None, 2)
CLICKS = slice(1, None, 2)
DEGREE_DAMPING = 3.0  # Added to each degree, so that ids with one entry do not take the leading factors.
BIAS_PRIOR_ROWS = 8.0  # A bias is a mean residual, with so many more rows of 0.
_MOST_SUM = 60_000.0  # Sums are float16, which ends at 65,504.


@dataclasses.dataclass(frozen=True)
class Histories:
    """A sparse matrix of users by items, in compressed rows. An *entry* is a user and an item that have met.

    Attributes:
        starts: Where each user's entries start, and where the last one's end, [users + 1].
        items: [entries], rising within each user.
        sums: [entries, len(SUMS)], float16.
    """

    starts: np.ndarray
    items: np.ndarray
    sums: np.ndarray
    item_count: int

    @classmethod
    def of_pairs(cls, users: np.ndarray, items: np.ndarray, shape: tuple[int, int]) -> tuple["Histories", np.ndarray]:
        """Histories with sums of 0 for these pairs, which may repeat; and the entry of each pair."""
        keys = users.astype(np.int64) * shape[1] + items
        order = np.argsort(keys)
        keys = keys[order]
        is_first = np.ones(len(keys), bool)
        is_first[1:] = keys[1:] != keys[:-1]
        entries = np.empty(len(keys), np.int32)
        entries[order] = np.cumsum(is_first, dtype=np.int32) - 1
        del order
        keys = keys[is_first]
        starts = np.cumsum(np.bincount(keys // shape[1] + 1, minlength=shape[0] + 1), dtype=np.int32)
        sums = np.zeros((len(keys), len(SUMS)), np.float16)
        return cls(starts, (keys % shape[1]).astype(np.int32), sums, shape[1]), entries

    @classmethod
    def concatenate(cls, parts: Sequence["Histories"]) -> "Histories":
        """With the users of each after those of the one before."""
        lengths = np.concatenate([[0], *(np.diff(part.starts) for part in parts)])
        items = np.concatenate([part.items for part in parts])
        sums = np.concatenate([part.sums for part in parts])
        return cls(np.cumsum(lengths, dtype=np.int32), items, sums, parts[0].item_count)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.starts) - 1, self.item_count

    @property
    def users(self) -> np.ndarray:
        """The user of each entry, [entries]."""
        lengths = np.diff(self.starts)
        users = np.flatnonzero(lengths).astype(np.int32)
        return np.repeat(users, lengths[users])

    def plus(self, entries: np.ndarray, amounts: dict[int, np.ndarray]) -> "Histories":
        """With amounts, each [n] and under its column of SUMS, added to some entries, [n]."""
        sums = self.sums.copy()
        for column, amount in amounts.items():
            total = np.bincount(entries, amount, len(sums)).astype(np.float32)
            sums[:, column] = np.minimum(total + sums[:, column], _MOST_SUM)
        return dataclasses.replace(self, sums=sums)

    def add(self, entries: np.ndarray, amounts: dict[int, np.ndarray]) -> None:
        """As `plus`, in place. Its time follows the amounts, and not the histories."""
        touched, index = np.unique(entries, return_inverse=True)
        for column, amount in amounts.items():
            total = np.bincount(index, amount, len(touched)).astype(np.float32)
            self.sums[touched, column] = np.minimum(total + self.sums[touched, column], _MOST_SUM)

    def of_users(self, users: np.ndarray) -> "Histories":
        """The histories of some users, who are numbered anew in the order given."""
        lengths = self.starts[users + 1] - self.starts[users]
        starts = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
        entries = np.arange(starts[-1], dtype=np.int32) + np.repeat(self.starts[users] - starts[:-1], lengths)
        return Histories(starts, self.items[entries], np.take(self.sums, entries, axis=0), self.item_count)

    def only(self, users: np.ndarray) -> "Histories":
        """With the entries of only some users, whose indexes rise, and stay as they are."""
        own = self.of_users(users)
        lengths = np.zeros(len(self.starts), np.int32)
        lengths[users + 1] = np.diff(own.starts)
        return dataclasses.replace(own, starts=np.cumsum(lengths, dtype=np.int32))

    def where(self, is_kept: np.ndarray) -> "Histories":
        """With only some entries, by a mask of [entries]."""
        kept_before = np.concatenate([[0], np.cumsum(is_kept, dtype=np.int32)], dtype=np.int32)
        sums = np.compress(is_kept, self.sums, axis=0)
        return Histories(kept_before[self.starts], self.items[is_kept], sums, self.item_count)

    def trimmed(self, most: int, recency: np.ndarray) -> "Histories":
        """With at most so many entries of each user: those of the highest `recency`, [entries], and ties at random."""
        lengths = np.diff(self.starts)
        is_kept = np.ones(len(self.items), bool)
        random = np.random.default_rng(0)
        for user in np.flatnonzero(lengths > most):
            entries = self.starts[user] + random.permutation(lengths[user])
            is_kept[entries[np.argsort(recency[entries], kind="stable")[:-most]]] = False
        return self if is_kept.all() else self.where(is_kept)

    def matrix(self, values: np.ndarray) -> scipy.sparse.csr_array:
        """From a value for each entry to a matrix of users by items."""
        return scipy.sparse.csr_array((values, self.items, self.starts), self.shape)

    def by_user(self, values: np.ndarray) -> np.ndarray:
        """From a value for each entry to the sum for each user."""
        return self.matrix(values) @ np.ones(self.item_count, np.float32)

    def of_user(self, values: np.ndarray) -> np.ndarray:
        """From a value for each user to that of each entry's user."""
        return np.repeat(values, np.diff(self.starts))

    def by_item(self, values: np.ndarray) -> np.ndarray:
        return self.matrix(values).T @ np.ones(self.shape[0], np.float32)


class Outcomes(NamedTuple):
    """Each entry's sums over both sides, as arrays or tensors of [entries].

    Attributes:
        clicked, met: Its clicks and its rows, up to 1. Meeting an item again says little more of a user's taste.
        excess: Its clicks, less those that each side's click rate predicts.
    """

    rows: Any
    clicked: Any
    met: Any
    excess: Any

    @classmethod
    def of(cls, sums: Any, rates: Any, library: Any = np) -> "Outcomes":
        """From float32 sums, [len(SUMS), entries], and each side's click rate, [2], in NumPy or TensorFlow."""
        target_rows, target_clicks, source_rows, source_clicks = sums[0], sums[1], sums[2], sums[3]
        rows = target_rows + source_rows
        clicks = target_clicks + source_clicks
        excess = clicks - rates[0] * target_rows - rates[1] * source_rows
        return cls(rows, library.minimum(clicks, 1.0), library.minimum(rows, 1.0), excess)


def scale(degrees: Any) -> Any:
    """What the entries of users or items with these degrees are multiplied by."""
    return (degrees + DEGREE_DAMPING) ** -0.5
