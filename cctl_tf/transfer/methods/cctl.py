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
        self.mixed = self.learners[0]
        self.pure = context.learner(source=False)
        self.learners = [self.mixed, self.pure]
        self.served = self.pure
        self.weigher = Weigher(self.mixed.ranker, context.distrusted)
        self._ren = RepresentationEnhancement()
        self.reinforce = Reinforce(context, self.weigher)
        self.sync = Sync(context, self.pure, self.mixed)

    def losses(self, tape: tf.GradientTape, batches: Mapping[str, Batch]) -> tuple[list[Loss], Figures]:
        """Returns the mixed tower's loss and the pure tower's, each summed over rows, and the step's figures.

            loss_pure  = Σ_target CE(pure tower)
            loss_tgt   = Σ_target CE(mixed tower)
            loss_mixed = loss_tgt + Σ_source p_i · CE_i(mixed tower) + β · Σ_target REN's loss
            reward     = loss_pure − loss_tgt

        `p_i` is the selector's weight of a source row. The mixed tower's rows are the target's and then the source's.
        """
        target = batches[TARGET]
        beta = self.context.settings.transfer.beta
        count = target["weight"].shape[0]
        weights = target["weight"]
        p = tf.constant(0.0)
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

        # The lookups that only REN makes do not count as occurrences of their ids.
        mixed_occurrences = dict.fromkeys(mixed.lookups, weights) | dict.fromkeys(paired, tf.zeros([count]))
        pure_occurrences = dict.fromkeys(pure.lookups, target["weight"])
        losses = [
            Loss(loss_mixed + count * self.mixed.ranker.penalty(), mixed.lookups, mixed.embedded, mixed_occurrences),
            Loss(loss_pure + count * self.pure.ranker.penalty(), pure.lookups, pure.embedded, pure_occurrences),
        ]
        return losses, Figures(loss_pure / count, loss_tgt / count, reward / count, tf.reduce_mean(p))

    def _enhancement(self, mixed: Forward, paired: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """Returns the Representation Enhancement Network's loss of each target row, [batch]."""
        vectors = {group: mixed.embedded[group].vectors for group in paired}
        for group in vectors.keys() & {"source_history", "target_history"}:
            vectors[group] = masked_mean(vectors[group], tf.cast(paired[group] > 0, tf.float32))
        return self._ren(vectors)

    def after_round(self, done: Round) -> dict[str, float]:
        """Updates the selector, and syncs the towers by a share of the mixed one.

        A refit has no held-out rows to steer by, so it leaves the selector alone and uses the share from before.
        """
        share = self.context.refit_share
        if share is None:
            if SOURCE in done.batches:
                self.reinforce(done)
            share = self.sync.choose() if self.context.settings.transfer.guard else 1.0
        self.sync(done.touched, share)
        return {"sync": share}

    def state(self) -> dict[str, Any]:
        return self.weigher.named_weights() | self.reinforce.adam.named_slots("selector_adam")
