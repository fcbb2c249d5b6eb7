"""The train step that every method shares."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from cctl_tf.data.records import Batch
from cctl_tf.layers.ren import RepresentationEnhancement
from cctl_tf.schema import SOURCE, TARGET
from cctl_tf.training.devices import Devices
from cctl_tf.training.model import Learner, Model, cross_entropy
from cctl_tf.training.optimizers import RowGradients

_LEAST_LANE_ROWS = 512


class Figures(NamedTuple):
    """Means over a step's rows. With one tower, `loss_pure` is `loss_tgt`."""

    loss_pure: tf.Tensor
    loss_tgt: tf.Tensor
    reward: tf.Tensor
    weight: tf.Tensor


class Gradients(NamedTuple):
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
    """One step of both towers on a target batch and, if there is one, a source batch.

    Args:
        lanes: The most parts that a large batch is cut into, for cores to work on side by side.
    """

    def __init__(self, model: Model, xla: bool = False, lanes: int = 1) -> None:
        self._model, self._ren, self._lanes = model, RepresentationEnhancement(), lanes
        self._learners = [model.mixed, model.pure] if model.selector else [model.mixed]
        compiled: Callable[..., Any] = tf.function(jit_compile=True, autograph=False) if xla else lambda f: f
        # Replicas exchange gradients between these two.
        self._gradients, self._apply = compiled(self.gradients), compiled(self.apply)

    def __call__(self, batches: Mapping[str, Batch], passes: tf.Tensor) -> tuple[Figures, tf.Tensor]:
        """Runs on each replica, given the whole batches. Returns the figures, and the table rows that changed."""
        replica = tf.distribute.get_replica_context()
        count = replica.num_replicas_in_sync
        if count == 1:
            figures, gradients = self._in_lanes(batches)
            return figures, self._apply(gradients, passes)

        def share(column: tf.Tensor) -> tf.Tensor:
            shares = tf.reshape(column, [count, column.shape[0] // count, *column.shape[1:]])
            return tf.gather(shares, replica.replica_id_in_sync_group)

        figures, gradients = self._gradients(tf.nest.map_structure(share, batches))
        figures, dense = replica.all_reduce("SUM", (figures, [found.dense for found in gradients]))
        sparse = replica.all_gather([found.sparse for found in gradients], axis=0)
        gradients = [Gradients(*pair) for pair in zip(dense, sparse, strict=True)]
        return Figures(*(figure / count for figure in figures)), self._apply(gradients, passes)

    def _in_lanes(self, batches: Mapping[str, Batch]) -> tuple[Figures, list[Gradients]]:
        sizes = [batch["label"].shape[0] for batch in batches.values()]
        most = min(self._lanes, sum(sizes) // _LEAST_LANE_ROWS)
        lanes = max((count for count in range(1, most + 1) if math.gcd(*sizes) % count == 0), default=1)
        if lanes == 1:
            return self._gradients(batches)
        columns = [tf.split(column, lanes) for column in tf.nest.flatten(batches)]
        parts = [self._gradients(tf.nest.pack_sequence_as(batches, part)) for part in zip(*columns, strict=True)]
        figures, gradients = zip(*parts, strict=True)
        mean = tf.nest.map_structure(lambda *values: tf.add_n(values) / lanes, *figures)
        return mean, [Gradients.total(found) for found in zip(*gradients, strict=True)]

    def gradients(self, batches: Mapping[str, Batch]) -> tuple[Figures, list[Gradients]]:
        """Losses are summed over rows, which is the scale that the embeddings' prior is set on."""
        model, beta = self._model, self._model.settings.transfer.beta
        target, source = batches[TARGET], batches.get(SOURCE)
        count = target["label"].shape[0]
        inputs = target_inputs = model.inputs(target, TARGET)
        label, weight = target["label"], model.row_weights(target, TARGET)
        if source:
            inputs = inputs.join(model.inputs(source, SOURCE))
            label = tf.concat([label, source["label"]], axis=0)
        paired = model.layout.paired_rows(target) if model.selector and beta else {}

        with tf.GradientTape() as tape:
            tape.watch(embedded := model.mixed.embeddings(inputs.rows | paired))
            logits, aligned = model.mixed.tower(embedded, inputs, source=bool(source))
            losses, weights, p = cross_entropy(label, logits), weight, tf.constant(float(bool(source)))
            if source:
                if model.selector:
                    with tape.stop_recording():
                        p = tf.sigmoid(model.selector(aligned[count:], source["ids"]))
                weights = tf.concat([weight, p * model.row_weights(source, SOURCE)], axis=0)
            loss_mixed = tf.reduce_sum(weights * losses)  # loss_tgt + Σ p_i · CE_i(source)
            if paired:
                loss_mixed += beta * tf.reduce_sum(self._ren(embedded, paired))
        occurrences = dict.fromkeys(inputs.rows, weights) | dict.fromkeys(paired, tf.zeros([count]))
        gradients = [self._differentiate(tape, loss_mixed, model.mixed, embedded, inputs.rows | paired, occurrences)]
        loss_pure = loss_tgt = tf.reduce_sum(weight * losses[:count])

        if model.selector:
            rows = {group: at for group, at in target_inputs.rows.items() if not group.startswith("extra")}
            with tf.GradientTape() as tape:
                tape.watch(embedded := model.pure.embeddings(rows))
                logits, _ = model.pure.tower(embedded, target_inputs)
                loss_pure = tf.reduce_sum(weight * cross_entropy(target["label"], logits))
            gradients.append(
                self._differentiate(tape, loss_pure, model.pure, embedded, rows, dict.fromkeys(rows, weight))
            )
        reward = loss_pure - loss_tgt
        return Figures(loss_pure / count, loss_tgt / count, reward / count, tf.reduce_mean(p)), gradients

    def _differentiate(
        self,
        tape: tf.GradientTape,
        loss: tf.Tensor,
        learner: Learner,
        embedded: Any,
        rows: Mapping[str, tf.Tensor],
        occurrences: Mapping[str, tf.Tensor],
    ) -> Gradients:
        dense, looked_up = tape.gradient(loss, (learner.adam.weights, embedded))
        dense = [tf.zeros(w.shape) if g is None else g for w, g in zip(learner.adam.weights, dense, strict=True)]
        return Gradients(dense, RowGradients.of(rows, looked_up, occurrences, self._model.layout.size))

    def apply(self, gradients: list[Gradients], passes: tf.Tensor) -> tf.Tensor:
        touched = []
        for learner, found in zip(self._learners, gradients, strict=True):
            learner.adam.apply(found.dense, self._model.settings.optimizer.dense_rate)
            touched.append(learner.sparse.apply(found.sparse, passes))
        return touched[0]  # The mixed tower sees every row that the pure tower does.


def make_steps(model: Model, devices: Devices, xla: bool, lanes: int = 1) -> Callable[..., tuple[Figures, tf.Tensor]]:
    """A tf.function that takes a step for each batch along the first axis, and stacks the steps' results."""
    step = Step(model, xla, lanes)

    @tf.function(autograph=False)
    def steps(batches: Mapping[str, Batch], passes: tf.Tensor) -> tuple[Figures, tf.Tensor]:
        count = batches[TARGET]["label"].shape[0]

        def one(place: tf.Tensor, figures: tf.TensorArray, touched: tf.TensorArray) -> tuple[Any, ...]:
            found, rows = devices.run(step, tf.nest.map_structure(lambda column: column[place], batches), passes)
            rows = rows if model.selector else rows[:0]
            return place + 1, figures.write(place, tf.stack(found)), touched.write(place, rows)

        arrays = (
            tf.TensorArray(tf.float32, count),
            tf.TensorArray(tf.int32, count, infer_shape=False, element_shape=[None]),
        )
        _, figures, touched = tf.while_loop(lambda place, *_: place < count, one, (0, *arrays), parallel_iterations=1)
        return Figures(*tf.unstack(figures.stack(), axis=1)), touched.concat()

    return steps
