"""Staged rows in partitions by user, as a `sql.Database` whose queries run as tasks.

A partition's table is some Parquet files in the work folder, which never change. A task opens them as views. On the
driver the same names are views of all partitions' files.
"""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import pyarrow as pa
from duckdb.func import PythonUDFType

from cctl_tf.dataset.manifest import Manifest
from cctl_tf.dataset.sources import Sources
from cctl_tf.features import tensors
from cctl_tf.features.columns import Columns
from cctl_tf.io import exchange, sql
from cctl_tf.settings import Logs
from cctl_tf.spec import SOURCE
from cctl_tf.tasks.work import Work, title_of

_Result = TypeVar("_Result")
_FINGERPRINT = "id_fingerprint"  # In SQL, the hash that gives a hashed id its bucket


def count_for(rows: float, partition_rows: int) -> int:
    """The partitions that about so many rows are split into."""
    return max(int(rows // partition_rows), 1)


def user_buckets(columns: Columns, earlier: Manifest | None, default: int) -> int | None:
    """The size of the user id's vocabulary if it is hashed, and else None."""
    user = columns.ids.get("user")
    if user and earlier and (known := earlier.vocabularies.get(user.vocabulary)):
        return known.size if known.hashed else None
    return default if user and user.hashed else None


def key_of(domain: str, columns: Columns, sources: Sources, logs: Logs, place: str, buckets: int | None) -> str:
    """SQL for the hash that gives a staged row's partition: that of its user, or for want of one that of its item.

    So the rows of one user are in one partition, and so are all rows with the same user and item, in whichever log.
    Rows without such ids go by their `place`, for which it takes SQL. With `user_buckets`, the users that share
    one stay together too, since they count as one.
    """
    branches = []
    for feature in columns.ids.values() if "user" in columns.ids else []:
        as_logged = feature.staged
        if domain == SOURCE and sources.has_prefix(feature):
            lengths = [len(sources.prefix(number, logs)) for number in range(len(sources.names))]
            as_logged = f"substr({feature.staged}, 1 + {lengths}[source + 1])"
        if buckets and feature.token == "user":
            as_logged = f"{_FINGERPRINT}({as_logged}) % {buckets - 1}"
        branches.append(f"WHEN {feature.staged} <> '' THEN hash({as_logged})")
    without_ids = "0::UBIGINT" if len(columns.ids) == 2 else place
    key = f"CASE {' '.join(branches)} ELSE {without_ids} END" if branches else place
    return f"hash(hash({key}))"  # Samples go by the remainders of such hashes, and must not follow the partitions.


@dataclasses.dataclass(frozen=True)
class _Partition:
    """All that a task needs to open one: its number, and each table's files."""

    number: int
    tables: Mapping[str, list[str]]

    @contextlib.contextmanager
    def opened(self, changes: Sequence[str] = ()) -> Iterator[sql.Database]:
        """With one thread, so that rows come in the same order each time."""
        with sql.Database(self.number, threads=1) as db:
            for table, paths in self.tables.items():
                db.run(f"CREATE {'TABLE' if table in changes else 'VIEW'} {table} AS {_reading(paths)}")
            yield db


def _reading(paths: Sequence[str]) -> str:
    return f"FROM read_parquet([{', '.join(map(sql.path, paths))}], hive_partitioning = false)"


class Partitioned(sql.Database):
    """See `sql.Database` for the methods. A driver that is started again makes the same calls, and skips done tasks."""

    def __init__(self, work: Work, partitions: int, partition_rows: int) -> None:
        super().__init__()
        self.partition_rows = partition_rows
        self.work = work
        self.partitions = partitions
        self._tables: dict[str, list[list[str]]] = {}  # The files of each table in each partition

    def scratch(self, file: str) -> str:
        return self.work.new_path(f"-{file}")

    def apply(self, function: Callable[..., _Result], *arguments: Any, changes: Sequence[str] = ()) -> list[_Result]:
        title = title_of(function)
        done = self._map(title, _apply, self._each(arguments, changes), self.work, function, arguments, changes)
        for index, table in enumerate(changes):
            self._set(table, [[paths[index]] for _, paths in done])
        return [result for result, _ in done]

    def apply_once(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        title = title_of(function)
        whole = _Partition(0, {table: self._all_files(table) for table in self._used(arguments)})
        ((result, _),) = self._map(title, _apply, [whole], self.work, function, arguments, ())
        return result

    def create(self, table: str, query: str) -> None:
        self._set(table, [[path] for path, _ in self._save(query)])

    def insert(self, table: str, query: str) -> int:
        saved = self._save(f"(FROM {table} LIMIT 0) UNION ALL BY NAME ({query})")
        self._append(table, [path for path, _ in saved])
        return sum(rows for _, rows in saved)

    def gather(self, query: str) -> str:
        table = f"gathered_{self.serial()}"
        self.create(table, query)
        return f"FROM {table}"

    def broadcast(self, table: str, query: str) -> int:
        path, rows = self.apply_once(_save_rows, self.work, query)
        self._set(table, [[path]] * self.partitions)
        return rows

    def together(self, query: str, key: str, combine: Callable[[str], str] | None = None) -> str:
        query = combine(query) if combine else query
        return self._exchanged(self._each([query]), query, key)

    def spread(self, queries: Sequence[str], key: str) -> str:
        return self._exchanged(queries, "", key)

    def load(
        self, title: str, function: Callable[..., _Result], items: Sequence[Any], *arguments: Any, table: str, key: str
    ) -> list[_Result]:
        """Runs `function(item, database, *arguments)` for each item, and adds the rows that it inserts into `table`."""
        empty = f"{_reading(self._tables[table][0][:1])} LIMIT 0"
        loading = _Loading(self.work, self.partitions, table, empty, key)
        done = self._map(title, _load, items, loading, function, arguments)
        self._append(table, self._received([path for _, path in done]))
        return [result for result, _ in done]

    def run_tasks(self, title: str, function: Callable[..., _Result], items: Sequence[Any], *arguments: Any) -> list:
        """As `load`, for a function that only returns something."""
        return self._map(title, _with_database, items, function, arguments)

    def _map(self, title: str, function: Callable[..., Any], items: Sequence[Any], *shared: Any) -> list[Any]:
        return self.work.map_once(str(self.serial()), title, function, items, *shared)

    def _used(self, arguments: Sequence[Any]) -> list[str]:
        """The tables that some arguments name. Opening any other would only cost time."""
        text = repr(arguments)
        return [table for table in self._tables if table in text]

    def _each(self, arguments: Sequence[Any], changes: Sequence[str] = ()) -> list[_Partition]:
        used = self._used([*arguments, *changes])
        return [
            _Partition(number, {table: self._tables[table][number] for table in used})
            for number in range(self.partitions)
        ]

    def _save(self, query: str) -> list[tuple[str, int]]:
        return self.apply(_save_rows, self.work, query)

    def _exchanged(self, senders: Sequence[_Partition | str], query: str, key: str) -> str:
        sent = self._map("send rows", _send, senders, self.work, self.partitions, query, key)
        table = f"moved_{self.serial()}"
        self._set(table, [[path] for path in self._received(sent)])
        return f"FROM {table}"

    def _received(self, sent: list[str]) -> list[str]:
        """Each partition's rows of the files that `exchange.send` wrote, which are then deleted."""
        paths = self._map("receive rows", _receive, range(self.partitions), self.work, self.partitions, sent)
        for path in sent:
            with contextlib.suppress(FileNotFoundError):  # Deleted before the driver was stopped
                os.remove(path)
        return paths

    def _append(self, table: str, paths: Sequence[str]) -> None:
        self._set(table, [[*earlier, path] for earlier, path in zip(self._tables[table], paths, strict=True)])

    def _set(self, table: str, paths: list[list[str]]) -> None:
        self._tables[table] = paths
        self.run(f"CREATE OR REPLACE VIEW {table} AS {_reading(self._all_files(table))}")

    def _all_files(self, table: str) -> list[str]:
        return list(dict.fromkeys(path for paths in self._tables[table] for path in paths))


# The tasks


def _save_rows(db: sql.Database, work: Work, query: str) -> tuple[str, int]:
    path = work.new_path(".parquet")
    return path, db.save(query, path)


def _apply(
    partition: _Partition, work: Work, function: Callable[..., Any], arguments: tuple, changes: Sequence[str]
) -> tuple[Any, list[str]]:
    with partition.opened(changes) as db:
        result = function(db, *arguments)
        return result, [_save_rows(db, work, f"FROM {table}")[0] for table in changes]


def _with_database(item: Any, function: Callable[..., Any], arguments: tuple) -> Any:
    with sql.Database() as db:
        return function(item, db, *arguments)


@dataclasses.dataclass(frozen=True)
class _Loading:
    """Where loaded rows go. `empty` is a query with the table's columns."""

    work: Work
    partitions: int
    table: str
    empty: str
    key: str


def _load(item: Any, loading: _Loading, function: Callable[..., Any], arguments: tuple) -> tuple[Any, str]:
    with sql.Database(threads=1) as db:
        db.create(loading.table, loading.empty)
        result = function(item, db, *arguments)
        path = loading.work.new_path(".arrow")
        _deal_out(db, f"FROM {loading.table}", loading.key, loading.partitions, path)
    return result, path


def _send(sender: _Partition | str, work: Work, partitions: int, query: str, key: str) -> str:
    """A sender is a partition to run the query in, or else a query of its own."""
    partition, query = (_Partition(0, {}), sender) if isinstance(sender, str) else (sender, query)
    path = work.new_path(".arrow")
    with partition.opened() as db:
        _deal_out(db, query, key, partitions, path)
    return path


def _deal_out(db: sql.Database, query: str, key: str, partitions: int, path: str) -> None:
    def fingerprints(ids: pa.ChunkedArray) -> pa.Array:
        return pa.array(tensors.fingerprint(tensors.from_texts(ids)).numpy())

    if _FINGERPRINT in key:
        db.connection.create_function(_FINGERPRINT, fingerprints, ["VARCHAR"], "BIGINT", type=PythonUDFType.ARROW)
    exchange.send(db, query, key, partitions, path)


def _receive(partition: int, work: Work, partitions: int, sent: list[str]) -> str:
    with sql.Database(threads=1) as db:
        db.connection.register("received", exchange.receive(sent, partition, partitions))
        return _save_rows(db, work, "FROM received")[0]
