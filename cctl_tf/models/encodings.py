"""The table of target encodings, and where each goes in a tower's input."""

import itertools
from typing import NamedTuple

import numpy as np
import tensorflow as tf
import tf_keras as keras

from cctl_tf.dataset.records import Batch
from cctl_tf.features.target_encoding import FEATURES, pair_indexes, pair_keys
from cctl_tf.layers import tables
from cctl_tf.models.layout import Layout
from cctl_tf.models.matches import Matches, MatchLayout
from cctl_tf.spec import SOURCE, TARGET


class Block(NamedTuple):
    """One target encoding of one label, counted in one domain: 0 for the target, and 1 + its number for a source."""

    label: int
    domain: int
    encoding: int

    @property
    def name(self) -> str:
        return f"{self.label}/{self.domain}/{self.encoding}"


class Input(NamedTuple):
    """A column of a head's input.

    Attributes:
        other: 0 for the row's own domain. 1 + a source's number for that source or, in its own rows, for the target.
    """

    encoding: int
    other: int
    feature: str


def side(domain: int) -> str:
    return SOURCE if domain else TARGET


class EncodingLayout:
    """The target encodings of an architecture, laid out for some data.

    Attributes:
        inputs: What each label's head reads, in order.
        matches: They follow the inputs of all labels, and every head reads them.
        width: Those columns in all.
        blocks: The table's rows for each block. Row 0 stands for nothing.
        served_rows: The first rows, which are all that the target's rows use.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout, self.encodings = layout, layout.architecture.encodings
        self.inputs = [
            Input(number, other, feature)
            for other in range(1 + layout.sources)
            for number, encoding in enumerate(self.encodings)
            for feature in encoding.features
            if encoding.shared or not other
        ]
        self.matches = [MatchLayout(layout, number) for number in range(len(layout.architecture.matches))]
        self.match_width = sum(match.width for match in self.matches)
        self.width = layout.labels * len(self.inputs) + self.match_width
        self._columns: dict[int, list[tuple[int, Block, str]]] = {}
        self.blocks: dict[Block, range] = {}
        self.rows = 1
        read = [number for number, encoding in enumerate(self.encodings) if encoding.features]
        sources = range(1, 1 + layout.sources) if layout.architecture.source_encodings else range(0)
        self._place(range(1), read)
        self._place(sources, [number for number in read if self.encodings[number].shared])
        self.served_rows = self.rows
        if layout.architecture.source_rows:
            self._place(sources, [number for number in read if self.is_counted(1, number)])

    def is_counted(self, domain: int, encoding: int) -> bool:
        """Whether a domain's rows have an index in an encoding. A cross that is not shared is the target's alone."""
        own = self.encodings[encoding]
        return own.is_in(self.layout.manifest.columns[side(domain)]) and (not domain or own.shared or not own.is_cross)

    def _place(self, domains: range, encodings: list[int]) -> None:
        for block in (Block(label, d, n) for label in range(self.layout.labels) for d in domains for n in encodings):
            if block not in self.blocks:
                self.blocks[block] = range(self.rows, self.rows + self.size(side(block.domain), block.encoding))
                self.rows = self.blocks[block].stop

    def size(self, domain: str, encoding: int) -> int:
        """The indexes that an encoding has in a domain."""
        if self.encodings[encoding].is_cross:
            return self.encodings[encoding].pairs
        feature = self.layout.manifest.columns[domain][self.encodings[encoding].columns[0]]
        return feature.categories(self.layout.indexes(feature.vocabulary))

    def columns(self, domain: int) -> list[tuple[int, Block, str]]:
        """For a row of a domain, each column that it fills, and the block and the feature that it is from."""
        if domain not in self._columns:
            self._columns[domain] = []
            for column, (label, one) in enumerate(itertools.product(range(self.layout.labels), self.inputs)):
                counted = domain if not one.other else 0 if one.other == domain else one.other
                if (
                    self.is_counted(domain, one.encoding)
                    and (block := Block(label, counted, one.encoding)) in self.blocks
                ):
                    self._columns[domain].append((column, block, one.feature))
        return self._columns[domain]

    @property
    def tokens(self) -> list[str]:
        """The token of each input."""
        columns = self.layout.manifest.columns[TARGET]
        return [columns[self.encodings[one.encoding].columns[0]].token for one in self.inputs] + [
            "item"
        ] * self.match_width

    @property
    def own_effects(self) -> np.ndarray:
        """For each input, whether it is an effect in the row's own domain. These add up to a logit."""
        return np.array([one.feature == "effect" and not one.other for one in self.inputs] + [False] * self.match_width)


class Encodings(keras.layers.Layer):
    """Looks up the target encodings and matches of all training rows, from records to [batch, layout.width].

    Args:
        served: Whether it has only the rows that the target's rows use.
        profiles: Whether matches have users' stored profiles.
    """

    def __init__(self, layout: EncodingLayout, served: bool = False, profiles: bool = True) -> None:
        super().__init__()
        self.layout, rows = layout, layout.served_rows if served else layout.rows
        self.table = self.add_weight("table", [rows, len(FEATURES)], initializer="zeros", trainable=False)
        crosses = {f"pairs/{number}": one.pairs for number, one in enumerate(layout.encodings) if one.is_cross}
        self.pairs = {
            name: self.add_weight("pairs", [n], tf.int64, "zeros", trainable=False) for name, n in crosses.items()
        }
        self.matches = Matches(layout.layout, profiles)

    def named_weights(self) -> dict[str, tf.Variable]:
        return {"encodings": self.table, **self.pairs, **self.matches.tables}

    def _indexes(self, batch: Batch, domain: str, numbers: list[int]) -> tf.Tensor:
        """Each row's index in some encodings, [batch, len(numbers)]. It is 0 for a missing or unknown value."""
        columns, ids = self.layout.layout.manifest.columns[domain], batch["ids"]
        places, worked_out = {}, list[tf.Tensor]()
        for number in dict.fromkeys(numbers):
            features = [columns[name] for name in self.layout.encodings[number].columns]
            if len(features) == 1 and features[0].is_id:  # Its cell is its category.
                places[number] = columns.cells(features[0].name).start
                continue
            found = [feature.category(columns.read(batch, feature.name)) for feature in features]
            if len(found) == 2:
                found = [pair_indexes(tf.convert_to_tensor(self.pairs[f"pairs/{number}"]), pair_keys(*found))]
            places[number] = ids.shape[1] + len(worked_out)
            worked_out.append(tf.expand_dims(found[0], 1))
        return tf.gather(tf.concat([ids, *worked_out], axis=1), [places[number] for number in numbers], axis=1)

    def call(self, batch: Batch, domain: str) -> tf.Tensor:
        found = self._look_up(batch, domain)
        return tf.concat([found, self.matches(batch, domain)], axis=1) if self.layout.matches else found

    def _look_up(self, batch: Batch, domain: str) -> tf.Tensor:
        layout, width = self.layout, self.layout.width - self.layout.match_width
        domains = range(1, 1 + layout.layout.sources) if domain == SOURCE else range(1)
        filled = [{column: (block, name) for column, block, name in layout.columns(number)} for number in domains]
        if not filled[0]:
            return tf.zeros([tf.shape(batch["ids"])[0], width])
        # A lookup is one row of the table: of one block for each domain that the row may be from.
        lookups = list(dict.fromkeys(tuple(own[column][0] for own in filled) for column in filled[0]))
        index = self._indexes(batch, domain, [blocks[0].encoding for blocks in lookups])
        known = (index > 0) & (index < [len(layout.blocks[blocks[0]]) for blocks in lookups])
        starts = np.array([[layout.blocks[block].start for block in blocks] for blocks in lookups], np.int32).T
        start = tf.gather(starts, batch["source"]) if len(starts) > 1 else tf.constant(starts)
        # The last lookup is of row 0, for the columns that stay empty.
        found = tables.read_rows(self.table, tf.pad(tf.where(known, start + index, 0), [[0, 0], [0, 1]]))
        cells = np.full(width, len(lookups) * len(FEATURES))
        for column, (_, name) in filled[0].items():
            cells[column] = lookups.index(tuple(own[column][0] for own in filled)) * len(FEATURES) + FEATURES.index(
                name
            )
        return tf.gather(tf.reshape(found, [-1, (len(lookups) + 1) * len(FEATURES)]), cells, axis=1)
