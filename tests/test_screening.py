"""Credit, the segments that it finds, and the selector's and the guard's use of it."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf
from helpers import coin_flips, quick, start_trainer, write_logs

from cctl_tf import prepare
from cctl_tf.dataset import training_rows
from cctl_tf.dataset.simulator import Simulation
from cctl_tf.statistics import Rows, screening
from cctl_tf.statistics.screening import Segment, TargetModel, reference
from cctl_tf.transfer.weighing import segment_weights

pytestmark = pytest.mark.slow


def screen(data, earlier=()):
    schema, logs = training_rows.schema(data.manifest), training_rows.load(data, with_sources=True).logs
    return screening.screen(schema, logs, TargetModel.fit(schema, logs[0]), 0.02, earlier)


def test_the_weights_of_a_rows_segments_multiply():
    parts = [Segment(["a"], [1], 0.5, True), Segment(["a", "b"], [1, 2], 0.1, True), Segment([], [], 0.2, True)]
    assert segment_weights(parts, {"a": [1, 1, 2], "b": [2, 3, 2]}).numpy() == pytest.approx([0.01, 0.1, 0.2])


@pytest.mark.parametrize(
    ("harm", "spoiled"), [("flip", {0, 1, 2, 3}), ("noise", {0, 1, 2, 3, 4, 5}), ("flip", set(range(8)))]
)
def test_spoiled_channels_are_found_and_stay_distrusted_until_they_are_cleared(harm, spoiled, tmp_path):
    def data(name, rows, spoiled):
        source = coin_flips(rows, 1, signal=0.8).assign(channel=np.arange(rows) % 8)
        bad = source.channel.isin(spoiled)
        source.loc[bad, "click"] = 1 - source.click[bad] if harm == "flip" else source.click[bad].to_numpy()[::-1]
        logs = write_logs(
            tmp_path / name,
            {"source": source, "target": coin_flips(4000, 0, signal=0.8)},
            context="channel",
            time="time",
        )
        return prepare(logs, tmp_path / name / "data")

    found = screen(first := data("a", 20_000, spoiled))
    names = ["", *first.vocabulary("source-2")["id"].to_pylist()]
    assert {int(names[n]) for one in found for n in one.categories or range(1, 9)} == spoiled
    assert max(one.weight for one in found) < 0.15
    assert screen(data("few", 40, spoiled), found) == found and not screen(data("mended", 20_000, set()), found)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("in_target", "way_up"), [(1.0, 1), (-1.0, -1), (0.0, 1)])
def test_a_sources_own_effects_are_turned_over_only_on_the_targets_evidence(in_target, way_up, seed):
    random = np.random.default_rng(seed)
    effects = random.normal(size=50)

    def rows(multiple):
        items, ones = random.integers(1, 50, 4000), np.ones(4000, np.float32)
        return Rows({"item": items}, np.float32(random.logistic(multiple * effects[items]) > 0)[:, None], *[ones] * 3)

    source, model = rows(1.0), TargetModel({"item": np.zeros(50, np.float32)})
    sharpened = reference.sharpen(model, rows(in_target), source.columns, source.observations(), np.arange(4000) < 2000)
    assert sharpened.has_direction == bool(in_target)
    assert way_up * np.corrcoef(sharpened.by_source, effects[source.columns["item"]])[0, 1] > 0.8


def test_on_clean_sources_at_most_one_run_in_ten_names_anything(tmp_path):
    named = 0
    for seed in range(10):
        logs = Simulation(20_000, 5000, users=600, items=200, harm="none", seed=seed).write(
            tmp_path / str(seed), "parquet"
        )
        named += bool(screen(prepare(dataclasses.replace(logs, time=""), tmp_path / str(seed) / "data")))
    assert named <= 1


@pytest.fixture(scope="module")
def data(small_logs, tmp_path_factory):
    return prepare(small_logs, tmp_path_factory.mktemp("data"))


@pytest.mark.parametrize("sign", [1, -1])
def test_the_published_rule_ascends_log_p_times_the_reward(data, sign):
    trainer = start_trainer(data, quick("paper"))
    method, source = trainer.method, next(trainer.rows.rounds("source", 1, 64, 0, range(1)))
    source = {name: column[0] for name, column in source.items()}
    method.reinforce.update(source | {"advantage": tf.fill([64], 2.0 * sign)}, 0.01)
    # ∂ log p / ∂ offset = 1 − p = 0.5. Adam's first moment is half of the loss's gradient.
    assert float(method.state()["selector_adam/selector/offset/mean"]) == pytest.approx(-0.5 * 0.5 * 2 * sign)
    assert float(method.weigher.selector.offset) == pytest.approx(0.01 * sign, rel=1e-3)


def test_the_guard_takes_the_mixed_tower_unless_it_is_clearly_worse(data):
    method = start_trainer(data, quick()).method
    linear = method.mixed.ranker.heads[0].linear
    linear.assign(1.001 * linear)
    assert method.sync.choose() == 1
    linear.assign(-linear)
    assert method.sync.choose() == 0
    method.sync(np.zeros(0, np.int32), 0.5)
    assert np.abs(method.pure.ranker.heads[0].linear).max() < 1e-3 and np.abs(linear).max() < 1e-3
