"""Clicks as rows of their own, in files of their own, and as counts."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import START, coin_flips, in_order, quick, write_logs
from hypothesis import given, settings
from hypothesis import strategies as st

import cctl_tf
from cctl_tf import Logs, UserError, prepare
from cctl_tf.dataset import trackers
from cctl_tf.features.kinds.ids import Id
from cctl_tf.io import sql

IDS = {"user": "user", "item": "item"}


def shown(rows=1500, seed=0):
    return coin_flips(rows, seed, users=300, signal=1.0).drop_duplicates(["user", "item"]).reset_index(drop=True)


def clicks_of(impressions):
    return impressions[impressions.click == 1].assign(time=lambda rows: rows.time + 7)


def with_click_rows(impressions):
    return pd.concat([impressions.assign(click=0), clicks_of(impressions)], ignore_index=True)


def totals(data):
    splits = [data.manifest.splits[name] for name in ("target", "valid", "test")]
    return sum(split.rows for split in splits), sum(split.clicks for split in splits)


@pytest.mark.parametrize("time", ["time", ""])
@pytest.mark.parametrize("form", ["plain", "rows", "named rows", "named outcomes", "files"])
def test_each_way_to_log_clicks_gives_the_same_impressions(form, time, tmp_path):
    rows = shown()
    names = {0: "view", 1: " Click"}
    flags = {
        "plain": {"target": rows, "label": "click"},
        "rows": {"target": with_click_rows(rows), "label": "click"},
        "named rows": {
            "target": with_click_rows(rows).replace({"click": names}),
            "label": "click",
            "positive": "click",
        },
        "named outcomes": {"target": rows.replace({"click": names}), "label": "click", "positive": "buy,click"},
        "files": {"target": rows.drop(columns="click"), "target_clicks": clicks_of(rows).drop(columns="click")},
    }[form]
    data = prepare(Logs(**flags, **IDS, time=time), tmp_path / "data")
    assert totals(data) == (len(rows), rows.click.sum())
    if time:
        training = in_order(data, "target")
        expected = rows[rows.time <= training["time"].max()]
        np.testing.assert_array_equal(training["time"], expected.time)
        np.testing.assert_array_equal(training["label"][:, 0], expected.click)


def test_a_log_in_which_users_often_see_an_item_again_is_left_as_it_is(tmp_path):
    rows = coin_flips(6000, 0, days=1, users=3).drop_duplicates(["user", "item", "time"])
    for time in ("time", ""):
        data = prepare(Logs(target=rows, label="click", time=time, **IDS), tmp_path / f"data{time}")
        assert data.manifest.click_rows == []


def test_clicks_join_sources_held_out_files_and_groups_and_strays_are_counted(tmp_path):
    first, second, target, valid = (shown(seed=seed).assign(request=lambda rows: rows.index // 3) for seed in range(4))
    valid["time"] += 20 * 86_400
    strays = clicks_of(target)[:5].assign(request=-1)
    logs = Logs(
        source={"a/b": first.drop(columns="click"), "c": second.drop(columns="click")},
        source_clicks=pd.concat([clicks_of(first), clicks_of(second)]),
        target=target.drop(columns="click"),
        valid=valid.drop(columns="click"),
        target_clicks=pd.concat([clicks_of(target), clicks_of(valid), strays]),
        time="time",
        group="request",
        **IDS,
    )
    manifest = prepare(logs, tmp_path / "data").manifest
    assert [source.rates[0] for source in manifest.sources] == pytest.approx([first.click.mean(), second.click.mean()])
    assert (manifest.splits["target"].clicks, manifest.splits["valid"].clicks) == (
        target.click.sum(),
        valid.click.sum(),
    )
    assert any("5 found none" in note for note in manifest.summary["notes"])


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 20), st.booleans()), min_size=1, max_size=12, unique=True)
)
def test_a_click_belongs_to_the_latest_impression_within_a_week(rows):
    item = Id("item", "item")
    with sql.Database() as db:
        values = ", ".join(
            f"('{name}', {day * 86_400}::DOUBLE, {click}, NULL::VARCHAR, {number})"
            for number, (name, day, click) in enumerate(rows)
        )
        db.run(f'CREATE TABLE log AS FROM (VALUES {values}) log({item.staged}, time, label, "group", number)')
        joined = trackers.Joiner(db, Logs(time="time"), ("click",), {"item": item}, ["log"]).join_click_rows()
        labels = {
            (name, time // 86_400): label for name, time, label in db.run(f"SELECT {item.staged}, time, label FROM log")
        }
    expected = {(name, day): False for name, day, click in rows if not click}
    unmatched = 0
    for name, day, _ in filter(lambda row: row[2], rows):
        earlier = [key for key in expected if key[0] == name and 0 <= day - key[1] <= 7]
        unmatched += not earlier
        expected |= {max(earlier): True} if earlier else {}
    assert labels == expected and joined.unmatched == unmatched


def counts(rows=600):
    random = np.random.default_rng(0)
    item, total = random.integers(20, size=rows), random.integers(0, 30, rows)
    return pd.DataFrame(
        {"user": np.arange(rows), "item": item, "n": total, "clicks": random.binomial(total, item / 30)}
    )


def test_counts_give_their_own_rate_and_both_halves_stay_in_one_split(tmp_path):
    rows = counts()
    metrics = cctl_tf.train(Logs(target=rows, label="clicks", impressions="n", **IDS), tmp_path, quick("target_only"))
    tested = pd.read_parquet(tmp_path / "test-scores.parquet")
    own = rows[rows.user.astype(str).isin(tested.user)]
    assert metrics["data"]["splits"]["test"]["rate"] == pytest.approx(own.clicks.sum() / own.n.sum(), abs=1e-5)
    scores = cctl_tf.load(tmp_path).predict(rows)
    assert scores @ rows.n == pytest.approx(rows.clicks.sum(), rel=0.1)
    figures = cctl_tf.evaluate(tmp_path, rows)
    assert figures["predicted_over_observed"] == pytest.approx(scores @ rows.n / rows.clicks.sum(), rel=1e-4)


def test_evaluate_reads_clicks_as_training_did(tmp_path):
    rows = shown()
    cctl_tf.train(Logs(target=with_click_rows(rows), label="click", time="time", **IDS), tmp_path, quick("target_only"))
    later = shown(seed=1)
    plain = cctl_tf.evaluate(tmp_path, later)
    assert cctl_tf.evaluate(tmp_path, with_click_rows(later)) == plain and plain["rows"] == len(later)
    assert cctl_tf.evaluate(tmp_path, later.drop(columns="click"), target_clicks=clicks_of(later)) == plain


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        (counts(), {"label": "clicks"}, "for a number of clicks, --impressions"),
        (counts(), {"label": "clicks", "weight": "n", "label_threshold": 1}, "give --impressions=n"),
        (counts().assign(n=1), {"label": "clicks", "impressions": "n"}, "row 1, column 'clicks'.* from 0 to"),
        (counts(), {"label": "clicks", "impressions": "views"}, "column"),
        (shown().assign(click="view"), {"label": "click"}, "--positive"),
        (shown().assign(click="view"), {"label": "click", "positive": "clik"}, "No row has a value of --positive"),
        (shown().drop(columns="click"), {"label": "click"}, "no column 'click'.*--events.*--target_clicks"),
        (shown().assign(click=1), {"label": "click"}, "give --events"),
        (shown(), {}, "--label is required.*--events"),
        (shown(), {"label": "click", "events": True}, "--events cannot go with --label"),
        (shown(), {"label": "click", "source": (shown(seed=1), shown(seed=2).assign(click=1))}, "--source_events"),
    ],
)
def test_a_log_of_another_kind_names_its_flag(rows, flags, message, tmp_path):
    with pytest.raises(UserError, match=message):
        prepare(Logs(target=rows, **IDS, **flags), tmp_path / "data")


def test_a_key_inside_a_list_of_records(tmp_path):
    rows = shown(300)
    records = [
        {"user": f"{number}.{START}", "click": click, "items": [{"Item_Id": item, "name": "x"}]}
        for number, (item, click) in enumerate(zip(rows.item.tolist(), rows.click.tolist(), strict=True))
    ]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, records)))
    pd.DataFrame(records).to_parquet(tmp_path / "log.parquet")
    for name in ("log.jsonl", "log.parquet"):
        data = prepare(
            Logs(target=tmp_path / name, label="click", user="user", item="items.item_id"), tmp_path / f"{name}.d"
        )
        assert set(pd.read_parquet(data.catalogue_path).iloc[:, 0]) == set(rows.item.astype(str))
        assert not any("numeric" in note for note in data.manifest.summary["notes"])
    records[4]["items"] *= 2
    with pytest.raises(UserError, match=r"row 5.*unnest"):
        prepare(Logs(target=pd.DataFrame(records), label="click", item="items.item_id"), tmp_path / "two")


def test_click_rows_in_a_source_are_joined_beside_a_plain_target(tmp_path):
    source = shown(seed=1)
    logs = write_logs(tmp_path, {"source": with_click_rows(source), "target": shown()}, shared="item")
    manifest = prepare(logs, tmp_path / "data").manifest
    assert manifest.click_rows == ["0"] and manifest.sources[0].rates[0] == pytest.approx(source.click.mean(), abs=0.02)
