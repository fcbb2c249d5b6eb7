"""Reading a column of times, and how finely a log tells them."""

import dataclasses
import math
import re

from cctl_tf.errors import UserError
from cctl_tf.io import sql
from cctl_tf.io.cells import Cell, Parsed, as_text

DAY = 86_400
# An epoch time beyond the first figure is not in seconds, and is divided by the second.
EPOCH_SCALES = ((1e17, 1e9), (1e14, 1e6), (1e11, 1e3))
PLAIN_NUMBERS = "%s"  # The --time_format that takes numbers as they are.

_EPOCH_SECONDS = (1e8, 2.4e9)  # 1973 to 2046
_SERIAL_DAYS = (25_569, 60_000)  # In a spreadsheet, 1970 to 2064
# Spellings of dates in digits alone, with the pattern of each
_YEAR_FIRST = {
    "%Y%m%d": r"(19|20)\d{6}",
    "%Y%m%d%H": r"(19|20)\d{8}",
    "%Y%m%d%H%M": r"(19|20)\d{10}",
    "%Y%m%d%H%M%S": r"(19|20)\d{12}",
    "%Y%m": r"(19|20)\d{4}",
    "%y%m%d": r"[123]\d{5}",
    "%y%m%d%H": r"[123]\d{7}",
}
# A leading zero of these may have been lost.
_YEAR_LAST = {
    f"{order}{year}{clock}": rf"\d{{3,4}}{digits}\d{{{len(clock)}}}"
    for order in ("%m%d", "%d%m")
    for year, digits in (("%Y", r"(19|20)\d\d"), ("%y", r"\d\d"))
    for clock in (("", "%H", "%H%M", "%H%M%S") if year == "%Y" else ("",))
}
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_DAY_FIRST = ("%d/%m/%y", "%d/%m/%Y", "%d.%m.%y", "%d.%m.%Y", "%d-%m-%Y")
_MONTH_FIRST = ("%m/%d/%y", "%m/%d/%Y", "%m-%d-%Y", "%m %d, %Y")
_NAMED_MONTH = ("%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%d-%b-%y", "%d-%b-%Y")
_SAMPLE = "LIMIT 2000"


@dataclasses.dataclass(frozen=True)
class _Column:
    """A file's column of times. `rows` is the FROM clause that it is in."""

    cell: Cell
    db: sql.Database
    rows: str
    file: str

    @property
    def text(self) -> str:
        return f"trim({as_text(self.cell)})"

    @property
    def number(self) -> str:
        return f"TRY_CAST({self.cell.value if self.cell.is_number else self.text} AS DOUBLE)"

    def unread(self, value: str, sample: str = "") -> int:
        return int(self.db.row(f"SELECT count({self.text}) - count({value}) FROM (SELECT * {self.rows} {sample})")[0])

    def refuse(self, why: str) -> UserError:
        return UserError(f"{self.file}, column {self.cell.name!r}: {why}")


def parse(cell: Cell, time_format: str, db: sql.Database, rows: str, file: str) -> Parsed:
    """Epoch seconds, by the one spelling that reads all of the `rows`. Times with no zone are UTC."""
    column = _Column(cell, db, rows, file)
    if cell.type.startswith(("timestamp", "date")):
        value = f"epoch({cell.value})"
    elif time_format == PLAIN_NUMBERS:
        value = _epoch(column.number)
    elif time_format:
        value = _spelt(column.text, time_format)
    else:
        value = _guess(column)
    reason = "is not a time like the column's others; --time_format can state their spelling"
    return Parsed(cell, value, ((f"NOT coalesce(abs({value}) < 1e11, false)", reason),))


def _spelt(text: str, spelling: str) -> str:
    """A spelling of digits alone also reads them as a number would hold them, without a leading zero."""
    if re.fullmatch("(%[YymdHMS])+", spelling):
        width = len(spelling) + 2 * ("%Y" in spelling)
        text = f"CASE WHEN length({text}) = {width - 1} THEN '0' || {text} ELSE {text} END"
    return f"epoch(try_strptime({text}, {sql.text(spelling)}))"


def _epoch(number: str) -> str:
    scales = " ".join(f"WHEN abs({number}) > {least} THEN {scale}" for least, scale in EPOCH_SCALES)
    return f"{number} / CASE {scales} ELSE 1 END"


def _guess(column: _Column) -> str:
    text = column.text

    def spelt(days: tuple[str, ...]) -> str:
        formats = ", ".join(sql.text(day + clock) for day in days for clock in _CLOCKS)
        return f"epoch(try_strptime({text}, [{formats}]))"

    if not column.unread(column.number, _SAMPLE):
        return _from_numbers(column)
    joined = rf"regexp_replace({text}, ' (Z|[+-]\d\d:?(\d\d)?)$', '\1')"  # An offset may follow a space.
    stamp = f"coalesce(TRY_CAST({text} AS TIMESTAMPTZ), TRY_CAST({joined} AS TIMESTAMPTZ))"
    iso = rf"CASE WHEN regexp_matches({text}, '^\d{{4}}') THEN epoch({stamp}) END"
    day_first, month_first = spelt(_DAY_FIRST), spelt(_MONTH_FIRST)
    spellings = [_epoch(column.number), iso, spelt(_NAMED_MONTH), day_first, month_first]
    value = min(spellings, key=lambda spelling: column.unread(spelling, "LIMIT 200"))
    if value not in (day_first, month_first):
        return value
    doubtful = column.db.run(f"SELECT {text} {column.rows} WHERE {day_first} <> {month_first} LIMIT 1")
    if doubtful and column.unread(day_first) == column.unread(month_first):
        raise column.refuse(
            f"{doubtful[0][0]!r} may have the day or the month first; give --time_format, such as %d/%m/%Y"
        )
    return min(day_first, month_first, key=column.unread)


def _compact_readings(column: _Column, patterns: dict[str, str], first: str) -> dict[str, str]:
    """SQL for each spelling of digits that reads the whole column. `first` is one of its values."""
    digits, readings = f"TRY_CAST({column.number} AS BIGINT)::VARCHAR", {}
    for spelling, pattern in patterns.items():
        matches = f"{column.number} % 1 = 0 AND regexp_full_match({digits}, '{pattern}')"
        value = f"CASE WHEN {matches} THEN {_spelt(digits, spelling)} END"
        if re.fullmatch(pattern, first) and not column.unread(value, _SAMPLE) and not column.unread(value):
            readings[spelling] = value
    return readings


def _from_compact_dates(column: _Column, first: float) -> str | None:
    """Of several readings, one with the year first is taken if no other puts the dates closer together."""
    year_first = _compact_readings(column, _YEAR_FIRST, f"{first:.0f}")
    is_serial = _SERIAL_DAYS[0] <= first <= _SERIAL_DAYS[1]
    readings = year_first | ({} if is_serial else _compact_readings(column, _YEAR_LAST, f"{first:.0f}"))
    if not readings:
        return None
    if len(readings) == 1 and year_first:
        return next(iter(readings.values()))
    spans = {name: column.db.row(f"SELECT max({one}) - min({one}) {column.rows}")[0] for name, one in readings.items()}
    closest = min(spans, key=spans.__getitem__)
    if closest in year_first or (len(readings) == 1 and not _is_epoch(first) and "%Y" in closest):
        return readings[closest]
    raise column.refuse(
        f"numbers such as {first:.0f} may be dates spelt {' or '.join(readings)}; "
        f"give --time_format: their spelling, or {PLAIN_NUMBERS} to take them as they are"
    )


def _is_epoch(number: float) -> bool:
    seconds = number / next((scale for least, scale in EPOCH_SCALES if number > least), 1)
    return _EPOCH_SECONDS[0] <= seconds <= _EPOCH_SECONDS[1]


def _from_numbers(column: _Column) -> str:
    """Numbers are compact dates, epoch times, a spreadsheet's days or a counter, whichever they look like."""
    number, db = column.number, column.db
    first = db.run(f"SELECT {number} {column.rows} WHERE isfinite({number}) LIMIT 1")
    if not first:
        return number
    if compact := _from_compact_dates(column, first[0][0]):
        return compact
    typical, seconds = db.row(
        f"SELECT median({number}), median({_epoch(number)}) FROM (SELECT * {column.rows} {_SAMPLE})"
    )
    if _EPOCH_SECONDS[0] <= seconds <= _EPOCH_SECONDS[1]:
        return _epoch(number)
    state = f"give --time_format: their spelling, such as %y%m%d%H%M, or {PLAIN_NUMBERS} to take them as seconds"
    if typical > _EPOCH_SECONDS[0]:
        raise column.refuse(f"numbers such as {typical:.0f} are no plausible epoch times; {state}")
    low, high, clock = db.row(
        f"SELECT min({number}), max({number}), bool_and({number} % 100 < 60 AND {number} % 10000 < 6000) {column.rows}"
    )
    if _SERIAL_DAYS[0] <= low and high <= _SERIAL_DAYS[1]:
        return f"round(({number} - {_SERIAL_DAYS[0]}) * {DAY})"
    if low >= 0 and (high <= 24 or (clock and (1200 <= high < 2400 or 120_000 <= high < 240_000))):
        raise column.refuse(f"{low:g} to {high:g} looks like a time of day, which does not order rows; or {state}")
    return number


def is_spelt(number: float) -> bool:
    """Whether a number may be a date's digits or a spreadsheet's day, rather than an epoch time."""
    patterns = list(_YEAR_FIRST.values())
    if not _is_epoch(number):
        patterns += [pattern for spelling, pattern in _YEAR_LAST.items() if "%Y" in spelling]
    return _SERIAL_DAYS[0] <= number <= _SERIAL_DAYS[1] or any(re.fullmatch(one, f"{number:.0f}") for one in patterns)


def is_date(seconds: float) -> bool:
    """False for the values of a counter, which order rows but cannot be compared with dates."""
    return seconds >= _EPOCH_SECONDS[0]


def precision(db: sql.Database, query: str) -> int:
    """The seconds that the `time` of these rows is rounded to, at most a week. 0 where it has fractions."""
    values = [
        value for (value,) in db.run(f"SELECT DISTINCT time FROM (SELECT time FROM ({query}) LIMIT 200000)  LIMIT 64")
    ]
    if not values or any(value % 1 for value in values):
        return 0
    if len(values) < 3:  # Too few to show a step of their own.
        return math.gcd(DAY, *map(int, values))
    return math.gcd(7 * DAY, *(int(value - values[0]) for value in values))
