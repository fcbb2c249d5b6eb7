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

from cctl_tf.dataset import clocks, opening, outcomes, sources, thresholds, trackers
from cctl_tf.dataset.manifest import Manifest
from cctl_tf.dataset.sources import Sources
from cctl_tf.errors import UserError
from cctl_tf.features.columns import Columns
from cctl_tf.io import cells, sql
from cctl_tf.io.cells import Parsed
from cctl_tf.io.tables import Table
from cctl_tf.settings import Logs
from cctl_tf.spec import DOMAINS, HELD_OUT, SOURCE, TARGET, Task, Thresholds, domain_of, fold_name

_MOST_DETAILS = 8  # Each costs a hash in every row, and a few are enough to tell rows apart.
_MOST_VALUES_SHOWN = 8  # In a message, which should fit a few lines.
_MOST_CHARACTERS_SHOWN = 40  # Of each of those values.
# A row's `start` plus DuckDB's `rowid` has its file's number in the high bits, and its number in that file in the low.
_ROW_BITS = 40
_CARRIED_START = -(1 << _ROW_BITS)  # Rows that an earlier run held out count as file −1.
_MADE_START = 2 * _CARRIED_START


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
        thresholds, click_rows: As in `Manifest`.
    """

    columns: dict[str, Columns]
    sources: Sources
    notes: list[str]
    details: list[str]
    clock_offsets: list[float]
    thresholds: dict[str, Thresholds]
    absent: dict[int, set[str]] = dataclasses.field(default_factory=dict)
    click_rows: list[str] = dataclasses.field(default_factory=list)
    rounded_up: dict[int, float] = dataclasses.field(default_factory=dict)
    rows: dict[str, str] = dataclasses.field(default_factory=dict)
    precision: dict[str, int] = dataclasses.field(default_factory=lambda: dict.fromkeys(DOMAINS, 0))


def spec_of(logs: Logs, role: str) -> str:
    """Names the files of "source", "target", "valid" or "test", for a message."""
    is_of_sources = role == SOURCE or (role == TARGET and not logs.target)
    return " and ".join(logs.source_specs) if is_of_sources else getattr(logs, role)


def staged_types(task: Task, columns: Columns) -> dict[str, str]:
    """The DuckDB type of each column of a domain's staged rows, except `place`."""
    others = {"time": "DOUBLE", "source": "INTEGER", "untidy": "BOOLEAN", "details": "UBIGINT[]"}
    return {feature.staged: feature.staged_type for feature in columns.logged} | outcomes.staged_types(task) | others


def stage(
    db: sql.Database, logs: Logs, learnt: Collection[str] = (), earlier: Manifest | None = None, is_update: bool = False
) -> Staged:
    """Stages the logs, except for the `learnt` files.

    Args:
        earlier: The data that a warm start or an update goes on from. Its sources keep their numbers.
        is_update: Whether there can be no new column or source, and either domain may have no rows.
    """
    may_be_empty = DOMAINS if is_update else [SOURCE] if earlier else []
    opened = opening.open_logs(db, logs, learnt, may_be_empty)
    if earlier and not earlier.has_target and not opened.sources:  # The first target rows may come alone.
        opened.sources = [[] for _ in range(1 if earlier.source_column else len(earlier.sources))]
    staged = _survey(opened, logs, earlier, is_update)
    stager = _Stager(db, logs, staged)
    for role in DOMAINS:
        stager.create(role)
    stager.add(TARGET, opened.target[TARGET], may_be_empty=is_update)
    for number, tables in enumerate(opened.sources):
        stager.add(SOURCE, tables, number, may_be_empty=bool(earlier))
        if tables and not staged.sources.column:
            names = [feature.name for feature in staged.columns[SOURCE]]
            staged.absent[number] = {name for name in names if not any(table.find(name) for table in tables)}
    for role in HELD_OUT:
        if opened.target.get(role):
            stager.create(role)
            stager.add(role, opened.target[role])
    if not logs.events:
        _label_impressions(db, opened, staged, logs, earlier.click_rows if earlier else [])
    if logs.time:
        staged.precision, staged.rounded_up = clocks.align(db, stager.files, logs)
        for number, offset in enumerate(staged.clock_offsets):
            if offset:
                clocks.delay(db, f"source = {number}", offset)
    if logs.weight and not earlier and not outcomes.is_weighted(opened.tables(SOURCE) + opened.tables(TARGET), logs):
        opened.first.need(logs.weight)  # No file has it, so this raises.
    for domain in DOMAINS:
        if not is_update and (domain == TARGET or opened.tables(domain)):
            _take_example_types(staged.columns[domain], (opened.tables(domain) or [opened.first])[0])
    return staged


def _label_impressions(
    db: sql.Database, opened: opening.Opened, staged: Staged, logs: Logs, known_click_rows: Collection[str]
) -> None:
    """Leaves one row for each impression, or two for counts of them, however the clicks were logged."""
    task = logs.task()
    tables = {domain: [f"staged_{role}" for role in staged.rows if domain_of(role) == domain] for domain in DOMAINS}
    if logs.impressions:
        for table in opened.tables(TARGET) if logs.target else [opened.first]:
            table.need(logs.impressions)
        for name in tables[TARGET] + tables[SOURCE]:
            trackers.split_counts(db, name)
        return
    if logs.weight and logs.label_threshold is not None:
        trackers.refuse_counts_as_ratings(db, f"staged_{TARGET}", logs)

    def joiner(domain: str, rows: str) -> trackers.Joiner:
        return trackers.Joiner(db, logs, task.labels, staged.columns[domain].ids, tables[domain], rows)

    by_log = {TARGET: (joiner(TARGET, "true"), logs.target)}
    for number, name in enumerate(staged.sources.names):
        by_log[str(number)] = joiner(SOURCE, f"source = {number}"), f"the source {name}"
    for key, (log, name) in by_log.items():
        if log.has_click_rows(had_them=key in known_click_rows):
            if logs.stream:
                raise UserError(
                    f"{name}: clicks are rows of their own after their impressions, which --stream cannot join"
                )
            staged.click_rows.append(key)
            staged.notes.append(log.join_click_rows().note(name))

    for domain, click_tables in opened.clicks.items():
        log = joiner(domain, "true")
        if domain == TARGET and logs.source_specs == [logs.target] and SOURCE not in opened.clicks:
            log = dataclasses.replace(log, tables=tables[TARGET] + tables[SOURCE])  # One log holds both domains.
        prefixes = [staged.sources.prefix(number, logs) for number in range(len(staged.sources.names))]
        joined = log.join_click_files(click_tables, prefixes)
        staged.notes.append(joined.note(getattr(logs, f"{domain}_clicks")))


def _survey(opened: opening.Opened, logs: Logs, earlier: Manifest | None, is_update: bool) -> Staged:
    """Finds what must be known before any row is staged: the columns, the sources and the labels' thresholds."""
    if earlier and is_update:
        columns = {domain: Columns(fitted.logged, fitted.id_names) for domain, fitted in earlier.columns.items()}
        known = earlier.source_names
    else:
        columns = opening.find_columns(opened, logs, earlier.columns if earlier else None)
        source_tables = opened.tables(SOURCE)
        known = earlier.source_names.with_new(logs, source_tables) if earlier else Sources.find(logs, source_tables)
    if not known.column and len(known.names) != len(opened.sources):
        raise UserError(f"a warm start needs the earlier run's sources, in order: {', '.join(known.names)}")
    offsets = list(earlier.clock_offsets) if earlier else []
    offsets += [0.0] * (len(known.names) - len(offsets))
    known_thresholds = dict(earlier.thresholds) if earlier else {}
    if earlier and not earlier.has_target:
        del known_thresholds[TARGET]
    label_thresholds = thresholds.find(opened, known, logs, known_thresholds)
    return Staged(columns, known, opened.notes, _details(opened, logs), offsets, label_thresholds)


def _rows_of(table: str) -> str:
    return f"SELECT * EXCLUDE (start), {trackers.PLACE} AS place FROM {table}"


def add_carried(db: sql.Database, domain: str, query: str) -> str:
    """Stages the rows that an earlier run held out, apart from today's. Returns a query of them."""
    db.run(
        f"INSERT INTO carried_{domain} BY NAME SELECT * EXCLUDE (place, key), {_CARRIED_START} AS start FROM ({query})"
    )
    return _rows_of(f"carried_{domain}")


def pair_counts(db: sql.Database, domain: str, columns: Columns) -> None:
    """Gives the clicks and the non-clicks of each stored count one `place` again, as `trackers.split_counts` did."""
    cells = ", ".join([*(feature.staged for feature in columns.logged), "time", "source", "details"])
    for table, start in ((f"carried_{domain}", _CARRIED_START), (f"staged_{domain}", _MADE_START)):
        firsts = f"SELECT rowid AS number, min(rowid) OVER (PARTITION BY {cells}) AS first"
        firsts += f" FROM {table} WHERE start = {start}"
        db.run(f"UPDATE {table} SET start = start + first - number FROM ({firsts}) WHERE rowid = number")


def add_made(db: sql.Database, domain: str, query: str) -> int:
    """Stages rows that are in no file. Returns their number."""
    rows = f"SELECT * EXCLUDE (place), {_MADE_START} AS start FROM ({query})"
    return int(db.row(f"INSERT INTO staged_{domain} BY NAME {rows}")[0])


def promote_carried(db: sql.Database, domain: str) -> int:
    """Makes the rows that `add_carried` has staged count as today's. Returns their number."""
    count = add_made(db, domain, _rows_of(f"carried_{domain}"))
    db.run(f"CREATE OR REPLACE TABLE carried_{domain} AS FROM carried_{domain} LIMIT 0")
    return count


def delete(db: sql.Database, domain: str, places: str) -> None:
    """Takes the rows whose `place` a query gives out of the staged ones. The others keep their order and places."""
    for table in (f"staged_{domain}", f"carried_{domain}"):
        db.run(f"DELETE FROM {table} WHERE {trackers.PLACE} IN ({places})")


def _take_example_types(columns: Columns, table: Table) -> None:
    """Gives each feature the tf.Example type that it has in a file, so that requests can be written as the logs are."""
    for index, feature in enumerate(columns):
        cell = table.find(feature.name)
        if cell and cell.name in table.file.example_types:
            columns.features[index] = dataclasses.replace(feature, example_type=table.file.example_types[cell.name])


def _details(opened: opening.Opened, logs: Logs) -> list[str]:
    """Chooses a few undeclared columns that all of the target's files have, to help tell its rows apart.

    There are none with --time, as times tell rows apart already, or with --stream, which reads only declared columns.
    """
    if logs.time or logs.stream or not opened.target[TARGET]:
        return []
    tables = [table for of_role in opened.target.values() for table in of_role]
    scalars = [cell.name for cell in tables[0].own if not cell.element and cell.type not in ("blob", "struct", "map")]
    task = logs.task()
    declared = (*(column.name for column in task.columns), *task.labels, task.weight, task.group, logs.domain_column)
    used = set(map(fold_name, declared))
    common = [name for name in scalars if fold_name(name) not in used and all(table.find(name) for table in tables)]
    return common[:_MOST_DETAILS]


class _Stager:
    """Fills the table `staged_<role>` a file at a time. `files` lists those that have added rows."""

    def __init__(self, db: sql.Database, logs: Logs, staged: Staged) -> None:
        self.db = db
        self.logs = logs
        self.task = logs.task()
        self.staged = staged
        self.files: list[clocks.StagedFile] = []
        self._file_numbers: dict[str, int] = {}

    def create(self, role: str) -> None:
        """Creates the empty tables of today's rows and of those that an earlier run held out."""
        types = staged_types(self.task, self.staged.columns[domain_of(role)]) | {"start": "BIGINT"}
        definitions = ", ".join(f"{sql.name(name)} {dtype}" for name, dtype in types.items())
        for table in (f"staged_{role}", f"carried_{role}"):
            self.db.run(f"CREATE TABLE {table} ({definitions})")
        self.staged.rows[role] = _rows_of(f"staged_{role}")

    def add(self, role: str, tables: list[Table], source: int = 0, may_be_empty: bool = False) -> None:
        """Stages the files of one flag. Each of them must have every column that any of them has."""
        task = self.task
        needed = [name for name in task.names if any(table.find(name) for table in tables)]
        if role != SOURCE:
            needed += [*task.labels, task.group]
        if role in HELD_OUT or (role == TARGET and not self.logs.valid):
            needed += [task.baseline, *task.slices]
        weighted = outcomes.is_weighted(tables, self.logs)
        rows_before = self.db.count(f"FROM staged_{role}")
        rows = rows_before
        for table in tables:
            file_number = self._file_numbers.setdefault(os.path.realpath(table.file.path), len(self._file_numbers))
            start = (file_number << _ROW_BITS) - rows
            label_thresholds = self._thresholds(table, role, source)
            columns = outcomes.parse(table, task, self.logs, weighted, needed, label_thresholds, self._unlabelled(role))
            columns["start"] = f"{start}::BIGINT"
            added = self._insert(table, role, source, columns)
            if added:
                self.files.append(clocks.StagedFile(role, table.file.path, f"start = {start}", source))
            rows += added
        if tables and rows == rows_before and not may_be_empty:
            spec = self.logs.source_specs[source] if role == SOURCE else spec_of(self.logs, role)
            raise UserError(f"{spec}: there are no rows{self._domain_hint(tables[0], role)}")

    def _unlabelled(self, role: str) -> bool | None:
        """The label of the rows of a file that has none: events are clicks, and impressions wait for theirs."""
        logs = self.logs
        if logs.events or (role == SOURCE and logs.source_events):
            return True
        is_in_targets_log = role != SOURCE or logs.source_specs == [logs.target]
        has_clicks = (is_in_targets_log and logs.target_clicks) or (role == SOURCE and logs.source_clicks)
        return False if has_clicks else None

    def _thresholds(self, table: Table, role: str, source: int) -> Sequence[float | str | None]:
        """Each label's threshold in one file."""
        known = self.staged.sources
        by_log = self.staged.thresholds
        if role != SOURCE:
            return by_log[TARGET]
        if not known.column:
            return by_log[str(source)]
        of_sources = [by_log[str(number)] for number in range(len(known.names))]
        return thresholds.by_row(of_sources, known.number(table, self.logs, source))

    def _features(self, table: Table, role: str, source_number: str) -> dict[str, Parsed | str]:
        """SQL for each feature's staged cells. Held-out rows need not have the features that are not served."""
        features: dict[str, Parsed | str] = {}
        for feature in self.staged.columns[domain_of(role)].logged:
            if role == SOURCE:
                features[feature.staged] = self.staged.sources.cells(table, feature, self.logs, source_number)
            elif role in HELD_OUT and not feature.served and not table.find(feature.name):
                features[feature.staged] = feature.blank
            else:
                features[feature.staged] = feature.parse(table, self.logs)
        return features

    def _insert(self, table: Table, role: str, source: int, other_columns: dict[str, Parsed | str]) -> int:
        """Stages those of a file's rows that are in the domain of `role`, and returns their number."""
        logs = self.logs
        staged = self.staged
        keep = sources.in_domain(table, role, logs)
        source_number = staged.sources.number(table, logs, source) if role == SOURCE else "0"
        features = self._features(table, role, source_number)
        untidy = [parsed.untidy for parsed in features.values() if isinstance(parsed, Parsed)]
        columns = features | other_columns
        columns["source"] = source_number
        columns["untidy"] = f"coalesce({' OR '.join([*untidy, 'false'])}, false)"
        if staged.details:
            detail_cells = [table.find(name) for name in staged.details]
            hashes = [f"hash({cells.tidy(cells.as_text(cell))})" if cell else "NULL" for cell in detail_cells]
            columns["details"] = f"[{', '.join(hashes)}]"
        if logs.time:
            columns["time"] = table.time(logs.time, logs.reading.time_format)
        if role == SOURCE and staged.sources.column:
            keep += f" AND {source_number} NOT NULL"
        with table.selecting(columns, keep) as query:
            count = int(self.db.row(f"INSERT INTO staged_{role} BY NAME {query}")[0])
            staged.notes += table.unmatched(f"{role} rows", keep)
            if role == SOURCE and (logs.source_values or staged.sources.column):
                staged.notes += sources.left_out(table, keep, logs)
        return count

    def _domain_hint(self, table: Table, role: str) -> str:
        """The end of the message about a file with no rows, which shows what its --domain_column holds."""
        cell = table.find(self.logs.domain_column) if self.logs.domain_column else None
        if not cell:
            return ""
        shown = f"left({cells.as_text(cell)}, {_MOST_CHARACTERS_SHOWN})"
        rows = self.db.run(f"SELECT DISTINCT {shown} {table.rows} ORDER BY 1 LIMIT {_MOST_VALUES_SHOWN}")
        values = [value for (value,) in rows]
        return f" with the {domain_of(role)}'s values in column {cell.name!r}, which has {values}"
