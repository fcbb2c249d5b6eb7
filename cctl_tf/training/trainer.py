"""A round of training: k steps, then the selector's update and a sync."""

import functools
from collections.abc import Callable, Mapping

import numpy as np
import tensorflow as tf

from cctl_tf.data import records
from cctl_tf.data.prepared import Prepared
from cctl_tf.data.records import Batch
from cctl_tf.errors import UserError
from cctl_tf.layers.layout import Layout
from cctl_tf.schema import SOURCE, TARGET
from cctl_tf.settings import Settings
from cctl_tf.training import reward
from cctl_tf.training.devices import Devices
from cctl_tf.training.model import Model
from cctl_tf.training.selection import reinforce, sample_by_class
from cctl_tf.training.step import Figures, make_steps
from cctl_tf.training.sync import Sync

_SCORING_ROWS = 8192
_UPDATES = 4
_REHEARSAL_PROBES = 28
_REHEARSAL_RATE = 0.025
_REHEARSAL_POOL = 500_000


def in_chunks(function: Callable[[Batch], tf.Tensor], batch: Batch) -> np.ndarray:
    """Applies a function of `ids` and `numbers` to any number of rows."""
    starts = range(0, len(batch["ids"]), _SCORING_ROWS)
    chunks = ({name: batch[name][start : start + _SCORING_ROWS] for name in ("ids", "numbers")} for start in starts)
    return np.concatenate([np.zeros(0, np.float32), *(function(chunk).numpy() for chunk in chunks)])


def _for_training(batch: Batch) -> Batch:
    return {name: batch[name] for name in records.TRAINING_COLUMNS}


class Trainer:
    """Owns a model and its traced functions. Only a `long` run repays tracing the step once for each lane.

    Attributes:
        valid: The validation rows that steer training. The probe sees one half of them, and the guard the other.
        share: A fixed share for each sync, with no probe, for when no row is held out.
    """

    def __init__(
        self, data: Prepared, settings: Settings, devices: Devices, share: float | None = None, long: bool = False
    ) -> None:
        self._data, self._devices, self._transfer, self._seed = data, devices, settings.transfer, settings.seed
        self.share = share
        xla = settings.schedule.xla and not devices.asynchronous
        with devices.strategy.scope():
            self.model = Model(Layout(data.manifest, settings), settings, static=xla or devices.name == "tpu")
        self._steps = make_steps(self.model, devices, xla, devices.lanes if long and not xla else 1)
        self.logits = functools.partial(in_chunks, devices.everywhere(self.model.logits))
        self.valid = data.steering_rows()
        self.weigh = None
        if self.model.selector:
            self.weigh = functools.partial(in_chunks, devices.everywhere(self.model.source_weights))
            self._reinforce = devices.everywhere(functools.partial(reinforce, self.model))
            self._sync = Sync(self.model, devices)
            self._probe, guard = (records.take(_for_training(self.valid), slice(half, None, 2)) for half in (0, 1))
            self._guard = sample_by_class(guard, self._transfer.probe_rows, np.random.default_rng(self._seed))

    def rehearse(self) -> None:
        """Trains the selector before any source row reaches a tower. No tower has yet seen the target's training
        rows either, so they can serve in the probe."""
        if (
            not (self.model.selector and self._transfer.credit)
            or self.share is not None
            or not self._data.training_rows(SOURCE)
        ):
            return
        target = records.concatenate([_for_training(self._data.sample(TARGET, _REHEARSAL_POOL)), self._probe])
        source = _for_training(self._data.sample(SOURCE, _REHEARSAL_POOL))
        source["reward"] = np.zeros_like(source["label"])
        random, rows = np.random.default_rng([self._seed, 0]), 4 * self._transfer.probe_rows
        for probe in range(_REHEARSAL_PROBES):
            rate = _REHEARSAL_RATE * min(2 - 2 * probe / _REHEARSAL_PROBES, 1)
            samples = sample_by_class(target, rows, random), sample_by_class(source, rows, random)
            self._reinforce(*samples, 1.0, rate, _UPDATES)

    def round(
        self, number: int, batches: Mapping[str, Batch], passes: int, baseline: reward.Baseline
    ) -> dict[str, float]:
        """Trains on batches of shape [k, rows, ...], and returns the round's figures."""
        results = self._devices.run_steps(self._steps, batches, tf.constant(float(passes)))
        figures, touched = tf.nest.map_structure(lambda *parts: np.concatenate(parts), *results)
        found = {name: float(np.mean(values)) for name, values in zip(Figures._fields, figures, strict=True)}
        if not np.all(np.isfinite(list(found.values()))):
            raise UserError(
                f"the loss stopped being finite in round {number + 1}; the last good checkpoint is kept. "
                "Lower Optimizer.dense_rate or Optimizer.embedding_rate in a new run"
            )
        if self.model.selector:
            if self.share is None and SOURCE in batches:
                self._teach_selector(number, batches[SOURCE], figures.reward, passes, baseline)
            guarded = self._transfer.guard and self.share is None
            found["sync"] = self._sync.choose(self._guard) if guarded else 1.0 if self.share is None else self.share
            self._sync(touched, found["sync"])
        return found

    def _teach_selector(
        self, number: int, source: Batch, rewards: np.ndarray, passes: int, baseline: reward.Baseline
    ) -> None:
        accumulated, transfer = reward.accumulate(rewards, self._transfer.gamma), self._transfer
        if transfer.credit:
            accumulated = baseline.advantage(accumulated)
        steps, rows = source["label"].shape
        flat = {name: np.asarray(column).reshape(steps * rows, *column.shape[2:]) for name, column in source.items()}
        flat["reward"] = np.repeat(accumulated.astype(np.float32), rows)
        random = np.random.default_rng([self._seed, 1, number])
        samples = (sample_by_class(batch, transfer.probe_rows, random) for batch in (self._probe, flat))
        self._reinforce(*samples, float(passes), float(transfer.selector_rate), _UPDATES if transfer.credit else 1)
