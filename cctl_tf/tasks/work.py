"""The folder in which a job's tasks leave their results. All nodes see it, and a driver that dies resumes from it."""

import contextlib
import dataclasses
import hashlib
import json
import os
import shutil
import socket
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from cctl_tf import files
from cctl_tf.errors import ClusterError, UserError
from cctl_tf.tasks import pools, stash
from cctl_tf.version import __version__

FOLDER = f".work{files.PARTIAL}"
_DIGEST_CHARACTERS = 16  # 64 bits, which no two jobs share by accident
_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True)
class Work:
    """`folder` is an absolute path."""

    folder: str

    def path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def new_path(self, suffix: str = "") -> str:
        """A path that no other task has, not even another attempt at the same one."""
        return self.path(uuid.uuid4().hex + suffix)

    def once(self, name: str, make: Callable[[], _Result]) -> _Result:
        """What `make` returns, or what it returned under this name before the driver was stopped."""
        path = self.path(f"done-{name}")
        if stash.is_whole(path):
            return stash.load(path, mapped=False)
        result = make()
        stash.save(path, result)
        return result

    def map(
        self, title: str, function: Callable[..., _Result], items: Sequence[Any], *shared: Any
    ) -> Iterator[_Result]:
        """As `Pool.map`, on the current pool."""
        return pools.current().map(title, _checked, items, self.folder, function, *shared)

    def map_once(
        self, name: str, title: str, function: Callable[..., _Result], items: Sequence[Any], *shared: Any
    ) -> list[_Result]:
        """As `map`, but leaves out the tasks that had finished under this name before the driver was stopped."""
        paths = [self.path(f"done-{name}-{number}") for number in range(len(items))]
        waiting = [number for number, path in enumerate(paths) if not stash.is_whole(path)]
        results = self.map(title, function, [items[number] for number in waiting], *shared) if waiting else iter(())
        for number, result in zip(waiting, results, strict=True):
            stash.save(paths[number], result)
        return [stash.load(path, mapped=False) for path in paths]


def title_of(function: Callable[..., Any]) -> str:
    """A task's name in words, for its progress bar."""
    return function.__name__.strip("_").replace("_", " ")


def check_visible(path: str) -> None:
    """In a task, refuses a file of the logs that its node cannot see."""
    if not files.gfile.exists(path):
        raise ClusterError(f"{path}: no such file on a node of the cluster; mount the logs at one path on every node")


def _checked(item: Any, folder: str, function: Callable[..., _Result], *shared: Any) -> _Result:
    if not os.path.isdir(folder):
        shown = os.path.dirname(os.path.dirname(folder))
        raise ClusterError(f"the node {socket.gethostname()} cannot see {shown}; mount it at that path on every node")
    return function(item, *shared)


@contextlib.contextmanager
def working_in(folder: str, job: Any) -> Iterator[Work]:
    """Yields a work folder inside `folder`, and deletes it if the block raises nothing.

    Args:
        job: All that the results depend on, as JSON. The results of any other job are dropped.
    """
    if files.is_remote(folder):
        with tempfile.TemporaryDirectory(prefix="cctl-tf-") as scratch:
            yield Work(scratch)
        return
    work = Work(_folder_of(folder, job))
    if not is_begun(folder, job):
        discard(folder)
        os.makedirs(work.folder)
    yield work
    discard(folder)


def _folder_of(folder: str, job: Any) -> str:
    """Results hold paths, so a folder that has been moved starts anew."""
    digest = hashlib.sha256(json.dumps([__version__, os.path.abspath(folder), job], default=repr).encode()).hexdigest()
    return os.path.join(os.path.abspath(folder), FOLDER, digest[:_DIGEST_CHARACTERS])


def is_begun(folder: str, job: Any) -> bool:
    return os.path.isdir(_folder_of(folder, job))


def discard(folder: str) -> None:
    """Deletes the work folder inside `folder`. NFS may keep a file that some node still has open."""
    shutil.rmtree(os.path.join(folder, FOLDER), ignore_errors=True)


def check_folder(folder: str) -> None:
    """Refuses a URL as the folder of a job on a cluster, since its tasks use plain files."""
    if pools.current().is_cluster and files.is_remote(folder):
        raise UserError(f"{folder}: with --cluster, --output_dir must be a folder that every node has mounted")
