"""All of a model's target encodings, as one statistic. They are one because their effects are fitted together."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Self

import numpy as np

from cctl_tf.statistics import logistic
from cctl_tf.statistics.arrays import distinct, move_rows, room_for
from cctl_tf.statistics.base import ArraySpec, Provenance, Remapping, Statistic
from cctl_tf.statistics.encodings.counting import Counting
from cctl_tf.statistics.encodings.layout import Block, Encoding, EncodingLayout
from cctl_tf.statistics.encodings.sums import (
    CLICKS,
    EFFECT,
    FEATURES,
    HESSIAN,
    ROWS,
    SUMS,
    Priors,
    Sums,
    add_borrowed,
    totals,
    with_new_prior,
)
from cctl_tf.statistics.encodings.tasks import multiple_of
from cctl_tf.statistics.folds import Folds, OutOfFold
from cctl_tf.statistics.pairs import PAIR_BASE, pair_indexes, pair_keys
from cctl_tf.statistics.partitions import OUT_OF_FOLD, InMemory, Part, Partitions
from cctl_tf.statistics.rows import Rows
from cctl_tf.statistics.schema import TARGET_DOMAIN, Schema

TABLE = "encodings"
_CHUNK_ROWS = 2**22  # The int64 keys of so many pairs take 32 MB.
_SPARE_KEY = PAIR_BASE**2  # Keys from this on are no pairs, and only take up room.
_COVERED_SHARE = 0.9  # Of a value's rows. An effect from so many is about as sure as one from all.
_HIDDEN_SHARE = 0.03  # Enough rows to learn new ids from, and too few to blur the known ones


def pairs_name(number: int) -> str:
    return f"pairs/{number}"


def sums_name(block: Block) -> str:
    return f"sums/{block.name}"


@dataclasses.dataclass(frozen=True)
class TargetEncodings(Statistic):
    """See the package's docstring for the features.

    Its arrays are each block's sums, [values, len(SUMS)]; each cross's sorted `pair_keys`; and the TABLE that served
    rows read, [rows, len(FEATURES)], which follows from those.

    Attributes:
        priors: By `Block.name`. The first fit estimates them, and later ones keep them.
        counts_sources, source_rows: As for `EncodingLayout`.
        has_fixed_pairs: Whether crosses keep to the pairs that they have. Otherwise a fit adds those of its rows.
        embeds_graph: Whether a fit works out the graph prior of its rows. Otherwise they have none.
    """

    encodings: Sequence[Encoding]
    priors: Mapping[str, Priors] = dataclasses.field(default_factory=dict)
    counts_sources: bool = False
    source_rows: bool = False
    has_fixed_pairs: bool = False
    embeds_graph: bool = True

    @functools.cached_property
    def layout(self) -> EncodingLayout:
        return EncodingLayout(self.schema, self.encodings, self.counts_sources, self.source_rows)

    @property
    def width(self) -> int:
        return self.layout.width

    @property
    def offsets(self) -> int:
        return self.schema.labels

    @property
    def crosses(self) -> list[int]:
        return [number for number, encoding in enumerate(self.encodings) if encoding.is_cross]

    @property
    def provenance(self) -> list[Provenance]:
        of_label = [Provenance(self.encodings[read.encoding].columns, bool(read.other)) for read in self.layout.inputs]
        return of_label * self.schema.labels

    def table_specs(self, served: bool = False) -> dict[str, ArraySpec]:
        table = ArraySpec((self.layout.served_rows if served else self.layout.rows, len(FEATURES)))
        return {TABLE: table} | {pairs_name(n): ArraySpec((self.encodings[n].pairs,), np.int64) for n in self.crosses}

    def state_types(self) -> dict[str, type]:
        sums: dict[str, type] = {sums_name(block): np.float32 for block in self._counted_blocks()}
        return sums | {pairs_name(number): np.int64 for number in self.crosses}

    def to_arrays(self) -> dict[str, np.ndarray]:
        return dict(self.arrays) | {TABLE: self._table}

    def empty(self) -> Self:
        return self.with_arrays({pairs_name(number): pairs for number, pairs in self.pairs.items()})

    def rows(self, of_target: bool) -> float:
        """The weighted rows that it has counted of the target, or of all the sources."""
        by_domain: dict[int, float] = {}
        for block in self._counted_blocks():
            if sums_name(block) in self.arrays and (block.domain == TARGET_DOMAIN) == of_target:
                by_domain.setdefault(block.domain, float(self.arrays[sums_name(block)][:, ROWS].sum(dtype=float)))
        return sum(by_domain.values())

    # Crosses

    @property
    def pairs(self) -> dict[int, np.ndarray]:
        """The sorted keys of each cross's pairs. The first is 0, for missing and unknown ones."""
        return {number: self.arrays.get(pairs_name(number), np.zeros(1, np.int64)) for number in self.crosses}

    def with_pairs(self, pairs: Mapping[int, np.ndarray]) -> Self:
        """The same counts, with each cross fixed to these pairs, which must include those that it has."""
        arrays = {name: array for name, array in self.arrays.items() if name != TABLE}
        encodings = list(self.encodings)
        for number, keys in pairs.items():
            arrays[pairs_name(number)] = keys
            encodings[number] = dataclasses.replace(encodings[number], pairs=len(keys))
        for block in self._counted_blocks():
            if block.encoding in pairs and sums_name(block) in arrays:
                keys = pairs[block.encoding]
                new_indexes = np.searchsorted(keys, self.pairs[block.encoding])
                arrays[sums_name(block)] = move_rows(arrays[sums_name(block)], new_indexes, len(keys))
        return dataclasses.replace(self, encodings=encodings, arrays=arrays, has_fixed_pairs=True)

    def with_pairs_of(self, logs: Sequence[Rows]) -> Self:
        return self.with_pairs_in(InMemory(logs))

    def with_pairs_in(self, partitions: Partitions) -> Self:
        """The same with room for the pairs of these rows too. That settles the sizes of its tables."""
        pairs = self.pairs
        if pairs:
            for of_part in partitions.map(self.with_arrays({})._pairs_of):
                pairs = {number: distinct(np.concatenate([keys, of_part[number]])) for number, keys in pairs.items()}
        return self.with_pairs(pairs)

    def _pairs_of(self, part: Part) -> dict[int, np.ndarray]:
        pairs = {}
        for number in self.crosses:
            chunks = [np.zeros(0, np.int64)]
            for rows in part.logs if self.encodings[number].shared else part.logs[:1]:
                chunks += [distinct(keys) for _, keys in self._keys(rows, number)]
            pairs[number] = distinct(np.concatenate(chunks))
        return pairs

    def with_room(self, earlier: Self) -> Self:
        pairs = {}
        for number, keys in self.pairs.items():
            spare = room_for(len(keys), earlier.encodings[number].pairs) - len(keys)
            pairs[number] = np.append(keys, _SPARE_KEY + np.arange(spare))
        return self.with_pairs(pairs) if pairs else self

    def _keys(self, rows: Rows, number: int) -> Iterator[tuple[slice, np.ndarray]]:
        """The rows' pair keys in a cross, a chunk at a time."""
        left, right = (rows.columns[name] for name in self.encodings[number].columns)
        for start in range(0, len(rows), _CHUNK_ROWS):
            chunk = slice(start, start + _CHUNK_ROWS)
            yield chunk, pair_keys(left[chunk].astype(np.int64), right[chunk].astype(np.int64))

    def _indexes(self, rows: Rows, domain: int) -> dict[int, np.ndarray]:
        """Each encoding's value of each row, [rows]."""
        indexes = {}
        for number in self.layout.indexed(domain):
            encoding = self.encodings[number]
            if encoding.is_cross:
                indexes[number] = np.empty(len(rows), np.min_scalar_type(encoding.pairs))
                for chunk, keys in self._keys(rows, number):
                    indexes[number][chunk] = pair_indexes(self.pairs[number], keys)
            else:
                indexes[number] = rows.columns[encoding.columns[0]]
        return indexes

    # The contract

    def partial_fit(self, logs: Sequence[Rows], folds: Folds) -> Self:
        return self.fit_transform(logs, folds, [0] * len(logs))[0]

    def fit_transform(
        self, logs: Sequence[Rows], folds: Folds, first: Sequence[int] | None = None
    ) -> tuple[Self, list[OutOfFold]]:
        whole = InMemory(logs, first)
        fitted = self.fit_partitions(whole, folds)
        return fitted, whole.kept(OUT_OF_FOLD) if whole.has_readers else fitted._outputs(logs, folds, first)

    def fit_partitions(self, partitions: Partitions, folds: Folds) -> Self:
        sized = self if self.has_fixed_pairs else self.with_pairs_in(partitions)
        counting = Counting(
            sized.layout,
            partitions,
            sized.empty()._indexes,
            folds,
            dict(self.priors),
            sized._copy_of_sums,
            self.source_rows,
            self.embeds_graph,
        )
        sums = counting.run()
        fitted = dataclasses.replace(sized, priors=counting.priors, has_fixed_pairs=self.has_fixed_pairs)
        return fitted._with_sums(sums)

    def transform(self, rows: Rows, domain: int = TARGET_DOMAIN) -> np.ndarray:
        indexes = self._indexes(rows, domain)
        values = np.zeros((len(rows), self.width), np.float32)
        for column, block, feature in self.layout.readings(domain):
            span = self.layout.blocks[block]
            index = indexes[block.encoding].astype(np.intp)
            table_rows = np.where(index < len(span), span.start + index, 0)
            values[:, column] = self._table[table_rows, FEATURES.index(feature)]
        return values

    def merge(self, other: Self) -> Self:
        """Counts and lifts are those of one fit of all the rows, and effects nearly so. The priors are this one's."""
        pairs = {number: np.union1d(keys, other.pairs[number]) for number, keys in self.pairs.items()}
        merged = dataclasses.replace(self.with_pairs(pairs), priors={**other.priors, **self.priors})
        other = dataclasses.replace(other.with_pairs(pairs), priors=merged.priors)
        sums = {key: merged._sums(*key).merge(other._sums(*key)) for key in merged._labels_and_domains()}
        for both in sums.values():
            both.click_rate = logistic.smoothed_rate(*totals(both.tables.values()))
        return dataclasses.replace(merged._with_sums(sums), has_fixed_pairs=self.has_fixed_pairs)

    def remap(self, schema: Schema, remapping: Remapping) -> Self:
        arrays = {}
        encodings = list(self.encodings)
        new_pair_indexes = {}
        for number, keys in self.pairs.items():
            sides = zip(encodings[number].columns, np.divmod(keys * (keys < _SPARE_KEY), PAIR_BASE), strict=True)
            left, right = (np.maximum(remapping.target[name][old], 0).astype(np.int64) for name, old in sides)
            new_keys, new_pair_indexes[number] = np.unique(pair_keys(left, right), return_inverse=True)
            arrays[pairs_name(number)] = new_keys
            encodings[number] = dataclasses.replace(encodings[number], pairs=len(new_keys))
        remapped = dataclasses.replace(self, schema=schema, encodings=encodings, has_fixed_pairs=False)

        for block in self._counted_blocks():
            if sums_name(block) not in self.arrays:
                continue
            old = self.arrays[sums_name(block)]
            size = remapped.layout.size(block.domain, block.encoding)
            new_indexes = new_pair_indexes.get(block.encoding)
            if new_indexes is None:
                new_indexes = remapping.side(block.domain)[encodings[block.encoding].columns[0]][: len(old)]
            is_kept = (new_indexes > 0) & (new_indexes < size)
            moved = move_rows(old, np.where(is_kept & (old[:, ROWS] > 0), new_indexes, -1), size)
            # The rows of forgotten values join those of missing ones, so that the totals stay whole.
            moved[0, ROWS : CLICKS + 1] = old[~is_kept, ROWS : CLICKS + 1].sum(axis=0)
            arrays[sums_name(block)] = moved
        return remapped.with_arrays(arrays)

    def with_sums_of(self, earlier: "TargetEncodings") -> Self:
        """With the sums of an `earlier` one wherever that has the same encoding. The priors stay this one's.

        A value of which this one has counted nearly all rows keeps this one's effect and graph prior. Those come from
        today's priors and from one graph of all those rows, where the earlier ones come from a graph of each night.
        """
        arrays = {name: array for name, array in self.arrays.items() if name != TABLE}
        encodings = list(self.encodings)
        old_numbers = {tuple(encoding.columns): number for number, encoding in enumerate(earlier.encodings)}
        for number, encoding in enumerate(self.encodings):
            old_number = old_numbers.get(tuple(encoding.columns))
            if old_number is None:
                encodings[number] = dataclasses.replace(encoding, pairs=len(self.pairs.get(number, ())))
                continue
            if encoding.is_cross:
                arrays[pairs_name(number)] = earlier.pairs[old_number]
                encodings[number] = dataclasses.replace(encoding, pairs=len(earlier.pairs[old_number]))
            for block in (block for block in self._counted_blocks() if block.encoding == number):
                old_block = block._replace(encoding=old_number)
                own = arrays.pop(sums_name(block), None)
                if sums_name(old_block) in earlier.arrays:
                    variances = earlier.priors[old_block.name].variance, self.priors[block.name].variance
                    sums = with_new_prior(earlier.arrays[sums_name(old_block)], *variances)
                    if own is not None and not encoding.is_cross:
                        is_covered = own[:, ROWS] >= _COVERED_SHARE * sums[:, ROWS]
                        sums[is_covered, EFFECT:] = own[is_covered, EFFECT:]
                    arrays[sums_name(block)] = sums
        return dataclasses.replace(self, encodings=encodings, arrays=arrays, has_fixed_pairs=False)

    def augment(self, values: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Lets some rows read a shared user or item id as if only the sources knew it.

        A target that has seen each of its ids often would otherwise never teach the model what to make of a new one.
        """
        if not self.counts_sources:
            return values
        values = values.copy()
        effect_columns = self.layout.effect_columns(TARGET_DOMAIN)
        for encoding in self.encodings:
            name = encoding.columns[0]
            if not encoding.shared or encoding.is_cross or name not in self.schema.target.ids.values():
                continue
            hidden = np.flatnonzero(random.random(len(values)) < _HIDDEN_SHARE)
            for column, block, feature in self.layout.readings(TARGET_DOMAIN):
                if block.domain == TARGET_DOMAIN and name in self.encodings[block.encoding].columns:
                    without_rows = np.zeros(len(hidden), np.float32)
                    if feature == "effect":
                        blocks = self.layout.lenders(block)
                        lenders = [(multiple_of(b, self.priors), values[hidden, effect_columns[b]]) for b in blocks]
                        add_borrowed(without_rows, 1.0, lenders)
                    values[hidden, column] = without_rows
        return values

    def borrowed_table(self) -> np.ndarray:
        """As the TABLE, with only what the target's effects borrow from the sources. Format 1 borrowed nothing."""
        table = np.zeros_like(self._table)
        effect = FEATURES.index("effect")
        rows = {block: slice(span.start, span.stop) for block, span in self.layout.blocks.items()}
        for block in rows:
            if self.layout.lenders(block) and sums_name(block) in self.arrays:
                shrinkage = self.priors[block.name].shrinkage(self.arrays[sums_name(block)][:, HESSIAN])
                lenders = [
                    (multiple_of(b, self.priors), self._table[rows[b], effect]) for b in self.layout.lenders(block)
                ]
                add_borrowed(table[rows[block], effect], shrinkage, lenders)
        return table

    # Between arrays and sums

    def _labels_and_domains(self) -> list[tuple[int, int]]:
        """Those that are counted. The target is last, as it borrows from the others."""
        return list(itertools.product(range(self.schema.labels), [*self.layout.counted_sources, TARGET_DOMAIN]))

    def _counted_blocks(self) -> list[Block]:
        keys = self._labels_and_domains()
        return [Block(label, domain, number) for label, domain in keys for number in self.layout.indexed(domain)]

    def _copy_of_sums(self, block: Block) -> np.ndarray:
        """[len(SUMS), values]"""
        if sums_name(block) in self.arrays:
            return self.arrays[sums_name(block)].T.copy()
        return np.zeros((len(SUMS), self.layout.size(block.domain, block.encoding)), np.float32)

    def _sums(self, label: int, domain: int) -> Sums:
        blocks = {number: Block(label, domain, number) for number in self.layout.indexed(domain)}
        tables = {number: self._copy_of_sums(block) for number, block in blocks.items()}
        priors = {number: self.priors[block.name] for number, block in blocks.items()}
        return Sums(tables, priors, logistic.smoothed_rate(*totals(tables.values())))

    def _with_sums(self, sums: Mapping[tuple[int, int], Sums]) -> Self:
        arrays = dict(self.empty().arrays)
        for block in self._counted_blocks():
            arrays[sums_name(block)] = sums[block.label, block.domain].tables[block.encoding].T
        return self.with_arrays(arrays | {TABLE: self._make_table(sums)})

    @functools.cached_property
    def _table(self) -> np.ndarray:
        if TABLE in self.arrays or not self.priors:
            return self.array(TABLE)
        return self._make_table({key: self._sums(*key) for key in self._labels_and_domains()})

    def _make_table(self, sums: Mapping[tuple[int, int], Sums]) -> np.ndarray:
        table = np.zeros((self.layout.rows, len(FEATURES)), np.float32)

        def feature_of(block: Block, name: str) -> np.ndarray:
            span = self.layout.blocks[block]
            return table[span.start : span.stop, FEATURES.index(name)]

        for block in filter(self.layout.blocks.__contains__, self._counted_blocks()):
            counted = sums[block.label, block.domain]
            values = counted.occupied(block.encoding)  # All features of the others are 0.
            for name in self.encodings[block.encoding].features:
                feature_of(block, name)[values] = counted.feature(block.encoding, name, values)
            for lender in self.layout.lenders(block):
                lent = sums[lender.label, lender.domain].occupied(lender.encoding)
                effect = feature_of(block, "effect")[lent]
                lenders = [(multiple_of(lender, self.priors), feature_of(lender, "effect")[lent])]
                add_borrowed(effect, counted.shrinkage(block.encoding, lent), lenders)
                feature_of(block, "effect")[lent] = effect
        return table
