"""Filling a model's target encodings: the table that served rows read, and each training row's own out-of-fold values.

Sources are counted first. The target's effects then start from a multiple of each source's, which may be 0 or less.
"""

import dataclasses
import tempfile
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from cctl_tf.dataset import records
from cctl_tf.dataset.categories import Rows
from cctl_tf.features import effects, folds, graph_prior
from cctl_tf.features.folds import Folds
from cctl_tf.features.target_encoding import FEATURES, ROWS, SUMS, Counter, pair_indexes, pair_keys
from cctl_tf.models import counting
from cctl_tf.models.architecture import Architecture
from cctl_tf.models.counting import Counting, Readers
from cctl_tf.models.encodings import Block, EncodingLayout, side
from cctl_tf.models.layout import Layout
from cctl_tf.spec import SOURCE, TARGET

_SAMPLE_ROWS, _MOST_SAMPLE_ROWS = 150_000, 1_200_000
_LARGE_ROWS = 1_000_000  # in all domains
_CHUNK_ROWS = 2**22
_IN_MEMORY_CELLS = 2**28
# The mean and the precision of the prior on how far a source's effects hold in the target: for a target that can tell,
# and for one that has to rely on the sources
_BORROWED, _BORROWED_PRECISION = (0.5, 1.0), (10.0, 30.0)
_HIDDEN_SHARE = 0.03  # Enough rows to learn new ids from, and too few to blur the known ones
_EFFECT = FEATURES.index("effect")


def with_pairs(
    layout: Layout, rows: Sequence[Rows], carried: Mapping[str, np.ndarray]
) -> tuple[Architecture, dict[str, np.ndarray]]:
    """Finds the pairs of values that each cross has, the `carried` ones included. Returns them, and their counts."""
    encodings, pairs = list(layout.architecture.encodings), {}
    for number, encoding in enumerate(encodings):
        if encoding.is_cross:
            found = [carried.get(f"pairs/{number}", np.zeros(1, np.int64))]
            for own in rows if encoding.shared else rows[:1]:
                chunks = (own.take(slice(start, start + _CHUNK_ROWS)) for start in range(0, len(own), _CHUNK_ROWS))
                found += [
                    effects.distinct(pair_keys(*map(chunk.columns.get, encoding.columns)).numpy()) for chunk in chunks
                ]
            pairs[f"pairs/{number}"] = effects.distinct(np.concatenate(found))
            encodings[number] = dataclasses.replace(encoding, pairs=len(pairs[f"pairs/{number}"]))
    return dataclasses.replace(layout.architecture, encodings=encodings), pairs


def _scratch(columns: int, rows: int) -> np.ndarray:
    if columns * rows <= _IN_MEMORY_CELLS:
        return np.zeros((columns, rows), np.float16)
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, np.float16, "w+", shape=(columns, rows))


class Fitter:
    """Counts the training rows. Estimates that the architecture lacks are added to it.

    Args:
        rows: The target's and, if the model uses them, each source's.
        pairs: From `with_pairs`.
        carried: An earlier run's sums, by today's indexes, and its pairs.
        trained: How many of the target's records, and of the sources', training will read.
    """

    def __init__(
        self,
        layout: EncodingLayout,
        rows: Sequence[Rows],
        all_folds: Folds,
        pairs: Mapping[str, np.ndarray],
        carried: dict[str, np.ndarray],
        trained: Mapping[str, int],
    ) -> None:
        self.layout, self._rows, self._folds, self._pairs, self._carried = layout, rows, all_folds, pairs, carried
        self._manifest, self._architecture = layout.layout.manifest, layout.layout.architecture
        self._indexes = [self._index(domain) for domain in range(len(rows))]
        self._width = layout.width + layout.layout.labels  # With each label's offset
        counts = [int(np.searchsorted(own.place, trained[side(domain)])) for domain, own in enumerate(rows)]
        self.readers = [
            Readers(own, n, all_folds, _scratch(self._width, n)) for own, n in zip(rows, counts, strict=True)
        ]
        self._table = np.zeros((layout.rows, len(FEATURES)), np.float32)
        self.arrays = {"encodings": self._table, **pairs}

    def _index(self, domain: int) -> dict[int, np.ndarray]:
        """Each encoding's index of each of a domain's rows."""
        columns, found = self._rows[domain].columns, {}
        for number, encoding in enumerate(self.layout.encodings):
            if self.layout.is_counted(domain, number):
                found[number] = columns[encoding.columns[0]]
                if encoding.is_cross:
                    found[number] = index = np.empty(len(found[number]), np.min_scalar_type(encoding.pairs))
                    for part in (slice(start, start + _CHUNK_ROWS) for start in range(0, len(index), _CHUNK_ROWS)):
                        keys = pair_keys(*(columns[name][part] for name in encoding.columns))
                        index[part] = pair_indexes(self._pairs[f"pairs/{number}"], keys)
        return found

    def fit(self) -> dict[str, np.ndarray]:
        """Returns the table as "encodings", the pairs, and the sums that a warm start goes on from."""
        target, sources = self._rows[0], range(1, len(self._rows) if self._architecture.source_encodings else 1)
        shared = [number for number, encoding in enumerate(self.layout.encodings) if encoding.shared]
        places = self._places(sources)
        for label in range(self.layout.layout.labels):
            lent = [Block(label, domain, number) for domain in sources for number in shared]
            borrowers = Readers(target, len(target), self._folds, _scratch(len(lent), len(target)))
            for domain in sources:
                for view, counter in enumerate(self._count(label, domain, {}, {})):
                    for block, values in zip(lent, borrowers.part(view), strict=True):
                        if block.domain == domain:
                            index = self._indexes[0][block.encoding][borrowers.by_view[view]]
                            values[:] = counter.feature(block.encoding, "effect", index)
            for _ in self._count(label, 0, self._borrow(label, lent, borrowers), places):
                pass
        return self.arrays

    def _id_numbers(self, domain: int) -> list[int]:
        """The encodings of the user and the item id; none unless the domain has both."""
        names = self._manifest.columns[side(domain)].id_names.values()
        numbers = [n for name in names for n in self._indexes[domain] if self.layout.encodings[n].columns == [name]]
        return numbers if len(numbers) == 2 else []

    def _places(self, sources: range) -> dict[int, graph_prior.Places]:
        if not (ids := self._id_numbers(0)):
            return {}
        domains = [domain for domain in (0, *sources) if self._id_numbers(domain) == ids]
        user, item = ids
        edges = [(self._indexes[domain][user], self._indexes[domain][item]) for domain in domains]
        shared = self.layout.encodings[user].shared, self.layout.encodings[item].shared
        return dict(zip(ids, graph_prior.locate(edges, shared), strict=False))

    def _earlier_sums(self, block: Block) -> np.ndarray:
        sums = np.zeros((len(SUMS), self.layout.size(side(block.domain), block.encoding)), np.float32)
        if (earlier := self._carried.pop(f"sums/{block.name}", None)) is not None:
            pairs = self._carried.get(name := f"pairs/{block.encoding}")
            sums[:, slice(None) if pairs is None else np.searchsorted(self._pairs[name], pairs)] = earlier.T
        return sums

    def _count(
        self, label: int, domain: int, lent: Mapping[int, np.ndarray], places: Mapping[int, graph_prior.Places]
    ) -> Iterator[Counter]:
        """Yields each view of a domain's sums, once the training rows have read it."""
        rows, indexes, known = self._rows[domain], self._indexes[domain], self._architecture.estimates
        blocks = {number: Block(label, domain, number) for number in indexes}
        sums = {number: self._earlier_sums(block) for number, block in blocks.items()}
        rate = counting.click_rate(rows, label, list(sums.values()))
        observations = rows.observations(label, rate)
        if any(block.name not in known for block in blocks.values()):
            size = min(max(_SAMPLE_ROWS, len(rows) // 4), _MOST_SAMPLE_ROWS)
            sample = rows.sample_places(size, self._manifest.columns[side(domain)].id_names.get("user"))
            sizes = {number: own.shape[1] for number, own in sums.items()}
            sampled = observations.take(sample)
            for suggested in lent.values():
                sampled.offset[:] += suggested[sample]
            taken = {number: index[sample] for number, index in indexes.items()}
            is_thin = sum(map(len, self._rows)) > _LARGE_ROWS
            found = counting.estimate(taken, sizes, sampled, is_thin, counting.reliance(sampled) if lent else 0.0)
            known |= {blocks[number].name: one for number, one in found.items() if blocks[number].name not in known}
        counts = {
            n: sums[n][ROWS] + np.bincount(indexes[n], minlength=sums[n].shape[1]) for n in self._id_numbers(domain)
        }
        log_counts = {number: np.log1p(count, dtype=np.float32) for number, count in counts.items()}
        counter = Counter(sums, {number: known[block.name] for number, block in blocks.items()}, rate, log_counts)
        if any(own.any() for own in sums.values()):
            observations.offset[:] += counting.change_of_level(counter, indexes, observations, lent)
        by_fold = folds.group(self._folds.fold(rows.position, rows.time), self._folds.count)
        counted, reading = Counting(counter, indexes, observations, by_fold, lent, places), range(len(self.readers))
        if lent and self._folds.edges is None and self._architecture.source_rows:
            # In random folds, what is lent to the target's other folds holds a source row's own label. So source rows
            # read sums that were counted with nothing lent.
            apart = dataclasses.replace(counter, sums={number: own.copy() for number, own in sums.items()})
            for view, seen in enumerate(dataclasses.replace(counted, counter=apart, lent={}).views(self._folds)):
                self._read(label, domain, view, seen, reading[1:])
            reading = reading[:1]
        for view, seen in enumerate(counted.views(self._folds)):
            self._read(label, domain, view, seen, reading)
            yield seen
        for number, block in blocks.items():
            self.arrays[f"sums/{block.name}"] = counter.sums[number].T
            for name in self.layout.encodings[number].features if block in self.layout.blocks else ():
                span = self.layout.blocks[block]
                self._table[span.start : span.stop, FEATURES.index(name)] = counter.feature(number, name, slice(None))
            for multiple, lender in self._lenders(block):
                ours, theirs = (
                    self._table[self.layout.blocks[one].start : self.layout.blocks[one].stop] for one in (block, lender)
                )
                ours[:, _EFFECT] += multiple * counter.openness(number, slice(None)) * theirs[:, _EFFECT]

    def _lenders(self, block: Block) -> list[tuple[np.float32, Block]]:
        """The sources' blocks that one of the target's borrows from, each with its multiple."""
        if block.domain or not (self._architecture.source_encodings and self.layout.encodings[block.encoding].shared):
            return []
        blocks = (block._replace(domain=domain) for domain in range(1, len(self._rows)))
        return [(np.float32(self._architecture.estimates[one.name].borrowed), one) for one in blocks]

    def _read(self, label: int, counted: int, view: int, counter: Counter, domains: range) -> None:
        """Gives the training rows of some domains that have this view what they read of one domain's sums."""
        for domain in domains:
            readers = self.readers[domain]
            rows, values = readers.by_view[view].astype(np.intp), readers.part(view)
            indexes = {number: index[rows].astype(np.intp) for number, index in self._indexes[domain].items()}
            effect_columns = {block: column for column, block, name in self.layout.columns(domain) if name == "effect"}
            for column, block, name in self.layout.columns(domain) if len(rows) else ():
                if block[:2] == (label, counted):
                    values[column] = counter.feature(block.encoding, name, indexes[block.encoding])
                    for multiple, lender in self._lenders(block) if name == "effect" else ():
                        openness = counter.openness(block.encoding, indexes[block.encoding])
                        values[column] += multiple * openness * values[effect_columns[lender]]
            for number in counter.sums if domain == counted else ():
                if not self.layout.encodings[number].features:
                    values[self.layout.width + label] += counter.feature(number, "effect", indexes[number])

    def _borrow(self, label: int, lent: list[Block], borrowers: Readers) -> dict[int, np.ndarray]:
        """For each shared encoding, the effect that the sources suggest for each target row."""
        if not lent:
            return {}
        estimates, ranks = [self._architecture.estimates[block.name] for block in lent], borrowers.ranks()
        if any(one.borrowed is None for one in estimates):
            sample = self._rows[0].sample(_SAMPLE_ROWS)
            inputs = borrowers.values[:, ranks[effects.evenly(len(ranks), _SAMPLE_ROWS)]].T.astype(np.float32)
            observations = sample.observations(label)
            reliance = counting.reliance(observations)
            mean, precision = (float(np.interp(reliance, (0, 1), ends)) for ends in (_BORROWED, _BORROWED_PRECISION))
            found = effects.multiples(inputs, observations, mean / len({block.domain for block in lent}), precision)
            for one, multiple in zip(estimates, found.tolist(), strict=True):
                one.borrowed = multiple
        suggested: dict[int, np.ndarray] = {}
        for block, one, values in zip(lent, estimates, borrowers.values, strict=True):
            suggested[block.encoding] = (
                suggested.get(block.encoding, 0) + np.float32(one.borrowed) * values[ranks]
            ).astype(np.float16)
        return suggested

    def _hide_ids(self, values: np.ndarray, random: np.random.Generator) -> None:
        """Lets some target rows, [rows, width], read a shared user or item id as if only the sources knew it.

        A target that has seen each of its ids often would otherwise never learn what to make of a new one.
        """
        columns, encodings = self.layout.columns(0), self.layout.encodings
        effect_columns = {block: column for column, block, name in columns if name == "effect"}
        ids = self._manifest.columns[TARGET].id_names.values()
        for name in (one.columns[0] for one in encodings if one.shared and not one.is_cross and one.columns[0] in ids):
            hidden = np.flatnonzero(random.random(len(values)) < _HIDDEN_SHARE)
            for column, block, feature in columns:
                if not block.domain and name in encodings[block.encoding].columns:
                    lenders = self._lenders(block) if feature == "effect" else []
                    values[hidden, column] = sum(k * values[hidden, effect_columns[lender]] for k, lender in lenders)

    def write(self, prefix: str, shards: Mapping[str, list[int]]) -> None:
        """Writes what the rows of each domain's first `shards` have read, beside their records."""
        ranks = [readers.ranks() for readers in self.readers]
        for name, domains in ((TARGET, range(1)), (SOURCE, range(1, len(self._rows)))):
            start = 0
            for shard, count in enumerate(shards[name]):
                values = np.zeros((count, self._width), np.float16)
                for domain in domains:
                    place = self._rows[domain].place
                    part = slice(*np.searchsorted(place, np.array([start, start + count], place.dtype)))
                    values[place[part] - start] = np.take(self.readers[domain].values, ranks[domain][part], axis=1).T
                if name == TARGET and self._architecture.source_encodings:
                    self._hide_ids(values, np.random.default_rng(shard))
                added = {"encodings": values[:, : self.layout.width], "offset": values[:, self.layout.width :]}
                records.write_added(f"{prefix}-{name}", shard, added)
                start += count
