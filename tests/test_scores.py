"""Scores and figures stay right on awkward but ordinary logs."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from helpers import coin_flips, in_order, quick, results, score, write_logs

import cctl_tf
from cctl_tf import Settings, UserError
from cctl_tf.report import words

pytestmark = pytest.mark.slow

TARGET_ONLY = quick("target_only")


def down_sampled(rows):
    return rows[(rows.click == 1) | (np.arange(len(rows)) % 10 == 0)]


def test_a_number_that_is_mostly_zero_keeps_its_spread(tmp_path):
    rows = coin_flips(4000, 0)
    rows["spend"] = np.where(rows.index % 50 == 0, 1 + rows.index, 0)
    data = cctl_tf.prepare(write_logs(tmp_path, {"target": rows}, context="spend:numeric"), tmp_path / "data")
    ranks = np.unique(in_order(data, "target")["numbers"][:, 0])
    assert ranks[1] - ranks[0] > 0.9 and ranks[-1] - ranks[1] > 1.8


@pytest.mark.parametrize("valid", [lambda rows: rows[:6000], down_sampled])
def test_each_set_of_files_has_its_own_negative_rate(valid, tmp_path):
    frames = {"target": down_sampled(coin_flips(20_000, 0, signal=1)), "valid": valid(coin_flips(20_000, 1, signal=1))}
    cctl_tf.train(write_logs(tmp_path, frames, negative_rate=0.1), run := tmp_path / "run", TARGET_ONLY)
    fresh = coin_flips(20_000, 2, signal=1)
    assert score(run, fresh).mean() == pytest.approx(fresh.click.mean(), rel=0.1)
    for rows in (fresh, down_sampled(fresh)):
        rows.to_csv(path := tmp_path / "fresh.csv")
        assert cctl_tf.evaluate(run, path)["predicted_over_observed"] == pytest.approx(1, abs=0.1)
    with pytest.raises(UserError, match=r"fresh.csv: its click rate .* does not fit a --negative_rate of 1"):
        cctl_tf.evaluate(run, path, negative_rate=1)


@pytest.mark.parametrize("flags", [{"negative_rate": 0.5}, {"negative_rate": 0.1, "valid_negative_rate": 0.01}])
def test_click_rates_that_contradict_the_negative_rate_are_refused(flags, tmp_path):
    frames = {"target": down_sampled(coin_flips(9000, 0)), "valid": coin_flips(3000, 1)}
    with pytest.raises(UserError, match=r"valid.csv: .* --valid_negative_rate"):
        cctl_tf.prepare(write_logs(tmp_path, frames, **flags), tmp_path / "data")


def test_the_control_depends_on_the_target_alone(tmp_path):
    target = coin_flips(2000, 0, users=200, signal=1).assign(tags="a|b")
    source = coin_flips(3000, 1, users=300).assign(page="home", tags="c|b|a|d")
    flags = {"time": "time", "item": "item,tags:tags"}
    with_source = write_logs(tmp_path, {"target": target, "source": source}, context="page", **flags)
    control = cctl_tf.train(with_source, tmp_path / "a", quick())["models"]["control"]
    alone = cctl_tf.train(write_logs(tmp_path, {"target": target}, shared="", **flags), tmp_path / "b", TARGET_ONLY)
    assert control["test"] == pytest.approx(alone["models"]["model"]["test"], abs=1e-6)
    with pytest.raises(UserError, match="--source is required by cctl"):
        cctl_tf.train(dataclasses.replace(with_source, source=""), tmp_path / "c")


def test_evaluate_knows_training_rows_in_any_file_and_blank_users_are_not_one(tmp_path):
    rows, said = coin_flips(3000, 0, users=300, signal=1), []
    cctl_tf.train(write_logs(tmp_path, {"target": rows}), run := tmp_path / "run", TARGET_ONLY, refit=False)
    rows[:1000].to_parquet(tmp_path / "copy.parquet")
    assert cctl_tf.evaluate(run, tmp_path / "copy.parquet", say=said.append)["trained_on"] == pytest.approx(
        0.8, abs=0.07
    )
    assert "was trained on about" in said[0]
    coin_flips(3000, 1, users=300, signal=1).to_csv(tmp_path / "fresh.csv")
    assert "trained_on" not in cctl_tf.evaluate(run, tmp_path / "fresh.csv")
    pd.read_csv(tmp_path / "fresh.csv").assign(user="").to_csv(tmp_path / "blank.csv")
    assert cctl_tf.evaluate(run, tmp_path / "blank.csv")["gauc"] is None


def test_a_method_is_what_its_name_says():
    assert not Settings(method="target_only").uses_source
    assert dataclasses.replace(cctl_tf.load_settings("pooled"), method="paper") == cctl_tf.load_settings("paper")
    assert type(cctl_tf.load_settings(gin_params=["Optimizer.dense_rate=1"]).optimizer.dense_rate) is float
    with pytest.raises(UserError, match="did you mean 'pooled'"):
        Settings(method="poolled")


def test_compare_prepares_for_each_entry_and_picks_the_best_on_validation_rows(tmp_path):
    logs = write_logs(tmp_path, {"target": coin_flips(1500, 0, users=50, signal=1)}, time="time")
    methods = {"target_only": TARGET_ONLY, "bare": quick("target_only", "Preparation.history_length=0")}
    table = cctl_tf.compare(logs, tmp_path / "out", methods, [0])
    assert table[0]["log_loss"] != table[1]["log_loss"]
    best = max(table, key=lambda row: row["valid_auc"])["method"]
    assert f"The best method is {best}" in (tmp_path / "out" / "report.html").read_text()


@pytest.mark.parametrize(
    ("gain", "error", "answer"),
    [
        (0.02, 0.01, "Yes."),
        (-0.02, 0.01, "No, it hurt."),
        (0.02, 0.03, "Not clearly."),
        (-0.0008, 1e-4, "Not clearly."),
    ],
)
def test_the_verdict_agrees_with_its_figures_whatever_chose_the_export(gain, error, answer):
    found = {
        "verdict": {"split": "test", "gain": {"value": gain, "low": gain - error, "high": gain + error}},
        "choice": {"value": -gain},
        "exported": "control" if gain > 0 else "model",
        "models": {"model": {"test": {"rows": 1000, "clicks": 100}}},
    }
    said = words.verdict(results(**found))
    assert said.answer == answer and f"Validation rows, which choose the export, gave {-gain:+.4f}" in said.evidence
