"""Warm starts, refits, publishing, and training straight from tf.Example."""

import dataclasses
import os

import numpy as np
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from helpers import ids_only, in_order, quick, read_csv, start_trainer, write_csv

import cctl_tf
from cctl_tf import UserError
from cctl_tf.dataset.prepare import prepare
from cctl_tf.runs.folder import Run
from cctl_tf.training.job import Earlier
from cctl_tf.training.warm_start import carried_statistics

pytestmark = pytest.mark.slow

SETTINGS = quick("cctl", "Transfer.adaptive=False", "Transfer.control=False", "Preparation.history_length=3")


@pytest.fixture(scope="module")
def days(small_logs, tmp_path_factory):
    """The logs as two days. The user "gone" is seen only on the first, and "new" only on the second."""
    folder, paths = tmp_path_factory.mktemp("days"), [{}, {}]
    for domain in ("source", "target"):
        rows = read_csv(getattr(small_logs, domain))
        cut = len(rows) * 3 // 5
        rows[0]["user_id"], rows[cut]["user_id"] = "gone", "new"
        for day, part in enumerate((rows[:cut], rows[cut:])):
            paths[day][domain] = write_csv(folder / f"{domain}{day}.csv", part)
    return [ids_only(small_logs, time="time", **day) for day in paths]


@pytest.fixture(scope="module")
def yesterday(days, tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("yesterday"))
    cctl_tf.train(days[0], run.folder, SETTINGS, export_dir=run.path("base"))
    return run


def ids(data):
    return ["", *data.vocabulary("shared-0")["id"].to_pylist()]


def test_rows_histories_and_statistics_carry_on_and_stale_ids_expire(days, yesterday, small_logs, tmp_path):
    old = yesterday.data()
    assert prepare(days[1], tmp_path / "all", SETTINGS.preparation, old).manifest.splits["target"].rows == 1500 + 600
    new = prepare(days[1], tmp_path / "new", dataclasses.replace(SETTINGS.preparation, kept_rows=0), old)
    assert new.manifest.splits["target"].rows == 600 + 300  # With yesterday's held-out rows.
    assert {"gone", "new"} <= set(ids(new)) and "new" not in ids(old)
    expiring = dataclasses.replace(SETTINGS.preparation, expire_after=1)
    assert "gone" not in ids(prepare(days[1], tmp_path / "expired", expiring, old))

    checkpoints = yesterday.checkpoints("model")
    earlier = Earlier(checkpoints, checkpoints.layout(old.manifest, SETTINGS))
    ranker = start_trainer(new, SETTINGS, earlier).ranker
    stored, sums = checkpoints.best(ranker).array("vectors"), carried_statistics(earlier, new)[""].arrays["sums/0/0/0"]
    for user in ids(old)[1::10]:
        for part in ("common", "source"):
            was = earlier.layout.tables[part, "shared-0"][ids(old).index(user)]
            now = ranker.layout.tables[part, "shared-0"][ids(new).index(user)]
            np.testing.assert_array_equal(ranker.embeddings.vectors[now], stored[was])
    assert sums[ids(new).index("gone"), 0] == 1 and sums[:, 0].sum() == 1200

    rows = read_csv(days[0].target) + read_csv(days[1].target)[:600]
    items = ["", *new.vocabulary("target-1")["id"].to_pylist()]
    for user, history in list(zip(ids(new), new.history("target"), strict=True))[1:]:
        clicked = [row["item_id"] for row in rows if row["user_id"] == user and row["click"] == "1"]
        assert [items[index] for index in history if index >= 0] == clicked[-3:]


def test_rows_that_are_held_out_again_are_not_learnt(days, tmp_path):
    rows = read_csv(days[1].target)
    fixed = dataclasses.replace(days[0], valid=write_csv(tmp_path / "valid.csv", rows[500:]))
    today = dataclasses.replace(fixed, source=days[1].source, target=write_csv(tmp_path / "today.csv", rows[:500]))
    data = prepare(today, tmp_path / "b", earlier=prepare(fixed, tmp_path / "a"))
    assert in_order(data, "target")["time"].max() < in_order(data, "valid")["time"].min()


@pytest.mark.parametrize("time", ["time", ""])
def test_yesterdays_validation_file_counts_once_as_todays_target(days, time, tmp_path):
    rows = read_csv(days[1].target)
    middle, last = write_csv(tmp_path / "middle.csv", rows[:500]), write_csv(tmp_path / "last.csv", rows[500:])
    earlier = prepare(dataclasses.replace(days[0], valid=middle, time=time), tmp_path / "a")
    data = prepare(dataclasses.replace(days[1], target=middle, valid=last, time=time), tmp_path / "b", earlier=earlier)
    assert data.manifest.splits["target"].rows == 1500 + 500  # The first day's rows are counted again too.


def test_source_rows_that_are_still_too_late_wait_for_the_next_run(days, small_logs, tmp_path):
    rows = read_csv(small_logs.source)
    ahead = dataclasses.replace(days[0], source=write_csv(tmp_path / "ahead.csv", rows[:3600] + rows[-100:]))
    behind = dataclasses.replace(days[1], source=write_csv(tmp_path / "behind.csv", rows[3600:-100]))
    first = prepare(ahead, tmp_path / "a")
    second = prepare(behind, tmp_path / "b", earlier=first)
    trained = second.manifest.splits["source"].rows  # With those of the first
    assert trained + pq.read_metadata(second.held_out_path("source")).num_rows == len(rows)


def test_a_warm_start_refuses_rows_that_were_learnt_and_another_label(days, yesterday, small_logs, tmp_path):
    def go_on(logs, earlier=None):
        prepare(logs, tmp_path / "data", SETTINGS.preparation, earlier or yesterday.data())

    with pytest.raises(UserError, match=r"target0.csv: the earlier run has already learnt these same files"):
        go_on(dataclasses.replace(days[1], target=days[0].target))
    with pytest.raises(UserError, match=r"already learnt rows that are newer than 47% of these"):
        go_on(dataclasses.replace(days[1], target=small_logs.target))
    with pytest.raises(UserError, match=r"Logs.negative_rate was 1.0 and is now 0.5"):
        go_on(dataclasses.replace(days[1], negative_rate=0.5))

    valid = write_csv(tmp_path / "valid.csv", read_csv(days[1].target)[-300:])
    first, second = (dataclasses.replace(day, valid=valid, time="") for day in days)
    cctl_tf.train(first, tmp_path / "run", SETTINGS, refit=True)  # No source row is held out.
    with pytest.raises(UserError, match=r"valid.csv: the earlier run has already learnt"):
        go_on(second, Run(tmp_path / "run").data(refit=True))


@pytest.mark.exhaustive
def test_a_warm_start_with_a_refit_is_published_as_the_next_version(days, yesterday, tmp_path):
    base = yesterday.path("base")
    found = cctl_tf.train(days[1], tmp_path, SETTINGS, warm_start=yesterday.folder, refit=True, export_dir=base)
    assert found["published"] == os.path.join(base, "2") and "validation rows" in found["note"]
    assert found["valid_auc"] > 0.62
    sums = tf.train.load_variable(str(tmp_path / "checkpoints/model-refit/statistics"), "sums/0/0/0")
    assert sums[:, 0].sum() == 2500  # Every target row of both days, once.
    assert cctl_tf.export(tmp_path, base)["published"] == os.path.join(base, "3")  # It is not compared with itself.
    newest = write_csv(tmp_path / "newest.csv", read_csv(days[1].target)[-100:])
    assert cctl_tf.evaluate(tmp_path, newest)["auc"] > found["test_auc"]
    with pytest.raises(UserError, match=r"must keep the model .* Network.embedding_size"):
        other = dataclasses.replace(SETTINGS, network=dataclasses.replace(SETTINGS.network, embedding_size=4))
        cctl_tf.train(days[1], tmp_path / "other", other, warm_start=yesterday.folder)
    with pytest.raises(UserError, match="needs the earlier run's columns"):
        prepare(dataclasses.replace(days[1], context="device"), tmp_path / "d", SETTINGS.preparation, yesterday.data())


def test_a_clearly_worse_model_is_not_published(days, yesterday, tmp_path):
    rows = read_csv(days[1].target)
    spoiled = write_csv(tmp_path / "spoiled.csv", [row | {"click": 1 - int(row["click"])} for row in rows[:300]])
    logs = dataclasses.replace(days[1], target=spoiled, valid=write_csv(tmp_path / "valid.csv", rows[300:]))
    before, said = os.listdir(yesterday.path("base")), []
    found = cctl_tf.train(
        logs, tmp_path / "run", quick("target_only"), export_dir=yesterday.path("base"), say=said.append
    )
    assert found["published"] is None and "NOT published" in said[-1] and os.listdir(yesterday.path("base")) == before
    assert cctl_tf.export(tmp_path / "run", yesterday.path("base"))["published"] is None
    assert cctl_tf.export(tmp_path / "run", yesterday.path("base"), force=True)["published"]


def test_a_day_of_inverted_labels_is_not_published(days, yesterday, tmp_path):
    cctl_tf.export(yesterday.folder, base := tmp_path / "base")
    rows = [row | {"click": 1 - int(row["click"])} for row in read_csv(days[1].target)]
    logs = dataclasses.replace(
        days[1], target=write_csv(tmp_path / "t.csv", rows[:500]), valid=write_csv(tmp_path / "v.csv", rows[500:])
    )
    found = cctl_tf.train(logs, tmp_path / "run", quick("target_only"), export_dir=base)
    assert found["published"] is None and "inverted" in found["note"]
