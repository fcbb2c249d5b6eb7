"""Everything that training changes, and the names that it is stored under."""

import dataclasses
from typing import Any

import tensorflow as tf
import tensorflow_recommenders as tfrs
import tf_keras as keras

from cctl_tf.data.records import Batch
from cctl_tf.layers.embeddings import Embeddings, IdStatistics
from cctl_tf.layers.layout import Inputs, Layout
from cctl_tf.layers.selector import Selector
from cctl_tf.layers.tower import Tower
from cctl_tf.schema import SOURCE, TARGET
from cctl_tf.settings import Settings
from cctl_tf.training.optimizers import Adam, RowAdagrad

_RANKING = tfrs.tasks.Ranking(keras.losses.BinaryCrossentropy(from_logits=True, reduction="none"))


def cross_entropy(label: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """Of each row, [batch]."""
    return _RANKING(label[:, None], logits[:, None], compute_metrics=False)


def numbered(prefix: str, variables: list[Any]) -> dict[str, Any]:
    return {f"{prefix}_{place}": variable for place, variable in enumerate(variables)}


def tower_variables(tower: Tower) -> dict[str, Any]:
    return numbered("tower", tower.served_weights) | numbered("source", tower.source_weights)


@dataclasses.dataclass
class Learner:
    """A tower with its table and its optimisers."""

    embeddings: Embeddings
    tower: Tower
    sparse: RowAdagrad
    adam: Adam

    @classmethod
    def create(cls, layout: Layout, settings: Settings, source: bool, static: bool) -> "Learner":
        """Learners of the same settings start alike. `source` adds the weights that only source rows use."""
        keras.utils.set_random_seed(settings.seed)
        embeddings = Embeddings(layout.rows, layout.size, settings.seed)
        tower = Tower(layout, settings, source, settings.network.precision)
        sparse = RowAdagrad(embeddings, settings.optimizer, layout.private_rows, static)
        return cls(embeddings, tower, sparse, Adam(list(tower_variables(tower).values())))

    def tables(self) -> dict[str, Any]:
        return {"vectors": self.embeddings.vectors, "biases": self.embeddings.biases, "slots": self.sparse.slots}

    def dense(self) -> dict[str, Any]:
        return tower_variables(self.tower) | numbered("adam", self.adam.slots)


class Model:
    """The pure and the mixed learner, the selector and the statistics.

    A method without a selector has one learner, which is both `pure` and `mixed`.

    Args:
        static: Whether every shape in a step must be known beforehand, as XLA needs.
    """

    def __init__(self, layout: Layout, settings: Settings, static: bool = False) -> None:
        self.layout, self.settings = layout, settings
        self.statistics = IdStatistics(layout.statistic_rows * (layout.folds + 1))
        self.pure = self.mixed = Learner.create(layout, settings, settings.transfer.rows != "none", static)
        self.selector: Selector | None = None
        if settings.transfer.rows == "selected":
            self.pure = Learner.create(layout, settings, False, static)
            self.selector = Selector(layout.manifest, self.pure.tower.width)
            self.selector_adam = Adam(self.selector.weights, beta_1=0.5)

    def variables(self) -> dict[str, Any]:
        """What a checkpoint holds. It is written after a sync, when the mixed learner holds all of the pure one."""
        found = self.mixed.tables() | self.mixed.dense()
        if self.selector:
            found |= numbered("selector", self.selector.weights) | numbered("selector_adam", self.selector_adam.slots)
        return found

    def inputs(self, batch: Batch, domain: str, training: bool = True) -> Inputs:
        return self.layout.inputs(batch, domain, self.statistics, training)

    def row_weights(self, batch: Batch, domain: str) -> tf.Tensor:
        return batch["weight"] / self.layout.manifest.splits[domain].mean_weight

    def logits(self, held_out: Batch) -> tf.Tensor:
        inputs = self.inputs(held_out, TARGET, training=False)
        return self.pure.tower(self.pure.embeddings(inputs.rows), inputs)[0]

    def source_weights(self, source: Batch) -> tf.Tensor:
        assert self.selector
        inputs = self.inputs(source, SOURCE, training=False)
        _, aligned = self.mixed.tower(self.mixed.embeddings(inputs.rows), inputs, source=True)
        return tf.sigmoid(self.selector(aligned, source["ids"]))
