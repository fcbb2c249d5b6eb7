"""New items by their titles, several sources and several labels."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from helpers import DAY, TOPICS, coin_flips, quick, readers, write_logs

import cctl_tf
from cctl_tf.dataset.simulator import Simulation

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("language", TOPICS)
def test_a_new_item_is_matched_with_what_the_user_clicked(language, tmp_path):
    sizes = {"source": (6000, 0), "target": (2000, 0), "valid": (1000, 5), "test": (1000, 10)}
    frames = {name: readers(rows, n + 1, day, language) for n, (name, (rows, day)) in enumerate(sizes.items())}
    logs = write_logs(tmp_path, frames, item="item,title:text", shared="user,item,title", time="time")
    found = cctl_tf.train(logs, tmp_path / "run", quick("cctl", "Transfer.control=False"))
    assert found["test_auc"] > 0.75
    assert cctl_tf.evaluate(tmp_path / "run", frames["test"])["auc"] == pytest.approx(found["test_auc"], abs=1e-3)


@pytest.mark.exhaustive
def test_a_harmful_source_among_two_is_named_and_a_refit_goes_on_to_a_warm_start(tmp_path):
    logs = Simulation(20_000, 5000, users=300, items=100).write_two_sources(tmp_path)
    settings = quick("cctl", "Transfer.control=False")
    found = cctl_tf.train(logs, tmp_path / "run", settings, refit=True)
    weights = {name: source["weight"] for name, source in found["sources"].items()}
    assert weights["giveaway"] < 0.1 and weights["feed"] > 0.5

    later = Simulation(20_000, 5000, users=300, items=100).write_two_sources(tmp_path / "later")
    for path in (*later.source, later.target):
        rows = pd.read_csv(path)
        rows.assign(time=rows.time + 100 * DAY).to_csv(path, index=False)
    assert cctl_tf.train(later, tmp_path / "next", settings, warm_start=tmp_path / "run")["test_auc"] > 0.7


def test_leaving_each_source_out(tmp_path):
    logs = Simulation(8000, 2000, users=150, items=60).write_two_sources(tmp_path)
    logs = dataclasses.replace(logs, user="user_id", item="item_id", context="", shared="user_id", time="")
    table = cctl_tf.compare(logs, tmp_path / "out", {"pooled": quick("pooled")}, seeds=[0], leave_one_out=True)
    without = [next(row for row in table if name in row["method"]) for name in ("feed", "giveaway")]
    assert len({row["auc"] for row in (table[0], *without)}) == 3


def test_each_label_has_its_own_score_and_may_be_unobserved(tmp_path):
    def log(rows, seed):
        frame = coin_flips(rows, seed, users=200, signal=1.0)
        like = np.random.default_rng(seed).random(rows) < np.where(frame.item % 2, 0.6, 0.05)
        return frame.assign(like=pd.Series(like, dtype="Int8").mask(frame.index % 5 == 0))

    frames = {"source": log(6000, 0).drop(columns="like"), "target": log(5000, 1)}
    found = cctl_tf.train(write_logs(tmp_path, frames, label="click,like"), tmp_path / "run", quick())
    assert found["labels"]["click"]["test_auc"] > 0.65 and found["labels"]["like"]["test_auc"] > 0.75
    cctl_tf.predict(tmp_path / "run", frames["target"], tmp_path / "out.parquet")
    rows = pd.read_parquet(tmp_path / "out.parquet")
    assert rows.score_like.mean() == pytest.approx(rows.like.mean(), abs=0.08)
    assert rows.score.mean() == pytest.approx(rows.click.mean(), abs=0.05)
