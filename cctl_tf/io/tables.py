"""A file's rows with user and item tables joined, its columns found by name and its cells checked."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from cctl_tf.errors import NoRows, Tally, UserError, nearest
from cctl_tf.io import cells, readers, sql, times
from cctl_tf.io.cells import Cell, Parsed
from cctl_tf.settings import Reading
from cctl_tf.spec import fold_name, top_level_names

_BAD_CELL = "cctl-tf: bad cell"  # The error that a query raises at an unreadable cell, which is then looked for.
_SHOWN_CHARACTERS = 60  # A message quotes this much of a bad cell, which is enough to recognise it.
# Our own columns have a leading space in their names, to keep them apart from the file's.
_ROW = sql.name(" row")
_KEY_NAME = " key"
_KEY = sql.name(_KEY_NAME)


@dataclasses.dataclass(frozen=True)
class Join:
    """A DuckDB table with one row for each value of its column " key", which matches the log's column `key`."""

    key: str
    table: str


class _Check(NamedTuple):
    """One way in which a cell can be bad: SQL for the condition, and the reason that the user is given."""

    cell: Cell
    condition: str
    reason: str


def _first_failed(checks: list[_Check]) -> str:
    """Returns SQL for the index of the first check that a row fails, or null if it passes them all."""
    branches = [f"WHEN {check.condition} THEN {index}" for index, check in enumerate(checks)]
    branches.append("WHEN false THEN 0")  # A CASE needs a branch even if there are no checks.
    return f"CASE {' '.join(branches)} END"


def _pointer(key: str) -> str:
    """SQL for the JSON Pointer to a key, as in RFC 6901."""
    return sql.text("/" + key.replace("~", "~0").replace("/", "~1"))


class Table:
    """The rows of a file, with the columns of the user and item tables joined on.

    `renames` maps the folded name of a declared column to the names that the file may have for it.

    Attributes:
        own: The columns of the file itself, without the joined ones.
        rows: The FROM clause of the rows, in the file's order.
    """

    def __init__(
        self,
        db: sql.Database,
        file: readers.File,
        joins: Collection[Join] = (),
        renames: Mapping[str, list[str]] | None = None,
    ) -> None:
        self.db = db
        self.file = file
        self.own = [Cell.of(name, sql.name(name), column_type) for name, column_type in file.types.items()]
        self._renames = renames or {}
        self._types = dict(file.types)
        self._unmatched: dict[str, str] = {}  # For each joined key, the condition that its table lacks a row's id

        columns = ["log.*"]
        tables = [f"(SELECT *, {file.first_row} + row_number() OVER () AS {_ROW} FROM ({file.query})) log"]
        for join in joins:
            key = self.find(join.key)
            if key is None:
                continue
            new_types = self._columns_added_by(join)
            self._types |= new_types
            matched_key = sql.name(f" {join.table}")
            self._unmatched[join.key] = f"{matched_key} IS NULL"
            columns.append(f"{join.table}.{_KEY} AS {matched_key}")
            columns += [f"{join.table}.{sql.name(name)}" for name in new_types]
            logged_id = cells.identifier(dataclasses.replace(key, value=f"log.{key.value}")).value
            tables.append(f"LEFT JOIN {join.table} ON {join.table}.{_KEY} = {logged_id}")
        self._numbered_rows = f"FROM (SELECT {', '.join(columns)} FROM {' '.join(tables)} ORDER BY {_ROW})"
        # Only a join can change the order, so without one the cost of numbering and sorting is spared.
        has_joins = len(tables) > 1
        self.rows = self._numbered_rows if has_joins else f"FROM ({file.query})"

    def _columns_added_by(self, join: Join) -> dict[str, Any]:
        """Returns the types of a joined table's columns. Where the log has a column of the same name, that wins."""
        taken = set(map(fold_name, self._types))
        return {
            name: column_type
            for name, column_type in self.db.types(f"FROM {join.table}").items()
            if name != _KEY_NAME and fold_name(name) not in taken
        }

    def _names_in_file(self, name: str) -> list[str]:
        return self._renames.get(fold_name(name), [name])

    def find(self, name: str) -> Cell | None:
        """Returns a column, or None if there is none. `a.b` may also be the key `b` inside the column `a`."""
        for name_in_file in self._names_in_file(name):
            if cell := self._find_in_file(name_in_file):
                return cell
        return None

    def _find_in_file(self, wanted: str) -> Cell | None:
        for name, column_type in self._types.items():
            cell = Cell.of(name, sql.name(name), column_type)
            if fold_name(name) == fold_name(wanted):
                return cell
            is_nested = cell.type in ("json", "struct", "map") or cell.element == "struct"
            if fold_name(wanted).startswith(fold_name(name) + ".") and is_nested:
                keys = wanted[len(name.strip() + ".") :].split(".")
                if nested := self._nested_cell(wanted, f"to_json({cell.value})", keys):
                    return nested
        return None

    def _nested_cell(self, name: str, value: str, keys: list[str]) -> Cell | None:
        """Follows `keys` down into the JSON `value`. Returns None if no row has one of them.

        In a list of records a key gives the list of its values, or the one value where there is only one record.
        """
        for key in keys:
            if spelling := self._spelling_of_key(value, key):
                value = f"json_extract({value}, {_pointer(spelling)})"
            elif spelling := self._spelling_of_key(f"json_extract({value}, '/0')", key):
                records = f"json_extract({value}, '$[*]')"
                values = f"list_transform({records}, lambda record: json_extract(record, {_pointer(spelling)}))"
                value = f"CASE WHEN len({records}) > 1 THEN to_json({values}) ELSE {values}[1] END"
            else:
                return None
        return Cell(name, value, "json")

    def _spelling_of_key(self, value: str, key: str) -> str | None:
        """Returns a key of the JSON `value` in the case that the data writes it in, or None if no row has it."""
        for query in self.file.parts or [self.file.query]:
            all_keys = f"SELECT unnest(json_keys({value})) AS key FROM ({query})"
            with sql.blaming(self.file.path):
                matches = self.db.run(f"FROM ({all_keys}) WHERE lower(key) = {sql.text(key.lower())} LIMIT 1")
            if matches:
                return str(matches[0][0])
        return None

    def need(self, name: str, hint: str = "") -> Cell:
        """Returns a column, or raises a `UserError` that ends with `hint`."""
        if cell := self.find(name):
            return cell
        wanted = self._names_in_file(name)[0]
        suggestion = nearest(wanted, self._types)
        has_likely_cause = bool(hint) or suggestion.endswith("?")  # "did you mean ...?"
        if self.file.is_text and (len(self.own) == 1 or not has_likely_cause):
            hint += " (for an unusual separator give --delimiter, and for a file with no header --column_names)"
        raise UserError(f"{self.file.path}: no column {wanted!r}; {suggestion}{hint}")

    def time(self, name: str, time_format: str) -> Parsed:
        """Reads a column as epoch seconds. Its spelling is judged by the whole file, as a piece may be ambiguous."""
        rows = f"FROM ({self.file.whole})" if self.file.whole else self.rows
        with sql.blaming(self.file.path):
            return times.parse(self.need(name), time_format, self.db, rows, self.file.path)

    @property
    def filled(self) -> str:
        """The condition that a row is not an empty line of text."""
        if not self.file.is_text:
            return "true"
        texts = [f"nullif(trim({cell.value}), '')" for cell in self.own if cell.name not in self.file.partitions]
        return f"coalesce({', '.join(texts)}) NOT NULL"

    def keys(self, name: str) -> str:
        """Returns a query of the ids in a column. They are all null if there is no such column."""
        cell = self.find(name)
        ids = cells.identifier(cell).value if cell else "NULL"
        return f"SELECT {ids} {self.rows}"

    def unmatched(self, what: str = "rows", keep: str = "true") -> Tally:
        """Counts the rows that pass `keep`, and whose id a joined table lacks."""
        tally = Tally()
        for key, is_unmatched in self._unmatched.items():
            (count,) = self.db.row(f"SELECT count(*) {self.rows} WHERE {is_unmatched} AND {keep}")
            tally[f"{what} of {self.file.path} have a value of {key} that its table lacks."] = count
        return tally

    @contextlib.contextmanager
    def selecting(self, columns: Mapping[str, Parsed | str], keep: str = "true") -> Iterator[str]:
        """Yields a query of `columns`, over the rows that are not blank and pass the condition `keep`.

        The query checks each cell as it reads it, and fails at a bad one. If that happens in the block, a second
        query finds the first bad cell, and a `UserError` names its row and column. So a sound file is read only once.
        """
        keep = f"{keep} AND {self.filled}"
        selected = []
        checks: list[_Check] = []
        for name, column in columns.items():
            if isinstance(column, Parsed):
                selected.append(f"{column.value} AS {sql.name(name)}")
                checks += [_Check(column.cell, condition, reason) for condition, reason in column.faults]
            else:
                selected.append(f"{column} AS {sql.name(name)}")
        when_dropped = f"WHEN NOT coalesce({keep}, false) THEN false"
        when_sound = f"WHEN {_first_failed(checks)} IS NULL THEN true"
        row_filter = f"CASE {when_dropped} {when_sound} ELSE error('{_BAD_CELL}') END"
        try:
            with sql.blaming(self.file.path):
                yield f"SELECT {', '.join(selected)} {self.rows} WHERE {row_filter}"
        except UserError as error:
            if _BAD_CELL not in str(error):
                raise
            raise UserError(self._describe_first_bad_cell(checks, keep)) from None

    def _describe_first_bad_cell(self, checks: list[_Check], keep: str) -> str:
        first_failed = _first_failed(checks)
        excerpts = ", ".join(f"left({cells.as_text(check.cell)}, {_SHOWN_CHARACTERS})" for check in checks)
        bad_rows = f"{self._numbered_rows} WHERE {keep} AND {first_failed} NOT NULL"
        with sql.blaming(self.file.path):
            row, index, texts = self.db.row(
                f"SELECT {_ROW}, {first_failed}, [{excerpts}] {bad_rows} ORDER BY {_ROW} LIMIT 1"
            )
        cell, _, reason = checks[index]
        if row == 1 and self.file.headerless:
            reason += ". If this line is a header, drop --column_names or make them the same"
        shown = repr(texts[index]) if texts[index] else "an empty cell"
        return f"{self.file.path}, row {row}, column {cell.name!r}: {shown} {reason}"


def open_all(
    db: sql.Database,
    paths: Iterable[str],
    reading: Reading,
    wanted: Collection[str],
    may_be_empty: bool = False,
) -> list[readers.File]:
    """Opens the files that are not empty.

    If all are empty it raises `NoRows`, unless `may_be_empty`.
    """
    opened = []
    errors = []
    for path in paths:
        try:
            opened.append(readers.open_file(db, path, reading, wanted))
        except NoRows as error:
            errors.append(error)
    if errors and not opened and not may_be_empty:
        raise errors[0]
    optional = optional_columns(opened)
    example_types = {name: dtype for file in opened for name, dtype in file.example_types.items()}
    opened = [with_omitted_columns(db, file, optional) for file in opened]
    opened = [
        dataclasses.replace(file, example_types=example_types | file.example_types) if file.example_types else file
        for file in opened
    ]
    json_queries = tuple(file.query for file in opened if file.format == "json")
    return [dataclasses.replace(file, parts=json_queries) if file.format == "json" else file for file in opened]


def optional_columns(opened: Iterable[readers.File]) -> dict[str, dict[str, str]]:
    """For each format, the name and the type of each key that its files may leave out.

    Writers of JSON and of TFRecords leave out the key of a missing value, and in one file it may be missing from every
    row.
    """
    optional: dict[str, dict[str, str]] = {}
    for file in opened:
        names = file.types if file.format == "json" else file.sparse
        optional.setdefault(file.format, {}).update({name: str(file.types[name]) for name in names})
    return optional


def with_omitted_columns(db: sql.Database, file: readers.File, optional: Mapping[str, dict[str, str]]) -> readers.File:
    """Gives a file a column of nulls for each of the `optional_columns` that it lacks."""
    present = set(map(fold_name, file.types))
    omitted = {}
    for name, column_type in optional.get(file.format, {}).items():
        if fold_name(name) not in present:
            present.add(fold_name(name))
            omitted[name] = f"NULL::{column_type}"
    return readers.with_columns(db, file, omitted) if omitted else file


def load_joins(db: sql.Database, reading: Reading, keys: Mapping[str, str], wanted: Collection[str]) -> list[Join]:
    """Loads the user and item tables. `keys` names the id column of each of those tokens."""
    joins = []
    for token in ("user", "item"):
        spec = getattr(reading, f"{token}_table")
        if not spec:
            continue
        if token not in keys:
            raise UserError(f"--{token}_table needs an id as the first column of --{token}")
        join = Join(key=keys[token], table=f"{token}s")
        table_reading = dataclasses.replace(reading, column_names=getattr(reading, f"{token}_table_columns"))
        _load_table(db, join, spec, table_reading, wanted)
        joins.append(join)
    return joins


def _load_table(db: sql.Database, join: Join, spec: str, reading: Reading, wanted: Collection[str]) -> None:
    """Creates the table of a join from the files `spec`. Rows with no id, and exact repeats, are dropped."""
    wanted_columns = top_level_names(wanted)
    queries = []
    for file in open_all(db, readers.expand(spec), reading, wanted):
        table = Table(db, file)
        key = cells.identifier(table.need(join.key))
        columns = {cell.name: cell.value for cell in table.own if fold_name(cell.name) in wanted_columns}
        parquet = db.scratch("table.parquet")
        with table.selecting({_KEY_NAME: key, **columns}) as query:
            db.save(query, parquet)
        queries.append(f"FROM read_parquet({sql.path(parquet)})")
    rows = " UNION ALL BY NAME ".join(queries)
    db.run(f"CREATE TABLE IF NOT EXISTS {join.table} AS SELECT DISTINCT * FROM ({rows}) WHERE {_KEY} <> ''")

    repeated = db.run(f"SELECT {_KEY}, count(*) FROM {join.table} GROUP BY 1 HAVING count(*) > 1 ORDER BY 1 LIMIT 1")
    if repeated:
        value, count = repeated[0]
        raise UserError(
            f"{spec}, column {join.key!r}: {value!r} has {count} different rows, so the join would multiply rows"
        )
