"""Decayed counts, the folds of periods, spare room, and the figures of a history."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cctl_tf import Logs, UserError
from cctl_tf.evaluation.drift import population_stability
from cctl_tf.evaluation.intervals import Difference
from cctl_tf.runs.history import pooled
from cctl_tf.statistics import Field, Folds, Remapping, Rows, Schema, Side, recent
from cctl_tf.statistics.arrays import room_for
from cctl_tf.statistics.encodings import Encoding, TargetEncodings
from cctl_tf.statistics.recent import Recent, RecentCounts
from cctl_tf.statistics.tastes import Taste, Tastes

ITEMS, PERIOD = 6, 10.0


def schema(items=ITEMS, origin=0.0):
    fields = {"user": Field(items, "user", shared=True), "item": Field(items, "item", shared=True)}
    side = Side(fields, {"user": "user", "item": "item"})
    return Schema(side, side, sources=1, time_origin=origin)


def rows(item, time, label):
    item, ones = np.array(item), np.ones(len(item), "f")
    return Rows({"user": item[::-1], "item": item}, np.float32(label)[:, None], ones, 0 * ones, np.float32(time))


def log(count, seed):
    random = np.random.default_rng(seed)
    return rows(random.integers(ITEMS, size=count), random.integers(300, size=count), random.random(count) < 0.3)


def counts(origin=0.0):
    return RecentCounts(schema(origin=origin), Recent("item", PERIOD, [0.3, 0.2]))


def test_on_paper():
    """Of two clicks, one is two periods older than the other, which is a half-life."""
    statistic = RecentCounts(schema(), Recent("item", PERIOD, [0.5], [2.0]))
    fitted = statistic.partial_fit([rows([1, 1], [5, 25], [1, 1])], Folds(1))
    lift = np.arcsinh((1.5 - 0.5 * 1.5) / (1.5 * 0.25 + 0.15))
    np.testing.assert_allclose(fitted.transform(rows([1, 2], [0, 0], [0, 0])), [[np.log(2.5) / 4, lift], [0, 0]], 1e-5)


@given(st.integers(0, 1000), st.integers(1, 120), st.integers(0, 1), st.floats(0, 1e9))
def test_a_row_reads_just_the_periods_before_its_own(seed, count, domain, origin):
    logs, start = [log(count, seed), log(80, seed + 1)], counts(origin)
    read = start.fit_transform(logs, Folds(3))[1][domain][:1]
    own = start._periods(logs[domain].time[0])
    before = start.partial_fit([part.take(start._periods(part.time) < own) for part in logs], Folds(1))
    # A row with no item moves the clock, and counts nothing.
    tick = dataclasses.replace(logs[domain].take(slice(1)), columns={"item": np.zeros(1, int)})
    expected = before.partial_fit([dataclasses.replace(tick, time=tick.time - PERIOD), tick.take(slice(0))], Folds(1))
    np.testing.assert_allclose(read, expected.transform(logs[domain].take(slice(1)), domain), atol=2e-3)


@given(st.integers(0, 1000), st.integers(1, 29))
def test_counting_in_turn_and_merging_equal_one_count(seed, cut):
    logs, fresh = [log(60, seed), log(30, seed + 1)], log(20, 0)
    first, second = ([part.take((part.time < cut * PERIOD) == side) for part in logs] for side in (True, False))
    whole, early = counts().partial_fit(logs, Folds(1)), counts().partial_fit(first, Folds(1))
    for both in (early.partial_fit(second, Folds(1)), early.merge(counts().partial_fit(second, Folds(1)))):
        np.testing.assert_allclose(both.transform(fresh), whole.transform(fresh), atol=1e-4)
    in_turn, at_once = early.fit_transform(second, Folds(1))[1][0][:], counts().fit_transform(logs, Folds(1))[1][0][:]
    np.testing.assert_allclose(in_turn, at_once[logs[0].time >= cut * PERIOD], atol=2e-3)


def test_a_row_from_next_year_decays_nothing():
    logs, fresh = [log(500, 0), log(1, 1)], log(20, 0)
    stray = [logs[0], dataclasses.replace(logs[1], time=np.float32([1e7]), weight=np.zeros(1, "f"))]
    with_stray, without = (counts().partial_fit(own, Folds(1)).transform(fresh) for own in (stray, logs[:1]))
    np.testing.assert_allclose(with_stray, without, atol=1e-6)


@pytest.mark.parametrize("fades", [True, False])
def test_decayed_counts_are_chosen_only_where_appeal_changes(fades):
    random = np.random.default_rng(0)
    item, time = random.integers(1, ITEMS, 20_000), random.integers(1000, size=20_000)
    appeal = random.normal(size=(ITEMS, 10))[item, time // 100 * fades]
    target = rows(item, time, random.random(20_000) < 1 / (1 + np.exp(1 - appeal)))
    chosen = [counts.column for counts in recent.choose(schema(), [target], PERIOD)]
    assert "item" in chosen if fades else not chosen


@given(st.integers(0, 1000), st.sampled_from([50, 10**6]), st.integers(0, 10**9))
def test_a_view_ends_where_a_period_starts_and_never_holds_its_reader(seed, span, origin):
    times = [np.float32(np.random.default_rng(seed).integers(low, span, 500)) for low in (0, -span)]
    folds = Folds.by_period(7.0, origin, times)
    assert not ((folds.edges + origin) % 7).any() and folds.count <= 255
    view_ends = folds.edges[folds.view(np.full(500, 0.9, "f"), times[0]) - 1]
    assert (view_ends <= times[0]).all() and (span > 50 or (times[0] - view_ends < 7).all())


@pytest.mark.parametrize(
    "statistic",
    [
        TargetEncodings(schema(), [Encoding(["item"], ["effect"]), Encoding(["user", "item"], ["lift", "count"])]),
        Tastes(schema(), Taste(2, 3, True, with_sources=True)),
    ],
    ids=["encodings", "tastes"],
)
def test_spare_room_changes_no_value_and_lasts(statistic):
    logs, fresh = [log(12, 0), log(12, 1)], log(40, 2)
    same = dict.fromkeys(["user", "item"], np.arange(ITEMS))
    fitted = statistic.partial_fit(logs, Folds(2))
    roomy = fitted.with_room(fitted)
    np.testing.assert_allclose(roomy.transform(fresh), fitted.transform(fresh), atol=1e-6)
    plain, later = (
        own.remap(schema(), Remapping(same, same)).partial_fit([fresh, fresh], Folds(2)) for own in (fitted, roomy)
    )
    np.testing.assert_allclose(later.transform(fresh), plain.transform(fresh), atol=1e-6)
    assert later.with_room(roomy).table_specs() == roomy.table_specs() != fitted.table_specs()


@given(st.integers(0, 10**7), st.integers(0, 10**7))
def test_room_is_enough_and_stays(count, size):
    assert count < room_for(count, size) == room_for(count, room_for(count, size))


@pytest.mark.parametrize(("text", "seconds"), [("30m", 1800), ("1H", 3600), (" 1.5 d", 129_600), ("", 0)])
def test_periods_are_read(text, seconds):
    assert Logs(update_every=text).update_seconds == seconds


@pytest.mark.parametrize(("flags", "message"), [({"update_every": "1"}, "such as 1h"), ({"time": ""}, "needs --time")])
def test_a_period_needs_a_unit_and_times(flags, message):
    with pytest.raises(UserError, match=message):
        Logs(**{"target": "t", "label": "y", "user": "u", "time": "t", "update_every": "1h"} | flags).task()


def test_the_stability_index_on_paper():
    before, after = np.repeat([1, 2], [5000, 5000]), np.repeat([1, 2], [8000, 2000])
    assert population_stability(before, after) == pytest.approx(0.3 * np.log(1.6) - 0.3 * np.log(0.4), abs=1e-3)
    assert population_stability(before, before) == 0


def test_nights_that_agree_narrow_the_interval_and_others_do_not():
    assert pooled([Difference.of(0.01, 0.004)] * 4).error == pytest.approx(0.002)
    assert pooled([Difference.of(0.02, 0.001), Difference.of(-0.02, 0.001)]).error == pytest.approx(0.02)
