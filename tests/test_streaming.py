"""--stream: the same run as any other, whose files are told apart without being read for that."""

import dataclasses
import hashlib

import numpy as np
import pytest
from helpers import coin_flips, column, in_order, quick, write_examples

import cctl_tf
from cctl_tf import UserError, files
from cctl_tf.dataset.origin import Origin
from cctl_tf.settings import Preparation

pytestmark = pytest.mark.slow


@pytest.fixture
def remote(tmp_path):
    """A target of twelve remote files, one of them empty."""
    rows = coin_flips(1100, 0, users=50, signal=1.5).sort_values("time").to_dict("records")
    for shard in range(12):
        path = write_examples(tmp_path / "part", rows[100 * shard : 100 * shard + 100])
        files.gfile.copy(path, f"ram://{tmp_path.name}/part-{shard:02}.tfrecord")
    target = f"ram://{tmp_path.name}/part-*"
    return cctl_tf.Logs(target=target, label="click", user="user", item="item", time="time", stream=True)


def test_a_stream_gives_the_records_of_any_other_run(remote, tmp_path):
    streamed = cctl_tf.prepare(remote, tmp_path / "streamed")
    plain = cctl_tf.prepare(dataclasses.replace(remote, stream=False), tmp_path / "plain")
    assert streamed.manifest.vocabularies == plain.manifest.vocabularies
    np.testing.assert_equal(in_order(streamed, "target"), in_order(plain, "target"))


@pytest.mark.exhaustive
def test_a_stream_in_partitions_trains_into_a_remote_folder(remote, tmp_path):
    settings = quick("target_only", "Preparation.partition_rows=1200", "Schedule.window_rows=300")
    assert cctl_tf.train(remote, "ram://runs/streamed", settings)["test_auc"] > 0.65
    assert files.read_json("ram://runs/streamed/data/manifest.json")["partitions"] > 1
    cctl_tf.predict("ram://runs/streamed", remote.target, tmp_path / "scores.csv")
    assert len(column(tmp_path / "scores.csv", "score")) == 1100


def test_remote_files_are_not_opened_to_tell_them_apart(remote, tmp_path, monkeypatch):
    known = cctl_tf.prepare(remote, tmp_path / "data").manifest.origin
    digests = known.files["Logs.target"]
    opened, opening_file = set(), files.gfile.GFile
    monkeypatch.setattr(files.gfile, "GFile", lambda path, *mode: opened.add(path) or opening_file(path, *mode))
    assert len(set(digests.values())) == 12 and known.trained_paths(dict.fromkeys(digests, "")) == list(digests)
    cctl_tf.prepare(remote, tmp_path / "data")
    assert not opened & digests.keys()
    files.gfile.copy(max(digests), min(digests), overwrite=True)
    with pytest.raises(UserError, match=r"holds other data: Logs\.target"):
        cctl_tf.prepare(remote, tmp_path / "data")


def test_remote_files_that_an_earlier_release_knew_by_their_first_bytes_are_still_recognised(remote):
    def head_digest(path):
        with files.gfile.GFile(path, "rb") as file:
            return hashlib.sha256(str(file.size()).encode() + file.read(4096)).hexdigest()[:16]

    path = remote.target.replace("*", "00.tfrecord")
    stored = Origin(
        {"stream": True}, {"Logs.source": "", "Logs.target": ""}, {"Logs.target": {path: head_digest(path)}}
    )
    assert Origin.of(remote, Preparation(), None, stored).files["Logs.target"][path] == head_digest(path)
    assert Origin.of(remote, Preparation(), stored, None).learnt_paths() == {path}
    assert stored.trained_paths({path: ""}) == [path]
