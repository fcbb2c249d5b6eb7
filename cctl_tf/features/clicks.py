"""Each user's latest clicks in a domain, as of any time."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cctl_tf.features.tensors import PADDING
from cctl_tf.io import sql

_LONG_AGO = -1e12  # Before any time that the logs may hold.
_CHUNK = 2**18


class Clicks:
    """A domain's training clicks, sorted by user and time on disk.

    Args:
        clicks: Chunks of (user index, time, item index).
        earlier: Histories that precede them all, as `latest` returns them.
    """

    def __init__(
        self,
        db: sql.Database,
        clicks: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]],
        length: int,
        earlier: np.ndarray | None = None,
    ) -> None:
        self._length = length
        schema = pa.schema({"user": pa.int32(), "time": pa.float64(), "item": pa.int32()})
        with pq.ParquetWriter(unsorted := db.scratch("clicks.parquet"), schema) as writer:
            if earlier is not None:
                user, place = np.nonzero(earlier > 0)
                writer.write_table(pa.table([user, _LONG_AGO + place, earlier[user, place]], schema=schema))
            for chunk in clicks:
                writer.write_table(pa.table(list(chunk), schema=schema))
        known = f"FROM read_parquet({sql.path(unsorted)}) WHERE user > 0 AND item > 0"
        count = db.row(f"SELECT count(*) {known}")[0]
        # Complex numbers sort by their real part and then their imaginary part: by user, then time.
        # The first entry belongs to no user, so that a file is never empty.
        self._keys = np.memmap(db.scratch("keys"), np.complex128, "w+", shape=count + 1)
        self._items = np.memmap(db.scratch("items"), np.int32, "w+", shape=count + 1)
        self._keys[0], start = -1, 1
        for batch in db.batches(f"{known} ORDER BY user, time, item", _CHUNK):
            rows = slice(start, start := start + len(batch))
            self._keys[rows] = batch["user"].to_numpy() + 1j * batch["time"].to_numpy()
            self._items[rows] = batch["item"].to_numpy()

    def before(self, users: np.ndarray, times: np.ndarray | float) -> np.ndarray:
        """[rows, length]: each user's clicks from strictly earlier times, oldest first, padded on the left."""
        keys = users + 1j * times
        order, end, start = np.argsort(keys), np.empty(len(users), int), np.empty(len(users), int)
        end[order] = np.searchsorted(self._keys, keys[order])  # Searches in order stay in the cache.
        start[order] = np.searchsorted(self._keys, users[order] + 2j * _LONG_AGO)
        places = end[:, None] + np.arange(-self._length, 0)
        return np.where(places >= start[:, None], self._items[np.maximum(places, 0)], PADDING).astype(np.int32)

    def latest(self, users: int) -> np.ndarray:
        """The history of every user index at the end of the training rows."""
        found = np.empty((users, self._length), np.int32)
        for start in range(0, users, _CHUNK):
            found[start : start + _CHUNK] = self.before(np.arange(start, min(start + _CHUNK, users)), -_LONG_AGO)
        return found
