"""Serving a match: the candidate's content against its user's profiles. `statistics.matches` has the formulas."""

import numpy as np
import tensorflow as tf

from cctl_tf.dataset.records import Batch
from cctl_tf.layers.statistics.base import StatisticLayer
from cctl_tf.layers.tables import read_rows
from cctl_tf.spec import SOURCE, TARGET
from cctl_tf.statistics.matches import CONTENT_SCALE, LEAST_SQUARED_NORM, LIKENESS_SCALES, ProfileMatch


class ProfileMatchLayer(StatisticLayer):
    """Records may also have "fresh", [batch or 1, n]: further items that the user has clicked in the target."""

    statistic_class = ProfileMatch
    personal_tables = ("profiles",)
    statistic: ProfileMatch

    def call(self, batch: Batch, side: str) -> tf.Tensor:
        statistic = self.statistic
        match = statistic.match
        rows = tf.shape(batch["ids"])[0]
        if side == SOURCE and not match.shared:
            return tf.zeros([rows, statistic.width])
        candidates = self._contents(self.cells(batch, side, match.column))
        user = tf.zeros([rows], tf.int32)
        if statistic.user and (side == TARGET or match.follows_users):
            user = self.categories(batch, side, statistic.user)
            user = tf.where(user < statistic.users, user, 0)

        # For a row of each domain, where each of the profiles that it reads starts
        starts = statistic.users * np.array([statistic.read_by(d) for d in range(statistic.domains)], np.int32)
        start = tf.gather(starts[1:], batch["source"]) if side == SOURCE and statistic.domains > 1 else starts[:1]
        features = []
        for number in range(statistic.domains):
            clicked = passed_over = tf.zeros([rows, match.size + 1])
            if "profiles" in self.tables:
                clicked, passed_over = tf.split(read_rows(self.tables["profiles"], start[:, number] + user), 2, axis=1)
            if "fresh" in batch and number == 0:
                clicked += self._sum_of_items(batch["fresh"])
            features.append(_likeness(candidates, clicked, passed_over))
        return tf.concat([*features, CONTENT_SCALE * candidates[:, : match.described]], axis=1)

    def _contents(self, cells: tf.Tensor) -> tf.Tensor:
        """From [batch, width] to [batch, size]."""
        cells = tf.convert_to_tensor(cells)
        basis = tf.convert_to_tensor(self.tables["basis"])
        if cells.dtype.is_floating:
            is_given = tf.cast(tf.reduce_any(cells != 0, axis=1, keepdims=True), tf.float32)
            return tf.math.l2_normalize(tf.concat([cells, -is_given], axis=1) @ basis, axis=1)
        words = tf.where((cells > 0) & (cells < basis.shape[0]))
        sums = tf.sparse.segment_sum(basis, tf.gather_nd(cells, words), words[:, 0], num_segments=tf.shape(cells)[0])
        return tf.math.l2_normalize(tf.ensure_shape(sums, [None, basis.shape[1]]), axis=1)

    def _sum_of_items(self, items: tf.Tensor) -> tf.Tensor:
        """From items' indexes, [batch, n], to the sum of their contents with its count, [batch, size + 1]."""
        table = self.tables["items"]
        return tf.reduce_sum(read_rows(table, tf.where((items > 0) & (items < table.shape[0]), items, 0)), axis=1)


def _likeness(candidates: tf.Tensor, clicked: tf.Tensor, passed_over: tf.Tensor) -> tf.Tensor:
    """From contents, [batch, size], and a profile's two sums, each [batch, size + 1], to [batch, 3]."""
    with_clicked = tf.reduce_sum(candidates * clicked[:, :-1], axis=1)
    with_passed_over = tf.reduce_sum(candidates * passed_over[:, :-1], axis=1)
    cosine = with_clicked * tf.math.rsqrt(tf.reduce_sum(tf.square(clicked[:, :-1]), axis=1) + LEAST_SQUARED_NORM)
    means = [with_clicked / (clicked[:, -1] + 1), with_passed_over / (passed_over[:, -1] + 1)]
    return tf.stack([cosine, *means], axis=1) * LIKENESS_SCALES
