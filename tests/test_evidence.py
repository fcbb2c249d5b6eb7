"""Baselines, groups, slices, importance and test scores; tuning and recommending."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import QUICK, coin_flips, command, quick, write_logs
from sklearn.metrics import ndcg_score, roc_auc_score

import cctl_tf
from cctl_tf import UserError

pytestmark = pytest.mark.slow


def log(rows, seed):
    frame, random = coin_flips(rows, seed, users=300, signal=1.0), np.random.default_rng(seed)
    extra = {"request": np.arange(rows) // 10, "prod": random.random(rows), "noise": random.integers(5, size=rows)}
    return frame.assign(**extra, country=random.choice(["de", "<b>"], rows)).drop(columns="time")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, test = tmp_path_factory.mktemp("evidence"), log(2000, 3)
    test.loc[:299, "item"] += 1000
    frames = {"source": log(8000, 0), "target": log(1500, 1), "valid": log(1000, 2), "test": test}
    logs = write_logs(folder, frames, context="noise", group="request", baseline="prod", slices="country")
    return folder / "run", cctl_tf.train(logs, folder / "run", quick()), test


def test_the_figures_follow_from_the_test_scores(trained):
    run, found, test = trained
    rows = pd.read_parquet(run / "test-scores.parquet")
    assert {"user", "item", "click", "score", "prod", "request", "country"} <= set(rows) and len(rows) == len(test)
    ours, theirs = (roc_auc_score(rows.click, rows[name]) for name in ("score", "prod"))
    assert found["test_auc"] == pytest.approx(ours, abs=1e-5) and found["baseline"]["auc"] == pytest.approx(theirs)
    gain = found["baseline"]["gain"]
    assert 0 < gain["low"] < gain["value"] == pytest.approx(ours - theirs, abs=1e-5)
    groups = [own for _, own in rows.groupby("request") if own.click.nunique() == 2]
    ndcg = np.mean([ndcg_score([own.click.astype(int)], [own.score]) for own in groups])
    assert found["models"][found["exported"]]["test"]["ndcg"] == pytest.approx(ndcg, abs=1e-4)
    german = rows[rows.country == "de"]
    assert found["slices"]["country"]["de"]["auc"] == pytest.approx(roc_auc_score(german.click, german.score), abs=1e-5)
    assert found["slices"]["new and known items"]["new"]["rows"] >= 300
    np.testing.assert_allclose(cctl_tf.load(run).predict(rows.drop(columns="score")), rows.score, atol=1e-5)


def test_importance_and_the_report(trained):
    run, found, _ = trained
    assert found["importance"]["item"] > 0.1 > 0.02 > abs(found["importance"]["noise"])
    page = (run / "report.html").read_text()
    assert "<b>" not in page.replace("&lt;b&gt;", "").split("country")[-1][:300] and "&lt;b&gt;" in page
    assert page.index("baseline") < page.index("Did the source help")


def test_evaluate_and_predict(trained, capsys, tmp_path):
    run, found, _ = trained
    given = [f"--model={run}", f"--input={run.parent / 'test.csv'}"]
    assert command("evaluate", *given, "--baseline=prod", "--slices=country", "--json") == 0
    again = json.loads(capsys.readouterr().out)
    assert again["baseline"]["gain"] == pytest.approx(found["baseline"]["gain"], abs=1e-4)
    assert again["gauc"] == pytest.approx(found["models"][found["exported"]]["test"]["gauc"], abs=1e-4)
    assert command("predict", *given, f"--output={tmp_path / 'out.csv'}") == 0
    assert "300" in capsys.readouterr().err


def test_recommend_gives_the_best_of_all_pairs(trained, tmp_path):
    run = trained[0]
    users, items = pd.DataFrame({"user": ["u1", "u2", "new"], "noise": 1}), pd.DataFrame({"item": range(100)})
    assert cctl_tf.recommend(run, users, items, tmp_path / "top.parquet", top=4) == 12
    top, pairs = pd.read_parquet(tmp_path / "top.parquet"), users.merge(items, how="cross")
    pairs["score"] = cctl_tf.load(run).predict(pairs)
    for user, own in top.groupby("user"):
        assert own["rank"].tolist() == [1, 2, 3, 4]
        np.testing.assert_allclose(own.score, pairs[pairs.user == user].score.nlargest(4), atol=1e-6)
    with pytest.raises(UserError, match="item"):
        cctl_tf.recommend(run, users, pd.DataFrame({"sku": [1]}), tmp_path / "bad.csv")


def test_tune_goes_on_and_writes_settings_that_train_reads(trained, tmp_path, capsys):
    flags = [f"--prepared={trained[0] / 'data'}", f"--output_dir={tmp_path}", *(f"--gin_param={b}" for b in QUICK)]
    assert command("tune", *flags, "--method=pooled", "--trials=1") == 0
    assert command("tune", *flags, "--method=pooled", "--trials=2") == 0
    said = capsys.readouterr().out
    assert said.count("Trial 0") == said.count("Trial 1") == 1
    best = cctl_tf.load_settings("pooled", gin_files=[tmp_path / "best.gin"])
    assert best.network.units == (8,)
