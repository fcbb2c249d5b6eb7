"""The selector, with the source columns that it reads."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from cctl_tf.dataset.manifest import Manifest
from cctl_tf.dataset.records import Batch
from cctl_tf.features import Feature
from cctl_tf.layers.selector import Selector
from cctl_tf.models.naming import named_weights
from cctl_tf.models.ranker import Ranker
from cctl_tf.spec import SOURCE
from cctl_tf.statistics.screening import SOURCE_NUMBER, Segment


def selector_columns(manifest: Manifest) -> list[Feature]:
    """The source's id columns of low cardinality."""
    return [
        one for one in manifest.columns[SOURCE] if one.is_id and manifest.vocabularies[one.vocabulary].low_cardinality
    ]


def segment_weights(segments: Sequence[Segment], columns: Mapping[str, Any]) -> tf.Tensor:
    """From each column's categories, [batch], to the product of a row's segments' weights: [batch] or a scalar."""
    product = tf.constant(1.0)
    for names in dict.fromkeys(tuple(segment.columns) for segment in segments):
        alike = [segment for segment in segments if tuple(segment.columns) == names]
        is_inside = tf.constant([[True] * len(alike)])
        for index, name in enumerate(names):
            categories = [segment.categories[index] for segment in alike]
            is_inside &= tf.expand_dims(tf.cast(columns[name], tf.int32), 1) == categories
        product *= tf.reduce_prod(tf.where(is_inside, [segment.weight for segment in alike], 1.0), axis=1)
    return product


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
        return tf.sigmoid(self.logits(aligned, source)) * segment_weights(self._distrusted, categories)

    def __call__(self, source: Batch) -> tf.Tensor:
        """`p_i` of each record, [batch]."""
        return self.weights(self.ranker.forward(source, SOURCE).aligned, source)

    def named_weights(self) -> dict[str, Any]:
        return named_weights(self.selector, "selector")
