"""What the layers of statistics of users and items together have in common."""

import types
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from cctl_tf.dataset.records import Batch
from cctl_tf.features.tensors import row_of_each
from cctl_tf.layers.statistics.base import StatisticLayer
from cctl_tf.layers.tables import read_rows
from cctl_tf.spec import SOURCE, TARGET
from cctl_tf.statistics.graph import GraphStatistic

# The keys in a batch of the items that a request says its user has clicked on each side, [batch or 1, n]
REQUEST_CLICKS = {TARGET: "target_clicks", SOURCE: "source_clicks"}
LISTED = {TARGET: [1.0, 0.0], SOURCE: [0.0, 1.0]}
FACTOR_CANDIDATES = 2**13  # Factors' products retrieve among so many of the commonest items. Rarer ones' are small.


def _take(table: Any, rows: tf.Tensor) -> tf.Tensor:
    return read_rows(table, rows) if isinstance(table, tf.Variable) else tf.gather(table, rows)


TENSORFLOW = types.SimpleNamespace(  # Under NumPy's names, for the formulas that both compute
    arcsinh=tf.asinh,
    as_float=lambda bits: tf.bitcast(bits, tf.float32),
    log1p=tf.math.log1p,
    max=tf.reduce_max,
    maximum=tf.maximum,
    minimum=tf.minimum,
    sqrt=tf.sqrt,
    stack=tf.stack,
    take=_take,
    where=tf.where,
)


class Requests(NamedTuple):
    """Some users, [users], and the items that each is said to have clicked on each side, [users or 1, n]."""

    users: tf.Tensor
    clicks: Mapping[str, tf.Tensor]


class GraphLayer(StatisticLayer):
    """Rows with one user and the same REQUEST_CLICKS share the work on their history."""

    statistic: GraphStatistic

    @property
    def retrieves(self) -> bool:
        """Whether it has any `item_scores`."""
        return "factors" in self.tables or "neighbours" in self.tables

    def item_scores(self, requests: Requests) -> list[tf.Tensor]:
        """Cheap scores to retrieve candidates by. Each is [users, n], for the first n indexes of the target's items."""
        raise NotImplementedError

    def clicked_neighbours(self, batch: Batch) -> tuple[tf.Tensor, tf.Tensor]:
        """For target rows: some item nodes, and each one's term in the sum over the user's clicks, each [batch, n].

        It needs a table of "neighbours".
        """
        raise NotImplementedError

    @property
    def _sides(self) -> tuple[str, ...]:
        """Those whose listed clicks it takes."""
        return (TARGET, SOURCE) if self.statistic.with_sources else (TARGET,)

    def _nodes(self, batch: Batch, side: str, token: str) -> tf.Tensor:
        """Each row's "user" or "item" node, [batch]."""
        if side == SOURCE and self.statistic.nodes(token).source_start is None:
            return tf.zeros(tf.shape(batch["ids"])[:1], tf.int32)
        indexes = tf.convert_to_tensor(self.categories(batch, side, self.columns[side].id_names[token]))
        return self.statistic.to_nodes(indexes, token, side == SOURCE, tf)

    def _as_nodes(self, requests: Requests) -> Requests:
        """From the target's indexes to nodes, with a list for each user."""
        users = self.statistic.to_nodes(requests.users, "user", False, tf)
        return self._select(Requests(users, self._listed_nodes(requests.clicks)), tf.range(tf.size(users)))

    def _listed_nodes(self, clicks: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        sides = (side for side in self._sides if side in clicks)
        return {side: self.statistic.to_nodes(clicks[side], "item", side == SOURCE, tf) for side in sides}

    @staticmethod
    def _select(requests: Requests, rows: tf.Tensor) -> Requests:
        clicks = {side: tf.gather(listed, rows % tf.shape(listed)[0]) for side, listed in requests.clicks.items()}
        return Requests(tf.gather(requests.users, rows), clicks)

    def _distinct_requests(self, batch: Batch, side: str) -> tuple[tf.Tensor, Requests]:
        """The number of each row's history, [batch], and the nodes behind each of those."""
        users = self._nodes(batch, side, "user")
        clicks = self._listed_nodes({side: batch[key] for side, key in REQUEST_CLICKS.items() if key in batch})
        keys = tf.cast(users, tf.int64)
        for number, listed in enumerate(clicks.values()):  # A hash of the user and the lists, modulo 2⁶⁴
            multipliers = np.random.default_rng(number).integers(2**63, size=listed.shape[1])
            keys += tf.reduce_sum(tf.cast(listed, tf.int64) * multipliers, axis=1)
        distinct, history = tf.unique(keys)
        first_rows = tf.math.unsorted_segment_min(tf.range(tf.size(users)), history, tf.size(distinct))
        return history, self._select(Requests(users, clicks), first_rows)

    def _stored(self, users: tf.Tensor, name: str, width: int) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Some users' entries: each one's history and item, [entries], and its row of a table, [entries, width]."""
        if "starts" not in self.tables:
            return tf.zeros([0], tf.int32), tf.zeros([0], tf.int32), tf.zeros([0, width])
        starts, stops = (read_rows(self.tables["starts"], users + step) for step in (0, 1))
        splits, indexes = tf.raw_ops.RaggedRange(starts=starts, limits=stops, deltas=1, Tsplits=tf.int32)
        history = tf.cast(row_of_each(tf.RaggedTensor.from_row_splits(indexes, splits, validate=False)), tf.int32)
        values = tf.cast(read_rows(self.tables[name], indexes), tf.float32)
        return history, read_rows(self.tables["items"], indexes), values

    def _keys(self, history: tf.Tensor, item: tf.Tensor) -> tf.Tensor:
        return tf.cast(history, tf.int64) * self.statistic.nodes("item").total + tf.cast(item, tf.int64)

    def _from_keys(self, keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        items = self.statistic.nodes("item").total
        return tf.cast(keys // items, tf.int32), tf.cast(keys % items, tf.int32)

    def _summed_links(self, history: tf.Tensor, items: tf.Tensor, strengths: tf.Tensor, users: tf.Tensor) -> tf.Tensor:
        """Adds up links, [entries, n], by their history, [entries], and their item: [users, the target's items]."""
        count = self.statistic.candidates
        cells = tf.where(items < count, history[:, None] * count + items, -1)
        return tf.reshape(tf.math.unsorted_segment_sum(strengths, cells, users * count), [-1, count])
