"""The batches of each round."""

import dataclasses
from collections.abc import Generator, Iterator

import numpy as np
import tensorflow as tf

from cctl_tf.dataset import streaming
from cctl_tf.dataset.manifest import Manifest
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.dataset.records import Batch, Records
from cctl_tf.errors import UserError, nearest
from cctl_tf.io import examples
from cctl_tf.models.architecture import Architecture
from cctl_tf.models.encodings import EncodingLayout
from cctl_tf.settings import Settings
from cctl_tf.spec import SOURCE, TARGET, parse_names
from cctl_tf.training.plan import Plan

_ENOUGH_SOURCE_ROWS = 250_000


def left_out(manifest: Manifest, settings: Settings) -> list[int]:
    """The numbers of the sources in `Transfer.without`."""
    names, unwanted = manifest.source_names.names, parse_names(settings.transfer.without)
    for name in set(unwanted) - set(names):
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
    shards = {domain: data.manifest.splits[domain].shards for domain in needed}
    return {
        d: shards[d][: int(np.searchsorted(np.cumsum(shards[d]), rows)) + 1] if rows else []
        for d, rows in needed.items()
    }


@dataclasses.dataclass(frozen=True)
class TrainingRows:
    """A model's training rows, with their out-of-fold encodings and with weights whose mean is 1.

    Attributes:
        encoded_prefix: That of the files with the encodings.
        shards: From `trained_shards`.
        left_out: The numbers of the sources whose rows get no weight.
    """

    data: Prepared
    layout: EncodingLayout
    encoded_prefix: str
    shards: dict[str, list[int]]
    left_out: list[int]

    def records(self, domain: str) -> Records:
        plain = dataclasses.replace(self.data.records(domain), shards=self.shards[domain])
        if not self.layout.width:
            return plain
        widths = dict(plain.widths) | {"encodings": self.layout.width, "offset": self.layout.layout.labels}
        return dataclasses.replace(plain, widths=widths, added=f"{self.encoded_prefix}-{domain}")

    def rounds(self, domain: str, steps: int, batch: int, seed: int, rounds: range) -> Iterator[Batch]:
        """Shuffled rows for each of the `rounds`, as tensors of [steps, batch, ...]."""
        manifest, size = self.data.manifest, steps * batch
        if domain in manifest.streams:
            chunks = streaming.shuffled(manifest, domain, self.data.encoder(domain), seed, rounds.start * size)
            blamed = manifest.origin.logs[domain]
        else:
            chunks = self.records(domain).shuffled(seed, rounds.start * size, len(rounds) * size)
            blamed = f"{self.data.path(domain)}-*.tfrecord"

        @tf.autograph.experimental.do_not_convert
        def stack(rows: Batch) -> Batch:
            rows = rows | {"weight": rows["weight"] / np.float32(manifest.splits[domain].mean_weight)}
            for number in self.left_out if domain == SOURCE else ():
                rows["weight"] *= tf.cast(rows["source"] != number, tf.float32)
            return {name: tf.reshape(column, [steps, batch, *column.shape[1:]]) for name, column in rows.items()}

        options = tf.data.Options()
        options.autotune.enabled = False  # Closing an iterator waits for its thread, which naps for seconds.
        options.experimental_optimization.apply_default_optimizations = False
        with examples.blaming(blamed):
            yield from chunks.rebatch(size).take(len(rounds)).map(stack).prefetch(1).with_options(options)

    def batches(self, plan: Plan, seed: int, first: int) -> Generator[dict[str, Batch], None, None]:
        """Each domain's rows, from round `first` on. Pre-training gives target rows no weight, and ends source rows."""
        source_end = (plan.pretraining or plan.rounds) if plan.source_batch else 0
        target = self.rounds(TARGET, plan.steps, plan.target_batch, seed, range(first, plan.rounds))
        source = self.rounds(SOURCE, plan.steps, plan.source_batch, seed + 1, range(first, source_end))
        for number, batch in enumerate(target, first):
            if number < plan.pretraining:
                batch = batch | {"weight": tf.zeros_like(batch["weight"])}
            yield {TARGET: batch} | ({SOURCE: next(source)} if number < source_end else {})
