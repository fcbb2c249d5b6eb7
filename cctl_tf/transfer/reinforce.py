"""Training the selector of source rows by REINFORCE, the score-function policy gradient."""

import numpy as np
import tensorflow as tf

from cctl_tf.dataset import records
from cctl_tf.dataset.records import Batch
from cctl_tf.spec import SOURCE
from cctl_tf.statistics.screening import credit
from cctl_tf.transfer import reward
from cctl_tf.transfer.base import Context, Round, weighted_mean
from cctl_tf.transfer.weighing import Weigher

# Screening has already lowered the weights of suspect rows, so the selector starts by keeping rows: sigmoid(3) = 0.95.
_INITIAL_LOGIT = 3.0
_ADAM_BETA_1 = 0.5  # There is only one update a round, so the momentum is short, to follow the latest rounds.


def sample_by_class(batch: Batch, rows: int, random: np.random.Generator) -> Batch:
    """Returns a sample of at most `rows` rows, stratified by the first label. Up to half are of the rarer class.

    Each row's weight is multiplied by the inverse of its class's sampling rate, so that the classes keep their shares
    of the total weight. The multipliers are scaled to make the smaller one 1.
    """
    clicked = np.asarray(batch["label"])[:, 0] == 1
    if len(clicked) <= rows:
        return records.take(batch, slice(None))
    rare, common = sorted((np.flatnonzero(clicked), np.flatnonzero(~clicked)), key=len)
    rare_count = min(len(rare), rows // 2)
    common_count = rows - rare_count
    rare_drawn = random.choice(rare, rare_count, replace=False)
    common_drawn = random.choice(common, common_count, replace=False)
    sample = records.take(batch, np.concatenate([rare_drawn, common_drawn]))

    inverse_rates = [len(rare) / max(rare_count, 1), len(common) / max(common_count, 1)]
    multipliers = np.repeat(inverse_rates, [rare_count, common_count]) / max(min(inverse_rates), 1)
    return sample | {"weight": (sample["weight"] * multipliers).astype(np.float32)}


class Reinforce:
    """Updates the selector once a round, on a sample of the round's source rows.

    With `p_i` the selector's probability of keeping row i, the published rule ascends `mean(log p_i · return)`, where
    all rows of a step share that step's discounted return.

    With `Transfer.credit`, each row has an advantage of its own, `credit_i + α · standardised return`, where the credit
    says how well its label agrees with a model of the target. The gradient is then taken in expectation over keeping
    the row, which ascends `mean(p_i · advantage_i)`.
    """

    def __init__(self, context: Context, weigher: Weigher) -> None:
        self._context = context
        self._weigher = weigher
        self._transfer = context.settings.transfer
        self.adam = context.adam(weigher.named_weights(), beta_1=_ADAM_BETA_1)
        self._update = context.everywhere(self.update)
        if self._transfer.credit:
            weigher.selector.offset.assign(_INITIAL_LOGIT)

    def __call__(self, done: Round) -> None:
        transfer = self._transfer
        source = done.batches[SOURCE]
        steps, batch_size = source["weight"].shape
        rows = {name: np.asarray(cells).reshape(steps * batch_size, *cells.shape[2:]) for name, cells in source.items()}

        step_advantages = reward.accumulate(done.figures.reward, transfer.gamma)
        if transfer.credit:
            step_advantages = transfer.alpha * reward.advantage(step_advantages, done.memory)
        rows["advantage"] = np.repeat(step_advantages.astype(np.float32), batch_size)

        random = np.random.default_rng([self._context.settings.seed, done.number])
        sample = sample_by_class(rows, transfer.probe_rows, random)
        if transfer.credit:
            sample["advantage"] += self._credits(sample)
        self._update(sample, transfer.selector_rate)

    def _credits(self, source: Batch) -> np.ndarray:
        """Returns each source row's credit, [rows], by the model of the target that screening fitted."""
        reference = self._context.reference
        categories = self._weigher.categories(source, reference.effects)
        columns = {name: np.asarray(column) for name, column in categories.items()}
        logits = reference.logits(columns, len(source["weight"]))
        label, weight = records.observed(source)
        return credit(logits, label, weight)

    def update(self, source: Batch, rate: tf.Tensor) -> None:
        """Takes one Adam step at the learning rate `rate`, on records of [rows, ...] with an "advantage" column."""
        aligned = self._weigher.ranker.forward(source, SOURCE, training=True).aligned
        with tf.GradientTape() as tape:
            logits = self._weigher.logits(aligned, source)
            policy_term = tf.sigmoid(logits) if self._transfer.credit else tf.math.log_sigmoid(logits)
            loss = -weighted_mean(policy_term * source["advantage"], source["weight"])
        weights = list(self._weigher.named_weights().values())
        gradients = tape.gradient(loss, weights, unconnected_gradients=tf.UnconnectedGradients.ZERO)
        replica = tf.distribute.get_replica_context()
        if replica.num_replicas_in_sync > 1:  # Workers have rows of their own.
            gradients = replica.all_reduce("MEAN", gradients)
        self.adam.apply(gradients, rate)
