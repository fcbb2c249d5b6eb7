"""Writing whole or not at all, here and on object stores."""

import errno
import os

import filelock
import pytest
import tensorflow as tf
from helpers import coin_flips, quick, snapshot, write_logs

import cctl_tf
from cctl_tf import UserError, files


def test_a_replaced_file_keeps_its_permissions_and_no_lock_is_deleted_while_held(tmp_path, monkeypatch):
    (path := tmp_path / "out").write_text("old")
    path.chmod(0o600)
    remove = files.os.remove

    def as_on_windows(name):
        with filelock.FileLock(name, timeout=0):
            remove(name)

    monkeypatch.setattr(files.os, "remove", as_on_windows)
    files.write_text(str(path), "new")
    assert (path.read_text(), path.stat().st_mode & 0o777, list(tmp_path.iterdir())) == ("new", 0o600, [path])


def test_a_remote_version_appears_only_after_its_upload(monkeypatch):
    copy, uploads = files.gfile.copy, []

    def watched(*arguments, **options):
        uploads.append(files.entries("ram://store/base"))
        copy(*arguments, **options)

    monkeypatch.setattr(files.gfile, "copy", watched)
    with files.replacing("ram://store/base/1") as partial:
        for name in ("saved_model.pb", "variables/data"):
            files.write_text(f"{partial}/{name}", name)
    assert uploads == [[], []] and files.entries("ram://store/base/1/variables") == ["data"]


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """A folder in which nothing can be renamed, linked or locked. TensorFlow renames the checkpoints that it saves."""
    (folder := tmp_path / "bucket").mkdir()

    def refusing(function):
        def call(*arguments, **options):
            if any(str(folder) in str(given) for given in (*arguments, options.get("prefix"))):
                raise OSError(errno.ENOSYS, "Function not implemented")
            return function(*arguments, **options)

        return call

    owners = {os: ["rename", "replace", "link", "chmod"], files.gfile: ["rename"], filelock: ["FileLock"]}
    for owner, names in (owners | {tf.raw_ops: ["SaveV2"], tf.saved_model: ["save"]}).items():
        for name in names:
            monkeypatch.setattr(owner, name, refusing(getattr(owner, name)))
    return folder


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_mount_that_cannot_rename_holds_runs_updates_and_published_versions(bucket, tmp_path):
    def day(number, rows=3000):
        return coin_flips(rows, number, day=number, days=1, users=200, signal=1.2)

    logs, settings = write_logs(tmp_path, {"target": day(0)}, time="time"), quick("target_only")
    cctl_tf.prepare(logs, bucket / "data")
    (bucket / "data" / "manifest.json").unlink()  # As if the copy had been cut short
    cctl_tf.prepare(logs, bucket / "data")
    for folder in (tmp_path, bucket):
        cctl_tf.train(bucket / "data", folder / "first", settings, export_dir=folder / "served")
        cctl_tf.update(folder / "first", target=day(1, 500), export_dir=folder / "served")
        cctl_tf.predict(folder / "served" / "2", day(2, 50), folder / "scores.csv")
    assert (bucket / "scores.csv").read_text() == (tmp_path / "scores.csv").read_text()
    assert not list(bucket.rglob(".*"))
    with pytest.raises(UserError, match="is in a bucket; tune needs a local"):
        cctl_tf.tune(logs, bucket / "tuned")


def test_a_full_disk_is_not_taken_for_a_mount_that_cannot_rename(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "out").write_text("old")
    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, full)
    with pytest.raises(OSError, match="No space"):
        files.write_text(str(tmp_path / "out"), "new")
    assert snapshot(tmp_path) == {tmp_path / "out": b"old"}


def test_a_checksum_follows_names_at_any_depth_and_the_content_of_json(tmp_path):
    seen = {files.checksum(str(tmp_path))}
    for name, text in [("run.json", "1"), ("run.json", "2"), ("a/b/rows.tfrecord", ""), ("a/b/progress.json", "")]:
        files.write_text(str(tmp_path / name), text)
        seen.add(files.checksum(str(tmp_path)))
    assert len(seen) == 5


def test_a_scheme_that_tensorflow_lacks_is_named():
    with pytest.raises(UserError, match="cannot reach s3:// paths"):
        files.check_folder("s3://bucket/run")
