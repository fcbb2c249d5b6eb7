"""One pass over the raw logs, which checks every cell and leaves DuckDB tables of one form for all later steps.

Staged rows have a column for each feature, those of `dataset.outcomes`, and these:

    time     epoch seconds, or null
    source   the number of a source row's source
    untidy   whether an id had to be respelt
    details  a hash of each of some columns that are not declared, which help to tell copies from separate visits
    place    a hash of the row's file and number
"""

import dataclasses
import os
from collections.abc import Collection, Sequence

from cctl_tf.dataset import clocks, opening, outcomes, sources
from cctl_tf.dataset.manifest import Manifest
from cctl_tf.dataset.sources import Sources
from cctl_tf.errors import UserError
from cctl_tf.features.columns import Columns
from cctl_tf.io import cells, sql
from cctl_tf.io.cells import Parsed
from cctl_tf.io.tables import Table
from cctl_tf.settings import Logs
from cctl_tf.spec import DOMAINS, HELD_OUT, SOURCE, TARGET, Task, Thresholds, domain_of, fold_name

_MOST_DETAILS = 8
_PLACE = "hash(start + rowid)"
_CARRIED_START = -(1 << 40)  # Apart from that of any file


@dataclasses.dataclass
class Staged:
    """Staged logs.

    Attributes:
        columns: Each domain's features, yet to be fitted.
        rows: A query for each of "target", "source", and "valid" and "test" if given.
        precision: The seconds that each domain's times are rounded to, in its coarsest file.
        notes: What the user should know about rows that were left out or left unjoined.
        details: The names of the columns behind the staged `details`.
        absent: For a source's number, the columns that other sources have and it lacks.
        rounded_up: For a --source's number, the seconds that were added to times coarser than the target's.
        clock_offsets: The seconds that were added to each source's times, because it keeps another clock.
        thresholds: As in `Manifest`.
    """

    columns: dict[str, Columns]
    sources: Sources
    notes: list[str]
    details: list[str]
    clock_offsets: list[float]
    thresholds: dict[str, Thresholds]
    absent: dict[int, set[str]] = dataclasses.field(default_factory=dict)
    rounded_up: dict[int, float] = dataclasses.field(default_factory=dict)
    rows: dict[str, str] = dataclasses.field(default_factory=dict)
    precision: dict[str, int] = dataclasses.field(default_factory=lambda: dict.fromkeys(DOMAINS, 0))


def spec_of(logs: Logs, role: str) -> str:
    """The files of "source", "target", "valid" or "test", for a message."""
    return " and ".join(logs.source_specs) if role == SOURCE else getattr(logs, role)


def staged_types(task: Task, columns: Columns) -> dict[str, str]:
    others = {"time": "DOUBLE", "source": "INTEGER", "untidy": "BOOLEAN", "details": "UBIGINT[]"}
    return {feature.staged: feature.staged_type for feature in columns.logged} | outcomes.staged_types(task) | others


def stage(db: sql.Database, logs: Logs, learnt: Collection[str] = (), earlier: Manifest | None = None) -> Staged:
    """Stages the logs, but for the `learnt` files. A warm start keeps the sources of the `earlier` data."""
    opened = opening.open_logs(db, logs, learnt, warm=bool(earlier))
    columns = opening.find_columns(opened, logs, earlier.columns if earlier else None)
    found = earlier.source_names if earlier else Sources.find(logs, opened.tables(SOURCE))
    if not found.column and len(found.names) != len(opened.sources):
        raise UserError(f"a warm start needs the earlier run's sources, in order: {', '.join(found.names) or 'none'}")
    offsets = list(earlier.clock_offsets) if earlier and earlier.clock_offsets else [0.0] * len(found.names)
    thresholds = _thresholds(opened, found, logs, earlier.thresholds if earlier else {})
    stager = _Stager(db, logs, Staged(columns, found, opened.notes, _details(opened, logs), offsets, thresholds))
    for role in DOMAINS:
        stager.create(role)
    stager.add(TARGET, opened.target[TARGET])
    for number, tables in enumerate(opened.sources):
        stager.add(SOURCE, tables, number, may_be_empty=bool(earlier))
        if tables and not found.column:
            absent = (one.name for one in columns[SOURCE] if not any(table.find(one.name) for table in tables))
            stager.staged.absent[number] = set(absent)
    for role in filter(opened.target.get, HELD_OUT):
        stager.create(role)
        stager.add(role, opened.target[role])
    if logs.time:
        stager.staged.precision, stager.staged.rounded_up = clocks.align(db, stager.parts, logs)
        for number, offset in enumerate(offsets):
            if offset:
                clocks.delay(db, f"source = {number}", offset)
    if logs.weight and not earlier and not outcomes.is_weighted(opened.tables(SOURCE) + opened.tables(TARGET), logs):
        opened.tables(TARGET)[0].need(logs.weight)
    for domain in DOMAINS:
        for table in opened.tables(domain)[:1]:
            _take_example_types(columns[domain], table)
    return stager.staged


def _thresholds(
    opened: opening.Opened, known: Sources, logs: Logs, earlier: dict[str, Thresholds]
) -> dict[str, Thresholds]:
    """What the `earlier` data found stays, since one night's ratings or counts may all happen to be 0 or 1."""

    def parts(role: str, tables: list[Table], source: int = 0) -> list[tuple[Table, str]]:
        def keep(table: Table) -> str:
            is_own = f"{known.number(table, logs, source)} = {source}" if role == SOURCE else "true"
            return f"{sources.in_domain(table, role, logs)} AND {is_own}"

        return [(table, keep(table)) for table in tables]

    logged = {TARGET: (logs.target, parts(TARGET, opened.target[TARGET]))}
    for number, name in enumerate(known.names):
        if tables := opened.sources[0 if known.column else number]:
            logged[str(number)] = f"the source {name}", parts(SOURCE, tables, number)
    labels, thresholds = logs.task().labels, dict(earlier)
    for key, (where, own) in logged.items():
        if key not in earlier:
            thresholds[key] = outcomes.find_thresholds(own, logs)
            for label, threshold in zip(labels, thresholds[key], strict=True):
                if threshold != logs.label_threshold and own[0][0].find(label):
                    opened.notes.append(f"{label} is all 0 or 1 in {where}, so --label_threshold is not applied to it.")
    for role in filter(opened.target.get, HELD_OUT):
        if (
            thresholds[TARGET][0] is not None
            and outcomes.find_thresholds(parts(role, opened.target[role]), logs)[0] is None
        ):
            opened.target[role][0].need(labels[0])
            raise UserError(
                f"{spec_of(logs, role)}, column {labels[0]!r}: it is all 0 or 1, "
                "while the target has ratings; give both alike"
            )
    return thresholds


def _rows_of(table: str) -> str:
    return f"SELECT * EXCLUDE (start), {_PLACE} AS place FROM {table}"


def add_carried(db: sql.Database, domain: str, query: str) -> str:
    """Stages the rows that an earlier run held out, apart from today's. Returns a query of them."""
    db.run(
        f"INSERT INTO carried_{domain} BY NAME SELECT * EXCLUDE (place, key), {_CARRIED_START} AS start FROM ({query})"
    )
    return _rows_of(f"carried_{domain}")


def delete(db: sql.Database, domain: str, places: str) -> None:
    """Takes the rows whose `place` a query gives out of the staged ones. The others keep their order and places."""
    for table in (f"staged_{domain}", f"carried_{domain}"):
        db.run(f"DELETE FROM {table} WHERE {_PLACE} IN ({places})")


def _take_example_types(columns: Columns, table: Table) -> None:
    """Requests in tf.Example form have the types that the logs had."""
    for place, feature in enumerate(columns):
        if (cell := table.find(feature.name)) and cell.name in table.file.example_types:
            columns.features[place] = dataclasses.replace(feature, example_type=table.file.example_types[cell.name])


def _details(opened: opening.Opened, logs: Logs) -> list[str]:
    """Some undeclared columns that all of the target's files have. Times do their job, and streams skip them."""
    if logs.time or logs.stream:
        return []
    parts = [table for tables in opened.target.values() for table in tables]
    names = [cell.name for cell in parts[0].own if not cell.element and cell.type not in ("blob", "struct", "map")]
    task = logs.task()
    declared = (*(column.name for column in task.columns), *task.labels, task.weight, task.group, logs.domain_column)
    used = set(map(fold_name, declared))
    common = [name for name in names if fold_name(name) not in used and all(table.find(name) for table in parts)]
    return common[:_MOST_DETAILS]


class _Stager:
    """Fills the table `staged_<role>` a file at a time."""

    def __init__(self, db: sql.Database, logs: Logs, staged: Staged) -> None:
        self.db, self.logs, self.task, self.staged = db, logs, logs.task(), staged
        self.parts: list[clocks.Part] = []
        self._file_numbers: dict[str, int] = {}

    def create(self, role: str) -> None:
        types = staged_types(self.task, self.staged.columns[domain_of(role)]) | {"start": "BIGINT"}
        for table in (f"staged_{role}", f"carried_{role}"):
            self.db.run(f"CREATE TABLE {table} ({', '.join(f'{sql.name(n)} {kind}' for n, kind in types.items())})")
        self.staged.rows[role] = _rows_of(f"staged_{role}")

    def add(self, role: str, tables: list[Table], source: int = 0, may_be_empty: bool = False) -> None:
        """Stages the files of one flag. All of them need each column that any has."""
        task, before = self.task, self.db.count(f"FROM staged_{role}")
        needed = [name for name in task.names if any(table.find(name) for table in tables)]
        if role != SOURCE:
            needed += [*task.labels, task.group]
        if role in HELD_OUT or (role == TARGET and not self.logs.valid):
            needed += [task.baseline, *task.slices]
        count, weighted = before, outcomes.is_weighted(tables, self.logs)
        for table in tables:
            number = self._file_numbers.setdefault(os.path.realpath(table.file.path), len(self._file_numbers))
            # Added to a row's number in the staged table, this tells the file and the row's number in that.
            start = (number << 40) - count
            thresholds = self._thresholds(table, role, source)
            columns = outcomes.parse(table, task, self.logs, weighted, needed, thresholds)
            columns["start"] = f"{start}::BIGINT"
            if added := self._insert(table, role, source, columns):
                self.parts.append(clocks.Part(role, table.file.path, f"start = {start}", source))
            count += added
        if tables and count == before and not may_be_empty:
            spec = self.logs.source_specs[source] if role == SOURCE else spec_of(self.logs, role)
            raise UserError(f"{spec}: there are no rows{self._values_found(tables[0], role)}")

    def _thresholds(self, table: Table, role: str, source: int) -> Sequence[float | str | None]:
        """Of each label. Where the sources in one file differ, it is SQL, which gives 1 for labels of 0 or 1."""
        known, thresholds = self.staged.sources, self.staged.thresholds
        if role != SOURCE or not known.column:
            return thresholds[str(source) if role == SOURCE else TARGET]
        merged: list[float | str | None] = []
        for each in zip(*(thresholds[str(number)] for number in range(len(known.names))), strict=True):
            by_source = f"{[1.0 if one is None else one for one in each]}[{known.number(table, self.logs, source)} + 1]"
            merged.append(each[0] if len(set(each)) == 1 else by_source)
        return merged

    def _insert(self, table: Table, role: str, source: int, columns: dict[str, Parsed | str]) -> int:
        logs, staged, keep = self.logs, self.staged, sources.in_domain(table, role, self.logs)
        number = staged.sources.number(table, logs, source) if role == SOURCE else "0"
        features: dict[str, Parsed | str] = {}
        for feature in staged.columns[domain_of(role)].logged:
            if role == SOURCE:
                features[feature.staged] = staged.sources.cells(table, feature, logs, number)
            elif role in HELD_OUT and not feature.served and not table.find(feature.name):
                features[feature.staged] = feature.blank
            else:
                features[feature.staged] = feature.parse(table, logs)
        untidy = [parsed.untidy for parsed in features.values() if isinstance(parsed, Parsed)]
        details = [
            f"hash({cells.tidy(cells.as_text(cell))})" if cell else "NULL" for cell in map(table.find, staged.details)
        ]
        columns = (
            features | columns | {"source": number, "untidy": f"coalesce({' OR '.join([*untidy, 'false'])}, false)"}
        )
        if details:
            columns["details"] = f"[{', '.join(details)}]"
        if logs.time:
            columns["time"] = table.time(logs.time, logs.reading.time_format)
        if role == SOURCE and staged.sources.column:
            keep += f" AND {number} NOT NULL"
        with table.selecting(columns, keep) as query:
            count = int(self.db.row(f"INSERT INTO staged_{role} BY NAME {query}")[0])
            staged.notes += table.unmatched(f"{role} rows", keep)
            if role == SOURCE and (logs.source_values or staged.sources.column):
                staged.notes += sources.left_out(table, keep, logs)
        return count

    def _values_found(self, table: Table, role: str) -> str:
        if not (self.logs.domain_column and (cell := table.find(self.logs.domain_column))):
            return ""
        found = self.db.run(f"SELECT DISTINCT left({cells.as_text(cell)}, 40) {table.rows} ORDER BY 1 LIMIT 8")
        return (
            f" with the {domain_of(role)}'s values in column {cell.name!r}, which has {[value for (value,) in found]}"
        )
