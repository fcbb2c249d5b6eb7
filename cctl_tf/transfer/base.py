"""The interface of a transfer method: its losses, what it does after a round, and its state."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import tensorflow as tf
import tf_keras as keras

from cctl_tf.dataset.records import Batch
from cctl_tf.layers import recommenders
from cctl_tf.layers.embeddings import Embedded
from cctl_tf.models.ranker import Inputs, Ranker
from cctl_tf.registry import Registry
from cctl_tf.settings import Settings
from cctl_tf.spec import SOURCE, TARGET
from cctl_tf.statistics.screening import Segment, TargetModel

METHODS = Registry("way to use source rows", "cctl_tf.transfer.methods")


@functools.cache
def _ranking_task() -> Any:
    return recommenders.load().tasks.Ranking(keras.losses.BinaryCrossentropy(from_logits=True, reduction="none"))


def cross_entropy(label: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """Returns each row's binary cross-entropy, [batch], summed over its labels.

    Both arguments are [batch, labels]. A label of NaN was not observed, and adds nothing.
    """
    missing = tf.math.is_nan(label)
    # The loss averages over the last axis, so an axis of length 1 keeps the labels apart.
    label = tf.expand_dims(tf.where(missing, 0.0, label), 2)
    losses = _ranking_task()(label, tf.expand_dims(logits, 2), compute_metrics=False)
    return tf.reduce_sum(tf.where(missing, 0.0, losses), axis=1)


def weighted_mean(values: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """Returns `Σ weight · value / Σ weight` over two tensors of [batch], or 0 if the weights sum to 0."""
    return tf.math.divide_no_nan(tf.reduce_sum(values * weights), tf.reduce_sum(weights))


class DenseOptimizer(Protocol):
    """What `Context.adam` returns."""

    def apply(self, gradients: Sequence[tf.Tensor | None], rate: Any) -> None: ...

    def named_slots(self, prefix: str) -> dict[str, Any]: ...


class Tower(Protocol):
    """A ranker with its optimisers."""

    ranker: Ranker

    def named_tables(self) -> dict[str, Any]: ...

    def named_dense(self) -> dict[str, Any]: ...


class Context(Protocol):
    """What the training loop provides to a method. Variables are made under the distribution strategy.

    Attributes:
        valid: The validation rows that may steer training.
        distrusted: The segments of source rows that screening gave a lower weight.
        reference: The model of the target that screening compared the source with.
        refit_share: In a refit, where no row is held out, the share of the mixed tower that syncs took before.
    """

    settings: Settings
    valid: Batch
    distrusted: list[Segment]
    reference: TargetModel
    refit_share: float | None

    def learner(self, source: bool) -> Any:
        """A new `Tower`. All start alike. `source` adds the weights that only source rows use."""

    def adam(self, weights: Mapping[str, Any], beta_1: float) -> DenseOptimizer: ...

    def everywhere(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Returns a traced function that runs on every replica, with its arguments unsplit."""

    def agree(self, values: Sequence[float]) -> np.ndarray:
        """Returns the mean of each value over all workers."""


class Loss(NamedTuple):
    """One learner's loss, summed over rows, which is the scale that the embeddings' prior is set on.

    Attributes:
        lookups: The table rows that it read, each [batch, cells].
        embedded: The embeddings of those rows, watched by the tape.
        occurrences: For each of those groups, [batch], how far a row counts as an occurrence of its ids.
    """

    value: tf.Tensor
    lookups: dict[str, tf.Tensor]
    embedded: dict[str, Embedded]
    occurrences: dict[str, tf.Tensor]


class Figures(NamedTuple):
    """Means over a step's rows.

    Attributes:
        loss_pure: The loss on target rows of the tower that learns from them alone. With one tower it is `loss_tgt`.
        loss_tgt: The loss on target rows of the tower that learns from source rows too.
        reward: The selector's reward; 0 for a method that has none.
        weight: The weight of a source row.
    """

    loss_pure: tf.Tensor
    loss_tgt: tf.Tensor
    reward: tf.Tensor
    weight: tf.Tensor


@dataclasses.dataclass(frozen=True)
class Round:
    """The k steps that have just been taken.

    Attributes:
        batches: Each domain's rows, [k, batch, ...].
        figures: Each is [k].
        touched: The rows of the first learner's table that changed, if there are several learners.
        memory: Plain values that the method keeps from round to round. They are saved with each checkpoint.
    """

    number: int
    batches: Mapping[str, Batch]
    figures: Figures
    touched: np.ndarray
    memory: dict[str, float]


class Forward(NamedTuple):
    """A ranker's pass over a target batch and then any source batch: `losses` [rows], `aligned` [rows, width]."""

    losses: tf.Tensor
    aligned: tf.Tensor
    lookups: dict[str, tf.Tensor]
    embedded: dict[str, Embedded]


def forward(
    tape: tf.GradientTape, ranker: Ranker, batches: Mapping[str, Batch], also: Mapping[str, tf.Tensor] | None = None
) -> Forward:
    """Runs a ranker in training. `also` has further table rows to look up and watch."""
    mixed = SOURCE in batches
    with tape.stop_recording():
        inputs: Inputs = ranker.prepare(batches[TARGET], TARGET, training=True, mixed=mixed)
        label = batches[TARGET]["label"]
        if mixed:
            inputs = inputs.join(ranker.prepare(batches[SOURCE], SOURCE, training=True))
            label = tf.concat([label, batches[SOURCE]["label"]], axis=0)
        lookups = inputs.lookups | dict(also or {})
        embedded = ranker.embeddings(lookups)
    tape.watch(embedded)
    logits, aligned = ranker.rank(embedded, inputs, mixed, training=True)
    return Forward(cross_entropy(label, logits), aligned, lookups, embedded)


class Method:
    """One tower that learns from each row by its weight. Subclasses with a `name` are values of `Transfer.rows`.

    Attributes:
        learners: Each has a loss. The first is the one that checkpoints hold, and the others start as copies of it.
        served: The learner that is evaluated.
    """

    name: ClassVar[str]
    reads_source: ClassVar[bool] = True
    has_selector: ClassVar[bool] = False
    pretraining_epochs: ClassVar[int] = 0  # At most this many on source rows alone, which are then left out.

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            METHODS.add(cls.name, cls)

    def __init__(self, context: Context) -> None:
        self.context = context
        self.learners = [context.learner(self.reads_source)]
        self.served = self.learners[0]

    def source_weights(self, source: Batch) -> tf.Tensor:
        """Returns the weight of each source row in the loss, [batch]."""
        return source["weight"]

    def losses(self, tape: tf.GradientTape, batches: Mapping[str, Batch]) -> tuple[list[Loss], Figures]:
        """A loss for each learner, from a target batch and perhaps a source batch, with columns of [batch, ...]."""
        ranker = self.served.ranker
        weights = batches[TARGET]["weight"]
        target_rows = weights.shape[0]
        outputs = forward(tape, ranker, batches)
        target_loss = tf.reduce_sum(weights * outputs.losses[:target_rows]) / target_rows
        mean_source_weight = tf.constant(0.0)
        if SOURCE in batches:
            source_weights = self.source_weights(batches[SOURCE])
            weights = tf.concat([weights, source_weights], axis=0)
            mean_source_weight = tf.reduce_mean(source_weights)
        # The penalty is for one row, and the loss is a sum over rows.
        total = tf.reduce_sum(weights * outputs.losses) + target_rows * ranker.penalty()
        loss = Loss(total, outputs.lookups, outputs.embedded, occurrences=dict.fromkeys(outputs.lookups, weights))
        figures = Figures(
            loss_pure=target_loss, loss_tgt=target_loss, reward=tf.constant(0.0), weight=mean_source_weight
        )
        return [loss], figures

    def after_round(self, done: Round) -> dict[str, float]:
        """Is called after each round of steps, and returns figures to log."""
        return {}

    def state(self) -> dict[str, Any]:
        """Returns the method's variables by name, which checkpoints hold beside the learner's."""
        return {}


def method_class(settings: Settings) -> type[Method]:
    """Returns the class that `Transfer.rows` names, unwrapped if it was registered as a `functools.partial`."""
    method = METHODS.find(settings.transfer.rows or "")
    return getattr(method, "func", method)
