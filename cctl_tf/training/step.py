"""The train step that every method shares."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from cctl_tf.dataset.records import Batch
from cctl_tf.layers import tables
from cctl_tf.spec import TARGET
from cctl_tf.training.optimizers import RowGradients
from cctl_tf.training.strategies import Devices
from cctl_tf.transfer import Figures, Method

_LEAST_MICROBATCH_ROWS = 512


class Gradients(NamedTuple):
    """One learner's: for each dense weight a tensor of its shape, and for the table one entry for each lookup."""

    dense: list[tf.Tensor]
    sparse: RowGradients

    @classmethod
    def total(cls, parts: Sequence["Gradients"]) -> "Gradients":
        dense, sparse = zip(*parts, strict=True)
        return cls(
            tf.nest.map_structure(lambda *values: tf.add_n(values), *dense),
            tf.nest.map_structure(lambda *values: tf.concat(values, axis=0), *sparse),
        )


class Step:
    """One step of a method's learners on a target batch and, if there is one, a source batch.

    Args:
        microbatches: The most parts that a large batch is cut into, for cores to work on side by side.
        sizes: Each domain's rows in a step over all replicas, if there are several.
    """

    def __init__(
        self, method: Method, xla: bool = False, microbatches: int = 1, sizes: Mapping[str, int] | None = None
    ) -> None:
        self._method, self._microbatches, self._sizes = method, microbatches, sizes or {}
        compiled: Callable[..., Any] = tf.function(jit_compile=True, autograph=False) if xla else lambda f: f
        # Replicas exchange gradients between these two.
        self._gradients, self._apply = compiled(self.gradients), compiled(self.apply)

    def __call__(self, batches: Mapping[str, Batch], epoch: tf.Tensor) -> tuple[Figures, tf.Tensor]:
        """Runs on each replica, given its worker's columns of [batch, ...] and the number of the epoch, from 1.

        Returns scalar figures and, if there are several learners, the rows of the first one's table that changed, [n].
        """
        replica = tf.distribute.get_replica_context()
        count = replica.num_replicas_in_sync
        if count == 1:
            figures, gradients = self._in_microbatches(batches)
            return figures, self._apply(gradients, epoch)

        def own_part(column: tf.Tensor, rows: int) -> tf.Tensor:
            """A worker holds the rows of all replicas, or of its own."""
            parts = tf.reshape(column, [column.shape[0] // rows, rows, *column.shape[1:]])
            return tf.gather(parts, replica.replica_id_in_sync_group % parts.shape[0])

        own = {
            domain: {name: own_part(column, self._sizes[domain] // count) for name, column in batch.items()}
            for domain, batch in batches.items()
        }
        figures, gradients = self._gradients(own)
        figures, dense = replica.all_reduce("SUM", (figures, [found.dense for found in gradients]))
        packed = replica.all_gather([found.sparse.pack() for found in gradients], axis=0)
        gradients = [Gradients(*pair) for pair in zip(dense, map(RowGradients.unpack, packed), strict=True)]
        figures = Figures(*(figure / count for figure in figures))
        is_shared = not tables.is_mirrored(self._method.learners[0].sparse.slots)
        if is_shared and tf.get_static_value(replica.replica_id_in_sync_group) != 0:  # The first applies it for all.
            return figures, tf.zeros([0], tf.int32)
        return figures, self._apply(gradients, epoch)

    def _in_microbatches(self, batches: Mapping[str, Batch]) -> tuple[Figures, list[Gradients]]:
        """As `gradients`, which each part of [batch ÷ parts, ...] goes through."""
        sizes = [batch["label"].shape[0] for batch in batches.values()]
        most = min(self._microbatches, sum(sizes) // _LEAST_MICROBATCH_ROWS)
        count = max((count for count in range(1, most + 1) if math.gcd(*sizes) % count == 0), default=1)
        if count == 1:
            return self._gradients(batches)
        columns = [tf.split(column, count) for column in tf.nest.flatten(batches)]
        parts = [self._gradients(tf.nest.pack_sequence_as(batches, part)) for part in zip(*columns, strict=True)]
        figures, gradients = zip(*parts, strict=True)
        mean = tf.nest.map_structure(lambda *values: tf.add_n(values) / count, *figures)
        return mean, [Gradients.total(found) for found in zip(*gradients, strict=True)]

    def gradients(self, batches: Mapping[str, Batch]) -> tuple[Figures, list[Gradients]]:
        """From columns of [batch, ...] to scalar figures and each learner's gradients."""
        with tf.GradientTape() as tape:
            losses, figures = self._method.losses(tape, batches)
            total = tf.add_n([loss.value for loss in losses])  # Learners share no weight.
        learners = self._method.learners
        wanted = [(learner.adam.weights, loss.embedded) for learner, loss in zip(learners, losses, strict=True)]
        found = []
        for learner, loss, (dense, looked_up) in zip(learners, losses, tape.gradient(total, wanted), strict=True):
            dense = [tf.zeros(w.shape) if g is None else g for w, g in zip(learner.adam.weights, dense, strict=True)]
            sparse = RowGradients.of(loss.lookups, looked_up, loss.occurrences, learner.ranker.embeddings.size)
            found.append(Gradients(list(map(tf.convert_to_tensor, dense)), sparse))
        return figures, found

    def apply(self, gradients: list[Gradients], epoch: tf.Tensor) -> tf.Tensor:
        """Returns the rows that a sync must visit, [n]. The first learner sees every row that the others do."""
        touched = []
        for learner, found in zip(self._method.learners, gradients, strict=True):
            learner.adam.apply(found.dense, self._method.context.settings.optimizer.dense_rate)
            touched.append(learner.sparse.apply(found.sparse, epoch))
        return touched[0] if len(touched) > 1 else touched[0][:0]


def make_steps(step: Step, devices: Devices) -> Callable[..., Any]:
    """A tf.function that takes a step for each batch of [k, batch, ...]. Its figures are [k]."""

    @tf.function(autograph=False)
    def steps(batches: Mapping[str, Batch], epoch: tf.Tensor) -> tuple[Figures, tf.Tensor]:
        count = batches[TARGET]["label"].shape[0]

        def one(place: tf.Tensor, figures: tf.TensorArray, touched: tf.TensorArray) -> tuple[Any, ...]:
            found, rows = devices.run(
                step, tf.nest.map_structure(lambda column: tf.gather(column, place), batches), epoch
            )
            return place + 1, figures.write(place, tf.stack(found)), touched.write(place, rows)

        arrays = (
            tf.TensorArray(tf.float32, count),
            tf.TensorArray(tf.int32, count, infer_shape=False, element_shape=[None]),
        )
        _, figures, touched = tf.while_loop(lambda place, *_: place < count, one, (0, *arrays), parallel_iterations=1)
        return Figures(*tf.unstack(figures.stack(), axis=1)), touched.concat()

    return steps
