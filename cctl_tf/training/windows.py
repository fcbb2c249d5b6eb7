"""Training on a stream, a window of rows at a time.

A window's rows read the counts of all earlier windows, and out of fold those of their own. Then they are added to the
counts, and the next rounds train on them. So no row sees its own label.
"""

import dataclasses
import itertools
from collections.abc import Iterator

import tensorflow as tf

from cctl_tf.dataset import records, stream_repeats, streaming
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.dataset.records import Batch, Records
from cctl_tf.dataset.shuffling import Part
from cctl_tf.models.layout import Layout
from cctl_tf.models.statistics import ENCODINGS, Statistics, encodings_of
from cctl_tf.spec import DOMAINS, SOURCE, TARGET
from cctl_tf.statistics import screening
from cctl_tf.statistics.encodings.statistic import pairs_name
from cctl_tf.storage.checkpoints import StreamPosition
from cctl_tf.training import warm_start
from cctl_tf.training.counting_on import load_rows
from cctl_tf.training.inputs import encoded_parts, trained_shards
from cctl_tf.training.job import Job
from cctl_tf.training.plan import Plan
from cctl_tf.training.statistics import count

_LEAST_POOL_ROWS = 2**18  # A window with fewer rows is topped up from earlier ones, so that it is not overfitted.


class _Window(Prepared):
    """The run's data, with one window's records as its training rows."""

    def __init__(self, data: Prepared, prefix: str, shards: dict[str, list[int]]) -> None:
        splits = data.manifest.splits
        window_splits = {
            name: dataclasses.replace(splits[name], rows=sum(rows), shards=rows) for name, rows in shards.items()
        }
        super().__init__(data.folder, dataclasses.replace(data.manifest, splits=splits | window_splits, streams={}))
        self.prefix = prefix

    def records(self, split: str) -> Records:
        stored = super().records(split)
        return dataclasses.replace(stored, prefix=f"{self.prefix}-{split}") if split in DOMAINS else stored


class Windows:
    """Reads and counts a job's streams. What it has done is stored beside the checkpoints."""

    def __init__(self, job: Job, layout: Layout, plan: Plan) -> None:
        self._job = job
        self._layout = layout
        self._plan = plan
        self._domains = DOMAINS if job.settings.uses_source else (TARGET,)
        self._open: dict[str, list[Iterator[Batch]]] = {}

    def count_through(self, window: int) -> None:
        """Counts every window up to and including this one, except those that have been counted."""
        position = self._job.checkpoints.stream_position()
        while position.window < window:
            self._count_next(position)
            position = self._job.checkpoints.stream_position()

    def _count_next(self, position: StreamPosition) -> None:
        """Writes the next window's records, adds them to the statistics, and stores the new position."""
        checkpoints = self._job.checkpoints
        number = position.window + 1
        prefix = f"{checkpoints.encoded_prefix}-{number}"
        shards = {domain: self._write(domain, number, f"{prefix}-{domain}") for domain in self._domains}
        data = _Window(self._job.data, prefix, shards)
        trained = trained_shards(data, self._plan, self._layout.architecture)
        loaded = load_rows(data, self._job.settings)
        loaded = dataclasses.replace(loaded, logs=screening.weigh_down(loaded.logs, checkpoints.distrusted()))
        statistics = count(self._job, self._counted_before(number), loaded, trained, f"{prefix}-encoded").statistics
        pool = {
            domain: self._pool(domain, position.pool.get(domain, []), new)
            for domain, new in encoded_parts(data, self._layout, f"{prefix}-encoded", trained).items()
        }
        checkpoints.save_window(StreamPosition(number, pool), statistics)

    def _counted_before(self, window: int) -> Statistics:
        """What a window goes on from. The first drops the counts of the sample, but keeps its priors and its pairs."""
        job = self._job
        if window:
            statistics = job.checkpoints.load_statistics(self._layout)
        elif job.earlier:
            statistics = warm_start.carried_statistics(job.earlier, job.data)
        else:
            statistics = self._layout.statistics
        stored = job.checkpoints.statistics(self._layout)
        pairs = {number: stored.array(pairs_name(number), tf.int64) for number in self._layout.encodings.crosses}
        encodings = dataclasses.replace(encodings_of(statistics), priors=self._layout.encodings.priors)
        return statistics | {ENCODINGS: encodings.with_pairs(pairs)}

    def _write(self, domain: str, window: int, prefix: str) -> list[int]:
        """Writes a window's share of each of a domain's streams as records, and returns the rows in each shard."""
        data = self._job.data
        windows = self._plan.windows
        streams = streaming.of_domain(data.manifest, domain)
        starts = [self._first_chunk(stream.rows, window) for stream in streams]
        stops = [self._first_chunk(stream.rows, window + 1) for stream in streams]
        if domain not in self._open:
            self._open[domain] = [
                stream_repeats.sound_chunks(data, domain, stream, first, is_windowed=windows > 1)
                for stream, first in zip(streams, starts, strict=True)
            ]
        # A stream's length is only an estimate, so the last window takes all that is left.
        batches = itertools.chain.from_iterable(
            itertools.islice(chunks, None if window + 1 == windows else stop - first)
            for chunks, first, stop in zip(self._open[domain], starts, stops, strict=True)
        )
        labels = len(data.manifest.task.labels)
        return records.write(prefix, batches, data.training_rows(domain) // windows, labels).shards

    def _first_chunk(self, stream_rows: int, window: int) -> int:
        """The chunk at which a window starts: ⌈the stream's chunks × window ÷ windows⌉, in whole numbers."""
        return -(-stream_rows * window // (self._plan.windows * streaming.CHUNK_ROWS))

    def _pool(self, domain: str, older: list[Part], new: list[Part]) -> list[Part]:
        """The shards to train on: the new ones, and where those are few the latest before them."""
        batch = self._plan.source_batch if domain == SOURCE else self._plan.target_batch
        lacking = max(self._plan.steps * batch, _LEAST_POOL_ROWS) - sum(part.rows for part in new)
        if domain == TARGET and self._plan.pretraining:  # Their turn comes after the last window.
            return older + new
        for part in reversed(older):
            if lacking > 0:
                new = [part, *new]
                lacking -= part.rows
        return new
