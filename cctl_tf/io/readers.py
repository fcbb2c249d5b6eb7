"""Files of any format, as DuckDB queries."""

import bz2
import csv
import dataclasses
import glob
import lzma
import os
import re
import shutil
import urllib.parse
from collections.abc import Callable, Collection
from typing import Any

from cctl_tf import files
from cctl_tf.errors import NoRows, UserError
from cctl_tf.io import examples, sql
from cctl_tf.settings import Reading
from cctl_tf.spec import fold_name, parse_names

MAX_LINE_BYTES = 4_000_000
_HEADER_WITHIN = 30  # lines
_UNPACKERS: dict[str, Callable[[str], Any]] = {".bz2": bz2.open, ".xz": lzma.open}  # DuckDB reads .gz and .zst itself.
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
        is_text: Whether it is delimited text, whose empty rows are skipped.
        partitions: The columns that come from its folders' names.
        example_types: For a TFRecord file, the type of each feature.
    """

    path: str
    query: str
    types: dict[str, Any]
    is_text: bool = False
    partitions: tuple[str, ...] = ()
    example_types: dict[str, str] = dataclasses.field(default_factory=dict)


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
        found += matches
    return list({os.path.realpath(path): path for path in found}.values())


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
    kind, local = format_of(path, reading), path
    if kind == "refused":
        raise UserError(f"{path}: this format is not read; save it as CSV, JSON Lines, Parquet or TFRecord")
    if not files.gfile.stat(path).length:
        raise NoRows(f"{path}: the file is empty")
    with sql.blaming(path):
        if kind == "tfrecord":
            return _examples(db, path, limit)
        if files.is_remote(path):
            files.gfile.copy(path, local := db.scratch(os.path.basename(path)))
        if unpack := _UNPACKERS.get(os.path.splitext(path)[1].lower()):
            try:
                with unpack(local) as packed, open(local := db.scratch("unpacked"), "wb") as plain:
                    shutil.copyfileobj(packed, plain)
            except (EOFError, lzma.LZMAError) as error:
                raise UserError(f"{path}: {error}") from error
        if kind == "parquet":
            query = f"FROM read_parquet({sql.path(local)}, hive_partitioning = false)"
        elif kind == "json":
            query = _json(db, path, local)
        else:
            query = _delimited(db, path, local, reading, wanted)
        if added := _partitions(path, db.types(query)):
            query = f"SELECT *, {', '.join(f'{cell} AS {sql.name(key)}' for key, cell in added.items())} FROM ({query})"
        return File(path, query, db.types(query), kind == "csv", tuple(added))


def _partitions(path: str, columns: Collection[str]) -> dict[str, str]:
    """SQL for a column for each key=value folder in the path, unless the file has a column of that name."""
    own, added = set(map(fold_name, columns)), {}
    for folder in re.split(r"[/\\]", path if files.is_remote(path) else os.path.abspath(path))[:-1]:
        key, equals, value = map(urllib.parse.unquote, folder.partition("="))
        if key and equals and fold_name(key) not in own:
            cell = "NULL::VARCHAR" if value in ("__HIVE_DEFAULT_PARTITION__", "NULL") else sql.text(value)
            added[key] = cell
    return added


def _examples(db: sql.Database, path: str, limit: int | None) -> File:
    types, parquet = examples.feature_types(path), db.scratch("examples.parquet")
    several = examples.to_parquet(path, types, parquet, limit)
    cells = [f"{sql.name(name)}{'' if name in several else '[1]'} AS {sql.name(name)}" for name in types]
    query = f"SELECT {', '.join(cells)} FROM read_parquet({sql.path(parquet)})"
    return File(path, query, db.types(query), example_types=types)


def _json(db: sql.Database, path: str, local: str) -> str:
    """Values stay JSON, because guessed types would round long ids and respell those that look like dates."""
    keys = db.run(
        f"SELECT key FROM (SELECT DISTINCT json_keys(json) AS keys FROM read_json_objects({sql.path(local)})),"
        " unnest(keys) WITH ORDINALITY AS listed(key, place) GROUP BY key ORDER BY min(place), key"
    )
    if not keys:
        raise UserError(f"{path}: the file holds no JSON objects")
    columns = ", ".join(f"{sql.text(key)}: 'JSON'" for (key,) in keys)
    return f"FROM read_json({sql.path(local)}, columns = {{{columns}}}, records = true, hive_partitioning = false)"


def _delimited(db: sql.Database, path: str, local: str, reading: Reading, wanted: Collection[str]) -> str:
    """The header is the line that names most of the wanted columns, and its dialect is the file's.

    DuckDB is not left to guess: on a ragged file it would skip the leading rows or fall back to one column.
    """

    def read(names: list[str], options: str) -> str:
        columns = ", ".join(f"{sql.text(name)}: 'VARCHAR'" for name in names)
        return (
            f"FROM read_csv({sql.path(local)}, auto_detect = false, columns = {{{columns}}}, hive_partitioning = false,"
            f" encoding = {sql.text(reading.encoding)}, max_line_size = {MAX_LINE_BYTES},"
            f" buffer_size = {2 * MAX_LINE_BYTES}, {options})"
        )

    def split(line: str) -> tuple[str, list[str]]:
        if (delimiter := reading.delimiter.replace("\\t", "\t")) and delimiter in line:
            return delimiter, next(csv.reader([line.replace(delimiter, "\x1f")], delimiter="\x1f"), [])
        try:
            delimiter = csv.Sniffer().sniff(line, delimiters=",;\t|").delimiter
        except csv.Error:
            delimiter = ","
        return delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])

    unsplit = read(["line"], "delim = '\x1e', quote = '', escape = '', header = false, strict_mode = false")
    lines = [(line or "")[:100_000] for (line,) in db.run(f"{unsplit} LIMIT {_HEADER_WITHIN}")]
    if not any(line.strip() for line in lines):
        raise NoRows(f"{path}: the file is empty")
    if reading.column_names:
        delimiter, names, skip = split(next(filter(None, lines)))[0], parse_names(reading.column_names), 0
    else:
        folded, splits = set(map(fold_name, wanted)), [split(line) for line in lines]
        ranks = [(len(folded & set(map(fold_name, cells))), len(cells) > 1) for _, cells in splits]
        place = ranks.index(max(ranks))
        (delimiter, names), skip = splits[place], place + 1
    seen: set[str] = set()
    for place, name in enumerate(names):
        if fold_name(name) in seen and fold_name(name) in map(fold_name, wanted):
            raise UserError(f"{path}: there are two columns named {name.strip()!r}")
        names[place] = name.strip() if name.strip() and fold_name(name) not in seen else f"column {place + 1}"
        seen.add(fold_name(name))
    return read(names, f"""delim = {sql.text(delimiter)}, quote = '"', escape = '"', header = false, skip = {skip}""")
