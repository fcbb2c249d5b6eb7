"""Collaborative filtering on plain arrays, and the layer that serves it."""

import dataclasses

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from cctl_tf.features.columns import Columns
from cctl_tf.features.kinds.ids import Id
from cctl_tf.layers.statistics.tastes import TastesLayer
from cctl_tf.statistics import Field, Folds, Remapping, Rows, Schema, Side, screening, svd
from cctl_tf.statistics.tastes import Taste, Tastes, choosing, item_model, statistic
from cctl_tf.statistics.tastes.histories import Histories

USERS, ITEMS = 400, 120
IDS = {"user": "user", "item": "item"}
COLUMNS = dict.fromkeys(["target", "source"], Columns([Id("user", "user"), Id("item", "item")], IDS))
WHOLE = Taste(rank=6, neighbours=10, meetings=True, with_sources=True)


def schema(shared=("user",)):
    fields = {"user": Field(USERS, "user", "user" in shared), "item": Field(ITEMS, "item", "item" in shared)}
    channel = {"channel": Field(9, low_cardinality=True)}
    return Schema(Side(fields, IDS), Side(fields | channel, IDS), sources=1)


def rows_of(users, items, label, seed=0):
    position = np.random.default_rng([seed, 1]).random(len(users), np.float32)
    columns = {"user": np.array(users), "item": np.array(items), "channel": 1 + np.arange(len(users)) % 8}
    return Rows(columns, np.float32(label)[:, None], np.ones(len(users), "f"), position, np.zeros(len(users), "f"))


def log(count, seed, strength=1.5):
    """Odd users like odd items. No user or item has an effect of its own."""
    random = np.random.default_rng(seed)
    users, items = random.integers(1, USERS, count), random.integers(1, ITEMS, count)
    return rows_of(users, items, random.logistic(strength * (-1.0) ** (users + items)) > 0, seed)


def served(fitted, rows, side="target", with_histories=True, **clicks):
    layer = TastesLayer(fitted, COLUMNS, served=side == "target", with_histories=with_histories)
    for name, table in layer.tables.items():
        table.assign(fitted.array(name)[: table.shape[0]])
    ids = np.stack([rows.columns["user"], rows.columns["item"]], axis=1).astype(np.int32)
    return layer({"ids": ids} | {name: np.int32(listed) for name, listed in clicks.items()}, side).numpy()


def test_the_svd_is_numpys_whichever_side_is_longer():
    random = np.random.default_rng(0)
    matrix = np.float32(random.normal(size=(80, 3)) * [3, 2, 1] @ random.normal(size=(3, 30)))
    for oriented in (matrix, matrix.T):
        left, values, right = svd.of_flat_spectrum(scipy.sparse.csr_array(oriented), 3)
        np.testing.assert_allclose(values, np.linalg.svd(oriented)[1][:3], rtol=1e-3)
        np.testing.assert_allclose(left * values @ right.T, oriented, atol=0.02)


def test_neighbours_on_paper():
    """User 1 clicked items 1 and 2, and user 2 clicked 1, 2 and 3. Each click is divided by √(degree + 3) twice."""
    rows = rows_of([1, 1, 2, 2, 2, 3], [1, 2, 1, 2, 3, 4], [1, 1, 1, 1, 1, 0])
    fitted = Tastes(schema(), Taste(0, 3, False)).partial_fit([rows], Folds(1))
    assert fitted.array("neighbours")[1, :2].tolist() == [2, 3]
    expected = [(1 / 5 + 1 / 6) / 5, 1 / 6 / np.sqrt(5 * 4), 0]
    assert fitted.array("similarities")[1] == pytest.approx(expected, rel=1e-3)
    assert not fitted.array("similarities")[4].any()


def test_long_histories_are_paired_in_groups_without_bias():
    clicks = scipy.sparse.csr_array(np.ones((300, 200), np.float32))
    groups = item_model.in_groups(clicks, 50)
    assert groups.shape[0] == 4 * 300
    assert (groups.T @ groups).toarray()[np.triu_indices(200, 1)].mean() == pytest.approx(300, rel=0.01)


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 5)), max_size=30), st.permutations(range(5)))
def test_histories_hold_each_pair_once_and_any_users_can_be_taken(pairs, order):
    users, items = np.array(pairs, int).reshape(-1, 2).T
    histories, entries = Histories.of_pairs(users, items, (5, 6))
    taken = histories.plus(entries, {0: np.ones(len(users))}).of_users(np.array(order))
    expected = scipy.sparse.coo_array((np.ones(len(users)), (users, items)), (5, 6)).toarray()
    assert len(taken.items) == len(set(pairs))
    np.testing.assert_array_equal(taken.matrix(np.float32(taken.sums[:, 0])).toarray(), expected[order])


def test_a_long_history_keeps_its_latest_items(monkeypatch):
    monkeypatch.setattr(statistic, "MOST_USER_ENTRIES", 3)
    first = dataclasses.replace(rows_of([1, 1, 1, 1, 2], [9, 4, 7, 2, 9], [1] * 5), time=np.arange(5, dtype="f"))
    fitted = Tastes(schema(), WHOLE).partial_fit([first], Folds(1))
    assert fitted.array("items")[:-1].tolist() == [2, 4, 7, 9]
    later = fitted.partial_fit([rows_of([1, 1, 1], [1, 3, 5], [0] * 3)], Folds(1))
    assert later.array("items")[:-1].tolist() == [1, 3, 5, 9]


@pytest.mark.parametrize("shared", [("user",), ("item",), ("user", "item")])
@pytest.mark.parametrize("taste", [WHOLE, Taste(4, 0, False), Taste(0, 0, True, True)], ids=["whole", "alone", "met"])
def test_the_layer_computes_what_the_statistic_does(shared, taste):
    fitted = Tastes(schema(shared), taste).partial_fit([log(3000, 0), log(6000, 1)], Folds(1))
    rows = Rows.concatenate([log(300, 2), rows_of([0, 5], [5, 0], [0, 0])])
    for domain, side in enumerate(["target", "source"]):
        np.testing.assert_allclose(served(fitted, rows, side), fitted.transform(rows, domain), atol=2e-3)
    assert served(fitted, rows.take(slice(0))).shape == (0, fitted.width)


@pytest.mark.parametrize("side", ["target", "source"])
def test_a_requests_clicks_count_once_and_as_clicks_alone(side):
    logs = [log(3000, 0), log(6000, 1)]
    logs = [rows.take(rows.columns["user"] != 7) for rows in logs]
    fitted = Tastes(schema(), WHOLE).partial_fit(logs, Folds(1))
    clicks = rows_of([7, 7, 7], [1, 3, 5], [1, 1, 1])
    counted = fitted.partial_fit([clicks.take(slice(3 * (own == side))) for own in ("target", "source")], Folds(1))
    histories = {name: counted.array(name) for name in statistic.HISTORY_TABLES}
    counted = counted.with_arrays({**fitted.arrays, **histories})  # With the item model as it was

    asked, name = rows_of([7, 7, 7], [3, 8, 9], [0, 0, 0]), f"{side}_clicks"
    as_stored, expected = counted.transform(asked), counted.transform(asked)
    assert np.abs(expected - fitted.transform(asked)).max() > 0.5
    expected[:, 1] = np.log1p(3 / fitted.array("rates")[int(side == "source")]) / 4  # The items met for three clicks
    expected[:, [2, 6, 7, fitted.parts["neighbours"][1]]] = 0  # The user's bias, and what reads their residuals
    np.testing.assert_allclose(served(fitted, asked, **{name: [[-1, 0, 1, 3, 3, 5]]}), expected, atol=2e-3)
    np.testing.assert_allclose(served(counted, asked, **{name: [[1, 3]]}), as_stored, atol=2e-3)
    np.testing.assert_allclose(served(fitted, asked, with_histories=False, **{name: [[1, 3, 5]]}), expected, atol=2e-3)
    by_row = served(fitted, asked, **{name: [[1, 3, 5], [-1, -1, -1], [1, 3, 5]]})
    np.testing.assert_allclose(by_row, [expected[0], fitted.transform(asked)[1], expected[2]], atol=2e-3)


def test_the_sources_own_items_move_to_a_new_vocabulary():
    fitted = Tastes(schema(), Taste(0, ITEMS * 2, True, True)).partial_fit([log(900, 0), log(900, 1)], Folds(1))
    same = {"user": np.arange(USERS), "item": np.arange(ITEMS)}
    backwards = np.append(0, np.arange(ITEMS - 1, 0, -1))
    remapped = fitted.remap(schema(), Remapping(same, same | {"item": backwards}))
    rows = log(900, 1)
    moved = dataclasses.replace(rows, columns={**rows.columns, "item": backwards[rows.columns["item"]]})
    np.testing.assert_allclose(remapped.transform(moved, 1), fitted.transform(rows, 1), atol=2e-3)


def test_rows_count_by_their_weights_and_an_unobserved_label_not_at_all():
    source = log(6000, 1)
    alone = Tastes(schema(), WHOLE).partial_fit([log(3000, 0), source.take(slice(0))], Folds(1))
    for change in ({"weight": 0 * source.weight}, {"label": np.nan * source.label}):
        ignoring = Tastes(schema(), WHOLE).partial_fit([log(3000, 0), dataclasses.replace(source, **change)], Folds(1))
        assert ignoring.taste == alone.taste
        np.testing.assert_allclose(ignoring.transform(log(300, 2)), alone.transform(log(300, 2)), atol=2e-3)


@pytest.mark.parametrize(
    ("strengths", "expected"), [((1.5, 1.5, 1.5), [True, False]), ((0, 0, 0), []), ((1.5, 1.5, 0), [])]
)
def test_tastes_are_chosen_where_there_are_some_that_hold_in_the_validation_rows(strengths, expected):
    target, source, valid = (log(8000, seed, strength) for seed, strength in enumerate(strengths))
    chosen = choosing.choose(schema(), [target, source], valid, rank=8, neighbours=10)
    assert [taste.with_sources for taste in chosen if taste.rank] == expected


@pytest.mark.parametrize(("inverted", "expected"), [([], []), ([2, 5, 6], [2, 5, 6])])
def test_screening_finds_inverted_channels_by_tastes_alone(inverted, expected):
    source = log(24_000, 1)
    is_inverted = np.isin(source.columns["channel"], inverted)[:, None]
    logs = [log(8000, 0), dataclasses.replace(source, label=np.where(is_inverted, 1 - source.label, source.label))]
    model = screening.TargetModel.fit(schema(), logs[0])
    segments = screening.screen_further(schema(), logs, model, 0.02, [], [Tastes(schema(), WHOLE)])
    assert sorted(segment.categories[0] for segment in segments) == expected


def purchases(count, seed):
    """Odd users buy odd items. Three in four rows are non-events, with items drawn at random."""
    random = np.random.default_rng(seed)
    users, items = random.integers(1, USERS, count), random.integers(2, ITEMS - 1, count)
    is_event = random.random(count) < 0.25
    return rows_of(users, items + is_event * ((users + items) % 2), is_event, seed)


def likeness(both, logs):
    tastes, outputs = Tastes(both, WHOLE).fit_transform(logs, Folds(4))
    return [output[:][:, tastes.likeness_columns] for output in outputs]


@pytest.mark.parametrize("was_distrusted", [False, True])
@pytest.mark.parametrize("is_inverted", [False, True])
def test_a_whole_source_is_judged_by_its_likeness_to_clicks(is_inverted, was_distrusted):
    source = purchases(24_000, 1)
    logs = [purchases(16_000, 0), dataclasses.replace(source, label=abs(is_inverted - source.label))]
    model = screening.TargetModel.fit(schema(), logs[0])
    whole = screening.Segment([], [], 0.01, certain=True)
    counted = likeness(schema(), logs)
    segments = screening.screen_whole(schema(), logs, model, [whole] * was_distrusted, counted)
    assert segments == [whole] * is_inverted


def judged_whole(logs):
    both = dataclasses.replace(schema(), sources=len(logs) - 1)
    counted = likeness(both, logs)
    return screening.screen_whole(both, logs, screening.TargetModel.fit(both, logs[0]), [], counted)


def test_a_source_with_weaker_tastes_is_still_trusted():
    assert judged_whole([log(16_000, 0), log(48_000, 1, strength=0.6)]) == []


def test_of_two_sources_only_the_inverted_one_is_distrusted():
    inverted = purchases(16_000, 2)
    inverted = dataclasses.replace(inverted, label=1 - inverted.label)
    (segment,) = judged_whole([purchases(16_000, 0), purchases(16_000, 1), inverted])
    assert (segment.columns, segment.categories) == ([screening.SOURCE_NUMBER], [1])


def rated(count, seed):
    """Everyone likes the first items."""
    rows = log(count, seed)
    return dataclasses.replace(rows, label=np.where(rows.columns["item"][:, None] < 30, np.float32(1), rows.label))


def test_a_source_whose_effects_agree_is_trusted_although_likeness_tells_nothing_of_it():
    both = schema(("user", "item"))
    logs = [rated(8000, 0), rated(24_000, 1)]
    of_target, of_source = likeness(both, logs)
    counted = [of_target, np.random.default_rng(0).permutation(of_source)]
    assert screening.screen_whole(both, logs, screening.TargetModel.fit(both, logs[0]), [], counted) == []


def test_inverted_ratings_stay_distrusted_although_their_tastes_agree():
    both = schema(("user", "item"))
    source = rated(24_000, 1)
    logs = [rated(8000, 0), dataclasses.replace(source, label=1 - source.label)]
    whole = screening.Segment([], [], 0.01, certain=True)
    counted = likeness(both, logs)
    assert screening.screen_whole(both, logs, screening.TargetModel.fit(both, logs[0]), [whole], counted) == [whole]
