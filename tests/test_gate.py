"""Sound nights are published and learnt, whatever changes from day to day."""

import numpy as np
import pandas as pd
import pytest
from helpers import DAY, START, quick

import cctl_tf
from cctl_tf.evaluation.metrics import Outcomes
from cctl_tf.runs import findings
from cctl_tf.runs.findings import Shares
from cctl_tf.runs.folder import Run

pytestmark = pytest.mark.slow


def day(number, level=-1.5, new_items=False, rows=8000):
    random, lasting = np.random.default_rng(number + 1), np.random.default_rng(0)
    keenness, appeal = lasting.normal(0, 0.3, 200), (random if new_items else lasting).normal(0, 1, 50)
    user, item = random.integers(200, size=rows), random.integers(50, size=rows)
    click = random.random(rows) < 1 / (1 + np.exp(-level - keenness[user] - appeal[item]))
    time = START + number * DAY + np.sort(random.integers(DAY, size=rows))
    return pd.DataFrame({"user": user, "item": item + 50 * number * new_items, "time": time, "click": click})


def night(folder, name, rows, warm=True, time="time", **options):
    logs = cctl_tf.Logs(target=rows, label="click", user="user", item="item", time=time)
    options |= {"warm_start": folder / "runs"} if warm and (folder / "runs").exists() else {}
    return cctl_tf.train(
        logs, folder / "runs" / str(name), quick("target_only"), export_dir=folder / "served", **options
    )


def test_a_night_of_new_items_is_published_with_held_out_figures_alone(tmp_path):
    night(tmp_path, 0, day(0, new_items=True), refit=True)
    found = night(tmp_path, 1, rows := day(1, new_items=True), refit=True)
    valid = rows[rows.time.between(rows.time[4800], rows.time[7200], inclusive="left")]
    live = cctl_tf.evaluate(tmp_path / "served" / "1", valid)["auc"]
    assert (
        found["published"]
        and found["note"].count("AUC") == 1
        and f"AUC {found['valid_auc'] - live:+.4f}" in found["note"]
    )


@pytest.mark.exhaustive
def test_a_lasting_change_of_click_rate_costs_one_night_which_is_still_learnt(tmp_path):
    night(tmp_path, 0, day(0, -3))
    held = night(tmp_path, 1, day(1, -1.2))
    assert not held["published"] and not held["spoiled"] and "clicks where there are" in held["note"]
    assert not cctl_tf.export(tmp_path / "runs" / "1", tmp_path / "served")["published"]  # It cannot confirm itself.
    late = pd.concat([day(1, -1.2), day(1, -1.2, rows=20)])  # Nor can the same night with a few more rows.
    logs = cctl_tf.Logs(target=late, label="click", user="user", item="item", time="time")
    assert not cctl_tf.train(logs, tmp_path / "again", quick("target_only"), export_dir=tmp_path / "served")[
        "published"
    ]
    assert "has lasted" in night(tmp_path, 2, day(2, -1.2))["note"]
    assert Run(tmp_path / "runs" / "2").record()["warm_start"].endswith("1")
    fresh = day(9, -1.2, rows=20_000)
    assert cctl_tf.load(tmp_path / "served").predict(fresh).mean() == pytest.approx(fresh.click.mean(), rel=0.12)


@pytest.mark.exhaustive
def test_nights_that_have_lost_their_ids_are_never_published(tmp_path):
    night(tmp_path, 0, day(0))
    for number, lost in enumerate([{"user": None}, {"user": None}, {"user": "null"}], 1):
        found = night(tmp_path, number, day(number).assign(**lost))
        assert found["spoiled"] and found["note"].startswith("user is empty" if number < 3 else "user has one value")


def test_a_live_version_that_has_learnt_the_validation_rows_holds_nothing_back(tmp_path):
    rows = pd.concat([day(0), day(1, rows=300)]).assign(user=lambda rows: np.arange(len(rows)) // 3)
    rows["click"] |= rows.user % 4 == 0
    night(tmp_path, 0, rows[:8000], refit=True)
    found = night(tmp_path, 1, rows, warm=False)
    assert found["published"] and "which flatters it" in found["note"]


@pytest.mark.parametrize(
    ("live", "new", "change"),
    [(1.5, 1.5, None), (0, 1.5, None), (0, 0, ""), (-1.5, 1.5, ""), (0.3, 0.3, "lift click")],
    ids=["usual", "new items", "scrambled", "inverted", "harder"],
)
def test_labels_are_suspect_only_if_both_models_fail_or_the_live_one_is_upside_down(live, new, change):
    random = np.random.default_rng(0)
    label = random.integers(2, size=5000).astype(float)
    scores = (skill * label + random.normal(size=5000) for skill in (new, live))
    found = findings.in_ranking(
        Outcomes(label, np.ones(5000), np.arange(5000)), *scores, 0.84, "click", findings.ALL_ROWS
    )
    assert [finding.change for finding in found] == ([] if change is None else [change])


def test_a_few_rows_on_which_the_new_model_is_merely_unproven_condemn_nothing():
    random = np.random.default_rng(0)
    label = np.arange(200) % 2.0
    new = 0.3 * label + random.normal(size=200)
    assert not findings.in_ranking(Outcomes(label, np.ones(200), np.arange(200)), new, 0 * new, 0.66, "click", "test")


def test_lost_ids_are_a_fault_also_against_an_export_that_records_no_shares():
    found = findings.in_columns(Shares({"u": 0.0}, {"u": 1.0}), Shares({}, {}), ["u"], "rows")
    assert [finding.change for finding in found] == [""]


def test_another_column_that_goes_blank_is_a_change_and_one_that_always_was_is_nothing():
    new, live = Shares({"price": 0.9, "coupon": 0.95}, {}), Shares({"price": 0.1, "coupon": 0.9}, {})
    found = findings.in_columns(new, live, [], "rows")
    assert [finding.change for finding in found] == ["blank price"]


@pytest.mark.parametrize(
    ("expected", "is_first", "is_found"), [(15, True, True), (15, False, False), (40, False, True)]
)
def test_a_rare_further_label_may_have_no_clicks(expected, is_first, is_found):
    outcomes = Outcomes(np.zeros(1000), np.ones(1000), np.arange(1000))
    assert bool(findings.in_click_rate(outcomes, np.full(1000, expected / 1000), "buy", "test", is_first)) == is_found
