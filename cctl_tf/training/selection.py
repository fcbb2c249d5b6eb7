"""Teaching the selector by REINFORCE."""

import numpy as np
import tensorflow as tf

from cctl_tf.data import records
from cctl_tf.data.records import Batch
from cctl_tf.schema import SOURCE
from cctl_tf.training.credit import credit, weighted_mean
from cctl_tf.training.model import Model

# How hard a weight is drawn back to one half. A kind of row whose mean advantage is `a` settles at sigmoid(a / this).
_TEMPERATURE = 0.01
# Keeping a row costs this share of the mean advantage, where that is positive. Rows of pure noise have a credit of 0,
# and would otherwise stay at one half.
_COST = 0.5


def sample_by_class(batch: Batch, rows: int, random: np.random.Generator) -> Batch:
    """At most `rows` rows, up to half of them of the rarer class, weighted to stand for as many drawn evenly."""
    label = np.asarray(batch["label"])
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


def reinforce(
    model: Model, probe: Batch, source: Batch, passes: tf.Tensor, rate: tf.Tensor, updates: tf.Tensor
) -> None:
    """Updates the selector on some source rows, whose "reward" column has the towers' reward for each.

    The published rule ascends `mean(log p_i · r_accu)`. With credit, the advantage is `credit_i + α · reward`, and
    REINFORCE is taken in expectation over keeping each row with probability `p_i`: `mean(p_i · advantage_i)`.
    """
    selector, transfer = model.selector, model.settings.transfer
    assert selector
    inputs = model.inputs(source, SOURCE)
    _, aligned = model.mixed.tower(model.mixed.embeddings(inputs.rows), inputs, source=True)
    advantage = source["reward"]
    if transfer.credit:
        advantage = credit(model, probe, source, inputs, passes) + transfer.alpha * advantage
        advantage -= _COST * tf.nn.relu(weighted_mean(advantage, source["weight"]))

    def update(done: tf.Tensor) -> tuple[tf.Tensor]:
        with tf.GradientTape() as tape:
            logits = selector(aligned, source["ids"])
            p = tf.sigmoid(logits)
            if transfer.credit:
                gain = p * advantage + _TEMPERATURE * (tf.nn.softplus(logits) - p * logits)
            else:
                gain = tf.math.log_sigmoid(logits) * advantage
            loss = -weighted_mean(gain, source["weight"])
        model.selector_adam.apply(tape.gradient(loss, selector.weights), rate)
        return (done + 1,)

    tf.while_loop(lambda done: done < updates, update, (0,), parallel_iterations=1)
