"""The parts of screening, on plain arrays."""

import dataclasses

import numpy as np
import pytest

from cctl_tf.statistics import Field, Rows, Schema, Side, logistic
from cctl_tf.statistics.screening import Segment, TargetModel, credit, screen, search, segments, weigh_down
from cctl_tf.statistics.screening.reference import sharpen, standardised_residuals
from cctl_tf.statistics.screening.slopes import Slopes, SourceSample

APPEAL = np.random.default_rng(0).normal(0, 0.6, 200)
ITEM = {"item": Field(200, "item", shared=True)}
TRAFFIC = {name: Field(5, low_cardinality=True) for name in ("channel", "hour")}
SCHEMA = Schema(Side(ITEM, {"item": "item"}), Side(ITEM | TRAFFIC, {"item": "item"}), sources=1)


def log(rows, seed, slopes=(1, 1, 1, 1)):
    """Each of the channels 1 to 4 has its own multiple of the items' appeal."""
    random = np.random.default_rng(seed)
    columns = {name: random.integers(1, field.categories, rows) for name, field in (ITEM | TRAFFIC).items()}
    logits = np.array(slopes)[columns["channel"] - 1] * APPEAL[columns["item"]]
    label = np.float32(random.random(rows) < logistic.sigmoid(logits))[:, None]
    return Rows(columns, label, np.ones(rows, "f"), random.random(rows), np.zeros(rows, "f"))


TARGET = log(40_000, 0)
MODEL = TargetModel.fit(SCHEMA, TARGET)


def sample(slopes):
    return SourceSample.of(SCHEMA, [log(40_000, 1, slopes)], MODEL)


def test_credit_is_positive_where_a_row_agrees_with_the_target():
    assert credit(np.float32([1, 1, -1, -1]), np.float32([1, 0, 1, 0]), np.ones(4)) == pytest.approx([1, -1, -1, 1])


def test_the_weights_of_a_rows_segments_multiply_but_counting_ignores_that_of_the_whole_source():
    parts = [Segment(["a"], [1], 0.5, True), Segment(["a", "b"], [1, 2], 0.1, True), Segment([], [], 0.2, True)]
    columns, ones = {"a": np.array([1, 1, 2]), "b": np.array([2, 3, 2])}, np.ones(3, "f")
    assert segments.weights(parts, columns, 3) == pytest.approx([0.01, 0.1, 0.2])
    target, source = weigh_down([Rows(columns, ones[:, None], ones, ones, ones)] * 2, parts)
    assert source.weight == pytest.approx([0.05, 0.5, 1]) and target.weight.tolist() == [1, 1, 1]


def test_pooling_and_cochrans_q_on_paper():
    slopes = Slopes(np.arange(2), slope=np.array([1.0, 0.0]), variance=np.array([0.1, 0.3]))
    assert slopes.pooled() == pytest.approx((0.75, (3 / 40) ** 0.5))
    assert (slopes.chi_squared(), slopes.p_value()) == pytest.approx((2.5, 0.1138), abs=1e-4)


def test_standardised_residuals_on_paper():
    z = standardised_residuals(np.array([0, 1, 1]), 3, gradient=np.array([1, 1, 2]), hessian=np.array([1, 1, 3]))
    assert z.tolist() == [0, 1, 0]


def test_a_cells_slope_is_its_multiple_of_the_reference_and_clusters_only_widen_its_error():
    source = sample([1, 0.5, 0, -1])
    clustered, plain = (source.slopes(["channel"], source.weight, flag) for flag in (True, False))
    assert clustered.cells.tolist() == [1, 2, 3, 4] and clustered.slope == pytest.approx([1, 0.5, 0, -1], abs=0.12)
    assert (clustered.variance >= plain.variance).all() and clustered.p_value() < 1e-9
    assert source.slopes(["hour"], source.weight).p_value() > 0.01


@pytest.mark.parametrize("sign", [1, -1])
def test_sharpening_adds_what_the_source_knows_the_way_up_that_the_target_says(sign):
    small, source = log(600, 2), log(40_000, 1, [sign] * 4)
    model = TargetModel.fit(SCHEMA, small)
    truth = APPEAL[source.columns["item"]]
    assert np.corrcoef(model.logits(source.columns, len(source)), truth)[0, 1] < 0.6
    sharpened = sharpen(model, small, source.columns, source.observations(), source.position > 0.5)
    for logits in (sharpened.by_target, sharpened.by_source):
        assert np.corrcoef(logits, truth)[0, 1] > 0.85


def test_opposite_sides_are_found_without_the_target():
    source = sample([1, 1, -1, -1])
    side = source.one_side("channel")
    assert (side == (source.columns["channel"] <= 2)).mean() in (0, 1) and source.one_side("hour") is None


def test_only_sound_cells_teach():
    source = sample([1, 0, -1, 1])
    assert [source.teaches(["channel"], [cell], source.weight) for cell in (1, 2, 3)] == [True, False, False]


def test_partitions_are_by_columns_of_few_values_and_by_their_pairs():
    partitions = search.find_partitions(SCHEMA, sample([1] * 4))
    assert partitions == [(("channel",), False), (("hour",), False), (("channel", "hour"), False)]


@pytest.mark.parametrize(("slopes", "low"), [([1, 1, 1, 1], []), ([1, 1, 1, 0.6], []), ([1, 0, 1, -1], [[2], [4]])])
def test_low_cells_are_those_nearer_to_noise_than_to_the_rest(slopes, low):
    source = sample(slopes)
    found = search.low_cells(source, search.Partition(("channel",), False), source.weight, threshold=1e-3)
    assert [segment.categories for segment in found] == low and all(segment.weight < 0.1 for segment in found)


def test_an_earlier_segment_stays_until_its_rows_clear_it():
    earlier = Segment(["channel"], [2], 0.01, True)
    assert not search.is_cleared(sample([1, 0, 1, 1]), earlier) and search.is_cleared(sample([1] * 4), earlier)
    absent = dataclasses.replace(earlier, categories=[0])
    assert screen(SCHEMA, [TARGET, log(5000, 1)], MODEL, 0.02, [earlier, absent]) == [absent]
