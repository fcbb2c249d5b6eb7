"""Bringing the two towers together at the end of a round."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from cctl_tf.dataset import records
from cctl_tf.dataset.records import Batch
from cctl_tf.layers.tables import assign, read_rows, write_rows
from cctl_tf.models.ranker import Ranker
from cctl_tf.spec import TARGET
from cctl_tf.transfer.base import Context, Learner, cross_entropy
from cctl_tf.transfer.reinforce import sample_by_class

SHARES = (1.0, 0.5, 0.0)
_CHUNK_ROWS = 2**16


def _blend(both: Iterable[Any], share: tf.Tensor | float) -> tf.Tensor:
    pure, mixed = map(tf.convert_to_tensor, both)
    return (1 - share) * pure + share * mixed


class Sync:
    """Restarts both towers, with their optimisers, from `(1 − share) · pure + share · mixed`.

    The published sync takes a share of 1. The guard chooses among SHARES on validation rows. What only source rows
    use is left as it is, since it cannot change the target's scores.
    """

    def __init__(self, context: Context, pure: Learner, mixed: Learner) -> None:
        self._context, self._pure, self._mixed = context, pure, mixed
        self._trial = Ranker(pure.ranker.encodings, context.settings, trains=False)
        half = records.take(context.valid, slice(1, None, 2))
        self.guard = sample_by_class(
            half, context.settings.transfer.probe_rows, np.random.default_rng(context.settings.seed)
        )
        self._loss = context.everywhere(self.loss)
        self._dense, self._rows = context.everywhere(self.blend_dense), context.everywhere(self.blend_rows)

    def choose(self) -> float:
        losses = self._context.agree([float(self._loss(self.guard, share)) for share in SHARES])
        return SHARES[int(np.argmin(losses))]

    def loss(self, guard: Batch, share: tf.Tensor) -> tf.Tensor:
        pure, mixed = self._pure.ranker, self._mixed.ranker
        for name, trial in self._trial.named_dense().items():
            assign(trial, _blend([pure.named_dense()[name], mixed.named_dense()[name]], share))
        inputs, weight = pure.prepare(guard, TARGET), guard["weight"]
        embedded = pure.embeddings(inputs.lookups), mixed.embeddings(inputs.lookups)
        logits = self._trial.rank(tf.nest.map_structure(lambda *rows: _blend(rows, share), *embedded), inputs).logits
        score, label = tf.sigmoid(logits[:, 0]), guard["label"][:, 0]
        slope, curvature = tf.reduce_sum(weight * (label - score)), tf.reduce_sum(weight * score * (1 - score))
        return tf.reduce_sum(weight * cross_entropy(guard["label"], logits + slope / (curvature + 1e-6)))

    def __call__(self, touched: np.ndarray, share: float) -> None:
        """Of the tables, only the `touched` rows can differ."""
        self._dense(share)
        rows = tf.unique(touched[touched < self._pure.ranker.layout.served_rows])[0].numpy()
        size = min(1 << len(rows).bit_length(), _CHUNK_ROWS)  # Few shapes, for devices that compile each.
        for chunk in np.pad(rows, (0, -len(rows) % size)).reshape(-1, size):
            self._rows(chunk, share)

    def blend_dense(self, share: tf.Tensor) -> None:
        mixed = self._mixed.named_dense()
        for name, pure in self._pure.named_dense().items():
            blended = (
                _blend([pure, mixed[name]], share) if pure.dtype.is_floating else tf.convert_to_tensor(mixed[name])
            )
            assign(pure, blended)
            assign(mixed[name], blended)

    def blend_rows(self, rows: tf.Tensor, share: tf.Tensor) -> None:
        """Takes table rows, [n]."""
        for both in zip(self._pure.named_tables().values(), self._mixed.named_tables().values(), strict=True):
            blended = _blend([read_rows(table, rows) for table in both], share)
            for table in both:
                write_rows(table, rows, blended)
