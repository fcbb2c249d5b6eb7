"""Hourly updates and nightly runs, by the manual's schedule, on simulated news whose appeal fades."""

import dataclasses
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from helpers import DAY, QUICK, ROOT, START, command, quick, snapshot
from sklearn.metrics import roc_auc_score

import cctl_tf
from cctl_tf import Logs, UserError
from cctl_tf.dataset.continuing import Counted
from cctl_tf.evaluation.intervals import Difference
from cctl_tf.runs.folder import Run
from cctl_tf.runs.history import pooled
from cctl_tf.runs.ledger import Ledger
from cctl_tf.settings import Preparation

pytestmark = pytest.mark.slow
COLUMNS = {"label": "click", "time": "time", "user": "user_id", "item": "item_id", "shared": "user_id,item_id"}
PERIOD = DAY // 4
# The command, but killed when it calls a function of `files` on a path that ends so.
KILLED = """
import os, signal, sys
from cctl_tf import files
from cctl_tf.cli import main
ending, replacing = sys.argv.pop(1), files.replacing
files.replacing = lambda path: os.kill(os.getpid(), signal.SIGKILL) if path.endswith(ending) else replacing(path)
main.run()
"""


def period(number, seed=0, count=600):
    """Each brings ten new items, and some new users. An item is shown for four, and its appeal changes half way."""
    random = np.random.default_rng([number, seed])
    user, item = random.integers(200 + 10 * number, size=count), 10 * number + random.integers(40, size=count)
    appeal = np.random.default_rng(0).normal(0, 1.5, (1000, 2))[item, (item // 10 - number) // 2]
    click = random.random(count) < 1 / (1 + np.exp(1 - appeal))
    time = START + number * PERIOD + np.sort(random.integers(PERIOD, size=count))
    return pd.DataFrame({"user_id": user, "item_id": item, "time": time, "click": click.astype(int)})


def periods(numbers, seed=0):
    return pd.concat(period(number, seed) for number in numbers)


def target_rows_counted(run):
    stage = Ledger(Run(run)).current()
    checkpoints = stage.checkpoints("model")
    stored = checkpoints.statistics(checkpoints.layout(stage.data.manifest, Run(run).settings()))
    return round(stored.array("sums/0/0/0")[:, 0].sum())


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """Three days of training, and given validation and test rows of half a day each."""
    folder = tmp_path_factory.mktemp("first")
    held_out = {"valid": periods([12, 13]), "test": periods([14, 15])}
    logs = Logs(source=periods(range(16), 1), target=periods(range(12)), **held_out, **COLUMNS, update_every="6h")
    settings = quick("cctl", "Transfer.control=False", "Schedule.passes=4")
    cctl_tf.train(logs, folder / "run", settings, refit=False, export_dir=folder / "served")
    return folder


@pytest.fixture
def run(first, tmp_path):
    return shutil.copytree(first, tmp_path / "copy") / "run"


def test_the_report_shows_what_updates_then_do(run):
    found = json.loads((run / "metrics.json").read_text())
    assert found["updating"]["gain"]["low"] > 0.05 and "updating gains" in (run / "report.html").read_text()
    scores = {}
    for number in range(12, 16):
        if number >= 14:
            scores[number] = cctl_tf.load(run).predict(period(number))
        result = cctl_tf.update(run, period(number, 1), period(number), run.parent / "served", keep=2)
        # The source's rows from before the first validation row were trained on.
        is_new = period(number, 1).time >= period(12).time.min()
        assert result["rows"] == {"target": 600, "source": is_new.sum()}
    auc = roc_auc_score(periods([14, 15]).click, np.concatenate(list(scores.values())))
    assert auc == pytest.approx(found["test_auc"], abs=0.005)
    assert target_rows_counted(run) == 16 * 600

    # The export of training stays. The last one needed no tracing, and is the same as one that had it.
    assert sorted(os.listdir(run / "export")) == ["1", "4", "5"] and result["published"].endswith("served/5")
    assert {"1", "4", "5"} == {name for name in os.listdir(run.parent / "served") if name.isdecimal()}
    assert len({(run / "export" / name / "saved_model.pb").read_bytes() for name in "45"}) == 1
    untraced, traced = cctl_tf.load(run), cctl_tf.load(cctl_tf.export(run)["export"])
    np.testing.assert_array_equal(untraced.predict(period(15)), traced.predict(period(15)))
    assert b"189" in untraced.export.catalogue["item_id"].numpy()


def test_rows_that_are_given_twice_count_once(run, tmp_path):
    said = []
    period(12).to_csv(path := tmp_path / "hour.csv", index=False)
    assert cctl_tf.update(run, target=path)["rows"] == {"target": 600}
    before = snapshot(run)
    assert cctl_tf.update(run, target=path)["rows"] == {} and snapshot(run) == before
    overlapping = pd.concat([period(11)[-50:], period(12)[300:], period(13)])
    assert cctl_tf.update(run, target=overlapping, say=said.append)["rows"] == {"target": 600}
    assert said == ["Note: 350 target rows have been counted already, and were left out."]
    assert target_rows_counted(run) == 14 * 600


@pytest.mark.parametrize(
    ("domain", "spoil", "message"),
    [
        ("target", lambda rows: rows.assign(click=1 - rows.click), "are the labels inverted"),
        ("target", lambda rows: rows.assign(click=0), "clicks where there are 0"),
        ("target", lambda rows: rows.assign(user_id="null"), "user_id has one value in 100% of the new rows"),
        ("source", lambda rows: rows.assign(item_id=None), "In the source: item_id is empty"),
        ("source", lambda rows: rows.assign(click=0), "In the source: .* clicks where there are 0"),
    ],
)
def test_a_broken_hour_is_held_back_and_does_not_stop_the_next(run, tmp_path, domain, spoil, message, capsys):
    (logs := tmp_path / "logs").mkdir()
    spoil(period(11, 2, count=2000)).to_csv(logs / "1.csv", index=False)
    flags = [f"--model={run}", f"--{domain}={logs}", f"--export_dir={run.parent}/served"]
    assert command("update", *flags) == 3 and re.search(f"NOT counted. .*{message}", capsys.readouterr().out)
    assert os.listdir(run / "export") == ["1"] and not (run.parent / "served" / "2").exists()
    if "inverted" in message:
        period(12).to_csv(logs / "2.csv", index=False)
        assert command("update", *flags) == 0 and target_rows_counted(run) == 13 * 600
        assert command("update", *flags, "--force") == 0 and target_rows_counted(run) > 13 * 600 + 1900


def test_mistakes_are_named_and_change_nothing(run):
    before = snapshot(run)
    for rows, message in [
        ({}, "needs --source, --target or both"),
        ({"target": period(12).drop(columns="item_id")}, "the frame target: no column 'item_id'"),
        ({"source": [period(12)] * 2}, "one --source for each"),
        ({"target": period(12), "keep": 0}, "--keep must be at least 1"),
    ]:
        with pytest.raises(UserError, match=message):
            cctl_tf.update(run, **rows)
    assert snapshot(run) == before


@pytest.mark.exhaustive
def test_the_manuals_schedule_survives_kills(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    script = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/retraining.md").read_text(), re.S))
    lines = {line.split()[1]: line for line in script.replace("\\\n", "").splitlines() if line.startswith("cctl-tf")}
    bindings = [f"Logs.{name} = {value!r}" for name, value in (COLUMNS | {"update_every": "6h"}).items()]
    (tmp_path / "columns.gin").write_text("\n".join(bindings + QUICK))

    def arguments(name, day):
        return shlex.split(lines[name].replace("$YESTERDAY", f"day{day - 1}").replace("$TODAY", f"day{day}"))[1:]

    def arrive(number, rows=None):
        for seed, name in enumerate(["shop", "feed"]):
            os.makedirs(folder := f"logs/{name}/day{number // 4}", exist_ok=True)
            (period(number, seed) if rows is None or seed else rows).to_csv(f"{folder}/{number:02}.csv", index=False)

    def kill(ending, *given):
        assert subprocess.run([sys.executable, "-c", KILLED, ending, *given]).returncode == -signal.SIGKILL

    for number in range(4):
        arrive(number)
    assert command(*arguments("train", 1)) == 0

    arrive(4)
    kill("ledger.json", *arguments("update", 1))  # Its export is written, but not recorded.
    arrive(5)
    assert command(*arguments("update", 1)) == 0 and target_rows_counted("runs/day1") == 6 * 600
    arrive(6)
    kill("served/clicks/3", *arguments("update", 1))  # It is recorded, but not published.
    assert command(*arguments("update", 1)) == 0 and "no new rows" in capsys.readouterr().out
    assert os.path.exists("served/clicks/3/saved_model.pb")
    arrive(7)
    arrive(8)
    assert command(*arguments("update", 2)) == 0 and target_rows_counted("runs/day1") == 9 * 600

    # While the night's run is unfinished, updates go to the live one.
    kill("metrics.json", *arguments("train", 2))
    assert command(*arguments("train", 2)) == 0 and target_rows_counted("runs/day2") == 9 * 600
    assert re.search(r"served/clicks/\d+ was live|Published as", (tmp_path / "runs/day2/report.html").read_text())
    arrive(9)
    assert command(*arguments("update", 2)) == 0 and target_rows_counted("runs/day2") == 10 * 600
    assert cctl_tf.update("runs/day1", target=period(9), export_dir="served/clicks")["published"] is None

    for number in (10, 11):
        arrive(number, period(number).assign(click=0))
    assert command(*arguments("update", 2)) == 3
    for number in (10, 11):
        arrive(number, period(number).assign(user_id=None))
    assert command(*arguments("train", 3)) == 3

    capsys.readouterr()
    assert command(*arguments("history", 3)) == 0 and "day3 was held back" in capsys.readouterr().out
    day1, day2, day3 = cctl_tf.history("runs")
    assert (day1["live"], day2["live"], day3["live"]) == (None, "day1", "day2") and day3["status"] == "held back"
    assert day2["figures"]["rows"] == pytest.approx(5 * 600, abs=30) and day2["columns"]["item_id"]["unknown"] > 0.5
    assert day1["updates"]["auc"] > day2["figures"]["auc"] and len(day2["updates"]["held_back"]) == 1
    assert day3["columns"]["user_id"]["drift"] > 0.25 > day2["columns"]["user_id"]["drift"]
    assert day2["pooled_gain"] == dataclasses.asdict(pooled([Difference(**day["gain"]) for day in (day1, day2)]))
    assert (tmp_path / "runs/history.html").read_text().count("<svg") == 6


def counted_by_an_update(folder, rows, logs):
    """What an update would leave of some target rows."""
    staged = cctl_tf.prepare(dataclasses.replace(logs, target=rows, valid=period(30).assign(n=1)), folder)
    return [Counted("target", staged.kept_path("target"), None)]


def all_rows(data):
    splits = data.manifest.splits
    return data.manifest.seen_rows["target"] + splits["valid"].rows + splits["test"].rows


@pytest.mark.parametrize("kept_rows", [0, 100, 10**6])
def test_a_night_that_starts_late_counts_the_next_days_rows_once(tmp_path, kept_rows):
    logs, preparation = Logs(target=periods(range(4)), **COLUMNS), Preparation(kept_rows=kept_rows)
    first = cctl_tf.prepare(logs, tmp_path / "1", preparation)
    updates = counted_by_an_update(tmp_path / "u", periods(range(4, 15)), logs)
    second = cctl_tf.prepare(
        dataclasses.replace(logs, target=periods(range(4, 8))), tmp_path / "2", preparation, first, updates
    )
    third = cctl_tf.prepare(
        dataclasses.replace(logs, target=periods(range(8, 17))), tmp_path / "3", preparation, second
    )
    assert (all_rows(second), all_rows(third)) == pytest.approx((15 * 600, 17 * 600), abs=2)


@pytest.mark.parametrize("flags", [{"impressions": "n"}, {"time": ""}, {"time": "", "impressions": "n"}], ids=str)
def test_counts_and_untimed_rows_that_an_update_had_are_learnt_once(tmp_path, flags):
    def rows(number):
        impressions = 2 if "impressions" in flags else 1
        return period(number).assign(n=impressions, item_id=lambda own: own.item_id % 9)

    logs = Logs(target=rows(0), **COLUMNS | flags)
    first = cctl_tf.prepare(logs, tmp_path / "1")
    updates = counted_by_an_update(tmp_path / "u", pd.concat([rows(1), rows(2)]), logs)
    second = cctl_tf.prepare(dataclasses.replace(logs, target=rows(1)), tmp_path / "2", None, first, updates)
    given = pd.concat(map(rows, range(3)))
    assert all_rows(second) == len(given) + given.click.sum() * ("impressions" in flags)


def test_a_run_with_no_target_offers_the_items_of_its_updates_and_not_what_was_just_had(tmp_path):
    def events(numbers):
        return periods(numbers).query("click == 1").drop_duplicates(["user_id", "item_id"])

    logs = Logs(source=events(range(4)), events=True, **COLUMNS | {"label": ""})
    cctl_tf.train(logs, run := tmp_path / "run", quick("pooled", "Schedule.passes=1"))
    cctl_tf.update(run, source=(new := events([9])))
    cctl_tf.recommend(run, new[["user_id"]].drop_duplicates(), output=tmp_path / "top.parquet", top=200)
    top = pd.read_parquet(tmp_path / "top.parquet").astype({"item_id": int})
    assert set(new.item_id) <= set(top.item_id) and top.merge(new, on=["user_id", "item_id"]).empty
