"""Events alone, a surface with no logs yet, and top lists."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from helpers import DAY, START, coin_flips, quick
from sklearn.metrics import roc_auc_score

import cctl_tf
from cctl_tf import Logs, UserError
from cctl_tf.dataset import event_splits
from cctl_tf.runs import recommend as recommending

pytestmark = pytest.mark.slow
IDS = {"user": "user", "item": "item"}
GENRES = 20


@pytest.fixture(scope="module", autouse=True)
def few_non_events():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(event_splits._NON_EVENTS, "target", 8)
        yield


def purchases(count, seed, day=0, users=1000, items=600):
    """Each user buys from the genre of their own number, and the first items most."""
    random = np.random.default_rng(seed)
    user = random.integers(users, size=count)
    item = (items // GENRES * random.random(count) ** 1.3).astype(int) * GENRES + user % GENRES
    rows = pd.DataFrame({"user": user, "item": item, "time": START + day * DAY + random.integers(DAY, size=count)})
    return rows.drop_duplicates(["user", "item"]).assign(
        shelf=lambda rows: rows.item % 3, channel=lambda rows: rows.index % 4
    )


def top(folder, users, **options):
    cctl_tf.recommend(folder, pd.DataFrame({"user": users}), output=folder.parent / "top.parquet", **options)
    return pd.read_parquet(folder.parent / "top.parquet").astype({"user": int, "item": int})


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A quarter of the first source is noise."""
    folder = tmp_path_factory.mktemp("shop")
    source, target = purchases(12_000, 1), purchases(3000, 0, day=1)
    source["item"] = np.where(source.channel == 3, np.random.default_rng(0).permutation(source.item), source.item)
    sources = {"web": source, "app": purchases(3000, 2)}
    target = target.drop(columns="channel")
    logs = Logs(
        source=sources,
        target=target,
        events=True,
        time="time",
        user="user",
        item="item",
        context="channel",
        shared="user,item",
    )
    metrics = cctl_tf.train(logs, folder / "run", quick("cctl", "Network.factors=24"), export_dir=folder / "served")
    return folder / "run", logs, metrics


def test_events_beat_the_most_popular_items_and_the_control_and_noise_is_distrusted(shop):
    run, _, metrics = shop
    ranking = metrics["ranking"]
    assert ranking["gain_over"]["popular"]["low"] > 0.1 and ranking["gain_over"]["control"]["low"] > 0
    assert ranking["lists"]["model"]["coverage"] > 5 * ranking["lists"]["popular"]["coverage"]
    assert {segment["values"]["channel"].split("/")[-1] for segment in metrics["trust"]["distrusted"]} == {"3"}
    assert "is not a probability" in (run / "report.html").read_text()


def test_top_lists_leave_out_what_was_had_or_excluded_and_retrieval_finds_them(shop, monkeypatch):
    run, logs, _ = shop
    exact = top(run, np.arange(200))
    assert len(exact) == len(exact[["user", "item"]].drop_duplicates()) == 2000
    assert (
        exact.merge(logs.target, on=["user", "item"]).empty and np.mean((exact.user - exact.item) % GENRES == 0) > 0.85
    )
    np.testing.assert_allclose(cctl_tf.load(run).predict(exact[["user", "item"]]), exact.score, atol=1e-5)
    monkeypatch.setattr(recommending, "_MOST_EXACT_PAIRS", 0)
    assert len(top(run, np.arange(200)).merge(exact, on=["user", "item"])) >= 0.95 * len(exact)
    rest = top(run, np.arange(200), exclude=exact[exact["rank"] <= 3], top=4)
    assert len(rest.merge(exact[exact["rank"].between(4, 7)], on=["user", "item"])) >= 0.95 * 800
    assert rest.merge(exact[exact["rank"] <= 3], on=["user", "item"]).empty
    had = logs.target[:1]
    assert top(run, had.user, items=pd.DataFrame({"item": [*had.item, 9999]})).item.tolist() == [9999]


def test_the_export_gives_a_top_k_and_takes_a_fresh_history(shop):
    run, _, _ = shop
    export = tf.saved_model.load(str(run / "export/1"))
    served = export.signatures["top_k"](user=tf.constant(["3", "4"]), k=tf.constant([5]))
    expected = top(run, [3, 4], top=5)
    assert served["item"].numpy().astype(int).ravel().tolist() == expected.item.tolist()
    np.testing.assert_allclose(served["score"].numpy().ravel(), expected.score, atol=1e-5)
    fresh = export.signatures["top_k_with_history"](
        user=tf.constant(["new"]), history=tf.constant(["7|27|47"]), k=tf.constant([5])
    )
    items = fresh["item"].numpy().astype(int).ravel()
    assert set(items % GENRES) == {7} and not {7, 27, 47} & set(items)


@pytest.mark.exhaustive
def test_a_warm_start_on_events_passes_the_gate_and_keeps_what_was_had(shop):
    run, logs, _ = shop
    target = purchases(1500, 5, day=2).drop(columns="channel")
    target = target[~(target.user * 1000 + target.item).isin(logs.target.user * 1000 + logs.target.item)]
    assert cctl_tf.evaluate(run, target)["gain_over"]["popular"]["low"] > 0.1
    night = run.parent / "night"
    settings = quick("cctl", "Network.factors=24")
    metrics = cctl_tf.train(
        dataclasses.replace(logs, target=target), night, settings, warm_start=run, export_dir=run.parent / "served"
    )
    assert metrics["published"] and metrics["ranking"]["gain_over"]["popular"]["low"] > 0.1
    assert top(night, np.arange(200)).merge(pd.concat([logs.target, target]), on=["user", "item"]).empty


@pytest.mark.exhaustive
def test_random_events_are_not_predicted(tmp_path):
    rows = coin_flips(5000, 0, users=1200).drop(columns="click").assign(shelf=lambda rows: rows.item % 7)
    logs = Logs(
        source=rows, target=pd.concat([rows, rows]), events=True, user="user", item="item,shelf", shared="user,item"
    )
    logs = dataclasses.replace(logs, source=pd.concat([rows, coin_flips(3000, 1, users=1200).assign(shelf=0)]))
    metrics = cctl_tf.train(logs, tmp_path, quick("cctl", "Transfer.control=False"))
    assert metrics["ranking"]["lists"]["model"]["recall"]["low"] < 0.11 and abs(metrics["test_auc"] - 0.5) < 0.05


def test_users_who_repeat_get_their_own_items_again(tmp_path):
    random = np.random.default_rng(0)
    user = random.integers(400, size=4000)
    rows = pd.DataFrame({"user": user, "item": (user * 7 + random.integers(2, size=4000) * user**2) % 150})
    rows["time"] = START + random.integers(30 * DAY, size=4000)
    cctl_tf.train(Logs(target=rows, events=True, time="time", **IDS), tmp_path / "run", quick("target_only"))
    assert len(top(tmp_path / "run", np.arange(100), top=1).merge(rows[["user", "item"]].drop_duplicates())) > 90


def test_a_source_of_events_teaches_a_target_with_labels(tmp_path):
    target = coin_flips(2500, 0, users=1000)
    target["click"] = (
        np.random.default_rng(0).logistic(np.where((target.user.str[1:].astype(int) - target.item) % 4, -2, 1.5)) > 0
    )
    source = coin_flips(30_000, 1, users=1000).drop(columns="click")
    source = source[(source.user.str[1:].astype(int) - source.item) % 4 == 0]
    logs = Logs(source=source, target=target, source_events=True, label="click", shared="user,item", **IDS)
    assert (
        cctl_tf.train(logs, tmp_path, quick("cctl", "Transfer.control=False", "Schedule.passes=6"))["test_auc"] > 0.72
    )


def test_with_no_target_the_sources_give_a_model_that_the_first_rows_do_not_harm(tmp_path):
    later = coin_flips(5000, 2, day=12, signal=1.0)
    logs = Logs(source=coin_flips(12_000, 1, signal=1.0), label="click", time="time", shared="item", **IDS)
    said = []
    metrics = cctl_tf.train(logs, tmp_path / "launch", quick(), export_dir=tmp_path / "served", say=said.append)
    assert "control" not in metrics["models"] and "held-out source rows" in said[-1]
    before = roc_auc_score(later.click, cctl_tf.load(tmp_path / "launch").predict(later))
    first = dataclasses.replace(logs, source="", target=coin_flips(300, 3, day=10, days=1, signal=1.0))
    metrics = cctl_tf.train(
        first, tmp_path / "first", quick(), warm_start=tmp_path / "launch", export_dir=tmp_path / "served"
    )
    after = roc_auc_score(later.click, cctl_tf.load(tmp_path / "first").predict(later))
    assert before > 0.7 and after > before - 0.003 and metrics["published"] and "control" in metrics["models"]
    with pytest.raises(UserError, match="--target is required"):
        cctl_tf.train(logs, tmp_path / "back", quick(), warm_start=tmp_path / "first")


@pytest.mark.exhaustive
def test_events_with_no_target_recommend_the_sources_items(tmp_path):
    source = purchases(8000, 1, items=200)
    cctl_tf.train(
        Logs(source=[source[::2], source[1::2]], events=True, **IDS),
        tmp_path / "run",
        quick("cctl", "Network.factors=24"),
    )
    lists = top(tmp_path / "run", np.arange(100), top=1)
    assert np.mean((lists.user - lists.item) % GENRES == 0) > 0.85 and lists.merge(source, on=["user", "item"]).empty
