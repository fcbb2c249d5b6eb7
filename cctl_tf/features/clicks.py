"""Each user's latest clicks in a domain, as of any time."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cctl_tf.features.tensors import PADDING
from cctl_tf.io import sql

_FAR_FUTURE = 1e12  # After any time that the logs may hold.
_CHUNK = 2**18  # The rows or users that are in memory at once.


class Clicks:
    """A domain's training clicks, sorted by user and time on disk.

    Each click's key is the complex number user + time·i. NumPy sorts those by their real part and then their imaginary
    part, so one binary search finds a user's clicks before a time.

    Args:
        clicks: Chunks of (user index, time, item index), each [rows].
        length: The clicks in a history.
        earlier: The history of every user index before them all, [users, length], padded on the left.
    """

    def __init__(
        self,
        db: sql.Database,
        clicks: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]],
        length: int,
        earlier: np.ndarray | None = None,
    ) -> None:
        self._length = length
        self._earlier = earlier
        schema = pa.schema({"user": pa.int32(), "time": pa.float64(), "item": pa.int32()})
        unsorted = db.scratch("clicks.parquet")
        with pq.ParquetWriter(unsorted, schema) as writer:
            for chunk in clicks:
                writer.write_table(pa.table(list(chunk), schema=schema))
        known = f"FROM read_parquet({sql.path(unsorted)}) WHERE user > 0 AND item > 0"
        count = db.row(f"SELECT count(*) {known}")[0]
        self._keys = np.memmap(db.scratch("keys"), np.complex128, "w+", shape=count + 1)
        self._items = np.memmap(db.scratch("items"), np.int32, "w+", shape=count + 1)
        self._users = np.memmap(db.scratch("users"), np.int32, "w+", shape=count + 1)
        self._keys[0] = self._users[0] = -1  # The first entry belongs to no user, so that a file is never empty.
        start = 1
        for batch in db.batches(f"{known} ORDER BY user, time, item", _CHUNK):
            stop = start + len(batch)
            self._keys[start:stop] = batch["user"].to_numpy() + 1j * batch["time"].to_numpy()
            self._users[start:stop] = batch["user"].to_numpy()
            self._items[start:stop] = batch["item"].to_numpy()
            start = stop

    def before(self, users: np.ndarray, times: np.ndarray | float) -> np.ndarray:
        """Returns each user's clicks from strictly earlier times: [rows, length], oldest first, padded on the left."""
        keys = users + 1j * times
        order = np.argsort(users)  # Searches in order stay in the cache.
        start = np.empty(len(users), int)
        stop = np.empty(len(users), int)
        start[order] = np.searchsorted(self._users, users[order].astype(np.int32))
        stop[order] = np.searchsorted(self._keys, keys[order])
        indexes = stop[:, None] + np.arange(-self._length, 0)
        beyond = indexes - start[:, None]  # Below 0, it counts back from the end of the earlier history.
        older = PADDING if self._earlier is None else self._earlier[users[:, None], np.minimum(beyond, -1)]
        return np.where(beyond >= 0, self._items[np.maximum(indexes, 0)], older).astype(np.int32)

    def latest(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the users that have clicks, [users], and their histories after all of those, [users, length]."""
        users = np.asarray(self._users[1:][self._users[1:] != self._users[:-1]])
        histories = np.empty((len(users), self._length), np.int32)
        for start in range(0, len(users), _CHUNK):
            histories[start : start + _CHUNK] = self.before(users[start : start + _CHUNK], _FAR_FUTURE)
        return users, histories
