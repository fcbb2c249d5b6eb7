"""Writing whole or not at all, here and on object stores."""

import filelock
import pytest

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


def test_a_scheme_that_tensorflow_lacks_is_named():
    with pytest.raises(UserError, match="cannot reach s3:// paths"):
        files.check_folder("s3://bucket/run")
