"""Making the times of all files comparable."""

from typing import NamedTuple

from cctl_tf.errors import UserError
from cctl_tf.io import sql, times
from cctl_tf.settings import Logs
from cctl_tf.spec import DOMAINS, SOURCE, domain_of


class Part(NamedTuple):
    """A file's rows: those of the table `staged_<role>` that meet `condition`. `source` is its --source's number."""

    role: str
    path: str
    condition: str
    source: int = 0


def delay(db: sql.Database, condition: str, seconds: float) -> None:
    """Moves on the times of some source rows."""
    db.run(f"UPDATE staged_{SOURCE} SET time = time + {seconds!r}::DOUBLE WHERE {condition}")


def align(db: sql.Database, parts: list[Part], logs: Logs) -> tuple[dict[str, int], dict[int, float]]:
    """Moves each source row whose time is coarser than the target's to the end of its day or hour.

    Only by then is it sure to have happened.

    Returns:
        The seconds that each domain's coarsest file is rounded to, and the most that each --source's rows were moved.
    """
    kinds, precisions = {}, {}
    for part in parts:
        query = f"FROM staged_{part.role} WHERE {part.condition}"
        kinds[times.is_date(db.row(f"SELECT median(time) FROM ({query} LIMIT 1000)")[0])] = part.path
        precisions[part] = times.precision(db, query)
    if len(kinds) > 1 and not logs.reading.time_format:
        raise UserError(
            f"{kinds[False]}, column {logs.time!r}: its numbers are no dates, and cannot be compared with the times in "
            f"{kinds[True]}; spell both alike, or give --time_format"
        )
    finest = min(precision for part, precision in precisions.items() if part.role != SOURCE)
    moved: dict[int, float] = {}
    for part, precision in precisions.items():
        if part.role == SOURCE and precision > finest:
            delay(db, part.condition, seconds := precision - 0.001)
            moved[part.source] = max(seconds, moved.get(part.source, 0))
    coarsest = {d: max((p for part, p in precisions.items() if domain_of(part.role) == d), default=0) for d in DOMAINS}
    return coarsest, moved
