"""Bringing the two towers together at the end of a round."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from cctl_tf.data.records import Batch
from cctl_tf.layers.embeddings import read_rows, write_rows
from cctl_tf.layers.tower import Tower
from cctl_tf.schema import TARGET
from cctl_tf.training.devices import Devices
from cctl_tf.training.model import Model, cross_entropy
from cctl_tf.training.optimizers import assign

SHARES = (1.0, 0.5, 0.0)
_CHUNK_ROWS = 2**16


def _blend(both: Iterable[Any], share: tf.Tensor | float) -> tf.Tensor:
    pure, mixed = map(tf.convert_to_tensor, both)
    return (1 - share) * pure + share * mixed


class Sync:
    """Restarts both towers, with their optimisers, from `(1 − share) · pure + share · mixed`.

    The published sync takes a share of 1. The guard tries each of SHARES on validation rows. What only
    source rows use is left as it is, since it cannot change the target's scores.
    """

    def __init__(self, model: Model, devices: Devices) -> None:
        self._model, self._devices = model, devices
        with devices.strategy.scope():
            self._trial = Tower(model.layout, model.settings, source=False)
        self._loss = devices.everywhere(self.loss)
        self._dense, self._rows = devices.everywhere(self.blend_dense), devices.everywhere(self.blend_rows)

    def choose(self, guard: Batch) -> float:
        losses = self._devices.agree([float(self._loss(guard, share)) for share in SHARES])
        return SHARES[int(np.argmin(losses))]

    def __call__(self, touched: np.ndarray, share: float) -> None:
        """Of the tables, only the `touched` rows can differ."""
        self._dense(share)
        rows = tf.unique(touched[touched < self._model.layout.served_rows])[0].numpy()
        size = min(1 << len(rows).bit_length(), _CHUNK_ROWS)  # Few shapes, for devices that compile each.
        for chunk in np.pad(rows, (0, -len(rows) % size)).reshape(-1, size):
            self._rows(chunk, share)

    def loss(self, guard: Batch, share: tf.Tensor) -> tf.Tensor:
        """The blend's loss, less what a shift of all logits would mend, since calibration will see to that."""
        pure, mixed = self._model.pure, self._model.mixed
        for trial, *both in zip(*(t.served_weights for t in (self._trial, pure.tower, mixed.tower)), strict=True):
            assign(trial, _blend(both, share))
        inputs, weight = self._model.inputs(guard, TARGET, training=False), guard["weight"]
        embedded = pure.embeddings(inputs.rows), mixed.embeddings(inputs.rows)
        logits, _ = self._trial(tf.nest.map_structure(lambda *rows: _blend(rows, share), *embedded), inputs)
        score = tf.sigmoid(logits)
        slope, curvature = tf.reduce_sum(weight * (guard["label"] - score)), tf.reduce_sum(weight * score * (1 - score))
        return tf.reduce_sum(weight * cross_entropy(guard["label"], logits + slope / (curvature + 1e-6)))

    def blend_dense(self, share: tf.Tensor) -> None:
        mixed = self._model.mixed.dense()
        for name, pure in self._model.pure.dense().items():
            blended = _blend([pure, mixed[name]], share)
            assign(pure, blended)
            assign(mixed[name], blended)

    def blend_rows(self, rows: tf.Tensor, share: tf.Tensor) -> None:
        for both in zip(self._model.pure.tables().values(), self._model.mixed.tables().values(), strict=True):
            blended = _blend([read_rows(table, rows) for table in both], share)
            for table in both:
                write_rows(table, rows, blended)
