"""Affinities as a `Statistic`. Its state is the users' histories, and the rest follows from them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from cctl_tf.statistics.affinities import item_model, links, reading
from cctl_tf.statistics.affinities.item_model import Histories, ItemModel, Others
from cctl_tf.statistics.arrays import padded, room_for
from cctl_tf.statistics.base import ArraySpec, Provenance, Remapping
from cctl_tf.statistics.folds import Folds, OutOfFold
from cctl_tf.statistics.graph import GraphStatistic, by_user_ranges
from cctl_tf.statistics.partitions import OUT_OF_FOLD, Part, Partitions
from cctl_tf.statistics.rows import Rows
from cctl_tf.statistics.schema import TARGET_DOMAIN, Schema

HISTORY_TABLES = ("starts", "items", "counts")

_LEAST_WEIGHT = 0.5  # An event that screening has weighed down further is not counted.
_MOST_COUNT = 2048.0  # Counts are float16, which is exact up to this.
_NEVER = np.iinfo(np.int32).max
_CHUNK_ROWS = 2**12  # Their factors and links stay in the cache.
_HIDDEN_SHARE = 0.02  # Of the training rows, which read no history, as a new user's do
# There are fewer factors and slots where ids are many, which bounds the time and the memory.
_FACTOR_CELLS = 2**23
_LINK_CELLS = 2**23
_LEAST_LENGTH = 32


@dataclasses.dataclass(frozen=True)
class Affinity:
    """The declaration of one, as it is stored.

    Attributes:
        rank, slots: The factors of each item, and its slots for `links`. 0 leaves that part out.
        timed: Whether events have times.
        with_sources: Whether the sources' events are counted.
        is_read: False where the model reads no statistics, and the histories only say what each user has had.
        entries: The size of the histories. Each fit sets it.
    """

    rank: int
    slots: int
    timed: bool = False
    with_sources: bool = False
    is_read: bool = True
    entries: int = 0


class _Events(NamedTuple):
    """Events, and earlier runs' entries, by user and then from the latest.

    Attributes:
        fold: −1 for an earlier entry.
        entry: A number that is equal for the events of one user and item.
    """

    all: Histories
    fold: np.ndarray
    entry: np.ndarray

    @classmethod
    def of(cls, parts: Sequence[Histories], folds: Sequence[np.ndarray], items: int) -> "_Events":
        events = Histories(*map(np.concatenate, zip(*parts, strict=True)))
        _, entry = np.unique(events.users.astype(np.int64) * items + events.items, return_inverse=True)
        at_random = np.random.default_rng(0).permutation(len(entry))[entry]  # For events of one time
        order = np.lexsort((at_random, -events.times, events.users))
        return cls(events.take(order), np.concatenate(folds)[order], entry[order])

    def histories(self, is_counted: np.ndarray) -> Histories:
        counted = np.flatnonzero(is_counted).astype(np.int32)
        entry = self.entry[counted]
        latest = np.full(len(self.entry), _NEVER, np.int32)
        np.minimum.at(latest, entry, counted)
        is_latest = latest[entry] == counted
        counts = [np.bincount(entry, side[counted])[entry[is_latest]] for side in self.all.counts.T]
        totals = np.minimum(np.stack(counts, axis=1), _MOST_COUNT).astype(np.float32)
        return self.all.take(counted[is_latest])._replace(counts=totals)

    def merged(self) -> Histories:
        return self.histories(np.ones(len(self.fold), bool))


class _Narrowed(NamedTuple):
    """Of the part with this number: each domain's readers, and the other rows that their views need."""

    number: int
    readers: list[Rows]
    others: list[Rows]


@dataclasses.dataclass(frozen=True)
class Affinities(GraphStatistic):
    """See the package's docstring. Its arrays are the HISTORY_TABLES, their `times`, and the fields of `ItemModel`."""

    counts_events = True

    affinity: Affinity

    @property
    def with_sources(self) -> bool:
        return self.affinity.with_sources

    def affordable(self) -> Affinity:
        """Its declaration, with no more factors and slots than its ids leave room for."""
        users, items = self._shape
        rank = min(self.affinity.rank, max(_FACTOR_CELLS // (users + items), _LEAST_LENGTH))
        least_slots = max(_LEAST_LENGTH, 2 * items // links.MOST_ITEMS_PER_SLOT)
        slots = min(self.affinity.slots, max(_LINK_CELLS // items, least_slots))
        return dataclasses.replace(self.affinity, rank=rank, slots=slots)

    @property
    def parts(self) -> dict[str, range]:
        widths = reading.widths(self.affinity.rank, self.affinity.slots, self.affinity.timed)
        ends = np.cumsum(list(widths.values())).tolist()
        return {name: range(end - width, end) for (name, width), end in zip(widths.items(), ends, strict=True)}

    @property
    def width(self) -> int:
        return sum(map(len, self.parts.values())) if self.affinity.is_read else 0

    @property
    def likeness_columns(self) -> list[int]:
        """The cosines. Links lead only to the target's items, so a source's rows may read none."""
        factors = self.parts["factors"]
        return list(factors[len(factors) // 2 :]) if self.with_sources else []

    @property
    def provenance(self) -> list[Provenance]:
        return self._provenance(self.parts["user"], self.parts["item"])

    def table_specs(self, served: bool = False) -> dict[str, ArraySpec]:
        affinity = self.affinity
        users, items = self._shape
        specs = {
            "starts": ArraySpec((users + 1,), np.int32),
            "items": ArraySpec((affinity.entries + 1,), np.int32),  # One spare, so that no table is empty
            "counts": ArraySpec((affinity.entries + 1, 2), np.float16),
            "item_totals": ArraySpec((items, 3)),
            "factors": ArraySpec((items, affinity.rank)),
            "singular_values": ArraySpec((affinity.rank,)),
            "directions": ArraySpec((min(self.candidates, item_model.MOST_DIRECTIONS), affinity.rank)),
            "neighbours": ArraySpec((items * affinity.slots,), np.int32),
            "transitions": ArraySpec((items * affinity.slots * affinity.timed,), np.int32),
        }
        return {name: spec for name, spec in specs.items() if all(spec.shape)}

    def state_types(self) -> dict[str, type]:
        return {name: self.table_specs()[name].dtype for name in HISTORY_TABLES} | {"times": np.float64}

    def partial_fit(self, logs: Sequence[Rows], folds: Folds) -> Self:
        return self.fit_transform(logs, folds, [0] * len(logs))[0]

    def fit_transform(
        self, logs: Sequence[Rows], folds: Folds, first: Sequence[int] | None = None
    ) -> tuple[Self, list[OutOfFold]]:
        """Each view gets an item model of its own. With times, a row reads only its user's earlier events."""
        outputs = self._outputs(logs, folds, first)
        ids = [self._ids(rows, domain) for domain, rows in enumerate(logs)]
        events = self._events(logs, ids, folds)
        self._read_views(logs, ids, events, folds, outputs)
        return self._with_model(events.merged()), outputs

    def _read_views(
        self,
        logs: Sequence[Rows],
        ids: Sequence[tuple[np.ndarray, np.ndarray]],
        events: _Events,
        folds: Folds,
        outputs: Sequence[OutOfFold],
        others: Others | None = None,
    ) -> None:
        for view in range(folds.count if self.width else 0):
            if not any(len(output.rows_by_view[view]) for output in outputs):
                continue
            is_in_view = events.fold != view
            model = self._fit_item_model(events.histories(is_in_view), others)
            for domain, (users, items) in enumerate(ids):
                readers = outputs[domain].rows_by_view[view]
                cutoff = np.full(self._shape[0], np.nan)  # NaN for a user who reads nothing
                np.fmin.at(cutoff, users[readers], logs[domain].time[readers] if self.affinity.timed else np.inf)
                histories = events.histories(is_in_view & (events.all.times < cutoff[events.all.users]))
                self._read(histories, model, users[readers], items[readers], domain, outputs[domain].view(view))

    def fit_apart(self, partitions: Partitions, folds: Folds) -> Self:
        """A user's history comes from one part. Views need only the few users that have queries, and a sample."""
        fitted = partitions.run(self._with_entries, list(partitions.map(self.empty()._count_part)))
        if partitions.has_readers:
            step = item_model.sampling_step(fitted._histories())
            narrow = self.empty()._narrow_part
            values = partitions.run(self._read_together, list(partitions.map(narrow, step)), folds, fitted, step)
            partitions.for_each(self.empty()._keep_values, values, folds, readers_only=True)
        return fitted

    def _count_part(self, part: Part) -> Callable[[], Histories]:
        ids = [self._ids(rows, domain) for domain, rows in enumerate(part.logs)]
        return part.share(self._events(part.logs, ids, Folds(1)).merged())

    def _with_entries(self, parts: Sequence[Callable[[], Histories]]) -> Self:
        histories = [self._histories(), *(load() for load in parts)]
        pieces = []
        for _, slices in by_user_ranges([own.users for own in histories], self._shape[0]):
            cut = [own.take(entries) for own, entries in zip(histories, slices, strict=True)]
            pieces.append(_Events.of(cut, [np.zeros(len(own.users), np.int8) for own in cut], self._shape[1]).merged())
        return self._with_model(Histories(*map(np.concatenate, zip(*pieces, strict=True))))

    def _narrow_part(self, part: Part, step: int) -> _Narrowed:
        """The part's readers, and the other rows of their users and of every `step`th user."""
        pairs = list(zip(part.logs, part.first, strict=True))
        readers = [rows.take(slice(first)) for rows, first in pairs]
        is_needed = self._users_of(readers)
        is_needed[::step] = True
        others = [rows.take(slice(first, None)) for rows, first in pairs]
        others = [rows.take(is_needed[self._ids(rows, domain)[0]]) for domain, rows in enumerate(others)]

        def only_ids(logs: list[Rows]) -> list[Rows]:
            return [rows.without_columns(self.schema.side(domain).ids.values()) for domain, rows in enumerate(logs)]

        return _Narrowed(part.number, only_ids(readers), only_ids(others))

    def _read_together(
        self, parts: Sequence[_Narrowed], folds: Folds, fitted: "Affinities", step: int
    ) -> dict[int, list[np.ndarray]]:
        """By each part's number, what each domain's readers read, [rows, width]."""
        by_domain = list(zip(*(part.readers for part in parts), *(part.others for part in parts), strict=True))
        logs = list(map(Rows.concatenate, by_domain))
        ends = np.cumsum([list(map(len, part.readers)) for part in parts], axis=0)
        is_needed = self._users_of(logs)
        is_needed[::step] = True
        earlier = self._histories()
        ids = [self._ids(rows, domain) for domain, rows in enumerate(logs)]
        events = self._storing(earlier.take(is_needed[earlier.users]))._events(logs, ids, folds)
        own_totals = item_model.totals_of(events.merged(), self._shape[1], self.affinity.timed)
        others = Others(np.maximum(fitted.array("item_totals") - own_totals, 0), step)
        outputs = self._outputs(logs, folds, ends[-1])
        self._read_views(logs, ids, events, folds, outputs, others)
        values = [np.split(output[:], own_ends[:-1]) for output, own_ends in zip(outputs, ends.T, strict=True)]
        return {part.number: [own[index] for own in values] for index, part in enumerate(parts)}

    def _keep_values(self, part: Part, values: dict[int, list[np.ndarray]], folds: Folds) -> None:
        outputs = self._outputs(part.logs, folds, part.first)
        for output, own in zip(outputs, values[part.number], strict=True):
            output.fill(own)
        part.keep(OUT_OF_FOLD, outputs)

    def transform(self, rows: Rows, domain: int = TARGET_DOMAIN) -> np.ndarray:
        values = np.zeros((self.width, len(rows)), np.float32)
        if self.width:
            histories = self._histories()
            model = self._item_model() if "item_totals" in self.arrays else self._fit_item_model(histories)
            self._read(histories, model, *self._ids(rows, domain), domain, values)
        return values.T

    def augment(self, values: np.ndarray, random: np.random.Generator) -> np.ndarray:
        values = values.copy()
        of_history = np.setdiff1d(np.arange(self.width), self.parts["item"])
        values[np.ix_(random.random(len(values)) < _HIDDEN_SHARE, of_history)] = 0
        return values

    def with_room(self, earlier: Self) -> Self:
        entries = room_for(self.affinity.entries, earlier.affinity.entries)
        arrays = {**self.arrays, **{name: padded(self.arrays[name], entries + 1) for name in ("items", "counts")}}
        return dataclasses.replace(self, affinity=dataclasses.replace(self.affinity, entries=entries), arrays=arrays)

    def merge(self, other: Self) -> Self:
        return self._with_entries([other._histories])

    def remap(self, schema: Schema, remapping: Remapping) -> Self:
        """It leaves the item model to the next fit or `transform`."""
        remapped = dataclasses.replace(self, schema=schema)
        old = self._histories()
        new = old._replace(
            users=self._new_nodes("user", remapped, remapping)[old.users],
            items=self._new_nodes("item", remapped, remapping)[old.items],
        )
        kept = np.flatnonzero((new.users > 0) & (new.items > 0))
        return remapped._storing(new.take(kept[np.argsort(new.users[kept], kind="stable")]))

    def _events(self, logs: Sequence[Rows], ids: Sequence[tuple[np.ndarray, np.ndarray]], folds: Folds) -> _Events:
        parts = [self._histories()]
        fold_numbers = [np.full(len(parts[0].users), -1, np.int8)]
        for domain, rows in enumerate(logs if self.with_sources else logs[:1]):
            users, items = ids[domain]
            kept = np.flatnonzero((rows.label[:, 0] == 1) & (rows.weight >= _LEAST_WEIGHT) & (users > 0) & (items > 0))
            counts = np.tile(np.eye(2, dtype=np.float32)[int(domain != TARGET_DOMAIN)], (len(kept), 1))
            parts.append(Histories(users[kept], items[kept], counts, rows.time[kept].astype(float)))
            fold_numbers.append(folds.fold(rows.position[kept], rows.time[kept]).astype(np.int8))
        return _Events.of(parts, fold_numbers, self._shape[1])

    def _read(
        self, histories: Histories, model: ItemModel, users: np.ndarray, items: np.ndarray, domain: int, out: np.ndarray
    ) -> None:
        """Fills `out`, [width, rows]."""
        if not len(users):
            return
        distinct, user = np.unique(users, return_inverse=True)
        histories = histories.take(np.isin(histories.users, distinct, kind="table"))
        histories = histories._replace(users=np.searchsorted(distinct, histories.users))
        matrix = histories.matrix((len(distinct), self._shape[1]))
        rank = np.arange(len(histories.users)) - matrix.indptr[histories.users]
        is_read = rank < reading.LATEST
        latest = np.zeros((len(distinct), reading.LATEST), np.int32)
        latest[histories.users[is_read], rank[is_read]] = histories.items[is_read]
        totals = [np.bincount(histories.users[side > 0], minlength=len(distinct)) for side in histories.counts.T]
        vectors = None if model.factors is None else matrix @ model.factors
        summaries = reading.Users(np.stack(totals, axis=1).astype(np.float32), vectors, latest)

        keys = histories.users.astype(np.int64) * self._shape[1] + histories.items
        order = np.argsort(keys)
        keys = np.append(keys[order], np.iinfo(np.int64).max)
        counts = np.pad(histories.counts[order], ((0, 1), (0, 0)))
        by_user = np.argsort(user, kind="stable")
        for start in range(0, len(users), _CHUNK_ROWS):
            rows = by_user[start : start + _CHUNK_ROWS]
            wanted = user[rows] * self._shape[1] + items[rows]
            entry = np.searchsorted(keys, wanted)
            meetings = counts[entry] * (keys[entry] == wanted)[:, None]
            span = slice(user[rows[0]], user[rows[-1]] + 1)
            own = reading.Users(*(None if part is None else part[span] for part in summaries))
            numbers = user[rows] - span.start
            is_source = domain != TARGET_DOMAIN
            slots = self.affinity.slots
            blocks = reading.features(model, slots, own, numbers, items[rows], meetings, is_source, reading.NUMPY)
            out[:, rows] = np.concatenate(blocks, axis=1).T

    # Between arrays, histories and the item model

    def _histories(self) -> Histories:
        starts, items, counts = map(self.array, HISTORY_TABLES)
        users = np.repeat(np.arange(len(starts) - 1, dtype=np.int32), np.diff(starts))
        times = self.arrays.get("times", np.zeros(1))
        return Histories(users, items[: len(users)], counts[: len(users)].astype(np.float32), times[: len(users)])

    def _item_model(self) -> ItemModel:
        return ItemModel(*map(self.arrays.get, ItemModel._fields))

    def _fit_item_model(self, histories: Histories, others: Others | None = None) -> ItemModel:
        """In the form of its tables: those of links are flat, and a part that it lacks is None."""
        affinity = self.affinity
        model = item_model.fit(
            histories, self._shape, self.candidates, affinity.rank, affinity.slots, affinity.timed, others
        )
        specs = self.table_specs()
        tables = model._asdict().items()
        return ItemModel(*(table.reshape(specs[name].shape) if name in specs else None for name, table in tables))

    def _storing(self, histories: Histories) -> Self:
        arrays = {
            "starts": histories.starts(self._shape[0]),
            "items": np.pad(histories.items, (0, 1)).astype(np.int32),
            "counts": np.pad(histories.counts, ((0, 1), (0, 0))).astype(np.float16),
            "times": np.pad(histories.times, (0, 1)),
        }
        affinity = dataclasses.replace(self.affinity, entries=len(histories.items))
        return dataclasses.replace(self, affinity=affinity, arrays=arrays)

    def _with_model(self, histories: Histories) -> Self:
        stored = self._storing(histories)
        tables = {name: table for name, table in self._fit_item_model(histories)._asdict().items() if table is not None}
        return stored.with_arrays({**stored.arrays, **tables})
