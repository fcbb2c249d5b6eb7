"""Per-row credit: how far a source row agrees with what the target's rows ask of the embeddings."""

from typing import Any

import tensorflow as tf

from cctl_tf.dataset.records import Batch
from cctl_tf.layers.embeddings import Embedded
from cctl_tf.layers.tables import read_rows
from cctl_tf.spec import SOURCE, TARGET
from cctl_tf.training.optimizers import RowGradients, distinct, sum_by
from cctl_tf.transfer.base import cross_entropy, weighted_mean

_STEP = 0.1
# A column of few values shows gaps between the domains that are chance, and each would sway a great many rows.
_FEW_VALUES_SHARE = 0.1


def descent(learner: Any, probe: Batch, rows: dict[str, tf.Tensor], passes: tf.Tensor) -> dict[str, Embedded]:
    """`Δ = −0.1 · g / (curvature + L2)` at some table rows, for the gradient `g` of the probe's loss.

    Residuals are centred, so that base rates do not count. The curvature is Σ g² in a pass and in the probe.
    """
    ranker, size = learner.ranker, learner.ranker.embeddings.size
    inputs, weight = ranker.prepare(probe, TARGET), probe["weight"]
    with tf.GradientTape() as tape:
        tape.watch(embedded := learner.ranker.embeddings(inputs.lookups))
        logits = ranker.rank(embedded, inputs).logits[:, 0]
    residual = tf.sigmoid(logits) - probe["label"][:, 0]
    residual = weight * (residual - weighted_mean(residual, weight))
    gradients = tape.gradient(logits, embedded, output_gradients=residual)
    found = RowGradients.of(inputs.lookups, gradients, dict.fromkeys(inputs.lookups, weight), size)

    wanted = [tf.reshape(at, [-1]) for at in rows.values()]
    table_rows, places = distinct(tf.concat([found.rows, *wanted], axis=0), learner.sparse.static)
    probed, *places = tf.split(places, [tf.size(at) for at in (found.rows, *wanted)])

    def total(values: tf.Tensor) -> tf.Tensor:
        return sum_by(values, probed, tf.size(table_rows), learner.sparse.static)

    length = _STEP * tf.cast(table_rows > 0, tf.float32)
    for (_, vocabulary), block in ranker.layout.tables.items():
        if ranker.layout.manifest.vocabularies[vocabulary].low_cardinality:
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


def credit(learner: Any, probe: Batch, source: Batch, passes: tf.Tensor) -> tf.Tensor:
    """`CE(e) − CE(e + Δ)` for each source row, over its root mean square.

    The shift that Δ gives all logits alike is taken out. Credits themselves are never centred, or a wholly bad
    source could not be rejected.
    """
    inputs, weight = learner.ranker.prepare(source, SOURCE, training=True), source["weight"]
    embedded = learner.ranker.embeddings(inputs.lookups)
    moved = tf.nest.map_structure(tf.add, embedded, descent(learner, probe, inputs.lookups, passes))
    before, after = (learner.ranker.rank(at, inputs, mixed=True).logits for at in (embedded, moved))
    after -= weighted_mean((after - before)[:, 0], weight)
    gain = cross_entropy(source["label"], before) - cross_entropy(source["label"], after)
    return gain / (tf.sqrt(weighted_mean(tf.square(gain), weight)) + 1e-6)
