"""The step's equations and symmetries, the optimiser, the selector and the sync."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf
from helpers import ids_only, quick
from hypothesis import given
from hypothesis import strategies as st

from cctl_tf import Settings, prepare
from cctl_tf.layers.embeddings import Embeddings
from cctl_tf.layers.layout import Layout
from cctl_tf.settings import Optimizer
from cctl_tf.training import reward
from cctl_tf.training.credit import credit
from cctl_tf.training.devices import Devices
from cctl_tf.training.model import Model, cross_entropy
from cctl_tf.training.optimizers import Adam, RowAdagrad, RowGradients, distinct
from cctl_tf.training.plan import make_plan
from cctl_tf.training.selection import reinforce, sample_by_class
from cctl_tf.training.step import Step, make_steps
from cctl_tf.training.sync import Sync

ONE = tf.constant(1.0)


@pytest.fixture(scope="module")
def data(small_logs, tmp_path_factory):
    return prepare(small_logs, tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def stacked(data):
    return {domain: next(data.rounds(domain, 3, 64, 0, range(1))) for domain in ("target", "source")}


@pytest.fixture
def batches(stacked):
    return tf.nest.map_structure(lambda column: column[0], stacked)


def build(data, *bindings, static=False):
    settings = quick("cctl", *bindings)
    return Model(Layout(data.manifest, settings), settings, static)


def state(model, learner):
    """All that the target's rows use."""
    tables = {name: table.numpy()[: model.layout.served_rows] for name, table in learner.tables().items()}
    return tables | {name: learner.dense()[name].numpy() for name in model.pure.dense()}


def assert_same(left, right, **tolerance):
    for name in left:
        np.testing.assert_allclose(left[name], right[name], err_msg=name, **tolerance)


def without_weight(batches):
    return batches | {"source": batches["source"] | {"weight": 0 * batches["source"]["weight"]}}


def test_with_no_source_weight_and_no_ren_the_towers_stay_equal(data, batches):
    model = build(data, "Transfer.beta=0.0")
    start = state(model, model.pure)
    for _ in range(3):
        figures, _ = Step(model)(without_weight(batches), ONE)
        assert float(figures.reward) == pytest.approx(0, abs=1e-6)
    assert_same(state(model, model.pure), state(model, model.mixed), atol=1e-5, rtol=1e-4)
    assert not np.allclose(start["biases"], state(model, model.pure)["biases"])


def test_a_batch_cut_into_lanes_gives_the_same_step(data):
    batches = {d: next(data.rounds(d, 1, rows, 0, range(1))) for d, rows in (("target", 256), ("source", 1024))}
    batches, models = tf.nest.map_structure(lambda column: column[0], batches), (build(data), build(data))
    figures = [Step(model, lanes=lanes)(batches, ONE)[0] for model, lanes in zip(models, (1, 2), strict=True)]
    np.testing.assert_allclose(*figures, atol=1e-6)
    assert_same(*(state(model, model.mixed) for model in models), atol=1e-4, rtol=1e-4)


def test_the_source_reaches_the_pure_tower_only_through_a_sync(data, batches):
    ours, other = build(data), build(data)
    flipped = batches | {"source": batches["source"] | {"label": 1 - batches["source"]["label"]}}
    _, touched = Step(ours)(batches, ONE)
    Step(other)(flipped, ONE)
    assert_same(state(ours, ours.pure), state(other, other.pure))
    mixed = state(ours, ours.mixed)
    assert not np.allclose(mixed["biases"], state(other, other.mixed)["biases"])
    Sync(ours, Devices())(touched.numpy(), 1.0)
    assert_same(state(ours, ours.pure), mixed)


def test_the_reward_is_the_gap_in_target_loss_and_the_selector_gets_no_gradient(data, batches):
    model = build(data)
    for weight in model.selector.weights:
        weight.assign(tf.random.stateless_normal(weight.shape, [1, 2], stddev=0.1))
    selector = [weight.numpy() for weight in model.selector.weights]
    Step(model)(batches, ONE)
    inputs = model.inputs(batches["target"], "target")
    losses = [
        float(
            tf.reduce_mean(cross_entropy(batches["target"]["label"], own.tower(own.embeddings(inputs.rows), inputs)[0]))
        )
        for own in (model.pure, model.mixed)
    ]
    figures, _ = Step(model)(batches, ONE)
    assert list(map(float, figures[:3])) == pytest.approx([*losses, losses[0] - losses[1]], abs=1e-6)
    assert losses[0] != losses[1]
    for before, weight in zip(selector, model.selector.weights, strict=True):
        np.testing.assert_array_equal(before, weight)


def test_the_selectors_weight_scales_a_source_rows_gradient(data, batches):
    def gradient(p):
        model = build(data, "Transfer.beta=0.0")
        model.selector.weights[-1].assign(np.log(p / (1 - p)))
        return Step(model).gradients(batches)[1][0].dense[0].numpy()

    low, middle, high = map(gradient, (0.25, 0.5, 0.75))
    assert high - middle == pytest.approx(middle - low, abs=1e-4) and abs(high - low) > 0.01


def test_a_guarded_sync_takes_the_share_that_suits_the_validation_rows(data, batches):
    model, target = build(data), batches["target"]
    sync, rows = Sync(model, Devices()), model.inputs(target, "target").rows["shared"][:, :1]
    push = np.zeros(model.layout.rows, np.float32)
    push[rows[:, 0]] = 2 * target["label"] - 1
    push[-1] = 3  # A row that only the source uses.
    model.mixed.embeddings.biases.assign(push)
    assert sync.choose(target) == 1
    assert sync.choose(target | {"label": 1 - target["label"]}) == 0
    sync(np.flatnonzero(push).astype(np.int32), 0.5)
    np.testing.assert_array_equal(model.pure.embeddings.biases, np.append(push[:-1] / 2, 0))
    np.testing.assert_array_equal(model.mixed.embeddings.biases, np.append(push[:-1] / 2, 3))


def test_credit_is_positive_where_a_source_row_agrees_with_the_target(data, batches):
    def rows(domain, label):
        batch = {name: np.repeat(np.array(column[:1]), 4, axis=0) for name, column in batches[domain].items()}
        batch["ids"][:, 0] = [1, 1, 2, 2]
        return tf.nest.map_structure(tf.constant, batch | {"label": np.float32(label)})

    model, source = build(data), rows("source", [1, 0, 1, 0])
    found = credit(model, rows("target", [1, 1, 0, 0]), source, model.inputs(source, "source"), ONE).numpy()
    assert np.sign(found).tolist() == [1, -1, -1, 1]
    assert np.mean(found**2) == pytest.approx(1, abs=1e-3)
    against = rows("source", [0, 0, 1, 1])
    assert (
        (credit(model, rows("target", [1, 1, 0, 0]), against, model.inputs(against, "source"), ONE) < 0).numpy().all()
    )


@pytest.mark.parametrize("sign", [1, -1])
def test_the_published_rule_ascends_log_p_times_the_reward(data, batches, sign):
    model = build(data, "Transfer.credit=False")
    reinforce(model, batches["target"], batches["source"] | {"reward": tf.fill([64], 2.0 * sign)}, ONE, 0.01, 1)
    offset = model.selector.weights[-1]
    # ∂ log p / ∂ offset = 1 − p = 0.5. Adam's first moment is half of the loss's gradient.
    assert float(model.selector_adam.slots[-2]) == pytest.approx(-0.5 * 0.5 * 2 * sign)
    assert float(offset) == pytest.approx(0.01 * sign, rel=1e-3)


def test_rewards_accumulate_and_meet_a_baseline():
    assert reward.accumulate([1, 2, 4], 0.5).tolist() == [1 + 1 + 1, 2 + 2, 4]
    baseline = reward.Baseline()
    assert baseline.advantage(np.array([2.0, 2.0])) == pytest.approx([1, 1])
    assert (baseline.mean, baseline.variance) == pytest.approx((0.4, 4))


@pytest.mark.parametrize("static", [False, True])
def test_adagrad_with_a_prior_on_paper(static):
    tables = Embeddings(4, 1)
    tables.biases.assign([0, 1, 1, 1])
    optimizer = RowAdagrad(tables, Optimizer(embedding_rate=1.0, bias_prior=2.0, domain_prior=3.0), range(2, 3), static)
    optimizer.slots.assign([[0, 0, 0], [0, 2.9, 6], [0, 2.9, 7], [0, 0, 0]])
    rows, gradients = tf.constant([1, 2, 1, 0]), tf.constant([0.25, 1, 0.75, 5])
    optimizer.apply(RowGradients(rows, tf.zeros([4, 1]), gradients, tf.ones(4)), passes=2.0)
    # The rate is 1 / √4. Row 1 has a share of 2 · 2 / 8; row 2 has 1 · 2 / 8, and three times the L2.
    np.testing.assert_allclose(tables.biases, [0, 0.5 / (1 + 0.5 * 2 * 0.5), 0.5 / (1 + 0.5 * 6 * 0.25), 1], rtol=1e-6)


def test_adam_matches_keras():
    ours, theirs = tf.Variable([1.0, 2.0]), tf.Variable([1.0, 2.0])
    adam, keras = Adam([ours]), tf.keras.optimizers.legacy.Adam(0.1)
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
    data = prepare(ids_only(small_logs, user="user_id:hashed"), tmp_path)
    model = build(data)
    batches = {domain: next(data.rounds(domain, 2, 64, 0, range(1))) for domain in ("target", "source")}
    graph = make_steps(model, Devices(), xla=False).get_concrete_function(batches, ONE).graph
    (body,) = [op._body_graph for op in graph.get_operations() if op.type == "While"]
    sizes = [
        size or 0 for op in body.get_operations() for output in op.outputs if output.shape.rank for size in output.shape
    ]
    assert model.layout.rows > 10_000 > max(sizes) > 64


def test_the_whole_step_compiles_under_xla_with_the_same_results(data, batches):
    plain, compiled = build(data), build(data, static=True)
    step = tf.function(Step(compiled), jit_compile=True, autograph=False)
    for _ in range(3):
        np.testing.assert_allclose(Step(plain)(batches, ONE)[0], step(batches, ONE)[0], atol=1e-5)
    assert_same(state(plain, plain.mixed), state(compiled, compiled.mixed), atol=1e-4, rtol=1e-3)
    assert "?" not in step.experimental_get_compiler_ir(batches, ONE)("stablehlo").split("func.func")[1].split("\n")[0]


def test_a_sample_by_class_keeps_the_clicks_and_the_rate():
    batch = {"label": np.float32(np.arange(1000) < 20), "weight": np.ones(1000, np.float32)}
    sample = sample_by_class(batch, 100, np.random.default_rng(0))
    assert (len(sample["label"]), sample["label"].sum()) == (100, 20)
    assert np.average(sample["label"], weights=sample["weight"]) == pytest.approx(0.02)


@given(st.integers(10, 10**8), st.integers(1, 10**9), st.sampled_from([1, 2, 3, 16]))
def test_plans_suit_any_size(target, source, replicas):
    plan = make_plan(Settings(), target, source, replicas)
    assert plan.target_batch % replicas == plan.source_batch % replicas == 0
    assert plan.source_batch > 0 and 1 <= plan.steps <= 128
    assert target <= plan.rounds * plan.steps * plan.target_batch
    assert plan.passes(0) == 1 and plan.passes(plan.rounds - 1) <= 8
    control = make_plan(Settings().target_only(), target, source, replicas)
    assert control == dataclasses.replace(plan, source_batch=0)
