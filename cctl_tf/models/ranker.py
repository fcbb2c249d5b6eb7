"""The one model: tables, and a backbone and a head for each label."""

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
        return tf.nest.map_structure(lambda *columns: tf.concat(columns, axis=0), self, other)


class Outputs(NamedTuple):
    """`logits` is [batch, labels]. `aligned`, [batch, width], is the first label's input after SAN."""

    logits: tf.Tensor
    aligned: tf.Tensor


class Pooling(keras.layers.Layer):
    """Lists to vectors: the mean of tags, and attention from the candidate item over a sequence."""

    def __init__(self, lists: list[Feature], prefix: str, size: int) -> None:
        super().__init__()
        self._groups = tuple(f"{prefix}{place}" for place in range(len(lists)))
        attending = (group for group, one in zip(self._groups, lists, strict=True) if one.slot is Slot.ATTENTION)
        self.attention = {group: HistoryAttention(size) for group in attending}

    def pool(
        self, query: tf.Tensor, embedded: Mapping[str, Embedded], lookups: Mapping[str, tf.Tensor]
    ) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        """Takes the query [batch, size]. Returns [batch, size] for each list, and [batch, 1] for each of tags."""
        vectors, biases = [], []
        for group in self._groups:
            present = tf.cast(lookups[group] > 0, tf.float32)
            if group in self.attention:
                vectors.append(self.attention[group](query, embedded[group].vectors, present))
            else:
                vectors.append(masked_mean(embedded[group].vectors, present))
                biases.append(masked_mean(tf.expand_dims(embedded[group].biases, 2), present))
        return vectors, biases


def _log_odds(rate: float | None, rows: int) -> float:
    """Rows that are all of one class count as having half a row of the other."""
    if rate is None:
        return 0.0
    half_a_row = 0.5 / (rows + 1)
    return log_odds(rate if 0 < rate < 1 else abs(rate - half_a_row))


class Ranker(keras.Model):
    """One of the paper's towers. Called on the target's records, it returns logits, [batch, labels].

        logit = head([vector of each id, pooled lists, numbers, target encodings]) + Σ bias of each id

    A shared id's vector and bias are the sums of a common part and a part for the row's domain. The biases serve
    the first label, and the vectors all.

    Args:
        statistics: The layout's, which training does not change and towers may share.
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
        self.pooling = Pooling(layout.slots.lists, "list", self._size)
        embedded, numbers = layout.slots.tokens(self._size)
        embedded += [token for token in layout.architecture.empty_tokens for _ in range(self._size)]
        tokens = [TOKENS.index(token) for token in embedded + numbers + layout.statistic_tokens]
        self.width = len(tokens)
        precision = settings.network.precision if trains else "float32"
        backbones = [self._backbone(settings, len(embedded) // self._size, precision) for _ in range(layout.labels)]
        self.source_pooling = Pooling(layout.extra.lists, "extra_list", self._size) if source else None
        linear = np.concatenate([np.zeros(len(numbers)), layout.is_own_effect]).astype(np.float32)[:, None]
        heads = []
        for label, backbone in enumerate(backbones):
            target = layout.manifest.splits[TARGET]
            offset, side = _log_odds(target.rates[label], target.rows), None
            if source:
                extra = [TOKENS.index(token) for part in layout.extra.tokens(self._size) for token in part]
                units = settings.transfer.san_units if layout.architecture.aligns else 0
                offsets = [_log_odds(one.rates[label], one.rows) - offset for one in layout.manifest.sources]
                side = SourceSide(
                    offsets, linear, SemanticAlign(tokens, extra, units, layout.sources) if units else None
                )
            heads.append(Head(backbone, linear, offset, side))
        self.heads = heads

    def _backbone(self, settings: Settings, fields: int, precision: str) -> keras.layers.Layer:
        policy = keras.mixed_precision.global_policy()
        keras.mixed_precision.set_global_policy(precision)
        try:
            backbone = BACKBONES.find(settings.network.backbone)(settings.network.units, fields, self._size)
            backbone(tf.zeros([1, self.width]))
        finally:
            keras.mixed_precision.set_global_policy(policy)
        return backbone

    def named_tables(self) -> dict[str, Any]:
        return {"vectors": self.embeddings.vectors, "biases": self.embeddings.biases}

    def named_dense(self) -> dict[str, tf.Variable]:
        """The other weights by their attribute paths, such as "heads/0/backbone/top/kernel"."""
        parts = {"pooling": self.pooling, "source_pooling": self.source_pooling}
        parts |= {f"heads/{label}": head for label, head in enumerate(self.heads)}
        return {
            name: weight
            for prefix, part in parts.items()
            if part
            for name, weight in named_weights(part, prefix).items()
        }

    def prepare(self, batch: Batch, domain: str, training: bool = False, mixed: bool = False) -> Inputs:
        """Lays out records.

        Args:
            training: Reads the training-only columns, and the out-of-fold encodings where the records have them.
            mixed: Gives target rows the shape that source rows have, so that the two can be joined.
        """
        layout, count = self.layout, tf.shape(batch["ids"])[0]
        mixed = mixed or domain == SOURCE
        if training and "encodings" in batch:
            encodings, offset = tf.cast(batch["encodings"], tf.float32), batch["offset"]
        else:
            encodings, offset = self.statistics(batch, domain), tf.zeros([count, layout.labels])
        source = tf.one_hot(batch["source"], layout.sources) if domain == SOURCE else tf.zeros([count, layout.sources])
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
        """From `embeddings(inputs.lookups)` on. `mixed` says whether any of the rows may be a source's."""
        layout, size, count = self.layout, self._size, tf.shape(inputs.source)[0]

        def flat(group: str) -> list[tf.Tensor]:
            if group not in embedded:
                return []
            return [tf.reshape(embedded[group].vectors, [-1, embedded[group].vectors.shape[1] * size])]

        def joined(columns: list[tf.Tensor]) -> tf.Tensor:
            columns = [column for column in columns if column.shape[1]]
            return tf.concat(columns, axis=1) if columns else tf.zeros([count, 0])

        shared = [common + private for common, private in zip(flat("shared"), flat("private"), strict=True)]
        ids, query = joined(shared + flat("ids")), tf.zeros([count, size])
        if (item := layout.manifest.columns[TARGET].ids.get("item")) in layout.slots.ids:
            place = layout.slots.ids.index(item)
            query = ids[:, place * size : (place + 1) * size]
        pooled, biases = self.pooling.pool(query, embedded, inputs.lookups)
        vectors = joined([ids, *pooled, tf.zeros([count, len(layout.architecture.empty_tokens) * size])])
        extra = None
        if mixed:
            assert self.source_pooling is not None
            pooled, extra_biases = self.source_pooling.pool(query, embedded, inputs.lookups)
            extra, biases = joined([*flat("extra"), *pooled, inputs.extra_numbers]), biases + extra_biases
        biases += [
            embedded[group].biases for group in ("shared", "private", "ids", "unserved", "extra") if group in embedded
        ]

        found = []
        widths = [len(layout.encodings.layout.inputs)] * layout.labels
        *each, other_statistics = tf.split(inputs.encodings, [*widths, -1], axis=1)
        for head, encodings in zip(self.heads, each, strict=True):
            dense = joined([inputs.numbers, encodings, other_statistics])
            found.append(head(HeadInputs(vectors, dense, extra, inputs.source), training=training))
        logits = [logit for logit, _ in found]
        logits[0] += tf.reduce_sum(joined(biases), axis=1)
        return Outputs(tf.stack(logits, axis=1) + inputs.offset, found[0][1])

    def forward(self, batch: Batch, domain: str, training: bool = False) -> Outputs:
        """For one domain's records, with no dropout. `training` is as for `prepare`."""
        inputs = self.prepare(batch, domain, training)
        return self.rank(self.embeddings(inputs.lookups), inputs, mixed=domain == SOURCE)

    def call(self, batch: Batch) -> tf.Tensor:
        return self.forward(batch, TARGET).logits

    def penalty(self) -> tf.Tensor | float:
        """What the backbones' regularisers add to the mean loss of a row, after a call of `rank`."""
        return sum(tf.cast(loss, tf.float32) for head in self.heads for loss in head.backbone.losses)
