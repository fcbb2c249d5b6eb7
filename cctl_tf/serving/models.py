"""Trained models, rebuilt from a checkpoint with no optimiser and no second tower."""

import numpy as np
import tensorflow as tf

from cctl_tf.data.prepared import Prepared
from cctl_tf.data.records import Batch
from cctl_tf.layers.embeddings import Embeddings, IdStatistics
from cctl_tf.layers.layout import Layout
from cctl_tf.layers.selector import Selector
from cctl_tf.layers.tower import Tower
from cctl_tf.schema import SOURCE, TARGET
from cctl_tf.settings import Settings
from cctl_tf.training.checkpoints import Checkpoints
from cctl_tf.training.model import numbered, tower_variables
from cctl_tf.training.trainer import in_chunks


class Trained:
    """The best checkpoint's function of one domain's encoded rows.

    For the target that is the pure tower's logit, and only the table rows that the target uses are loaded.
    For the source it is the selector's weight.
    """

    def __init__(self, data: Prepared, settings: Settings, checkpoints: Checkpoints, domain: str = TARGET) -> None:
        self.data, self.domain, self.layout = data, domain, Layout(data.manifest, settings)
        layout, source, stored = self.layout, domain == SOURCE, checkpoints.best()
        self._tower = Tower(layout, settings, source)
        self._selector = Selector(data.manifest, self._tower.width) if source else None
        dense = tower_variables(self._tower) | numbered("selector", self._selector.weights if self._selector else [])
        stored.load(dense)
        self._embeddings = Embeddings(layout.rows if source else layout.served_rows, layout.size)
        stored.load({"vectors": self._embeddings.vectors, "biases": self._embeddings.biases})
        self._statistics = IdStatistics(layout.statistic_rows if source else layout.served_statistics)
        checkpoints.statistics().load({"statistics": self._statistics.table})
        self.variables = [*dense.values(), *self._embeddings.weights, *self._statistics.weights]
        widths = data.manifest.widths(domain)
        signature = {
            "ids": tf.TensorSpec([None, widths["ids"]], tf.int32),
            "numbers": tf.TensorSpec([None, widths["numbers"]]),
        }
        self.function = tf.function(self._forward, input_signature=[signature], autograph=False)

    def _forward(self, batch: Batch) -> tf.Tensor:
        inputs = self.layout.inputs(batch, self.domain, self._statistics, training=False)
        logits, aligned = self._tower(self._embeddings(inputs.rows), inputs, source=self.domain == SOURCE)
        return tf.sigmoid(self._selector(aligned, batch["ids"])) if self._selector else logits

    def __call__(self, batch: Batch) -> np.ndarray:
        return in_chunks(self.function.get_concrete_function(), batch)
