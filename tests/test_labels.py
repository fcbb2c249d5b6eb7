"""Several labels: how each is read, and that each is calibrated."""

import numpy as np
import pandas as pd
import pytest
from helpers import coin_flips, in_order, quick, write_examples

import cctl_tf
from cctl_tf import Logs, UserError

pytestmark = pytest.mark.slow

IDS, TARGET_ONLY = {"user": "user", "item": "item"}, quick("target_only")


def rated(rows, seed):
    return coin_flips(rows, seed, signal=1).assign(stars=np.random.default_rng(seed).integers(1, 6, rows))


def test_only_labels_after_the_first_may_be_empty(tmp_path):
    rows = coin_flips(600, 0).assign(buy=lambda rows: rows.click).to_dict("records")
    rows[1]["buy"] = rows[500]["click"] = None
    valid = coin_flips(200, 1).assign(buy=0)
    logs = Logs(target=write_examples(tmp_path / "t.tfrecord", rows), valid=valid, label="click,buy", **IDS)
    with pytest.raises(UserError, match=r"t.tfrecord, row 501, column 'click'"):
        cctl_tf.train(logs, tmp_path / "run", TARGET_ONLY)


def test_a_threshold_is_for_ratings_alone_in_each_log_and_every_command(tmp_path):
    target, source = rated(2000, 0), rated(2000, 1).assign(stars=lambda rows: rows.stars > 2)
    logs = Logs(source, target, label="click,stars", label_threshold=4, **IDS)
    found = cctl_tf.train(logs, run := tmp_path / "run", quick("pooled"), refit=False)
    splits = cctl_tf.prepare(logs, run / "data", quick().preparation).manifest.splits
    assert splits["target"].rates == pytest.approx([target.click.mean(), 0.4], abs=0.03)
    assert splits["source"].rates == pytest.approx([source.click.mean(), 0.6], abs=0.03)
    again = cctl_tf.evaluate(run, run / "test-scores.parquet")["labels"]
    assert {name: again[name]["auc"] for name in again} == pytest.approx(
        {name: label["test_auc"] for name, label in found["labels"].items()}, abs=1e-4
    )
    assert cctl_tf.evaluate(run, target.assign(stars=1))["labels"]["stars"]["clicks"] == 0


def test_sources_in_one_file_may_differ_in_that_but_held_out_files_may_not(tmp_path):
    clicked = rated(1000, 2).assign(stars=lambda rows: (rows.stars > 2).astype(int))
    source = pd.concat([rated(1000, 1).assign(site="a"), clicked.assign(site="b")])
    flags = {"label": "stars", "label_threshold": 4, **IDS}
    data = cctl_tf.prepare(Logs(source, rated(500, 0), source_column="site", **flags), tmp_path / "data")
    assert [one.rates[0] for one in data.manifest.sources] == pytest.approx([0.4, 0.6], abs=0.04)
    with pytest.raises(UserError, match="the frame test, column 'stars': it is all 0 or 1"):
        cctl_tf.prepare(Logs(target=rated(500, 0), test=clicked, **flags), tmp_path / "other")


def test_a_warm_start_keeps_which_labels_are_ratings(tmp_path):
    def prepare(rows, name, earlier=None):
        logs = Logs(target=rows, label="click,stars", label_threshold=4, **IDS)
        return cctl_tf.prepare(logs, tmp_path / name, earlier=earlier)

    first = prepare(rated(500, 0), "first")
    assert not in_order(prepare(rated(500, 1).assign(stars=1), "second", first), "valid")["label"][:, 1].any()


@pytest.mark.exhaustive
def test_a_rare_label_is_calibrated_with_none_in_validation_and_a_night_may_have_none(tmp_path):
    rows = coin_flips(10_000, 0, days=1, signal=1).sort_values("time").reset_index(drop=True)
    rows["buy"] = np.where(rows.index % 2, np.nan, (rows.index % 300 == 0) & (rows.index < 8000))
    flags = {"label": "click,buy", "time": "time", **IDS}
    found = cctl_tf.train(Logs(target=rows, **flags), tmp_path / "0", TARGET_ONLY)
    assert found["labels"]["buy"]["models"]["model"]["test"]["rows"] == 500
    assert 0.5 < cctl_tf.load(tmp_path / "0").predict(rows, label="buy").mean() / rows.buy.mean() < 2
    tonight, said = Logs(target=coin_flips(3000, 1, day=1, days=1, signal=1).assign(buy=0), **flags), []
    for name, earlier in (("warm", tmp_path / "0"), ("cold", None)):
        cctl_tf.train(tonight, tmp_path / name, TARGET_ONLY, warm_start=earlier, say=said.append)
        assert 1e-5 < cctl_tf.load(tmp_path / name).predict(rows, label="buy").mean() < rows.buy.mean()
    assert any("buy is never 1" in line for line in said)


def test_a_further_label_of_down_sampled_nights_is_calibrated(tmp_path):
    def night(number):
        rows = coin_flips(40_000, number, day=number, days=1, users=300, signal=1)
        rows["click"] *= rows.index % 7 == 0
        return rows.assign(buy=rows.click * (rows.index % 3 == 0))

    for number in range(2):
        rows = night(number)
        sampled = pd.concat([rows[rows.click == 1], rows[rows.click == 0][::10]])
        logs = Logs(target=sampled, label="click,buy", time="time", negative_rate=0.1, **IDS)
        cctl_tf.train(logs, tmp_path / str(number), TARGET_ONLY, warm_start=tmp_path / "0" if number else None)
    fresh = night(2)
    assert cctl_tf.load(tmp_path / "1").predict(fresh, label="buy").mean() == pytest.approx(fresh.buy.mean(), rel=0.2)
