"""The tables behind matches, and looking them up for served rows."""

from collections.abc import Iterator

import numpy as np
import tensorflow as tf
import tf_keras as keras

from cctl_tf.dataset.records import Batch
from cctl_tf.features import match
from cctl_tf.layers.tables import read_rows
from cctl_tf.models.layout import Layout
from cctl_tf.spec import SOURCE, TARGET


class MatchLayout:
    """One match, laid out for some data.

    Attributes:
        domains: How many have profiles: the target, and each source if it follows users.
        shapes: Of its tables, by name. "items" has the content of each of the target's items, for fresh histories.
    """

    def __init__(self, layout: Layout, number: int) -> None:
        self.layout, self.number, self.match = layout, number, layout.architecture.matches[number]
        columns, size = layout.manifest.columns[TARGET], self.match.size
        self.feature, self.user, self.item = (
            columns[self.match.column],
            columns.ids.get("user"),
            columns.ids.get("item"),
        )
        self.domains = 1 + layout.sources if self.match.follows_users else 1
        self.users = layout.indexes(self.user.vocabulary) if self.user else 1
        inputs = self.feature.width + 1 if self.feature.is_dense else layout.indexes(self.feature.vocabulary)
        self.width = self.domains * len(match.FEATURES) + self.match.described
        self.shapes = {
            self.name("basis"): (inputs, size),
            self.name("items"): (layout.indexes(self.item.vocabulary) if self.item else 1, size + 1),
            self.name("profiles"): (self.domains * self.users, 2 * (size + 1)),
        }

    def name(self, table: str) -> str:
        return f"matches/{self.number}/{table}"

    def read_by(self, domain: int) -> list[int]:
        """The domains whose profiles a row reads: its own, and then each source's, with the target's for its own."""
        return [domain, *(0 if other == domain else other for other in range(1, self.domains))]


class Matches(keras.layers.Layer):
    """From records to their matches with their users' whole profiles, [batch, Σ widths].

    Records may have "fresh", [batch or 1, n]: the indexes of further items that the user clicked in the target.

    Args:
        profiles: False leaves users' stored profiles out.
    """

    def __init__(self, layout: Layout, profiles: bool = True) -> None:
        super().__init__()
        self._layouts = tuple(MatchLayout(layout, number) for number in range(len(layout.architecture.matches)))
        shapes = {name: shape for own in self._layouts for name, shape in own.shapes.items()}
        self.tables = {
            name: self.add_weight("table", shape, initializer="zeros", trainable=False)
            for name, shape in shapes.items()
            if profiles or not name.endswith("profiles")
        }

    def call(self, batch: Batch, domain: str) -> tf.Tensor:
        return tf.concat([found for own in self._layouts for found in self._look_up(own, batch, domain)], axis=1)

    def _look_up(self, own: MatchLayout, batch: Batch, domain: str) -> Iterator[tf.Tensor]:
        rows, size = tf.shape(batch["ids"])[0], own.match.size
        if domain == SOURCE and not own.match.shared:
            yield tf.zeros([rows, own.width])
            return
        columns = own.layout.manifest.columns[domain]
        contents = match.content(columns.read(batch, own.match.column), self.tables[own.name("basis")])
        user = tf.zeros([rows], tf.int32)
        if own.user and (domain == TARGET or own.match.follows_users):
            user = columns.read(batch, own.user.name)[:, 0]
            user = tf.where(user < own.users, user, 0)
        starts = np.array([own.read_by(number) for number in range(own.domains)], np.int32) * own.users
        start = tf.gather(starts[1:], batch["source"]) if domain == SOURCE and own.domains > 1 else starts[:1]
        for place in range(own.domains):
            clicked = passed = tf.zeros([rows, size + 1])
            if own.name("profiles") in self.tables:
                clicked, passed = tf.split(
                    read_rows(self.tables[own.name("profiles")], start[:, place] + user), 2, axis=1
                )
            if "fresh" in batch and not place:
                items, fresh = self.tables[own.name("items")], batch["fresh"]
                clicked += tf.reduce_sum(
                    read_rows(items, tf.where((fresh > 0) & (fresh < items.shape[0]), fresh, 0)), 1
                )
            yield match.likeness(contents, clicked, passed)
        yield match.DESCRIBED_SCALE * contents[:, : own.match.described]
