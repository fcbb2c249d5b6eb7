"""Bringing the two towers together at the end of a round."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from cctl_tf.dataset import records
from cctl_tf.dataset.records import Batch
from cctl_tf.layers.tables import assign, read_rows, write_rows
from cctl_tf.spec import TARGET
from cctl_tf.statistics import logistic
from cctl_tf.transfer.base import Context, Tower
from cctl_tf.transfer.reinforce import sample_by_class

# The share of the mixed tower to take, by how many standard errors its loss is above the pure tower's.
_SHARES = ((3.0, 0.0), (2.0, 0.5))
_CHUNK_ROWS = 2**16


def _blend(both: Iterable[Any], share: tf.Tensor | float) -> tf.Tensor:
    pure, mixed = map(tf.convert_to_tensor, both)
    return (1 - share) * pure + share * mixed


class Sync:
    """Restarts both towers, with their optimisers, from `(1 − share) · pure + share · mixed`.

    The published sync takes a share of 1. The guard takes less where validation rows show the mixed tower to be
    clearly worse. What only source rows use is left as it is, since it cannot change the target's scores.
    """

    def __init__(self, context: Context, pure: Tower, mixed: Tower) -> None:
        self._context, self._pure, self._mixed = context, pure, mixed
        random = np.random.default_rng(context.settings.seed)
        self.guard = sample_by_class(context.valid, context.settings.transfer.probe_rows, random)
        self._logits = context.everywhere(self.logits)
        self._dense, self._rows = context.everywhere(self.blend_dense), context.everywhere(self.blend_rows)

    def logits(self, guard: Batch) -> list[tf.Tensor]:
        """The first label's, of the pure and of the mixed tower, each [rows]."""
        inputs, rankers = self._pure.ranker.prepare(guard, TARGET), (self._pure.ranker, self._mixed.ranker)
        return [ranker.rank(ranker.embeddings(inputs.lookups), inputs).logits[:, 0] for ranker in rankers]

    def choose(self) -> float:
        label, weight = records.observed(self.guard)
        pure, mixed = (logistic.centred_losses(label, weight, logits.numpy()) for logits in self._logits(self.guard))
        excess = weight * (mixed - pure)
        errors = self._context.agree([excess.sum() / (np.linalg.norm(excess) + 1e-12)])[0]
        return next((share for least, share in _SHARES if errors > least), 1.0)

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
