"""What the product promises, on small seeded simulations."""

import dataclasses
import json

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from helpers import ids_only, quick, read_csv, results, write_csv
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import cctl_tf
from cctl_tf.dataset.simulator import Simulation
from cctl_tf.report import words

pytestmark = pytest.mark.slow
WITHOUT_TASTES = ["Network.factors=0", "Network.neighbours=0"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("statistics", [True, False])
def test_cctl_beats_the_alternatives_where_pairs_of_fields_mark_the_harm(tmp_path, statistics):
    world = Simulation(300_000, 100_000, users=600, items=200, source_rate=0.02, target_rate=0.02, harm="pair")
    logs = world.write(tmp_path, "parquet")

    rows = pq.read_table(logs.target)
    for name, part in {"target": rows[:25_000], "valid": rows[25_000:40_000], "test": rows[40_000:]}.items():
        pq.write_table(part, tmp_path / f"{name}.parquet")
    logs = dataclasses.replace(
        logs,
        valid=tmp_path / "valid.parquet",
        test=tmp_path / "test.parquet",
        time="",
        user="user_id,segment",
        item="item_id,category",
    )
    bindings = [f"Network.statistics={statistics}"]
    methods = {name: cctl_tf.load_settings(name, gin_params=bindings) for name in ("cctl", "pooled", "finetune")}
    table = cctl_tf.compare(logs, tmp_path / "out", methods, seeds=[0])
    assert [row["method"] for row in table] == ["cctl", "pooled", "finetune", "target_only"]
    assert table[0]["auc"] > max(row["auc"] for row in table[1:]) and table[0]["gain_low"] > 0
    assert [float(row["auc"]) for row in read_csv(tmp_path / "out" / "comparison.csv")] == [row["auc"] for row in table]
    assert "The best method is cctl" in (tmp_path / "out" / "report.html").read_text()


def test_labels_of_pure_noise_give_an_auc_of_one_half(tmp_path):
    """A user's label is one coin toss a day, the same in both domains, so any look at the same day would pay."""
    random = np.random.default_rng(0)
    coins = random.integers(0, 2, (300, 100))

    def log(name):
        user, day = random.integers(0, 300, 30_000), np.sort(random.integers(0, 100, 30_000))
        rows = [{"u": u, "i": u % 9 + t, "t": t, "y": coins[u, t]} for u, t in zip(user, day, strict=True)]
        return write_csv(tmp_path / name, rows)

    logs = cctl_tf.Logs(log("s.csv"), log("t.csv"), label="y", user="u", item="i", shared="u,i", time="t")
    found = cctl_tf.train(logs, tmp_path / "run", quick())
    for model in found["models"].values():
        assert (model["valid"]["auc"], model["test"]["auc"]) == pytest.approx((0.5, 0.5), abs=0.04)
        assert model["valid"]["log_loss"] < 0.7
    gain = found["verdict"]["gain"]
    assert -4 * gain["error"] < gain["value"] < 1.96 * gain["error"]  # A leak would give a gain, and chance either.
    # A leak inside training would let the towers beat a coin on the rows that they train on.
    assert min(figures["loss_tgt"] for figures in found["history"]) > 0.65


def test_scores_suit_a_down_sampled_target_whose_source_clicks_twenty_times_as_often(tmp_path):
    logs = Simulation(20_000, 300_000, users=300, items=100, source_rate=0.4, target_rate=0.02).write(tmp_path)
    rows, random = read_csv(logs.target), np.random.default_rng(0)
    sampled = [row for row in rows[:250_000] if row["click"] == "1" or random.random() < 0.1]
    logs = ids_only(logs, target=write_csv(tmp_path / "sampled.csv", sampled), negative_rate=0.1)
    data = cctl_tf.prepare(logs, tmp_path / "data")
    cctl_tf.train(data.folder, tmp_path / "run", quick("pooled"))
    cctl_tf.predict(tmp_path / "run", write_csv(tmp_path / "new.csv", rows[250_000:]), tmp_path / "scored.csv")
    scored = read_csv(tmp_path / "scored.csv")
    assert 0.8 < sum(float(row["score"]) for row in scored) / sum(int(row["click"]) for row in scored) < 1.25
    assert json.loads((tmp_path / "run" / "metrics.json").read_text())["routes"]["rows"] == "pooled"


@pytest.mark.parametrize(
    ("exported", "share", "statistics", "sentence"),
    [
        ("control", 1, True, "uses nothing of the source"),
        ("model", 0, True, "uses the source's target encodings."),
        ("model", 0.5, True, "uses the source's rows (mean weight 0.01) and target encodings."),
        ("model", 0.5, False, "uses the source's rows (mean weight 0.01)."),
    ],
)
def test_the_summary_names_every_route_from_the_source(exported, share, statistics, sentence):
    routes = {"rows": "selected", "share_taken": share, "carried": False, "statistics": statistics}
    found = {"exported": exported, "routes": routes, "trust": {"mean": 0.01}, "models": {"model": {"method": "cctl"}}}
    assert sentence in words.exported(results(**found))
    assert ("source's rows" in words.exported(results(**found | {"routes": routes | {"carried": True}}))) == (
        exported == "model"
    )


@pytest.mark.parametrize(
    ("rows", "answer", "evidence"), [(1000, "No, it hurt.", "also steered the run"), (50, "Not clearly.", "too few")]
)
def test_a_verdict_says_what_it_rests_on(rows, answer, evidence):
    verdict = {"split": "valid", "gain": {"value": -0.02, "low": -0.03, "high": -0.01}}
    said = words.verdict(results(verdict=verdict, models={"model": {"valid": {"rows": rows, "clicks": rows // 10}}}))
    assert said[0] == answer and evidence in said[1]


def additive(rows, seed, columns, values, level):
    world, random = np.random.default_rng(1), np.random.default_rng(seed + 2)
    ids = random.integers(values, size=(rows, columns))
    logit = world.normal(0, 1.5 / columns**0.5, (columns, values))[np.arange(columns), ids].sum(axis=1) + level
    return pd.DataFrame(ids).add_prefix("c").assign(click=(random.random(rows) < 1 / (1 + np.exp(-logit))).astype(int))


@pytest.mark.parametrize(("rows", "columns", "values", "level"), [(8000, 30, 10, -1), (60_000, 5, 40, -6.9)])
def test_ordinary_data_does_not_lose_to_a_logistic_regression(rows, columns, values, level, tmp_path):
    target, valid, test = (
        additive(n, seed, columns, values, level) for seed, n in enumerate((rows, rows // 5, 100_000))
    )
    logs = cctl_tf.Logs(target=target, valid=valid, label="click", context=",".join(target.columns[:-1]))
    cctl_tf.train(logs, tmp_path, cctl_tf.load_settings("target_only"))
    peer = make_pipeline(OneHotEncoder(), LogisticRegression(C=0.3)).fit(target.iloc[:, :-1], target.click)
    theirs = roc_auc_score(test.click, peer.decision_function(test.iloc[:, :-1]))
    assert cctl_tf.evaluate(tmp_path, test)["auc"] > theirs - 0.005


@pytest.mark.parametrize(
    "bindings", [[], pytest.param(WITHOUT_TASTES, marks=pytest.mark.exhaustive)], ids=["tastes", "embeddings"]
)
def test_tastes_or_else_embeddings_add_to_the_encodings(bindings, tmp_path):
    logs = Simulation(100, 140_000, users=500, items=200, harm="none").write(tmp_path, "parquet")
    rows = pd.read_parquet(logs.target).sample(frac=1, random_state=0)
    parts = {"target": rows[:64_000], "valid": rows[64_000:72_000], "test": rows[72_000:]}
    logs = ids_only(logs, source="", context="", **parts)
    switched_off = ["Optimizer.vector_prior=1e6", "Network.crosses=0", *WITHOUT_TASTES]
    methods = {
        name: cctl_tf.load_settings("target_only", gin_params=own)
        for name, own in (("with", bindings), ("target_only", switched_off))
    }
    assert cctl_tf.compare(logs, tmp_path / "out", methods, seeds=[0])[0]["gain_low"] > 0.003
