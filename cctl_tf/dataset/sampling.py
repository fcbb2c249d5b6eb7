"""Working out what share of its non-clicks each set of files kept, and checking that against its click rate."""

import dataclasses
import math
from collections.abc import Mapping

from cctl_tf.errors import UserError
from cctl_tf.io import sql
from cctl_tf.settings import Logs
from cctl_tf.spec import TARGET

_DRIFT = 2.0  # How many times the odds of a click may differ between two sets of rows for other reasons.
_STANDARD_ERRORS = 3  # How much further they may differ by chance.


@dataclasses.dataclass(frozen=True)
class Counts:
    """The weighted rows of each class, with the weights scaled to a mean of 1."""

    clicks: float
    others: float

    @classmethod
    def of(cls, db: sql.Database, query: str) -> "Counts":
        sums = "count(*) AS n, sum(weight) AS weight, sum(weight * label::INT) AS clicks"
        parts = db.gather(f"SELECT {sums} FROM ({query})")
        clicks, rows = db.row(f"SELECT sum(clicks) * sum(n) / sum(weight), sum(n) FROM ({parts})")
        clicks = clicks or 0.0
        return cls(clicks, rows - clicks)

    @property
    def rate(self) -> float:
        return self.clicks / max(self.clicks + self.others, 1)


def negative_rate(
    rows: Counts, training: Counts, training_rate: float, stated: float | None, name: str, flag: str
) -> float:
    """The share of their non-clicks that some rows kept.

    Keeping a share r of the non-clicks divides the odds of a click by r. So the rows imply a share of
    `training_rate` × the training rows' odds / their own odds. Unless a share is `stated`, the answer is 1 or the
    `training_rate`, whichever is nearer to that on a log scale.

    Raises:
        UserError: The click rates contradict it. The message has the rows' `name`, and the `flag` that states a rate.
    """
    counts = (rows.clicks, rows.others, training.clicks, training.others)
    if not min(counts) > 0 or (stated or 1) == training_rate == 1:
        return stated or training_rate
    log_implied = math.log(training_rate * (training.clicks / training.others) / (rows.clicks / rows.others))
    rate = stated or min(training_rate, 1.0, key=lambda rate: abs(math.log(rate) - log_implied))
    standard_error = math.sqrt(sum(1 / count for count in counts))  # Of a log odds ratio, by Woolf's formula.
    if abs(math.log(rate) - log_implied) > math.log(_DRIFT) + _STANDARD_ERRORS * standard_error:
        raise UserError(
            f"{name}: its click rate of {rows.rate:.2%} does not fit a {flag} of {rate:g}, as the training rows have "
            f"{training.rate:.2%} at --negative_rate={training_rate:g}. Give the share of non-clicks that each kept"
        )
    return rate


def align(db: sql.Database, rows: Mapping[str, str], logs: Logs, notes: list[str]) -> dict[str, str]:
    """Returns a new query for each held-out file that kept another share of its non-clicks than the training rows.

    In it the non-clicks are weighted as if they had been down-sampled like those of the training rows.
    """
    aligned = {}
    for role in ("valid", "test"):
        if spec := getattr(logs, role):
            flag = f"{role}_negative_rate"
            held_out = Counts.of(db, rows[role])
            training = Counts.of(db, rows[TARGET])
            rate = negative_rate(held_out, training, logs.negative_rate, getattr(logs, flag), spec, f"--{flag}")
            if rate != logs.negative_rate:
                notes.append(f"{spec} is taken to hold {rate:.0%} of its non-clicks; --{flag} states that.")
                weight = f"CASE WHEN label THEN weight ELSE weight * {logs.negative_rate / rate!r}::DOUBLE END"
                aligned[role] = f"SELECT * REPLACE ({weight} AS weight) FROM ({rows[role]})"
    return aligned
