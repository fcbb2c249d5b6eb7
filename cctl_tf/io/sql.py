"""The DuckDB connection, and quoting, so that no name or value from a user is ever read as SQL."""

import contextlib
import glob
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from cctl_tf.errors import UserError
from cctl_tf.io.parallel import map_ahead

MEMORY_LIMIT = "1500MB"  # DuckDB spills to the scratch folder beyond this.

THIS_PARTITION = "this_partition()"  # SQL for the number of the partition that a query runs in

_Result = TypeVar("_Result")
_GROUP_ROWS = 2**17  # About what DuckDB puts in a row group, which one of its threads reads
_MAX_CAUSE_LENGTH = 400  # DuckDB's message is cut to this, since it may quote long cells.
# Where DuckDB's message turns from the cause to advice on its own options, which our users cannot set.
_START_OF_ADVICE = r"Possible (?:fixes|Solution)|\n\s*LINE \d|The search space|Try "
# What is dropped from the cause: the whole offending line, the class of error, and the path of our scratch copy.
_CLUTTER = r'Original Line:.*\n|^[\w ]+ Error: | in file "[^"]*"'


def text(value: str) -> str:
    """Quotes a string literal."""
    return "'" + value.replace("'", "''") + "'"


def name(value: str) -> str:
    """Quotes the name of a column or table."""
    return '"' + value.replace('"', '""') + '"'


def path(value: str) -> str:
    """Quotes a path so that DuckDB reads exactly this file, even if its name looks like a glob."""
    return text(glob.escape(os.path.abspath(value)))


def union(queries: Iterable[str]) -> str:
    """Returns a query of the rows of all the queries, in order. Their columns are matched by name."""
    return " UNION ALL BY NAME ".join(f"(FROM ({query}))" for query in queries)


@contextlib.contextmanager
def blaming(file: str) -> Iterator[None]:
    """Turns DuckDB's failure to read a file into a message that names it."""
    try:
        yield
    except (duckdb.Error, pa.ArrowException, OSError) as error:
        cause = _cause(error)
        hint = " --quoting states how cells are quoted." if re.search("quote|state machine", cause) else ""
        one_line = " ".join(cause.split())[:_MAX_CAUSE_LENGTH]
        raise UserError(f"{file}: {one_line}{hint}") from error


def _cause(error: Exception) -> str:
    """Cuts the cause out of DuckDB's message.

    No call gives it alone. Even with the setting `errors_as_json`, the cause, the offending line and the advice all
    come as one text.
    """
    before_advice = re.split(_START_OF_ADVICE, str(error))[0]
    return re.sub(_CLUTTER, "", before_advice)


class Database(contextlib.AbstractContextManager["Database"]):
    """A connection and a scratch folder that last as long as a `with` block.

    Large logs are split by user into partitions, each with tables of its own (`dataset.partitions`). Code that has
    staged rows uses the methods from `count` on, and so works on any number of those. This class is the case of one.

    Args:
        partition: In a task, the number of the partition that it holds.
    """

    partitions = 1

    def __init__(self, partition: int = 0, threads: int | None = None) -> None:
        self.partition = partition
        self._serial = 0
        self._scratch = tempfile.TemporaryDirectory(prefix="cctl-tf-")
        config: dict[str, Any] = {
            "memory_limit": MEMORY_LIMIT,
            "temp_directory": os.path.join(self._scratch.name, "spill"),
            "autoinstall_known_extensions": False,  # Reading a file must never start a download.
            "enable_external_file_cache": False,  # It would keep the content of files in memory.
        }
        self.connection = duckdb.connect(config=config | ({"threads": threads} if threads else {}))
        self.run("SET enable_progress_bar = false; SET GLOBAL TimeZone = 'UTC'")
        self.run(f"CREATE MACRO {THIS_PARTITION} AS {partition}::BIGINT")

    def __exit__(self, *_: object) -> None:
        self.connection.close()
        self._scratch.cleanup()

    @contextlib.contextmanager
    def in_order(self) -> Iterator[None]:
        """Runs queries on one thread. After a join, several would give the rows in another order each time."""
        (threads,) = self.row("SELECT current_setting('threads')")
        self.run("SET threads = 1")
        yield
        self.run(f"SET threads = {threads}")

    def serial(self) -> int:
        """A number from 1 that no earlier call has given."""
        self._serial += 1
        return self._serial

    def scratch(self, file: str) -> str:
        """Returns a path for a file of this name, in a new folder inside the scratch folder."""
        return os.path.join(tempfile.mkdtemp(dir=self._scratch.name), file)

    def run(self, query: str) -> list[tuple[Any, ...]]:
        return self.connection.execute(query).fetchall()

    def row(self, query: str) -> tuple[Any, ...]:
        return self.run(query)[0]

    def table(self, query: str) -> pa.Table:
        return self.connection.sql(query).to_arrow_table()

    def batches(self, query: str, rows: int) -> pa.RecordBatchReader:
        """Streams a query's result in batches of `rows`, on a cursor of its own so that other queries can run."""
        cursor = self.connection.cursor()
        # Caching holds small chunks back, so that the order of rows would depend on how their file was stored.
        cursor.execute("SET enable_caching_operators = false")
        return cursor.sql(query).to_arrow_reader(rows)

    def types(self, query: str) -> dict[str, Any]:
        """Returns the DuckDB type of each of a query's columns, without running it."""
        relation = self.connection.sql(query)
        return dict(zip(relation.columns, relation.types, strict=True))

    def save(self, query: str, file: str) -> int:
        """Writes a query's rows as Parquet, and returns how many there were."""
        return int(self.row(f"COPY ({query}) TO {text(file)} (FORMAT parquet)")[0])

    def save_in_order(self, query: str, file: str) -> int:
        """As `save`, with the same bytes each time. DuckDB's own writer cuts row groups differently from run to run."""
        with self.in_order():
            batches = self.batches(query, _GROUP_ROWS)
            with pq.ParquetWriter(file, batches.schema) as writer:

                def write(batch: pa.RecordBatch) -> int:
                    writer.write_batch(batch)
                    return len(batch)

                return sum(map_ahead(write, batches, threads=1))

    # Each of these runs its query or its function in every partition by itself, unless it says otherwise.

    def count(self, query: str) -> int:
        return sum(self.counts(query))

    def counts(self, query: str) -> list[int]:
        """The rows of a query in each partition."""
        return self.apply(_count, query)

    def has_rows(self, query: str) -> bool:
        return bool(self.count(f"SELECT 1 FROM ({query}) LIMIT 1"))

    def apply(self, function: Callable[..., _Result], *arguments: Any, changes: Sequence[str] = ()) -> list[_Result]:
        """Returns each partition's `function(its database, *arguments)`. Only the tables that it `changes` last."""
        return [function(self, *arguments)]

    def apply_once(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        """Runs `function(database, *arguments)` as one task, whose tables have the rows of all partitions."""
        return function(self, *arguments)

    def create(self, table: str, query: str) -> None:
        self.run(f"CREATE OR REPLACE TABLE {table} AS {query}")

    def insert(self, table: str, query: str) -> int:
        """Adds rows, whose columns are matched by name, and returns their number."""
        return int(self.row(f"INSERT INTO {table} BY NAME {query}")[0])

    def change(self, table: str, statement: str) -> int:
        """Runs an UPDATE or a DELETE of a table, and returns the number of rows that it affected."""
        return sum(self.apply(_affected, statement, changes=[table]))

    def gather(self, query: str) -> str:
        """Returns a query of all partitions' results, for `row`, `table` or `apply_once`. They should be few."""
        return query

    def broadcast(self, table: str, query: str) -> int:
        """Runs a query once, and gives every partition the whole result as a table. Returns the number of its rows."""
        return int(self.row(f"CREATE OR REPLACE TABLE {table} AS {query}")[0])

    def together(self, query: str, key: str, combine: Callable[[str], str] | None = None) -> str:
        """Returns a query of the same rows, each moved to the partition of its `key`, which is SQL for a hash.

        Args:
            combine: From a query to one with fewer rows, which will do as well: an aggregate that can be applied twice.
        """
        return query

    def spread(self, queries: Sequence[str], key: str) -> str:
        """As `together`, for queries that read only files. Each of them runs once."""
        return union(queries)


def _count(db: Database, query: str) -> int:
    return int(db.row(f"SELECT count(*) FROM ({query})")[0])


def _affected(db: Database, statement: str) -> int:
    return int(db.row(statement)[0])


def time_span(db: Database, query: str) -> tuple[float | None, float | None]:
    """The earliest and the latest time of some staged rows."""
    spans = db.gather(f"SELECT min(time) AS low, max(time) AS high FROM ({query})")
    earliest, latest = db.row(f"SELECT min(low), max(high) FROM ({spans})")
    return earliest, latest


def even_sample(db: Database, query: str, rows: int) -> str:
    """Returns a query of at most about `rows` of these staged rows, drawn uniformly.

    Rows are chosen by `place`, a hash that staging gives each row, so the sample does not depend on their order.
    """
    stride = 1 + db.count(query) // rows
    return f"FROM ({query}) WHERE place % {stride} = 0"
