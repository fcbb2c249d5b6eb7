"""Telling the domains apart: which rows are the target's, and which source each other row is from."""

import dataclasses
import re
from collections.abc import Sequence

from cctl_tf.errors import UserError
from cctl_tf.features import Feature
from cctl_tf.io import cells, lists, sql
from cctl_tf.io.cells import Parsed
from cctl_tf.io.tables import Table
from cctl_tf.settings import Logs
from cctl_tf.spec import DOMAINS, MAX_SOURCES, SOURCE, TARGET, fold_name, parse_names

_SUFFIXES = r"(\.(csv|tsv|txt|dat|jsonl?|ndjson|parquet|pq|tfrecords?|tfr|gz|zst|bz2|xz))+$"


def path_parts(spec: str) -> list[str]:
    """The names in a path from the last to the first, less suffixes and wildcards."""
    parts = [re.sub(_SUFFIXES, "", part, flags=re.I) for part in re.split(r"[/\\]", spec.split(",")[0])]
    parts = [re.split(r"[*?[]", part)[0].rstrip("-_.") for part in parts]
    return [part for part in reversed(parts) if part and part != "part"] or [SOURCE]


def stems(specs: Sequence[str]) -> list[str]:
    """A name for each --source: the stem of its file or folder, or else the last part of its path that differs."""
    paths = list(map(path_parts, specs))
    for names in zip(*paths, strict=False):
        if len(set(names)) == len(names):
            return list(names)
    return [f"{parts[0]}-{number}" for number, parts in enumerate(paths, 1)]


def in_domain(table: Table, role: str, logs: Logs) -> str:
    """The condition on the domain column. A file of held-out rows, or a log of one domain alone, need not have it."""
    optional = role not in DOMAINS or (role == SOURCE and logs.source_specs != [logs.target])
    if not logs.domain_column or (optional and not table.find(logs.domain_column)):
        return "true"
    values = f"list_transform({lists.parts(table.need(logs.domain_column), logs.separator)}, lambda one: "
    values += f"lower({cells.tidy('one')}))"

    def among(listed: str) -> str:
        names = ", ".join(f"lower({cells.tidy(sql.text(name))})" for name in parse_names(listed))
        return f"coalesce(list_has_any({values}, [{names}]), false)"

    if role != SOURCE:
        return among(logs.target_values)
    return f"NOT {among(logs.target_values)}" + (f" AND {among(logs.source_values)}" if logs.source_values else "")


@dataclasses.dataclass(frozen=True)
class Sources:
    """The sources' names, in the order of their numbers.

    Attributes:
        column: The column whose values they are; empty where each is a --source of its own.
    """

    names: list[str]
    column: str = ""

    @classmethod
    def find(cls, logs: Logs, tables: list[Table]) -> "Sources":
        """The other values of --domain_column are sources of their own too, unless they are lists or too many."""
        given = cls(list(logs.source) if isinstance(logs.source, dict) else stems(logs.source_specs))
        column = logs.source_column or (logs.domain_column if logs.source_specs == [logs.target] else "")
        if not column or not tables:
            return given
        values: dict[str, str] = {}
        for table in tables:
            text = cls([], column)._value(table, logs)
            query = f"SELECT DISTINCT {text} {table.rows} WHERE {in_domain(table, SOURCE, logs)} AND {table.filled}"
            with sql.blaming(table.file.path):
                values |= {value.lower(): value for (value,) in sorted(table.db.run(f"{query} LIMIT 999"))}
        names = sorted(values.values())
        is_list = any(logs.separator in name for name in names)
        if logs.source_column and len(names) > MAX_SOURCES:
            raise UserError(
                f"{tables[0].file.path}, column {column!r}: it has over {MAX_SOURCES} values, the limit of sources"
            )
        return cls(names, column) if logs.source_column or (1 < len(names) <= MAX_SOURCES and not is_list) else given

    def _value(self, table: Table, logs: Logs) -> str:
        text = cells.tidy(lists.as_delimited(table.need(self.column), logs.separator))
        return f"coalesce(nullif({text}, ''), '(empty)')"

    def number(self, table: Table, logs: Logs, given: int) -> str:
        """SQL for the number of a row's source, or null for a value that is none. `given` is that of its --source."""
        if not self.column:
            return str(given)
        names = ", ".join(f"lower({sql.text(name)})" for name in self.names)
        return f"(list_position([{names}], lower({self._value(table, logs)})) - 1)"

    def prefix(self, number: int, logs: Logs) -> str:
        """What goes before a source's own ids."""
        return self.names[number].replace(logs.separator, " ") + "/" if len(self.names) > 1 else ""

    def has_prefix(self, feature: Feature) -> bool:
        return len(self.names) > 1 and not feature.shared and fold_name(feature.name) != fold_name(self.column)

    def cells(self, table: Table, feature: Feature, logs: Logs, number: str) -> Parsed | str:
        """A source's cells of a column. Of several sources each has its own ids, and may lack the column."""
        if len(self.names) < 2:
            return feature.parse(table, logs)
        if not table.find(feature.name):
            return f"{feature.blank}::{feature.staged_type}"
        parsed = feature.parse(table, logs)
        if not self.has_prefix(feature):
            return parsed
        prefix = f"[{', '.join(sql.text(self.prefix(n, logs)) for n in range(len(self.names)))}][{number} + 1]"
        return dataclasses.replace(parsed, value=feature.qualify(f"({parsed.value})", prefix, logs.separator))


def left_out(table: Table, keep: str, logs: Logs) -> list[str]:
    """A note on the rows of a source's file that are in no domain."""
    elsewhere = in_domain(table, TARGET, logs) if logs.domain_column and table.find(logs.domain_column) else "false"
    rows = table.db.count(f"SELECT 1 {table.rows} WHERE NOT ({keep}) AND NOT {elsewhere} AND {table.filled}")
    return [f"{rows:,} rows of {table.file.path} are in neither domain and were left out."] if rows else []
