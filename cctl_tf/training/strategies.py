"""The tf.distribute strategy, and how functions run under it.

Each worker's input pipeline yields whole rounds of its rows. Replicas take their share of each batch, exchange
gradients, and apply the same update to their own copy of the variables. Syncs and evaluation run whole on every
replica, and so need no exchange. With parameter servers the chief reads, and sends each worker its steps.
"""

import functools
import json
import os
import signal
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from cctl_tf.errors import UserError, nearest
from cctl_tf.settings import STRATEGIES

_LEAST_SHARD_ROWS = 2**16


def _cluster() -> tuple[dict[str, list[str]], dict[str, Any]]:
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        return config.get("cluster", {}), config.get("task", {})
    except (ValueError, AttributeError) as error:
        raise UserError(f"TF_CONFIG is not a JSON object: {error}") from error


def resolve(name: str) -> str:
    """What "auto" means here, by TF_CONFIG and the devices found."""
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
    """One of each for the process. A second would reuse the first's collective keys, and fail on other shapes."""
    if name == "mirrored":
        devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
        return tf.distribute.MirroredStrategy([device.name for device in devices])
    if name == "multi_worker":
        return tf.distribute.MultiWorkerMirroredStrategy()
    if name == "parameter_server":
        servers = len(_cluster()[0]["ps"])

        def shards(shape: tf.TensorShape, dtype: tf.DType, axis: int = 0) -> list[int]:
            return [max(min(servers, shape[0] // _LEAST_SHARD_ROWS), 1)] + [1] * (len(shape) - 1)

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
        worker, workers: Which of how many processes that read and train in step this is.
        microbatches: The cores that a step can keep busy only by cutting its batch, because each op runs on one thread.
    """

    def __init__(self, name: str = "auto") -> None:
        self.name, self.is_chief, self._coordinator, self._remote_workers = resolve(name), True, None, 0
        self.worker, self.workers = 0, 1
        cluster, task = _cluster()
        self.strategy = tf.distribute.get_strategy() if self.name == "single" else _strategy(self.name)
        if self.name == "multi_worker":
            tasks = [(kind, index) for kind in ("chief", "worker") for index in range(len(cluster.get(kind, [])))]
            self.worker, self.workers = tasks.index((task["type"], task["index"])), len(tasks)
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
        """A tf.function that runs whole on every replica. It is traced once for all numbers of rows."""
        body = function if self.asynchronous else lambda *arguments: self.run(function, *arguments)
        traced, concrete = tf.function(body, autograph=False), None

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
        count = len(tf.nest.flatten(batches)[0])
        parts = [part for part in np.array_split(np.arange(count), self._remote_workers) if len(part)]
        batches_of = [tf.nest.map_structure(lambda column, p=part: column[p[0] : p[-1] + 1], batches) for part in parts]
        results = [self._coordinator.schedule(steps, (own, *others)) for own in batches_of]
        self._coordinator.join()
        return list(self._coordinator.fetch(results))

    def on_chief(self, task: Callable[[], object]) -> None:
        """The chief does the task while other workers wait. If it fails, they all do."""
        failed = True
        try:
            if self.is_chief:
                task()
            failed = False
        finally:
            failed = self.agree([failed])[0] > 0
        if failed:
            raise UserError("the chief worker stopped with an error; see its output")

    def agree(self, values: Sequence[float]) -> np.ndarray:
        """The mean over all workers, so that they take each decision alike. It is also a barrier."""
        if self.name != "multi_worker":
            return np.array(values, float)
        mine = self.strategy.experimental_distribute_values_from_function(lambda _: tf.constant(values, tf.float64))
        return np.array(self.strategy.reduce("MEAN", mine, axis=None))
