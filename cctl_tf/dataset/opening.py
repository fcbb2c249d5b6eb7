"""Opening every file of a run, and finding which columns each domain has."""

import dataclasses
from collections.abc import Collection

from cctl_tf import files
from cctl_tf.errors import NoRows, UserError
from cctl_tf.features import columns
from cctl_tf.features.columns import Columns
from cctl_tf.io import readers, sql, tables
from cctl_tf.io.tables import Table
from cctl_tf.settings import Logs
from cctl_tf.spec import DOMAINS, HELD_OUT, SOURCE, TARGET, Task

STREAM_SAMPLE_ROWS = 2**17
_STREAM_SAMPLE_FILES = 8


@dataclasses.dataclass
class Opened:
    """A run's files.

    Attributes:
        target: The tables of "target", and of "valid" and "test" if they are given.
        sources: Those of each --source.
    """

    target: dict[str, list[Table]]
    sources: list[list[Table]]
    notes: list[str]

    def tables(self, domain: str) -> list[Table]:
        return self.target[TARGET] if domain == TARGET else [table for parts in self.sources for table in parts]


def new_files(spec: str, learnt: Collection[str], may_be_absent: bool) -> list[str]:
    try:
        return [path for path in readers.expand(spec) if path not in learnt]
    except NoRows:
        if may_be_absent:
            return []
        raise


def open_logs(db: sql.Database, logs: Logs, learnt: Collection[str], warm: bool) -> Opened:
    """Skips the `learnt` files. In a `warm` start, a source may have no rows."""
    task = logs.task()
    wanted = logs.wanted_names()
    joins = tables.load_joins(db, logs.reading, columns.id_columns(task.columns), wanted)

    def read(spec: str, role: str) -> list[readers.File]:
        optional = warm and role == SOURCE
        if not (paths := new_files(spec, learnt, optional)) and not optional:
            raise UserError(f"{spec}: the earlier run has already learnt these same files; a warm start needs new ones")
        limit = None
        if logs.stream and role in DOMAINS and paths:
            paths = stream_sample(paths, logs)
            limit = STREAM_SAMPLE_ROWS // len(paths)
        return tables.open_all(db, paths, logs.reading, wanted, limit, optional)

    roles = [role for role in (TARGET, *HELD_OUT) if getattr(logs, role)]
    target = {role: [Table(db, file, joins) for file in read(getattr(logs, role), role)] for role in roles}
    opened = Opened(target, [], [])
    for spec in logs.source_specs:
        found = read(spec, SOURCE)
        bare = [Table(db, file, (), logs.renames()) for file in found]
        apart = [join for join in joins if spec != logs.target and _collides(join.key, target[TARGET], bare, task)]
        opened.notes += [
            f"The table on {join.key} was joined to the target alone, as the source has the same ids and they are not "
            f"--shared. If they mean the same thing in both, add {join.key} to --shared."
            for join in apart
        ]
        opened.sources.append([Table(db, file, [j for j in joins if j not in apart], logs.renames()) for file in found])
    return opened


def stream_sample(paths: list[str], logs: Logs) -> list[str]:
    for path in paths:
        if readers.format_of(path, logs.reading) != "tfrecord":
            raise UserError(f"{path}: --stream reads only TFRecords; if this is one, give --format=tfrecord")
    paths = [path for path in paths if files.gfile.stat(path).length] or paths
    return paths[:: -(-len(paths) // _STREAM_SAMPLE_FILES)]


def _collides(key: str, target: list[Table], source: list[Table], task: Task) -> bool:
    """Whether two logs have ids in common that mean different things, so that one table cannot describe both."""
    if not source or any(column.shared and column.name == key for column in task.columns):
        return False
    ours, theirs = (" UNION ALL ".join(table.keys(key) for table in side) for side in (target, source))
    with sql.blaming(f"{source[0].file.path} or {target[0].file.path}"):
        return bool(target[0].db.run(f"FROM (({ours}) INTERSECT ({theirs})) ids(id) WHERE id <> '' LIMIT 1"))


def find_columns(opened: Opened, logs: Logs, earlier: dict[str, Columns] | None) -> dict[str, Columns]:
    """A domain has the columns that any of its files has. A source with no rows tonight keeps its `earlier` ones."""
    task, found = logs.task(), {}
    for domain in DOMAINS:
        features = []
        for name, feature in columns.declare(task, domain).items():
            before = earlier[domain].get(name) if earlier else None
            if table := next((table for table in opened.tables(domain) if table.find(name)), None):
                features.append(feature.survey(table, logs))
            elif before and domain == SOURCE and not all(opened.sources):
                features.append(before)
        names = {feature.name for feature in features}
        found[domain] = Columns(features, columns.id_columns(column for column in task.columns if column.name in names))
    for column in task.columns:
        lacking = [domain for domain in DOMAINS if not found[domain].get(column.name)]
        if len(lacking) == 2:
            opened.tables(TARGET)[0].need(column.name)
        for table in opened.tables(lacking[0]) if lacking and column.shared else ():
            table.need(column.name, " (a shared column must be in both domains; see --source_names)")
    for parts in filter(None, (opened.tables(TARGET), *opened.sources)):
        if not any(table.find(column.name) for table in parts for column in task.columns if column.served):
            parts[0].need(task.columns[0].name)
    return found
