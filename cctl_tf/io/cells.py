"""SQL that reads a cell as an id, a number, a label or a weight, the same in every format."""

import dataclasses
from typing import Any

from cctl_tf.io import sql

MAX_CELL_BYTES = 1_000_000
# Tidying takes surrounding spaces and the ".0" of a whole number off an id, spells booleans one way, and empties the
# \N of warehouses. These are patterns and their replacements, for RE2 in SQL and in TensorFlow.
TIDYING = (
    (r"^\s*(?:\\N|(-?\d+)\.0+|(.*?))\s*$", r"\1\2"),
    ("^(True|TRUE)$", "true"),
    ("^(False|FALSE)$", "false"),
)
_ROUNDED = r"\s*-?(\d\.\d+[eE]\+?\d\d+|\d[eE]\+\d\d+|(\d{17,}|9\d{15})\.0)\s*"
_INEXACT = "is a floating-point number too large to hold an id exactly; store ids as text or integers"

MISSING = "('', 'na', 'n/a', '#n/a', 'nan', 'null', 'none', '\\n', '-')"
_INTEGERS = ("tinyint", "smallint", "integer", "bigint", "hugeint")


@dataclasses.dataclass(frozen=True)
class Cell:
    """A column of a query.

    Attributes:
        value: Its SQL.
        type: DuckDB's name for its type, or "json".
        element: That of its elements, for a list.
    """

    name: str
    value: str
    type: str
    element: str = ""

    @classmethod
    def of(cls, name: str, value: str, type: Any) -> "Cell":
        kind = "json" if str(type) == "JSON" else type.id
        return cls(name, value, kind, type.children[0][1].id if kind in ("list", "array") else "")

    @property
    def is_integer(self) -> bool:
        return self.type.removeprefix("u") in _INTEGERS

    @property
    def is_number(self) -> bool:
        return self.is_integer or self.type in ("float", "double", "decimal")


@dataclasses.dataclass(frozen=True)
class Parsed:
    """SQL for a value, for the conditions that make its cell unreadable (with the reason), and for untidiness."""

    cell: Cell
    value: str
    faults: tuple[tuple[str, str], ...] = ()
    untidy: str = "false"


def as_text(cell: Cell) -> str:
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
    """The cheap tests spare nearly all ids the regular expression."""
    may_be = f"ascii({text}) <= 32 OR {text} LIKE '%.0%' OR {text} IN ('True', 'TRUE', 'False', 'FALSE', '\\N')"
    may_be += "".join(f" OR suffix({text}, chr({ord(space)}))" for space in " \t\n\r\f")
    return f"CASE WHEN {may_be} THEN {_tidied(text)} <> {text} ELSE false END"


def _tidied(text: str) -> str:
    for pattern, replacement in TIDYING:
        text = f"regexp_replace({text}, {sql.text(pattern)}, {sql.text(replacement)})"
    return text


def tidy(text: str) -> str:
    return f"CASE WHEN {_is_untidy(text)} THEN {_tidied(text)} ELSE {text} END"


def too_long(text: str) -> tuple[str, str]:
    return f"strlen({text}) > {MAX_CELL_BYTES}", f"is longer than the limit of {MAX_CELL_BYTES:,} bytes"


def _inexact(cell: Cell) -> tuple[tuple[str, str], ...]:
    limit = {"float": 2**24, "double": 2**53}.get(cell.type)
    return ((f"isfinite({cell.value}) AND abs({cell.value}) > {limit}", _INEXACT),) if limit else ()


def identifier(cell: Cell) -> Parsed:
    text = as_text(cell)
    if cell.is_number:
        return Parsed(cell, f"coalesce({text}, '')", _inexact(cell))
    may_be = f"contains({text}, '.') OR contains({text}, '+')"
    faults = [too_long(text), (f"CASE WHEN {may_be} THEN regexp_full_match({text}, '{_ROUNDED}') END", _INEXACT)]
    if cell.element or cell.type == "json":
        is_list = f"json_type({cell.value}) = 'ARRAY'" if cell.type == "json" else "true"
        faults.append((is_list, "is a list; declare the column as tags or sequence"))
    return Parsed(cell, f"coalesce({tidy(text)}, '')", tuple(faults), _is_untidy(text))


def free_text(cell: Cell) -> Parsed:
    text = f"array_to_string({cell.value}, ' ')" if cell.element else as_text(cell)
    return Parsed(cell, f"coalesce(nullif({text}, '\\N'), '')", (too_long(text),))


def number(cell: Cell, decimal_mark: str = "") -> Parsed:
    """With a `decimal_mark`, the other of "." and "," separates thousands. Without, "1,234" is refused."""
    if cell.is_number or cell.type == "boolean":
        return Parsed(cell, f"{cell.value}::DOUBLE")
    written = as_text(cell)
    if decimal_mark:
        other, is_text = ",."[decimal_mark == ","], f"json_type({cell.value}) = 'VARCHAR'"
        grouped = rf"regexp_matches({written}, '^\s*-?[1-9]\d{{0,2}}([{other}]\d{{3}})+([{decimal_mark}]\d*)?\s*$')"
        grouped += f" AND {is_text}" if cell.type == "json" else ""
        written = f"CASE WHEN {grouped} THEN replace({written}, '{other}', '') ELSE {written} END"
    text = f"lower(trim({written}))"
    fraction = r"\d+,\d+" if decimal_mark == "," else r"0,\d+|\d{4,},\d+|\d+,(\d\d?|\d{4,})"
    value = (
        f"coalesce(TRY_CAST({written} AS DOUBLE), CASE WHEN {text} = 'true' THEN 1 WHEN {text} = 'false' THEN 0"
        f" WHEN regexp_full_match({text}, '-?({fraction})') THEN replace({text}, ',', '.')::DOUBLE END)"
    )
    reason = "is not a plain number such as 1234.5; where thousands are separated, give --decimal_mark"
    return Parsed(cell, value, ((f"{value} IS NULL AND {text} NOT IN {MISSING}", reason),))


def label(cell: Cell, threshold: float | str | None, optional: bool = False) -> Parsed:
    """True or false. If `optional`, an empty cell is null, for "not observed". The `threshold` may be SQL."""
    value, text = number(cell).value, f"lower(trim({as_text(cell)}))"
    given = f"coalesce({text}, '') NOT IN {MISSING}" if optional else "true"
    if threshold is not None:
        fault = f"NOT coalesce(isfinite({value}), false) AND {given}", "is not a rating"
        return Parsed(cell, f"CASE WHEN isfinite({value}) THEN {value} >= {threshold} END", (fault,))
    value = (
        f"coalesce({value}, CASE WHEN {text} IN ('yes', 'y', 't') THEN 1 WHEN {text} IN ('no', 'n', 'f') THEN 0 END)"
    )
    reason = "is not 0, 1, true or false; for a rating, give --label_threshold"
    fault = f"coalesce({value}, -1) NOT IN (0, 1) AND {given}", reason
    return Parsed(cell, f"CASE {value} WHEN 1 THEN true WHEN 0 THEN false END", (fault,))


def weight(cell: Cell, decimal_mark: str) -> Parsed:
    value = number(cell, decimal_mark).value
    return Parsed(cell, value, ((f"NOT coalesce({value} BETWEEN 0 AND 1e30, false)", "is not a weight of 0 or more"),))
