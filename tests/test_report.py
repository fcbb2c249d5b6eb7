"""What the report shows of a run: its baseline, position bias, slices and plots."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import DAY, START, coin_flips, quick, results
from sklearn.metrics import roc_auc_score

import cctl_tf
from cctl_tf.evaluation import comparisons
from cctl_tf.report import plots, tables, words


@pytest.fixture(scope="module")
def rows():
    """Simulated. Each later position keeps 60% of the clicks, and a fifth of the rows have no user and no brand."""
    rows = coin_flips(20_000, 0, days=30, users=300, signal=1).sort_values("time", ignore_index=True)
    random = np.random.default_rng(1)
    rows["position"] = random.integers(1, 5, len(rows))
    rows["click"] &= random.random(len(rows)) < 0.6 ** (rows.position - 1)
    rows["brand"] = (rows.item % 5).astype(str)
    rows.loc[random.random(len(rows)) < 0.2, ["user", "brand"]] = None
    return rows.assign(shop=np.where(rows.index % 500, "large", "tiny"))


@pytest.fixture(scope="module")
def run(rows, tmp_path_factory):
    columns = {"user": "user", "item": "item,brand", "training_only": "position", "slices": "time,shop"}
    logs = cctl_tf.Logs(target=rows, label="click", time="time", **columns)
    return cctl_tf.train(logs, tmp_path_factory.mktemp("run"), quick("target_only"), refit=False)


@pytest.mark.slow
def test_the_trivial_baseline_is_the_items_click_rate_and_figures_say_what_they_rest_on(run, rows):
    training, test = rows[:16_000], rows[18_000:]
    rates = test.item.map(training.groupby("item").click.mean())
    assert run["item_rate"]["auc"] == pytest.approx(roc_auc_score(test.click, rates), abs=0.003)
    assert run["item_rate"]["gain"]["value"] == pytest.approx(run["test_auc"] - run["item_rate"]["auc"], abs=1e-6)
    figures = run["models"]["model"]["test"]
    assert figures["users"] == test.user.nunique()
    assert figures["groups"] == (test.groupby("user").click.nunique() == 2).sum()


@pytest.mark.slow
def test_position_bias_is_measured_and_drawn(run):
    bias = pd.DataFrame(run["position_bias"]["position"])
    assert bias.value.tolist() == ["1", "2", "3", "4"] and bias.rows.sum() == 16_000
    assert bias.odds[0] == 1 and bias.odds.is_monotonic_decreasing and 0.08 < bias.odds[3] < 0.25
    with open(f"{run.folder}/report.html", encoding="utf-8") as file:
        page = file.read()
    assert page.index('class="dot"') < page.index("<table") and "relative odds of a click" in page
    assert "Left out as too small to measure: 1 slice, with 4 rows." in page and ">tiny" not in page


@pytest.mark.slow
def test_nulls_are_not_unknown_ids(run, rows):
    assert [column["unknown"] for column in run["data"]["columns"] if "unknown" in column] == [0, 0, 0]
    by_user = run["slices"]["new and known users"]
    assert by_user.keys() == {"known", "no id"} and by_user["no id"]["rows"] == rows[18_000:].user.isna().sum()
    notes = []
    cctl_tf.predict(run, pd.DataFrame({"user": [None, None, "u1", "who"], "item": 1, "brand": None}), say=notes.append)
    assert notes == ["Note: 1 of 4 rows have an unknown user.", "Note: 2 of 4 rows have no user."]


@pytest.mark.slow
def test_slices_of_times_are_days(run, rows):
    days = pd.to_datetime(rows.time[18_000:], unit="s").dt.strftime("%Y-%m-%d").value_counts().sort_index()
    for slices in (run["slices"], cctl_tf.evaluate(run, rows[18_000:], slices="time")["slices"]):
        assert [(day, figures["rows"]) for day, figures in slices["time"].items()] == list(days.items())


def test_any_column_of_timestamps_is_cut_into_days():
    masks = comparisons.by_value(pa.array(["2026-03-02 10:00:00", "2026-03-01T23:59:59Z", "2026-03-02 11:00", None]))
    assert {day: mask.sum() for day, mask in masks.items() if mask.any()} == {
        "(empty)": 1,
        "2026-03-01": 1,
        "2026-03-02": 2,
    }
    days = comparisons.by_value(pa.array([""] * 41), seconds=np.append(START + DAY * np.arange(40.0), 0))
    assert list(days)[-2:] == ["2023-12-23", "(other)"] and days["(other)"].sum() == 11
    assert "7" in comparisons.by_value(pa.array(["7"]), seconds=np.array([7.0]))  # A counter, and no date
    assert "2023-11-15" in comparisons.by_value(pa.array(["x"]), seconds=np.array([START + DAY + 0.5]))


def test_the_sources_share_is_shown_only_where_it_is_a_part_of_the_whole():
    measured = results(
        importance={"part": 0.1, "beyond": 0.05, "negative": 0.02, "noise": -0.01},
        importance_from_source={"part": 0.04, "beyond": 0.06, "negative": -0.01, "noise": -0.005},
    )
    assert np.array([(bar.length, bar.part) for bar in plots.importance(measured)]) == pytest.approx(
        np.array([(1, 0.4), (0.5, 0), (0.2, 0), (0, 0)])
    )


def test_dots_share_an_axis_that_includes_zero_and_leave_out_small_slices():
    def entry(rows, clicks, value):
        return {"rows": rows, "clicks": clicks, "gain": {"value": value, "low": value - 0.01, "high": value + 0.01}}

    slices = {
        "a": entry(500, 50, 0.05),
        "b": entry(500, 50, 0.005),
        "few rows": entry(99, 50, 9),
        "few clicks": entry(500, 9, 9),
    }
    plot = plots.by_slice(slices, "gain")
    better, unclear = plot.rows
    assert 0 < unclear.low < plot.zero < unclear.at < unclear.high < better.low < better.at < better.high < 1
    assert (better.direction, unclear.direction) == ("better", "not clearly different")
    assert list(tables.large_slices(slices)) == ["a", "b"] and "2 slices, with 599 rows" in words.small_slices(slices)
