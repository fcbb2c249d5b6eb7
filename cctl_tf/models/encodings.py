"""The table of target encodings, and where each goes in a tower's input."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
import tf_keras as keras

from cctl_tf.dataset.records import Batch
from cctl_tf.features.target_encoding import FEATURES
from cctl_tf.layers import tables
from cctl_tf.models.layout import Layout
from cctl_tf.spec import SOURCE, TARGET


class Block(NamedTuple):
    """One target encoding of one label, counted in one domain: 0 for the target, and 1 + its number for a source."""

    label: int
    domain: int
    encoding: int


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
        self.blocks: dict[Block, range] = {}
        self.rows = 1
        read = [number for number, encoding in enumerate(self.encodings) if encoding.features]
        sources = range(1, 1 + layout.sources) if layout.architecture.source_encodings else range(0)
        self._place(range(1), read)
        self._place(sources, [number for number in read if self.encodings[number].shared])
        self.served_rows = self.rows
        if layout.architecture.source_rows:
            self._place(sources, [n for n in read if self.encodings[n].is_in(layout.manifest.columns[SOURCE])])

    def _place(self, domains: range, encodings: list[int]) -> None:
        for block in (Block(label, d, n) for label in range(self.layout.labels) for d in domains for n in encodings):
            if block not in self.blocks:
                self.blocks[block] = range(self.rows, self.rows + self.size(side(block.domain), block.encoding))
                self.rows = self.blocks[block].stop

    def size(self, domain: str, encoding: int) -> int:
        """The indexes that an encoding has in a domain."""
        feature = self.layout.manifest.columns[domain][self.encodings[encoding].columns[0]]
        return feature.categories(self.layout.indexes(feature.vocabulary))

    def block(self, label: int, domain: int, wanted: Input) -> Block | None:
        """Where a row of a domain finds an input."""
        counted = domain if not wanted.other else 0 if wanted.other == domain else wanted.other
        found = Block(label, counted, wanted.encoding)
        has_column = self.encodings[wanted.encoding].is_in(self.layout.manifest.columns[side(domain)])
        return found if has_column and found in self.blocks else None

    @property
    def tokens(self) -> list[str]:
        """The token of each input."""
        columns = self.layout.manifest.columns[TARGET]
        return [columns[self.encodings[one.encoding].columns[0]].token for one in self.inputs]

    @property
    def own_effects(self) -> np.ndarray:
        """For each input, whether it is an effect in the row's own domain. These add up to a logit."""
        return np.array([one.feature == "effect" and not one.other for one in self.inputs], bool)


class Encodings(keras.layers.Layer):
    """Looks up the target encodings of all training rows, from records to [batch, labels × len(layout.inputs)].

    Args:
        served: Whether it has only the rows that the target's rows use.
    """

    def __init__(self, layout: EncodingLayout, served: bool = False) -> None:
        super().__init__()
        self.layout, rows = layout, layout.served_rows if served else layout.rows
        self.table = self.add_weight("table", [rows, len(FEATURES)], initializer="zeros", trainable=False)

    def named_weights(self) -> dict[str, tf.Variable]:
        return {"encodings": self.table}

    def indexes(self, batch: Batch, domain: str) -> list[tf.Tensor]:
        """Each encoding's index of each row, [batch]. It is 0 for a value that is missing or unknown."""
        columns, found = self.layout.layout.manifest.columns[domain], []
        for number, encoding in enumerate(self.layout.encodings):
            if not encoding.is_in(columns):
                found.append(tf.zeros(tf.shape(batch["ids"])[:1], tf.int32))
                continue
            index = columns[encoding.columns[0]].category(columns.read(batch, encoding.columns[0]))
            found.append(tf.where((index > 0) & (index < self.layout.size(domain, number)), index, 0))
        return found

    def call(self, batch: Batch, domain: str) -> tf.Tensor:
        layout = self.layout
        if not layout.inputs:
            return tf.zeros([tf.shape(batch["ids"])[0], 0])
        wanted = [(label, one) for label in range(layout.layout.labels) for one in layout.inputs]
        lookups = list(dict.fromkeys((label, one._replace(feature="")) for label, one in wanted))
        domains = range(1, 1 + layout.layout.sources) if domain == SOURCE else range(1)
        blocks = [[layout.block(label, number, one) for label, one in lookups] for number in domains]
        starts = np.array([[layout.blocks[block].start if block else 0 for block in row] for row in blocks], np.int32)
        start = tf.gather(starts, batch["source"]) if len(starts) > 1 else tf.constant(starts)
        index = tf.gather(tf.stack(self.indexes(batch, domain), axis=1), [one.encoding for _, one in lookups], axis=1)
        found = tables.read_rows(self.table, tf.where(start > 0, start + index, 0))
        places = {lookup: place for place, lookup in enumerate(lookups)}
        cells = [places[n, one._replace(feature="")] * len(FEATURES) + FEATURES.index(one.feature) for n, one in wanted]
        return tf.gather(tf.reshape(found, [-1, len(lookups) * len(FEATURES)]), cells, axis=1)
