"""The batches of each round."""

import dataclasses
from collections.abc import Generator, Iterator

import numpy as np
import tensorflow as tf

from cctl_tf.dataset import shuffling
from cctl_tf.dataset.manifest import Manifest
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.dataset.records import Batch
from cctl_tf.dataset.shuffling import Part
from cctl_tf.errors import UserError, nearest
from cctl_tf.io import examples
from cctl_tf.models.architecture import Architecture
from cctl_tf.models.layout import Layout
from cctl_tf.settings import Settings
from cctl_tf.spec import SOURCE, TARGET, parse_names
from cctl_tf.training.plan import Plan

# With no id embeddings to learn, source rows train only the few dense weights, for which a sample is enough.
_ENOUGH_SOURCE_ROWS = 120_000


def left_out(manifest: Manifest, settings: Settings) -> list[int]:
    """The numbers of the sources in `Transfer.without`."""
    names = manifest.source_names.names
    unwanted = parse_names(settings.transfer.without)
    unknown = set(unwanted) - set(names)
    if unknown:
        name = next(iter(unknown))
        raise UserError(f"Transfer.without names {name!r}, which is no source; {nearest(name, names)}")
    return [names.index(name) for name in unwanted]


def trained_shards(data: Prepared, plan: Plan, architecture: Architecture) -> dict[str, list[int]]:
    """The rows in each of the record files that training reads.

    Target encodings count every row. Where no id needs its own rows to learn from, an even sample trains the rest.
    """
    steps = plan.rounds * plan.steps
    needed = {TARGET: steps * plan.target_batch, SOURCE: steps * plan.source_batch}
    if not architecture.learns_ids:
        needed[SOURCE] = min(needed[SOURCE], max(_ENOUGH_SOURCE_ROWS, needed[TARGET]))
    return {domain: _first_shards(data.manifest.splits[domain].shards, rows) for domain, rows in needed.items()}


def _first_shards(shards: list[int], rows: int) -> list[int]:
    """The sizes of the fewest leading shards that together hold `rows`, or of all if they hold fewer."""
    if not rows:
        return []
    last = int(np.searchsorted(np.cumsum(shards), rows))
    return shards[: last + 1]


def encoded_parts(data: Prepared, layout: Layout, prefix: str, shards: dict[str, list[int]]) -> dict[str, list[Part]]:
    """Each domain's `trained_shards`, with the files at `prefix` that hold their out-of-fold encodings."""
    return {
        domain: shuffling.parts_of(
            dataclasses.replace(
                data.records(domain), shards=rows, added=f"{prefix}-{domain}" if layout.statistics_width else ""
            )
        )
        for domain, rows in shards.items()
    }


@dataclasses.dataclass(frozen=True)
class TrainingRows:
    """A model's training rows, with their out-of-fold encodings and with weights whose mean is 1.

    Attributes:
        parts: From `encoded_parts`.
        left_out: The numbers of the sources whose rows get no weight.
        worker, workers: Which of how many this process is.
    """

    data: Prepared
    layout: Layout
    parts: dict[str, list[Part]]
    left_out: list[int]
    worker: int = 0
    workers: int = 1

    def widths(self, domain: str) -> dict[str, int]:
        return self.data.manifest.widths(domain) | {
            "encodings": self.layout.statistics_width,
            "offset": self.layout.labels,
        }

    def rounds(self, domain: str, steps: int, batch: int, seed: int, rounds: range) -> Iterator[Batch]:
        """Shuffled rows for each of the `rounds`, as tensors of [steps, batch, ...].

        Where there are shards enough, a worker reads only its share of them, and gets batches of `batch ÷ workers`.
        """
        manifest = self.data.manifest
        parts = self.parts[domain]
        if len(parts) >= self.workers:
            parts = shuffling.share(parts, self.worker, self.workers)
            batch //= self.workers
        size = steps * batch
        chunks = shuffling.shuffled(parts, self.widths(domain), seed, rounds.start * size, len(rounds) * size)

        @tf.autograph.experimental.do_not_convert
        def stack(rows: Batch) -> Batch:
            rows = rows | {"weight": rows["weight"] / np.float32(manifest.splits[domain].mean_weight)}
            if domain == SOURCE:
                for number in self.left_out:
                    rows["weight"] *= tf.cast(rows["source"] != number, tf.float32)
            return {name: tf.reshape(column, [steps, batch, *column.shape[1:]]) for name, column in rows.items()}

        with examples.blaming(f"{self.data.path(domain)}-*.tfrecord"):
            batches = chunks.rebatch(size).take(len(rounds)).map(stack).prefetch(1)
            yield from batches.with_options(examples.plain_options())

    def batches(self, plan: Plan, seed: int, done: int = 0) -> Generator[dict[str, Batch], None, None]:
        """Yields each domain's batches for each round, skipping the first `done` rounds.

        While a model is pre-trained, target rows get no weight. After pre-training there are no more source rows.
        """
        source_stop = (plan.pretraining or plan.rounds) if plan.source_batch else 0
        target = self.rounds(TARGET, plan.steps, plan.target_batch, seed, range(done, plan.rounds))
        source = self.rounds(SOURCE, plan.steps, plan.source_batch, seed + 1, range(done, source_stop))
        for number, batch in enumerate(target, done):
            if number < plan.pretraining:
                batch = batch | {"weight": tf.zeros_like(batch["weight"])}
            yield {TARGET: batch} | ({SOURCE: next(source)} if number < source_stop else {})
