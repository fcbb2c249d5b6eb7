"""Collaborative filtering of events on plain arrays, the layer that serves it, and the choice of queries."""

import dataclasses

import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from cctl_tf.dataset import event_logs, records
from cctl_tf.dataset.event_logs import EventLog
from cctl_tf.dataset.sketch import mix
from cctl_tf.evaluation import top_lists
from cctl_tf.features.columns import Columns
from cctl_tf.features.kinds.ids import Id
from cctl_tf.layers.statistics.affinities import AffinitiesLayer
from cctl_tf.layers.statistics.graph import Requests
from cctl_tf.statistics import Field, Folds, Remapping, Rows, Schema, Side
from cctl_tf.statistics.affinities import Affinities, Affinity, links, reading

USERS, ITEMS = 200, 60
IDS = {"user": "user", "item": "item"}
COLUMNS = dict.fromkeys(["target", "source"], Columns([Id("user", "user"), Id("item", "item")], IDS))
FIELDS = {"user": Field(USERS, "user", shared=True), "item": Field(ITEMS, "item")}
SCHEMA = Schema(Side(FIELDS, IDS), Side(FIELDS, IDS), sources=1)
WHOLE = Affinities(SCHEMA, Affinity(rank=10, slots=16, timed=True, with_sources=True))


def log(count, seed):
    random = np.random.default_rng(seed)
    columns = {"user": random.integers(1, USERS, count), "item": random.integers(1, ITEMS, count)}
    ones = np.ones(count, np.float32)
    return Rows(columns, ones[:, None], ones, random.random(count, np.float32), 1e9 + random.random(count) * 1e6)


def layer_of(fitted):
    layer = AffinitiesLayer(fitted, COLUMNS)
    for name, table in layer.tables.items():
        table.assign(fitted.array(name))
    return layer


def served(fitted, rows, side="target", **clicks):
    ids = np.stack([rows.columns["user"], rows.columns["item"]], axis=1).astype(np.int32)
    return layer_of(fitted)({"ids": ids} | {name: np.int32(listed) for name, listed in clicks.items()}, side).numpy()


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(1, 9), st.integers(0, 99))
def test_each_slot_keeps_its_strongest_link(slots, seed):
    strengths = np.float32(np.random.default_rng(seed).permutation(100)[:60].reshape(3, 20))
    table = np.zeros((3, slots), np.int32)
    links.fill(table, scipy.sparse.csr_array(strengths))
    found = links.strengths(table.ravel(), slots, np.tile(np.arange(3), (20, 1)), np.arange(20)[:, None], reading.NUMPY)
    strongest = np.stack([strengths[:, item % slots :: slots].max(axis=1) for item in range(20)])
    np.testing.assert_array_equal(found, np.where(strongest == strengths.T, strongest, 0))


@pytest.mark.parametrize(
    "affinity", [WHOLE.affinity, Affinity(4, 0), Affinity(0, 64)], ids=["whole", "factors", "links"]
)
def test_the_layer_computes_the_transform(affinity):
    fitted = Affinities(SCHEMA, affinity).partial_fit([log(2000, 0), log(3000, 1)], Folds(8))
    rows = log(500, 2)
    for domain, side in enumerate(["target", "source"]):
        np.testing.assert_allclose(served(fitted, rows, side), fitted.transform(rows, domain), atol=2e-4)


def test_a_listed_history_reads_as_a_stored_one():
    target = log(2000, 0)
    fitted = dataclasses.replace(WHOLE, affinity=Affinity(10, 16, timed=True)).partial_fit([target], Folds(8))
    own = target.take(target.columns["user"] == 7)
    listed = [own.columns["item"][np.argsort(own.time)]]
    known, new = (
        dataclasses.replace(log(50, 1), columns={"user": np.full(50, user), "item": np.arange(50)}) for user in (7, 0)
    )
    is_count = np.isin(np.arange(fitted.width), fitted.parts["meetings"])
    np.testing.assert_allclose(
        served(fitted, new, target_clicks=listed)[:, ~is_count], served(fitted, known)[:, ~is_count], atol=1e-4
    )
    np.testing.assert_allclose(served(fitted, known, target_clicks=listed), served(fitted, known), atol=1e-5)
    had = layer_of(fitted).had(Requests(tf.constant([0, 7]), {"target": tf.constant([[3], [0]])})).numpy()
    assert set(map(tuple, had)) == {(0, 3), *((1, item) for item in listed[0])}


def test_a_row_reads_neither_its_own_fold_nor_its_users_future():
    target = log(2000, 0)
    _, (before, _) = WHOLE.fit_transform([target, log(3000, 1)], Folds(8))
    moved = np.where(target.position < 1 / 8, 1 + np.arange(2000) % 5, target.columns["item"])
    moved[0] = target.columns["item"][0]
    position = np.r_[0, target.position[1:]].astype(np.float32)
    outputs = [
        WHOLE.fit_transform(
            [dataclasses.replace(target, columns={**target.columns, "item": items}, position=position), log(3000, 1)],
            Folds(8),
        )[1][0]
        for items in (target.columns["item"], moved)
    ]
    counted = [*WHOLE.parts["user"], *WHOLE.parts["item"], *WHOLE.parts["neighbours"], *WHOLE.parts["transitions"]]
    np.testing.assert_allclose(outputs[0][:1][:, counted], outputs[1][:1][:, counted], atol=1e-2)
    users = target.columns["user"]
    fold = Folds(8).fold(target.position, target.time)
    earlier = []
    for user, own_fold in zip(users, fold, strict=True):
        cutoff = target.time[(users == user) & (fold == own_fold)].min()
        earlier.append(len(set(target.columns["item"][(users == user) & (target.time < cutoff)])))
    np.testing.assert_array_equal(np.round(np.expm1(2 * before[:][:, 0].astype(float))), earlier)


def test_parts_merge_and_remap_to_one_fit():
    first, second, empty = log(1000, 0), log(1000, 1), log(0, 2)
    whole = WHOLE.partial_fit([Rows.concatenate([first, second]), empty], Folds(8))
    parts = [WHOLE.partial_fit([rows, empty], Folds(8)) for rows in (first, second)]
    same = {name: np.arange(field.categories) for name, field in FIELDS.items()}
    carried = parts[0].remap(SCHEMA, Remapping(same, same)).partial_fit([second, empty], Folds(8))
    for other in (parts[0].merge(parts[1]), carried):
        np.testing.assert_allclose(other.transform(first), whole.transform(first), atol=1e-3)


def event_log(users, items, times=None):
    def hashed(values):
        return mix(np.ones(len(values)), [np.array(values)] * 3)

    times = np.zeros(len(users)) if times is None else 1.7e9 + np.array(times, float)
    return EventLog(hashed(range(len(users))), hashed(users), hashed(items), times, np.zeros(len(users), np.int32))


def test_double_logging_is_no_repeating():
    users, items = np.arange(300) // 5, np.arange(300) % 7
    twice = np.tile(users, 2), np.tile(items, 2)
    assert not event_logs.users_repeat([event_logs.Repetition.of(event_log(*twice))])
    assert not event_logs.users_repeat([event_logs.Repetition.of(event_log(*twice, np.repeat([0, 5], 300)))])
    assert event_logs.users_repeat([event_logs.Repetition.of(event_log(*twice, np.repeat([0, 86_400], 300)))])
    assert event_logs.users_repeat(
        [event_logs.Repetition.of(event_log(users, np.random.default_rng(0).integers(2, size=300)))]
    )


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 99), st.booleans(), st.integers(5, 400))
def test_copies_stay_together_and_a_user_has_one_query_in_a_fold(seed, timed, most):
    random = np.random.default_rng(seed)
    events = event_log(*random.integers(25, size=(2, 300)), random.integers(9, size=300) * 86_400 if timed else None)
    split = event_logs.hold_out(events, repeats=False, splits=2, has_other_history=False)
    chosen = event_logs.choose_queries(events, repeats=False, most=most)
    fold = Folds(event_logs.FOLDS).fold(records.positions(chosen.key), events.time)
    pairs = events.pairs.tolist()
    assert len(set(zip(pairs, split, fold, strict=True))) == len(set(pairs)) and set(split) == {0, 1, 2}
    queries = list(zip(events.user[chosen.is_query].tolist(), fold[chosen.is_query], strict=True))
    assert len(set(queries)) == len(queries) and all(fold < event_logs.QUERY_FOLDS for _, fold in queries)


def test_recall_ndcg_and_coverage_on_paper():
    lists = {"ours": np.array([[4, 2, -1], [1, 2, 3], [5, -1, -1]]), "other": np.zeros((3, 3), int)}
    figures = top_lists.measure(lists, np.array([4, 3, -1]), np.arange(3), catalogue=10)
    ours = figures["lists"]["ours"]
    assert (ours["recall"]["value"], ours["ndcg"]["value"], ours["coverage"]) == pytest.approx((2 / 3, 0.5, 0.5))
    assert figures["gain_over"]["other"]["value"] == 0.5
