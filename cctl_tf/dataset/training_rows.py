"""Prepared data in the form that `cctl_tf.statistics` takes: a schema, and each domain's training rows in memory."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from cctl_tf.dataset.manifest import Manifest
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.features import Feature
from cctl_tf.features.vocabulary import LOW_CARDINALITY
from cctl_tf.spec import DOMAINS, SOURCE, TARGET, domain_of, events_of
from cctl_tf.statistics import Field, Remapping, Rows, Schema, Side, Statistic
from cctl_tf.statistics.rows import Cells
from cctl_tf.statistics.screening import Segment, weigh_down

_ROW_CYCLE = 2**31 - 1  # Larger numbers would leave a float64 too few digits for a fraction.
_GOLDEN_RATIO = 0.6180339887  # The fractions of its multiples spread evenly from 0 to 1.


def count_indexes(manifest: Manifest, vocabulary: str, with_source_ids: bool = True) -> int:
    """The indexes of a vocabulary, or only those that the target's ids have. 0 for a column that has none."""
    if vocabulary not in manifest.vocabularies:
        return 0
    sizes = manifest.vocabularies[vocabulary]
    return sizes.size if with_source_ids else sizes.target_size


def schema(manifest: Manifest, with_source_ids: bool = True) -> Schema:
    """Without `with_source_ids`, columns have no room for the ids that only sources have."""

    def field(feature: Feature) -> Field:
        indexes = count_indexes(manifest, feature.vocabulary, with_source_ids)
        categories = feature.categories(indexes)
        vocabulary = manifest.vocabularies.get(feature.vocabulary)
        is_on_both_sides = all(manifest.columns[side].get(feature.name) for side in DOMAINS)
        return Field(
            categories,
            feature.token,
            shared=is_on_both_sides and (feature.shared or feature.is_dense),
            size=feature.width if feature.is_dense else indexes,
            is_dense=feature.is_dense,
            is_content=feature.is_content,
            low_cardinality=vocabulary.low_cardinality if vocabulary else categories <= LOW_CARDINALITY,
            in_target=vocabulary.target_size if vocabulary else categories,
        )

    def side(name: str) -> Side:
        columns = manifest.columns[name]
        return Side({feature.name: field(feature) for feature in columns.logged}, columns.id_names)

    return Schema(
        side(TARGET),
        side(SOURCE),
        len(manifest.task.labels),
        len(manifest.sources),
        manifest.source_column,
        manifest.source_cut or 0.0,
    )


def new_indexes(earlier: Manifest, data: Prepared, vocabulary: str) -> np.ndarray:
    """For each index of a vocabulary in the `earlier` data, its index now, or −1 if its id has been forgotten."""
    indexes = np.full(earlier.vocabularies[vocabulary].size, -1, np.int32)
    old_indexes = data.earlier_indexes(vocabulary)
    known = np.flatnonzero((old_indexes >= 0) & (old_indexes < len(indexes)))
    indexes[old_indexes[known]] = known
    return indexes


def remapping(earlier: Manifest, data: Prepared) -> Remapping:
    """From the `earlier` data to data that goes on from it. The bins of numbers stay as they were."""
    of_vocabulary = functools.cache(functools.partial(new_indexes, earlier, data))

    def side(name: str) -> dict[str, np.ndarray]:
        return {
            feature.name: of_vocabulary(feature.vocabulary) if feature.vocabulary else np.arange(feature.categories(0))
            for feature in data.manifest.columns[name].logged
        }

    return Remapping(side(TARGET), side(SOURCE))


@dataclasses.dataclass(frozen=True)
class Loaded:
    """The training rows of the target and then of each source, in the order of their records.

    Attributes:
        logs: Weights have a mean of 1, and times count from the start of validation.
        record_numbers: For each domain's rows, their rising numbers among the target's records or all sources'.
        splits: The splits that the target's rows and the sources' are from.
        events: For logs of events alone, all of those. Each has a weight of 1, or of 0.
    """

    data: Prepared
    logs: list[Rows]
    record_numbers: list[np.ndarray]
    splits: tuple[str, ...] = DOMAINS
    events: "Loaded | None" = None

    def weighed_down(self, segments: Sequence[Segment]) -> "Loaded":
        events = self.events.weighed_down(segments) if self.events else None
        return dataclasses.replace(self, logs=weigh_down(self.logs, segments), events=events)

    def for_statistic(self, statistic: Statistic) -> list[Rows]:
        """The logs as it counts them. If it `counts_events`, they lose their weight, and all the events follow them."""
        logs = self.with_cells(statistic.whole_columns)
        if not (self.events and statistic.counts_events):
            return logs
        readers = (dataclasses.replace(rows, weight=np.zeros_like(rows.weight)) for rows in logs)
        return list(map(Rows.concatenate, zip(readers, self.events.with_cells(statistic.whole_columns), strict=True)))

    def without_sources(self, numbers: Sequence[int]) -> "Loaded":
        """With no rows in some sources, which are counted from 0."""
        kept = [slice(0) if domain - 1 in numbers else slice(None) for domain in range(len(self.logs))]
        logs = [rows.take(part) for rows, part in zip(self.logs, kept, strict=True)]
        record_numbers = [records[part] for records, part in zip(self.record_numbers, kept, strict=True)]
        events = self.events.without_sources(numbers) if self.events else None
        return Loaded(self.data, logs, record_numbers, self.splits, events)

    def with_cells(self, names: Sequence[str]) -> list[Rows]:
        """The logs, with these columns whole in `Rows.cells` wherever a domain has them."""
        cells: list[dict[str, Cells]] = [{} for _ in self.logs]
        for name in names:
            for split, domains in zip(self.splits, (range(1), range(1, len(self.logs))), strict=True):
                if domains and self.data.manifest.columns[domain_of(split)].get(name):
                    column = _load_cells(self.data, split, name)
                    for domain in domains:
                        cells[domain][name] = Cells(column.distinct, column.index[self.record_numbers[domain]])
        return [dataclasses.replace(rows, cells=own) for rows, own in zip(self.logs, cells, strict=True)]


def spread(numbers: np.ndarray) -> np.ndarray:
    """From whole numbers to numbers from 0 to 1, which any run of them covers evenly."""
    return numbers * _GOLDEN_RATIO % 1


def load(data: Prepared, with_sources: bool, splits: tuple[str, ...] = DOMAINS) -> Loaded:
    """`splits` are the target's and the source's."""
    loaded = _load(data, splits, with_sources)
    if not data.manifest.has_events:
        return loaded
    events = _load(data, tuple(map(events_of, DOMAINS)), with_sources)
    for rows in events.logs:
        np.sign(rows.weight, out=rows.weight)
    return dataclasses.replace(loaded, events=events)


def _load(data: Prepared, splits: tuple[str, ...], with_sources: bool) -> Loaded:
    target, _ = _load_side(data, splits[0])
    logs = [target]
    record_numbers = [_numbers(len(target))]
    if with_sources:
        rows, source = _load_side(data, splits[1])
        count = len(data.manifest.sources)
        for number in range(count):
            part = source == number if count > 1 else slice(None)
            logs.append(rows.take(part))
            record_numbers.append(_numbers(len(rows))[part])
    return Loaded(data, logs, record_numbers, splits)


def target_sample(data: Prepared, split: str, rows: int) -> Rows:
    """At most so many of the target's training or held-out rows, with all columns of numbers whole."""
    batch = data.sample(split, rows)
    columns = data.manifest.columns[TARGET]
    names = schema(data.manifest).target.categories
    # Held-out rows have padding in the columns that are for training only.
    categories = {name: np.maximum(columns[name].category(columns.read(batch, name)), 0) for name in names}
    index = np.arange(len(batch["weight"]))
    cells = {name: Cells(columns.read(batch, name), index) for name in names if columns[name].is_dense}
    weight = (batch["weight"] / data.manifest.splits[split].mean_weight).astype(np.float32)
    zeros = np.zeros_like(weight)
    return Rows(categories, batch["label"], weight, zeros, zeros, cells)


def _numbers(count: int) -> np.ndarray:
    return np.arange(count, dtype=np.min_scalar_type(count))


def _load_side(data: Prepared, split_name: str) -> tuple[Rows, np.ndarray]:
    """Its rows in the smallest types that hold them, and the number of each one's source."""
    manifest = data.manifest
    side = domain_of(split_name)
    has_event_times = manifest.has_events and bool(manifest.task.time)
    columns = manifest.columns[side]
    split = manifest.splits[split_name]
    stored = data.records(split_name)
    count = sum(stored.shards)
    categories = (schema(manifest).target if side == TARGET else schema(manifest).source).categories
    rows = Rows(
        columns={name: np.empty(count, np.min_scalar_type(size)) for name, size in categories.items()},
        label=np.empty((count, len(split.rates)), np.float16),
        weight=np.empty(count, np.float32),
        position=np.empty(count, np.float16 if manifest.timed else np.float32),
        time=np.zeros(count, np.float64 if has_event_times else np.float32),
    )
    source = np.empty(count, np.uint8)
    start = 0
    for batch in stored:
        part = slice(start, start + len(batch["weight"]))
        start = part.stop
        for name, column in rows.columns.items():
            column[part] = columns[name].category(columns.read(batch, name))
        rows.label[part] = batch["label"]
        rows.weight[part] = batch["weight"] / split.mean_weight
        source[part] = batch["source"]
        if manifest.timed:  # Times give the folds, and the position only draws each row's lag.
            rows.time[part] = batch["time"] - manifest.source_cut
            rows.position[part] = spread(batch["row"] % _ROW_CYCLE)
        else:
            rows.position[part] = batch["position"]
        if has_event_times:  # They order each user's events, those of earlier runs included.
            rows.time[part] = batch["time"]
    return rows, source


def _distinct_rows(cells: np.ndarray) -> Cells:
    """Rows are told apart by a random projection, which is far faster than comparing them whole."""
    projection = np.random.default_rng(0).random(cells.shape[1])
    _, first, index = np.unique(np.einsum("ij,j->i", cells, projection), return_index=True, return_inverse=True)
    return Cells(cells[first], index.astype(np.int32))


def _load_cells(data: Prepared, split: str, name: str) -> Cells:
    """One column of all of a split's records."""
    columns = data.manifest.columns[domain_of(split)]
    shards = [_distinct_rows(columns.read(batch, name)) for batch in data.records(split)]
    if not shards:
        no_cells = np.zeros((0, columns[name].width), np.float32 if columns[name].is_dense else np.int32)
        return Cells(no_cells, np.zeros(0, np.int32))
    merged = _distinct_rows(np.concatenate([shard.distinct for shard in shards]))
    starts = np.cumsum([0, *(len(shard.distinct) for shard in shards)])
    indexes = [merged.index[start + shard.index] for start, shard in zip(starts, shards, strict=False)]
    return Cells(merged.distinct, np.concatenate(indexes))
