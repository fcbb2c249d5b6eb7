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

_LEAST_MICROBATCH_ROWS = 512  # With fewer rows, the fixed cost of each op outweighs what another core saves.


class Gradients(NamedTuple):
    """One learner's gradients: a tensor for each dense weight, and an entry for each lookup in the embedding table."""

    dense: list[tf.Tensor]
    sparse: RowGradients

    @classmethod
    def total(cls, parts: Sequence["Gradients"]) -> "Gradients":
        """Adds up the gradients of a batch's parts: dense ones are summed, and lookups are concatenated."""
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
        self._method = method
        self._microbatches = microbatches
        self._sizes = sizes or {}
        compiled: Callable[..., Any] = tf.function(jit_compile=True, autograph=False) if xla else lambda f: f
        # These two are compiled apart, because replicas exchange gradients between them.
        self._gradients = compiled(self.gradients)
        self._apply = compiled(self.apply)

    def __call__(self, batches: Mapping[str, Batch], epoch: tf.Tensor) -> tuple[Figures, tf.Tensor]:
        """Runs on each replica, given its worker's columns of [batch, ...] and the number of the epoch, from 1.

        Returns scalar figures and, if there are several learners, the rows of the first one's table that changed, [n].
        """
        replica = tf.distribute.get_replica_context()
        if replica.num_replicas_in_sync == 1:
            figures, gradients = self._in_microbatches(batches)
            return figures, self._apply(gradients, epoch)

        figures, gradients = self._gradients(self._replica_batches(batches, replica))
        figures, gradients = _exchange(figures, gradients, replica)
        table_is_shared = not tables.is_mirrored(self._method.learners[0].sparse.slots)
        if table_is_shared and tf.get_static_value(replica.replica_id_in_sync_group) != 0:
            return figures, tf.zeros([0], tf.int32)  # The first replica applies the update for all.
        return figures, self._apply(gradients, epoch)

    def _replica_batches(self, batches: Mapping[str, Batch], replica: Any) -> dict[str, Batch]:
        """Cuts out this replica's rows. A worker's batches hold the rows of all replicas, or only of its own ones."""

        def replica_part(column: tf.Tensor, domain: str) -> tf.Tensor:
            rows = self._sizes[domain] // replica.num_replicas_in_sync
            parts = tf.reshape(column, [column.shape[0] // rows, rows, *column.shape[1:]])
            return tf.gather(parts, replica.replica_id_in_sync_group % parts.shape[0])

        return {
            domain: {name: replica_part(column, domain) for name, column in batch.items()}
            for domain, batch in batches.items()
        }

    def _in_microbatches(self, batches: Mapping[str, Batch]) -> tuple[Figures, list[Gradients]]:
        """Returns what `gradients` does, worked out on equal parts of the batches, which cores can run side by side."""
        sizes = [batch["label"].shape[0] for batch in batches.values()]
        most_parts = min(self._microbatches, sum(sizes) // _LEAST_MICROBATCH_ROWS)
        divisors = [count for count in range(1, most_parts + 1) if math.gcd(*sizes) % count == 0]
        count = max(divisors, default=1)
        if count == 1:
            return self._gradients(batches)
        columns = [tf.split(column, count) for column in tf.nest.flatten(batches)]
        parts = [self._gradients(tf.nest.pack_sequence_as(batches, part)) for part in zip(*columns, strict=True)]
        figures, gradients = zip(*parts, strict=True)
        mean_figures = tf.nest.map_structure(lambda *values: tf.add_n(values) / count, *figures)
        return mean_figures, [Gradients.total(learner_parts) for learner_parts in zip(*gradients, strict=True)]

    def gradients(self, batches: Mapping[str, Batch]) -> tuple[Figures, list[Gradients]]:
        """Takes columns of [batch, ...], and returns scalar figures and each learner's gradients."""
        with tf.GradientTape() as tape:
            losses, figures = self._method.losses(tape, batches)
            total = tf.add_n([loss.value for loss in losses])  # Learners share no weight, so one pass serves all.
        learners = self._method.learners
        inputs = [(learner.adam.weights, loss.embedded) for learner, loss in zip(learners, losses, strict=True)]
        raw_gradients = tape.gradient(total, inputs)
        gradients = []
        for learner, loss, (of_weights, of_lookups) in zip(learners, losses, raw_gradients, strict=True):
            dense = [
                tf.zeros(weight.shape) if gradient is None else gradient
                for weight, gradient in zip(learner.adam.weights, of_weights, strict=True)
            ]
            sparse = RowGradients.of(loss.lookups, of_lookups, loss.occurrences, learner.ranker.embeddings.size)
            gradients.append(Gradients(list(map(tf.convert_to_tensor, dense)), sparse))
        return figures, gradients

    def apply(self, gradients: list[Gradients], epoch: tf.Tensor) -> tf.Tensor:
        """Updates each learner, and returns the table rows that a sync must visit, [n].

        Those are the first learner's, as it sees every row that the others do. A lone learner has no sync, and no rows.
        """
        touched = []
        for learner, (dense, sparse) in zip(self._method.learners, gradients, strict=True):
            learner.adam.apply(dense, self._method.context.settings.optimizer.dense_rate)
            touched.append(learner.sparse.apply(sparse, epoch))
        return touched[0] if len(touched) > 1 else touched[0][:0]


def _exchange(figures: Figures, gradients: list[Gradients], replica: Any) -> tuple[Figures, list[Gradients]]:
    """Combines the results of all replicas: figures are averaged, dense gradients summed, and lookups gathered."""
    summed_figures, dense = replica.all_reduce("SUM", (figures, [gradient.dense for gradient in gradients]))
    local = [gradient.sparse.pack() for gradient in gradients]
    gathered = replica.all_gather(local, axis=0)  # It forgets the width.
    packed = [tf.ensure_shape(whole, [None, part.shape[1]]) for whole, part in zip(gathered, local, strict=True)]
    combined = [Gradients(*pair) for pair in zip(dense, map(RowGradients.unpack, packed), strict=True)]
    mean_figures = Figures(*(figure / replica.num_replicas_in_sync for figure in summed_figures))
    return mean_figures, combined


def make_steps(step: Step, devices: Devices) -> Callable[..., Any]:
    """Returns a tf.function that takes k steps in order, on columns of [k, batch, ...].

    That function returns figures of [k], and the touched table rows of all the steps, concatenated.
    """

    @tf.function(autograph=False)
    def steps(batches: Mapping[str, Batch], epoch: tf.Tensor) -> tuple[Figures, tf.Tensor]:
        count = batches[TARGET]["label"].shape[0]

        def take_step(index: tf.Tensor, figures: tf.TensorArray, touched: tf.TensorArray) -> tuple[Any, ...]:
            step_batches = tf.nest.map_structure(lambda column: tf.gather(column, index), batches)
            step_figures, step_rows = devices.run(step, step_batches, epoch)
            return index + 1, figures.write(index, tf.stack(step_figures)), touched.write(index, step_rows)

        figures = tf.TensorArray(tf.float32, count)
        touched = tf.TensorArray(tf.int32, count, infer_shape=False, element_shape=[None])
        _, figures, touched = tf.while_loop(
            lambda index, *_: index < count, take_step, (0, figures, touched), parallel_iterations=1
        )
        return Figures(*tf.unstack(figures.stack(), axis=1)), touched.concat()

    return steps
