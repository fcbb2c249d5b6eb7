"""Serving collaborative filtering: a user's history against the item model. `statistics.tastes` has the formulas."""

import math
from typing import NamedTuple

import tensorflow as tf

from cctl_tf.dataset.records import Batch
from cctl_tf.features.tensors import find
from cctl_tf.layers.statistics.graph import FACTOR_CANDIDATES, LISTED, TENSORFLOW, GraphLayer, Requests
from cctl_tf.layers.tables import read_rows
from cctl_tf.spec import SOURCE, TARGET
from cctl_tf.statistics.tastes import Tastes, item_model, reading
from cctl_tf.statistics.tastes.histories import SUMS, Outcomes
from cctl_tf.statistics.tastes.statistic import HISTORY_TABLES


class _Entries(NamedTuple):
    """The entries of the distinct histories in a batch, which are numbered from 0.

    Attributes:
        history, item: Those of each entry, [entries].
        sums: What is stored of it, [entries, len(SUMS)].
        listed: Whether the request lists it as a click in the target, and in the sources, [entries, 2].
        histories: How many there are.
    """

    history: tf.Tensor
    item: tf.Tensor
    sums: tf.Tensor
    listed: tf.Tensor
    histories: tf.Tensor


class _Links(NamedTuple):
    """The neighbours of a batch's items that may be in their rows' histories. Each is [links].

    Attributes:
        row, place: The row of the batch, and the place among its item's neighbours.
        entry: That of the neighbour, or the number of entries if the history lacks it after all.
    """

    row: tf.Tensor
    place: tf.Tensor
    entry: tf.Tensor
    similarity: tf.Tensor

    def terms(self, values: tf.Tensor) -> tf.Tensor:
        """From a value for each entry to that of each link, times its similarity."""
        return tf.gather(tf.pad(values, [[0, 1]]), self.entry) * self.similarity


class TastesLayer(GraphLayer):
    """Reads stored histories, with any clicks that a request lists.

    A request lists clicks without the non-clicks that came with them. In R or in the user's bias they would pass for a
    user who clicks everything, and raise every score. So they join only C and the meetings, and each counts towards
    the user's degree as the 1 / rate items that it takes to get a click.
    """

    statistic_class = Tastes
    personal_tables = HISTORY_TABLES
    statistic: Tastes

    def call(self, batch: Batch, side: str) -> tf.Tensor:
        taste = self.statistic.taste
        items = self._nodes(batch, side, "item")
        history, requests = self._distinct_requests(batch, side)
        entries = self._entries(requests)
        values = self._scaled(entries)
        features = reading.degree_features(tf.gather(values.user_totals, history), TENSORFLOW)
        features += reading.degree_features(read_rows(self.tables["item_totals"], items), TENSORFLOW)
        if taste.rank:
            features += self._factor_features(entries, values, history, items)
        if taste.neighbours:
            links = self._links(entries, history, items)
            for matrix in (values.clicks, values.residuals):
                sums = tf.math.unsorted_segment_sum(links.terms(matrix), links.row, tf.size(items))
                features.append(reading.neighbour_feature(sums, TENSORFLOW))
        if taste.meetings:
            features.append(self._meetings(entries, history, items, side))
        return tf.ensure_shape(tf.concat(features, axis=1), [None, self.statistic.width])

    @property
    def retrieves(self) -> bool:
        return super().retrieves and self.statistic.taste.label == 0

    def item_scores(self, requests: Requests) -> list[tf.Tensor]:
        if not self.retrieves:
            return []
        entries = self._entries(self._as_nodes(requests))
        values = self._scaled(entries)
        scores = []
        if "factors" in self.tables:
            factors = read_rows(self.tables["factors"], tf.range(min(self.statistic.candidates, FACTOR_CANDIDATES)))
            scores += [tf.matmul(users, factors, transpose_b=True) for users in self._user_factors(entries, values)]
        if "neighbours" in self.tables:  # Similarity is symmetric, so a clicked item's neighbours are the candidates.
            is_listed = (values.clicks > 0) & (entries.item < self.tables["neighbours"].shape[0])
            clicked = tf.where(is_listed)[:, 0]
            items = tf.gather(entries.item, clicked)
            strengths = read_rows(self.tables["similarities"], items) * tf.gather(values.clicks, clicked)[:, None]
            neighbours = read_rows(self.tables["neighbours"], items)
            history = tf.gather(entries.history, clicked)
            scores.append(self._summed_links(history, neighbours, strengths, entries.histories))
        return scores

    def clicked_neighbours(self, batch: Batch) -> tuple[tf.Tensor, tf.Tensor]:
        items = self._nodes(batch, TARGET, "item")
        history, requests = self._distinct_requests(batch, TARGET)
        entries = self._entries(requests)
        links = self._links(entries, history, items)
        neighbours = read_rows(self.tables["neighbours"], items)
        cells = tf.stack([links.row, links.place], axis=1)
        terms = links.terms(self._scaled(entries).clicks)
        return neighbours, tf.scatter_nd(cells, terms, tf.shape(neighbours, tf.int64))

    @property
    def _sides(self) -> tuple[str, ...]:
        return super()._sides if self.statistic.taste.label == 0 else ()  # Listed clicks are of the first label.

    def _scaled(self, entries: _Entries) -> item_model.Scaled:
        rates = tf.convert_to_tensor(self.tables["rates"])
        stored = Outcomes.of(_columns(entries.sums), _columns(rates), TENSORFLOW)
        outcomes = stored._replace(clicked=tf.maximum(stored.clicked, tf.reduce_max(entries.listed, axis=1)))
        values = item_model.scaled(
            outcomes,
            _columns(read_rows(self.tables["item_totals"], entries.item)),
            by_user=lambda amounts: tf.math.unsorted_segment_sum(amounts, entries.history, entries.histories),
            of_user=lambda amounts: tf.gather(amounts, entries.history),
            library=TENSORFLOW,
        )
        met_per_entry = (outcomes.clicked - stored.clicked) * tf.reduce_max(entries.listed / rates, axis=1)
        further_met = tf.math.unsorted_segment_sum(met_per_entry, entries.history, entries.histories)
        user_totals = values.user_totals + tf.pad(tf.expand_dims(further_met, 1), [[0, 0], [1, 1]])
        return values._replace(user_totals=user_totals)

    def _entries(self, requests: Requests) -> _Entries:
        history, item, sums = self._stored(requests.users, "sums", len(SUMS))
        stored = _Entries(history, item, sums, tf.zeros([tf.size(item), 2]), tf.size(requests.users))
        return self._with_clicks(stored, dict(requests.clicks)) if requests.clicks else stored

    def _with_clicks(self, stored: _Entries, lists: dict[str, tf.Tensor]) -> _Entries:
        """Adds each side's clicks, [histories, n]. A click that is stored already, or is listed twice, counts once."""
        keys = [self._keys(stored.history, stored.item)]
        flags = [stored.listed]
        for side, listed in lists.items():
            cells = tf.where(listed > 0)
            keys.append(self._keys(cells[:, 0], tf.gather_nd(listed, cells)))
            flags.append(tf.tile([LISTED[side]], [tf.shape(cells)[0], 1]))
        distinct, entry = tf.unique(tf.concat(keys, axis=0))  # The stored entries stay first.
        return _Entries(
            *self._from_keys(distinct),
            sums=tf.pad(stored.sums, [[0, tf.size(distinct) - tf.size(stored.item)], [0, 0]]),
            listed=tf.math.unsorted_segment_max(tf.concat(flags, axis=0), entry, tf.size(distinct)),
            histories=stored.histories,
        )

    def _user_factors(self, entries: _Entries, values: item_model.Scaled) -> list[tf.Tensor]:
        """C·V and R·V, each [histories, rank]."""
        distinct_items, column = tf.unique(entries.item)
        factors = read_rows(self.tables["factors"], distinct_items)
        coordinates = tf.transpose(tf.stack([entries.history, column]))
        shape = tf.cast([entries.histories, tf.size(distinct_items)], tf.int64)

        with tf.device("CPU"):  # A GPU would add in no fixed order.
            return [
                tf.raw_ops.SparseTensorDenseMatMul(a_indices=coordinates, a_values=matrix, a_shape=shape, b=factors)
                for matrix in (values.clicks, values.residuals)
            ]

    def _factor_features(
        self, entries: _Entries, values: item_model.Scaled, history: tf.Tensor, items: tf.Tensor
    ) -> list[tf.Tensor]:
        clicks, residuals = (tf.gather(users, history) for users in self._user_factors(entries, values))
        return reading.factor_features(
            clicks,
            residuals,
            read_rows(self.tables["factors"], items),
            read_rows(self.tables["audiences"], items),
            tf.convert_to_tensor(self.tables["singular_values"]),
            TENSORFLOW,
        )

    def _find(self, entries: _Entries, history: tf.Tensor, items: tf.Tensor) -> tf.Tensor:
        """The entry of each history and item, [n], or the number of entries where they have none."""
        return tf.ensure_shape(find(self._keys(entries.history, entries.item), self._keys(history, items)), [None])

    def _links(self, entries: _Entries, history: tf.Tensor, items: tf.Tensor) -> _Links:
        least_size = tf.cast(reading.FILTER_CELLS_PER_ENTRY * tf.size(entries.item) + 1, tf.float32)
        size = tf.bitwise.left_shift(2, tf.cast(tf.math.log(least_size) / math.log(2), tf.int32))
        occupied = reading.filter_cells(entries.history, entries.item, size)
        is_occupied = tf.scatter_nd(occupied[:, None], tf.ones_like(occupied, tf.bool), size[None])
        neighbours = read_rows(self.tables["neighbours"], items)
        cells = tf.where(tf.gather(is_occupied, reading.filter_cells(history[:, None], neighbours, size)))
        row, place = tf.unstack(cells, num=2, axis=1)
        entry = self._find(entries, tf.gather(history, row), tf.gather_nd(neighbours, cells))
        return _Links(row, place, entry, tf.gather_nd(read_rows(self.tables["similarities"], items), cells))

    def _meetings(self, entries: _Entries, history: tf.Tensor, items: tf.Tensor, side: str) -> tf.Tensor:
        entry = self._find(entries, history, items)
        sums, listed = (tf.gather(tf.pad(part, [[0, 1], [0, 0]]), entry) for part in (entries.sums, entries.listed))
        sums = tf.maximum(sums, tf.gather(listed, [0, 0, 1, 1], axis=1))  # A listed click is a row and a click.
        return tf.math.log1p(tf.gather(sums, reading.meeting_order(side == SOURCE), axis=1))


def _columns(values: tf.Tensor) -> list[tf.Tensor]:
    """From [n, width] to a tensor of [n] for each column. On a CPU that is faster by way of the transpose."""
    return tf.unstack(tf.transpose(values))
