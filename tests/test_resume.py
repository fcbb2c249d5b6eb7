"""Whatever stops a run, the same command ends with the result of an unbroken one."""

import dataclasses
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from helpers import QUICK, as_flags, ids_only, quick

import cctl_tf
from cctl_tf import UserError, files
from cctl_tf.errors import Preempted
from cctl_tf.runs.folder import Run
from cctl_tf.serving import signatures
from cctl_tf.storage.checkpoints import Checkpoints
from cctl_tf.training.fit import fit
from cctl_tf.training.job import Job
from cctl_tf.training.strategies import Devices
from cctl_tf.training.trainer import Trainer

pytestmark = pytest.mark.slow

BINDINGS = ["Transfer.control=False", "Schedule.patience=0", "Schedule.checkpoint_seconds=0"]
SETTINGS = quick("cctl", *BINDINGS)
# The command, but killed between writing the third round's checkpoint and recording it.
KILLED = """
import os, signal
from cctl_tf.cli import main
from cctl_tf.storage import bundles
write = bundles.write
def dying(prefix, variables):
    write(prefix, variables)
    if prefix.endswith("round-3"):
        os.truncate(prefix + ".index", 9)
        os.kill(os.getpid(), signal.SIGKILL)
bundles.write = dying
main.run()
"""


def before_round(monkeypatch, number, action):
    original = Trainer.round

    def wrapped(self, at, *arguments):
        if at == number:
            action(self)
        return original(self, at, *arguments)

    monkeypatch.setattr(Trainer, "round", wrapped)


def test_a_kill_a_sigterm_and_a_full_disk_change_nothing(small_logs, tmp_path, monkeypatch):
    logs, run = ids_only(small_logs), Run(tmp_path / "run")
    flags = [*as_flags(logs), f"--output_dir={run.folder}", *(f"--gin_param={b}" for b in QUICK + BINDINGS)]
    assert subprocess.run([sys.executable, "-c", KILLED, "train", *flags]).returncode == -signal.SIGKILL
    assert run.checkpoints("model").progress().round == 2

    with monkeypatch.context() as patch, pytest.raises(Preempted, match="the same command resumes"):
        before_round(patch, 4, lambda _: os.kill(os.getpid(), signal.SIGTERM))
        rarely = dataclasses.replace(SETTINGS.schedule, checkpoint_seconds=1e6)
        cctl_tf.train(logs, run.folder, dataclasses.replace(SETTINGS, schedule=rarely))
    assert run.checkpoints("model").progress().round == 5

    def full_disk(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(signatures, "_write_warm_up", full_disk)
        cctl_tf.train(logs, run.folder, SETTINGS)
    assert not os.listdir(run.path("export")) and not run.finished
    with pytest.raises(UserError, match="is unfinished"):
        cctl_tf.predict(run.folder, logs.target, tmp_path / "scores.csv")

    found = cctl_tf.train(logs, run.folder, SETTINGS)
    unbroken = Checkpoints(str(tmp_path / "unbroken"))
    progress = fit(Job(run.data(), SETTINGS, unbroken, str(tmp_path / "board")), Devices())
    assert found["resumed_from_step"] == progress.step and os.listdir(run.path("export")) == ["1"]
    assert found["history"] == [pytest.approx(figures, abs=1e-6) for figures in progress.history]
    np.testing.assert_allclose(
        run.checkpoints("model").progress().reference_logits, progress.reference_logits, atol=1e-5
    )


def test_a_loss_that_is_not_finite_ends_the_run_with_its_checkpoint_intact(small_logs, tmp_path, monkeypatch):
    before_round(monkeypatch, 2, lambda trainer: trainer.ranker.heads[0].offset.assign(np.nan))
    with pytest.raises(UserError, match="stopped being finite in round 3"):
        cctl_tf.train(ids_only(small_logs), tmp_path, quick("target_only", *BINDINGS))
    assert Run(tmp_path).checkpoints("model").progress().round == 2
    assert np.isfinite(tf.train.load_variable(str(tmp_path / "checkpoints/model/round-2"), "heads/0/offset"))


def test_a_second_process_is_refused(small_logs, tmp_path):
    with files.locked(str(tmp_path)), pytest.raises(UserError, match="another process is at work"):
        cctl_tf.train(small_logs, tmp_path, SETTINGS)


def test_a_run_that_failed_on_its_input_can_be_started_afresh(small_logs, tmp_path):
    with pytest.raises(UserError, match="no column 'clik'"):
        cctl_tf.train(dataclasses.replace(small_logs, label="clik"), tmp_path, SETTINGS)
    huge = quick("cctl", "Preparation.hash_buckets=1000000000", "Network.embedding_size=4096")
    many = ids_only(small_logs, user="time:hashed", shared="")
    with pytest.raises(UserError, match="more than this machine holds"):
        cctl_tf.train(many, tmp_path, huge)
