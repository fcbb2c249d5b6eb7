"""A ranker with its optimisers."""

from typing import Any

import tf_keras as keras

from cctl_tf.models.layout import Layout
from cctl_tf.models.ranker import Ranker
from cctl_tf.models.statistics import StatisticLayers
from cctl_tf.settings import Settings
from cctl_tf.training.optimizers import Adam, RowAdagrad, table_priors


class Learner:
    """A ranker, with Adagrad for its embedding tables and Adam for its dense weights.

    The seed is reset for each, so learners of the same settings start with the same weights.

    Args:
        source: Whether it has the weights that only source rows use.
        static: Whether every shape in a step must be known beforehand, as XLA needs.
    """

    def __init__(
        self, layout: Layout, statistics: StatisticLayers, settings: Settings, source: bool, static: bool
    ) -> None:
        keras.utils.set_random_seed(settings.seed)
        self.ranker = Ranker(layout, statistics, settings, source)
        self._dense = self.ranker.named_dense()
        priors = table_priors(self.ranker.layout, settings.optimizer)
        self.sparse = RowAdagrad(self.ranker.embeddings, settings.optimizer.embedding_rate, priors, static)
        trainable = {id(weight) for weight in self.ranker.trainable_weights}
        self.adam = Adam({name: weight for name, weight in self._dense.items() if id(weight) in trainable})

    def named_tables(self) -> dict[str, Any]:
        return self.ranker.named_tables() | {"slots": self.sparse.slots}

    def named_dense(self) -> dict[str, Any]:
        return self._dense | self.adam.named_slots("adam")
