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
from cctl_tf.models.statistics import StatisticLayers, Statistics, declare, encodings_of
from cctl_tf.spec import DOMAINS, SOURCE, TARGET

COMMON = "common"


class TableBlock(NamedTuple):
    """A block of the embedding table: a vocabulary's COMMON part, or its part for a domain."""

    part: str
    vocabulary: str


@dataclasses.dataclass(frozen=True)
class Slots:
    """Features by how they are taken in."""

    ids: list[Feature]
    lists: list[Feature]
    numbers: list[Feature]

    @classmethod
    def of(cls, features: list[Feature]) -> "Slots":
        lists = [feature for feature in features if feature.slot in (Slot.MEAN, Slot.ATTENTION)]
        return cls([f for f in features if f.is_id], lists, [f for f in features if f.is_dense])

    def tokens(self, size: int) -> tuple[list[str], list[str]]:
        """The token of each column of their embeddings, and of each column of their numbers."""
        embedded = [feature.token for feature in self.ids + self.lists for _ in range(size)]
        return embedded, [feature.token for feature in self.numbers for _ in range(feature.width)]


class Layout:
    """An architecture laid out for some data.

    Attributes:
        tables: The rows of each block. Row 0 stands for nothing.
        rows: The rows in all.
        served_rows: The first rows, which are all that the target's rows use.
        schema: The columns, with room for as many ids as the model has.
        encodings: The target encodings. Each label's head reads its own part of them.
        statistics_width: The columns of all statistics. Those after the target encodings are read by every head.
    """

    def __init__(self, manifest: Manifest, architecture: Architecture) -> None:
        self.manifest, self.architecture = manifest, architecture
        self.labels, self.sources = len(manifest.task.labels), len(manifest.sources)
        self.schema = training_rows.schema(manifest, architecture.source_ids)
        self._declared = declare(self.schema, architecture)
        self.encodings = encodings_of(self.statistics)
        self.statistics_width = sum(statistic.width for statistic in self.statistics.values())

        target, source = (manifest.columns[domain] for domain in DOMAINS)
        served = [target[name] for name in architecture.slots]
        self.slots, self.extra = Slots.of(served), Slots.of([source[name] for name in architecture.extra])
        self.per_domain = [target[name] for name in architecture.per_domain]
        self._unserved = [target.get(name) or source[name] for name in architecture.unserved]
        read = {*architecture.slots, *architecture.extra, *architecture.unserved}

        self.tables: dict[TableBlock, range] = {}
        self.rows = 1
        trained_on = [*target, *source] if architecture.source_rows else target.features
        self._place(COMMON, [feature for feature in target if feature in served])
        self._place(COMMON, [feature for feature in trained_on if feature.name in architecture.unserved])
        self._place(TARGET, self.per_domain)
        self.served_rows = self.rows
        if architecture.source_rows:
            self._place(SOURCE, self.per_domain)
            self._place(COMMON, (feature for feature in source if feature.name in read))

    @property
    def statistics(self) -> Statistics:
        """The model's statistics, with no rows counted."""
        return {key: declared.statistic for key, declared in self._declared.items()}

    def statistic_layers(self, served: bool = False, with_histories: bool = True) -> StatisticLayers:
        """New layers, whose tables are yet to be loaded."""
        return StatisticLayers(self._declared, self.manifest.columns, served, with_histories)

    @property
    def statistic_tokens(self) -> list[str]:
        """The token of each statistic's column that one head reads."""
        _, *others = self.statistics.values()
        return self.encodings.layout.tokens + [other.token for other in others for _ in range(other.width)]

    @property
    def is_own_effect(self) -> np.ndarray:
        """For each of those columns, whether it is a term of the additive model."""
        return np.pad(self.encodings.layout.is_own_effect, (0, self.statistics_width - self.encodings.width))

    def _place(self, part: str, features: Iterable[Feature]) -> None:
        for table in (TableBlock(part, feature.vocabulary) for feature in features if feature.vocabulary):
            if table not in self.tables:
                size = training_rows.count_indexes(self.manifest, table.vocabulary, self.architecture.source_ids)
                self.tables[table] = range(self.rows, self.rows + size)
                self.rows = self.tables[table].stop

    def lookups(self, batch: Batch, domain: str, unserved: bool, extra: bool) -> dict[str, tf.Tensor]:
        """Groups of table rows for some records, each [batch, cells]. Empty groups are left out."""
        groups = {
            "shared": (self.per_domain, COMMON),
            "private": (self.per_domain, domain),
            "ids": (self.slots.ids[len(self.per_domain) :], COMMON),
            **{f"list{n}": ([feature], COMMON) for n, feature in enumerate(self.slots.lists)},
        }
        if unserved:
            groups["unserved"] = self._unserved, COMMON
        if extra:
            groups["extra"] = self.extra.ids, COMMON
            groups |= {f"extra_list{n}": ([feature], COMMON) for n, feature in enumerate(self.extra.lists)}
        return self._rows(batch["ids"], domain, groups)

    def paired_lookups(self, target: Batch) -> dict[str, tf.Tensor]:
        """For REN, what each domain holds of a target row's shared ids and of its user's history: [batch, cells]."""
        groups = {f"{domain}_ids": (self.per_domain, domain) for domain in DOMAINS if self.architecture.distinct_ids}
        columns = self.manifest.columns[TARGET]
        if HISTORY in self.architecture.slots and columns.get(SOURCE_HISTORY):
            groups["target_history"] = [columns[HISTORY]], COMMON
            groups["source_history"] = [columns[SOURCE_HISTORY]], COMMON
        return self._rows(target["ids"], TARGET, groups)

    def numbers(self, batch: Batch, domain: str, slots: Sequence[Feature]) -> tf.Tensor:
        """[batch, cells], with zeros in the slots that the domain does not fill."""
        cells = np.array([cell for slot in slots for cell in self._cells(domain, slot)], np.int32)
        if not (cells >= 0).any():
            return tf.zeros([tf.shape(batch["ids"])[0], len(cells)])
        found = tf.gather(batch["numbers"], np.maximum(cells, 0), axis=1)
        return found if (cells >= 0).all() else found * (cells >= 0).astype(np.float32)

    def _cells(self, domain: str, slot: Feature) -> Sequence[int]:
        """The domain's record cells that fill a slot; −1 for each if it has no such feature."""
        columns = self.manifest.columns[domain]
        feature = columns.get(slot.name)
        return columns.cells(slot.name) if feature and feature.width == slot.width else [-1] * slot.width

    def _rows(self, ids: tf.Tensor, domain: str, groups: dict[str, tuple[list[Feature], str]]) -> dict[str, tf.Tensor]:
        """Takes each group's slots and part. Padding gives row 0, and an id with no row gives that of unknown ids."""
        cells, blocks, widths = [], [], dict[str, int]()
        for name, (slots, part) in groups.items():
            for slot in slots:
                for cell in self._cells(domain, slot):
                    vocabulary = self.manifest.columns[domain][slot.name].vocabulary if cell >= 0 else ""
                    cells.append(max(cell, 0))
                    blocks.append(self.tables[TableBlock(part, vocabulary)] if vocabulary else range(0))
                    widths[name] = widths.get(name, 0) + 1
        if not any(blocks):
            return {name: tf.zeros([tf.shape(ids)[0], width], tf.int32) for name, width in widths.items()}
        index = tf.gather(ids, cells, axis=1)
        known = index * tf.cast(index < [len(block) for block in blocks], tf.int32)
        rows = (known + [block.start for block in blocks]) * tf.cast(index >= 0, tf.int32)
        return dict(zip(widths, tf.split(rows, list(widths.values()), axis=1), strict=True))
