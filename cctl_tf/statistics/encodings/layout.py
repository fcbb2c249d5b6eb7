"""Where each target encoding goes: in a model's input, and in the one table that served rows read."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cctl_tf.statistics.schema import TARGET_DOMAIN, Schema


@dataclasses.dataclass(frozen=True)
class Encoding:
    """The declaration of one target encoding, as it is stored.

    Attributes:
        columns: One name; or two, for a cross.
        features: Those of FEATURES that the model reads. With none, its effect is an offset in training alone, which
            keeps a bias such as that of position out of the other effects.
        shared: Whether a row also reads what the other domains say about its value.
        pairs: For a cross, how many pairs of values the training rows have.
    """

    columns: list[str]
    features: list[str]
    shared: bool = False
    pairs: int = 0

    @property
    def is_cross(self) -> bool:
        return len(self.columns) == 2


class Block(NamedTuple):
    """One encoding, by its number, of one label, counted in one domain."""

    label: int
    domain: int
    encoding: int

    @property
    def name(self) -> str:
        return f"{self.label}/{self.domain}/{self.encoding}"


class Input(NamedTuple):
    """A column of one label's input. Rows of all domains go through one model, so it is relative to the row's domain.

    Attributes:
        other: 0 for the row's own domain. Otherwise a source's domain, which in that source's own rows is the target.
    """

    encoding: int
    other: int
    feature: str

    def counted_in(self, domain: int) -> int:
        """The domain whose counts a row of `domain` reads in this column."""
        if not self.other:
            return domain
        return TARGET_DOMAIN if self.other == domain else self.other


class FilledColumn(NamedTuple):
    """One column that a row fills, and the block and the feature that it is from."""

    column: int
    block: Block
    feature: str


class EncodingLayout:
    """Lays out some encodings.

    Args:
        counts_sources: Whether the sources' rows are counted.
        source_rows: Whether source rows read encodings too, because the model trains on them.

    Attributes:
        inputs: What each label reads. A row has these for the first label, then for the second, and so on.
        blocks: The table's rows for each block that is read. Row 0 stands for nothing.
        rows: The table's rows in all.
        served_rows: Its first rows, which are all that the target's rows use.
        counted_sources: The domains of the sources that are counted.
    """

    def __init__(self, schema: Schema, encodings: Sequence[Encoding], counts_sources: bool, source_rows: bool) -> None:
        self.schema = schema
        self.encodings = encodings
        self.counted_sources = range(1, 1 + schema.sources) if counts_sources else range(0)
        self.inputs = [
            Input(number, other, feature)
            for other in range(1 + schema.sources)
            for number, encoding in enumerate(encodings)
            for feature in encoding.features
            if encoding.shared or not other
        ]
        self.width = schema.labels * len(self.inputs)

        self.blocks: dict[Block, range] = {}
        self.rows = 1
        read = [number for number, encoding in enumerate(encodings) if encoding.features]
        self._add_blocks([TARGET_DOMAIN], read)
        self._add_blocks(self.counted_sources, [number for number in read if encodings[number].shared])
        self.served_rows = self.rows
        if source_rows:
            self._add_blocks(self.counted_sources, [number for number in read if self.has_index(1, number)])
        self._readings = [self._find_readings(domain) for domain in range(1 + schema.sources)]

    def _add_blocks(self, domains: Sequence[int], encodings: list[int]) -> None:
        for label, domain, number in itertools.product(range(self.schema.labels), domains, encodings):
            block = Block(label, domain, number)
            if block not in self.blocks:
                self.blocks[block] = range(self.rows, self.rows + self.size(domain, number))
                self.rows = self.blocks[block].stop

    def _find_readings(self, domain: int) -> list[FilledColumn]:
        readings = []
        for column, (label, wanted) in enumerate(itertools.product(range(self.schema.labels), self.inputs)):
            counted_in = wanted.counted_in(domain)
            block = Block(label, counted_in, wanted.encoding)
            if self.has_index(domain, wanted.encoding) and block in self.blocks:
                readings.append(FilledColumn(column, block, wanted.feature))
        return readings

    def readings(self, domain: int) -> list[FilledColumn]:
        """The columns that a row of this domain fills. The others stay 0."""
        return self._readings[domain]

    def effect_columns(self, domain: int) -> dict[Block, int]:
        """The column in which a row of this domain has each block's effect."""
        return {reading.block: reading.column for reading in self.readings(domain) if reading.feature == "effect"}

    def has_index(self, domain: int, number: int) -> bool:
        """Whether a domain's rows have a value in an encoding. A cross that is not shared is the target's alone."""
        encoding = self.encodings[number]
        if domain != TARGET_DOMAIN and encoding.is_cross and not encoding.shared:
            return False
        return all(name in self.schema.side(domain).fields for name in encoding.columns)

    def indexed(self, domain: int) -> list[int]:
        """The encodings in which a domain's rows have a value."""
        return [number for number in range(len(self.encodings)) if self.has_index(domain, number)]

    def size(self, domain: int, number: int) -> int:
        """The values that an encoding has in a domain."""
        encoding = self.encodings[number]
        if encoding.is_cross:
            return encoding.pairs
        return self.schema.side(domain).fields[encoding.columns[0]].categories

    def id_encodings(self, domain: int) -> list[int]:
        """The encodings of the user and of the item id; none unless the domain has both."""
        names = self.schema.side(domain).ids.values()
        numbers = [n for name in names for n in self.indexed(domain) if self.encodings[n].columns == [name]]
        return numbers if len(numbers) == 2 else []

    def lenders(self, block: Block) -> list[Block]:
        """The sources' blocks that one of the target's borrows from."""
        if block.domain != TARGET_DOMAIN or not self.encodings[block.encoding].shared:
            return []
        return [block._replace(domain=domain) for domain in self.counted_sources]

    def all_lenders(self, label: int) -> list[Block]:
        """Those of all the target's blocks of one label."""
        shared = [number for number, encoding in enumerate(self.encodings) if encoding.shared]
        return [Block(label, domain, number) for domain in self.counted_sources for number in shared]

    @property
    def tokens(self) -> list[str]:
        """The token of each of the `inputs`."""
        fields = self.schema.target.fields
        return [fields[self.encodings[wanted.encoding].columns[0]].token for wanted in self.inputs]

    @property
    def is_own_effect(self) -> np.ndarray:
        """For each of the `inputs`, whether it is an effect in the row's own domain. Those add up to a logit."""
        return np.array([wanted.feature == "effect" and not wanted.other for wanted in self.inputs], bool)
