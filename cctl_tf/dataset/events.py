"""The one rule for when two rows are the same event.

Two rows are one event if they agree in an `Identity`'s columns, and their times differ by one of its lags. Which
columns and lags those are depends on the logs: `dataset.linkage` works that out for each two that are compared. Where
a great many rows agree (one anonymous user, segments by banners) they cannot all be one event, and each stands alone.
"""

import dataclasses

import numpy as np

GROUP = '"group"'  # SQL for the staged --group, as the columns of an identity name it.
MOST_REPEATS = 30  # Retries and double logging make a few copies of an event, never this many.


@dataclasses.dataclass(frozen=True)
class Identity:
    """What the rows of a log have in common with the rows of another that they repeat.

    Attributes:
        columns: SQL for the staged cells that are equal.
        lags: Intervals [low, high] of the seconds by which a repeat's time is later. Empty without times.
        is_seen: Whether a sample of the two logs has any such repeat.
        has_copies: Whether the labels prove that there are copies. Otherwise they only fail to rule that out.
        clock_offset: The seconds by which the repeats are logged too early, if their log keeps another clock.
    """

    columns: list[str]
    lags: list[list[float]] = dataclasses.field(default_factory=list)
    is_seen: bool = False
    has_copies: bool = False
    clock_offset: float = 0.0

    @property
    def key(self) -> str:
        """SQL for a hash of the columns. It changes between versions of DuckDB, so it is never compared once stored."""
        return f"hash({', '.join(self.columns)})"


@dataclasses.dataclass(frozen=True)
class Folding:
    """Which rows of an untimed log stay in one fold, so that none reads its own label through another.

    Attributes:
        by_group: Whether the rows of a group stay together.
        identity: Otherwise, or where the group is blank, the rows that are one event by this identity stay together.
            With None, each row is alone.
    """

    by_group: bool = False
    identity: Identity | None = None


@dataclasses.dataclass(frozen=True)
class Links:
    """How a run's logs repeat each other. None stands for logs whose rows are all different events.

    Attributes:
        held_out: Of the target's training rows with its held-out rows.
        sources: Of each source with the target.
        folding: For each domain.
    """

    held_out: Identity | None = None
    sources: list[Identity | None] = dataclasses.field(default_factory=list)
    folding: dict[str, Folding] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_dict(cls, values: dict) -> "Links":
        def identity(stored: dict | None) -> Identity | None:
            return Identity(**stored) if stored else None

        folding = {
            domain: Folding(stored["by_group"], identity(stored["identity"]))
            for domain, stored in values["folding"].items()
        }
        return cls(identity(values["held_out"]), list(map(identity, values["sources"])), folding)


class Events:
    """Some rows, indexed so that their repeats can be found.

    Args:
        keys: A hash of each row's cells in the identity's columns, [rows].
        times: [rows]. They are ignored if the identity has no lags.
    """

    def __init__(self, identity: Identity, keys: np.ndarray, times: np.ndarray) -> None:
        self._lags = identity.lags
        self._keys, ranks = np.unique(keys, return_inverse=True)
        # Complex numbers sort by their real part and then their imaginary part: by key, then time.
        points = ranks + 1j * times if self._lags else ranks
        self._order = np.argsort(points, kind="stable")
        self._points = points[self._order]
        self._is_crowded = np.zeros(len(keys), bool)

    def find(self, keys: np.ndarray, times: np.ndarray) -> np.ndarray:
        """For each of some other rows, returns the index of the first row here that it repeats, or −1: [rows]."""
        originals = np.full(len(keys), -1)
        if not len(self._keys):
            return originals
        ranks = np.searchsorted(self._keys, keys) % len(self._keys)  # A key past the last wraps round, and fails below.
        candidates = np.flatnonzero(self._keys[ranks] == keys)
        ranks = ranks[candidates]
        times = times[candidates]
        if self._lags:
            ranges = [(ranks + 1j * (times - high), ranks + 1j * (times - low)) for low, high in self._lags]
        else:
            ranges = [(ranks, ranks)]
        for first, last in ranges:
            starts = np.searchsorted(self._points, first, "left")
            counts = np.searchsorted(self._points, last, "right") - starts
            is_repeat = (counts > 0) & (counts <= MOST_REPEATS)
            originals[candidates[is_repeat]] = self._order[starts[is_repeat]]
        return np.where(self._is_crowded[originals], -1, originals)

    def drop_crowded(self, originals: np.ndarray) -> np.ndarray:
        """Marks the rows here that over MOST_REPEATS rows of another log repeat. `find` no longer returns those.

        Takes what `find` gave for that log, and returns which of its rows are still repeats. Both are [rows].
        """
        is_repeat = originals >= 0
        self._is_crowded |= np.bincount(originals[is_repeat], minlength=len(self._is_crowded)) > MOST_REPEATS
        is_repeat[is_repeat] = ~self._is_crowded[originals[is_repeat]]
        return is_repeat
