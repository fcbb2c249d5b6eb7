"""SQL that reads a cell as an id, a number, a label or a weight, the same in every format."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from cctl_tf.io import sql

MAX_CELL_BYTES = 1_000_000  # No real feature is longer. Such a cell is usually many rows run together.
# Tidying takes surrounding spaces and the ".0" of a whole number off an id, spells booleans one way, and empties the
# \N of warehouses. These are patterns and their replacements, for RE2 in SQL and in TensorFlow.
TIDYING = (
    (r"^\s*(?:\\N|(-?\d+)\.0+|(.*?))\s*$", r"\1\2"),
    ("^(True|TRUE)$", "true"),
    ("^(False|FALSE)$", "false"),
)
# The text of a long id that has passed through a float and lost digits, such as 1.2345e+17 or 12345678901234568.0.
_ROUNDED = r"\s*-?(\d\.\d+[eE]\+?\d\d+|\d[eE]\+\d\d+|(\d{17,}|9\d{15})\.0)\s*"
_INEXACT = "is a floating-point number too large to hold an id exactly; store ids as text or integers"
# The largest magnitudes up to which these types hold every integer exactly.
_EXACT_INTEGER_LIMITS = {"float": 2**24, "double": 2**53}
_MAX_WEIGHT = "1e30"  # Far beyond any real weight, and still within float32.

# An SQL list of the spellings of a missing value, in lower case.
MISSING = "('', 'na', 'n/a', '#n/a', 'nan', 'null', 'none', '\\n', '-')"
TRUE_WORDS = ("true", "t", "yes", "y")  # In a label, in lower case. Such a tuple prints as an SQL list.
_FALSE_WORDS = ("false", "f", "no", "n")
_INTEGERS = ("tinyint", "smallint", "integer", "bigint", "hugeint")  # Each also has an unsigned form, with "u".

# SQL for the condition that makes a cell unreadable, and the reason that the user is given.
Fault = tuple[str, str]


@dataclasses.dataclass(frozen=True)
class Cell:
    """A column of a query.

    Attributes:
        name: What messages call it.
        value: The SQL expression that reads it.
        type: DuckDB's name for its type, or "json".
        element: The type of its elements if it is a list; otherwise empty.
    """

    name: str
    value: str
    type: str
    element: str = ""

    @classmethod
    def of(cls, name: str, value: str, type: Any) -> "Cell":
        """Makes a cell from a DuckDB type object."""
        type_name = "json" if str(type) == "JSON" else type.id
        if type_name not in ("list", "array"):
            return cls(name, value, type_name)
        _, element_type = type.children[0]
        return cls(name, value, type_name, element_type.id)

    @property
    def is_integer(self) -> bool:
        return self.type.removeprefix("u") in _INTEGERS

    @property
    def is_number(self) -> bool:
        return self.is_integer or self.type in ("float", "double", "decimal")


@dataclasses.dataclass(frozen=True)
class Parsed:
    """How to read a cell as a value of some kind.

    Attributes:
        value: SQL for the value.
        faults: The ways in which the cell can be unreadable.
        untidy: SQL for the condition that reading had to tidy the cell (see `TIDYING`).
    """

    cell: Cell
    value: str
    faults: tuple[Fault, ...] = ()
    untidy: str = "false"


def as_text(cell: Cell) -> str:
    """Returns SQL for a cell of any type as text. 7.0 becomes "7", and bytes that are not UTF-8 become hex."""
    value = cell.value
    if cell.type == "json":
        return f"({value} ->> '$')"
    if cell.type == "blob":
        return f"coalesce(try(decode({value})), lower(hex({value})))"
    if cell.is_number and not cell.is_integer:
        whole = f"TRY_CAST({value} AS HUGEINT)"
        return (
            f"CASE WHEN isnan({value}) THEN NULL WHEN {whole} = {value} THEN {whole}::VARCHAR ELSE {value}::VARCHAR END"
        )
    return f"{value}::VARCHAR"


def _is_untidy(text: str) -> str:
    """Returns SQL for whether tidying changes a text. Cheap tests spare nearly all ids the regular expressions."""
    starts_with_space = f"ascii({text}) <= {ord(' ')}"
    has_point_zero = f"{text} LIKE '%.0%'"
    is_respelt = f"{text} IN ('True', 'TRUE', 'False', 'FALSE', '\\N')"
    ends_with_space = [f"suffix({text}, chr({ord(space)}))" for space in " \t\n\r\f"]
    may_be_untidy = " OR ".join([starts_with_space, has_point_zero, is_respelt, *ends_with_space])
    return f"CASE WHEN {may_be_untidy} THEN {_apply_tidying(text)} <> {text} ELSE false END"


def _apply_tidying(text: str) -> str:
    for pattern, replacement in TIDYING:
        text = f"regexp_replace({text}, {sql.text(pattern)}, {sql.text(replacement)})"
    return text


def tidy(text: str) -> str:
    """Returns SQL for a text with `TIDYING` applied."""
    return f"CASE WHEN {_is_untidy(text)} THEN {_apply_tidying(text)} ELSE {text} END"


def too_long(text: str) -> Fault:
    return f"strlen({text}) > {MAX_CELL_BYTES}", f"is longer than the limit of {MAX_CELL_BYTES:,} bytes"


def _inexact_faults(cell: Cell) -> tuple[Fault, ...]:
    """Returns the fault of a float that is too large to be an exact id. Other types have no such fault."""
    limit = _EXACT_INTEGER_LIMITS.get(cell.type)
    if limit is None:
        return ()
    is_too_large = f"isfinite({cell.value}) AND abs({cell.value}) > {limit}"
    return ((is_too_large, _INEXACT),)


def identifier(cell: Cell) -> Parsed:
    """Reads an id as tidied text, so that 7, 7.0 and " 7" are one id. A missing id is the empty text."""
    text = as_text(cell)
    if cell.is_number:
        return Parsed(cell, f"coalesce({text}, '')", _inexact_faults(cell))
    may_be_rounded = f"contains({text}, '.') OR contains({text}, '+')"  # A cheap test before the regular expression
    is_rounded = f"CASE WHEN {may_be_rounded} THEN regexp_full_match({text}, '{_ROUNDED}') END"
    faults = [too_long(text), (is_rounded, _INEXACT)]
    if cell.element or cell.type == "json":
        is_list = f"json_type({cell.value}) = 'ARRAY'" if cell.type == "json" else "true"
        faults.append((is_list, "is a list; declare the column as tags or sequence, or unnest it to a row for each id"))
    return Parsed(cell, f"coalesce({tidy(text)}, '')", tuple(faults), _is_untidy(text))


def free_text(cell: Cell) -> Parsed:
    """Reads text as it is. The parts of a list are joined by spaces, and a missing value is the empty text."""
    text = f"array_to_string({cell.value}, ' ')" if cell.element else as_text(cell)
    return Parsed(cell, f"coalesce(nullif({text}, '\\N'), '')", (too_long(text),))


def _without_thousands_separators(cell: Cell, decimal_mark: str) -> str:
    """Returns SQL for a cell's text, without the separators if it is a number grouped in threes, as 1,234.5 is."""
    text = as_text(cell)
    separator = "." if decimal_mark == "," else ","
    pattern = rf"^\s*-?[1-9]\d{{0,2}}([{separator}]\d{{3}})+([{decimal_mark}]\d*)?\s*$"
    is_grouped = f"regexp_matches({text}, '{pattern}')"
    if cell.type == "json":  # In a JSON number, a point is always the decimal mark.
        is_grouped += f" AND json_type({cell.value}) = 'VARCHAR'"
    return f"CASE WHEN {is_grouped} THEN replace({text}, '{separator}', '') ELSE {text} END"


def number(cell: Cell, decimal_mark: str = "") -> Parsed:
    """Reads a number. True and false count as 1 and 0, and a missing value is null.

    With a `decimal_mark`, the other of "." and "," separates thousands. Without one, a comma is taken as the decimal
    mark only where it cannot separate thousands: "1,5" is read, and "1,234" is refused.
    """
    if cell.is_number or cell.type == "boolean":
        return Parsed(cell, f"{cell.value}::DOUBLE")
    written = _without_thousands_separators(cell, decimal_mark) if decimal_mark else as_text(cell)
    text = f"lower(trim({written}))"
    decimal_comma = r"\d+,\d+" if decimal_mark == "," else r"0,\d+|\d{4,},\d+|\d+,(\d\d?|\d{4,})"
    plain_number = f"TRY_CAST({written} AS DOUBLE)"
    when_boolean = f"WHEN {text} = 'true' THEN 1 WHEN {text} = 'false' THEN 0"
    when_comma = f"WHEN regexp_full_match({text}, '-?({decimal_comma})') THEN replace({text}, ',', '.')::DOUBLE"
    value = f"coalesce({plain_number}, CASE {when_boolean} {when_comma} END)"
    is_unreadable = f"{value} IS NULL AND {text} NOT IN {MISSING}"
    reason = "is not a plain number such as 1234.5; where thousands are separated, give --decimal_mark"
    return Parsed(cell, value, ((is_unreadable, reason),))


def label(cell: Cell, threshold: float | str | None, optional: bool = False) -> Parsed:
    """Reads a label as true or false.

    Args:
        threshold: The least rating that counts as true, as a number or as SQL. None if the cells are already binary.
        optional: Whether a missing value is allowed. It is then read as null, for "not observed".
    """
    numeric = number(cell).value
    text = f"lower(trim({as_text(cell)}))"
    must_be_read = f"coalesce({text}, '') NOT IN {MISSING}" if optional else "true"
    if threshold is not None:
        value = f"CASE WHEN isfinite({numeric}) THEN {numeric} >= {threshold} END"
        is_unreadable = f"NOT coalesce(isfinite({numeric}), false) AND {must_be_read}"
        return Parsed(cell, value, ((is_unreadable, "is not a rating"),))
    from_word = f"CASE WHEN {text} IN {TRUE_WORDS} THEN 1 WHEN {text} IN {_FALSE_WORDS} THEN 0 END"
    zero_or_one = f"coalesce({numeric}, {from_word})"
    value = f"CASE {zero_or_one} WHEN 1 THEN true WHEN 0 THEN false END"
    is_unreadable = f"coalesce({zero_or_one}, -1) NOT IN (0, 1) AND {must_be_read}"
    reason = "is not 0, 1, true or false"
    for_numbers = f"{reason}; for a rating, give --label_threshold, and for a number of clicks, --impressions"
    for_words = f"{reason}; if it names a kind of event, list the kinds that are clicks in --positive"
    is_word = f"coalesce({text}, '') NOT IN {MISSING} AND {numeric} IS NULL"
    faults = [(f"{is_unreadable} AND {numeric} NOT NULL", for_numbers), (f"{is_unreadable} AND {is_word}", for_words)]
    return Parsed(cell, value, (*faults, (is_unreadable, reason)))


def is_among(cell: Cell, values: Sequence[str]) -> Parsed:
    """Reads whether a cell is one of some values, in any case.

    If those are all words, 1 and true count too, so that a log of named events can go beside one of 0 and 1.
    """
    if not any(value.replace(".", "").isdecimal() for value in values):
        values = [*values, "1", "true"]
    listed = ", ".join(f"lower({tidy(sql.text(value))})" for value in values)
    return Parsed(cell, f"coalesce(lower({tidy(as_text(cell))}) IN ({listed}), false)")


def click_share(clicks: Cell, impressions: Cell, decimal_mark: str) -> Parsed:
    """Reads a number of clicks as a share of the impressions, which is 0 where there are none."""
    count = number(clicks, decimal_mark).value
    total = number(impressions, decimal_mark).value
    is_unreadable = f"NOT coalesce({count} BETWEEN 0 AND coalesce({total}, {count}), false)"
    reason = f"is not a number of clicks from 0 to the row's {impressions.name}"
    return Parsed(clicks, f"coalesce({count} / nullif({total}, 0), 0)", ((is_unreadable, reason),))


def weight(cell: Cell, decimal_mark: str) -> Parsed:
    """Reads a row's weight, which must be present, finite and not negative."""
    value = number(cell, decimal_mark).value
    is_unreadable = f"NOT coalesce({value} BETWEEN 0 AND {_MAX_WEIGHT}, false)"
    return Parsed(cell, value, ((is_unreadable, "is not a weight of 0 or more"),))
