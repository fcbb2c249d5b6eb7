"""The step's equations and symmetries, the optimisers, the selector's update and the sync."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf
from helpers import ids_only, quick, start_trainer
from hypothesis import given
from hypothesis import strategies as st

from cctl_tf import Settings, prepare
from cctl_tf.layers.embeddings import Embeddings
from cctl_tf.training.optimizers import Adam, RowAdagrad, RowGradients, TablePriors, distinct
from cctl_tf.training.plan import make_plan
from cctl_tf.training.step import Step, make_steps
from cctl_tf.training.strategies import Devices
from cctl_tf.transfer import reward
from cctl_tf.transfer.base import cross_entropy
from cctl_tf.transfer.reinforce import sample_by_class

ONE = tf.constant(1.0)


@pytest.fixture(scope="module")
def data(small_logs, tmp_path_factory):
    return prepare(small_logs, tmp_path_factory.mktemp("data"))


def build(data, *bindings, method="paper"):
    return start_trainer(data, quick(method, *bindings)).method


def first_batches(method, target=64, source=64):
    sizes = {"target": target, "source": source}
    stacked = {domain: next(method.context.rows.rounds(domain, 1, rows, 0, range(1))) for domain, rows in sizes.items()}
    return tf.nest.map_structure(lambda column: column[0], stacked)


@pytest.fixture(scope="module")
def batches(data):
    return first_batches(build(data))


def state(method, learner):
    """All that the target's rows use."""
    tables = {
        name: table.numpy()[: learner.ranker.layout.served_rows] for name, table in learner.named_tables().items()
    }
    return tables | {name: learner.named_dense()[name].numpy() for name in method.pure.named_dense()}


def assert_same(left, right, **tolerance):
    for name in left:
        np.testing.assert_allclose(left[name], right[name], err_msg=name, **tolerance)


def test_with_no_source_weight_and_no_ren_the_towers_stay_equal(data, batches):
    method = build(data, "Transfer.beta=0.0")
    start, weightless = state(method, method.pure), batches["source"] | {"weight": tf.zeros(64)}
    for _ in range(3):
        figures, _ = Step(method)(batches | {"source": weightless}, ONE)
        assert float(figures.reward) == pytest.approx(0, abs=1e-6)
    assert_same(state(method, method.pure), state(method, method.mixed), atol=1e-5, rtol=1e-4)
    assert not np.allclose(start["biases"], state(method, method.pure)["biases"])


def test_microbatches_give_the_same_step(data):
    methods = build(data), build(data)
    batches = first_batches(methods[0], 256, 1024)
    figures = [Step(method, microbatches=count)(batches, ONE)[0] for method, count in zip(methods, (1, 2), strict=True)]
    np.testing.assert_allclose(*figures, atol=1e-6)
    assert_same(*(state(method, method.mixed) for method in methods), atol=1e-4, rtol=1e-4)


def test_the_source_reaches_the_pure_tower_only_through_a_sync(data, batches):
    ours, other = build(data), build(data)
    _, touched = Step(ours)(batches, ONE)
    Step(other)(batches | {"source": batches["source"] | {"label": 1 - batches["source"]["label"]}}, ONE)
    assert_same(state(ours, ours.pure), state(other, other.pure))
    mixed = state(ours, ours.mixed)
    assert not np.allclose(mixed["biases"], state(other, other.mixed)["biases"])
    ours.sync(touched.numpy(), 1.0)
    assert_same(state(ours, ours.pure), mixed)


def test_the_reward_is_the_gap_in_target_loss_and_the_selector_gets_no_gradient(data, batches):
    method, target = build(data), batches["target"]
    weights = method.weigher.selector.weights
    for weight in weights:
        weight.assign(tf.random.stateless_normal(weight.shape, [1, 2], stddev=0.1))
    before = [weight.numpy() for weight in weights]
    Step(method)(batches, ONE)
    logits = (own.ranker.forward(target, "target", training=True).logits for own in (method.pure, method.mixed))
    pure, mixed = (float(tf.reduce_mean(cross_entropy(target["label"], own))) for own in logits)
    assert list(map(float, Step(method)(batches, ONE)[0][:3])) == pytest.approx([pure, mixed, pure - mixed], abs=1e-6)
    assert pure != mixed and all((old == weight.numpy()).all() for old, weight in zip(before, weights, strict=True))


def test_the_selectors_weight_scales_a_source_rows_gradient(data, batches):
    method = build(data, "Transfer.beta=0.0")

    def gradient(p):
        method.weigher.selector.offset.assign(np.log(p / (1 - p)))
        return np.concatenate([np.ravel(one) for one in Step(method).gradients(batches)[1][0].dense])

    low, middle, high = map(gradient, (0.25, 0.5, 0.75))
    assert high - middle == pytest.approx(middle - low, abs=1e-4) and np.abs(high - low).max() > 0.01


def test_a_label_that_was_not_observed_has_no_loss():
    found = cross_entropy(tf.constant([[1.0, np.nan], [0, 1]]), tf.zeros([2, 2]))
    np.testing.assert_allclose(found, [np.log(2), 2 * np.log(2)], rtol=1e-6)


def test_rewards_accumulate_and_meet_a_baseline():
    assert reward.accumulate([1, 2, 4], 0.5).tolist() == [1 + 1 + 1, 2 + 2, 4]
    assert reward.advantage(np.array([2.0, 2.0]), baseline := {}) == pytest.approx([1, 1])
    assert baseline == pytest.approx({"mean": 0.4, "variance": 4})


@pytest.mark.parametrize("static", [False, True])
def test_adagrad_with_a_prior_on_paper(static):
    tables = Embeddings(4, 1, trainable=False)
    tables.biases.assign([0, 1, 1, 1])
    optimizer = RowAdagrad(tables, 1.0, TablePriors(np.int32([0, 2]), np.float32([1, 1]), np.float32([2, 6])), static)
    optimizer.slots.assign([[0, 0, 0], [0, 2.9, 6], [0, 2.9, 7], [0, 0, 0]])
    rows, gradients = tf.constant([1, 2, 1, 0]), tf.constant([0.25, 1, 0.75, 5])
    optimizer.apply(RowGradients(rows, tf.zeros([4, 1]), gradients, tf.ones(4)), epoch=2.0)
    # The rate is 1 / √4. Row 1 is charged 2 · 2 / 8 of its L2, and row 2 is charged 1 · 2 / 8.
    np.testing.assert_allclose(tables.biases, [0, 0.5 / (1 + 0.5 * 2 * 0.5), 0.5 / (1 + 0.5 * 6 * 0.25), 1], rtol=1e-6)


def test_adam_matches_keras():
    ours, theirs = tf.Variable([1.0, 2.0]), tf.Variable([1.0, 2.0])
    adam, keras = Adam({"weight": ours}), tf.keras.optimizers.legacy.Adam(0.1)
    for _ in range(3):
        adam.apply([ours**2], 0.1)
        keras.apply_gradients([(theirs**2, theirs)])
    np.testing.assert_allclose(ours, theirs, rtol=1e-6)


@given(st.lists(st.integers(0, 9), min_size=1), st.booleans())
def test_distinct(rows, static):
    found, places = (part.numpy() for part in distinct(tf.constant(rows), static))
    assert found[places].tolist() == rows
    assert sorted(found[found > 0]) == sorted(set(rows) - {0})


def test_no_op_in_the_step_outputs_a_table(small_logs, tmp_path):
    method = build(prepare(ids_only(small_logs, user="user_id:hashed"), tmp_path))
    batches = {domain: next(method.context.rows.rounds(domain, 2, 64, 0, range(1))) for domain in ("target", "source")}
    graph = make_steps(Step(method), Devices()).get_concrete_function(batches, ONE).graph
    (body,) = [op._body_graph for op in graph.get_operations() if op.type == "While"]
    outputs = [output for op in body.get_operations() for output in op.outputs if output.shape.rank]
    assert method.mixed.ranker.layout.rows > 10_000 > max(size or 0 for one in outputs for size in one.shape) > 64


@pytest.mark.slow
def test_the_whole_step_compiles_under_xla_with_the_same_results(data, batches):
    plain, compiled = build(data), build(data, "Schedule.xla=True")
    step = tf.function(Step(compiled), jit_compile=True, autograph=False)
    for _ in range(3):
        np.testing.assert_allclose(Step(plain)(batches, ONE)[0], step(batches, ONE)[0], atol=1e-5)
    assert_same(state(plain, plain.mixed), state(compiled, compiled.mixed), atol=1e-4, rtol=1e-3)
    assert "?" not in step.experimental_get_compiler_ir(batches, ONE)("stablehlo").split("func.func")[1].split("\n")[0]


def test_a_sample_by_class_keeps_the_clicks_and_the_rate():
    batch = {"label": np.float32(np.arange(1000) < 20)[:, None], "weight": np.ones(1000, np.float32)}
    sample = sample_by_class(batch, 100, np.random.default_rng(0))
    assert (len(sample["label"]), sample["label"].sum()) == (100, 20)
    assert np.average(sample["label"][:, 0], weights=sample["weight"]) == pytest.approx(0.02)


@given(st.integers(10, 10**8), st.integers(1, 10**9), st.sampled_from([1, 2, 3, 16]))
def test_plans_suit_any_size(target, source, replicas):
    plan = make_plan(Settings(), target, source, replicas)
    assert plan.target_batch % replicas == plan.source_batch % replicas == 0
    assert plan.source_batch > 0 and 1 <= plan.steps <= 128
    assert target <= plan.rounds * plan.steps * plan.target_batch and plan.epoch(0) == 1
    assert make_plan(Settings().target_only(), target, source, replicas) == dataclasses.replace(plan, source_batch=0)
