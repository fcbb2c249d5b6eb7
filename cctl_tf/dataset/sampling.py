"""The rate at which each set of files kept its non-clicks, held against its click rate."""

import dataclasses
import math
from collections.abc import Mapping

from cctl_tf.errors import UserError
from cctl_tf.io import sql
from cctl_tf.settings import Logs
from cctl_tf.spec import TARGET

_DRIFT = 2.0  # How many times the odds of a click may differ between two sets of rows for other reasons.


@dataclasses.dataclass(frozen=True)
class Counts:
    """Rows of each class, weighted but on the scale of rows."""

    clicks: float
    others: float

    @classmethod
    def of(cls, db: sql.Database, query: str) -> "Counts":
        sums = db.row(f"SELECT sum(weight * label::INT) / avg(weight), count(*) FROM ({query})")
        return cls(sums[0] or 0.0, sums[1] - (sums[0] or 0.0))

    @property
    def rate(self) -> float:
        return self.clicks / max(self.clicks + self.others, 1)


def negative_rate(
    rows: Counts, training: Counts, training_rate: float, stated: float | None, name: str, flag: str
) -> float:
    """The share of their non-clicks that some rows kept.

    Unless `stated`, it is 1 or the `training_rate`, whichever fits their click rate.

    Raises:
        UserError: The click rates contradict it. The message has the rows' `name`, and the `flag` that states a rate.
    """
    cells = (rows.clicks, rows.others, training.clicks, training.others)
    if not min(cells) > 0 or (stated or 1) == training_rate == 1:
        return stated or training_rate
    implied = math.log(training_rate * (training.clicks / training.others) / (rows.clicks / rows.others))
    rate = stated or min(training_rate, 1.0, key=lambda rate: abs(math.log(rate) - implied))
    if abs(math.log(rate) - implied) > math.log(_DRIFT) + 3 * math.sqrt(sum(1 / cell for cell in cells)):
        raise UserError(
            f"{name}: its click rate of {rows.rate:.2%} does not fit a {flag} of {rate:g}, as the training rows have "
            f"{training.rate:.2%} at --negative_rate={training_rate:g}. Give the share of non-clicks that each kept"
        )
    return rate


def align(db: sql.Database, rows: Mapping[str, str], logs: Logs, notes: list[str]) -> dict[str, str]:
    """The given held-out rows, with their non-clicks weighted as if down-sampled like the training rows."""
    aligned = {}
    for role in ("valid", "test"):
        if spec := getattr(logs, role):
            flag = f"{role}_negative_rate"
            counts = Counts.of(db, rows[role]), Counts.of(db, rows[TARGET])
            rate = negative_rate(*counts, logs.negative_rate, getattr(logs, flag), spec, f"--{flag}")
            if rate != logs.negative_rate:
                notes.append(f"{spec} is taken to hold {rate:.0%} of its non-clicks; --{flag} states that.")
                weight = f"CASE WHEN label THEN weight ELSE weight * {logs.negative_rate / rate!r}::DOUBLE END"
                aligned[role] = f"SELECT * REPLACE ({weight} AS weight) FROM ({rows[role]})"
    return aligned
