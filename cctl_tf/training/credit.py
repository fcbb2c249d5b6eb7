"""Per-row credit: how far a source row agrees with what the target's rows ask of the embeddings."""

import tensorflow as tf

from cctl_tf.data.records import Batch
from cctl_tf.layers.embeddings import Embedded, read_rows
from cctl_tf.layers.layout import Inputs
from cctl_tf.schema import TARGET
from cctl_tf.training.model import Model, cross_entropy
from cctl_tf.training.optimizers import RowGradients, distinct, sum_by

_STEP = 0.1
# A column of few values shows gaps between the domains that are chance, and each would sway a great many rows.
_FEW_VALUES_SHARE = 0.1


def weighted_mean(values: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    return tf.math.divide_no_nan(tf.reduce_sum(values * weights), tf.reduce_sum(weights))


def descent(model: Model, probe: Batch, rows: dict[str, tf.Tensor], passes: tf.Tensor) -> dict[str, Embedded]:
    """`Δ = −0.1 · g / (curvature + L2)` at some table rows, for the gradient `g` of the probe's loss.

    Residuals are centred, so that base rates do not count. The curvature is Σ g² in a pass and in the probe.
    """
    learner, size = model.mixed, model.layout.size
    inputs, weight = model.inputs(probe, TARGET, training=False), model.row_weights(probe, TARGET)
    with tf.GradientTape() as tape:
        tape.watch(embedded := learner.embeddings(inputs.rows))
        logits, _ = learner.tower(embedded, inputs)
    residual = tf.sigmoid(logits) - probe["label"]
    residual = weight * (residual - weighted_mean(residual, weight))
    gradients = tape.gradient(logits, embedded, output_gradients=residual)
    found = RowGradients.of(inputs.rows, gradients, dict.fromkeys(inputs.rows, weight), size)

    wanted = [tf.reshape(at, [-1]) for at in rows.values()]
    table_rows, places = distinct(tf.concat([found.rows, *wanted], axis=0), learner.sparse.static)
    probed, *places = tf.split(places, [tf.size(at) for at in (found.rows, *wanted)])

    def total(values: tf.Tensor) -> tf.Tensor:
        return sum_by(values, probed, tf.size(table_rows), learner.sparse.static)

    length = _STEP * tf.cast(table_rows > 0, tf.float32)
    for (_, vocabulary), block in model.layout.blocks.items():
        if model.layout.manifest.vocabularies[vocabulary].few:
            length *= tf.where((table_rows >= block.start) & (table_rows < block.stop), _FEW_VALUES_SHARE, 1.0)
    past = tf.unstack(read_rows(learner.sparse.slots, table_rows) / passes, axis=1)
    squares = tf.reduce_mean(tf.square(found.vectors), axis=1), tf.square(found.biases)
    vector_rate, bias_rate = (
        -length / (before + total(tf.math.divide_no_nan(now, found.occurrences)) + prior)
        for before, now, prior in zip(past, squares, learner.sparse.priors(table_rows), strict=False)
    )
    step = Embedded(vector_rate[:, None] * total(found.vectors), bias_rate * total(found.biases))
    return {
        group: Embedded(*(tf.gather(part, tf.reshape(place, tf.shape(at))) for part in step))
        for (group, at), place in zip(rows.items(), places, strict=True)
    }


def credit(model: Model, probe: Batch, source: Batch, inputs: Inputs, passes: tf.Tensor) -> tf.Tensor:
    """`CE(e) − CE(e + Δ)` for each source row, over its root mean square.

    The shift that Δ gives all logits alike is taken out. Credits themselves are never centred, or a wholly bad
    source could not be rejected.
    """
    learner, weight = model.mixed, source["weight"]
    embedded = learner.embeddings(inputs.rows)
    moved = tf.nest.map_structure(tf.add, embedded, descent(model, probe, inputs.rows, passes))
    before, after = (learner.tower(at, inputs, source=True)[0] for at in (embedded, moved))
    after -= weighted_mean(after - before, weight)
    gain = cross_entropy(source["label"], before) - cross_entropy(source["label"], after)
    return gain / (tf.sqrt(weighted_mean(tf.square(gain), weight)) + 1e-6)
