"""Drawing non-events: rows with an event's user and context, and with an item that the user did not have.

Half of the draws are even over the items, and half go by popularity, since popular items are the hard ones to rank
against. Each is weighted by the inverse of its chance, so that together they stand for the whole catalogue evenly. A
drawn item brings the item columns of one of its own events, so those columns cannot tell a non-event from an event.
"""

import dataclasses

import numpy as np

from cctl_tf.dataset import event_logs
from cctl_tf.dataset.event_logs import EventLog
from cctl_tf.features.columns import Columns
from cctl_tf.io import sql

_REDRAWS = 3  # A draw that is still an item of the user's own is then dropped.


@dataclasses.dataclass(frozen=True)
class Drawer:
    """Draws the non-events of one domain. A source's are of its own items.

    Attributes:
        items: A query of the staged events whose items may be drawn, with `n`, the events that each stands for.
        had: The `pair_keys` that must not be drawn.
    """

    db: sql.Database
    columns: Columns
    items: str
    had: np.ndarray

    def beside(self, events: str, count: int, name: str) -> str:
        """Returns a query of some staged events, and of `count` non-events for each with the event's `key`.

        Args:
            name: A name for the table of draws, which is also what seeds them.
        """
        db = self.db
        log = EventLog.read(db, events, self.columns)
        if not len(log.place):
            return events
        item_id = self.columns.ids["item"].staged
        pool = db.table(f"SELECT place, hash({item_id}) AS item, source, n FROM ({self.items}) ORDER BY place")
        places, items, sources, amounts = (column.to_numpy() for column in pool.columns)
        random = np.random.default_rng([*name.encode(), *[db.partition] * bool(db.partition)])
        parts = []
        for source in np.intersect1d(log.source, sources):
            rows = np.flatnonzero(log.source == source).repeat(count)
            own = np.flatnonzero(sources == source)
            drawn, weight = self._draw(log.user[rows], items[own], amounts[own], random)
            is_kept = weight > 0
            parts.append((log.place[rows][is_kept], places[own][drawn][is_kept], weight[is_kept]))
        if not parts:
            return events
        event, item, weight = map(np.concatenate, zip(*parts, strict=True))
        table = event_logs.register(db, name, event=event, item=item, weight=weight, draw=np.arange(len(event)))

        of_item = [feature.staged for feature in self.columns.logged if feature.token == "item"]
        replaced = [f"item.{column} AS {column}" for column in of_item]
        replaced += ["false AS label", "event.weight * drawn.weight AS weight", "hash(event.place, draw) AS place"]
        db.run(
            f"CREATE TABLE {name}_rows AS FROM ({events}) UNION ALL BY NAME"
            f" SELECT event.* REPLACE ({', '.join(replaced)}) FROM {table} drawn"
            f" JOIN ({events}) event ON event.place = drawn.event JOIN ({self.items}) item ON item.place = drawn.item"
            " ORDER BY place"
        )
        return f"FROM {name}_rows"

    def _draw(
        self, users: np.ndarray, items: np.ndarray, amounts: np.ndarray, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each of the `users`, the index of one of the rows of `items`, and its weight, which may be 0."""
        _, item, rows_of_item = np.unique(items, return_inverse=True, return_counts=True)
        even = 1 / len(rows_of_item)
        chance = (even + np.bincount(item, amounts) / amounts.sum()) / 2
        cumulative = np.cumsum((chance / rows_of_item)[item])
        drawn = np.zeros(len(users), int)
        pending = np.arange(len(users))
        for _ in range(1 + _REDRAWS):
            points = random.permutation((np.arange(len(pending)) + random.random()) / max(len(pending), 1))
            drawn[pending] = np.minimum(np.searchsorted(cumulative, points), len(items) - 1)
            pending = pending[_is_in(event_logs.pair_keys(users[pending], items[drawn[pending]]), self.had)]
        weight = even / chance[item[drawn]]
        weight[pending] = 0
        return drawn, weight


def _is_in(keys: np.ndarray, sorted_keys: np.ndarray) -> np.ndarray:
    if not len(sorted_keys):
        return np.zeros(len(keys), bool)
    return sorted_keys[np.searchsorted(sorted_keys, keys) % len(sorted_keys)] == keys
