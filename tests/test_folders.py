"""Output folders and limits as real machines have them."""

import errno
import os
import resource

import numpy as np
import pandas as pd
import psutil
import pytest
from helpers import DAY, START, coin_flips, in_order, quick

import cctl_tf
from cctl_tf import Logs, UserError
from cctl_tf.dataset import encoding, records
from cctl_tf.training import counter, out_of_fold
from cctl_tf.training.job import Job

pytestmark = pytest.mark.slow

IDS = {"label": "click", "user": "user", "item": "item"}
LOGS = Logs(target=coin_flips(1000, 0, signal=1), **IDS)


@pytest.mark.parametrize("command", [cctl_tf.prepare, lambda *given: cctl_tf.train(*given, quick("target_only"))])
def test_the_output_may_be_the_working_folder_on_a_disk_of_its_own(command, tmp_path, monkeypatch):
    (tmp_path / "disk" / "lost+found").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "disk")
    inode = os.stat(".").st_ino
    command(LOGS, ".")
    assert os.stat(tmp_path / "disk").st_ino == inode and os.listdir(tmp_path) == ["disk"]
    assert {"manifest.json", "metrics.json"} & set(os.listdir()) and not list(tmp_path.rglob("*.partial"))


@pytest.mark.exhaustive
def test_prepared_data_is_copied_where_it_cannot_be_linked(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    data = cctl_tf.prepare(LOGS, tmp_path / "data")
    monkeypatch.setattr(os, "link", refuse)
    assert cctl_tf.train(data, tmp_path / "run", quick("target_only"))["valid_auc"] > 0.6


@pytest.mark.exhaustive
def test_logs_of_many_shards_need_few_open_files_and_are_sampled_over_their_whole_period(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_SHARD_ROWS", 50)
    monkeypatch.setattr(encoding, "_CHUNK_CELLS", 1)
    rows, limits = coin_flips(30_000, 0, days=100).sort_values("time"), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 200, limits[1]))
    try:
        data = cctl_tf.prepare(Logs(target=rows, time="time", **IDS), tmp_path / "data")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    job = Job(data, quick("target_only"), None, "")
    training = counter.load_rows(data, job.settings).logs
    sizes = np.bincount(
        out_of_fold.choose_folds(job, counter.time_samples(training, 100)).fold(training[0].position, training[0].time)
    )
    assert sizes.max() < 0.25 * sizes.sum()
    assert np.ptp(training[0].sample(100).time) > 70 * DAY


def stamped(spelling, days, **flags):
    rows = coin_flips(600, 0, days=days)
    rows["time"] = rows.time // DAY * DAY
    digits = pd.to_datetime(rows.time, unit="s").dt.strftime(spelling).astype(int)  # Leading zeros are lost.
    return rows.time, Logs(target=rows.assign(time=digits), time="time", reading=cctl_tf.Reading(**flags), **IDS)


@pytest.mark.parametrize(
    ("spelling", "stated"),
    [("%m%d%Y", False), ("%d%m%Y", False), ("%y%m%d", False), ("%d%m%Y%H%M%S", True), ("%m%d%y", True)],
)
def test_dates_in_digits_alone_keep_their_order_across_a_new_year(spelling, stated, tmp_path):
    times, logs = stamped(spelling, 90, time_format=spelling * stated)
    data = cctl_tf.prepare(logs, tmp_path / "data")
    assert in_order(data, "target")["time"].min() == START and in_order(data, "test")["time"].max() == times.max()


@pytest.mark.parametrize(("spelling", "days"), [("%m%d%y", 90), ("%d%m%y", 15), ("%d%m%y", 90)])
def test_dates_in_digits_that_may_be_others_are_refused(spelling, days, tmp_path):
    with pytest.raises(UserError, match=f"column 'time': .* {spelling}.*--time_format"):
        cctl_tf.prepare(stamped(spelling, days)[1], tmp_path / "data")
