"""The dense part of a tower: from a row's embeddings to its logit."""

import math
from collections.abc import Mapping

import numpy as np
import tensorflow as tf
import tf_keras as keras

from cctl_tf.data.manifest import Field
from cctl_tf.data.statistics import FEATURES
from cctl_tf.layers import backbones
from cctl_tf.layers.attention import HistoryAttention, masked_mean
from cctl_tf.layers.embeddings import Embedded
from cctl_tf.layers.layout import Inputs, Layout
from cctl_tf.layers.san import SemanticAlign
from cctl_tf.schema import DOMAINS, SOURCE, TARGET
from cctl_tf.settings import Settings


class _Pooling(keras.layers.Layer):
    """Lists to vectors: the mean of tags, and attention from the candidate item over a sequence."""

    def __init__(self, lists: list[Field], prefix: str, size: int) -> None:
        super().__init__()
        self._groups = [f"{prefix}{place}" for place in range(len(lists))]
        self._attention = {
            group: HistoryAttention(size) for group, f in zip(self._groups, lists, strict=True) if f.kind == "sequence"
        }

    def call(
        self, query: tf.Tensor, embedded: Mapping[str, Embedded], rows: Mapping[str, tf.Tensor]
    ) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        """Returns a vector for each list, and a bias for each list of tags."""
        vectors, biases = [], []
        for group in self._groups:
            mask = tf.cast(rows[group] > 0, tf.float32)
            if group in self._attention:
                vectors.append(self._attention[group](query, embedded[group].vectors, mask))
            else:
                vectors.append(masked_mean(embedded[group].vectors, mask))
                biases.append(masked_mean(embedded[group].biases[:, :, None], mask))
        return vectors, biases


class _SourceSide(keras.layers.Layer):
    """All that only source rows use, which an export leaves out."""

    def __init__(self, layout: Layout, units: int, offset: float, linear: np.ndarray) -> None:
        super().__init__()
        self.pooling = _Pooling(layout.extra.lists, "extra_list", layout.size)
        self.san = SemanticAlign(*layout.tokens(), units) if units else None
        self.offset = self.add_weight("offset", [], initializer=keras.initializers.Constant(offset))
        self.linear = self.add_weight("linear", linear.shape, initializer=keras.initializers.Constant(linear))


class Tower(keras.layers.Layer):
    """A tower without its table.

        x     = SAN([vector of each id, pooled lists, numbers, id statistics])
        logit = backbone(x) + Σ bias of each id + w · [numbers, id statistics] + the domain's bias

    A shared id's vector and bias are the sums of a common part and a part for the row's domain. Each domain has
    its own `w`. It starts at 1 on the ids' effects and the backbone near 0, so an untrained tower is already the
    additive model of the statistics.

    Takes `Embeddings(inputs.rows)` and `Inputs`, and returns the logits [batch] and `x`.

    Args:
        source: Whether it takes source rows too.
    """

    def __init__(self, layout: Layout, settings: Settings, source: bool, precision: str = "float32") -> None:
        super().__init__()
        self._layout, slots = layout, layout.slots
        self._pooling = _Pooling(slots.lists, "list", layout.size)
        fields = len(slots.scalars) + len(slots.lists) + len(layout.empty_tokens)
        self.width = len(layout.tokens()[0])
        policy = keras.mixed_precision.global_policy()
        keras.mixed_precision.set_global_policy(precision)
        try:
            self._backbone = backbones.find(settings.network.backbone)(settings.network.units, fields, layout.size)
            self._backbone(tf.zeros([1, self.width]))
        finally:
            keras.mixed_precision.set_global_policy(policy)

        linear = np.zeros((self.width - fields * layout.size, 1), np.float32)
        if layout.has_statistics:
            start = sum(field.width for field in slots.numbers) + FEATURES.index("effect")
            linear[start : start + len(slots.scalars) * len(FEATURES) : len(FEATURES)] = 1
        self._linear = self.add_weight("linear", linear.shape, initializer=keras.initializers.Constant(linear))
        rates = {domain: min(max(layout.manifest.splits[domain].rate, 1e-6), 1 - 1e-6) for domain in DOMAINS}
        odds = {domain: math.log(rate / (1 - rate)) for domain, rate in rates.items()}
        self._offset = self.add_weight("offset", [], initializer=keras.initializers.Constant(odds[TARGET]))
        units, gap = settings.transfer.san_units, odds[SOURCE] - odds[TARGET]
        self.source = _SourceSide(layout, units, gap, linear) if source else None

    @property
    def served_weights(self) -> list[tf.Variable]:
        return [self._offset, self._linear, *self._pooling.weights, *self._backbone.weights]

    @property
    def source_weights(self) -> list[tf.Variable]:
        return self.source.weights if self.source else []

    def call(
        self, embedded: Mapping[str, Embedded], inputs: Inputs, source: bool = False
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """`source` says whether any of the rows may be the source's."""
        layout, size, batch = self._layout, self._layout.size, tf.shape(inputs.is_source)[0]

        def flat(group: str) -> tf.Tensor:
            if group not in embedded:
                return tf.zeros([batch, 0])
            return tf.reshape(embedded[group].vectors, [-1, embedded[group].vectors.shape[1] * size])

        ids = [flat("shared") + flat("private"), flat("ids")]
        query = tf.zeros([batch, size])
        if item := layout.manifest.id_field(TARGET, "item"):
            place = layout.slots.scalars.index(item) - (0 if item in layout.shared else len(layout.shared))
            query = ids[item not in layout.shared][:, place * size : (place + 1) * size]
        pooled, biases = self._pooling(query, embedded, inputs.rows)
        columns = [*ids, *pooled, tf.zeros([batch, len(layout.empty_tokens) * size]), inputs.dense]
        columns = [column for column in columns if column.shape[1]]
        aligned = tf.concat(columns, axis=1) if len(columns) > 1 else columns[0]

        biases += [embedded[group].biases for group in ("shared", "private", "ids", "unserved") if group in embedded]
        if inputs.dense.shape[1]:
            biases.append(inputs.dense @ self._linear)
            if source and self.source:
                biases[-1] = tf.where(inputs.is_source[:, None] > 0, inputs.dense @ self.source.linear, biases[-1])
        if source:
            assert self.source is not None
            pooled, extra_biases = self.source.pooling(query, embedded, inputs.rows)
            biases += [*extra_biases, self.source.offset * inputs.is_source[:, None]]
            biases += [embedded["extra"].biases] if "extra" in embedded else []
            if self.source.san:
                extra = tf.concat([flat("extra"), *pooled, inputs.extra_numbers], axis=1)
                aligned = self.source.san(aligned, extra, inputs.is_source)
        deep = tf.cast(self._backbone(aligned), tf.float32)
        return deep + tf.reduce_sum(tf.concat(biases, axis=1), axis=1) + self._offset, aligned
