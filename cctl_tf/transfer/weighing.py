"""The selector, with the source columns that it reads."""

from typing import Any

import tensorflow as tf

from cctl_tf.dataset.manifest import Manifest
from cctl_tf.dataset.records import Batch
from cctl_tf.features import Feature
from cctl_tf.layers.selector import Selector
from cctl_tf.models.naming import named_weights
from cctl_tf.models.ranker import Ranker
from cctl_tf.spec import SOURCE


def selector_columns(manifest: Manifest) -> list[Feature]:
    """The source's id columns of low cardinality."""
    return [
        one for one in manifest.columns[SOURCE] if one.is_id and manifest.vocabularies[one.vocabulary].low_cardinality
    ]


class Weigher:
    """Gives source rows their weights. Where there are several sources, it is told which one a row is from."""

    def __init__(self, ranker: Ranker) -> None:
        self.ranker, manifest = ranker, ranker.layout.manifest
        self.columns = selector_columns(manifest)
        self._cells = [manifest.columns[SOURCE].cells(feature.name)[0] for feature in self.columns]
        self._several = len(manifest.sources) > 1
        sizes = [manifest.vocabularies[feature.vocabulary].size for feature in self.columns]
        self.selector = Selector(ranker.width, [*sizes, len(manifest.sources)] if self._several else sizes)

    def logits(self, aligned: tf.Tensor, source: Batch) -> tf.Tensor:
        """From the aligned rows [batch, width] and their records, to [batch]."""
        indexes = tf.maximum(tf.gather(source["ids"], tf.constant(self._cells, tf.int32), axis=1), 0)
        if self._several:
            indexes = tf.concat([indexes, tf.expand_dims(source["source"], 1)], axis=1)
        return self.selector(aligned, indexes)

    def __call__(self, source: Batch) -> tf.Tensor:
        """The weight of each record, [batch]."""
        return tf.sigmoid(self.logits(self.ranker.forward(source, SOURCE).aligned, source))

    def named_weights(self) -> dict[str, Any]:
        return named_weights(self.selector, "selector")
