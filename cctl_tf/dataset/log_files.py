"""Doing something with every file of a log: with all of them open in this process, or as tasks."""

import dataclasses
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from cctl_tf import files
from cctl_tf.dataset import opening
from cctl_tf.dataset.opening import Log, Opened
from cctl_tf.dataset.partitions import Partitioned
from cctl_tf.errors import NoRows
from cctl_tf.io import readers, sql, tables, unpacking
from cctl_tf.io.parallel import map_ahead
from cctl_tf.io.tables import Table
from cctl_tf.settings import Logs
from cctl_tf.spec import SOURCE
from cctl_tf.tasks import work

_Result = TypeVar("_Result")
_SURVEYED_FILES = 4  # Of each log, so that one odd file does not decide which columns there are
# Sizes are estimated, since counting the rows of a text file would be a pass over it.
_TEXT_ROW_BYTES = 100
_COMPRESSION_RATIO = 4
_WIDE_ROW_BYTES = 200  # A Parquet file counts as a row for each so many of its bytes, if that is more than its rows.


class _Piece(NamedTuple):
    """A file, or with `rows` some row groups of a Parquet file. `size` is its estimated rows."""

    path: str
    size: float
    rows: range | None = None


def _pieces(path: str, most_rows: int) -> list[_Piece]:
    length = files.gfile.stat(path).length
    if files.is_remote(path):  # Reading even its first bytes would fetch 64 MB.
        return [_Piece(path, length * _COMPRESSION_RATIO / _TEXT_ROW_BYTES)]
    try:
        metadata = pq.read_metadata(path)
    except (pa.ArrowException, OSError):
        ratio = _COMPRESSION_RATIO if unpacking.is_compressed(files.first_bytes(path)) else 1
        return [_Piece(path, length * ratio / _TEXT_ROW_BYTES)]
    weight = max(length / _WIDE_ROW_BYTES / max(metadata.num_rows, 1), 1)
    starts = [0]
    row = 0
    for group in range(metadata.num_row_groups):
        if (row - starts[-1]) * weight >= most_rows:
            starts.append(row)
        row += metadata.row_group(group).num_rows
    if len(starts) == 1:
        return [_Piece(path, row * weight)]
    spans = map(range, starts, [*starts[1:], row])
    return [_Piece(path, len(span) * weight, span) for span in spans]


def _all_pieces(paths: Sequence[str], most_rows: int) -> list[_Piece]:
    return [piece for pieces in map_ahead(lambda path: _pieces(path, most_rows), paths) for piece in pieces]


def estimate_rows(paths: Mapping[Log, list[str]]) -> float:
    """About how many rows some logs have. A file that holds both domains counts once."""
    distinct = list(dict.fromkeys(path for of_log in paths.values() for path in of_log))
    return sum(piece.size for piece in _all_pieces(distinct, most_rows=2**62))


@dataclasses.dataclass(frozen=True)
class _Opening:
    """What a task must know to open one file of a log as it would be opened among the others.

    Attributes:
        joined: The keys of the user and item tables that are joined to it.
        optional: As `tables.optional_columns`.
    """

    joined: list[str]
    optional: dict[str, dict[str, str]]


class LogFiles:
    """The files of a run's logs.

    Attributes:
        survey: What `survey(opened, *arguments)` returned. With partitions, only a few files of each log were opened.
    """

    def __init__(
        self,
        db: sql.Database,
        logs: Logs,
        paths: Mapping[Log, list[str]],
        may_be_empty: Collection[str],
        survey: Callable[..., Any],
        *arguments: Any,
    ) -> None:
        self._db = db
        self._logs = logs
        self._paths = paths
        self._numbers: dict[str, int] = {}
        if isinstance(db, Partitioned):
            sample = {log: _to_survey(of_log) for log, of_log in paths.items()}
            self.survey, self._openings = db.apply_once(_survey_files, logs, sample, may_be_empty, survey, arguments)
        else:
            self._opened = opening.open_logs(db, logs, paths, may_be_empty)
            self.survey = survey(self._opened, *arguments)

    def each(
        self, log: Log, function: Callable[..., _Result], *arguments: Any, into: tuple[str, str] | None = None
    ) -> list[_Result]:
        """Returns `function(table, *arguments)` for each file of a log, or for each piece of a large one.

        Args:
            into: A table of `table.db` that the function inserts rows into, and SQL for the key of their partitions.
        """
        db = self._db
        if not isinstance(db, Partitioned):
            opened = self._opened.logs.get(log, [])
            for table in opened:
                table.file = dataclasses.replace(table.file, number=self._number(table.file.path))
            return [function(table, *arguments) for table in opened]
        pieces = _all_pieces(self._paths.get(log, []), db.partition_rows)
        if not pieces:
            return []
        batches = [[(piece, self._number(piece.path)) for piece in batch] for batch in _batches(pieces, db)]
        shared = (self._logs, log, self._openings[log], function, arguments)
        title = f"read the {log.role.replace('_', ' ')}"
        if into:
            results = db.load(title, _read_files, batches, *shared, table=into[0], key=into[1])
        else:
            results = db.run_tasks(title, _read_files, batches, *shared)
        return [result for of_batch in results for result in of_batch]

    def _number(self, path: str) -> int:
        return self._numbers.setdefault(os.path.realpath(path), len(self._numbers))


def _to_survey(paths: list[str]) -> list[str]:
    """A few evenly spaced files, and the largest, since the others may all be empty."""
    if len(paths) <= _SURVEYED_FILES:
        return paths
    lengths = [files.gfile.stat(path).length for path in paths]
    chosen = {step * (len(paths) - 1) // (_SURVEYED_FILES - 1) for step in range(_SURVEYED_FILES)}
    return [paths[index] for index in sorted({*chosen, lengths.index(max(lengths))})]


def _batches(pieces: list[_Piece], db: Partitioned) -> Iterator[list[_Piece]]:
    """Small files share a task, since each task loads the tables to join and writes a block for every partition."""
    batch: list[_Piece] = []
    size = 0.0
    for piece in pieces:
        if batch and size + piece.size > db.partition_rows:
            yield batch
            batch = []
            size = 0
        batch.append(piece)
        size += piece.size
    yield batch


def _survey_files(
    db: sql.Database,
    logs: Logs,
    paths: Mapping[Log, list[str]],
    may_be_empty: Collection[str],
    survey: Callable[..., Any],
    arguments: tuple,
) -> tuple[Any, dict[Log, _Opening]]:
    for path in (path for of_log in paths.values() for path in of_log):
        work.check_visible(path)
    opened: Opened = opening.open_logs(db, logs, paths, may_be_empty)
    openings = {}
    for log, of_log in opened.logs.items():
        optional = tables.optional_columns([table.file for table in of_log])
        # A JSON file may lack a key, or one inside an object, that the survey saw only in a file of another format.
        unjoined = [Table(db, table.file) for table in of_log]
        for name in filter(None, logs.wanted_names()):
            if any(table.find(name) for table in unjoined):
                optional.setdefault("json", {}).setdefault(name, "JSON")
        openings[log] = _Opening(opened.joined[log], optional)
    return survey(opened, *arguments), openings


def _read_files(
    batch: list[tuple[_Piece, int]],
    db: sql.Database,
    logs: Logs,
    log: Log,
    known: _Opening,
    function: Callable[..., _Result],
    arguments: tuple,
) -> list[_Result]:
    joins = [join for join in opening.load_joins(db, logs) if join.key in known.joined] if known.joined else []
    renames = logs.renames() if log.role.startswith(SOURCE) else {}
    results = []
    for piece, number in batch:
        work.check_visible(piece.path)
        try:
            file = readers.open_file(db, piece.path, logs.reading, logs.wanted_names(), piece.rows)
        except NoRows:
            continue
        file = tables.with_omitted_columns(db, dataclasses.replace(file, number=number), known.optional)
        results.append(function(Table(db, file, joins, renames), *arguments))
    return results
