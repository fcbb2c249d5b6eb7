"""The DuckDB connection, and quoting, so that no name or value from a user is ever read as SQL."""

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
    """A connection and a scratch folder that last as long as a `with` block."""

    def __init__(self) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="cctl-tf-")
        config: dict[str, Any] = {
            "memory_limit": MEMORY_LIMIT,
            "temp_directory": os.path.join(self._scratch.name, "spill"),
            "autoinstall_known_extensions": False,  # Reading a file must never start a download.
            "enable_external_file_cache": False,  # It would keep the content of files in memory.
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
        """Returns a path for a file of this name, in a new folder inside the scratch folder."""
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


def even_sample(db: Database, query: str, rows: int) -> str:
    """Returns a query of at most about `rows` of these staged rows, drawn uniformly.

    Rows are chosen by `place`, a hash that staging gives each row, so the sample does not depend on their order.
    """
    stride = 1 + db.count(query) // rows
    return f"FROM ({query}) WHERE place % {stride} = 0"
