"""Each layer's equation, on values that can be worked out on paper."""

import numpy as np
import pytest
import tensorflow as tf

from cctl_tf import UserError
from cctl_tf.layers import backbones, embeddings
from cctl_tf.layers.attention import HistoryAttention
from cctl_tf.layers.embeddings import Embedded
from cctl_tf.layers.ren import RepresentationEnhancement
from cctl_tf.layers.san import SemanticAlign


def fill(layer, value):
    for weight in layer.weights:
        weight.assign(tf.fill(weight.shape, value))


def test_attention():
    layer, query = HistoryAttention(size=1, units=1), tf.constant([[1.0]] * 2)
    keys, mask = tf.constant([[[9.0], [1.0], [2.0]]] * 2), tf.constant([[0.0, 1, 1], [0, 0, 0]])
    assert layer(query, keys, mask).numpy().tolist() == [[1.5], [0]]
    fill(layer, 1.0)  # Scores are q + k + qk + 1: 4 and 6.
    share = 1 / (1 + np.exp(-2))
    np.testing.assert_allclose(layer(query, keys, mask), [[(1 - share) + 2 * share], [0]], rtol=1e-6)


def test_san_starts_as_nothing_keeps_tokens_apart_and_leaves_target_rows():
    layer = SemanticAlign(np.array([0, 1]), np.array([1]), units=1)
    inputs = tf.constant([[1.0, 2.0]] * 2), tf.constant([[10.0]] * 2), tf.constant([1.0, 0.0])
    assert layer(*inputs).numpy().tolist() == [[1, 2], [1, 2]]
    fill(layer, 1.0)
    assert layer(*inputs).numpy().tolist() == [[1 + (1 + 1), 2 + (2 + 10 + 1)], [1, 2]]


def test_ren():
    def embedded(*vectors):
        return Embedded(100 * tf.constant([vectors], tf.float32), None)

    found = {
        "source_ids": embedded([1, 0]),
        "target_ids": embedded([3, 4]),
        "source_history": embedded([9, 9], [0, 1]),
        "target_history": embedded([3, 0], [0, 4]),
    }
    rows = {name: tf.constant([[0, 1]] if name == "source_history" else [[1, 1]]) for name in found}
    assert float(RepresentationEnhancement()(found, rows)[0]) == pytest.approx(0.6 - 0.8, abs=1e-5)
    empty = rows | {"source_history": tf.constant([[0, 0]])}
    assert float(RepresentationEnhancement()(found, empty)[0]) == pytest.approx(0.6, abs=1e-5)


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
    layer, inputs = backbones.find(name)([1], fields=2, size=1), tf.constant([[1.0, 2.0, 3.0]])
    layer(inputs)
    fill(layer, 1.0)
    assert layer(inputs).numpy().tolist() == [expected]


def test_a_backbone_is_found_by_its_import_path():
    assert backbones.find("cctl_tf.layers.backbones:DCN") is backbones.DCN
    with pytest.raises(UserError, match="did you mean 'deepfm'"):
        backbones.find("deep_fm")
    with pytest.raises(UserError, match="cannot import"):
        backbones.find("nowhere:Net")


def test_a_table_drawn_in_chunks_is_random_throughout_and_the_same_for_a_seed(monkeypatch):
    monkeypatch.setattr(embeddings, "_CHUNK_ROWS", 16)
    first, second = (embeddings.Embeddings(50, 4, seed=1).vectors.numpy() for _ in range(2))
    assert (first == second).all() and len(np.unique(first)) == 200 and 0 < np.abs(first).min() < 0.05
