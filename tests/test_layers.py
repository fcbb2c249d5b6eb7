"""Each layer's equation, on values that can be worked out on paper, and its use in someone's own model."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras as keras

from cctl_tf import UserError, layers
from cctl_tf.layers import tables
from cctl_tf.layers.backbones import BACKBONES


def fill(layer, value):
    for weight in layer.weights:
        weight.assign(tf.fill(weight.shape, value))


def test_attention():
    layer, query = layers.HistoryAttention(size=1, units=1), tf.constant([[1.0]] * 2)
    keys, mask = tf.constant([[[9.0], [1.0], [2.0]]] * 2), tf.constant([[0.0, 1, 1], [0, 0, 0]])
    assert layer(query, keys, mask).numpy().tolist() == [[1.5], [0]]
    fill(layer, 1.0)  # Scores are q + k + qk + 1: 4 and 6.
    last = 1 / (1 + np.exp(-2))
    np.testing.assert_allclose(layer(query, keys, mask), [[(1 - last) + 2 * last], [0]], rtol=1e-6)


def test_san_starts_as_nothing_keeps_tokens_and_sources_apart_and_leaves_target_rows():
    layer = layers.SemanticAlign([0, 1], [1], units=1, sources=2)
    inputs = tf.constant([[1.0, 2.0]] * 3), tf.constant([[10.0]] * 3), tf.constant([[1.0, 0], [0, 1], [0, 0]])
    assert layer(*inputs).numpy().tolist() == [[1, 2]] * 3
    fill(layer, 1.0)
    layer.bias.assign([1, 1, 5, 5])
    assert layer(*inputs).numpy().tolist() == [[1 + (1 + 1), 2 + (12 + 1)], [1 + (1 + 5), 2 + (12 + 5)], [1, 2]]


def test_ren():
    ids = {"source_ids": tf.constant([[[100.0, 0]]]), "target_ids": tf.constant([[[300.0, 400]]])}
    histories = {"source_history": tf.constant([[0, 100.0]]), "target_history": tf.constant([[300.0, 400]])}
    assert float(layers.RepresentationEnhancement()(ids | histories)[0]) == pytest.approx(0.6 - 0.8, abs=1e-5)
    assert float(layers.RepresentationEnhancement()(ids)[0]) == pytest.approx(0.6, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mlp", 1 + 2 + 3 + 1),
        ("deepfm", 7 + 1 * 2),
        ("dlrm", 7 + 1 * 2),
        ("dcn", 6 * (48 + 1) + 48 + 1),  # The first cross sums to 6 · (6 + 1) + 6 = 48.
    ],
)
def test_backbones(name, expected):
    layer, inputs = BACKBONES.find(name)([1], fields=2, size=1), tf.constant([[1.0, 2.0, 3.0]])
    layer(inputs)
    fill(layer, 1.0)
    assert layer(inputs).numpy().tolist() == [expected]


def test_a_backbone_is_found_by_its_import_path():
    assert BACKBONES.find("cctl_tf.layers.backbones:DCN") is layers.DCN
    with pytest.raises(UserError, match="did you mean 'deepfm'"):
        BACKBONES.find("deep_fm")
    with pytest.raises(UserError, match="cannot import"):
        BACKBONES.find("nowhere:Net")


def test_a_table_drawn_in_chunks_is_random_throughout_and_the_same_for_a_seed(monkeypatch):
    monkeypatch.setattr(tables, "CHUNK_ROWS", 16)
    first, second = (layers.Embeddings(50, 4, seed=1).vectors.numpy() for _ in range(2))
    assert (first == second).all() and len(np.unique(first)) == 200 and 0 < np.abs(first).min() < 0.05


def test_the_layers_train_under_fit_and_survive_saving(tmp_path):
    keras.utils.set_random_seed(0)
    ids = keras.Input([4], dtype="int32")
    vectors, _ = layers.Embeddings(10, 4)(ids)
    item, history = vectors[:, 0], vectors[:, 1:]
    pooled = layers.HistoryAttention(4)(item, history, tf.ones_like(history[:, :, 0]))
    row = layers.SemanticAlign([0] * 4 + [1] * 4, [1], 2)(
        tf.concat([item, pooled], 1), item[:, :1], tf.ones_like(item[:, :1])
    )
    logit = layers.DCN([8], 2, 4)(row) + layers.Selector(8, [10])(row, ids[:, :1])
    model = keras.Model(
        ids, logit + 0.01 * layers.RepresentationEnhancement()({"source_history": item, "target_history": pooled})
    )
    model.compile(keras.optimizers.Adam(0.03), keras.losses.BinaryCrossentropy(from_logits=True))
    given = np.random.default_rng(0).integers(10, size=(512, 4))
    assert model.fit(given, given[:, 1:].min(axis=1) < 2, epochs=8, verbose=0).history["loss"][-1] < 0.3
    model.save(tmp_path / "model.keras")
    np.testing.assert_allclose(
        keras.models.load_model(tmp_path / "model.keras", compile=False)(given), model(given), atol=1e-5
    )
