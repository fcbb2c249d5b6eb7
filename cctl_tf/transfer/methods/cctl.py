"""CCTL: the Symmetric Companion Network's two towers, with a selector that weighs each source row."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from cctl_tf.dataset.records import Batch
from cctl_tf.layers.attention import masked_mean
from cctl_tf.layers.ren import RepresentationEnhancement
from cctl_tf.spec import SOURCE, TARGET
from cctl_tf.transfer.base import Context, Figures, Forward, Loss, Method, Round, forward
from cctl_tf.transfer.reinforce import Reinforce
from cctl_tf.transfer.sync import Sync
from cctl_tf.transfer.weighing import Weigher


class Cctl(Method):
    """The mixed tower learns from both domains, the pure tower from the target, and each round ends with a sync."""

    name = "selected"
    has_selector = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.mixed, self.pure = self.learners[0], context.learner(source=False)
        self.learners, self.served = [self.mixed, self.pure], self.pure
        self.weigher, self._ren = Weigher(self.mixed.ranker, context.distrusted), RepresentationEnhancement()
        self.reinforce, self.sync = Reinforce(context, self.weigher), Sync(context, self.pure, self.mixed)

    def losses(self, tape: tf.GradientTape, batches: Mapping[str, Batch]) -> tuple[list[Loss], Figures]:
        target, beta = batches[TARGET], self.context.settings.transfer.beta
        count, weights, p = target["weight"].shape[0], target["weight"], tf.constant(0.0)
        paired = self.mixed.ranker.layout.paired_lookups(target) if beta else {}
        pure = forward(tape, self.pure.ranker, {TARGET: target})
        mixed = forward(tape, self.mixed.ranker, batches, paired)
        if SOURCE in batches:
            with tape.stop_recording():  # No gradient of a tower's loss reaches the selector.
                p = self.weigher.weights(mixed.aligned[count:], batches[SOURCE])
                weights = tf.concat([weights, p * batches[SOURCE]["weight"]], axis=0)

        loss_pure = tf.reduce_sum(target["weight"] * pure.losses)
        loss_tgt = tf.reduce_sum(target["weight"] * mixed.losses[:count])
        loss_mixed = tf.reduce_sum(weights * mixed.losses)  # loss_tgt + Σ p_i · CE_i(source)
        reward = loss_pure - loss_tgt
        if paired:
            loss_mixed += beta * tf.reduce_sum(self._enhancement(mixed, paired))

        occurrences = dict.fromkeys(mixed.lookups, weights) | dict.fromkeys(paired, tf.zeros([count]))
        losses = [
            Loss(loss_mixed + count * self.mixed.ranker.penalty(), mixed.lookups, mixed.embedded, occurrences),
            Loss(
                loss_pure + count * self.pure.ranker.penalty(),
                pure.lookups,
                pure.embedded,
                dict.fromkeys(pure.lookups, target["weight"]),
            ),
        ]
        return losses, Figures(loss_pure / count, loss_tgt / count, reward / count, tf.reduce_mean(p))

    def _enhancement(self, mixed: Forward, paired: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """REN's loss of each target row, [batch]."""
        vectors = {group: mixed.embedded[group].vectors for group in paired}
        for group in vectors.keys() & {"source_history", "target_history"}:
            vectors[group] = masked_mean(vectors[group], tf.cast(paired[group] > 0, tf.float32))
        return self._ren(vectors)

    def after_round(self, done: Round) -> dict[str, float]:
        share = self.context.refit_share
        if share is None:
            if SOURCE in done.batches:
                self.reinforce(done)
            share = self.sync.choose() if self.context.settings.transfer.guard else 1.0
        self.sync(done.touched, share)
        return {"sync": share}

    def state(self) -> dict[str, Any]:
        return self.weigher.named_weights() | self.reinforce.adam.named_slots("selector_adam")
