"""The selector, with the source columns that it reads."""

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from cctl_tf.dataset.manifest import Manifest
from cctl_tf.dataset.records import Batch
from cctl_tf.features import Feature
from cctl_tf.layers.selector import Selector
from cctl_tf.models.naming import named_weights
from cctl_tf.models.ranker import Ranker
from cctl_tf.spec import SOURCE
from cctl_tf.transfer import segments
from cctl_tf.transfer.segments import SOURCE_NUMBER, Segment


def selector_columns(manifest: Manifest) -> list[Feature]:
    """The source's id columns of low cardinality."""
    return [
        one for one in manifest.columns[SOURCE] if one.is_id and manifest.vocabularies[one.vocabulary].low_cardinality
    ]


class Weigher:
    """Gives each source row its weight `p_i`: that of its `distrusted` segments times the selector's.

    Where there are several sources, the selector is told which one a row is from.
    """

    def __init__(self, ranker: Ranker, distrusted: Sequence[Segment]) -> None:
        self.ranker, self._distrusted, manifest = ranker, distrusted, ranker.layout.manifest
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

    def categories(self, source: Batch, names: Iterable[str]) -> dict[str, tf.Tensor]:
        """Of some columns of records, each [batch]."""
        columns = self.ranker.layout.manifest.columns[SOURCE]
        return {
            n: source["source"] if n == SOURCE_NUMBER else columns[n].category(columns.read(source, n)) for n in names
        }

    def weights(self, aligned: tf.Tensor, source: Batch) -> tf.Tensor:
        """`p_i`, with the shapes of `logits`."""
        categories = self.categories(source, {name: None for segment in self._distrusted for name in segment.columns})
        return tf.sigmoid(self.logits(aligned, source)) * segments.weights(self._distrusted, categories)

    def __call__(self, source: Batch) -> tf.Tensor:
        """`p_i` of each record, [batch]."""
        return self.weights(self.ranker.forward(source, SOURCE).aligned, source)

    def named_weights(self) -> dict[str, Any]:
        return named_weights(self.selector, "selector")
