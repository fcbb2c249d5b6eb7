"""A real Ray cluster of a head and two workers, which share only the logs and the run folder."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import COMMAND, ENVIRONMENT, QUICK, ROOT, as_flags, column, command, snapshot

import cctl_tf

pytestmark = pytest.mark.slow

ISOLATED = ["unshare", "--net", *(["--user", "--map-root-user"] if os.name == "posix" and os.geteuid() else [])]


def can_isolate():
    return all(map(shutil.which, ("unshare", "nsenter", "ip"))) and not subprocess.run([*ISOLATED, "true"]).returncode


@pytest.mark.exhaustive
@pytest.mark.skipif(not can_isolate(), reason="needs Linux network namespaces, and iproute2")
def test_a_cluster_that_loses_a_node_gives_the_data_and_the_scores_of_one_machine(small_logs, tmp_path):
    bindings = [*QUICK, "Preparation.partition_rows=1500", "Transfer.control=False", "Schedule.passes=1"]
    flags = [*as_flags(small_logs), "--norefit", *(f"--gin_param={binding}" for binding in bindings)]
    run = tmp_path / "cluster"
    launcher = [*ISOLATED, sys.executable, ROOT / "tests/ray_cluster.py", tmp_path / "nodes", "2"]
    train = [*COMMAND, "train", *flags, f"--output_dir={run}", "--cluster=10.77.0.1:6379"]
    with subprocess.Popen([*launcher, f"{run}/data/ids-*", *train], env=ENVIRONMENT, stdout=subprocess.PIPE) as cluster:
        assert command("train", *flags, f"--output_dir={tmp_path}/alone") == 0
        found = json.load(cluster.stdout)
    assert found["status"] == 0 and found["killed"], found["output"]

    assert (
        cctl_tf.prepare(
            small_logs, run / "data", cctl_tf.load_settings(gin_params=bindings).preparation
        ).manifest.partitions
        > 1
    )
    alone, spread = ({p.name: b for p, b in snapshot(tmp_path / n / "data").items()} for n in ("alone", "cluster"))
    assert alone == spread
    for name in ("alone", "cluster"):
        cctl_tf.predict(tmp_path / name, small_logs.target, tmp_path / f"{name}.csv")
    np.testing.assert_allclose(*(column(tmp_path / f"{name}.csv", "score") for name in ("alone", "cluster")), atol=1e-4)


def test_an_address_that_would_start_a_new_cluster_is_refused(small_logs, tmp_path):
    with pytest.raises(cctl_tf.UserError, match="--cluster=local: give the head's HOST:PORT"):
        cctl_tf.prepare(small_logs, tmp_path, cluster="local")


def test_a_url_is_refused_as_the_folder_of_a_job_on_a_cluster(small_logs, monkeypatch):
    monkeypatch.setattr("ray.is_initialized", lambda: True)
    with pytest.raises(cctl_tf.UserError, match="a folder that every node has mounted"):
        cctl_tf.train(small_logs, "ram://runs/cluster", cluster="auto")
