"""Counting prepared data into statistics: all in this process, or with partitions as tasks on groups of them."""

import abc
import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from cctl_tf.dataset import training_rows
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.dataset.training_rows import Loaded
from cctl_tf.settings import Settings, to_dict
from cctl_tf.spec import DOMAINS, SOURCE, TARGET, events_of
from cctl_tf.statistics import Folds, Rows, Statistic
from cctl_tf.statistics.arrays import evenly
from cctl_tf.statistics.folds import OutOfFold
from cctl_tf.statistics.partitions import OUT_OF_FOLD, InMemory, Part, Partitions
from cctl_tf.statistics.schema import TARGET_DOMAIN
from cctl_tf.statistics.screening import Segment
from cctl_tf.tasks import stash, work
from cctl_tf.tasks.work import Work
from cctl_tf.training.handover import Fitted, Handover
from cctl_tf.training.inputs import left_out

TIME_SAMPLE = 200_000  # Enough for the quantiles that part the folds
# Of a sample: about what collaborative filtering fits its item model to, and more than any decision needs.
SAMPLE_ROWS = 8_000_000
_Result = TypeVar("_Result")
Shards = Mapping[str, list[int]]  # For the target and the source, the rows in each record file that training reads


def load_rows(data: Prepared, settings: Settings, splits: tuple[str, ...] = DOMAINS) -> Loaded:
    """The target's rows, and those of each source if the model uses any. A source that is left out has none."""
    loaded = training_rows.load(data, settings.uses_source, splits)
    return loaded.without_sources(left_out(data.manifest, settings)) if settings.uses_source else loaded


def time_samples(logs: Sequence[Rows], rows: int = TIME_SAMPLE) -> list[np.ndarray]:
    """Of each domain, which is empty for one that has no rows."""
    return [own.time[evenly(len(own), rows)] for own in logs]


def own_shards(loaded: Loaded, shards: Shards, side: str) -> dict[int, int]:
    """The number and the rows of each of a side's trained record files that some loaded rows come from."""
    numbers = loaded.data.records(side).numbers
    trained = shards.get(side, [])
    return {number: trained[number] for number in numbers if number < len(trained)}


def _readers(loaded: Loaded, shards: Shards) -> list[int]:
    """How many of each domain's rows, from the first, training reads."""
    sides = [TARGET, *[SOURCE] * (len(loaded.logs) - 1)]
    return [
        int(np.searchsorted(numbers, sum(own_shards(loaded, shards, side).values())))
        for side, numbers in zip(sides, loaded.record_numbers, strict=True)
    ]


class Counter(abc.ABC):
    """Gives functions a model's training rows.

    Attributes:
        rows: The number in each domain.
        times: A sample of the times of each domain that has rows.
    """

    rows: list[int]
    times: list[np.ndarray]

    @abc.abstractmethod
    def on_sample(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        """Returns `function(loaded, *arguments)` for rows enough to decide on."""

    @abc.abstractmethod
    def apply(
        self,
        name: str,
        function: Callable[[Partitions], _Result],
        statistic: Statistic,
        segments: Sequence[Segment],
        shards: Shards,
    ) -> _Result:
        """Returns what a function makes of the rows as a statistic counts them. Out-of-fold values go under `name`."""

    def fit(
        self, name: str, statistic: Statistic, folds: Folds, segments: Sequence[Segment], shards: Shards
    ) -> Statistic:
        """Returns a statistic with all rows counted. Its out-of-fold values go under `name`."""
        return self.apply(name, functools.partial(statistic.fit_partitions, folds=folds), statistic, segments, shards)

    @abc.abstractmethod
    def map_outputs(
        self, function: Callable[..., _Result], names: Sequence[str], shards: Shards, *arguments: Any
    ) -> list[_Result]:
        """For each part that has readers, `function(loaded, their values under each name, such parts, *arguments)`."""


class InMemoryCounter(Counter):
    """Has all the rows in this process. `gives_to` and `takes_from` are those of a `Job`."""

    def __init__(
        self, data: Prepared, settings: Settings, gives_to: Handover | None, takes_from: Handover | None
    ) -> None:
        self._gives_to = gives_to
        self._takes_from = takes_from
        self._loaded = load_rows(data, settings)
        self.rows = list(map(len, self._loaded.logs))
        self.times = [times for times in time_samples(self._loaded.logs) if len(times)]
        self._outputs: dict[str, list[OutOfFold]] = {}  # Of each domain, under each name

    def on_sample(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        return function(self._loaded, *arguments)

    def apply(
        self,
        name: str,
        function: Callable[[Partitions], _Result],
        statistic: Statistic,
        segments: Sequence[Segment],
        shards: Shards,
    ) -> _Result:
        logs = self._loaded.weighed_down(segments).for_statistic(statistic)
        partitions = InMemory(logs, _readers(self._loaded, shards))
        result = function(partitions)
        if partitions.has_readers:
            self._outputs[name] = partitions.kept(OUT_OF_FOLD)
        return result

    def fit(
        self, name: str, statistic: Statistic, folds: Folds, segments: Sequence[Segment], shards: Shards
    ) -> Statistic:
        if self._takes_from and (taken := self._takes_from.take(statistic, folds, sum(shards[TARGET]))):
            self._outputs[name] = [taken.values]
            return taken.end
        end = super().fit(name, statistic, folds, segments, shards)
        if self._gives_to:
            self._gives_to.give(Fitted(statistic, end, self._outputs[name][TARGET_DOMAIN]), folds)
        return end

    def map_outputs(
        self, function: Callable[..., _Result], names: Sequence[str], shards: Shards, *arguments: Any
    ) -> list[_Result]:
        return [function(self._loaded, [self._outputs.pop(name) for name in names], 1, *arguments)]


@dataclasses.dataclass(frozen=True)
class _View:
    """How one statistic sees the rows, and the name under which its tasks keep things."""

    name: str
    statistic: Statistic
    segments: Sequence[Segment]


class _StoredPart(Part):
    """A part whose rows, and all that it keeps, are files in the work folder."""

    def __init__(
        self, shared: Work, number: int, view: _View, first: Sequence[int], loaded: Callable[[], Loaded]
    ) -> None:
        self.work = shared
        self.number = number
        self.view = view
        self.first = first
        self.loaded = loaded

    @functools.cached_property
    def logs(self) -> Sequence[Rows]:
        return self.loaded().weighed_down(self.view.segments).for_statistic(self.view.statistic)

    def keep(self, name: str, value: Any) -> None:
        stash.save(_kept_path(self.work, self.number, self.view.name, name), value)

    def kept(self, name: str, is_last_use: bool = False) -> Any:
        return stash.load(_kept_path(self.work, self.number, self.view.name, name))

    def share(self, value: _Result) -> Callable[[], _Result]:
        path = self.work.new_path()
        stash.save(path, value)
        return functools.partial(stash.load, path)


def _kept_path(shared: Work, part: int, view: str, name: str) -> str:
    return shared.path(os.path.join(f"part-{part}", f"{view}-{name}"))


def _rows_path(shared: Work, part: int) -> str:
    return _kept_path(shared, part, "all", "rows")


def _partition_rows(data: Prepared, domains: Sequence[str]) -> np.ndarray:
    """The rows that each partition has in some domains."""
    manifest = data.manifest
    rows = np.zeros(manifest.partitions)
    for name in (name for domain in domains for name in (domain, events_of(domain)) if name in manifest.splits):
        rows += np.bincount(manifest.splits[name].partitions, manifest.splits[name].shards, manifest.partitions)
    return rows


def _sample(data: Prepared, domains: Sequence[str]) -> range:
    """The first partitions, which have up to SAMPLE_ROWS in some domains."""
    return range(max(int(np.searchsorted(np.cumsum(_partition_rows(data, domains)), SAMPLE_ROWS, side="right")), 1))


class PartitionedCounter(Counter):
    """Has tasks load groups of partitions, each as one part. A driver that is started again skips each done step."""

    def __init__(self, data: Prepared, settings: Settings, shared: Work) -> None:
        self.data = data
        self.settings = settings
        self.work = shared
        partition_rows = _partition_rows(data, DOMAINS if settings.uses_source else [TARGET])
        part_rows = settings.schedule.window_rows or settings.preparation.partition_rows
        count = min(max(int(partition_rows.sum() // part_rows), 1), len(partition_rows))
        groups = np.array_split(np.arange(len(partition_rows)), count)
        self.parts = {number: group.tolist() for number, group in enumerate(groups)}
        arguments = shared, data, settings, -(-TIME_SAMPLE // count)
        loaded = shared.map_once("rows", "load rows", _load_part, list(self.parts.items()), *arguments)
        self.rows = np.sum([rows for rows, _ in loaded], axis=0).tolist()
        by_domain = map(np.concatenate, zip(*(times for _, times in loaded), strict=True))
        self.times = [times for times in by_domain if len(times)]
        self._samples = 0
        self._readers: dict[int, list[int]] = {}

    def on_sample(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        """A small target comes whole, though the sources have only some of its users."""
        self._samples += 1
        sample = self.data.subset({domain: _sample(self.data, [domain]) for domain in DOMAINS})
        title = work.title_of(function)
        name = f"sample-{self._samples}"
        return self.work.map_once(name, title, _on_loaded, [sample], self.settings, function, arguments)[0]

    def readers(self, shards: Shards) -> dict[int, list[int]]:
        """`Part.first` of each part."""
        if not shards:
            return {part: [0] * len(self.rows) for part in self.parts}
        if not self._readers:
            counts = self.work.map("find the trained rows", _count_readers, list(self.parts), self.work, shards)
            self._readers = dict(zip(self.parts, counts, strict=True))
        return self._readers

    def apply(
        self,
        name: str,
        function: Callable[[Partitions], _Result],
        statistic: Statistic,
        segments: Sequence[Segment],
        shards: Shards,
    ) -> _Result:
        view = _View(name, statistic.with_arrays({}), segments)
        return self.work.once(name, lambda: function(_StoredPartitions(self, view, self.readers(shards))))

    def map_outputs(
        self, function: Callable[..., _Result], names: Sequence[str], shards: Shards, *arguments: Any
    ) -> list[_Result]:
        parts = [part for part, first in self.readers(shards).items() if any(first)]
        shared = self.work, names, len(parts), function, arguments
        return list(self.work.map("write out-of-fold values", _with_outputs, parts, *shared))


class _StoredPartitions(Partitions):
    def __init__(self, counter: PartitionedCounter, view: _View, readers: Mapping[int, list[int]]) -> None:
        self._counter = counter
        self._view = view
        self._readers = readers
        self._title = f"count {type(view.statistic).__name__}"
        self.count = len(readers)
        self.rows = counter.rows
        self.has_readers = any(map(any, readers.values()))

    def map(self, task: Callable[..., _Result], *arguments: Any, readers_only: bool = False) -> Iterator[_Result]:
        parts = [(part, first) for part, first in self._readers.items() if any(first) or not readers_only]
        return self._counter.work.map(self._title, _on_part, parts, self._counter.work, self._view, task, arguments)

    def on_sample(self, task: Callable[..., _Result], *arguments: Any, with_sources: bool = True) -> _Result:
        counter = self._counter
        with_sources = with_sources and counter.settings.uses_source
        partitions = _sample(counter.data, DOMAINS if with_sources else [TARGET])
        sample = counter.data.subset({TARGET: partitions, SOURCE: partitions if with_sources else range(0)})
        loaded = functools.partial(load_rows, sample, counter.settings)
        return self.run(_on_sample, counter.work, self._view, len(self.rows), loaded, task, arguments)

    def run(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        (result,) = self._counter.work.map(self._title, _call, [function], arguments)
        return result


@contextlib.contextmanager
def counting(
    data: Prepared,
    settings: Settings,
    folder: str,
    gives_to: Handover | None = None,
    takes_from: Handover | None = None,
) -> Iterator[Counter]:
    """Yields the counter of a model's rows. Tasks work in `folder` until the block ends."""
    if data.manifest.partitions == 1:
        yield InMemoryCounter(data, settings, gives_to, takes_from)
        return
    shaping = dataclasses.replace(settings, schedule=dataclasses.replace(settings.schedule, checkpoint_seconds=0))
    with work.working_in(folder, [data.manifest.origin.identity, to_dict(shaping)]) as shared:
        yield PartitionedCounter(data, settings, shared)


# The tasks


def _load_part(
    part: tuple[int, list[int]], shared: Work, data: Prepared, settings: Settings, times: int
) -> tuple[list[int], list[np.ndarray]]:
    """Stores a part's rows as arrays. Returns their number in each domain, and a sample of their times."""
    number, partitions = part
    loaded = load_rows(data.subset(dict.fromkeys(DOMAINS, partitions)), settings)
    path = _rows_path(shared, number)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    stash.save(path, loaded)
    return list(map(len, loaded.logs)), time_samples(loaded.logs, times)


def _on_loaded(data: Prepared, settings: Settings, function: Callable[..., _Result], arguments: tuple) -> _Result:
    return function(load_rows(data, settings), *arguments)


def _count_readers(part: int, shared: Work, shards: Shards) -> list[int]:
    return _readers(stash.load(_rows_path(shared, part)), shards)


def _on_part(
    part: tuple[int, list[int]], shared: Work, view: _View, task: Callable[..., _Result], arguments: tuple
) -> _Result:
    number, first = part
    loaded = functools.partial(stash.load, _rows_path(shared, number))
    return task(_StoredPart(shared, number, view, first, loaded), *arguments)


def _on_sample(
    shared: Work,
    view: _View,
    domains: int,
    loaded: Callable[[], Loaded],
    task: Callable[..., _Result],
    arguments: tuple,
) -> _Result:
    return task(_StoredPart(shared, 0, view, [0] * domains, loaded), *arguments)


def _call(function: Callable[..., _Result], arguments: tuple) -> _Result:
    return function(*arguments)


def _with_outputs(
    part: int, shared: Work, names: Sequence[str], parts: int, function: Callable[..., _Result], arguments: tuple
) -> _Result:
    outputs = [stash.load(_kept_path(shared, part, name, OUT_OF_FOLD)) for name in names]
    return function(stash.load(_rows_path(shared, part)), outputs, parts, *arguments)
