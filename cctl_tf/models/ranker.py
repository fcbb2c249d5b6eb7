"""The ranking model: one embedding table, and a backbone and a head for each label."""

import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tf_keras as keras

from cctl_tf.dataset.records import Batch
from cctl_tf.features import Feature, Slot
from cctl_tf.layers.attention import HistoryAttention, masked_mean
from cctl_tf.layers.backbones import BACKBONES
from cctl_tf.layers.embeddings import Embedded, Embeddings
from cctl_tf.layers.san import SemanticAlign
from cctl_tf.models.head import Head, HeadInputs, SourceSide
from cctl_tf.models.layout import Layout
from cctl_tf.models.naming import named_weights
from cctl_tf.models.statistics import StatisticLayers
from cctl_tf.settings import Settings
from cctl_tf.spec import SOURCE, TARGET, TOKENS
from cctl_tf.statistics.logistic import log_odds

# The lookup groups of single ids, whose biases are added to the logit. `Pooling` gives the biases of lists.
_ID_GROUPS = ("shared", "private", "ids", "unserved", "extra")
_POLICY_LOCK = threading.Lock()  # Keras has one precision policy for all threads.


class Inputs(NamedTuple):
    """A batch of any domains, ready for a ranker.

    Attributes:
        lookups: Groups of embedding-table rows, each [batch, cells].
        numbers: [batch, width], those in the target's slots.
        encodings: [batch, width], each label's target encodings and then the other statistics.
        extra_numbers: [batch, width], those that only sources have.
        source: [batch, sources], one-hot for a source row and zero for a target row.
        offset: [batch, labels], the part of a training row's logit that columns with no slot explain.
    """

    lookups: dict[str, tf.Tensor]
    numbers: tf.Tensor
    encodings: tf.Tensor
    extra_numbers: tf.Tensor
    source: tf.Tensor
    offset: tf.Tensor

    def join(self, other: "Inputs") -> "Inputs":
        """Returns these rows followed by the other's."""
        return tf.nest.map_structure(lambda *columns: tf.concat(columns, axis=0), self, other)


class Outputs(NamedTuple):
    """`logits` is [batch, labels]. `aligned`, [batch, width], is the first label's input after SAN."""

    logits: tf.Tensor
    aligned: tf.Tensor


class Pooling(keras.layers.Layer):
    """Pools each list into one vector: tags by their mean, and a sequence by attention from the candidate item."""

    def __init__(self, lists: list[Feature], prefix: str, size: int, positions: bool) -> None:
        super().__init__()
        self._groups = tuple(f"{prefix}{index}" for index in range(len(lists)))
        self.attention = {
            group: HistoryAttention(size, positions=feature.width if positions else 0)
            for group, feature in zip(self._groups, lists, strict=True)
            if feature.slot is Slot.ATTENTION
        }

    def pool(
        self, query: tf.Tensor, embedded: Mapping[str, Embedded], lookups: Mapping[str, tf.Tensor]
    ) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        """Returns a vector, [batch, size], for each list, and a mean bias, [batch, 1], for each list of tags.

        Args:
            query: The candidate item's embedding, [batch, size].
        """
        vectors = []
        biases = []
        for group in self._groups:
            present = tf.cast(lookups[group] > 0, tf.float32)
            if group in self.attention:
                vectors.append(self.attention[group](query, embedded[group].vectors, present))
            else:
                vectors.append(masked_mean(embedded[group].vectors, present))
                biases.append(masked_mean(tf.expand_dims(embedded[group].biases, 2), present))
        return vectors, biases


def _intercept(rate: float | None, rows: int) -> float:
    """Returns the log odds of a label's mean. Rows all of one class get half a row of the other, to keep it finite."""
    if rate is None:
        return 0.0
    if 0 < rate < 1:
        return log_odds(rate)
    half_a_row = 0.5 / (rows + 1)
    return log_odds(abs(rate - half_a_row))


def _flat_vectors(embedded: Mapping[str, Embedded], group: str, size: int) -> list[tf.Tensor]:
    """Returns a list of the group's vectors as one [batch, cells × size], or an empty list if it has none."""
    if group not in embedded:
        return []
    vectors = embedded[group].vectors
    return [tf.reshape(vectors, [-1, vectors.shape[1] * size])]


def _concat(columns: list[tf.Tensor], batch_size: tf.Tensor) -> tf.Tensor:
    """Joins tensors of [batch, width] side by side. Any of them may be empty, and so may the list."""
    columns = [column for column in columns if column.shape[1]]
    return tf.concat(columns, axis=1) if columns else tf.zeros([batch_size, 0])


class Ranker(keras.Model):
    """One of the paper's towers. Called on the target's records, it returns logits, [batch, labels].

        logit = head([vector of each id, pooled lists, numbers, target encodings]) + Σ bias of each id

    A shared id's vector and bias are the sums of a common part and a part for the row's domain. The biases are
    added to the first label's logit only, while all labels share the vectors.

    Args:
        statistics: The layers that serve the layout's statistics, which training does not change and towers may share.
        source: Whether it takes source rows too.
        trains: False for a ranker that is about to be loaded to score. It has only the table rows that it needs.
    """

    def __init__(
        self, layout: Layout, statistics: StatisticLayers, settings: Settings, source: bool = False, trains: bool = True
    ) -> None:
        super().__init__()
        self.layout = layout
        self.statistics = statistics
        self._size = settings.network.embedding_size
        rows = layout.rows if source else layout.served_rows
        self.embeddings = Embeddings(rows, self._size, settings.seed if trains else None, trainable=False)
        self.pooling = Pooling(layout.slots.lists, "list", self._size, layout.architecture.positions)

        vector_tokens, number_tokens = layout.slots.tokens(self._size)
        vector_tokens += [token for token in layout.architecture.empty_tokens for _ in range(self._size)]
        token_indexes = [TOKENS.index(token) for token in vector_tokens + number_tokens + layout.statistic_tokens]
        self.width = len(token_indexes)

        # Layers draw their initial weights as they are made. The backbones come before anything that only sources use,
        # so that towers with and without a source start alike.
        fields = len(vector_tokens) // self._size
        precision = settings.network.precision if trains else "float32"
        backbones = [self._backbone(settings, fields, precision) for _ in range(layout.labels)]
        self.source_pooling = None
        if source:
            self.source_pooling = Pooling(layout.extra.lists, "extra_list", self._size, layout.architecture.positions)

        # The linear term starts as the additive model: 1 on each of its effects, and 0 on every other number.
        def linear(label: int, domain: str) -> np.ndarray:
            on_statistics = layout.is_own_effect / layout.scaling(domain).scales[layout.head_columns(label)]
            return np.concatenate([np.zeros(len(number_tokens)), on_statistics]).astype(np.float32)[:, None]

        target = layout.manifest.splits[TARGET]
        heads = []
        for label, backbone in enumerate(backbones):
            intercept = _intercept(target.rates[label], target.rows)
            source_side = None
            if source:
                source_side = self._source_side(settings, label, intercept, linear(label, SOURCE), token_indexes)
            heads.append(Head(backbone, linear(label, TARGET), intercept, source_side))
        self.heads = heads

    def _source_side(
        self, settings: Settings, label: int, target_intercept: float, linear: np.ndarray, token_indexes: list[int]
    ) -> SourceSide:
        """Builds the part of one label's head that only source rows use."""
        layout = self.layout
        offsets = [
            _intercept(source.rates[label], source.rows) - target_intercept for source in layout.manifest.sources
        ]
        san = None
        if layout.architecture.aligns and settings.transfer.san_units:
            vector_tokens, number_tokens = layout.extra.tokens(self._size)
            extra_token_indexes = [TOKENS.index(token) for token in vector_tokens + number_tokens]
            san = SemanticAlign(token_indexes, extra_token_indexes, settings.transfer.san_units, layout.sources)
        return SourceSide(offsets, linear, san)

    def _backbone(self, settings: Settings, fields: int, precision: str) -> keras.layers.Layer:
        """Builds a backbone, with its weights, under a precision policy that applies to it alone."""
        with _POLICY_LOCK:
            policy = keras.mixed_precision.global_policy()
            keras.mixed_precision.set_global_policy(precision)
            try:
                backbone = BACKBONES.find(settings.network.backbone)(settings.network.units, fields, self._size)
                backbone(tf.zeros([1, self.width]))
            finally:
                keras.mixed_precision.set_global_policy(policy)
        return backbone

    def named_tables(self) -> dict[str, Any]:
        """Returns the embedding tables by their names in a checkpoint."""
        return {"vectors": self.embeddings.vectors, "biases": self.embeddings.biases}

    def named_dense(self) -> dict[str, tf.Variable]:
        """Returns the other weights by their attribute paths, such as "heads/0/backbone/top/kernel"."""
        parts = {"pooling": self.pooling, "source_pooling": self.source_pooling}
        parts |= {f"heads/{label}": head for label, head in enumerate(self.heads)}
        return {
            name: weight
            for prefix, part in parts.items()
            if part
            for name, weight in named_weights(part, prefix).items()
        }

    def prepare(self, batch: Batch, domain: str, training: bool = False, mixed: bool = False) -> Inputs:
        """Turns one domain's records into the inputs of `rank`. Records with "encodings" need no statistics' tables.

        Args:
            training: Reads the training-only columns, and the offsets that come with out-of-fold encodings.
            mixed: Gives target rows the shape that source rows have, so that the two can be joined.
        """
        layout = self.layout
        batch_size = tf.shape(batch["ids"])[0]
        mixed = mixed or domain == SOURCE
        encodings = tf.cast(batch["encodings"], tf.float32) if "encodings" in batch else self.statistics(batch, domain)
        if domain in layout.architecture.scaling:
            scaling = layout.scaling(domain)
            encodings = (
                tf.minimum(tf.maximum(encodings, scaling.lows), scaling.highs) - scaling.means
            ) * scaling.scales
        offset = batch["offset"] if training and "offset" in batch else tf.zeros([batch_size, layout.labels])
        if domain == SOURCE:
            source = tf.one_hot(batch["source"], layout.sources)
        else:
            source = tf.zeros([batch_size, layout.sources])
        return Inputs(
            layout.lookups(batch, domain, unserved=training, extra=mixed),
            layout.numbers(batch, domain, layout.slots.numbers),
            encodings,
            layout.numbers(batch, domain, layout.extra.numbers if mixed else []),
            source,
            offset,
        )

    def rank(
        self, embedded: Mapping[str, Embedded], inputs: Inputs, mixed: bool = False, training: bool = False
    ) -> Outputs:
        """Computes the logits from embeddings that have been looked up already.

        The lookup is a separate step so that training can take gradients for just the table rows that were read.

        Args:
            embedded: The result of `embeddings(inputs.lookups)`.
            mixed: Whether any of the rows may be a source's.
        """
        batch_size = tf.shape(inputs.source)[0]
        id_vectors = self._id_vectors(embedded, batch_size)
        query = self._item_vector(id_vectors, batch_size)
        pooled, biases = self.pooling.pool(query, embedded, inputs.lookups)
        empty_fields = tf.zeros([batch_size, len(self.layout.architecture.empty_tokens) * self._size])
        vectors = _concat([id_vectors, *pooled, empty_fields], batch_size)

        extra = None
        if mixed:
            assert self.source_pooling is not None
            extra_pooled, extra_biases = self.source_pooling.pool(query, embedded, inputs.lookups)
            extra_ids = _flat_vectors(embedded, "extra", self._size)
            extra = _concat([*extra_ids, *extra_pooled, inputs.extra_numbers], batch_size)
            biases += extra_biases
        biases += [embedded[group].biases for group in _ID_GROUPS if group in embedded]

        logits, aligned = self._apply_heads(vectors, extra, inputs, batch_size, training)
        logits[0] += tf.reduce_sum(_concat(biases, batch_size), axis=1)
        return Outputs(tf.stack(logits, axis=1) + inputs.offset, aligned[0])

    def _id_vectors(self, embedded: Mapping[str, Embedded], batch_size: tf.Tensor) -> tf.Tensor:
        """Returns the vectors of the id slots, [batch, ids × size]. A per-domain id's is the sum of its two parts."""
        common_parts = _flat_vectors(embedded, "shared", self._size)
        domain_parts = _flat_vectors(embedded, "private", self._size)
        per_domain = [common + private for common, private in zip(common_parts, domain_parts, strict=True)]
        return _concat(per_domain + _flat_vectors(embedded, "ids", self._size), batch_size)

    def _item_vector(self, id_vectors: tf.Tensor, batch_size: tf.Tensor) -> tf.Tensor:
        """Returns the candidate item's vector, [batch, size], or zeros if the item id is not embedded."""
        item = self.layout.manifest.columns[TARGET].ids.get("item")
        if item not in self.layout.slots.ids:
            return tf.zeros([batch_size, self._size])
        start = self.layout.slots.ids.index(item) * self._size
        return id_vectors[:, start : start + self._size]

    def _apply_heads(
        self, vectors: tf.Tensor, extra: tf.Tensor | None, inputs: Inputs, batch_size: tf.Tensor, training: bool
    ) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        """Returns each label's logits, [batch], and aligned rows, [batch, width].

        A head reads the target encodings of its label only, and all of the other statistics.
        """
        widths = [len(self.layout.encodings.layout.inputs)] * self.layout.labels
        *encodings_by_label, other_statistics = tf.split(inputs.encodings, [*widths, -1], axis=1)
        logits = []
        aligned = []
        for head, encodings in zip(self.heads, encodings_by_label, strict=True):
            dense = _concat([inputs.numbers, encodings, other_statistics], batch_size)
            head_logits, head_aligned = head(HeadInputs(vectors, dense, extra, inputs.source), training=training)
            logits.append(head_logits)
            aligned.append(head_aligned)
        return logits, aligned

    def forward(self, batch: Batch, domain: str, training: bool = False) -> Outputs:
        """Runs the whole model on one domain's records, with no dropout. `training` is as for `prepare`."""
        inputs = self.prepare(batch, domain, training)
        return self.rank(self.embeddings(inputs.lookups), inputs, mixed=domain == SOURCE)

    def call(self, batch: Batch) -> tf.Tensor:
        return self.forward(batch, TARGET).logits

    def penalty(self) -> tf.Tensor | float:
        """What the backbones' regularisers add to the mean loss of a row, after a call of `rank`."""
        return sum(tf.cast(loss, tf.float32) for head in self.heads for loss in head.backbone.losses)
