"""The DuckDB connection, and quoting that keeps users' text text."""

import contextlib
import glob
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import duckdb
import pyarrow as pa

from cctl_tf.errors import UserError

MEMORY_LIMIT = "1500MB"  # DuckDB spills to the scratch folder beyond this.


def text(value: str) -> str:
    return "'" + value.replace("'", "''") + "'"


def name(value: str) -> str:
    return '"' + value.replace('"', '""') + '"'


def path(value: str) -> str:
    """A literal for exactly this file, whatever characters its name holds."""
    return text(glob.escape(os.path.abspath(value)))


def union(queries: Iterable[str]) -> str:
    """The rows of all the queries, in order."""
    return " UNION ALL BY NAME ".join(f"(FROM ({query}))" for query in queries)


@contextlib.contextmanager
def blaming(file: str) -> Iterator[None]:
    """Turns DuckDB's failure to read a file into a message that names it."""
    try:
        yield
    except (duckdb.Error, pa.ArrowException, OSError) as error:
        cause = re.split(r"Possible (?:fixes|Solution)|\n\s*LINE \d|The search space|Try ", str(error))[0]
        cause = re.sub(r'Original Line:.*\n|^[\w ]+ Error: | in file "[^"]*"', "", cause)
        hint = " --quoting states how cells are quoted." if re.search("quote|state machine", cause) else ""
        raise UserError(f"{file}: {' '.join(cause.split())[:400]}{hint}") from error


class Database(contextlib.AbstractContextManager["Database"]):
    """A connection and a scratch folder that last as long as a `with` block."""

    def __init__(self) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="cctl-tf-")
        config: dict[str, Any] = {
            "memory_limit": MEMORY_LIMIT,
            "temp_directory": os.path.join(self._scratch.name, "spill"),
            "autoinstall_known_extensions": False,
            "enable_external_file_cache": False,
        }
        self.connection = duckdb.connect(config=config)
        self.run("SET enable_progress_bar = false; SET GLOBAL TimeZone = 'UTC'")

    def __exit__(self, *_: object) -> None:
        self.connection.close()
        self._scratch.cleanup()

    @contextlib.contextmanager
    def in_order(self) -> Iterator[None]:
        """Runs queries on one thread. After a join, several would give the rows in another order each time."""
        self.run("SET threads = 1")
        yield
        self.run("RESET threads")

    def scratch(self, file: str) -> str:
        """A path that no other call returns, ending in `file`."""
        return os.path.join(tempfile.mkdtemp(dir=self._scratch.name), file)

    def run(self, query: str) -> list[tuple[Any, ...]]:
        return self.connection.execute(query).fetchall()

    def row(self, query: str) -> tuple[Any, ...]:
        return self.run(query)[0]

    def count(self, query: str) -> int:
        return int(self.row(f"SELECT count(*) FROM ({query})")[0])

    def table(self, query: str) -> pa.Table:
        return self.connection.sql(query).to_arrow_table()

    def batches(self, query: str, rows: int) -> pa.RecordBatchReader:
        cursor = self.connection.cursor()
        # Caching holds small chunks back, so that the order of rows would depend on how their file was stored.
        cursor.execute("SET enable_caching_operators = false")
        return cursor.sql(query).to_arrow_reader(rows)

    def types(self, query: str) -> dict[str, Any]:
        relation = self.connection.sql(query)
        return dict(zip(relation.columns, relation.types, strict=True))

    def save(self, query: str, file: str) -> int:
        """Writes a query's rows as Parquet, and returns how many there were."""
        return int(self.row(f"COPY ({query}) TO {text(file)} (FORMAT parquet)")[0])


def even_sample(db: Database, query: str, rows: int) -> str:
    """A query of all these staged rows, or of at most about `rows` of them, whatever their order."""
    return f"FROM ({query}) WHERE place % {1 + db.count(query) // rows} = 0"
