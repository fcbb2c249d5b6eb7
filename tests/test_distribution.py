"""Mirrored replicas on logical CPUs, and clusters of real processes."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from helpers import COMMAND, ENVIRONMENT, QUICK, coin_flips, ids_only, quick, write_logs
from hypothesis import given
from hypothesis import strategies as st

import cctl_tf
from cctl_tf import UserError
from cctl_tf.dataset import records
from cctl_tf.layers import tables
from cctl_tf.layers.embeddings import Embeddings
from cctl_tf.runs.folder import Run
from cctl_tf.training import optimizers, strategies
from cctl_tf.training.strategies import resolve

pytestmark = pytest.mark.slow

# With no statistics an untrained model only guesses, so whatever a run scores its optimisers have earned.
BINDINGS = [
    "Network.statistics=False",
    "Transfer.control=False",
    "Schedule.patience=0",
    "Schedule.checkpoint_seconds=0",
]
ISOLATED = ["unshare", "--net", *["--user", "--map-root-user"] * (os.geteuid() != 0)]
TWO_CPUS = """
import cctl_tf.cli.main, tensorflow as tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
cctl_tf.cli.main.run()
"""


# Tells how the tables are sharded, and the most rows that were moved at once, which is a chunk.
WATCHED = """
import atexit, cctl_tf.cli.main
from cctl_tf.layers import tables
tables.CHUNK_ROWS, moved, shards = 50_000, [0], set()
def watching(function):
    def watched(table, rows, *values):
        if hasattr(table, "variables"):
            shards.add(len(table.variables))
            moved.append(rows.shape.num_elements() or 0)
        return function(table, rows, *values)
    return watched
tables.read_rows, tables.write_rows = watching(tables.read_rows), watching(tables.write_rows)
atexit.register(lambda: print("shards", sorted(shards), "rows", max(moved)))
cctl_tf.cli.main.run()
"""


# In all but the chief, what was once found absent stays so until a second after it is first found to be there.
CACHED_MISSES = """
import json, os, time, cctl_tf.cli.main, cctl_tf.cli.runtime
cctl_tf.cli.runtime.start_tensorflow()
import tensorflow as tf
gfile, missed, appeared = tf.io.gfile, set(), {}
def is_hidden(path):
    if not os.path.exists(path):
        missed.add(path)
    elif path in missed:
        return time.monotonic() < appeared.setdefault(path, time.monotonic()) + 1
    return False
def opened(path, *mode, opening=gfile.GFile):
    return opening(path + "-absent" * is_hidden(path), *mode)
if json.loads(os.environ["TF_CONFIG"])["task"]["index"]:
    gfile.exists, gfile.GFile = lambda path: not is_hidden(path) and os.path.exists(path), opened
cctl_tf.cli.main.run()
"""


def can_isolate():
    try:
        return subprocess.run([*ISOLATED, "ip", "link", "set", "lo", "up"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


needs_namespace = pytest.mark.skipif(not can_isolate(), reason="cannot make a network namespace with unshare and ip")


@pytest.fixture(scope="module")
def data(small_logs, tmp_path_factory):
    return cctl_tf.prepare(ids_only(small_logs), tmp_path_factory.mktemp("data")).folder


@pytest.fixture(scope="module")
def alone(data, tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("alone"))
    cctl_tf.train(data, run.folder, quick("cctl", *BINDINGS))
    assert run.metrics()["valid_auc"] > 0.6
    return run


def train(data, run, *bindings):
    return [
        "train",
        f"--prepared={data}",
        f"--output_dir={run}",
        *(f"--gin_param={b}" for b in [*QUICK, *BINDINGS, *bindings]),
    ]


def cluster(counts, arguments, kill_file="", binary=COMMAND):
    script = [sys.executable, Path(__file__).with_name("cluster.py"), json.dumps(counts), kill_file]
    command = [*ISOLATED, *script, *binary, *arguments]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, env=ENVIRONMENT).stdout)


def assert_ends_quietly(task):
    """But for two lines that TensorFlow 2.20 writes at any log level when its server starts."""
    status, output, _ = task
    own = [line for line in output.splitlines() if not re.search("absl::InitializeLog|Started server with", line)]
    assert (status, own) == (0, [])


def assert_matches(run, alone):
    """In both losses, the reward, the selector's weights and each sync's share, round by round."""
    assert run.metrics()["history"] == [pytest.approx(figures, abs=1e-3) for figures in alone.metrics()["history"]]
    assert run.metrics()["trust"]["mean"] == pytest.approx(alone.metrics()["trust"]["mean"], abs=1e-3)
    np.testing.assert_allclose(
        *(one.checkpoints("model").progress().reference_logits for one in (run, alone)), atol=1e-3
    )


@pytest.mark.exhaustive
def test_two_mirrored_replicas_under_xla_match_one(data, alone, tmp_path):
    arguments = [*train(data, tmp_path, "Schedule.xla=True"), "--strategy=mirrored"]
    subprocess.run([sys.executable, "-c", TWO_CPUS, *arguments], check=True)
    assert_matches(Run(tmp_path), alone)


@pytest.mark.parametrize("scenario", [pytest.param("ring_order", marks=pytest.mark.exhaustive), "shared_variables"])
def test_replicas_learn_what_one_device_does(scenario, data, alone, tmp_path):
    script = [sys.executable, Path(__file__).with_name("replicas.py"), scenario, data, tmp_path, *QUICK, *BINDINGS]
    subprocess.run(script, check=True)
    if scenario == "ring_order":
        assert_matches(Run(tmp_path / "first"), alone)
        assert Run(tmp_path / "second").metrics()["valid_auc"] > 0.6


def test_overlapping_steps_of_two_workers_both_count(monkeypatch):
    """Another worker's step lands just after each read of this one's."""
    embeddings, rows = Embeddings(4, 2, seed=None, trainable=False), tf.constant([3])
    priors = optimizers.TablePriors(np.zeros(1, np.int32), *np.zeros((2, 1), np.float32))
    adagrad = optimizers.RowAdagrad(embeddings, 0.1, priors, static=False)
    others = []

    def read_and_be_overtaken(table, at):
        values = tables.read_rows(table, at)
        others.append(embeddings.biases.assign_add(tf.ones(4)))
        adagrad.slots.assign_add(tf.ones([4, 3]))
        return values

    monkeypatch.setattr(optimizers, "read_rows", read_and_be_overtaken)
    adagrad.apply(optimizers.RowGradients(rows, tf.ones([1, 2]), tf.ones(1), tf.ones(1)), tf.constant(1.0))
    assert others and adagrad.slots[3, 2] == len(others) + 1
    assert float(embeddings.biases[3]) == pytest.approx(len(others) - 0.1 / 1.1**0.5)


@given(st.lists(st.integers(0, 2**31 - 1), min_size=1))
def test_packed_gradients_keep_their_rows_exactly(rows):
    values = tf.random.normal([len(rows), 5])
    gradients = optimizers.RowGradients(tf.constant(rows), values[:, 2:], values[:, 0], values[:, 1])
    for before, after in zip(gradients, optimizers.RowGradients.unpack(gradients.pack()), strict=True):
        np.testing.assert_array_equal(before, after)


def test_mixed_precision_comes_close(data, alone, tmp_path):
    found = cctl_tf.train(data, tmp_path, quick("cctl", *BINDINGS, "Network.precision='mixed_bfloat16'"))
    assert found["history"] != alone.metrics()["history"]
    assert found["valid_auc"] == pytest.approx(alone.metrics()["valid_auc"], abs=0.01)
    assert tf.keras.mixed_precision.global_policy().name == "float32"


@needs_namespace
def test_two_workers_resume_after_one_is_killed_and_match_one(data, alone, tmp_path):
    run = Run(tmp_path)
    cluster({"worker": 2}, train(data, tmp_path), kill_file=run.path("checkpoints", "model", "round-1.index"))
    assert not run.finished
    tasks = cluster({"worker": 2}, train(data, tmp_path))
    assert tasks["worker0"][0] == 0 and "Resuming from step" in tasks["worker0"][1], tasks
    assert_ends_quietly(tasks["worker1"])
    assert_matches(run, alone)


@needs_namespace
@pytest.mark.exhaustive
def test_a_worker_waits_for_files_that_its_mount_remembers_as_absent(data, alone, tmp_path):
    tasks = cluster({"worker": 2}, train(data, tmp_path), binary=[sys.executable, "-c", CACHED_MISSES])
    assert_ends_quietly(tasks["worker1"])
    assert Run(tmp_path).checkpoints("model", refit=True).progress().finished
    assert_matches(Run(tmp_path), alone)


def test_a_worker_that_never_sees_the_chiefs_files_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(strategies, "_CACHE_SECONDS", 0)
    worker = strategies.Devices("single")
    worker.is_chief, worker.workers = False, 2
    (tmp_path / "run.json").write_text("{}")
    with pytest.raises(UserError, match="must be on storage that all workers share"):
        worker.on_chief(lambda: None, str(tmp_path))


@needs_namespace
@pytest.mark.exhaustive
def test_a_worker_reads_half_of_the_records_where_there_are_two(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_SHARD_ROWS", 2000)
    frames = {"source": coin_flips(120_000, 0, signal=1), "target": coin_flips(40_000, 1, signal=1)}
    logs = write_logs(tmp_path, frames)  # The model has no numbers at all.
    data, read = cctl_tf.prepare(logs, tmp_path / "data").folder, {}
    for epochs in (1, 3):  # The difference leaves out what it takes to start.
        run = tmp_path / f"run{epochs}"
        tasks = cluster({"worker": 2}, train(data, run, f"Schedule.passes={epochs}"))
        assert_ends_quietly(tasks["worker1"])
        read[epochs] = tasks["worker1"][2]
    stored = sum(path.stat().st_size for name in frames for path in Path(data).glob(f"{name}-*.tfrecord"))
    assert (read[3] - read[1]) / 2 == pytest.approx(stored / 2, rel=0.25) and Run(run).metrics()["valid_auc"] > 0.7


@pytest.mark.exhaustive
@needs_namespace
def test_parameter_servers_train_tables_that_are_large_enough_to_shard(small_logs, tmp_path):
    big = "Preparation.hash_buckets=150000"
    logs = ids_only(small_logs, context="channel,time:hashed")
    data = cctl_tf.prepare(logs, tmp_path / "data", quick("cctl", big).preparation).folder
    arguments = [*train(data, tmp_path / "run", big), "--refit"]
    tasks = cluster({"chief": 1, "worker": 2, "ps": 2}, arguments, binary=[sys.executable, "-c", WATCHED])
    assert [status for status, *_ in tasks.values()] == [0] + [-15] * 4, tasks
    shards, rows = re.findall(r"shards (.*) rows (\d+)", tasks["chief0"][1])[0]
    assert shards == "[2]" and 50_000 <= int(rows) < 100_000
    assert Run(tmp_path / "run").metrics()["valid_auc"] > 0.62
    one = cctl_tf.evaluate(tmp_path / "run", logs.target)  # The export, without the cluster
    assert one["auc"] > 0.62


@pytest.mark.parametrize(
    ("cluster", "expected"),
    [
        ({}, "single"),
        ({"worker": ["a", "b"]}, "multi_worker"),
        ({"chief": ["a"], "worker": ["b"], "ps": ["c"]}, "parameter_server"),
    ],
)
def test_the_default_strategy_follows_tf_config(cluster, expected, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster}))
    assert resolve("auto") == expected


def test_a_cluster_strategy_needs_a_cluster():
    with pytest.raises(UserError, match="needs a cluster in TF_CONFIG"):
        resolve("multi_worker")
