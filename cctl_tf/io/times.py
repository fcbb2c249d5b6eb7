"""Reading a column of times as epoch seconds, and finding the precision that they were logged with."""

import dataclasses
import math
import re

from cctl_tf.errors import UserError
from cctl_tf.io import sql
from cctl_tf.io.cells import Cell, Parsed, as_text

DAY = 86_400
# Pairs of (threshold, units in a second): an epoch time above the threshold is in nano-, micro- or milliseconds.
EPOCH_SCALES = ((1e17, 1e9), (1e14, 1e6), (1e11, 1e3))
PLAIN_NUMBERS = "%s"  # The --time_format that takes numbers as they are.

# Numbers in these ranges are taken for epoch seconds (1973 to 2046), or for a spreadsheet's days (1970 to 2064).
_MIN_EPOCH_SECONDS = 1e8
_MAX_EPOCH_SECONDS = 2.4e9
_SERIAL_DAY_OF_1970 = 25_569
_MAX_SERIAL_DAY = 60_000
_MAX_SECONDS = "1e11"  # About the year 5000. A time beyond it has been misread.

# Formats of dates in digits alone, each with the pattern that its values match.
_YEAR_FIRST = {
    "%Y%m%d": r"(19|20)\d{6}",
    "%Y%m%d%H": r"(19|20)\d{8}",
    "%Y%m%d%H%M": r"(19|20)\d{10}",
    "%Y%m%d%H%M%S": r"(19|20)\d{12}",
    "%Y%m": r"(19|20)\d{4}",
    "%y%m%d": r"[123]\d{5}",
    "%y%m%d%H": r"[123]\d{7}",
}
# The same with the year last. Stored as numbers, these lose a leading zero, so day and month have 3 or 4 digits.
_YEAR_LAST = {
    "%m%d%Y": r"\d{3,4}(19|20)\d\d",
    "%m%d%Y%H": r"\d{3,4}(19|20)\d\d\d{2}",
    "%m%d%Y%H%M": r"\d{3,4}(19|20)\d\d\d{4}",
    "%m%d%Y%H%M%S": r"\d{3,4}(19|20)\d\d\d{6}",
    "%m%d%y": r"\d{3,4}\d\d",
    "%d%m%Y": r"\d{3,4}(19|20)\d\d",
    "%d%m%Y%H": r"\d{3,4}(19|20)\d\d\d{2}",
    "%d%m%Y%H%M": r"\d{3,4}(19|20)\d\d\d{4}",
    "%d%m%Y%H%M%S": r"\d{3,4}(19|20)\d\d\d{6}",
    "%d%m%y": r"\d{3,4}\d\d",
}
# Formats of dates in text, any of which may be followed by one of the `_CLOCKS`.
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_DAY_FIRST = ("%d/%m/%y", "%d/%m/%Y", "%d.%m.%y", "%d.%m.%Y", "%d-%m-%Y")
_MONTH_FIRST = ("%m/%d/%y", "%m/%d/%Y", "%m-%d-%Y", "%m %d, %Y")
_NAMED_MONTH = ("%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%d-%b-%y", "%d-%b-%Y")

# Formats are tried on a file's first rows, since parsing all rows in every format would be slow.
_NUMBER_SAMPLE_ROWS = 2000
_TEXT_SAMPLE_ROWS = 200  # Fewer, as each is tried in dozens of formats.
# The precision is that of this many distinct times, which are all but sure to have no larger common step by chance.
_PRECISION_SAMPLE_TIMES = 64
_PRECISION_SAMPLE_ROWS = 200_000  # The rows that are searched for them. A sorted log repeats each time many times.
_MIN_TIMES_FOR_STEP = 3  # Two times have only one difference, which says nothing about a step.


@dataclasses.dataclass(frozen=True)
class _TimeColumn:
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

    def first_rows(self, limit: int | None) -> str:
        """Returns the FROM clause of the first `limit` rows, or of all."""
        limit_clause = "" if limit is None else f"LIMIT {limit}"
        return f"FROM (SELECT * {self.rows} {limit_clause})"

    def count_unparsed(self, value: str, limit: int | None = None) -> int:
        """Counts the cells, in the first `limit` rows, that are not null but for which the SQL `value` is."""
        return int(self.db.row(f"SELECT count({self.text}) - count({value}) {self.first_rows(limit)}")[0])

    def error(self, reason: str) -> UserError:
        return UserError(f"{self.file}, column {self.cell.name!r}: {reason}")


def parse(cell: Cell, time_format: str, db: sql.Database, rows: str, file: str) -> Parsed:
    """Reads a column as epoch seconds. Times with no zone are UTC.

    Without a `time_format`, one format is guessed for the whole column from the `rows`, a FROM clause.
    """
    column = _TimeColumn(cell, db, rows, file)
    if cell.type.startswith(("timestamp", "date")):
        value = f"epoch({cell.value})"
    elif time_format == PLAIN_NUMBERS:
        value = _scaled_to_seconds(column.number)
    elif time_format:
        value = _in_format(column.text, time_format)
    else:
        value = _guess(column)
    is_unreadable = f"NOT coalesce(abs({value}) < {_MAX_SECONDS}, false)"
    reason = "is not a time like the column's others; --time_format can state their spelling"
    return Parsed(cell, value, ((is_unreadable, reason),))


def _in_format(text: str, time_format: str) -> str:
    """Returns SQL for the seconds of a text in one format. If that is of digits alone, a lost leading 0 is restored."""
    if re.fullmatch("(%[YymdHMS])+", time_format):
        width = len(time_format.replace("%Y", "YYYY"))  # Each other code, such as %d, is two digits.
        text = f"CASE WHEN length({text}) = {width - 1} THEN '0' || {text} ELSE {text} END"
    return f"epoch(try_strptime({text}, {sql.text(time_format)}))"


def _in_any_format(text: str, date_formats: tuple[str, ...]) -> str:
    """Returns SQL for the seconds of a text in any of these formats of date, with or without a time of day."""
    formats = ", ".join(sql.text(date + clock) for date in date_formats for clock in _CLOCKS)
    return f"epoch(try_strptime({text}, [{formats}]))"


def _in_iso_format(text: str) -> str:
    """Returns SQL for the seconds of an ISO 8601 time, whose offset may follow a space."""
    offset_attached = rf"regexp_replace({text}, ' (Z|[+-]\d\d:?(\d\d)?)$', '\1')"
    timestamp = f"coalesce(TRY_CAST({text} AS TIMESTAMPTZ), TRY_CAST({offset_attached} AS TIMESTAMPTZ))"
    starts_with_year = rf"regexp_matches({text}, '^\d{{4}}')"
    return f"CASE WHEN {starts_with_year} THEN epoch({timestamp}) END"


def _scaled_to_seconds(number: str) -> str:
    """Returns SQL for an epoch time in seconds, whichever unit its size shows it to be in."""
    branches = " ".join(f"WHEN abs({number}) > {threshold} THEN {scale}" for threshold, scale in EPOCH_SCALES)
    return f"{number} / CASE {branches} ELSE 1 END"


def _guess(column: _TimeColumn) -> str:
    """Returns SQL for the column's seconds, in the format that leaves the fewest of its first cells unparsed."""
    if column.count_unparsed(column.number, _NUMBER_SAMPLE_ROWS) == 0:
        return _guess_from_numbers(column)
    day_first = _in_any_format(column.text, _DAY_FIRST)
    month_first = _in_any_format(column.text, _MONTH_FIRST)
    candidates = [
        _scaled_to_seconds(column.number),
        _in_iso_format(column.text),
        _in_any_format(column.text, _NAMED_MONTH),
        day_first,
        month_first,
    ]
    best = min(candidates, key=lambda candidate: column.count_unparsed(candidate, _TEXT_SAMPLE_ROWS))
    if best not in (day_first, month_first):
        return best
    # Only a day above 12 tells these two apart, so the whole column decides.
    ambiguous = column.db.run(f"SELECT {column.text} {column.rows} WHERE {day_first} <> {month_first} LIMIT 1")
    if ambiguous and column.count_unparsed(day_first) == column.count_unparsed(month_first):
        raise column.error(
            f"{ambiguous[0][0]!r} may have the day or the month first; give --time_format, such as %d/%m/%Y"
        )
    return min(day_first, month_first, key=column.count_unparsed)


def _fitting_digit_formats(column: _TimeColumn, patterns: dict[str, str], example: float) -> dict[str, str]:
    """Returns SQL for the seconds in each of these formats that parses the whole column. `example` is in the column."""
    digits = f"TRY_CAST({column.number} AS BIGINT)::VARCHAR"
    fitting = {}
    for time_format, pattern in patterns.items():
        matches = f"{column.number} % 1 = 0 AND regexp_full_match({digits}, '{pattern}')"
        seconds = f"CASE WHEN {matches} THEN {_in_format(digits, time_format)} END"
        # The cheapest test comes first: one value, then a sample, then all rows.
        if (
            re.fullmatch(pattern, f"{example:.0f}")
            and column.count_unparsed(seconds, _NUMBER_SAMPLE_ROWS) == 0
            and column.count_unparsed(seconds) == 0
        ):
            fitting[time_format] = seconds
    return fitting


def _guess_from_digits(column: _TimeColumn, example: float) -> str | None:
    """Returns SQL for the seconds of dates such as 20240131, or None if the numbers are not such dates.

    Where several formats fit, one with the year first is taken if no other puts the dates closer together. One with
    the year last is taken only if it alone fits, has a four-digit year, and the numbers cannot be epoch times. In any
    other case the user is asked.
    """
    year_first = _fitting_digit_formats(column, _YEAR_FIRST, example)
    year_last = {} if _is_serial_day(example) else _fitting_digit_formats(column, _YEAR_LAST, example)
    fitting = year_first | year_last
    if not fitting:
        return None
    if len(fitting) == 1 and year_first:
        return next(iter(fitting.values()))

    def span(time_format: str) -> float:
        seconds = fitting[time_format]
        return column.db.row(f"SELECT max({seconds}) - min({seconds}) {column.rows}")[0]

    closest = min(fitting, key=span)
    is_unmistakable = len(fitting) == 1 and "%Y" in closest and not _is_epoch(example)
    if closest in year_first or is_unmistakable:
        return fitting[closest]
    raise column.error(
        f"numbers such as {example:.0f} may be dates spelt {' or '.join(fitting)}; "
        f"give --time_format: their spelling, or {PLAIN_NUMBERS} to take them as they are"
    )


def _is_epoch(number: float) -> bool:
    """Returns whether a number is a plausible epoch time, in seconds or a finer unit."""
    scale = next((scale for threshold, scale in EPOCH_SCALES if number > threshold), 1)
    return _MIN_EPOCH_SECONDS <= number / scale <= _MAX_EPOCH_SECONDS


def _is_serial_day(number: float) -> bool:
    """Returns whether a number is a plausible date as a spreadsheet stores it, in days."""
    return _SERIAL_DAY_OF_1970 <= number <= _MAX_SERIAL_DAY


def _is_time_of_day(lowest: float, highest: float, has_clock_digits: bool) -> bool:
    """Returns whether numbers look like hours, or like HHMM or HHMMSS that reach into the afternoon."""
    is_hours = highest <= 24
    is_hhmm = has_clock_digits and 12_00 <= highest < 24_00
    is_hhmmss = has_clock_digits and 12_00_00 <= highest < 24_00_00
    return lowest >= 0 and (is_hours or is_hhmm or is_hhmmss)


def _guess_from_numbers(column: _TimeColumn) -> str:
    """Takes numbers for the first that fits of: dates in digits, epoch times, a spreadsheet's days, or a counter."""
    number = column.number
    first_row = column.db.run(f"SELECT {number} {column.rows} WHERE isfinite({number}) LIMIT 1")
    if not first_row:
        return number
    from_digits = _guess_from_digits(column, example=first_row[0][0])
    if from_digits:
        return from_digits

    seconds = _scaled_to_seconds(number)
    sample = column.first_rows(_NUMBER_SAMPLE_ROWS)
    median, median_seconds = column.db.row(f"SELECT median({number}), median({seconds}) {sample}")
    if _MIN_EPOCH_SECONDS <= median_seconds <= _MAX_EPOCH_SECONDS:
        return seconds
    advice = f"give --time_format: their spelling, such as %y%m%d%H%M, or {PLAIN_NUMBERS} to take them as seconds"
    if median > _MIN_EPOCH_SECONDS:
        raise column.error(f"numbers such as {median:.0f} are no plausible epoch times; {advice}")

    last_pairs_below_60 = f"{number} % 100 < 60 AND {number} % 10000 < 6000"  # As minutes and seconds are
    lowest, highest, has_clock_digits = column.db.row(
        f"SELECT min({number}), max({number}), bool_and({last_pairs_below_60}) {column.rows}"
    )
    if _is_serial_day(lowest) and _is_serial_day(highest):
        return f"round(({number} - {_SERIAL_DAY_OF_1970}) * {DAY})"
    if _is_time_of_day(lowest, highest, has_clock_digits):
        raise column.error(
            f"{lowest:g} to {highest:g} looks like a time of day, which does not order rows; or {advice}"
        )
    return number


def is_spelt(number: float) -> bool:
    """Returns whether a number may be a date's digits or a spreadsheet's day, rather than an epoch time."""
    if _is_serial_day(number):
        return True
    patterns = list(_YEAR_FIRST.values())
    if not _is_epoch(number):
        patterns += [pattern for time_format, pattern in _YEAR_LAST.items() if "%Y" in time_format]
    return any(re.fullmatch(pattern, f"{number:.0f}") for pattern in patterns)


def is_date(seconds: float) -> bool:
    """Returns false for the values of a counter, which order rows but cannot be compared with dates."""
    return seconds >= _MIN_EPOCH_SECONDS


def precision(db: sql.Database, query: str) -> int:
    """Returns the seconds that the column `time` of a query is rounded to, or 0 if it has fractions of a second.

    That is the greatest common divisor of a week and the differences between times.
    """
    sample = f"SELECT time FROM ({query}) LIMIT {_PRECISION_SAMPLE_ROWS}"
    times = [time for (time,) in db.run(f"SELECT DISTINCT time FROM ({sample}) LIMIT {_PRECISION_SAMPLE_TIMES}")]
    if not times or any(time % 1 for time in times):
        return 0
    if len(times) < _MIN_TIMES_FOR_STEP:  # Their offsets from midnight are used instead.
        return math.gcd(DAY, *map(int, times))
    differences = [int(time - times[0]) for time in times]
    return math.gcd(7 * DAY, *differences)
