"""Delimited text: its header, its separator and its quoting.

DuckDB is not left to guess these: on a ragged file it would skip the leading rows or fall back to one column.
"""

import contextlib
import csv
import itertools
from collections.abc import Collection
from typing import NamedTuple

import duckdb

from cctl_tf.errors import UserError
from cctl_tf.io import formulas, sql
from cctl_tf.io.unpacking import PlainCopy
from cctl_tf.settings import Reading
from cctl_tf.spec import fold_name, parse_names

MAX_LINE_BYTES = 4_000_000  # Room for a few cells of the largest size that is allowed.
_HEADER_WITHIN_LINES = 30  # Exports may put a title or comments above the header.
_MAX_HEADER_CHARACTERS = 100_000  # The csv module refuses a field of more than 131,072.
_DELIMITERS = ",\t;|\x01"  # In the order that they are tried. The last is Hive's.
_STAND_IN_DELIMITER = "\x1f"  # The csv module splits only on one character, so any delimiter is replaced by this.
# DuckDB's options for each value of --quoting, in the order that they are tried.
_QUOTINGS = {
    "double": """quote = '"', escape = '"'""",
    "backslash": """quote = '"', escape = '\\'""",
    "none": "quote = '', escape = ''",
}


class _Header(NamedTuple):
    """A file's delimiter, its column names, and the number of lines before its first row."""

    delimiter: str
    names: list[str]
    lines_to_skip: int


def query(db: sql.Database, path: str, text: PlainCopy, reading: Reading, wanted: Collection[str]) -> str:
    """Returns a query of the rows as text columns, without any line that repeats the header."""
    with open(text.path, encoding="utf-8") as file:
        first_lines = [
            line.rstrip("\n")[:_MAX_HEADER_CHARACTERS] for line in itertools.islice(file, _HEADER_WITHIN_LINES)
        ]
    header = _find_header(path, first_lines, reading, set(map(fold_name, wanted)))
    quoting = reading.quoting or _guess_quoting(db, text, header, first_lines)
    # Files that were joined end to end have the header of each among the rows.
    repeats_header = " AND ".join(f"lower(trim({sql.name(name)})) = {sql.text(name.lower())}" for name in header.names)
    rows = f"{_read_csv(text.path, header, quoting)} WHERE CASE WHEN {repeats_header} THEN false ELSE true END"
    return _without_formula_escapes(db, rows, header.names) if text.has_escapes else rows


def _read_csv(path: str, header: _Header, quoting: str) -> str:
    """Returns the FROM clause that reads every column as text, with nothing left for DuckDB to guess."""
    columns = ", ".join(f"{sql.text(name)}: 'VARCHAR'" for name in header.names)
    options = [
        "auto_detect = false",
        f"columns = {{{columns}}}",
        "header = false",
        "hive_partitioning = false",
        f"max_line_size = {MAX_LINE_BYTES}",
        f"buffer_size = {2 * MAX_LINE_BYTES}",  # It must be larger than a line.
        f"delim = {sql.text(header.delimiter)}",
        f"skip = {header.lines_to_skip}",
        _QUOTINGS[quoting],
    ]
    return f"FROM read_csv({sql.path(path)}, {', '.join(options)})"


def _without_formula_escapes(db: sql.Database, rows: str, names: list[str]) -> str:
    """Returns the query `rows` with `formulas.escape` undone, both in its cells and in its column names."""
    plain_names = db.row("SELECT " + ", ".join(formulas.unescape(sql.text(name)) for name in names))
    columns = [
        f"{formulas.unescape(sql.name(name))} AS {sql.name(plain_name)}"
        for name, plain_name in zip(names, plain_names, strict=True)
    ]
    return f"SELECT {', '.join(columns)} FROM ({rows})"


def _guess_quoting(db: sql.Database, text: PlainCopy, header: _Header, first_lines: list[str]) -> str:
    """Returns the quoting that reads the most rows.

    It is not enough that a quoting reads without error: two stray quotes are valid, but swallow the rows between them.
    """
    if not text.has_quotes:
        return "double"
    row_counts = dict.fromkeys(_QUOTINGS, 0)
    first_rows = [line for line in first_lines[header.lines_to_skip :] if line]
    end_of_quoted_cell = '"' + header.delimiter
    if all(end_of_quoted_cell in row + header.delimiter for row in first_rows):  # Its writer quotes cells.
        del row_counts["none"]
    for quoting in row_counts:
        rows = _read_csv(text.path, header, quoting)
        with contextlib.suppress(duckdb.Error):
            # Counting every column makes DuckDB parse every cell.
            row_counts[quoting] = db.row(f"SELECT count(*), count(COLUMNS(*)) {rows}")[0]
        if row_counts[quoting] == text.lines - header.lines_to_skip:  # Each line is a row, which cannot be beaten.
            break
    return max(row_counts, key=lambda quoting: row_counts[quoting])


def _split_line(line: str, delimiter: str) -> list[str]:
    line = line.replace(delimiter, _STAND_IN_DELIMITER)
    return next(csv.reader([line], delimiter=_STAND_IN_DELIMITER, skipinitialspace=True))


def _find_header(path: str, lines: list[str], reading: Reading, wanted: set[str]) -> _Header:
    """Tries each line with each delimiter, and takes the first of those that give the most `wanted` names.

    With --column_names the file has no header, and the delimiter is the one that most often gives that many cells.
    """
    delimiters = [reading.delimiter, *_DELIMITERS] if reading.delimiter else list(_DELIMITERS)
    candidates = [
        _Header(delimiter, _split_line(line, delimiter), line_number)
        for line_number, line in enumerate(lines, start=1)
        if line
        for delimiter in delimiters
    ]
    given_names = parse_names(reading.column_names)
    if given_names:
        fitting = [candidate.delimiter for candidate in candidates if len(candidate.names) == len(given_names)]
        if not fitting:
            raise UserError(
                f"{path}: no separator gives the {len(given_names)} columns of --column_names; give --delimiter"
            )
        return _Header(max(fitting, key=fitting.count), given_names, lines_to_skip=0)

    def merit(candidate: _Header) -> tuple[int, bool]:
        wanted_names = wanted & set(map(fold_name, candidate.names))
        has_several_columns = len(candidate.names) > 1
        return len(wanted_names), has_several_columns

    header = max(candidates, key=merit)
    return header._replace(names=_distinct_names(path, header.names, wanted))


def _distinct_names(path: str, names: list[str], wanted: set[str]) -> list[str]:
    """Calls a blank or repeated name "column N". A `wanted` name that is repeated is an error."""
    distinct = []
    seen: set[str] = set()
    for position, name in enumerate(names, start=1):
        is_repeated = fold_name(name) in seen
        if is_repeated and fold_name(name) in wanted:
            raise UserError(f"{path}: there are two columns named {name.strip()!r}")
        if is_repeated or not name.strip():
            distinct.append(f"column {position}")
        else:
            distinct.append(name.strip())
        seen.add(fold_name(name))
    return distinct
