"""Checking one file's cells, and adding its rows to the staged ones."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from cctl_tf.dataset import outcomes, sources, thresholds
from cctl_tf.dataset.clocks import Clock
from cctl_tf.dataset.opening import Log
from cctl_tf.dataset.sources import Sources
from cctl_tf.errors import Tally, UserError
from cctl_tf.features.columns import Columns
from cctl_tf.io import cells
from cctl_tf.io.cells import Parsed
from cctl_tf.io.tables import Table
from cctl_tf.settings import Logs
from cctl_tf.spec import HELD_OUT, SOURCE, TARGET, Thresholds

ROW_BITS = 40  # Of a staged row's `number`, below those of its file's number
_MOST_VALUES_SHOWN = 8  # In a message, which should fit a few lines.
_MOST_CHARACTERS_SHOWN = 40  # Of each of those values.


class Inserted(NamedTuple):
    """The number of rows that were staged; those that the user should hear of; and with times, their clock."""

    rows: int
    tally: Tally
    clock: Clock | None


@dataclasses.dataclass(frozen=True)
class Inserter:
    """Stages the files of one log.

    Attributes:
        thresholds, details: As in `Staged`.
        found: The declared columns that some file of the log has, and that each therefore needs.
    """

    logs: Logs
    log: Log
    columns: Columns
    sources: Sources
    thresholds: Mapping[str, Thresholds]
    details: Sequence[str]
    found: Collection[str]

    def insert(self, table: Table) -> Inserted:
        """Adds to the table `staged_<role>` those of a file's rows that are in the log's domain."""
        db = table.db
        logs = self.logs
        role = self.log.role
        staged = f"staged_{role}"
        keep = sources.in_domain(table, role, logs)
        source_number = self.sources.number(table, logs, self.log.source) if role == SOURCE else "0"
        if role == SOURCE and self.sources.column:
            keep += f" AND {source_number} NOT NULL"
        before = db.count(f"FROM {staged}")
        with table.selecting(self._cells(table, source_number), keep) as query:
            count = db.insert(staged, query)
            tally = table.unmatched(f"{role} rows", keep)
            if role == SOURCE and (logs.source_values or self.sources.column):
                tally.update(sources.left_out(table, keep, logs))
        # Numbering them in the query would make DuckDB read the file on one thread.
        start = (table.file.number << ROW_BITS) + table.file.first_row - before
        db.run(f"UPDATE {staged} SET number = {start} + rowid WHERE rowid >= {before}")
        clock = None
        if count and logs.time:
            in_file = f"number >> {ROW_BITS} = {table.file.number}"
            clock = Clock.of(db, f"FROM {staged} WHERE rowid >= {before}", role, table.file.path, in_file)
        return Inserted(count, tally, clock)

    def _cells(self, table: Table, source_number: str) -> dict[str, Parsed | str]:
        """SQL for each staged column but `number`."""
        logs = self.logs
        task = logs.task()
        role = self.log.role
        needed = [name for name in task.names if name in self.found]
        if role != SOURCE:
            needed += [*task.labels, task.group]
        if role in HELD_OUT or (role == TARGET and not logs.valid):
            needed += [task.baseline, *task.slices]
        for name in (*task.names, logs.weight):
            if name and name not in self.found and table.find(name):  # With partitions, `found` is of a few files.
                raise UserError(
                    f"{table.file.path} has the column {name!r}, which other files of that log lack; give it to all"
                )
        weighted = logs.weight in self.found
        others = outcomes.parse(table, task, logs, weighted, needed, self._thresholds(table), self._unlabelled())
        features = self._features(table, source_number)
        untidy = [parsed.untidy for parsed in features.values() if isinstance(parsed, Parsed)]
        columns = features | others
        columns["source"] = source_number
        columns["untidy"] = f"coalesce({' OR '.join([*untidy, 'false'])}, false)"
        if self.details:
            detail_cells = [table.find(name) for name in self.details]
            hashes = [f"hash({cells.tidy(cells.as_text(cell))})" if cell else "NULL" for cell in detail_cells]
            columns["details"] = f"[{', '.join(hashes)}]"
        if logs.time:
            columns["time"] = table.time(logs.time, logs.reading.time_format)
        return columns

    def _unlabelled(self) -> bool | None:
        """The label of the rows of a file that has none: events are clicks, and impressions wait for theirs."""
        logs = self.logs
        role = self.log.role
        if logs.events or (role == SOURCE and logs.source_events):
            return True
        is_in_targets_log = role != SOURCE or logs.source_specs == [logs.target]
        has_clicks = (is_in_targets_log and logs.target_clicks) or (role == SOURCE and logs.source_clicks)
        return False if has_clicks else None

    def _thresholds(self, table: Table) -> Sequence[float | str | None]:
        """Each label's threshold in one file."""
        known = self.sources
        if self.log.role != SOURCE:
            return self.thresholds[TARGET]
        if not known.column:
            return self.thresholds[str(self.log.source)]
        of_sources = [self.thresholds[str(number)] for number in range(len(known.names))]
        return thresholds.by_row(of_sources, known.number(table, self.logs, self.log.source))

    def _features(self, table: Table, source_number: str) -> dict[str, Parsed | str]:
        """SQL for each feature's staged cells. Held-out rows need not have the features that are not served."""
        features: dict[str, Parsed | str] = {}
        for feature in self.columns.logged:
            if self.log.role == SOURCE:
                features[feature.staged] = self.sources.cells(table, feature, self.logs, source_number)
            elif self.log.role in HELD_OUT and not feature.served and not table.find(feature.name):
                features[feature.staged] = feature.blank
            else:
                features[feature.staged] = feature.parse(table, self.logs)
        return features


def domain_hint(table: Table, domain: str, logs: Logs) -> str:
    """The end of the message about a file with no rows, which shows what its --domain_column holds."""
    cell = table.find(logs.domain_column)
    if not cell:
        return ""
    shown = f"left({cells.as_text(cell)}, {_MOST_CHARACTERS_SHOWN})"
    rows = table.db.run(f"SELECT DISTINCT {shown} {table.rows} ORDER BY 1 LIMIT {_MOST_VALUES_SHOWN}")
    return f" with the {domain}'s values in column {cell.name!r}, which has {[value for (value,) in rows]}"
