"""One pass over the raw logs, which checks every cell and leaves DuckDB tables of one form for all later steps.

Staged rows have a column for each feature, those of `dataset.outcomes`, and these:

    time     epoch seconds, or null
    source   the number of a source row's source
    untidy   whether an id had to be respelt
    details  a hash of each of some columns that are not declared, which help to tell copies from separate visits
    number   its file's number in the high bits, and its number among that file's staged rows in the low
    place    a hash of that
"""

import dataclasses
from collections.abc import Collection
from typing import NamedTuple

from cctl_tf.dataset import clocks, inserting, opening, outcomes, partitions, sources, thresholds, trackers
from cctl_tf.dataset.inserting import ROW_BITS, Inserter
from cctl_tf.dataset.log_files import LogFiles
from cctl_tf.dataset.manifest import Manifest
from cctl_tf.dataset.opening import Log
from cctl_tf.dataset.sources import Sources
from cctl_tf.errors import Tally, UserError
from cctl_tf.features.columns import Columns
from cctl_tf.io import sql
from cctl_tf.io.tables import Table
from cctl_tf.settings import Logs, Preparation
from cctl_tf.spec import DOMAINS, HELD_OUT, SOURCE, TARGET, Task, Thresholds, domain_of, fold_name

_MOST_DETAILS = 8  # Each costs a hash in every row, and a few are enough to tell rows apart.
_PARTITION_SHIFT = 46  # Rows that are in no file are numbered as files −1 to −63, and each partition has its own.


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
        clock_offsets: The seconds that were added to each source's times, because it keeps another clock.
        user_buckets: For each domain, as `partitions.user_buckets`.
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
    user_buckets: dict[str, int | None] = dataclasses.field(default_factory=dict)
    rows: dict[str, str] = dataclasses.field(default_factory=dict)
    precision: dict[str, int] = dataclasses.field(default_factory=lambda: dict.fromkeys(DOMAINS, 0))
    _made_files: int = 0

    def new_numbers(self) -> str:
        """SQL for a `number` of each row of a query, which no other row has."""
        self._made_files += 1
        start = f"{-self._made_files << ROW_BITS} - ({sql.THIS_PARTITION} << {_PARTITION_SHIFT})"
        return f"{start} + row_number() OVER () - 1"


class _Survey(NamedTuple):
    """What the files show before any row is staged.

    Attributes:
        found: For each log that has a file with any content, those of the declared names that some file has.
    """

    columns: dict[str, Columns]
    details: list[str]
    found: dict[Log, set[str]]
    notes: list[str]


def spec_of(logs: Logs, role: str) -> str:
    """Names the files of "source", "target", "valid" or "test", for a message."""
    is_of_sources = role == SOURCE or (role == TARGET and not logs.target)
    return " and ".join(logs.source_specs) if is_of_sources else getattr(logs, role)


def staged_types(task: Task, columns: Columns) -> dict[str, str]:
    """The DuckDB type of each column of a domain's staged rows, except `place`."""
    others = {"time": "DOUBLE", "source": "INTEGER", "untidy": "BOOLEAN", "details": "UBIGINT[]"}
    return {feature.staged: feature.staged_type for feature in columns.logged} | outcomes.staged_types(task) | others


def list_files(
    logs: Logs, learnt: Collection[str], earlier: Manifest | None, is_update: bool = False
) -> dict[Log, list[str]]:
    """The files that `stage` reads."""
    paths = opening.list_logs(logs, learnt, _may_be_empty(earlier, is_update))
    if earlier and not earlier.has_target and not logs.source_specs:  # The first target rows may come alone.
        paths |= {Log(SOURCE, number): [] for number in range(1 if earlier.source_column else len(earlier.sources))}
    return paths


def _may_be_empty(earlier: Manifest | None, is_update: bool) -> Collection[str]:
    return DOMAINS if is_update else [SOURCE] if earlier else []


def stage(
    db: sql.Database,
    logs: Logs,
    learnt: Collection[str] = (),
    earlier: Manifest | None = None,
    is_update: bool = False,
    hash_buckets: int = Preparation.hash_buckets,
) -> Staged:
    """Stages the logs, except for the `learnt` files.

    Args:
        earlier: The data that a warm start or an update goes on from. Its sources keep their numbers.
        is_update: Whether there can be no new column or source, and either domain may have no rows.
        hash_buckets: Those that a hashed user id will get, unless the earlier data has settled that.
    """
    paths = list_files(logs, learnt, earlier, is_update)
    may_be_empty = _may_be_empty(earlier, is_update)
    files = LogFiles(db, logs, paths, may_be_empty, _survey, logs, earlier, is_update)
    survey: _Survey = files.survey
    source_logs = [log for log in paths if log.role == SOURCE]
    staged = _start(files, source_logs, logs, earlier, is_update)
    for domain, columns in staged.columns.items():
        staged.user_buckets[domain] = partitions.user_buckets(columns, earlier, hash_buckets)

    held_out = [Log(role) for role in HELD_OUT if Log(role) in survey.found]
    for role in (*DOMAINS, *(log.role for log in held_out)):
        _create_tables(db, staged, logs.task(), role)
    file_clocks = []
    for log in (Log(TARGET), *source_logs, *held_out):
        if paths[log]:
            file_clocks += _insert_log(files, log, staged, logs, may_be_empty=log.role in may_be_empty)
        if log in survey.found and log.role == SOURCE and not staged.sources.column:
            staged.absent[log.source] = {feature.name for feature in staged.columns[SOURCE]} - survey.found[log]
    if not logs.events:
        _label_impressions(db, files, staged, logs, earlier.click_rows if earlier else [])
    if logs.time:
        staged.precision = clocks.align(db, file_clocks, logs)
        clocks.delay(db, {f"source = {number}": offset for number, offset in enumerate(staged.clock_offsets) if offset})
    return staged


def _create_tables(db: sql.Database, staged: Staged, task: Task, role: str) -> None:
    """Creates the empty tables of today's rows and of those that an earlier run held out."""
    types = staged_types(task, staged.columns[domain_of(role)]) | {"number": "BIGINT"}
    no_rows = ", ".join(f"NULL::{dtype} AS {sql.name(name)}" for name, dtype in types.items())
    for table in (f"staged_{role}", f"carried_{role}"):
        db.broadcast(table, f"SELECT {no_rows} LIMIT 0")
    staged.rows[role] = _rows_of(f"staged_{role}")


def _insert_log(files: LogFiles, log: Log, staged: Staged, logs: Logs, may_be_empty: bool) -> list[clocks.Clock]:
    """Stages the files of one flag, each of which must have every column that any of them has. Returns their clocks."""
    domain = domain_of(log.role)
    columns = staged.columns[domain]
    found = files.survey.found.get(log, set())
    inserter = Inserter(logs, log, columns, staged.sources, staged.thresholds, staged.details, found)
    key = partitions.key_of(domain, columns, staged.sources, logs, trackers.PLACE, staged.user_buckets.get(domain))
    inserted = files.each(log, inserter.insert, into=(f"staged_{log.role}", key))
    tally = Tally()
    by_path: dict[str, clocks.Clock] = {}
    for part in inserted:
        tally.update(part.tally)
        if part.clock:
            by_path.setdefault(part.clock.path, part.clock)
    staged.notes += tally.notes()
    if not may_be_empty and not any(part.rows for part in inserted):
        spec = logs.source_specs[log.source] if log.role == SOURCE else spec_of(logs, log.role)
        hints = files.each(log, inserting.domain_hint, domain, logs) if logs.domain_column else [""]
        raise UserError(f"{spec}: there are no rows{hints[0]}")
    return list(by_path.values())


def _label_impressions(
    db: sql.Database, files: LogFiles, staged: Staged, logs: Logs, known_click_rows: Collection[str]
) -> None:
    """Leaves one row for each impression, or two for counts of them, however the clicks were logged."""
    task = logs.task()
    tables = {domain: [f"staged_{role}" for role in staged.rows if domain_of(role) == domain] for domain in DOMAINS}
    if logs.impressions:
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
            staged.click_rows.append(key)
            staged.notes.append(log.join_click_rows().note(name))

    for domain in DOMAINS:
        role = opening.clicks_of(domain)
        if not getattr(logs, role):
            continue
        log = joiner(domain, "true")
        if domain == TARGET and logs.source_specs == [logs.target] and not logs.source_clicks:
            log = dataclasses.replace(log, tables=tables[TARGET] + tables[SOURCE])  # One log holds both domains.
        prefixes = [staged.sources.prefix(number, logs) for number in range(len(staged.sources.names))]
        files.each(Log(role), log.click_reader(), into=(trackers.CLICKS, "key"))
        staged.notes.append(log.mark(prefixes).note(getattr(logs, role)))


def _survey(opened: opening.Opened, logs: Logs, earlier: Manifest | None, is_update: bool) -> _Survey:
    """Finds each domain's columns, and refuses logs that lack one that a flag names."""
    if earlier and is_update:
        columns = {domain: Columns(fitted.logged, fitted.id_names) for domain, fitted in earlier.columns.items()}
    else:
        columns = opening.find_columns(opened, logs, earlier.columns if earlier else None)
        for domain in DOMAINS:
            if domain == TARGET or opened.tables(domain):
                _take_example_types(columns[domain], (opened.tables(domain) or [opened.first])[0])
    task = logs.task()
    names = [name for name in (*task.names, *task.labels, logs.weight) if name]
    found = {
        log: {name for name in names if any(table.find(name) for table in tables)}
        for log, tables in opened.logs.items()
        if tables
    }
    is_weighted = any(logs.weight in of_log for log, of_log in found.items() if log.role in DOMAINS)
    if logs.weight and not earlier and not is_weighted:
        opened.first.need(logs.weight)  # No file has it, so this raises.
    if logs.impressions:
        for table in opened.tables(TARGET) if logs.target else [opened.first]:
            table.need(logs.impressions)
    return _Survey(columns, _details(opened, logs), found, opened.notes)


def _start(files: LogFiles, source_logs: list[Log], logs: Logs, earlier: Manifest | None, is_update: bool) -> Staged:
    """Adds to the survey what takes a look at every file: the sources, and the labels' thresholds."""
    survey: _Survey = files.survey
    column = earlier.source_column if earlier else sources.naming_column(logs)
    names = []
    if column and not is_update:
        names = sources.distinct_names(files.each(Log(SOURCE), sources.names_in, column, logs))
    if earlier:
        known = earlier.source_names if is_update else earlier.source_names.with_new(logs, names)
    else:
        known = Sources.find(logs, names)
    if not known.column and len(known.names) != len(source_logs):
        raise UserError(f"a warm start needs the earlier run's sources, in order: {', '.join(known.names)}")
    offsets = list(earlier.clock_offsets) if earlier else []
    offsets += [0.0] * (len(known.names) - len(offsets))
    known_thresholds = dict(earlier.thresholds) if earlier else {}
    if earlier and not earlier.has_target:
        del known_thresholds[TARGET]
    label_thresholds = thresholds.find(files, survey.found, known, logs, known_thresholds, survey.notes)
    return Staged(survey.columns, known, survey.notes, survey.details, offsets, label_thresholds)


def _rows_of(table: str) -> str:
    return f"SELECT *, {trackers.PLACE} AS place FROM {table}"


def add_carried(db: sql.Database, staged: Staged, domain: str, query: str) -> str:
    """Stages the rows that an earlier run held out, apart from today's. Returns a query of them."""
    numbered = f"SELECT * EXCLUDE (place, key, number), {staged.new_numbers()} AS number FROM ({query})"
    db.insert(f"carried_{domain}", numbered)
    return _rows_of(f"carried_{domain}")


def pair_counts(db: sql.Database, domain: str, columns: Columns) -> None:
    """Gives the clicks and the non-clicks of each stored count one `place` again, as `trackers.split_counts` did."""
    cells = ", ".join([*(feature.staged for feature in columns.logged), "time", "source", "details"])
    for table in (f"carried_{domain}", f"staged_{domain}"):
        firsts = f"SELECT rowid AS id, min(number) OVER (PARTITION BY {cells}) AS first FROM {table} WHERE number < 0"
        db.change(table, f"UPDATE {table} SET number = first FROM ({firsts}) WHERE rowid = id")


def add_made(db: sql.Database, staged: Staged, domain: str, query: str) -> int:
    """Stages rows that are in no file. Returns their number."""
    numbered = f"SELECT * EXCLUDE (place, number), {staged.new_numbers()} AS number FROM ({query})"
    return db.insert(f"staged_{domain}", numbered)


def promote_carried(db: sql.Database, staged: Staged, domain: str) -> int:
    """Makes the rows that `add_carried` has staged count as today's. Returns their number."""
    count = add_made(db, staged, domain, _rows_of(f"carried_{domain}"))
    db.create(f"carried_{domain}", f"FROM carried_{domain} LIMIT 0")
    return count


def delete(db: sql.Database, domain: str, places: str) -> None:
    """Takes the rows whose `place` a query gives out of the staged ones. The others keep their order and places."""
    for table in (f"staged_{domain}", f"carried_{domain}"):
        db.change(table, f"DELETE FROM {table} WHERE {trackers.PLACE} IN ({places})")


def _take_example_types(columns: Columns, table: Table) -> None:
    """Gives each feature the tf.Example type that it has in a file, so that requests can be written as the logs are."""
    for index, feature in enumerate(columns):
        cell = table.find(feature.name)
        if cell and cell.name in table.file.example_types:
            columns.features[index] = dataclasses.replace(feature, example_type=table.file.example_types[cell.name])


def _details(opened: opening.Opened, logs: Logs) -> list[str]:
    """Chooses a few undeclared columns that all of the target's files have, to help tell its rows apart.

    There are none with --time, as times tell rows apart already.
    """
    if logs.time or not opened.tables(TARGET):
        return []
    tables = [table for role in (TARGET, *HELD_OUT) for table in opened.tables(role)]
    scalars = [cell.name for cell in tables[0].own if not cell.element and cell.type not in ("blob", "struct", "map")]
    task = logs.task()
    declared = (*(column.name for column in task.columns), *task.labels, task.weight, task.group, logs.domain_column)
    used = set(map(fold_name, declared))
    common = [name for name in scalars if fold_name(name) not in used and all(table.find(name) for table in tables)]
    return common[:_MOST_DETAILS]
