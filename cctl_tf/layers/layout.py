"""Where each id lives in the one embedding table, and where each field goes in the tower's input.

Rows of both domains take one shape, so that a mixed batch goes through the tower once. The target's fields set the
slots. A source field of the same name fills the same slot; the source's other fields are *extra*, and reach the
backbone through SAN.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from cctl_tf.data import statistics
from cctl_tf.data.manifest import HISTORY, SOURCE_HISTORY, Field, Manifest
from cctl_tf.data.records import Batch
from cctl_tf.layers.embeddings import IdStatistics
from cctl_tf.schema import DOMAINS, SOURCE, TARGET, TOKENS
from cctl_tf.settings import Settings

COMMON = "common"


class Inputs(NamedTuple):
    """A batch, ready for a tower.

    Attributes:
        rows: Groups of embedding-table rows, each [batch, width]. Row 0 stands for nothing.
        dense: [batch, width], the numbers and id statistics in the target's slots.
        extra_numbers: [batch, width], numbers that only the source has.
        is_source: [batch], 1 for a source row.
    """

    rows: dict[str, tf.Tensor]
    dense: tf.Tensor
    extra_numbers: tf.Tensor
    is_source: tf.Tensor

    def join(self, other: "Inputs") -> "Inputs":
        return tf.nest.map_structure(lambda *columns: tf.concat(columns, axis=0), self, other)


@dataclasses.dataclass(frozen=True)
class Slots:
    """Fields by how they are embedded."""

    scalars: list[Field]
    lists: list[Field]
    numbers: list[Field]

    @classmethod
    def of(cls, fields: list[Field]) -> "Slots":
        return cls(
            [field for field in fields if field.is_scalar],
            [field for field in fields if field.is_list],
            [field for field in fields if field.is_number],
        )


class Layout:
    """The layout for some data and settings.

    Attributes:
        blocks: The table's rows for each (part, vocabulary). A part is COMMON, or a domain for the per-domain part
            of a shared id. The first `served_rows` rows are all that the target's rows use.
        statistic_blocks: Likewise for each (domain, field) in one view of the statistics table.
    """

    def __init__(self, manifest: Manifest, settings: Settings) -> None:
        self.manifest, self.size = manifest, settings.network.embedding_size
        self.folds, self.with_source = settings.network.folds, settings.uses_source
        # A model of the target alone keeps no room for the source, or it would depend on which source there is.
        self._alone = not self.with_source and manifest.format > 1
        served = [field for field in manifest.fields[TARGET] if field.served]
        self.slots = Slots.of(sorted(served, key=lambda field: not self.is_shared(field)))
        self.shared = [field for field in self.slots.scalars if self.is_shared(field)]
        source = manifest.fields[SOURCE] if settings.transfer.rows != "none" else []
        slotted = {(field.name, field.width) for field in served}
        self.extra = Slots.of([field for field in source if field.served and (field.name, field.width) not in slotted])
        unserved = [f for f in manifest.fields[TARGET] + source if not f.served and not f.derived]
        self._unserved = list({field.name: field for field in unserved}.values())
        # A token that the target has no column for still needs room for what SAN makes of the source's.
        self.empty_tokens = sorted({f.token for f in manifest.fields[SOURCE] if f.served} - {f.token for f in served})

        self.empty_tokens = [] if self._alone else self.empty_tokens
        self.blocks: dict[tuple[str, str], range] = {}
        self._place([(COMMON, field.vocabulary) for field in served + unserved if field.vocabulary])
        first_private = self.rows
        self._place([(TARGET, field.vocabulary) for field in self.shared])
        self.served_rows = self.rows
        self._place([(SOURCE, field.vocabulary) for field in self.shared if source])
        self.private_rows = range(first_private, self.rows)
        self._place([(COMMON, field.vocabulary) for field in source if field.vocabulary])

        self.statistic_blocks: dict[tuple[str, str], range] = {}
        self.has_statistics = settings.network.statistics and not manifest.streamed and bool(self.slots.scalars)
        self.source_statistics = self.has_statistics and settings.source_statistics
        if self.has_statistics:
            self._place_statistics(TARGET, self.slots.scalars)
            self._place_statistics(SOURCE, self.shared if self.source_statistics else [])
        self.served_statistics = self.statistic_rows
        if self.source_statistics and source:
            self._place_statistics(SOURCE, [f for f in source if f.is_scalar and (f.name, f.width) in slotted])

    def is_shared(self, field: Field) -> bool:
        return not self._alone and field.is_scalar and self.manifest.vocabularies[field.vocabulary].shared

    def indexes(self, vocabulary: str) -> int:
        found = self.manifest.vocabularies[vocabulary]
        return found.size if self.with_source else found.target_size

    @property
    def rows(self) -> int:
        return max((block.stop for block in self.blocks.values()), default=1)

    @property
    def statistic_rows(self) -> int:
        return max((block.stop for block in self.statistic_blocks.values()), default=1)

    def _place(self, keys: list[tuple[str, str]]) -> None:
        for key in keys:
            self.blocks.setdefault(key, range(self.rows, self.rows + self.indexes(key[1])))

    def _place_statistics(self, domain: str, fields: list[Field]) -> None:
        for field in fields:
            start = self.statistic_rows
            self.statistic_blocks.setdefault((domain, field.name), range(start, start + self.indexes(field.vocabulary)))

    def tokens(self) -> tuple[np.ndarray, np.ndarray]:
        """The token of each column of the backbone's input, and of each extra column that SAN reads."""

        def embedded(slots: Slots) -> list[str]:
            return [field.token for field in slots.scalars + slots.lists for _ in range(self.size)]

        def numbers(slots: Slots) -> list[str]:
            return [field.token for field in slots.numbers for _ in range(field.width)]

        columns = embedded(self.slots) + [token for token in self.empty_tokens for _ in range(self.size)]
        columns += numbers(self.slots) + [field.token for field in self.statistic_slots for _ in statistics.FEATURES]
        extra = embedded(self.extra) + numbers(self.extra)
        return np.array([TOKENS.index(t) for t in columns], int), np.array([TOKENS.index(t) for t in extra], int)

    @property
    def statistic_slots(self) -> list[Field]:
        """Each id's statistics in the row's own domain, then each shared id's in the other domain."""
        return self.slots.scalars + self.shared if self.has_statistics else []

    def inputs(self, batch: Batch, domain: str, table: IdStatistics, training: bool) -> Inputs:
        """Lays out records. Training rows read the statistics without their own fold, and unserved columns."""
        groups = {
            "shared": self._lookups(domain, self.shared),
            "private": self._lookups(domain, self.shared, domain),
            "ids": self._lookups(domain, self.slots.scalars[len(self.shared) :]),
        }
        groups |= {f"list{n}": self._lookups(domain, [field]) for n, field in enumerate(self.slots.lists)}
        if training:
            groups["unserved"] = self._lookups(domain, self._unserved)
        if training or domain == SOURCE:
            extra = {"extra": self.extra.scalars} | {f"extra_list{n}": [f] for n, f in enumerate(self.extra.lists)}
            groups |= {name: self._lookups(domain, fields) for name, fields in extra.items()}
        rows = {name: self._rows(batch["ids"], lookups) for name, lookups in groups.items() if lookups}

        dense = self._numbers(batch, domain, self.slots.numbers)
        if self.has_statistics:
            other = SOURCE if domain == TARGET else TARGET
            sides = [domain] * len(self.slots.scalars) + [other] * len(self.shared)
            lookups = [
                (cell, self.statistic_blocks.get((side, field.name)) if cell is not None else None)
                for field, side in zip(self.statistic_slots, sides, strict=True)
                for cell in self._cells(domain, field)
            ]
            places = self._rows(batch["ids"], lookups)
            if training:
                view = 1 + tf.cast(batch["position"] * self.folds, tf.int32)
                places += view[:, None] * self.statistic_rows
            dense = tf.concat([dense, table(places)], axis=1)
        is_source = tf.fill(tf.shape(batch["ids"])[:1], float(domain == SOURCE))
        return Inputs(rows, dense, self._numbers(batch, domain, self.extra.numbers), is_source)

    def paired_rows(self, target: Batch) -> dict[str, tf.Tensor]:
        """For REN, what each domain holds of a target row's shared ids, and of its user's history."""
        pairs = {f"{domain}_ids": self._lookups(TARGET, self.shared, domain) for domain in DOMAINS}
        own, source = (self.manifest.field(TARGET, name) for name in (HISTORY, SOURCE_HISTORY))
        if own and source:
            pairs |= {"target_history": self._lookups(TARGET, [own]), "source_history": self._lookups(TARGET, [source])}
        return {name: self._rows(target["ids"], lookups) for name, lookups in pairs.items() if lookups}

    def _cells(self, domain: str, slot: Field) -> list[int | None]:
        field = self.manifest.field(domain, slot.name)
        return (
            list(self.manifest.cells(domain, slot.name)) if field and field.width == slot.width else [None] * slot.width
        )

    def _lookups(self, domain: str, slots: list[Field], part: str = COMMON) -> list[tuple[int | None, range | None]]:
        """For each cell of the slots, its column in the domain's `ids` and its block, or None if there is none."""
        return [
            (cell, self.blocks[part, field.vocabulary] if field and cell is not None else None)
            for slot in slots
            for field in [self.manifest.field(domain, slot.name)]
            for cell in self._cells(domain, slot)
        ]

    @staticmethod
    def _rows(ids: tf.Tensor, lookups: list[tuple[int | None, range | None]]) -> tf.Tensor:
        if not any(block for _, block in lookups):
            return tf.zeros([tf.shape(ids)[0], len(lookups)], tf.int32)
        blocks = [block or range(0) for _, block in lookups]
        index = tf.gather(ids, [cell or 0 for cell, _ in lookups], axis=1)
        known = index * tf.cast(index < [len(block) for block in blocks], tf.int32)
        return (known + [block.start for block in blocks]) * tf.cast(index >= 0, tf.int32)

    def _numbers(self, batch: Batch, domain: str, slots: list[Field]) -> tf.Tensor:
        cells = [cell for slot in slots for cell in self._cells(domain, slot)]
        if all(cell is None for cell in cells):
            return tf.zeros([tf.shape(batch["ids"])[0], len(cells)])
        found = tf.gather(batch["numbers"], [cell or 0 for cell in cells], axis=1)
        return found * [float(cell is not None) for cell in cells]
