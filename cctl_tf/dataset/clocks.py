"""Making the times of all files comparable."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from cctl_tf.errors import UserError
from cctl_tf.io import sql, times
from cctl_tf.settings import Logs
from cctl_tf.spec import DOMAINS, SOURCE, domain_of

_SAMPLE_ROWS = 1000  # Enough to tell whether a file's times are dates or plain numbers.
_TICK = 0.001  # Seconds. A row moves to this long before the next day or hour, and so stays in its own.


class Clock(NamedTuple):
    """How a file's times are kept.

    Attributes:
        condition: SQL that picks its rows out of the table `staged_<role>`.
        precision: The seconds that they are rounded to.
    """

    role: str
    path: str
    condition: str
    is_date: bool
    precision: int

    @classmethod
    def of(cls, db: sql.Database, rows: str, role: str, path: str, condition: str) -> "Clock":
        """From a query of the file's staged rows."""
        (median,) = db.row(f"SELECT median(time) FROM ({rows} LIMIT {_SAMPLE_ROWS})")
        return cls(role, path, condition, times.is_date(median), times.precision(db, rows))


def delay(db: sql.Database, seconds: Mapping[str, float]) -> None:
    """Adds to the times of the staged source rows the seconds of each condition, in SQL, that they meet."""
    if seconds:
        conditions: dict[float, list[str]] = {}
        for condition, amount in seconds.items():
            conditions.setdefault(amount, []).append(f"({condition})")
        terms = [f"({' OR '.join(alike)})::INT * {amount!r}::DOUBLE" for amount, alike in conditions.items()]
        db.change(f"staged_{SOURCE}", f"UPDATE staged_{SOURCE} SET time = time + {' + '.join(terms)}")


def align(db: sql.Database, files: list[Clock], logs: Logs) -> dict[str, int]:
    """Moves each source row whose time is coarser than the target's to the end of its day or hour.

    Only by then is it sure to have happened.

    Returns:
        The seconds that each domain's coarsest file is rounded to.
    """
    path_by_is_date = {file.is_date: file.path for file in files}
    if len(path_by_is_date) > 1 and not logs.reading.time_format:
        raise UserError(
            f"{path_by_is_date[False]}, column {logs.time!r}: its numbers are no dates, and cannot be compared with "
            f"the times in {path_by_is_date[True]}; spell both alike, or give --time_format"
        )
    finest_in_target = min((file.precision for file in files if file.role != SOURCE), default=math.inf)
    coarsest = dict.fromkeys(DOMAINS, 0)
    delays = {}
    for file in files:
        domain = domain_of(file.role)
        coarsest[domain] = max(file.precision, coarsest[domain])
        if file.role == SOURCE and file.precision > finest_in_target:
            delays[file.condition] = file.precision - _TICK
    delay(db, delays)
    return coarsest
