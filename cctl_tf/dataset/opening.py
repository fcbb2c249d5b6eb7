"""Opening every file of a run, and finding which columns each domain has."""

import contextlib
import dataclasses
from collections.abc import Collection, Mapping
from typing import NamedTuple

from cctl_tf.errors import NoRows, UserError
from cctl_tf.features import columns
from cctl_tf.features.columns import Columns
from cctl_tf.io import readers, sql, tables
from cctl_tf.io.tables import Table
from cctl_tf.settings import Logs
from cctl_tf.spec import DOMAINS, HELD_OUT, SOURCE, TARGET, Task, fold_name

NO_FILES = "\0"  # In place of a path, for a log of which an update has no rows


class Log(NamedTuple):
    """The files of one flag.

    Attributes:
        role: "target", "valid", "test", "source", "target_clicks" or "source_clicks".
        source: The number of a --source.
    """

    role: str
    source: int = 0


@dataclasses.dataclass
class Opened:
    """A run's files.

    Attributes:
        joined: For each log, the keys of the user and item tables that are joined to it.
    """

    logs: dict[Log, list[Table]] = dataclasses.field(default_factory=dict)
    joined: dict[Log, list[str]] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def sources(self) -> list[list[Table]]:
        """The tables of each --source."""
        return [of_log for log, of_log in self.logs.items() if log.role == SOURCE]

    def tables(self, role: str) -> list[Table]:
        return [table for log, of_log in self.logs.items() if log.role == role for table in of_log]

    @property
    def first(self) -> Table:
        """The file to name where none has a column."""
        return (self.tables(TARGET) or self.tables(SOURCE))[0]


def new_files(spec: str, learnt: Collection[str], may_be_absent: bool) -> list[str]:
    """Returns the files that `spec` names, except for those that were `learnt`."""
    if spec == NO_FILES:
        return []
    if not may_be_absent:
        return [path for path in readers.expand(spec) if path not in learnt]
    paths = []
    for pattern in readers.patterns(spec):
        with contextlib.suppress(NoRows):
            paths += readers.expand(pattern)
    return [path for path in dict.fromkeys(paths) if path not in learnt]


def list_logs(logs: Logs, learnt: Collection[str], may_be_empty: Collection[str]) -> dict[Log, list[str]]:
    """The paths of each log, but for the `learnt` ones. Some domains `may_be_empty`."""
    specs = {Log(role): getattr(logs, role) for role in (TARGET, *HELD_OUT) if getattr(logs, role)}
    specs |= {Log(SOURCE, number): spec for number, spec in enumerate(logs.source_specs)}
    paths: dict[Log, list[str]] = {Log(TARGET): []}
    for log, spec in specs.items():
        paths[log] = new_files(spec, learnt, may_be_absent=log.role in may_be_empty)
        if not paths[log] and log.role not in may_be_empty:
            raise UserError(f"{spec}: the earlier run has already learnt these same files; a warm start needs new ones")
    for role in map(clicks_of, DOMAINS):
        if spec := getattr(logs, role):
            paths[Log(role)] = new_files(spec, (), may_be_absent=bool(may_be_empty))
    return paths


def clicks_of(domain: str) -> str:
    """The role, and the flag, of a domain's clicks where they are logged apart."""
    return f"{domain}_clicks"


def load_joins(db: sql.Database, logs: Logs) -> list[tables.Join]:
    return tables.load_joins(db, logs.reading, columns.id_columns(logs.task().columns), logs.wanted_names())


def open_logs(db: sql.Database, logs: Logs, paths: Mapping[Log, list[str]], may_be_empty: Collection[str]) -> Opened:
    """Opens the files that `list_logs` gave, and joins the user and item tables."""
    joins = load_joins(db, logs)
    opened = Opened()
    for log, of_log in paths.items():
        has_clicks = log.role in map(clicks_of, DOMAINS)
        optional = bool(may_be_empty) if has_clicks else log.role in may_be_empty
        log_files = tables.open_all(db, of_log, logs.reading, logs.wanted_names(), optional)
        renames = logs.renames() if log.role.startswith(SOURCE) else {}
        own_joins = [] if has_clicks else list(joins)
        if log.role == SOURCE and log_files and logs.source_specs[log.source] != logs.target:
            unjoined = [Table(db, file, (), renames) for file in log_files]
            for join in joins:
                if _collides(join.key, opened.tables(TARGET), unjoined, logs.task()):
                    own_joins.remove(join)
                    opened.notes.append(
                        f"The table on {join.key} was joined to the target alone, as the source has the same ids and "
                        f"they are not --shared. If they mean the same thing in both, add {join.key} to --shared."
                    )
        opened.logs[log] = [Table(db, file, own_joins, renames) for file in log_files]
        opened.joined[log] = [join.key for join in own_joins]
    return opened


def _collides(key: str, target: list[Table], source: list[Table], task: Task) -> bool:
    """Whether two logs have ids in common that mean different things, so that one table cannot describe both."""
    if not (target and source) or any(column.shared and column.name == key for column in task.columns):
        return False
    target_ids = " UNION ALL ".join(table.keys(key) for table in target)
    source_ids = " UNION ALL ".join(table.keys(key) for table in source)
    with sql.blaming(f"{source[0].file.path} or {target[0].file.path}"):
        return bool(target[0].db.run(f"FROM (({target_ids}) INTERSECT ({source_ids})) ids(id) WHERE id <> '' LIMIT 1"))


def find_columns(opened: Opened, logs: Logs, earlier: dict[str, Columns] | None) -> dict[str, Columns]:
    """Gives each domain the declared columns that any of its files has.

    If a source has no rows in a warm start, the sources also keep their `earlier` columns.
    """
    task = logs.task()
    by_domain = {}
    for domain in DOMAINS:
        features = []
        for name, feature in columns.declare(task, domain).items():
            before = earlier[domain].get(name) if earlier else None
            files_of_domain = opened.tables(domain)
            if not logs.target and (domain == SOURCE or fold_name(name) != fold_name(logs.source_column)):
                files_of_domain = opened.tables(SOURCE)
            table = next((table for table in files_of_domain if table.find(name)), None)
            if table:
                features.append(feature.survey(table, logs))
            elif before and domain == SOURCE and not all(opened.sources):
                features.append(before)
        names = {feature.name for feature in features}
        id_names = columns.id_columns(column for column in task.columns if column.name in names)
        by_domain[domain] = Columns(features, id_names)
    _check_columns(opened, task, by_domain)
    return by_domain


def _check_columns(opened: Opened, task: Task, by_domain: dict[str, Columns]) -> None:
    """Refuses a column that neither domain has, a shared one that either lacks, and a log with no served column.

    `Table.need` raises the error, which names the file and the nearest column that it has.
    """
    for column in task.columns:
        lacking = [domain for domain in DOMAINS if not by_domain[domain].get(column.name)]
        if len(lacking) == len(DOMAINS):
            opened.first.need(column.name)
        if lacking and column.shared and opened.tables(lacking[0]):
            hint = " (a shared column must be in both domains; see --source_names)"
            opened.tables(lacking[0])[0].need(column.name, hint)
    served = [column.name for column in task.columns if column.served]
    for log in (opened.tables(TARGET), *opened.sources):
        if log and not any(table.find(name) for table in log for name in served):
            log[0].need(task.columns[0].name)
