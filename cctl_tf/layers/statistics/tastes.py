"""Serving collaborative filtering: a user's history against the item model. `statistics.tastes` has the formulas."""

import types
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from cctl_tf.dataset.records import Batch
from cctl_tf.features.tensors import row_of_each
from cctl_tf.layers.statistics.base import StatisticLayer
from cctl_tf.layers.tables import read_rows
from cctl_tf.spec import SOURCE, TARGET
from cctl_tf.statistics.tastes import Tastes, item_model, reading
from cctl_tf.statistics.tastes.histories import SUMS, Outcomes
from cctl_tf.statistics.tastes.statistic import HISTORY_TABLES

# The keys in a batch of the items that a request says its user has clicked on each side, [batch or 1, n]
REQUEST_CLICKS = {TARGET: "target_clicks", SOURCE: "source_clicks"}
_LISTED = {TARGET: [1.0, 0.0], SOURCE: [0.0, 1.0]}
_TENSORFLOW = types.SimpleNamespace(  # Under NumPy's names, for the formulas that both compute
    arcsinh=tf.asinh, log1p=tf.math.log1p, maximum=tf.maximum, minimum=tf.minimum, sqrt=tf.sqrt, stack=tf.stack
)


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


class TastesLayer(StatisticLayer):
    """Rows with one user and the same REQUEST_CLICKS share the work on their history.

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
        history, entries = self._histories(batch, self._nodes(batch, side, "user"))

        rates = tf.convert_to_tensor(self.tables["rates"])
        stored = Outcomes.of(_columns(entries.sums), _columns(rates), _TENSORFLOW)
        outcomes = stored._replace(clicked=tf.maximum(stored.clicked, tf.reduce_max(entries.listed, axis=1)))
        values = item_model.scaled(
            outcomes,
            _columns(read_rows(self.tables["item_totals"], entries.item)),
            by_user=lambda amounts: tf.math.unsorted_segment_sum(amounts, entries.history, entries.histories),
            of_user=lambda amounts: tf.gather(amounts, entries.history),
            library=_TENSORFLOW,
        )
        met_per_entry = (outcomes.clicked - stored.clicked) * tf.reduce_max(entries.listed / rates, axis=1)
        further_met = tf.math.unsorted_segment_sum(met_per_entry, entries.history, entries.histories)
        user_totals = values.user_totals + tf.pad(tf.expand_dims(further_met, 1), [[0, 0], [1, 1]])
        features = reading.degree_features(tf.gather(user_totals, history), _TENSORFLOW)
        features += reading.degree_features(read_rows(self.tables["item_totals"], items), _TENSORFLOW)
        if taste.rank:
            features += self._factor_features(entries, values, history, items)
        if taste.neighbours or taste.meetings:
            features += self._looked_up_features(entries, values, history, items, side)
        return tf.ensure_shape(tf.concat(features, axis=1), [None, self.statistic.width])

    def _nodes(self, batch: Batch, side: str, token: str) -> tf.Tensor:
        """Each row's "user" or "item" node, [batch]."""
        if side == SOURCE and self.statistic.nodes(token).source_start is None:
            return tf.zeros(tf.shape(batch["ids"])[:1], tf.int32)
        indexes = tf.convert_to_tensor(self.categories(batch, side, self.columns[side].id_names[token]))
        return self.statistic.to_nodes(indexes, token, side == SOURCE, tf)

    def _histories(self, batch: Batch, users: tf.Tensor) -> tuple[tf.Tensor, _Entries]:
        """The number of each row's history, [batch], and the entries of all of them."""
        sides = (TARGET, SOURCE) if self.statistic.taste.with_sources else (TARGET,)
        clicks = {
            side: self.statistic.to_nodes(batch[REQUEST_CLICKS[side]], "item", side == SOURCE, tf)
            for side in sides
            if REQUEST_CLICKS[side] in batch and self.statistic.taste.label == 0  # They are of the first label.
        }
        keys = tf.cast(users, tf.int64)
        for number, listed in enumerate(clicks.values()):  # A hash of the user and the lists, modulo 2⁶⁴
            multipliers = np.random.default_rng(number).integers(2**63, size=listed.shape[1])
            keys += tf.reduce_sum(tf.cast(listed, tf.int64) * multipliers, axis=1)
        distinct, history = tf.unique(keys)
        first_rows = tf.math.unsorted_segment_min(tf.range(tf.size(users)), history, tf.size(distinct))

        entries = self._stored_entries(tf.gather(users, first_rows))
        if clicks:
            lists = {side: tf.gather(listed, first_rows % tf.shape(listed)[0]) for side, listed in clicks.items()}
            entries = self._with_clicks(entries, lists)
        return history, entries

    def _stored_entries(self, users: tf.Tensor) -> _Entries:
        if "starts" not in self.tables:
            nothing = tf.zeros([0], tf.int32)
            return _Entries(nothing, nothing, tf.zeros([0, len(SUMS)]), tf.zeros([0, 2]), tf.size(users))
        starts, stops = (read_rows(self.tables["starts"], users + step) for step in (0, 1))
        splits, indexes = tf.raw_ops.RaggedRange(starts=starts, limits=stops, deltas=1, Tsplits=tf.int32)
        sums = tf.cast(read_rows(self.tables["sums"], indexes), tf.float32)
        history = tf.cast(row_of_each(tf.RaggedTensor.from_row_splits(indexes, splits, validate=False)), tf.int32)
        listed = tf.zeros([tf.size(indexes), 2])
        return _Entries(history, read_rows(self.tables["items"], indexes), sums, listed, tf.size(users))

    def _with_clicks(self, stored: _Entries, lists: dict[str, tf.Tensor]) -> _Entries:
        """Adds each side's clicks, [histories, n]. A click that is stored already, or is listed twice, counts once."""
        keys = [self._keys(stored.history, stored.item)]
        flags = [stored.listed]
        for side, listed in lists.items():
            cells = tf.where(listed > 0)
            keys.append(self._keys(cells[:, 0], tf.gather_nd(listed, cells)))
            flags.append(tf.tile([_LISTED[side]], [tf.shape(cells)[0], 1]))
        distinct, entry = tf.unique(tf.concat(keys, axis=0))  # The stored entries stay first.
        item_count = self.statistic.nodes("item").total
        return _Entries(
            history=tf.cast(distinct // item_count, tf.int32),
            item=tf.cast(distinct % item_count, tf.int32),
            sums=tf.pad(stored.sums, [[0, tf.size(distinct) - tf.size(stored.item)], [0, 0]]),
            listed=tf.math.unsorted_segment_max(tf.concat(flags, axis=0), entry, tf.size(distinct)),
            histories=stored.histories,
        )

    def _keys(self, history: tf.Tensor, item: tf.Tensor) -> tf.Tensor:
        return tf.cast(history, tf.int64) * self.statistic.nodes("item").total + tf.cast(item, tf.int64)

    def _factor_features(
        self, entries: _Entries, values: item_model.Scaled, history: tf.Tensor, items: tf.Tensor
    ) -> list[tf.Tensor]:
        distinct_items, column = tf.unique(entries.item)
        factors = read_rows(self.tables["factors"], distinct_items)
        coordinates = tf.transpose(tf.stack([entries.history, column]))
        shape = tf.cast([entries.histories, tf.size(distinct_items)], tf.int64)

        def times_factors(matrix: tf.Tensor) -> tf.Tensor:
            with tf.device("CPU"):  # A GPU would add in no fixed order.
                product = tf.raw_ops.SparseTensorDenseMatMul(
                    a_indices=coordinates, a_values=matrix, a_shape=shape, b=factors
                )
            return tf.gather(product, history)

        return reading.factor_features(
            times_factors(values.clicks),
            times_factors(values.residuals),
            read_rows(self.tables["factors"], items),
            read_rows(self.tables["audiences"], items),
            tf.convert_to_tensor(self.tables["singular_values"]),
            _TENSORFLOW,
        )

    def _looked_up_features(
        self, entries: _Entries, values: item_model.Scaled, history: tf.Tensor, items: tf.Tensor, side: str
    ) -> list[tf.Tensor]:
        """The parts that look for items in a history: the candidate's neighbours, and the candidate itself."""
        taste = self.statistic.taste
        wanted = tf.expand_dims(items, 1)
        if taste.neighbours:
            wanted = tf.concat([wanted, read_rows(self.tables["neighbours"], items)], axis=1)
        # A hash join: `unique` numbers the entries' own keys first, so any higher number is a pair that has not met.
        entry_keys = self._keys(entries.history, entries.item)
        wanted_keys = tf.reshape(self._keys(tf.expand_dims(history, 1), wanted), [-1])
        numbers = tf.unique(tf.concat([entry_keys, wanted_keys], axis=0))[1][tf.size(entry_keys) :]
        found = tf.reshape(tf.minimum(numbers, tf.size(entry_keys)), [-1, 1 + taste.neighbours])

        features = []
        if taste.neighbours:
            similarities = read_rows(self.tables["similarities"], items)
            for matrix in (values.clicks, values.residuals):
                at_neighbours = tf.gather(tf.pad(matrix, [[0, 1]]), found[:, 1:])
                features.append(reading.neighbour_feature(at_neighbours, similarities, _TENSORFLOW))
        if taste.meetings:
            sums, listed = (tf.gather(tf.pad(part, [[0, 1], [0, 0]]), found[:, 0]) for part in entries[2:4])
            sums = tf.maximum(sums, tf.gather(listed, [0, 0, 1, 1], axis=1))  # A listed click is a row and a click.
            features.append(tf.math.log1p(tf.gather(sums, reading.meeting_order(side == SOURCE), axis=1)))
        return features


def _columns(values: tf.Tensor) -> list[tf.Tensor]:
    """From [n, width] to a tensor of [n] for each column. On a CPU that is faster by way of the transpose."""
    return tf.unstack(tf.transpose(values))
