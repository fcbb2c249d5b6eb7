"""A file's rows with user and item tables joined, its columns found by name and its cells checked."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping

from cctl_tf.errors import NoRows, UserError, nearest
from cctl_tf.io import cells, readers, sql, times
from cctl_tf.io.cells import Cell, Parsed
from cctl_tf.settings import Reading
from cctl_tf.spec import fold_name, top_level_names

_BAD_CELL = "cctl-tf: bad cell"
_ROW = sql.name(" row")


@dataclasses.dataclass(frozen=True)
class Join:
    """A DuckDB table with one row for each value of its column " key", which matches the log's column `key`."""

    key: str
    table: str


class Table:
    """The rows of a file. `renames` maps folded names to what the file may call those columns."""

    def __init__(
        self,
        db: sql.Database,
        file: readers.File,
        joins: Collection[Join] = (),
        renames: Mapping[str, list[str]] | None = None,
    ) -> None:
        self.db, self.file, self._renames = db, file, renames or {}
        self._types = dict(file.types)
        self.own = [Cell.of(name, sql.name(name), kind) for name, kind in file.types.items()]
        self._unmatched: dict[str, str] = {}
        added, clauses = [], ""
        for join in joins:
            if not (key := self.find(join.key)):
                continue
            taken = set(map(fold_name, self._types))
            new = {name: kind for name, kind in db.types(f"FROM {join.table}").items() if name != " key"}
            new = {name: kind for name, kind in new.items() if fold_name(name) not in taken}
            self._types |= new
            found = sql.name(f" {join.table}")
            added += [f'{join.table}." key" AS {found}', *(f"{join.table}.{sql.name(name)}" for name in new)]
            logged = cells.identifier(dataclasses.replace(key, value=f"log.{key.value}")).value
            clauses += f' LEFT JOIN {join.table} ON {join.table}." key" = {logged}'
            self._unmatched[join.key] = f"{found} IS NULL"
        numbered = f"(SELECT *, row_number() OVER () AS {_ROW} FROM ({file.query})) log"
        self._numbered = f"FROM (SELECT {', '.join(['log.*', *added])} FROM {numbered}{clauses} ORDER BY {_ROW})"
        self.rows = self._numbered if clauses else f"FROM ({file.query})"

    def find(self, name: str) -> Cell | None:
        """A column, or `a.b` for the key `b` inside the column `a`."""
        return next(filter(None, map(self._find, self._renames.get(fold_name(name), [name]))), None)

    def _find(self, wanted: str) -> Cell | None:
        for actual, kind in self._types.items():
            cell = Cell.of(actual, sql.name(actual), kind)
            if fold_name(actual) == fold_name(wanted):
                return cell
            if fold_name(wanted).startswith(fold_name(actual) + ".") and cell.type in ("json", "struct", "map"):
                return self._inside(wanted, f"to_json({cell.value})", wanted[len(actual.strip()) + 1 :].split("."))
        return None

    def _inside(self, name: str, value: str, keys: list[str]) -> Cell | None:
        for key in keys:
            listed = (
                f"SELECT unnest(json_keys({value})) AS key FROM ({q})" for q in self.file.parts or [self.file.query]
            )
            matches = (f"FROM ({one}) WHERE lower(key) = {sql.text(key.lower())} LIMIT 1" for one in listed)
            with sql.blaming(self.file.path):
                if not (found := next(filter(None, map(self.db.run, matches)), None)):
                    return None
            value = f"json_extract({value}, {sql.text('/' + found[0][0].replace('~', '~0').replace('/', '~1'))})"
        return Cell(name, value, "json")

    def need(self, name: str, hint: str = "") -> Cell:
        if cell := self.find(name):
            return cell
        wanted = self._renames.get(fold_name(name), [name])[0]
        found = nearest(wanted, self._types)
        if self.file.is_text and (len(self.own) == 1 or not (hint or found.endswith("?"))):
            hint += " (for an unusual separator give --delimiter, and for a file with no header --column_names)"
        raise UserError(f"{self.file.path}: no column {wanted!r}; {found}{hint}")

    def time(self, name: str, time_format: str) -> Parsed:
        with sql.blaming(self.file.path):
            return times.parse(self.need(name), time_format, self.db, self.rows, self.file.path)

    @property
    def filled(self) -> str:
        """The condition that a row is not an empty line of text."""
        texts = (f"nullif(trim({cell.value}), '')" for cell in self.own if cell.name not in self.file.partitions)
        return f"coalesce({', '.join(texts)}) NOT NULL" if self.file.is_text else "true"

    def keys(self, name: str) -> str:
        """A query of the ids in a column; of none if there is no such column."""
        return f"SELECT {cells.identifier(cell).value if (cell := self.find(name)) else 'NULL'} {self.rows}"

    def unmatched(self, what: str = "rows", keep: str = "true") -> list[str]:
        """A note for each joined table that some of the rows are not in."""
        return [
            f"{count:,} {what} of {self.file.path} have a {key} that its table lacks."
            for key, missed in self._unmatched.items()
            if (count := self.db.row(f"SELECT count(*) {self.rows} WHERE {missed} AND {keep}")[0])
        ]

    @contextlib.contextmanager
    def selecting(self, columns: Mapping[str, Parsed | str], keep: str = "true") -> Iterator[str]:
        """Yields a query of the rows that are not blank and pass `keep`. A bad cell met in the block is explained."""
        keep += f" AND {self.filled}"
        parsed = [column for column in columns.values() if isinstance(column, Parsed)]
        faults = [(column.cell, *fault) for column in parsed for fault in column.faults]
        first = "CASE " + "".join(f"WHEN {test} THEN {place} " for place, (_, test, _) in enumerate(faults))
        first += "WHEN false THEN 0 END"
        values = (f"{getattr(column, 'value', column)} AS {sql.name(name)}" for name, column in columns.items())
        check = f"CASE WHEN NOT coalesce({keep}, false) THEN false WHEN {first} IS NULL THEN true"
        try:
            with sql.blaming(self.file.path):
                yield f"SELECT {', '.join(values)} {self.rows} WHERE {check} ELSE error('{_BAD_CELL}') END"
        except UserError as error:
            if _BAD_CELL not in str(error):
                raise
            texts = ", ".join(f"left({cells.as_text(cell)}, 60)" for cell, _, _ in faults)
            with sql.blaming(self.file.path):
                row, place, shown = self.db.row(
                    f"SELECT {_ROW}, {first}, [{texts}] {self._numbered} WHERE {keep} AND {first} NOT NULL"
                    f" ORDER BY {_ROW} LIMIT 1"
                )
            cell, _, reason = faults[place]
            if row == 1 and self.file.headerless:
                reason += ". If this line is a header, drop --column_names or make them the same"
            value = repr(shown[place]) if shown[place] else "an empty cell"
            raise UserError(f"{self.file.path}, row {row}, column {cell.name!r}: {value} {reason}") from None


def open_all(
    db: sql.Database,
    paths: Iterable[str],
    reading: Reading,
    wanted: Collection[str],
    limit: int | None = None,
    may_be_empty: bool = False,
) -> list[readers.File]:
    """Opens the files that are not empty. `limit` bounds the rows taken of each TFRecord file."""
    opened, errors = [], []
    for path in paths:
        try:
            opened.append(readers.open_file(db, path, reading, wanted, limit))
        except NoRows as error:
            errors.append(error)
    if errors and not opened and not may_be_empty:
        raise errors[0]
    sparse = [file for file in opened if file.format in ("json", "tfrecord")]
    keys = {
        (file.format, fold_name(key)): (key, kind)
        for file in sparse
        for key, kind in file.types.items()
        if file.format == "json" or key in file.sparse
    }
    example_types = {key: kind for file in sparse for key, kind in file.example_types.items()}

    def filled(file: readers.File) -> readers.File:
        """Writers of JSON and of examples leave out a missing value's key, which can be so in all rows of a part."""
        own = set(map(fold_name, file.types))
        lacking = {
            key: f"NULL::{kind}"
            for (form, folded), (key, kind) in keys.items()
            if form == file.format and folded not in own
        }
        if not lacking:
            return file
        types = example_types | file.example_types if file.example_types else {}
        return dataclasses.replace(readers.with_columns(db, file, lacking), example_types=types)

    opened = list(map(filled, opened))
    parts = tuple(file.query for file in opened if file.format == "json")
    return [dataclasses.replace(file, parts=parts) if file.format == "json" else file for file in opened]


def load_joins(db: sql.Database, reading: Reading, keys: Mapping[str, str], wanted: Collection[str]) -> list[Join]:
    """Loads the user and item tables. `keys` names the id column of each of those tokens."""
    joins = []
    for token in ("user", "item"):
        if not (spec := getattr(reading, f"{token}_table")):
            continue
        if token not in keys:
            raise UserError(f"--{token}_table needs an id as the first column of --{token}")
        key, name, queries = keys[token], f"{token}s", []
        options = dataclasses.replace(reading, column_names=getattr(reading, f"{token}_table_columns"))
        stems = top_level_names(wanted)
        for file in open_all(db, readers.expand(spec), options, wanted):
            table = Table(db, file)
            kept = {cell.name: cell.value for cell in table.own if fold_name(cell.name) in stems}
            with table.selecting({" key": cells.identifier(table.need(key)), **kept}) as query:
                db.save(query, part := db.scratch("table.parquet"))
            queries.append(f"FROM read_parquet({sql.path(part)})")
        rows = " UNION ALL BY NAME ".join(queries)
        db.run(f"""CREATE TABLE IF NOT EXISTS {name} AS SELECT DISTINCT * FROM ({rows}) WHERE " key" <> ''""")
        if repeated := db.run(f'SELECT " key", count(*) FROM {name} GROUP BY 1 HAVING count(*) > 1 ORDER BY 1 LIMIT 1'):
            value, count = repeated[0]
            raise UserError(
                f"{spec}, column {key!r}: {value!r} has {count} different rows, so the join would multiply rows"
            )
        joins.append(Join(key, name))
    return joins
