"""Teaching the selector by REINFORCE."""

import numpy as np
import tensorflow as tf

from cctl_tf.dataset import records
from cctl_tf.dataset.records import Batch
from cctl_tf.spec import SOURCE
from cctl_tf.statistics.screening import credit
from cctl_tf.transfer import reward
from cctl_tf.transfer.base import Context, Round, weighted_mean
from cctl_tf.transfer.weighing import Weigher

_TRUSTING_LOGIT = 3.0  # Where screening has had its say, every other row starts at a weight of 0.95.


def sample_by_class(batch: Batch, rows: int, random: np.random.Generator) -> Batch:
    """At most `rows` rows, up to half of them of the rarer class, weighted to stand for as many drawn evenly."""
    clicked = np.asarray(batch["label"])[:, 0] == 1
    if len(clicked) <= rows:
        return records.take(batch, slice(None))
    rare, common = sorted((np.flatnonzero(clicked), np.flatnonzero(~clicked)), key=len)
    counts = [min(len(rare), rows // 2)]
    counts.append(rows - counts[0])
    drawn = [random.choice(kind, count, replace=False) for kind, count in zip((rare, common), counts, strict=True)]
    sample = records.take(batch, np.concatenate(drawn))
    scales = [len(kind) / max(count, 1) for kind, count in zip((rare, common), counts, strict=True)]
    scale = np.repeat(scales, counts) / max(min(scales), 1)
    return sample | {"weight": (sample["weight"] * scale).astype(np.float32)}


class Reinforce:
    """Updates the selector once a round, on a sample of the round's source rows.

    The published rule ascends `mean(log p_i · r_accu)`. With credit, the advantage is `credit_i + α · reward`, and
    REINFORCE is taken in expectation over keeping each row with probability `p_i`: `mean(p_i · advantage_i)`.
    """

    def __init__(self, context: Context, weigher: Weigher) -> None:
        self._context, self._weigher, self._transfer = context, weigher, context.settings.transfer
        self.adam, self._update = context.adam(weigher.named_weights(), beta_1=0.5), context.everywhere(self.update)
        if self._transfer.credit:
            weigher.selector.offset.assign(_TRUSTING_LOGIT)

    def __call__(self, done: Round) -> None:
        transfer, source = self._transfer, done.batches[SOURCE]
        steps, count = source["weight"].shape
        rows = {name: np.asarray(cells).reshape(steps * count, *cells.shape[2:]) for name, cells in source.items()}
        accumulated = reward.accumulate(done.figures.reward, transfer.gamma)
        if transfer.credit:
            accumulated = transfer.alpha * reward.advantage(accumulated, done.memory)
        rows["advantage"] = np.repeat(accumulated.astype(np.float32), count)
        rows = sample_by_class(
            rows, transfer.probe_rows, np.random.default_rng([self._context.settings.seed, done.number])
        )
        if transfer.credit:
            reference = self._context.reference
            columns = {name: np.asarray(one) for name, one in self._weigher.categories(rows, reference.effects).items()}
            rows["advantage"] += credit(reference.logits(columns, len(rows["weight"])), *records.observed(rows))
        self._update(rows, transfer.selector_rate)

    def update(self, source: Batch, rate: tf.Tensor) -> None:
        """Takes records of [rows, ...] with an "advantage" column, and a scalar learning rate."""
        aligned = self._weigher.ranker.forward(source, SOURCE, training=True).aligned
        with tf.GradientTape() as tape:
            logits = self._weigher.logits(aligned, source)
            kept = tf.sigmoid(logits) if self._transfer.credit else tf.math.log_sigmoid(logits)
            loss = -weighted_mean(kept * source["advantage"], source["weight"])
        weights = list(self._weigher.named_weights().values())
        gradients = tape.gradient(loss, weights, unconnected_gradients=tf.UnconnectedGradients.ZERO)
        replica = tf.distribute.get_replica_context()
        if replica.num_replicas_in_sync > 1:  # Workers have rows of their own.
            gradients = replica.all_reduce("MEAN", gradients)
        self.adam.apply(gradients, rate)
