"""Opening every file of a run, and finding which columns each domain has."""

import contextlib
import dataclasses
import math
from collections.abc import Collection

from cctl_tf import files
from cctl_tf.errors import NoRows, UserError
from cctl_tf.features import columns
from cctl_tf.features.columns import Columns
from cctl_tf.io import readers, sql, tables
from cctl_tf.io.tables import Table
from cctl_tf.settings import Logs
from cctl_tf.spec import DOMAINS, HELD_OUT, SOURCE, TARGET, Task, fold_name

NO_FILES = "\0"  # In place of a path, for a log of which an update has no rows
STREAM_SAMPLE_ROWS = 2**17  # The rows of a stream that are staged: enough to fit features to, and read in seconds.
_STREAM_SAMPLE_FILES = 8  # They come from this many files, so that one odd file does not decide.


@dataclasses.dataclass
class Opened:
    """A run's files.

    Attributes:
        target: The tables of "target", and of "valid" and "test" if they are given.
        sources: Those of each --source.
        clicks: Those of each domain's clicks, where they are logged apart.
    """

    target: dict[str, list[Table]]
    sources: list[list[Table]]
    notes: list[str]
    clicks: dict[str, list[Table]] = dataclasses.field(default_factory=dict)

    def tables(self, domain: str) -> list[Table]:
        return self.target[TARGET] if domain == TARGET else [table for parts in self.sources for table in parts]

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


def open_logs(db: sql.Database, logs: Logs, learnt: Collection[str], may_be_empty: Collection[str]) -> Opened:
    """Opens all files but the `learnt` ones, and joins the user and item tables. Some domains `may_be_empty`."""
    task = logs.task()
    wanted = logs.wanted_names()
    joins = tables.load_joins(db, logs.reading, columns.id_columns(task.columns), wanted)

    def read(spec: str, role: str) -> list[readers.File]:
        optional = role in may_be_empty
        paths = new_files(spec, learnt, optional)
        if not paths and not optional:
            raise UserError(f"{spec}: the earlier run has already learnt these same files; a warm start needs new ones")
        limit = None
        if logs.stream and role in DOMAINS and paths:
            paths = stream_sample(paths, logs)
            limit = STREAM_SAMPLE_ROWS // len(paths)
        return tables.open_all(db, paths, logs.reading, wanted, limit, optional)

    roles = [role for role in (TARGET, *HELD_OUT) if getattr(logs, role)]
    target = {role: [Table(db, file, joins) for file in read(getattr(logs, role), role)] for role in roles}
    target.setdefault(TARGET, [])
    opened = Opened(target, [], [])
    for domain, renames in ((TARGET, {}), (SOURCE, logs.renames())):
        if spec := getattr(logs, f"{domain}_clicks"):
            optional = bool(may_be_empty)
            click_files = tables.open_all(db, new_files(spec, (), optional), logs.reading, wanted, None, optional)
            opened.clicks[domain] = [Table(db, file, (), renames) for file in click_files]
    for spec in logs.source_specs:
        source_files = read(spec, SOURCE)
        unjoined = [Table(db, file, (), logs.renames()) for file in source_files]
        source_joins = []
        for join in joins:
            if spec != logs.target and _collides(join.key, target[TARGET], unjoined, task):
                opened.notes.append(
                    f"The table on {join.key} was joined to the target alone, as the source has the same ids and they "
                    f"are not --shared. If they mean the same thing in both, add {join.key} to --shared."
                )
            else:
                source_joins.append(join)
        opened.sources.append([Table(db, file, source_joins, logs.renames()) for file in source_files])
    return opened


def stream_sample(paths: list[str], logs: Logs) -> list[str]:
    """Returns a few of a stream's files, evenly spaced among those that are not empty. All must be TFRecords."""
    for path in paths:
        if readers.format_of(path, logs.reading) != "tfrecord":
            raise UserError(f"{path}: --stream reads only TFRecords; if this is one, give --format=tfrecord")
    paths = [path for path in paths if files.gfile.stat(path).length] or paths
    stride = math.ceil(len(paths) / _STREAM_SAMPLE_FILES)
    return paths[::stride]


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
