"""Tasks on a Ray cluster. Ray places them, runs them again if their node dies, and spills their results to disk."""

import collections
import contextlib
import logging
import os
import socket
import urllib.parse
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import ray
from ray import cloudpickle

from cctl_tf.errors import ClusterError, UserError
from cctl_tf.tasks.pools import Pool
from cctl_tf.version import __version__

_Result = TypeVar("_Result")
_RETRIES = 10  # Of a task whose process or node dies. One that dies so often is the cause itself.
_TASKS_PER_CPU = 3  # That are under way at once. Their results wait in Ray's store until the driver takes them.
_PATIENCE = 5.0  # Seconds, for a task before the cluster is looked at, and for the head to answer
# Each task has one core. TensorFlow reads these as it is imported.
_ENVIRONMENT = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "TF_ENABLE_ONEDNN_OPTS": "0",
    "TF_NUM_INTRAOP_THREADS": "1",
    "TF_NUM_INTEROP_THREADS": "1",
}


@ray.remote(num_cpus=1, max_retries=_RETRIES, scheduling_strategy="SPREAD")
def _task(version: str, working_folder: str, call: bytes, shared: list[ray.ObjectRef]) -> Any:
    """The arguments come unopened, since opening them imports TensorFlow. A `UserError` is returned, not raised."""
    if version != __version__:
        return ClusterError(f"a node of the cluster has cctl-tf {__version__}, and this machine has {version}")
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    if os.path.isdir(working_folder):  # So that relative paths mean the same as on the driver
        os.chdir(working_folder)
    function, item = cloudpickle.loads(call)
    try:
        return function(item, *ray.get(shared[0]))
    except UserError as error:
        return error


class RayPool(Pool):
    is_cluster = True

    def _results(self, function: Callable[..., _Result], items: Iterable[Any], shared: tuple) -> Iterator[_Result]:
        stored = [ray.put(shared)]  # Each node fetches it once, and its tasks read the arrays without a copy.
        most_pending = _TASKS_PER_CPU * max(ray.cluster_resources().get("CPU", 0), 1)
        pending: collections.deque[ray.ObjectRef] = collections.deque()
        try:
            for item in items:
                pending.append(_task.remote(__version__, os.getcwd(), cloudpickle.dumps((function, item)), stored))
                if len(pending) >= most_pending:
                    yield _result_of(pending.popleft())
            while pending:
                yield _result_of(pending.popleft())
        finally:
            for task in pending:  # After an error, they must not go on writing.
                ray.cancel(task, force=True)


def _result_of(task: ray.ObjectRef) -> Any:
    has_warned = False
    while not ray.wait([task], timeout=_PATIENCE, fetch_local=False)[0]:
        if not (has_warned or ray.cluster_resources().get("CPU")):  # It waits, as an autoscaler may add a node.
            logging.getLogger("cctl_tf").warning("No node of the cluster offers a CPU. Waiting for one to join.")
            has_warned = True
    try:
        result = ray.get(task)
    except ray.exceptions.RayTaskError:
        raise
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[0]
        raise ClusterError(f"the cluster could not finish a task: {cause} Run the command again to resume") from error
    if isinstance(result, UserError):
        raise result
    return result


def _check_address(address: str) -> None:
    """Ray would try a wrong address for minutes, and would start a cluster of its own for "local"."""
    if address == "auto":
        return
    url = urllib.parse.urlsplit(address if "://" in address else f"//{address}")
    if not url.port:
        raise ValueError("give the head's HOST:PORT, or auto")
    socket.create_connection((url.hostname, url.port), _PATIENCE).close()


@contextlib.contextmanager
def connected(address: str, show_progress: bool) -> Iterator[RayPool]:
    """Connects for the block. A program that has called `ray.init` itself keeps that connection."""
    if ray.is_initialized():
        yield RayPool(show_progress)
        return
    try:
        _check_address(address)
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        raise UserError(f"--cluster={address}: {error}") from error
    try:
        yield RayPool(show_progress)
    finally:
        ray.shutdown()
