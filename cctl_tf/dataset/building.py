"""Where prepared data is written while it is unfinished, and the database that it is written from."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from cctl_tf import files
from cctl_tf.dataset import partitions
from cctl_tf.dataset.partitions import Partitioned
from cctl_tf.dataset.prepared import MANIFEST, OWN_FILE
from cctl_tf.errors import ClusterError, UserError
from cctl_tf.io import sql
from cctl_tf.tasks import work


def check_empty(folder: str) -> None:
    """Refuses a folder that holds anything but what an unfinished attempt has left."""
    entries = files.entries(folder)
    is_unfinished = files.gfile.exists(os.path.join(folder, work.FOLDER))
    if entries and (is_unfinished or files.is_object_store(folder)):  # An upload may have been cut short.
        entries = [name for name in entries if not OWN_FILE.fullmatch(name)]
    if entries or (files.gfile.exists(folder) and not files.gfile.isdir(folder)):
        raise UserError(f"{folder} is not an empty folder. Choose another --output_dir")


@contextlib.contextmanager
def building(folder: str, rows: float, partition_rows: int, job: Any) -> Iterator[tuple[sql.Database, str]]:
    """Yields a database for about so many rows, and a local folder whose files end up in `folder`.

    The block must write the manifest last. Partitions are written in place, where an interrupted `job` goes on.
    """
    count = partitions.count_for(rows, partition_rows)
    if count == 1 or files.is_remote(folder):
        _remove_unfinished(folder)
        with contextlib.ExitStack() as stack:
            partial = stack.enter_context(files.replacing(folder))
            files.gfile.makedirs(partial)
            if count == 1:
                db = sql.Database()
            else:
                db = Partitioned(stack.enter_context(work.working_in(folder, job)), count, partition_rows)
            yield stack.enter_context(db), partial
        return
    is_new = not os.path.exists(folder)
    try:
        with files.locked(folder):
            if not work.is_begun(folder, job):
                _remove_unfinished(folder)
            with work.working_in(folder, job) as shared, Partitioned(shared, count, partition_rows) as db:
                try:
                    yield db, os.path.abspath(folder)
                except UserError as error:
                    if not isinstance(error, ClusterError):
                        _remove_unfinished(folder)
                    raise
    except UserError:
        if is_new and os.listdir(folder) == [files.LOCK]:
            files.remove(folder)
        raise


def _remove_unfinished(folder: str) -> None:
    """Deletes what an unfinished attempt with partitions has left."""
    if files.is_remote(folder) or not os.path.isdir(os.path.join(folder, work.FOLDER)):
        return
    if not os.path.exists(os.path.join(folder, MANIFEST)):
        for name in filter(OWN_FILE.fullmatch, files.entries(folder)):
            files.remove(os.path.join(folder, name))
    work.discard(folder)
