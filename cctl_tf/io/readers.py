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

_TABLE_LOGS = {"_delta_log": "a Delta", ".hoodie": "a Hudi", "metadata/version-hint.text": "an Iceberg"}
_UNREAD = re.compile(rb"ARROW1|FEA1|ORC[\x00-\x1f]|Obj\x01|PK\x03|\x80[\x02-\x05]")  # The last is a pickle.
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
        types: The DuckDB type of each column of `query`.
        format: "csv", "json", "parquet" or "tfrecord".
        headerless: Whether --column_names named its columns.
        parts: For JSON, queries of all the files that it was given with. It may lack keys that they have.
        partitions: The columns that come from its folders' names.
        example_types: For a TFRecord file, the type of each feature.
        sparse: Those of its features that some examples leave out.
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

    @property
    def is_text(self) -> bool:
        return self.format == "csv"


def expand(spec: str) -> list[str]:
    """The files that a file, glob or folder stands for, or a comma-separated list of those, or tfds:NAME."""
    if spec.startswith("tfds:"):
        return examples.dataset_files(spec.removeprefix("tfds:"))
    found = []
    files.check_scheme(spec)
    for part in [spec] if files.gfile.exists(spec) else spec.split(","):
        files.check_scheme(part := os.path.expanduser(part))
        match = files.gfile.glob if files.is_remote(part) else lambda pattern: glob.glob(pattern, recursive=True)
        hits = [part] if files.gfile.exists(part) else filter(_is_data, sorted(match(part)))
        if not (matches := [file for hit in hits for file in _walk(hit)]):
            raise NoRows(f"{part}: no such file")
        for folder in sorted({os.path.dirname(file) for file in matches if file != part}):
            _refuse_table(folder)
        found += matches
    return list({os.path.realpath(path): path for path in found}.values())


def _refuse_table(folder: str) -> None:
    """Such a table's folder also holds files that its log has removed."""
    root = re.sub(r"([/\\]data)?([/\\][^/\\]*=[^/\\]*)*$", "", folder)
    for log, kind in _TABLE_LOGS.items():
        for place in {root, os.path.join(root, "data")}:
            if files.gfile.exists(os.path.join(place, log)):
                raise UserError(f"{place}: this is {kind} table (it has {log}); export its rows as Parquet")


def _is_data(path: str) -> bool:
    """Spark and others put markers and checksums beside data."""
    return not os.path.basename(path).startswith((".", "_"))


def _walk(path: str) -> list[str]:
    if not files.gfile.isdir(path):
        return [path]
    return [file for name in files.entries(path) if _is_data(name) for file in _walk(os.path.join(path, name))]


def format_of(path: str, reading: Reading) -> str:
    name = os.path.basename(path).lower()
    return next((kind for kind, pattern in _FORMATS.items() if re.search(pattern, name)), reading.format or "csv")


def open_file(db: sql.Database, path: str, reading: Reading, wanted: Collection[str], limit: int | None = None) -> File:
    """Opens a file. The names in `wanted` tell a header from a title. `limit` bounds the examples of a TFRecord."""
    with sql.blaming(path):
        if not (head := files.first_bytes(path)):
            raise NoRows(f"{path}: the file is empty")
        kind, local = "parquet" if head.startswith(b"PAR1") else format_of(path, reading), path
        if kind == "tfrecord":
            return _examples(db, path, wanted, limit)
        if kind == "refused" or _UNREAD.match(head):
            raise UserError(f"{path}: this format is not read; save it as CSV, JSON Lines, Parquet or TFRecord")
        if files.is_remote(path):
            files.gfile.copy(path, local := db.scratch(os.path.basename(path)))
        if kind == "parquet":
            query = f"FROM read_parquet({sql.path(local)}, hive_partitioning = false)"
        else:
            text = unpacking.plain_copy(path, local, head, reading.encoding, db.scratch("text"))
            kind = "json" if text.start == "{" and not reading.column_names else kind
            query = _json(db, path, text.path) if kind == "json" else delimited.query(db, path, text, reading, wanted)
        added = _partitions(path, db.types(query))
        file = File(path, query, {}, kind, tuple(added), headerless=kind == "csv" and bool(reading.column_names))
        return with_columns(db, file, added)


def with_columns(db: sql.Database, file: File, added: dict[str, str]) -> File:
    """Adds columns, which are given as SQL."""
    cells = "".join(f", {cell} AS {sql.name(key)}" for key, cell in added.items())
    query = f"SELECT *{cells} FROM ({file.query})"
    return dataclasses.replace(file, query=query, types=db.types(query))


def _partitions(path: str, columns: Collection[str]) -> dict[str, str]:
    """SQL for a column for each key=value folder in the path, unless the file has a column of that name."""
    own, added = set(map(fold_name, columns)), {}
    for folder in re.split(r"[/\\]", path if files.is_remote(path) else os.path.abspath(path))[:-1]:
        key, equals, value = map(urllib.parse.unquote, folder.partition("="))
        if key and equals and fold_name(key) not in own:
            cell = "NULL::VARCHAR" if value in ("__HIVE_DEFAULT_PARTITION__", "NULL") else sql.text(value)
            added[key] = cell
    return added


def _examples(db: sql.Database, path: str, wanted: Collection[str], limit: int | None) -> File:
    types, parquet = examples.feature_types(path, wanted, limit), db.scratch("examples.parquet")
    several, sparse = examples.to_parquet(path, types, parquet, limit)
    cells = [f"{sql.name(name)}{'' if name in several else '[1]'} AS {sql.name(name)}" for name in types]
    query = f"SELECT {', '.join(cells)} FROM read_parquet({sql.path(parquet)})"
    return File(path, query, db.types(query), "tfrecord", example_types=types, sparse=tuple(sparse))


def _json(db: sql.Database, path: str, local: str) -> str:
    """Values stay JSON, because guessed types would round long ids and respell those that look like dates."""
    keys = db.run(
        f"SELECT key FROM (SELECT DISTINCT json_keys(json) AS keys FROM read_json_objects({sql.path(local)})),"
        " unnest(keys) WITH ORDINALITY AS listed(key, place) GROUP BY key ORDER BY min(place), key"
    )
    if not keys:
        raise UserError(f"{path}: the file holds no JSON objects")
    first = db.run(f"FROM read_json_objects({sql.path(local)}) LIMIT 2")
    if len(first) == 1 and _is_whole_table(json.loads(first[0][0])):
        raise UserError(f"{path}: one JSON object holds the whole table; save one for each row (orient='records')")
    columns = ", ".join(f"{sql.text(key)}: 'JSON'" for (key,) in keys)
    return f"FROM read_json({sql.path(local)}, columns = {{{columns}}}, records = true, hive_partitioning = false)"


def _is_whole_table(value: dict[str, Any]) -> bool:
    """Whether it holds columns, or rows under keys, as pandas and Polars can write."""
    shapes = {
        tuple(one) if isinstance(one, dict) else len(one) if isinstance(one, list) else 0 for one in value.values()
    }
    return isinstance(value.get("data"), list) or (len(shapes) == 1 and all(shapes))
