"""Teaching the selector by REINFORCE."""

import numpy as np
import tensorflow as tf

from cctl_tf.dataset import records
from cctl_tf.dataset.records import Batch
from cctl_tf.spec import SOURCE, TARGET
from cctl_tf.transfer import reward
from cctl_tf.transfer.base import Context, Learner, Round, weighted_mean
from cctl_tf.transfer.credit import credit
from cctl_tf.transfer.weighing import Weigher

# How hard a weight is drawn back to one half. A kind of row whose mean advantage is `a` settles at sigmoid(a / this).
_TEMPERATURE = 0.01
# Keeping a row costs this share of the mean advantage, where that is positive. Rows of pure noise have a credit of 0,
# and would otherwise stay at one half.
_COST = 0.5


def sample_by_class(batch: Batch, rows: int, random: np.random.Generator) -> Batch:
    """At most `rows` rows, up to half of them of the rarer class, weighted to stand for as many drawn evenly."""
    label = np.asarray(batch["label"])[:, 0] == 1
    if len(label) <= rows:
        return records.take(batch, slice(None))
    rare, common = sorted((np.flatnonzero(label), np.flatnonzero(label == 0)), key=len)
    counts = [min(len(rare), rows // 2)]
    counts.append(rows - counts[0])
    drawn = [random.choice(kind, count, replace=False) for kind, count in zip((rare, common), counts, strict=True)]
    sample = records.take(batch, np.concatenate(drawn))
    scales = [len(kind) / max(count, 1) for kind, count in zip((rare, common), counts, strict=True)]
    scale = np.repeat(scales, counts) / max(min(scales), 1)
    return sample | {"weight": (sample["weight"] * scale).astype(np.float32)}


class Reinforce:
    """Updates the selector."""

    def __init__(self, context: Context, weigher: Weigher, mixed: Learner) -> None:
        self._context, self._weigher, self._mixed, self._transfer = context, weigher, mixed, context.settings.transfer
        self.adam, self._update = context.adam(weigher.named_weights(), beta_1=0.5), context.everywhere(self.update)
        self._probe = records.take(context.valid, slice(0, None, 2))

    def rehearse(self) -> None:
        source = self._context.sample(SOURCE, 500_000)
        if not self._transfer.credit or self._context.refit_share is not None or not len(source["label"]):
            return
        target = records.concatenate([self._probe, self._context.sample(TARGET, 500_000)][::-1])
        source["reward"] = np.zeros_like(source["weight"])
        random, rows = np.random.default_rng([self._context.settings.seed, 0]), 4 * self._transfer.probe_rows
        update = self._context.everywhere(self.update)
        for probe in range(28):
            samples = sample_by_class(target, rows, random), sample_by_class(source, rows, random)
            update(*samples, 1.0, 0.025 * min(2 - 2 * probe / 28, 1), 4)

    def learn(self, done: Round) -> None:
        accumulated, transfer = reward.accumulate(done.figures.reward, self._transfer.gamma), self._transfer
        if transfer.credit:
            accumulated = reward.advantage(accumulated, done.memory)
        steps, rows = done.batches[SOURCE]["weight"].shape
        flat = {
            name: np.asarray(cells).reshape(steps * rows, *cells.shape[2:])
            for name, cells in done.batches[SOURCE].items()
        }
        flat["reward"] = np.repeat(accumulated.astype(np.float32), rows)
        random = np.random.default_rng([self._context.settings.seed, 1, done.number])
        samples = (sample_by_class(batch, transfer.probe_rows, random) for batch in (self._probe, flat))
        self._update(*samples, float(done.epoch), transfer.selector_rate, 4 if transfer.credit else 1)

    def update(self, probe: Batch, source: Batch, epochs: tf.Tensor, rate: tf.Tensor, updates: tf.Tensor) -> None:
        transfer, weights = self._transfer, list(self._weigher.named_weights().values())
        aligned, advantage = self._weigher.ranker.forward(source, SOURCE, training=True).aligned, source["reward"]
        if transfer.credit:
            advantage = credit(self._mixed, probe, source, epochs) + transfer.alpha * advantage
            advantage -= _COST * tf.nn.relu(weighted_mean(advantage, source["weight"]))

        def once(done: tf.Tensor) -> tuple[tf.Tensor]:
            with tf.GradientTape() as tape:
                logits = self._weigher.logits(aligned, source)
                p = tf.sigmoid(logits)
                if transfer.credit:
                    gain = p * advantage + _TEMPERATURE * (tf.nn.softplus(logits) - p * logits)
                else:
                    gain = tf.math.log_sigmoid(logits) * advantage
                loss = -weighted_mean(gain, source["weight"])
            self.adam.apply(tape.gradient(loss, weights), rate)
            return (done + 1,)

        tf.while_loop(lambda done: done < updates, once, (0,), parallel_iterations=1)
