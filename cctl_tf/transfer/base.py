"""What a transfer method must say: its losses, what it does after a round, and its state."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import tensorflow as tf
import tensorflow_recommenders as tfrs
import tf_keras as keras

from cctl_tf.dataset.records import Batch
from cctl_tf.layers.embeddings import Embedded
from cctl_tf.models.ranker import Inputs, Ranker
from cctl_tf.registry import Registry
from cctl_tf.settings import Settings
from cctl_tf.spec import SOURCE, TARGET
from cctl_tf.statistics.screening import Segment, TargetModel

METHODS = Registry("way to use source rows", "cctl_tf.transfer.methods")
_RANKING = tfrs.tasks.Ranking(keras.losses.BinaryCrossentropy(from_logits=True, reduction="none"))


def cross_entropy(label: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """From two of [batch, labels] to [batch]: the sum over the labels that were observed."""
    missing = tf.math.is_nan(label)
    columns = (tf.expand_dims(values, 2) for values in (tf.where(missing, 0.0, label), logits))
    return tf.reduce_sum(tf.where(missing, 0.0, _RANKING(*columns, compute_metrics=False)), axis=1)


def weighted_mean(values: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """From two of [batch] to a scalar."""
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
    """What training lends to a method. Variables are made under the distribution strategy.

    Attributes:
        valid: The validation rows that may steer training.
        distrusted, reference: What screening the source found, and the model of the target that it went by.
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
        """The function, traced, to run whole on every replica."""

    def agree(self, values: Sequence[float]) -> np.ndarray:
        """The mean over all workers."""


class Loss(NamedTuple):
    """One learner's loss, summed over rows, which is the scale that the embeddings' prior is set on.

    Attributes:
        lookups: The table rows that it read, each [batch, cells].
        embedded: What they gave, watched by the tape.
        occurrences: For each of those groups, [batch], how far a row counts as an occurrence of its ids.
    """

    value: tf.Tensor
    lookups: dict[str, tf.Tensor]
    embedded: dict[str, Embedded]
    occurrences: dict[str, tf.Tensor]


class Figures(NamedTuple):
    """Means over a step's rows. With one tower, `loss_pure` is `loss_tgt`."""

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
        """How far each source row counts, [batch]."""
        return source["weight"]

    def losses(self, tape: tf.GradientTape, batches: Mapping[str, Batch]) -> tuple[list[Loss], Figures]:
        """A loss for each learner, from a target batch and perhaps a source batch, with columns of [batch, ...]."""
        ranker, weights = self.served.ranker, batches[TARGET]["weight"]
        count, found = weights.shape[0], forward(tape, ranker, batches)
        loss_tgt, mean_weight = tf.reduce_sum(weights * found.losses[:count]) / count, tf.constant(0.0)
        if SOURCE in batches:
            source_weights = self.source_weights(batches[SOURCE])
            weights, mean_weight = tf.concat([weights, source_weights], axis=0), tf.reduce_mean(source_weights)
        loss = tf.reduce_sum(weights * found.losses) + count * ranker.penalty()
        losses = [Loss(loss, found.lookups, found.embedded, dict.fromkeys(found.lookups, weights))]
        return losses, Figures(loss_tgt, loss_tgt, tf.constant(0.0), mean_weight)

    def after_round(self, done: Round) -> dict[str, float]:
        """Returns figures to log."""
        return {}

    def state(self) -> dict[str, Any]:
        """Its own variables, by name, which checkpoints hold beside the learner's."""
        return {}


def method_class(settings: Settings) -> type[Method]:
    """The class that `Transfer.rows` names, less any arguments that are bound to it."""
    found = METHODS.find(settings.transfer.rows or "")
    return getattr(found, "func", found)
