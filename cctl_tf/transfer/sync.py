"""Bringing the two towers together at the end of a round."""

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

# Limits on the z-score of the mixed tower's excess loss. The test is repeated every round, so they are high enough for
# chance alone to pass them seldom: one-sided, about 2% and 0.1% of the time.
_Z_TO_HALVE = 2.0
_Z_TO_REJECT = 3.0
_EPSILON = 1e-12  # Keeps the z-score finite when the towers give the same losses.
_CHUNK_ROWS = 2**16  # Bounds the memory of the table rows that are blended at once.


def _blend(pure: Any, mixed: Any, share: tf.Tensor | float) -> tf.Tensor:
    pure = tf.convert_to_tensor(pure)
    mixed = tf.convert_to_tensor(mixed)
    return (1 - share) * pure + share * mixed


class Sync:
    """Restarts both towers, with their optimisers, from `(1 − share) · pure + share · mixed`.

    The pure tower learns from target rows alone, and the mixed tower from source rows too.

    The published sync takes a share of 1. The guard takes less where validation rows show the mixed tower to be
    clearly worse. What only source rows use is left as it is, since it cannot change the target's scores.
    """

    def __init__(self, context: Context, pure: Tower, mixed: Tower) -> None:
        self._context = context
        self._pure = pure
        self._mixed = mixed
        self._logits = context.everywhere(self.logits)
        self._blend_dense = context.everywhere(self.blend_dense)
        self._blend_rows = context.everywhere(self.blend_rows)

    @property
    def guard(self) -> Batch:
        """The same sample of the validation rows each time, with the statistics as they are now."""
        settings = self._context.settings
        return sample_by_class(self._context.valid, settings.transfer.probe_rows, np.random.default_rng(settings.seed))

    def logits(self, guard: Batch) -> list[tf.Tensor]:
        """Returns the first label's logits from the pure and from the mixed tower, each [rows]."""
        inputs = self._pure.ranker.prepare(guard, TARGET)
        rankers = (self._pure.ranker, self._mixed.ranker)
        return [ranker.rank(ranker.embeddings(inputs.lookups), inputs).logits[:, 0] for ranker in rankers]

    def choose(self) -> float:
        """Returns the share of the mixed tower to take, by a paired test of the towers' losses on the guard rows.

        With `d_i` the weighted excess of the mixed tower's loss on row i, `z = Σ d_i / √(Σ d_i²)`.
        """
        guard = self.guard
        label, weight = records.observed(guard)
        pure_logits, mixed_logits = self._logits(guard)
        pure_losses = logistic.centred_losses(label, weight, pure_logits.numpy())
        mixed_losses = logistic.centred_losses(label, weight, mixed_logits.numpy())
        excess = weight * (mixed_losses - pure_losses)
        local_z_score = excess.sum() / (np.linalg.norm(excess) + _EPSILON)
        z_score = self._context.agree([local_z_score])[0]
        if z_score > _Z_TO_REJECT:
            return 0.0
        if z_score > _Z_TO_HALVE:
            return 0.5
        return 1.0

    def __call__(self, touched: np.ndarray, share: float) -> None:
        """Blends the towers. Of the tables it blends only the `touched` rows, since no others can differ."""
        self._blend_dense(share)
        rows = tf.unique(touched[touched < self._pure.ranker.layout.served_rows])[0].numpy()
        # Chunks are padded with row 0 to a power of two, because some devices compile anew for each shape.
        chunk_size = min(1 << len(rows).bit_length(), _CHUNK_ROWS)
        padding = -len(rows) % chunk_size
        for chunk in np.pad(rows, (0, padding)).reshape(-1, chunk_size):
            self._blend_rows(chunk, share)

    def blend_dense(self, share: tf.Tensor) -> None:
        """Blends the dense variables that both have. Integers cannot be blended, and take the mixed tower's value."""
        mixed_variables = self._mixed.named_dense()
        for name, pure in self._pure.named_dense().items():
            mixed = mixed_variables[name]
            blended = _blend(pure, mixed, share) if pure.dtype.is_floating else tf.convert_to_tensor(mixed)
            assign(pure, blended)
            assign(mixed, blended)

    def blend_rows(self, rows: tf.Tensor, share: tf.Tensor) -> None:
        """Blends the given rows, [n], of every table."""
        for pure, mixed in zip(self._pure.named_tables().values(), self._mixed.named_tables().values(), strict=True):
            blended = _blend(read_rows(pure, rows), read_rows(mixed, rows), share)
            write_rows(pure, rows, blended)
            write_rows(mixed, rows, blended)
