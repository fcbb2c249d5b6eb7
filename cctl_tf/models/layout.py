"""Where each id lives in the one embedding table, and how records and statistics become a tower's inputs."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from cctl_tf.dataset import training_rows
from cctl_tf.dataset.manifest import Manifest
from cctl_tf.dataset.records import Batch
from cctl_tf.features import Feature, Slot
from cctl_tf.features.kinds.history import HISTORY, SOURCE_HISTORY
from cctl_tf.models.architecture import Architecture
from cctl_tf.models.input_scaling import Scaling
from cctl_tf.models.statistics import StatisticLayers, Statistics, declare, encodings_of
from cctl_tf.spec import DOMAINS, SOURCE, TARGET

COMMON = "common"  # The part of an id's embedding that all domains use
_NO_CELL = -1  # In place of a record cell, where a domain does not have the feature


class TableBlock(NamedTuple):
    """A block of the embedding table: a vocabulary's COMMON part, or its part for a domain."""

    part: str
    vocabulary: str


@dataclasses.dataclass(frozen=True)
class Slots:
    """Features grouped by how the model reads them: as one embedding, as pooled embeddings, or as numbers."""

    ids: list[Feature]
    lists: list[Feature]
    numbers: list[Feature]

    @classmethod
    def of(cls, features: list[Feature]) -> "Slots":
        return cls(
            ids=[feature for feature in features if feature.is_id],
            lists=[feature for feature in features if feature.slot in (Slot.MEAN, Slot.ATTENTION)],
            numbers=[feature for feature in features if feature.is_dense],
        )

    def tokens(self, size: int) -> tuple[list[str], list[str]]:
        """Returns the token of each embedding column, at `size` columns a feature, and that of each numeric column."""
        embedded = [feature.token for feature in self.ids + self.lists for _ in range(size)]
        numeric = [feature.token for feature in self.numbers for _ in range(feature.width)]
        return embedded, numeric


class Layout:
    """An architecture applied to prepared data, whose vocabularies give the sizes of the embedding table's blocks.

    Attributes:
        tables: The range of table rows of each block. Row 0 is in no block, and is used for padding.
        rows: The number of rows in the table.
        served_rows: The number of leading table rows that target records can read. An export needs only these.
        schema: The columns, with room for as many ids as the model has.
        encodings: The target encodings. Each label's head reads its own part of them.
        statistics_width: The columns of all statistics. Those after the target encodings are read by every head.
    """

    def __init__(self, manifest: Manifest, architecture: Architecture) -> None:
        self.manifest = manifest
        self.architecture = architecture
        self.labels = len(manifest.task.labels)
        self.sources = len(manifest.sources)
        self.schema = training_rows.schema(manifest, architecture.source_ids)
        self._declared = declare(self.schema, architecture)
        self.encodings = encodings_of(self.statistics)
        self.statistics_width = sum(statistic.width for statistic in self.statistics.values())

        target = manifest.columns[TARGET]
        source = manifest.columns[SOURCE]
        served = [target[name] for name in architecture.slots]
        self.slots = Slots.of(served)
        self.extra = Slots.of([source[name] for name in architecture.extra])
        self.per_domain = [target[name] for name in architecture.per_domain]
        self._unserved = [target.get(name) or source[name] for name in architecture.unserved]
        used_names = {*architecture.slots, *architecture.extra, *architecture.unserved}

        # The target's blocks come first, so that serving can load the start of the table alone.
        self.tables: dict[TableBlock, range] = {}
        self.rows = 1
        trained_on = [*target, *source] if architecture.source_rows else target.features
        self._add_blocks(COMMON, [feature for feature in target if feature in served])
        self._add_blocks(COMMON, [feature for feature in trained_on if feature.name in architecture.unserved])
        self._add_blocks(TARGET, self.per_domain)
        self.served_rows = self.rows
        if architecture.source_rows:
            self._add_blocks(SOURCE, self.per_domain)
            self._add_blocks(COMMON, (feature for feature in source if feature.name in used_names))

    @property
    def statistics(self) -> Statistics:
        """The model's statistics, with no rows counted."""
        return {key: declared.statistic for key, declared in self._declared.items()}

    def statistic_layers(self, served: bool = False, with_histories: bool = True) -> StatisticLayers:
        """Returns new layers that serve the statistics. Their tables are yet to be loaded."""
        return StatisticLayers(self._declared, self.manifest.columns, served, with_histories)

    @property
    def statistic_tokens(self) -> list[str]:
        """The token of each statistic's column that one head reads."""
        _, *others = self.statistics.values()
        return self.encodings.layout.tokens + [other.token for other in others for _ in range(other.width)]

    @property
    def is_own_effect(self) -> np.ndarray:
        """For each column of `statistic_tokens`, whether it is a term of the additive model."""
        return np.pad(self.encodings.layout.is_own_effect, (0, self.statistics_width - self.encodings.width))

    def scaling(self, domain: str) -> Scaling:
        """That of the statistics' columns. The additive model's terms are only multiplied, which a weight can undo."""
        unscaled = Scaling.none(self.statistics_width)
        scaling = Scaling(*np.array(self.architecture.scaling.get(domain, unscaled), np.float32))
        is_effect = np.zeros(self.statistics_width, bool)
        is_effect[: self.encodings.width] = np.tile(self.encodings.layout.is_own_effect, self.labels)
        return scaling.where(~is_effect, unscaled._replace(scales=scaling.scales))

    def head_columns(self, label: int) -> np.ndarray:
        """The columns that a label's head reads: the target encodings of that label, and all other statistics."""
        count = len(self.encodings.layout.inputs)
        return np.r_[label * count : (label + 1) * count, self.encodings.width : self.statistics_width]

    def _add_blocks(self, part: str, features: Iterable[Feature]) -> None:
        """Appends a block to the table for each of the features' vocabularies that has none for this part yet."""
        for feature in features:
            if not feature.vocabulary:
                continue
            block = TableBlock(part, feature.vocabulary)
            if block not in self.tables:
                size = training_rows.count_indexes(self.manifest, block.vocabulary, self.architecture.source_ids)
                self.tables[block] = range(self.rows, self.rows + size)
                self.rows += size

    def served_groups(self, domain: str) -> dict[str, tuple[list[Feature], str]]:
        """The features in each group of `lookups` that a served row has, and the part of the table that they read."""
        return {
            "shared": (self.per_domain, COMMON),
            "private": (self.per_domain, domain),
            "ids": (self.slots.ids[len(self.per_domain) :], COMMON),
            **{f"list{index}": ([feature], COMMON) for index, feature in enumerate(self.slots.lists)},
        }

    def lookups(self, batch: Batch, domain: str, unserved: bool, extra: bool) -> dict[str, tf.Tensor]:
        """Returns the table rows that records read, in groups of [batch, cells]. Empty groups are left out.

        "shared" and "private" are the common and the domain's part of the per-domain ids. "ids" has the other ids,
        and each list has a group to itself.

        Args:
            unserved: Whether to add the group of training-only columns.
            extra: Whether to add the groups of features that only sources have.
        """
        groups = self.served_groups(domain)
        if unserved:
            groups["unserved"] = self._unserved, COMMON
        if extra:
            groups["extra"] = self.extra.ids, COMMON
            groups |= {f"extra_list{index}": ([feature], COMMON) for index, feature in enumerate(self.extra.lists)}
        return self._table_rows(batch["ids"], domain, groups)

    def paired_lookups(self, target: Batch) -> dict[str, tf.Tensor]:
        """Returns the pairs of lookups that the REN loss compares for target records, each [batch, cells].

        They are the two domains' parts of the shared ids, and the user's histories in the two domains.
        """
        groups: dict[str, tuple[list[Feature], str]] = {}
        if self.architecture.distinct_ids:
            groups = {f"{domain}_ids": (self.per_domain, domain) for domain in DOMAINS}
        columns = self.manifest.columns[TARGET]
        if HISTORY in self.architecture.slots and columns.get(SOURCE_HISTORY):
            groups["target_history"] = [columns[HISTORY]], COMMON
            groups["source_history"] = [columns[SOURCE_HISTORY]], COMMON
        return self._table_rows(target["ids"], TARGET, groups)

    def numbers(self, batch: Batch, domain: str, slots: Sequence[Feature]) -> tf.Tensor:
        """Returns the records' numbers, [batch, cells], with zeros in the slots that the domain does not fill."""
        cells = np.array([cell for slot in slots for cell in self._cells(domain, slot)], np.int32)
        is_filled = cells != _NO_CELL
        if not is_filled.any():
            return tf.zeros([tf.shape(batch["ids"])[0], len(cells)])
        numbers = tf.gather(batch["numbers"], np.maximum(cells, 0), axis=1)
        if is_filled.all():
            return numbers
        mask = is_filled.astype(np.float32)
        return numbers * mask

    def _cells(self, domain: str, slot: Feature) -> Sequence[int]:
        """Returns the domain's record cells that fill a slot, or `_NO_CELL` for each if it has no such feature."""
        columns = self.manifest.columns[domain]
        feature = columns.get(slot.name)
        if feature and feature.width == slot.width:
            return columns.cells(slot.name)
        return [_NO_CELL] * slot.width

    def _table_rows(
        self, ids: tf.Tensor, domain: str, groups: dict[str, tuple[list[Feature], str]]
    ) -> dict[str, tf.Tensor]:
        """Maps the records' vocabulary indexes, [batch, record cells], to each group's table rows, [batch, cells].

        An index maps to `block.start + index`. One beyond its block maps to the block's first row, which is for
        unknown ids. Padding, which is negative, and slots that the domain does not fill map to row 0.

        Args:
            groups: Each group's slots, and the part of the table that it reads.
        """
        cells = []
        blocks = []
        widths: dict[str, int] = {}
        for name, (slots, part) in groups.items():
            for slot in slots:
                for cell in self._cells(domain, slot):
                    vocabulary = "" if cell == _NO_CELL else self.manifest.columns[domain][slot.name].vocabulary
                    cells.append(max(cell, 0))
                    blocks.append(self.tables[TableBlock(part, vocabulary)] if vocabulary else range(0))
                    widths[name] = widths.get(name, 0) + 1
        if not any(blocks):
            return {name: tf.zeros([tf.shape(ids)[0], width], tf.int32) for name, width in widths.items()}

        # One gather serves all groups, and is split at the end.
        indexes = tf.gather(ids, cells, axis=1)
        known_mask = tf.cast(indexes < [len(block) for block in blocks], tf.int32)
        rows = indexes * known_mask + [block.start for block in blocks]
        present_mask = tf.cast(indexes >= 0, tf.int32)
        rows_by_group = tf.split(rows * present_mask, list(widths.values()), axis=1)
        return dict(zip(widths, rows_by_group, strict=True))
