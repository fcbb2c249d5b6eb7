"""The tf.distribute strategy, and how functions run under it.

Each worker's input pipeline yields whole rounds of its rows. Replicas take their share of each batch, exchange
gradients, and apply the same update to their own copy of the variables. Syncs and evaluation run whole on every
replica, and so need no exchange. With parameter servers the chief reads, and sends each worker its steps.
"""

import contextlib
import functools
import json
import os
import signal
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from cctl_tf import files
from cctl_tf.errors import UserError, nearest
from cctl_tf.settings import STRATEGIES

_LEAST_SHARD_ROWS = 2**16  # A smaller shard is not worth a request to another parameter server.
_CACHE_SECONDS = 150  # NFS, and Mountpoint and gcsfuse with their caches on, keep what they know for about a minute.
_POLL_SECONDS = 0.5  # Each look lists the run folder.


def _cluster() -> tuple[dict[str, list[str]], dict[str, Any]]:
    """Returns TF_CONFIG's "cluster" (addresses by kind of task) and "task" (this process). Either may be empty."""
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        return config.get("cluster", {}), config.get("task", {})
    except (ValueError, AttributeError) as error:
        raise UserError(f"TF_CONFIG is not a JSON object: {error}") from error


def resolve(name: str) -> str:
    """Checks a strategy's name and returns it. For "auto" it picks one, by TF_CONFIG and the devices present."""
    if name not in STRATEGIES:
        raise UserError(f"--strategy cannot be {name!r}; {nearest(name, STRATEGIES)}")
    cluster, _ = _cluster()
    if name in ("multi_worker", "parameter_server") and not cluster:
        raise UserError(f"--strategy={name} needs a cluster in TF_CONFIG")
    if name == "auto" and "ps" in cluster:
        name = "parameter_server"
    if name == "parameter_server" and not {"chief", "worker", "ps"} <= cluster.keys():
        raise UserError("parameter servers need a chief, a worker and a ps in TF_CONFIG")
    if name != "auto":
        return name
    if sum(map(len, cluster.values())) > 1:
        return "multi_worker"
    if os.environ.get("TPU_NAME") or tf.config.list_physical_devices("TPU"):
        return "tpu"
    return "mirrored" if len(tf.config.list_physical_devices("GPU")) > 1 else "single"


def serve_if_told_to(name: str) -> None:
    """Under parameter servers every task but the chief only serves it, and never returns."""
    cluster, task = _cluster()
    if resolve(name) == "parameter_server" and task.get("type") != "chief":
        for number in (signal.SIGTERM, signal.SIGINT):  # The server waits in C, where no Python handler runs.
            signal.signal(number, signal.SIG_DFL)
        tf.distribute.Server(tf.train.ClusterSpec(cluster), task["type"], task["index"], protocol="grpc").join()


@functools.cache
def _strategy(name: str) -> tf.distribute.Strategy:
    """Makes a strategy, once for the process. A second would reuse its collective keys, and fail on other shapes."""
    if name == "mirrored":
        devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
        return tf.distribute.MirroredStrategy([device.name for device in devices])
    if name == "multi_worker":
        return tf.distribute.MultiWorkerMirroredStrategy()
    if name == "parameter_server":
        servers = len(_cluster()[0]["ps"])

        def shards(shape: tf.TensorShape, dtype: tf.DType, axis: int = 0) -> list[int]:
            """Returns the number of shards along each axis. Only the rows are split."""
            row_shards = max(min(servers, shape[0] // _LEAST_SHARD_ROWS), 1)
            return [row_shards] + [1] * (len(shape) - 1)

        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver(rpc_layer="grpc")
        return tf.distribute.ParameterServerStrategy(resolver, variable_partitioner=shards)
    try:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver.connect(os.environ.get("TPU_NAME", "local"))
    except (tf.errors.OpError, ValueError, ImportError) as error:
        raise UserError(f"no TPU could be reached: {str(error).splitlines()[0]}") from error
    return tf.distribute.TPUStrategy(resolver)


class Devices:
    """Where training runs. For a cluster or a TPU, make it before any other use of TensorFlow.

    Attributes:
        is_chief: Whether this process is the one that writes.
        workers: How many processes read and train in step with each other.
        worker: This process's index among them.
        microbatches: The cores that a step can keep busy only by cutting its batch, because each op runs on one thread.
    """

    def __init__(self, name: str = "auto") -> None:
        self.name = resolve(name)
        self.is_chief = True
        self.worker = 0
        self.workers = 1
        self._coordinator = None
        self._remote_workers = 0
        cluster, task = _cluster()
        self.strategy = tf.distribute.get_strategy() if self.name == "single" else _strategy(self.name)
        if self.name == "multi_worker":
            tasks = [(kind, index) for kind in ("chief", "worker") for index in range(len(cluster.get(kind, [])))]
            self.worker = tasks.index((task["type"], task["index"]))
            self.workers = len(tasks)
            self.is_chief = self.worker == 0
        elif self.name == "parameter_server":
            self._coordinator = tf.distribute.coordinator.ClusterCoordinator(self.strategy)
            self._remote_workers = len(cluster["worker"])
        self.replicas = int(self.strategy.num_replicas_in_sync)
        self.asynchronous = self._coordinator is not None
        self.microbatches = 1
        if os.environ.get("TF_NUM_INTRAOP_THREADS") == "1" and not (cluster or tf.config.list_physical_devices("GPU")):
            self.microbatches = int(os.environ.get("TF_NUM_INTEROP_THREADS", 1))

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Inside a tf.function: runs on every replica, and returns the first one's result."""
        results = self.strategy.run(function, arguments)
        return tf.nest.map_structure(lambda result: self.strategy.experimental_local_results(result)[0], results)

    def everywhere(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a function to run whole on every replica. It is traced once for all numbers of rows, save on a TPU."""
        body = function if self.asynchronous else lambda *arguments: self.run(function, *arguments)
        traced = tf.function(body, autograph=False)
        concrete = None

        def spec(value: Any) -> tf.TensorSpec:
            return tf.TensorSpec([None, *value.shape[1:]] if value.shape.rank else [], value.dtype)

        def call(*arguments: Any) -> Any:
            nonlocal concrete
            arguments = tf.nest.map_structure(tf.convert_to_tensor, arguments)
            if self.name == "tpu":
                return traced(*arguments)
            concrete = concrete or traced.get_concrete_function(*tf.nest.map_structure(spec, arguments))
            return concrete(*arguments)

        return call

    def run_steps(self, steps: Callable[..., Any], batches: Any, *others: Any) -> list[Any]:
        """Runs a round's steps, which `batches` holds along its first axis, and returns once all are done."""
        if not self._coordinator:
            return [steps(batches, *others)]

        def batches_of(step_indexes: np.ndarray) -> Any:
            return tf.nest.map_structure(lambda column: column[step_indexes[0] : step_indexes[-1] + 1], batches)

        # Under parameter servers, each remote worker is sent a run of consecutive steps.
        step_count = len(tf.nest.flatten(batches)[0])
        parts = np.array_split(np.arange(step_count), self._remote_workers)
        worker_batches = [batches_of(part) for part in parts if len(part)]
        results = [self._coordinator.schedule(steps, (part, *others)) for part in worker_batches]
        self._coordinator.join()
        return list(self._coordinator.fetch(results))

    def on_chief(self, task: Callable[[], object], folder: str) -> None:
        """The chief does the task while other workers wait, until they see `folder` as it does. If it fails, all do."""
        failed = True
        try:
            if self.is_chief:
                task()
            failed = False
        finally:
            failed = self.agree([failed])[0] > 0
        if failed:
            raise UserError("the chief worker stopped with an error; see its output")
        if self.workers > 1:
            self._await_same_files(folder)

    def _await_same_files(self, folder: str) -> None:
        """Network file systems remember for a while that a file was absent, and what it held."""
        chiefs = self._from_chief(files.checksum(folder) if self.is_chief else 0)
        deadline = time.monotonic() + _CACHE_SECONDS
        while True:
            is_behind = True
            with contextlib.suppress(tf.errors.OpError):  # A file may be listed before it can be opened.
                is_behind = not self.is_chief and files.checksum(folder) != chiefs
            share_behind, share_late = self.agree([is_behind, time.monotonic() > deadline])
            if not share_behind:
                return
            if share_late:
                raise UserError(
                    f"{folder}: after {_CACHE_SECONDS} seconds, a worker still does not see the files that the chief "
                    "wrote. The run folder must be on storage that all workers share"
                )
            time.sleep(_POLL_SECONDS)

    def _from_chief(self, number: int) -> int:
        """Takes the chief's number, and 0 from each other worker. Returns the chief's to all."""
        return round(self.agree([number])[0] * self.workers)

    def agree(self, values: Sequence[float]) -> np.ndarray:
        """Returns the mean of `values` over all workers, so that they take each decision alike. It is a barrier too."""
        if self.name != "multi_worker":
            return np.array(values, float)
        local = self.strategy.experimental_distribute_values_from_function(lambda _: tf.constant(values, tf.float64))
        return np.array(self.strategy.reduce("MEAN", local, axis=None))
