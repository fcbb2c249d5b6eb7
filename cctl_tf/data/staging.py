"""One pass over the raw logs, which checks every cell and leaves DuckDB tables of one form for all later steps.

Staged rows have `label`, `weight`, `time` (epoch seconds, or null), `untidy`, and a column for each feature.
"""

import dataclasses
import os
from collections.abc import Collection, Iterable

from cctl_tf import files
from cctl_tf.data import cells, readers, sql, tables
from cctl_tf.data.cells import Parsed
from cctl_tf.data.manifest import domain_of
from cctl_tf.errors import UserError
from cctl_tf.schema import DOMAINS, SOURCE, TARGET, Column, Schema, fold_name, parse_names
from cctl_tf.settings import Logs

STREAM_SAMPLE_ROWS = 32768
STREAM_SAMPLE_FILES = 8


def staged_name(column: str) -> str:
    """A feature's name among staged rows: plain, and apart from `label` and the others."""
    return "c" + fold_name(column).encode().hex()


def even_sample(db: sql.Database, query: str, rows: int) -> str:
    """A query of all these staged rows, or of at most about `rows` of them, whatever their order."""
    every = 1 + db.row(f"SELECT count(*) FROM ({query})")[0] // rows
    return f"FROM ({query}) WHERE place % {every} = 0"


@dataclasses.dataclass
class Staged:
    """Staged logs.

    Attributes:
        rows: A query for each of "source", "target", and "valid" and "test" if given. It adds `place`, a row's hash.
        columns: The declared columns that each domain has.
        lengths: The length of each vector column, by domain and name.
        example_types: For each domain, the type of each feature that came from a tf.Example.
        notes: What the user should know about rows that were left out or left unjoined.
    """

    rows: dict[str, str]
    columns: dict[str, list[Column]]
    lengths: dict[tuple[str, str], int] = dataclasses.field(default_factory=dict)
    example_types: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)


def specs(logs: Logs) -> dict[str, str]:
    given = {TARGET: logs.target, SOURCE: logs.source or logs.target, "valid": logs.valid, "test": logs.test}
    return {role: spec for role, spec in given.items() if spec}


def stage(db: sql.Database, logs: Logs) -> Staged:
    schema = logs.schema()
    wanted = tables.wanted_names(logs, (column.name for column in schema.columns))
    joins = tables.load_joins(db, logs.reading, schema.ids, wanted)
    found = {
        role: list(_open(db, spec, logs, wanted, sample=logs.stream and role in DOMAINS))
        for role, spec in specs(logs).items()
    }
    apart = [join for join in joins if _collides(db, join.key, found, logs)]
    opened = {
        role: _tables(db, role, parts, logs, [join for join in joins if role != SOURCE or join not in apart])
        for role, parts in found.items()
    }
    staged = Staged({}, _present(schema, opened))
    staged.notes += [
        f"The table on {join.key} was joined to the target alone, as the source has the same ids and they are not "
        f"--shared. If they mean the same thing in both, add {join.key} to --shared."
        for join in apart
    ]
    paths = dict.fromkeys(os.path.realpath(table.file.path) for parts in opened.values() for table in parts)
    numbers = {path: number for number, path in enumerate(paths)}
    for role, parts in opened.items():
        count, weighted = 0, tables.is_weighted(parts, logs)
        for table in parts:
            # Added to a row's number in the staged table, this tells the file and the row's number in that.
            start = (numbers[os.path.realpath(table.file.path)] << 40) - count
            count += _stage(table, role, logs, staged, start, weighted, first=table is parts[0])
        if not count:
            raise UserError(f"{specs(logs)[role]}: there are no rows{_values_found(parts[0], role, logs)}")
        staged.rows[role] = f"SELECT * EXCLUDE (start), hash(start + rowid) AS place FROM staged_{role}"
    for domain in DOMAINS:
        table = opened[domain][0]
        own = {column.name: table.find(column.name) for column in staged.columns[domain]}
        types = table.file.example_types
        staged.example_types[domain] = {name: types[c.name] for name, c in own.items() if c and c.name in types}
    if logs.weight and not tables.is_weighted(opened[SOURCE] + opened[TARGET], logs):
        opened[TARGET][0].need(logs.weight)
    return staged


def _open(db: sql.Database, spec: str, logs: Logs, wanted: list[str], sample: bool) -> Iterable[readers.File]:
    if not sample:
        return tables.open_all(db, spec, logs.reading, wanted)
    paths = readers.expand(spec)
    for path in paths:
        if readers.format_of(path, logs.reading) != "tfrecord":
            raise UserError(f"{path}: --stream reads only TFRecords; if this is one, give --format=tfrecord")
    paths = [path for path in paths if files.gfile.stat(path).length] or paths
    paths = paths[:: -(-len(paths) // STREAM_SAMPLE_FILES)]
    return [readers.open_file(db, path, logs.reading, wanted, STREAM_SAMPLE_ROWS // len(paths)) for path in paths]


def _tables(
    db: sql.Database, role: str, found: list[readers.File], logs: Logs, joins: Collection[tables.Join] = ()
) -> list[tables.Table]:
    return [tables.Table(db, file, joins, logs.renames() if role == SOURCE else None) for file in found]


def _collides(db: sql.Database, key: str, found: dict[str, list[readers.File]], logs: Logs) -> bool:
    """Whether two logs have ids in common that mean different things, so that one table cannot describe both."""
    if logs.source in ("", logs.target) or any(c.shared and c.name == key for c in logs.schema().columns):
        return False
    sides = (" UNION ALL ".join(table.keys(key) for table in _tables(db, d, found[d], logs)) for d in DOMAINS)
    with sql.blaming(f"{logs.source} or {logs.target}"):
        return bool(db.run("FROM (({}) INTERSECT ({})) ids(id) WHERE id <> '' LIMIT 1".format(*sides)))


def _present(schema: Schema, opened: dict[str, list[tables.Table]]) -> dict[str, list[Column]]:
    """A domain has the columns that any of its files has. Staging then wants them of every file."""
    present = {
        domain: [column for column in schema.columns if any(table.find(column.name) for table in opened[domain])]
        for domain in DOMAINS
    }
    for column in schema.columns:
        lacking = [domain for domain in DOMAINS if column not in present[domain]]
        if len(lacking) == 2:
            opened[TARGET][0].need(column.name)
        if lacking and column.shared:
            opened[lacking[0]][0].need(column.name, " (a shared column must be in both domains; see --source_names)")
    for domain in DOMAINS:
        if not any(column.served for column in present[domain]):
            opened[domain][0].need(schema.columns[0].name)
    return present


def in_domain(table: tables.Table, role: str, logs: Logs) -> str:
    """The condition on the domain column. A file of held-out rows, or a log of one domain alone, need not have it."""
    optional = role not in DOMAINS or (role == SOURCE and logs.source not in ("", logs.target))
    if not logs.domain_column or (optional and not table.find(logs.domain_column)):
        return "true"
    values = f"list_transform({cells.parts(table.need(logs.domain_column), logs.list_separator)}, lambda one: "
    values += f"lower({cells.tidy('one')}))"

    def among(listed: str) -> str:
        names = ", ".join(f"lower({cells.tidy(sql.text(name))})" for name in parse_names(listed))
        return f"coalesce(list_has_any({values}, [{names}]), false)"

    if role != SOURCE:
        return among(logs.target_values)
    return f"NOT {among(logs.target_values)}" + (f" AND {among(logs.source_values)}" if logs.source_values else "")


def _values_found(table: tables.Table, role: str, logs: Logs) -> str:
    if not (logs.domain_column and (cell := table.find(logs.domain_column))):
        return ""
    found = table.db.run(f"SELECT DISTINCT left({cells.as_text(cell)}, 40) {table.rows} ORDER BY 1 LIMIT 8")
    return f" with the {domain_of(role)}'s values in column {cell.name!r}, which has {[value for (value,) in found]}"


def _stage(table: tables.Table, role: str, logs: Logs, staged: Staged, start: int, weighted: bool, first: bool) -> int:
    domain, db = domain_of(role), table.db
    features: dict[str, Parsed | str] = {}
    for column in staged.columns[domain]:
        if role not in DOMAINS and not column.served and not table.find(column.name):
            features[staged_name(column.name)] = "''"
            continue
        if column.kind == "vector" and (domain, column.name) not in staged.lengths:
            vector = table.feature(column.name, column.kind, logs).value
            with sql.blaming(table.file.path):
                found = db.run(f"SELECT len({vector}) {table.rows} WHERE len({vector}) > 0 LIMIT 1")
            if not found:
                raise UserError(f"{table.file.path}, column {column.name!r}: no row holds a vector")
            staged.lengths[domain, column.name] = found[0][0]
        length = staged.lengths.get((domain, column.name))
        features[staged_name(column.name)] = table.feature(column.name, column.kind, logs, length)
    untidy = " OR ".join(feature.untidy for feature in features.values() if isinstance(feature, Parsed))
    columns = {
        **features,
        **table.outcome(logs, weighted),
        "time": table.time(logs.time, logs.reading.time_format) if logs.time else "NULL::DOUBLE",
        "untidy": f"coalesce({untidy}, false)",
        "start": f"{start}::BIGINT",
    }
    keep = in_domain(table, role, logs)
    with table.selecting(columns, keep) as query:
        into = f"CREATE TABLE staged_{role} AS" if first else f"INSERT INTO staged_{role}"
        count = int(db.row(f"{into} {query}")[0])
        staged.notes += table.unmatched(f"{role} rows", keep)
        if role == SOURCE and logs.source_values:
            neither = f"NOT ({keep}) AND NOT {in_domain(table, TARGET, logs)}" if keep != "true" else "false"
            if rows := db.row(f"SELECT count(*) {table.rows} WHERE {neither}")[0]:
                staged.notes.append(f"{rows:,} rows of {table.file.path} are in neither domain and were left out.")
    return count
