"""Collaborative filtering as a `Statistic`. Its state is the users' histories, and the rest follows from them."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from cctl_tf.statistics.arrays import group_indexes, padded, room_for
from cctl_tf.statistics.base import ArraySpec, Provenance, Remapping, Statistic
from cctl_tf.statistics.folds import Folds, OutOfFold
from cctl_tf.statistics.graph import GraphStatistic, by_user_ranges
from cctl_tf.statistics.partitions import OUT_OF_FOLD, Part, Partitions
from cctl_tf.statistics.rows import Rows, observed
from cctl_tf.statistics.schema import TARGET_DOMAIN, Schema
from cctl_tf.statistics.tastes import item_model, reading
from cctl_tf.statistics.tastes.histories import SUMS, Histories
from cctl_tf.statistics.tastes.item_model import ItemModel

HISTORY_TABLES = ("starts", "items", "sums")
MOST_USER_ENTRIES = 2048  # A request reads the whole of its user's history, so this bounds its time.
_HIDDEN_SHARE = 0.025  # Of the training rows, for each of the two ways in which `augment` hides a history


@dataclasses.dataclass(frozen=True)
class Taste:
    """The declaration of one, as it is stored.

    Attributes:
        rank, neighbours: The factors and the neighbours of each item. 0 leaves that part out.
        meetings: Whether a row reads that part.
        with_sources: Whether the sources' rows are counted.
        label: The label that counts as a click.
        entries: The size of the histories. Each fit sets it.
        served_entries: The first of those, which are of users that the target may have.
    """

    rank: int
    neighbours: int
    meetings: bool
    with_sources: bool = False
    label: int = 0
    entries: int = 0
    served_entries: int = 0


class _Events(NamedTuple):
    """One domain's rows as they are counted, each [rows]. Those with a missing id have no weight."""

    entries: np.ndarray
    weight: np.ndarray
    label: np.ndarray
    fold: np.ndarray


class _Entries(NamedTuple):
    """Histories as a list, by user. It has no row for each user, as one part's should not."""

    users: np.ndarray
    items: np.ndarray
    sums: np.ndarray

    @classmethod
    def of(cls, histories: Histories) -> "_Entries":
        return cls(histories.users, histories.items, histories.sums)


@dataclasses.dataclass(frozen=True)
class Tastes(GraphStatistic):
    """See the package's docstring. Its arrays are the HISTORY_TABLES and the fields of `ItemModel`."""

    taste: Taste

    @property
    def with_sources(self) -> bool:
        return self.taste.with_sources

    @property
    def parts(self) -> dict[str, range]:
        """The columns of each part that it has."""
        taste = self.taste
        widths = {
            "degrees": reading.DEGREES,
            "factors": reading.factor_width(taste.rank),
            "neighbours": reading.NEIGHBOURS if taste.neighbours else 0,
            "meetings": reading.MEETINGS if taste.meetings else 0,
        }
        ends = np.cumsum(list(widths.values())).tolist()
        return {name: range(end - width, end) for (name, width), end in zip(widths.items(), ends, strict=True) if width}

    @property
    def width(self) -> int:
        return sum(map(len, self.parts.values()))

    @property
    def likeness_columns(self) -> list[int]:
        """The cosines and the sum over clicked neighbours, which read no residuals."""
        if not self.taste.with_sources or self.taste.label:
            return []
        cosines = self.parts.get("factors", range(0))[2 * reading.product_width(self.taste.rank) :]
        return [*cosines, *self.parts.get("neighbours", [])[:1]]

    @property
    def provenance(self) -> list[Provenance]:
        degrees = self.parts["degrees"]
        return self._provenance(degrees[: reading.USER_DEGREES], degrees[reading.USER_DEGREES :])

    def table_specs(self, served: bool = False) -> dict[str, ArraySpec]:
        taste = self.taste
        users = self.nodes("user")
        items = self.nodes("item")
        candidates = items.target if served else items.total
        entries = (taste.served_entries if served else taste.entries) + 1  # One spare, so that no table is empty
        specs = {
            "starts": ArraySpec(((users.target if served else users.total) + 1,), np.int32),
            "items": ArraySpec((entries,), np.int32),
            "sums": ArraySpec((entries, len(SUMS)), np.float16),
            "rates": ArraySpec((2,)),
            "item_totals": ArraySpec((items.total, 3)),
            "factors": ArraySpec((items.total, taste.rank)),
            "singular_values": ArraySpec((taste.rank,)),
            "audiences": ArraySpec((candidates, taste.rank)),
            "neighbours": ArraySpec((candidates, taste.neighbours), np.int32),
            "similarities": ArraySpec((candidates, taste.neighbours)),
        }
        return {name: spec for name, spec in specs.items() if all(spec.shape)}

    def state_types(self) -> dict[str, type]:
        return {name: self.table_specs()[name].dtype for name in HISTORY_TABLES}

    def partial_fit(self, logs: Sequence[Rows], folds: Folds) -> Self:
        return self.fit_transform(logs, folds, [0] * len(logs))[0]

    def fit_transform(
        self, logs: Sequence[Rows], folds: Folds, first: Sequence[int] | None = None
    ) -> tuple[Self, list[OutOfFold]]:
        """Each view gets an item model of its own, or a row's label would reach it through its item's factors."""
        outputs = self._outputs(logs, folds, first)
        earlier, events = self._with_room_for(self._histories(), logs, folds)
        if any(map(len, outputs)):
            self._read_views(logs, earlier, events, folds, outputs, lambda _, view: self._fit_item_model(view))
        return self._with_histories(*_counted_whole(earlier, events, logs)), outputs

    def _read_views(
        self,
        logs: Sequence[Rows],
        earlier: Histories,
        events: Sequence[_Events],
        folds: Folds,
        outputs: Sequence[OutOfFold],
        model_of: Callable[[int, Histories], ItemModel],
    ) -> None:
        """`model_of` takes a view's number and its histories."""
        readers = [rows.take(slice(len(output))) for rows, output in zip(logs, outputs, strict=True)]
        ids = [self._ids(rows, domain) for domain, rows in enumerate(readers)]
        model = None
        for view, histories in _views(earlier, events, folds):
            by_domain = [output.rows_by_view[view] for output in outputs]
            model = None if folds.refits_at(view) else model
            if not any(map(len, by_domain)):
                continue
            model = model or model_of(view, histories)
            for domain, (users, items) in enumerate(ids):
                own = by_domain[domain]
                self._read(histories, model, users[own], items[own], domain, outputs[domain].view(view))

    def fit_apart(self, partitions: Partitions, folds: Folds) -> Self:
        """A user's history comes from one part. Item models need only a sample of the users, as they do in one."""
        if partitions.has_readers:
            models = partitions.on_sample(self._fit_view_models, folds, with_sources=self.with_sources)
            partitions.for_each(self._read_part, folds, models, readers_only=True)
        return partitions.run(self._with_entries, list(partitions.map(self.empty()._count_part)))

    def _fit_view_models(self, sample: Part, folds: Folds) -> list[Callable[[], ItemModel]]:
        """A function that loads the item model of each view."""
        old = self._histories()
        is_sampled = self._users_of(sample.logs)
        is_sampled[:: 1 + len(old.items) // item_model.MOST_ENTRIES] = True
        models: list[Callable[[], ItemModel]] = []
        for view, histories in _views(
            *self._with_room_for(old.only(np.flatnonzero(is_sampled)), sample.logs, folds), folds
        ):
            models.append(sample.share(self._fit_item_model(histories)) if folds.refits_at(view) else models[-1])
        return models

    def _read_part(self, part: Part, folds: Folds, models: Sequence[Callable[[], ItemModel]]) -> None:
        old = self._histories().only(np.flatnonzero(self._users_of(part.logs)))
        outputs = self._outputs(part.logs, folds, part.first)
        earlier, events = self._with_room_for(old, part.logs, folds)
        self._read_views(part.logs, earlier, events, folds, outputs, lambda view, _: models[view]())
        part.keep(OUT_OF_FOLD, outputs)

    def _count_part(self, part: Part) -> Callable[[], _Entries]:
        earlier, events = self._with_room_for(self._histories(), part.logs, Folds(1))
        return part.share(_Entries.of(_tidied(*_counted_whole(earlier, events, part.logs))))

    def _with_entries(self, parts: Sequence[Callable[[], _Entries]]) -> Self:
        """With further entries, which count as newer than its own."""
        entries = [_Entries.of(self._histories()), *(load() for load in parts)]
        users, items = self._shape
        pieces = []
        for span, slices in by_user_ranges([part.users for part in entries], users):
            cut = [[column[own] for column in part] for part, own in zip(entries, slices, strict=True)]
            joined = _Entries(*map(np.concatenate, zip(*cut, strict=True)))
            histories, index = Histories.of_pairs(joined.users - span.start, joined.items, (len(span), items))
            is_new = np.zeros(len(histories.items), bool)
            is_new[index[len(cut[0][0]) :]] = True
            pieces.append(histories.plus(index, dict(enumerate(joined.sums.T))).trimmed(MOST_USER_ENTRIES, is_new))
        del entries
        histories = Histories.concatenate(pieces)
        del pieces
        return self._with_model(histories, self._fit_item_model(histories))

    def transform(self, rows: Rows, domain: int = TARGET_DOMAIN) -> np.ndarray:
        values = np.zeros((self.width, len(rows)), np.float32)
        self._read(self._histories(), self._item_model(), *self._ids(rows, domain), domain, values)
        return values.T

    def augment(self, values: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Lets some rows read no history, as a new user does, and some only clicks, as from a request's list.

        Where every training user has a whole history, the model would otherwise give such rows any level at all.
        """
        values = values.copy()
        parts = self.parts
        of_item = parts["degrees"][reading.USER_DEGREES :]
        of_residuals = [parts["degrees"][reading.USER_DEGREES - 1], *parts.get("neighbours", [])[1:]]
        of_residuals += parts.get("factors", [])[: reading.product_width(self.taste.rank)]
        draws = random.integers(round(1 / _HIDDEN_SHARE), size=len(values))
        values[np.ix_(draws == 0, np.setdiff1d(range(self.width), of_item))] = 0
        values[np.ix_(draws == 1, of_residuals)] = 0
        return values

    def with_room(self, earlier: Self) -> Self:
        served_entries = room_for(self.taste.served_entries, earlier.taste.served_entries)
        entries = max(room_for(self.taste.entries, earlier.taste.entries), served_entries)
        arrays = {**self.arrays, **{name: padded(self.arrays[name], entries + 1) for name in ("items", "sums")}}
        taste = dataclasses.replace(self.taste, entries=entries, served_entries=served_entries)
        return dataclasses.replace(self, taste=taste, arrays=arrays)

    def going_on_from(self, earlier: Statistic) -> Self | None:
        """Histories do not depend on what is read of them."""
        if not isinstance(earlier, Tastes):
            return None
        is_same = (earlier.taste.label, earlier.with_sources) == (self.taste.label, self.with_sources)
        return self._storing(earlier._histories()) if is_same else None

    def merge(self, other: Self) -> Self:
        return self._with_entries([lambda: _Entries.of(other._histories())])

    def remap(self, schema: Schema, remapping: Remapping) -> Self:
        """It leaves the item model to the next fit or `transform`."""
        remapped = dataclasses.replace(self, schema=schema)
        old = self._histories()
        users = self._new_nodes("user", remapped, remapping)[old.users]
        items = self._new_nodes("item", remapped, remapping)[old.items]
        is_kept = (users > 0) & (items > 0)
        return remapped._storing(remapped._of_entries(users[is_kept], items[is_kept], old.sums[is_kept]))

    def _of_entries(self, users: np.ndarray, items: np.ndarray, sums: np.ndarray) -> Histories:
        histories, entries = Histories.of_pairs(users, items, self._shape)
        return histories.plus(entries, dict(enumerate(sums.T)))

    def _with_room_for(self, old: Histories, logs: Sequence[Rows], folds: Folds) -> tuple[Histories, list[_Events]]:
        """Some histories with an entry for each pair of the logs that it counts, and those logs as events."""
        logs = logs if self.with_sources else logs[:1]
        ids = [self._ids(rows, domain) for domain, rows in enumerate(logs)]
        users, items = map(np.concatenate, zip((old.users, old.items), *ids, strict=True))
        histories, entries = Histories.of_pairs(users, items, self._shape)
        old_entries, *by_domain = np.split(entries, np.cumsum([len(old.items), *map(len, logs[:-1])]))
        histories.sums[old_entries] = old.sums
        events = []
        for rows, (users, items), entries in zip(logs, ids, by_domain, strict=False):
            label, weight = observed(rows.label[:, self.taste.label], rows.weight)
            weight = weight * ((users > 0) & (items > 0))
            events.append(_Events(entries, weight, label, folds.fold(rows.position, rows.time)))
        return histories, events

    def _read(
        self, histories: Histories, model: ItemModel, users: np.ndarray, items: np.ndarray, domain: int, out: np.ndarray
    ) -> None:
        meetings = reading.meeting_order(domain != TARGET_DOMAIN) if self.taste.meetings else []
        reading.read(histories, model, users, items, meetings, out)

    # Between arrays, histories and the item model

    def _histories(self) -> Histories:
        starts, items, sums = map(self.array, HISTORY_TABLES)
        return Histories(starts, items[: starts[-1]], sums[: starts[-1]], self._shape[1])

    def _fit_item_model(self, histories: Histories) -> ItemModel:
        return item_model.fit(histories, self.taste.rank, self.taste.neighbours)

    def _item_model(self) -> ItemModel:
        if "rates" not in self.arrays:
            return self._fit_item_model(self._histories())
        no_columns = np.zeros((self._shape[1], 0))
        return ItemModel(*(self.arrays.get(name, no_columns) for name in ItemModel._fields))

    def _storing(self, histories: Histories) -> Self:
        served_entries = int(histories.starts[self.nodes("user").target])
        taste = dataclasses.replace(self.taste, entries=len(histories.items), served_entries=served_entries)
        tables = histories.starts, np.pad(histories.items, (0, 1)), np.pad(histories.sums, ((0, 1), (0, 0)))
        return dataclasses.replace(self, taste=taste, arrays=dict(zip(HISTORY_TABLES, tables, strict=True)))

    def _with_histories(self, histories: Histories, recency: np.ndarray) -> Self:
        return self._with_model(_tidied(histories, recency), self._fit_item_model(histories))

    def _with_model(self, histories: Histories, model: ItemModel) -> Self:
        stored = self._storing(histories)
        return stored.with_arrays({**stored.arrays, **{k: v for k, v in model._asdict().items() if v.size}})


def _tidied(histories: Histories, recency: np.ndarray) -> Histories:
    """Less their empty and their surplus entries."""
    has_rows = histories.sums.view(np.uint64)[:, 0] > 0  # An entry's four float16 are 64 bits.
    return histories.where(has_rows).trimmed(MOST_USER_ENTRIES, recency[has_rows])


def _counted_whole(earlier: Histories, events: Sequence[_Events], logs: Sequence[Rows]) -> tuple[Histories, np.ndarray]:
    """The histories with all events, and the time of each entry's latest. Entries of earlier runs are the oldest."""
    histories = _counted(earlier, events, [slice(None)] * len(events))
    recency = np.full(len(histories.items), -np.inf, np.float32)
    for rows, part in zip(logs, events, strict=False):
        np.maximum.at(recency, part.entries, rows.time)
    return histories, recency


def _views(earlier: Histories, events: Sequence[_Events], folds: Folds) -> Iterator[tuple[int, Histories]]:
    """Each view's number and histories, which are valid until the next."""
    if folds.are_random:
        for view in range(folds.count):
            yield view, _counted(earlier, events, [part.fold != view for part in events])
        return
    histories = dataclasses.replace(earlier, sums=earlier.sums.copy())
    rows_by_fold = [group_indexes(part.fold, folds.count) for part in events]
    for view in range(folds.count):
        yield view, histories
        for domain, part in enumerate(events):
            histories.add(*_amounts(part, domain, rows_by_fold[domain][view]))


def _amounts(part: _Events, domain: int, selected: np.ndarray | slice) -> tuple[np.ndarray, dict[int, np.ndarray]]:
    """The arguments of `Histories.plus` for some of a domain's events."""
    rows_column = SUMS.index("target_rows" if domain == TARGET_DOMAIN else "source_rows")
    weight = part.weight[selected]
    return part.entries[selected], {rows_column: weight, rows_column + 1: weight * part.label[selected]}


def _counted(histories: Histories, events: Sequence[_Events], selections: Sequence[np.ndarray | slice]) -> Histories:
    """The histories with a selection of each domain's events added."""
    for domain, (part, selected) in enumerate(zip(events, selections, strict=True)):
        histories = histories.plus(*_amounts(part, domain, selected))
    return histories
