"""Delimited text: its header, its separator and its quoting.

DuckDB is not left to guess these: on a ragged file it would skip the leading rows or fall back to one column.
"""

import contextlib
import csv
import itertools
from collections.abc import Collection

import duckdb

from cctl_tf.errors import UserError
from cctl_tf.io import formulas, sql
from cctl_tf.io.unpacking import Text
from cctl_tf.settings import Reading
from cctl_tf.spec import fold_name, parse_names

MAX_LINE_BYTES = 4_000_000
_HEADER_WITHIN = 30  # lines
_DELIMITERS = ",\t;|\x01"
_QUOTINGS = {
    "double": """quote = '"', escape = '"'""",
    "backslash": """quote = '"', escape = '\\'""",
    "none": "quote = '', escape = ''",
}


def query(db: sql.Database, path: str, text: Text, reading: Reading, wanted: Collection[str]) -> str:
    """The rows as text columns, without any line that repeats the header."""
    with open(text.path, encoding="utf-8") as file:
        lines = [line.rstrip("\n")[:100_000] for line in itertools.islice(file, _HEADER_WITHIN)]
    delimiter, names, skip = _header(path, lines, reading, set(map(fold_name, wanted)))
    columns = ", ".join(f"{sql.text(name)}: 'VARCHAR'" for name in names)
    reads = {
        quoting: f"FROM read_csv({sql.path(text.path)}, auto_detect = false, columns = {{{columns}}}, header = false,"
        f" hive_partitioning = false, max_line_size = {MAX_LINE_BYTES}, buffer_size = {2 * MAX_LINE_BYTES},"
        f" delim = {sql.text(delimiter)}, skip = {skip}, {options})"
        for quoting, options in _QUOTINGS.items()
    }
    quoting = reading.quoting or "double"
    if text.has_quotes and not reading.quoting:
        if all(f'"{delimiter}' in line + delimiter for line in lines[skip:] if line):  # Its writer quotes cells.
            del reads["none"]
        quoting = _fullest(db, reads, text.lines - skip)
    header = " AND ".join(f"lower(trim({sql.name(name)})) = {sql.text(name.lower())}" for name in names)
    rows = f"{reads[quoting]} WHERE CASE WHEN {header} THEN false ELSE true END"
    if not text.has_escapes:
        return rows
    plain = db.row(f"SELECT {', '.join(formulas.unescape(sql.text(name)) for name in names)}")
    cells = (f"{formulas.unescape(sql.name(name))} AS {sql.name(to)}" for name, to in zip(names, plain, strict=True))
    return f"SELECT {', '.join(cells)} FROM ({rows})"


def _fullest(db: sql.Database, reads: dict[str, str], lines: int) -> str:
    """The quoting that reads most rows. Two stray quotes are valid quoting too, but swallow the rows between them."""
    rows = dict.fromkeys(reads, 0)
    for quoting, read in reads.items():
        with contextlib.suppress(duckdb.Error):
            rows[quoting] = db.row(f"SELECT count(*), count(COLUMNS(*)) {read}")[0]
        if rows[quoting] == lines:
            break
    return max(rows, key=rows.__getitem__)


def _header(path: str, lines: list[str], reading: Reading, wanted: set[str]) -> tuple[str, list[str], int]:
    """The separator, the column names, and the lines before the first row."""
    splits = [
        (delimiter, next(csv.reader([line.replace(delimiter, "\x1f")], delimiter="\x1f", skipinitialspace=True)), n + 1)
        for n, line in enumerate(lines)
        for delimiter in filter(None, [reading.delimiter, *_DELIMITERS])
        if line
    ]
    if names := parse_names(reading.column_names):
        if fitting := [delimiter for delimiter, cells, _ in splits if len(cells) == len(names)]:
            return max(fitting, key=fitting.count), names, 0
        raise UserError(f"{path}: no separator gives the {len(names)} columns of --column_names; give --delimiter")
    delimiter, names, skip = max(splits, key=lambda one: (len(wanted & set(map(fold_name, one[1]))), len(one[1]) > 1))
    seen: set[str] = set()
    for place, name in enumerate(names):
        if fold_name(name) in seen & wanted:
            raise UserError(f"{path}: there are two columns named {name.strip()!r}")
        names[place] = name.strip() if name.strip() and fold_name(name) not in seen else f"column {place + 1}"
        seen.add(fold_name(name))
    return delimiter, names, skip
