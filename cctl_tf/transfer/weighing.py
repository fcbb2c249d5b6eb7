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
    """Returns the columns that the selector reads directly: the source's id columns of low cardinality."""
    return [
        feature
        for feature in manifest.columns[SOURCE]
        if feature.is_id and manifest.vocabularies[feature.vocabulary].low_cardinality
    ]


def segment_weights(segments: Sequence[Segment], columns: Mapping[str, Any]) -> tf.Tensor:
    """Returns the product of the weights of the segments that each row is in, [batch]; a scalar 1 with no segments.

    Args:
        columns: Each row's category, [batch], in each column that a segment names.
    """
    product = tf.constant(1.0)
    # Segments of the same columns are tested together, as [batch, segments].
    for names in dict.fromkeys(tuple(segment.columns) for segment in segments):
        group = [segment for segment in segments if tuple(segment.columns) == names]
        is_inside = tf.constant([[True] * len(group)])
        for index, name in enumerate(names):
            categories = [segment.categories[index] for segment in group]
            is_inside &= tf.expand_dims(tf.cast(columns[name], tf.int32), 1) == categories
        product *= tf.reduce_prod(tf.where(is_inside, [segment.weight for segment in group], 1.0), axis=1)
    return product


class Weigher:
    """Gives each source row its weight `p_i`: that of its `distrusted` segments times the selector's.

    Where there are several sources, the selector is told which one a row is from.
    """

    def __init__(self, ranker: Ranker, distrusted: Sequence[Segment]) -> None:
        self.ranker = ranker
        self._distrusted = distrusted
        manifest = ranker.layout.manifest
        self.columns = selector_columns(manifest)
        self._cells = [manifest.columns[SOURCE].cells(feature.name)[0] for feature in self.columns]
        self._has_several_sources = len(manifest.sources) > 1
        sizes = [manifest.vocabularies[feature.vocabulary].size for feature in self.columns]
        if self._has_several_sources:
            sizes.append(len(manifest.sources))
        self.selector = Selector(ranker.width, sizes)

    def logits(self, aligned: tf.Tensor, source: Batch) -> tf.Tensor:
        """Returns the selector's logits, [batch], from the aligned rows, [batch, width], and their records."""
        indexes = tf.maximum(tf.gather(source["ids"], tf.constant(self._cells, tf.int32), axis=1), 0)
        if self._has_several_sources:
            indexes = tf.concat([indexes, tf.expand_dims(source["source"], 1)], axis=1)
        return self.selector(aligned, indexes)

    def categories(self, source: Batch, names: Iterable[str]) -> dict[str, tf.Tensor]:
        """Returns each record's category, [batch], in each of the named columns."""
        columns = self.ranker.layout.manifest.columns[SOURCE]
        categories = {}
        for name in names:
            if name == SOURCE_NUMBER:
                categories[name] = source["source"]
            else:
                categories[name] = columns[name].category(columns.read(source, name))
        return categories

    def weights(self, aligned: tf.Tensor, source: Batch) -> tf.Tensor:
        """Returns `p_i`, [batch], from the same arguments as `logits`."""
        names = dict.fromkeys(name for segment in self._distrusted for name in segment.columns)
        categories = self.categories(source, names)
        return tf.sigmoid(self.logits(aligned, source)) * segment_weights(self._distrusted, categories)

    def __call__(self, source: Batch) -> tf.Tensor:
        """Returns `p_i`, [batch], from the records alone, by running the ranker to align them."""
        return self.weights(self.ranker.forward(source, SOURCE).aligned, source)

    def named_weights(self) -> dict[str, Any]:
        return named_weights(self.selector, "selector")
