"""Serving affinities: a user's history against the item model. `statistics.affinities` has the formulas."""

from typing import NamedTuple

import tensorflow as tf

from cctl_tf.dataset.records import Batch
from cctl_tf.features.tensors import find
from cctl_tf.layers.statistics.graph import FACTOR_CANDIDATES, LISTED, TENSORFLOW, GraphLayer, Requests
from cctl_tf.layers.tables import read_rows
from cctl_tf.spec import SOURCE, TARGET
from cctl_tf.statistics.affinities import Affinities, links, reading
from cctl_tf.statistics.affinities.item_model import ItemModel, scale
from cctl_tf.statistics.affinities.statistic import HISTORY_TABLES


class _Entries(NamedTuple):
    """Those of some histories, each history's together and its latest first. `counts` is [entries, 2]."""

    history: tf.Tensor
    item: tf.Tensor
    counts: tf.Tensor


class AffinitiesLayer(GraphLayer):
    """Items that a request lists count as the user's latest, unless they are stored already."""

    statistic_class = Affinities
    personal_tables = HISTORY_TABLES
    statistic: Affinities

    def call(self, batch: Batch, side: str) -> tf.Tensor:
        if not self.statistic.width:
            return tf.zeros([tf.shape(batch["ids"])[0], 0])
        items = self._nodes(batch, side, "item")
        history, requests = self._distinct_requests(batch, side)
        entries = self._entries(requests)
        entry = find(self._keys(entries.history, entries.item), self._keys(history, items))
        meetings = tf.gather(tf.pad(entries.counts, [[0, 1], [0, 0]]), entry)
        users = self._summaries(entries, tf.size(requests.users))
        slots = self.statistic.affinity.slots
        blocks = reading.features(self._model, slots, users, history, items, meetings, side == SOURCE, TENSORFLOW)
        return tf.ensure_shape(tf.concat(blocks, axis=1), [None, self.statistic.width])

    def had(self, requests: Requests) -> tf.Tensor:
        """The items that the users have had in the target, as pairs of a user's number and an index, [pairs, 2]."""
        entries = self._entries(self._as_nodes(requests))
        return tf.gather_nd(tf.stack([entries.history, entries.item], axis=1), tf.where(entries.counts[:, 0] > 0))

    def item_scores(self, requests: Requests) -> list[tf.Tensor]:
        model = self._model
        count = tf.size(requests.users)
        users = self._summaries(self._entries(self._as_nodes(requests)), count)
        scores = []
        if model.factors is not None:
            items = tf.range(min(self.statistic.candidates, FACTOR_CANDIDATES))
            degrees = reading.item_degrees(read_rows(model.item_totals, items))
            scores.append(tf.matmul(users.vectors, read_rows(model.factors, items) / scale(degrees), transpose_b=True))
            # Those products favour popular items, and these cosines do not.
            scores.append(tf.matmul(users.vectors, model.directions, transpose_b=True))
        if model.neighbours is not None:
            scores.append(self._linked(model.neighbours, users.latest, tf.ones([reading.LATEST])))
        if model.transitions is not None:
            fading = tf.constant(reading.FADING.sum(axis=1))
            scores.append(self._linked(model.transitions, users.latest[:, : len(reading.FADING)], fading))
        return scores

    def clicked_neighbours(self, batch: Batch) -> tuple[tf.Tensor, tf.Tensor]:
        items = self._nodes(batch, TARGET, "item")[:, None]
        history, requests = self._distinct_requests(batch, TARGET)
        latest = tf.gather(self._summaries(self._entries(requests), tf.size(requests.users)).latest, history)
        slots = self.statistic.affinity.slots
        return latest, links.strengths(self.tables["neighbours"], slots, latest, items, TENSORFLOW)

    @property
    def _model(self) -> ItemModel:
        return ItemModel(*map(self.tables.get, ItemModel._fields))

    def _linked(self, table: tf.Variable, latest: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        """The summed links from the users' `latest` items, [users, n], whose `weights` are [n]."""
        slots = self.statistic.affinity.slots
        cells = tf.where(latest > 0)
        history, rank = tf.unstack(tf.cast(cells, tf.int32), axis=1)
        rows = tf.gather_nd(latest, cells)[:, None] * slots + tf.range(slots)
        strengths, quotients = links.unpack(read_rows(table, rows), TENSORFLOW)
        strengths *= tf.gather(weights, rank)[:, None]
        return self._summed_links(history, quotients * slots + tf.range(slots), strengths, tf.shape(latest)[0])

    def _entries(self, requests: Requests) -> _Entries:
        stored = _Entries(*self._stored(requests.users, "counts", 2))
        if not requests.clicks:
            return stored
        keys = [self._keys(stored.history, stored.item)]
        counts = [stored.counts]
        for side, listed in requests.clicks.items():
            latest_first = tf.reverse(listed, [1])
            cells = tf.where(latest_first > 0)
            keys.append(self._keys(cells[:, 0], tf.gather_nd(latest_first, cells)))
            counts.append(tf.tile([LISTED[side]], [tf.shape(cells)[0], 1]))
        distinct, entry = tf.unique(tf.concat(keys, axis=0))  # The stored entries stay first.
        history, item = self._from_keys(distinct)
        merged = _Entries(history, item, tf.math.unsorted_segment_max(tf.concat(counts, 0), entry, tf.size(distinct)))
        is_stored = tf.cast(tf.range(tf.size(distinct)) < tf.size(stored.item), tf.int32)
        order = tf.math.top_k(-(2 * history + is_stored), tf.size(distinct)).indices  # A stable sort
        return _Entries(*(tf.gather(column, order) for column in merged))

    def _summaries(self, entries: _Entries, count: tf.Tensor) -> reading.Users:
        totals = tf.math.unsorted_segment_sum(tf.sign(entries.counts), entries.history, count)
        rank = tf.range(tf.size(entries.item)) - tf.searchsorted(entries.history, entries.history)
        cells = tf.where(rank < reading.LATEST, entries.history * reading.LATEST + rank, -1)
        latest = tf.math.unsorted_segment_sum(entries.item, cells, count * reading.LATEST)
        vectors = None
        if "factors" in self.tables:
            items, column = tf.unique(entries.item)
            factors = read_rows(self.tables["factors"], items)
            sums = tf.sparse.segment_sum(factors, column, entries.history, num_segments=count)
            vectors = tf.ensure_shape(sums, [None, factors.shape[1]])
        return reading.Users(totals, vectors, tf.reshape(latest, [-1, reading.LATEST]))
