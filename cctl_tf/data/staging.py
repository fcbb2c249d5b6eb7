"""One pass over the raw logs, which checks every cell and leaves DuckDB tables of one form for all later steps.

Staged rows have `label`, `weight`, `time` (epoch seconds, or null), `untidy`, a column for each feature, and
`detail`, a hash of the columns that tell apart rows with the same ids.
"""

import dataclasses
import os
from collections.abc import Collection, Mapping

from cctl_tf import files
from cctl_tf.data import cells, readers, sql, tables, times
from cctl_tf.data.cells import Parsed
from cctl_tf.data.manifest import domain_of
from cctl_tf.errors import NoRows, UserError
from cctl_tf.schema import DOMAINS, SOURCE, TARGET, Column, Schema, fold_name, parse_names
from cctl_tf.settings import Logs

STREAM_SAMPLE_ROWS = 32768
STREAM_SAMPLE_FILES = 8
_MOST_DETAILS = 8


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
        precision: The seconds that each domain's times are rounded to, in its coarsest file.
        notes: What the user should know about rows that were left out or left unjoined.
    """

    rows: dict[str, str]
    columns: dict[str, list[Column]]
    lengths: dict[tuple[str, str], int] = dataclasses.field(default_factory=dict)
    example_types: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    precision: dict[str, int] = dataclasses.field(default_factory=lambda: dict.fromkeys(DOMAINS, 0))
    notes: list[str] = dataclasses.field(default_factory=list)


def specs(logs: Logs) -> dict[str, str]:
    source = logs.source or (logs.target if logs.domain_column else "")
    given = {TARGET: logs.target, SOURCE: source, "valid": logs.valid, "test": logs.test}
    return {role: spec for role, spec in given.items() if spec}


def stage(
    db: sql.Database,
    logs: Logs,
    new_files: Mapping[str, list[str]] | None = None,
    earlier_source: Collection[str] | None = None,
) -> Staged:
    """Stages the logs.

    Args:
        new_files: For each flag, the files to read; all by default.
        earlier_source: In a warm start, the names of the source's columns. It may then have no rows.
    """
    schema = logs.schema()
    wanted = tables.wanted_names(logs, (column.name for column in schema.columns))
    joins = tables.load_joins(db, logs.reading, schema.ids, wanted)
    found: dict[str, list[readers.File]] = {SOURCE: []}
    for role, spec in specs(logs).items():
        paths = new_files[role if getattr(logs, role) else TARGET] if new_files else readers.expand(spec)
        if not paths and role != SOURCE:
            raise UserError(f"{spec}: the earlier run has already learnt these same files; a warm start needs new ones")
        found[role] = _open(db, paths, logs, wanted, role, may_be_empty=role == SOURCE and earlier_source is not None)
    apart = [join for join in joins if _collides(db, join.key, found, logs)]
    opened = {
        role: _tables(db, role, found[role], logs, [join for join in joins if role != SOURCE or join not in apart])
        for role in (TARGET, *(role for role in found if role != TARGET))
    }
    staged = Staged({}, _present(schema, opened, earlier_source or ()))
    staged.notes += [
        f"The table on {join.key} was joined to the target alone, as the source has the same ids and they are not "
        f"--shared. If they mean the same thing in both, add {join.key} to --shared."
        for join in apart
    ]
    details = _details(opened, logs)
    real_paths = dict.fromkeys(os.path.realpath(table.file.path) for parts in opened.values() for table in parts)
    numbers = {path: number for number, path in enumerate(real_paths)}
    spans = []
    for role, parts in opened.items():
        count, weighted = 0, tables.is_weighted(parts, logs)
        _create(db, role, staged.columns[domain_of(role)])
        for table in parts:
            # Added to a row's number in the staged table, this tells the file and the row's number in that.
            start = (numbers[os.path.realpath(table.file.path)] << 40) - count
            added = _stage(table, role, logs, staged, start, weighted, details)
            spans += [(role, table.file.path, f"start = {start}")] if added else []
            count += added
        if not count and parts and (role != SOURCE or earlier_source is None):
            raise UserError(f"{specs(logs)[role]}: there are no rows{_values_found(parts[0], role, logs)}")
        staged.rows[role] = f"SELECT * EXCLUDE (start), hash(start + rowid) AS place FROM staged_{role}"
    if logs.time:
        _align_times(db, spans, staged, logs)
    for domain in DOMAINS:
        staged.example_types[domain] = {}
        for table in opened[domain][:1]:
            own = {column.name: table.find(column.name) for column in staged.columns[domain]}
            types = table.file.example_types
            staged.example_types[domain] = {name: types[c.name] for name, c in own.items() if c and c.name in types}
    if logs.weight and not tables.is_weighted(opened[SOURCE] + opened[TARGET], logs) and earlier_source is None:
        opened[TARGET][0].need(logs.weight)
    return staged


def _create(db: sql.Database, role: str, columns: list[Column]) -> None:
    types = {"numeric": "DOUBLE", "vector": "FLOAT[]"}
    features = "".join(f"{staged_name(column.name)} {types.get(column.kind, 'VARCHAR')}, " for column in columns)
    others = "label BOOLEAN, weight DOUBLE, time DOUBLE, untidy BOOLEAN, detail UBIGINT, start BIGINT"
    db.run(f"CREATE TABLE staged_{role} ({features}{others})")


def _details(opened: dict[str, list[tables.Table]], logs: Logs) -> list[str]:
    """Some columns that all of the target's files have, declared or not. Times, where given, do their job."""
    parts = [table for role, parts in opened.items() if role != SOURCE for table in parts]
    names = [cell.name for cell in parts[0].own if not cell.element and cell.type not in ("blob", "struct", "map")]
    used = {fold_name(name) for name in (logs.label, logs.weight, logs.domain_column, *logs.schema().ids.values())}
    common = [name for name in names if fold_name(name) not in used and all(table.find(name) for table in parts)]
    return [] if logs.time else sorted(common, key=fold_name)[:_MOST_DETAILS]


def _align_times(db: sql.Database, spans: list[tuple[str, str, str]], staged: Staged, logs: Logs) -> None:
    """Makes all files' times comparable. `spans` has each file's role, its path and the condition on its rows.

    A source row whose time is coarser than the target's moves to the end of its day or hour, by when it was known.
    """
    kinds, precisions = {}, []
    for role, path, rows in spans:
        query = f"FROM staged_{role} WHERE {rows}"
        kinds[times.is_date(db.row(f"SELECT median(time) FROM ({query} LIMIT 1000)")[0])] = path
        precisions.append(times.precision(db, query))
        staged.precision[domain_of(role)] = max(staged.precision[domain_of(role)], precisions[-1])
    if len(kinds) > 1 and not logs.reading.time_format:
        raise UserError(
            f"{kinds[False]}, column {logs.time!r}: its numbers are no dates, and cannot be compared with the times in "
            f"{kinds[True]}; spell both alike, or give --time_format"
        )
    finest = min(precision for (role, _, _), precision in zip(spans, precisions, strict=True) if role != SOURCE)
    for (role, _, rows), precision in zip(spans, precisions, strict=True):
        if role == SOURCE and precision > finest:
            db.run(f"UPDATE staged_{role} SET time = time + {precision} - 0.001 WHERE {rows}")


def _open(
    db: sql.Database, paths: list[str], logs: Logs, wanted: list[str], role: str, may_be_empty: bool
) -> list[readers.File]:
    limit = None
    if logs.stream and role in DOMAINS and paths:
        for path in paths:
            if readers.format_of(path, logs.reading) != "tfrecord":
                raise UserError(f"{path}: --stream reads only TFRecords; if this is one, give --format=tfrecord")
        paths = [path for path in paths if files.gfile.stat(path).length] or paths
        paths = paths[:: -(-len(paths) // STREAM_SAMPLE_FILES)]
        limit = STREAM_SAMPLE_ROWS // len(paths)
    opened = []
    for path in paths:
        try:
            opened.append(readers.open_file(db, path, logs.reading, wanted, limit))
        except NoRows:
            if not may_be_empty:
                raise
    return opened


def _tables(
    db: sql.Database, role: str, found: list[readers.File], logs: Logs, joins: Collection[tables.Join] = ()
) -> list[tables.Table]:
    return [tables.Table(db, file, joins, logs.renames() if role == SOURCE else None) for file in found]


def _collides(db: sql.Database, key: str, found: dict[str, list[readers.File]], logs: Logs) -> bool:
    """Whether two logs have ids in common that mean different things, so that one table cannot describe both."""
    if (
        not found[SOURCE]
        or logs.source in ("", logs.target)
        or any(c.shared and c.name == key for c in logs.schema().columns)
    ):
        return False
    sides = (" UNION ALL ".join(table.keys(key) for table in _tables(db, d, found[d], logs)) for d in DOMAINS)
    with sql.blaming(f"{logs.source} or {logs.target}"):
        return bool(db.run("FROM (({}) INTERSECT ({})) ids(id) WHERE id <> '' LIMIT 1".format(*sides)))


def _present(
    schema: Schema, opened: dict[str, list[tables.Table]], earlier_source: Collection[str]
) -> dict[str, list[Column]]:
    """A domain has the columns that any of its files has. Staging then wants them of every file."""
    present = {
        domain: [column for column in schema.columns if any(table.find(column.name) for table in opened[domain])]
        for domain in DOMAINS
    }
    if not opened[SOURCE]:
        present[SOURCE] = [column for column in schema.columns if column.name in earlier_source]
    for column in schema.columns:
        lacking = [domain for domain in DOMAINS if column not in present[domain]]
        if len(lacking) == 2:
            opened[TARGET][0].need(column.name)
        if lacking and column.shared and opened[lacking[0]]:
            opened[lacking[0]][0].need(column.name, " (a shared column must be in both domains; see --source_names)")
    for domain in DOMAINS:
        if opened[domain] and not any(column.served for column in present[domain]):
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


def _stage(
    table: tables.Table, role: str, logs: Logs, staged: Staged, start: int, weighted: bool, details: list[str]
) -> int:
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
    texts = [cells.tidy(cells.as_text(cell)) for name in details if (cell := table.find(name))]
    columns = {
        **features,
        "detail": f"hash({', '.join(texts)})" if texts and len(texts) == len(details) else "NULL::UBIGINT",
        **table.outcome(logs, weighted),
        "time": table.time(logs.time, logs.reading.time_format) if logs.time else "NULL::DOUBLE",
        "untidy": f"coalesce({untidy}, false)",
        "start": f"{start}::BIGINT",
    }
    keep = in_domain(table, role, logs)
    with table.selecting(columns, keep) as query:
        count = int(db.row(f"INSERT INTO staged_{role} BY NAME {query}")[0])
        staged.notes += table.unmatched(f"{role} rows", keep)
        if role == SOURCE and logs.source_values:
            neither = f"NOT ({keep}) AND NOT {in_domain(table, TARGET, logs)}" if keep != "true" else "false"
            if rows := db.row(f"SELECT count(*) {table.rows} WHERE {neither}")[0]:
                staged.notes.append(f"{rows:,} rows of {table.file.path} are in neither domain and were left out.")
    return count
