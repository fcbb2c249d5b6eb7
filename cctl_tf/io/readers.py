"""Files of any format, as DuckDB queries."""

import dataclasses
import glob
import json
import os
import re
import urllib.parse
from collections.abc import Collection
from typing import Any

from cctl_tf import files
from cctl_tf.errors import NoRows, UserError
from cctl_tf.io import delimited, examples, sql, unpacking
from cctl_tf.settings import Reading
from cctl_tf.spec import fold_name

# The entry by which each table format is recognised, and what a message calls that format.
_TABLE_LOGS = {"_delta_log": "a Delta", ".hoodie": "a Hudi", "metadata/version-hint.text": "an Iceberg"}
# The first bytes of formats that are not read: Arrow, Feather, ORC, Avro, zip (so also xlsx) and pickle.
_UNSUPPORTED_MAGIC = re.compile(rb"ARROW1|FEA1|ORC[\x00-\x1f]|Obj\x01|PK\x03|\x80[\x02-\x05]")
_PARQUET_MAGIC = b"PAR1"
_NULL_PARTITIONS = ("__HIVE_DEFAULT_PARTITION__", "NULL")  # How Hive and DuckDB name the folder of a null key.
# What follows a table's root in the path of a folder of its files: Iceberg's /data, then key=value folders.
_BELOW_TABLE_ROOT = r"([/\\]data)?([/\\][^/\\]*=[^/\\]*)*$"
# The pattern in a file's name for each format. The first that matches counts.
_FORMATS = {
    "tfrecord": r"\.(tfrecords?|tfr)\b",
    "parquet": r"\.(parquet|pq)\b",
    "json": r"\.(jsonl?|ndjson)\b",
    "refused": r"\.(xlsx?|ods|zip|tar|avro|orc)\b",
    "csv": r"\.(csv|tsv)\b",
}


@dataclasses.dataclass(frozen=True)
class File:
    """One file's rows.

    Attributes:
        query: The SQL that reads them.
        types: The DuckDB type of each column of `query`.
        format: "csv", "json", "parquet" or "tfrecord".
        headerless: Whether --column_names named its columns.
        parts: For JSON, the queries of all the files that it was given with, which may have keys that it lacks.
        partitions: The columns that come from its folders' names.
        example_types: For a TFRecord file, the type of each feature.
        sparse: Those of its features that some examples leave out.
        number: Its number among the files of a run.
        first_row, whole: If `query` reads only some of its rows, the index of the first, and the SQL that reads all.
    """

    path: str
    query: str
    types: dict[str, Any]
    format: str
    partitions: tuple[str, ...] = ()
    example_types: dict[str, str] = dataclasses.field(default_factory=dict)
    headerless: bool = False
    parts: tuple[str, ...] = ()
    sparse: tuple[str, ...] = ()
    number: int = 0
    first_row: int = 0
    whole: str = ""

    @property
    def is_text(self) -> bool:
        return self.format == "csv"


def patterns(spec: str) -> list[str]:
    """The parts of a comma-separated list of paths. A file's own name may hold a comma."""
    if spec.startswith("tfds:"):
        return [spec]
    files.check_scheme(spec)
    return [spec] if files.gfile.exists(spec) else spec.split(",")


def expand(spec: str) -> list[str]:
    """Returns the files that `spec` names: a file, glob or folder, a comma-separated list of those, or tfds:NAME."""
    if spec.startswith("tfds:"):
        return examples.dataset_files(spec.removeprefix("tfds:"))
    paths = []
    for pattern in patterns(spec):
        paths += _matching_files(os.path.expanduser(pattern))
    distinct = {os.path.realpath(path): path for path in paths}
    return list(distinct.values())


def _matching_files(pattern: str) -> list[str]:
    """Returns the files of one file, glob or folder."""
    files.check_scheme(pattern)
    if files.gfile.exists(pattern):
        matches = [pattern]
    else:
        globbed = files.gfile.glob(pattern) if files.is_remote(pattern) else glob.glob(pattern, recursive=True)
        matches = [path for path in sorted(globbed) if _is_data(path)]
    paths = [path for match in matches for path in _walk(match)]
    if not paths:
        raise NoRows(f"{pattern}: no such file")
    for folder in sorted({os.path.dirname(path) for path in paths if path != pattern}):
        _refuse_table_format(folder)
    return paths


def _refuse_table_format(folder: str) -> None:
    """Refuses a folder of a Delta, Hudi or Iceberg table, since it also holds files whose rows have been deleted."""
    root = re.sub(_BELOW_TABLE_ROOT, "", folder)
    for log, table_format in _TABLE_LOGS.items():
        for table in {root, os.path.join(root, "data")}:  # The table itself may be named "data".
            if files.gfile.exists(os.path.join(table, log)):
                raise UserError(f"{table}: this is {table_format} table (it has {log}); export its rows as Parquet")


def _is_data(path: str) -> bool:
    """Returns false for the markers and checksums that Spark and others put beside data, such as _SUCCESS."""
    return not os.path.basename(path).startswith((".", "_"))


def _walk(path: str) -> list[str]:
    """Returns the data files at any depth in a folder, or the path itself if it is a file."""
    if not files.gfile.isdir(path):
        return [path]
    paths = []
    for name in files.entries(path):
        if _is_data(name):
            paths += _walk(os.path.join(path, name))
    return paths


def format_of(path: str, reading: Reading) -> str:
    """Returns the format that a file's name shows, or else that of --format, or else "csv"."""
    name = os.path.basename(path).lower()
    for file_format, pattern in _FORMATS.items():
        if re.search(pattern, name):
            return file_format
    return reading.format or "csv"


def open_file(
    db: sql.Database, path: str, reading: Reading, wanted: Collection[str], rows: range | None = None
) -> File:
    """Opens a file of any format.

    Args:
        wanted: The names of the columns that will be read. They tell a header from a title above it.
        rows: For a Parquet file, the rows to read if not all.
    """
    with sql.blaming(path):
        head = files.first_bytes(path)
        if not head:
            raise NoRows(f"{path}: the file is empty")
        file_format = "parquet" if head.startswith(_PARQUET_MAGIC) else format_of(path, reading)
        if file_format == "tfrecord":
            return _open_examples(db, path, wanted)
        if file_format == "refused" or _UNSUPPORTED_MAGIC.match(head):
            raise UserError(f"{path}: this format is not read; save it as CSV, JSON Lines, Parquet or TFRecord")

        local = path
        if files.is_remote(path):
            local = db.scratch(os.path.basename(path))
            files.gfile.copy(path, local)

        whole = ""
        if file_format == "parquet":
            query = f"FROM read_parquet({sql.path(local)}, hive_partitioning = false)"
            if rows:
                whole = query
                query += f" WHERE file_row_number BETWEEN {rows[0]} AND {rows[-1]}"
        else:
            text = unpacking.plain_copy(path, local, head, reading.encoding, db.scratch("text"))
            if text.first_character == "{" and not reading.column_names:
                file_format = "json"
            if file_format == "json":
                query = _json_query(db, path, text.path)
            else:
                query = delimited.query(db, path, text, reading, wanted)

        partitions = _partition_columns(path, db.types(query))
        headerless = file_format == "csv" and bool(reading.column_names)
        file = File(path, query, types={}, format=file_format, partitions=tuple(partitions), headerless=headerless)
        file = dataclasses.replace(file, first_row=rows[0] if rows else 0, whole=whole)
        return with_columns(db, file, partitions)


def with_columns(db: sql.Database, file: File, added: dict[str, str]) -> File:
    """Returns the file with more columns. `added` maps their names to their SQL."""
    columns = ["*", *(f"{value} AS {sql.name(name)}" for name, value in added.items())]
    query = f"SELECT {', '.join(columns)} FROM ({file.query})"
    whole = file.whole and f"SELECT {', '.join(columns)} FROM ({file.whole})"
    return dataclasses.replace(file, query=query, whole=whole, types=db.types(query))


def _partition_columns(path: str, columns: Collection[str]) -> dict[str, str]:
    """Returns SQL for a column for each key=value folder in the path, unless the file has a column of that name."""
    file_columns = set(map(fold_name, columns))
    full_path = path if files.is_remote(path) else os.path.abspath(path)
    folders = re.split(r"[/\\]", full_path)[:-1]
    partitions = {}
    for folder in folders:
        key, equals_sign, value = map(urllib.parse.unquote, folder.partition("="))
        if key and equals_sign and fold_name(key) not in file_columns:
            partitions[key] = "NULL::VARCHAR" if value in _NULL_PARTITIONS else sql.text(value)
    return partitions


def _open_examples(db: sql.Database, path: str, wanted: Collection[str]) -> File:
    """Opens a TFRecord file by way of a Parquet copy. A feature that never holds several values becomes a scalar."""
    types = examples.feature_types(path, wanted)
    parquet = db.scratch("examples.parquet")
    multivalued, sparse = examples.to_parquet(path, types, parquet)
    columns = []
    for name in types:
        value = sql.name(name) if name in multivalued else f"{sql.name(name)}[1]"
        columns.append(f"{value} AS {sql.name(name)}")
    query = f"SELECT {', '.join(columns)} FROM read_parquet({sql.path(parquet)})"
    return File(path, query, db.types(query), "tfrecord", example_types=types, sparse=tuple(sparse))


def _json_query(db: sql.Database, path: str, local: str) -> str:
    """Returns a query with a column for every key that any object has.

    Values stay JSON, because guessed types would round long ids and respell those that look like dates.
    """
    objects = f"read_json_objects({sql.path(local)})"
    key_lists = f"SELECT DISTINCT json_keys(json) AS keys FROM {objects}"
    numbered_keys = "unnest(keys) WITH ORDINALITY AS listed(key, key_index)"
    keys = db.run(f"SELECT key FROM ({key_lists}), {numbered_keys} GROUP BY key ORDER BY min(key_index), key")
    if not keys:
        raise UserError(f"{path}: the file holds no JSON objects")
    first_objects = [text for (text,) in db.run(f"FROM {objects} LIMIT 2")]
    if len(first_objects) == 1 and _is_whole_table(json.loads(first_objects[0])):
        raise UserError(f"{path}: one JSON object holds the whole table; save one for each row (orient='records')")
    columns = ", ".join(f"{sql.text(key)}: 'JSON'" for (key,) in keys)
    return f"FROM read_json({sql.path(local)}, columns = {{{columns}}}, records = true, hive_partitioning = false)"


def _is_whole_table(json_object: dict[str, Any]) -> bool:
    """Returns whether one object holds a whole table, as pandas and Polars can write it.

    It then has a list under "data", or its values are all lists of one length or all objects with the same keys.
    """
    if isinstance(json_object.get("data"), list):
        return True
    shapes = {_shape(value) for value in json_object.values()}
    return len(shapes) == 1 and all(shapes)


def _shape(value: Any) -> tuple[str, ...] | int:
    """Returns the keys of an object, the length of a list, or 0 for a scalar."""
    if isinstance(value, dict):
        return tuple(value)
    return len(value) if isinstance(value, list) else 0
