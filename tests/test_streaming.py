"""Training straight from tf.Example files."""

import dataclasses
import hashlib

import numpy as np
import pandas as pd
import pytest
from helpers import coin_flips, column, ids_only, in_order, quick, read_csv, write_examples

import cctl_tf
from cctl_tf import UserError, files
from cctl_tf.dataset import opening, records, stream_repeats, streaming
from cctl_tf.dataset.origin import Origin
from cctl_tf.evaluation import metrics
from cctl_tf.runs.folder import Run
from cctl_tf.settings import Preparation
from cctl_tf.storage.bundles import Stored
from cctl_tf.storage.checkpoints import Checkpoints
from cctl_tf.training import fit
from cctl_tf.training.feed import Feed
from cctl_tf.training.job import Job
from cctl_tf.training.strategies import Devices

pytestmark = pytest.mark.slow

SMALL = ["Transfer.control=False", "Preparation.hash_buckets=20000", "Schedule.passes=4"]
WINDOWS = [*SMALL, "Schedule.window_rows=1500"]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(streaming, "CHUNK_ROWS", 512)


@pytest.fixture(scope="module")
def logs(small_logs, tmp_path_factory):
    """Uneven shards, one of them empty, with users as integers."""
    folder = tmp_path_factory.mktemp("shards")
    for domain in ("source", "target"):
        rows = [
            row | {"user_id": int(row["user_id"][1:]), "click": int(row["click"]), "time": int(row["time"])}
            for row in read_csv(getattr(small_logs, domain))
        ]
        if domain == "target":
            rows, valid = rows[:2000], write_examples(folder / "valid.tfrecord", rows[2000:])
        for shard, part in enumerate((rows[:100], [], rows[100:])):
            write_examples(folder / f"{domain}-{shard}.tfrecord", part)
    paths = {domain: f"{folder}/{domain}-*" for domain in ("source", "target")}
    return ids_only(small_logs, **paths, valid=valid, time="time", stream=True)


def job(logs, folder, *bindings):
    settings = quick("cctl", *bindings)
    data = cctl_tf.prepare(logs, folder / "data", settings.preparation)
    return Job(data, settings, Checkpoints(str(folder / "checkpoints")), str(folder / "tensorboard"))


def test_a_stream_into_a_remote_folder_comes_close_to_a_prepared_run(logs, tmp_path):
    found = cctl_tf.train(logs, "ram://runs/streamed", quick("cctl", *WINDOWS))
    prepared = cctl_tf.train(dataclasses.replace(logs, stream=False), tmp_path / "run", quick("cctl", *SMALL))
    assert found["routes"]["statistics"] and found["valid_auc"] > prepared["valid_auc"] - 0.015
    assert found["data"]["splits"]["target"]["rows"] == pytest.approx(2000, rel=0.02)
    cctl_tf.predict("ram://runs/streamed", logs.valid, tmp_path / "scores.csv")
    assert len(column(tmp_path / "scores.csv", "score")) == 500


@pytest.fixture
def remote(logs, tmp_path):
    """The target as forty remote files."""
    rows = [{"user_id": n % 53, "item_id": str(n % 9), "click": n % 2} for n in range(1200)]
    for shard in range(40):
        path = write_examples(tmp_path / "part", rows[30 * shard : 30 * shard + 30])
        files.gfile.copy(path, f"ram://{tmp_path.name}/part-{shard:02}.tfrecord")
    return dataclasses.replace(logs, source="", context="", time="", target=f"ram://{tmp_path.name}/part-*")


def test_remote_files_are_not_opened_to_tell_them_apart(remote, tmp_path, monkeypatch):
    opened, opening_file = set(), files.gfile.GFile
    monkeypatch.setattr(files.gfile, "GFile", lambda path, *mode: opened.add(path) or opening_file(path, *mode))
    known = cctl_tf.prepare(remote, tmp_path / "data").manifest.origin
    digests = known.files["Logs.target"]
    assert len(set(digests.values())) == 40 and all(known.has_trained_on(path, "") for path in digests)
    assert 0 < len(opened & digests.keys()) <= opening._STREAM_SAMPLE_FILES + 1  # And the largest, for its rows' size
    cctl_tf.prepare(remote, tmp_path / "data")
    files.gfile.copy(remote.valid, next(iter(digests)), overwrite=True)
    with pytest.raises(UserError, match=r"holds other data: Logs\.target"):
        cctl_tf.prepare(remote, tmp_path / "data")


def test_remote_files_that_an_earlier_release_knew_by_their_first_bytes_are_still_recognised(remote, tmp_path):
    def head_digest(path):
        with files.gfile.GFile(path, "rb") as file:
            return hashlib.sha256(str(file.size()).encode() + file.read(4096)).hexdigest()[:16]

    path = remote.target.replace("*", "00.tfrecord")
    stored = Origin(
        {"stream": True}, {"Logs.source": "", "Logs.target": ""}, {"Logs.target": {path: head_digest(path)}}
    )
    assert Origin.of(remote, Preparation(), None, stored).files["Logs.target"][path] == head_digest(path)
    assert Origin.of(remote, Preparation(), stored, None).learnt_paths() == {path} and stored.has_trained_on(path, "")


def test_each_row_is_counted_once_even_if_the_job_is_resumed(logs, tmp_path):
    whole, resumed = (job(logs, tmp_path / name, *WINDOWS, "Transfer.credit=False") for name in ("whole", "resumed"))

    def interrupt(progress):
        if resumed.checkpoints.stream_position().window == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit.fit(resumed, Devices(), further=[interrupt])
    ends = [fit.fit(own, Devices()) for own in (whole, resumed)]
    np.testing.assert_allclose(*(progress.reference_logits for progress in ends), atol=1e-5)
    stored = Stored(f"{resumed.checkpoints.folder}/window-5", {})
    for domain, name in enumerate(("target", "source")):  # The sample is all of these small logs, up to the cut.
        split = whole.data.manifest.splits[name]
        assert stored.array(f"sums/0/{domain}/0")[:, :2].sum(axis=0).tolist() == [split.rows, split.clicks]
    assert not [path for path in (tmp_path / "resumed/checkpoints").iterdir() if path.name.startswith("encoded")]


@pytest.mark.parametrize("time", ["time", ""])
def test_what_a_row_reads_of_the_counts_says_nothing_of_its_own_label(time, tmp_path):
    """Even where the source holds the target's rows, in another order."""
    frames = {"target": coin_flips(3000, 1), "valid": coin_flips(300, 2, day=10)}
    frames["source"] = pd.concat([coin_flips(1000, 0), frames["target"]]).sample(frac=1, random_state=0)
    frames["valid"]["user"] += "new"
    paths = {
        name: write_examples(tmp_path / f"{name}.tfrecord", rows.to_dict("records")) for name, rows in frames.items()
    }
    logs = cctl_tf.Logs(**paths, label="click", user="user", item="item", shared="user,item", time=time, stream=True)
    own = job(logs, tmp_path, *WINDOWS)
    trainer, plan = fit.set_up(own, devices := Devices())
    parts = Feed(own, trainer, plan, devices).enter(plan.windows - 1).parts["target"]
    widths = {"label": 1, "encodings": trainer.rows.layout.statistics_width}
    rows = records.concatenate(
        [records.read_shard(p.paths, p.rows, ["label", "encodings", "weight"], widths) for p in parts]
    )
    outcomes = metrics.Outcomes.of(rows | {"user": np.zeros(3000, np.int32)})
    aucs = [metrics.auc(outcomes, values.astype(float)) for values in rows["encodings"].T]
    assert plan.windows > 3 and rows["encodings"].any() and aucs == pytest.approx([0.5] * len(aucs), abs=0.04)


def stream_of(folder, parts, **flags):
    paths = {name: write_examples(folder / f"{name}.tfrecord", rows.to_dict("records")) for name, rows in parts.items()}
    flags = {"label": "click", "user": "user", "item": "item", "shared": "user,item", "stream": True} | flags
    return cctl_tf.prepare(cctl_tf.Logs(**paths, **flags), folder / "data")


def read(data, domain, first=0):
    (stream,) = streaming.of_domain(data.manifest, domain)
    return records.concatenate(list(stream_repeats.sound_chunks(data, domain, stream, first, is_windowed=True)))


@pytest.mark.parametrize("flags", [{"time": "time"}, {}, {"item": "", "context": "item"}, {"shared": ""}])
def test_rows_that_repeat_a_held_out_event_are_left_out(flags, tmp_path):
    valid = coin_flips(300, 0, day=10)
    logged = {name: pd.concat([coin_flips(1000, 1).assign(user=name), valid[:200]]) for name in ("source", "target")}
    data = stream_of(tmp_path, {"valid": valid, **logged}, **flags)
    assert [len(read(data, domain)["ids"]) for domain in ("target", "source")] == [1000, 1000]


@pytest.mark.parametrize("user", ["", "anonymous"])
def test_one_users_many_rows_are_not_taken_for_repeats(user, tmp_path):
    sizes = {"valid": 600, "source": 6000, "target": 6000}
    data = stream_of(tmp_path, {name: coin_flips(rows, len(name)).assign(user=user) for name, rows in sizes.items()})
    assert min(len(read(data, domain)["ids"]) for domain in ("target", "source")) > 5900


def test_a_bad_row_past_the_sample_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "STREAM_SAMPLE_ROWS", 500)
    target = coin_flips(2000, 1)
    target.loc[1700, "click"] = 2
    data = stream_of(tmp_path, {"valid": coin_flips(300, 0), "target": target})
    with pytest.raises(
        UserError, match=r"target\.tfrecord, row 1701, column 'click': the label is missing or of a third"
    ):
        read(data, "target")


def test_pretraining_goes_over_all_windows_and_the_target_then_has_all_its_rows(logs, tmp_path):
    own = dataclasses.replace(job(logs, tmp_path, *WINDOWS), settings=quick("finetune", *WINDOWS))
    trainer, plan = fit.set_up(own, devices := Devices())
    assert plan.window(0) < plan.window(plan.pretraining - 1) == plan.windows - 1
    assert sum(part.rows for part in Feed(own, trainer, plan, devices).enter(plan.windows - 1).parts["target"]) == 2000


def test_windows_may_lack_a_domain_and_outnumber_the_rounds(logs, tmp_path):
    settings = quick("cctl", *SMALL, "Schedule.window_rows=400", "Schedule.passes=1")
    first = cctl_tf.train(logs, tmp_path / "run", settings, refit=True)
    assert Run(tmp_path / "run").checkpoints("model").stream_position().window > len(first["history"])
    assert first["valid_auc"] > 0.6


def test_a_stream_refuses_times_that_spell_dates(logs, tmp_path):
    rows = [{"user_id": n, "item_id": n, "channel": 1, "click": n % 2, "time": 20260101 + n} for n in range(9)]
    paths = [write_examples(tmp_path / f"{n}.tfrecord", part) for n, part in enumerate((rows[:4], rows[:4], rows[4:]))]
    with pytest.raises(UserError, match="needs epoch times"):
        cctl_tf.prepare(dataclasses.replace(logs, source=paths[0], target=paths[1], valid=paths[2]), tmp_path / "data")


def test_a_stream_matches_the_prepared_encoding_and_can_start_anywhere(logs, tmp_path):
    data = cctl_tf.prepare(logs, tmp_path / "data")
    np.testing.assert_array_equal(read(data, "source")["ids"], in_order(data, "source")["ids"])
    np.testing.assert_array_equal(read(data, "source", first=2)["ids"], read(data, "source")["ids"][1024:])


@pytest.mark.parametrize("stream", [False, True])
def test_a_source_of_nothing_but_the_targets_rows_leaves_a_model_of_the_target(stream, logs, tmp_path):
    only_copies = dataclasses.replace(logs, source=logs.target, context="", stream=stream)
    found = cctl_tf.train(only_copies, tmp_path, quick("cctl", *WINDOWS))
    assert found["valid_auc"] > 0.6 and found["sources"]["target"]["rows"] == 0
