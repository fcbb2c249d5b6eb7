"""Making the times of all files comparable."""

import math
from typing import NamedTuple

from cctl_tf.errors import UserError
from cctl_tf.io import sql, times
from cctl_tf.settings import Logs
from cctl_tf.spec import DOMAINS, SOURCE, domain_of

_SAMPLE_ROWS = 1000  # Enough to tell whether a file's times are dates or plain numbers.
_TICK = 0.001  # Seconds. A row moves to this long before the next day or hour, and so stays in its own.


class StagedFile(NamedTuple):
    """A file's rows: those of the table `staged_<role>` that meet `condition`. `source` is its --source's number."""

    role: str
    path: str
    condition: str
    source: int = 0


def delay(db: sql.Database, condition: str, seconds: float) -> None:
    """Adds `seconds` to the times of the staged source rows that meet `condition`."""
    db.run(f"UPDATE staged_{SOURCE} SET time = time + {seconds!r}::DOUBLE WHERE {condition}")


def align(db: sql.Database, files: list[StagedFile], logs: Logs) -> tuple[dict[str, int], dict[int, float]]:
    """Moves each source row whose time is coarser than the target's to the end of its day or hour.

    Only by then is it sure to have happened.

    Returns:
        The seconds that each domain's coarsest file is rounded to, and the most that each --source's rows were moved.
    """
    path_by_is_date = {}
    precisions = {}
    for file in files:
        rows = f"FROM staged_{file.role} WHERE {file.condition}"
        median = db.row(f"SELECT median(time) FROM ({rows} LIMIT {_SAMPLE_ROWS})")[0]
        path_by_is_date[times.is_date(median)] = file.path
        precisions[file] = times.precision(db, rows)
    if len(path_by_is_date) > 1 and not logs.reading.time_format:
        raise UserError(
            f"{path_by_is_date[False]}, column {logs.time!r}: its numbers are no dates, and cannot be compared with "
            f"the times in {path_by_is_date[True]}; spell both alike, or give --time_format"
        )
    finest_in_target = min((precisions[file] for file in files if file.role != SOURCE), default=math.inf)
    coarsest = dict.fromkeys(DOMAINS, 0)
    moved: dict[int, float] = {}
    for file, precision in precisions.items():
        domain = domain_of(file.role)
        coarsest[domain] = max(precision, coarsest[domain])
        if file.role == SOURCE and precision > finest_in_target:
            seconds = precision - _TICK
            delay(db, file.condition, seconds)
            moved[file.source] = max(seconds, moved.get(file.source, 0))
    return coarsest, moved
