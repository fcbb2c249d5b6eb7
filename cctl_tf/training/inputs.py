"""The batches of each round."""

import dataclasses
from collections.abc import Generator, Iterator

import numpy as np
import tensorflow as tf

from cctl_tf.dataset import streaming
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.dataset.records import Batch, Records
from cctl_tf.io import examples
from cctl_tf.models.encodings import EncodingLayout
from cctl_tf.spec import SOURCE, TARGET
from cctl_tf.training.plan import Plan


@dataclasses.dataclass(frozen=True)
class TrainingRows:
    """A model's training rows, with their out-of-fold encodings and with weights whose mean is 1.

    Attributes:
        encoded_prefix: That of the files with the encodings.
    """

    data: Prepared
    layout: EncodingLayout
    encoded_prefix: str

    def records(self, domain: str) -> Records:
        plain, labels = self.data.records(domain), self.layout.layout.labels
        if not self.layout.inputs:
            return plain
        widths = dict(plain.widths) | {"encodings": labels * len(self.layout.inputs), "offset": labels}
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
            return {name: tf.reshape(column, [steps, batch, *column.shape[1:]]) for name, column in rows.items()}

        with examples.blaming(blamed):
            yield from chunks.rebatch(size).take(len(rounds)).map(stack).prefetch(1)

    def batches(self, plan: Plan, seed: int, first: int) -> Generator[dict[str, Batch], None, None]:
        """Each domain's rows, from round `first` on. Pre-training gives target rows no weight, and ends source rows."""
        source_end = (plan.pretraining or plan.rounds) if plan.source_batch else 0
        target = self.rounds(TARGET, plan.steps, plan.target_batch, seed, range(first, plan.rounds))
        source = self.rounds(SOURCE, plan.steps, plan.source_batch, seed + 1, range(first, source_end))
        for number, batch in enumerate(target, first):
            if number < plan.pretraining:
                batch = batch | {"weight": tf.zeros_like(batch["weight"])}
            yield {TARGET: batch} | ({SOURCE: next(source)} if number < source_end else {})
