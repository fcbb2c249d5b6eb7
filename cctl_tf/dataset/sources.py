"""Telling the domains apart: which rows are the target's, and which source each other row is from."""

import dataclasses
import re
from collections.abc import Iterable, Sequence

from cctl_tf.dataset import prefixes
from cctl_tf.errors import Tally, UserError
from cctl_tf.features import Feature
from cctl_tf.io import cells, lists, sql
from cctl_tf.io.cells import Parsed
from cctl_tf.io.tables import Table
from cctl_tf.settings import Logs
from cctl_tf.spec import DOMAINS, MAX_SOURCES, SOURCE, TARGET, fold_name, parse_names

_SUFFIXES = r"(\.(csv|tsv|txt|dat|jsonl?|ndjson|parquet|pq|tfrecords?|tfr|gz|zst|bz2|xz))+$"
_MOST_VALUES_READ = 999  # Of a file's source column. It is enough to tell that there are over MAX_SOURCES.


def path_parts(spec: str) -> list[str]:
    """Returns the names in a path from the last to the first, without suffixes and wildcards."""
    parts = [re.sub(_SUFFIXES, "", part, flags=re.I) for part in re.split(r"[/\\]", spec.split(",")[0])]
    parts = [re.split(r"[*?[]", part)[0].rstrip("-_.") for part in parts]
    return [part for part in reversed(parts) if part and part != "part"] or [SOURCE]


def stems(specs: Sequence[str]) -> list[str]:
    """Names each --source by the stem of its file or folder, or else by the last part of its path that differs."""
    paths = list(map(path_parts, specs))
    for names in zip(*paths, strict=False):
        if len(set(names)) == len(names):
            return list(names)
    return [f"{parts[0]}-{number}" for number, parts in enumerate(paths, 1)]


def in_domain(table: Table, role: str, logs: Logs) -> str:
    """Returns the SQL condition that, by --domain_column, a row belongs to the domain of `role`.

    A file of held-out rows, or a source that is not also the target's log, need not have that column.
    """
    optional = role not in DOMAINS or (role == SOURCE and logs.source_specs != [logs.target])
    if not logs.domain_column or (optional and not table.find(logs.domain_column)):
        return "true"
    parts = lists.parts(table.need(logs.domain_column), logs.separator)
    values = f"list_transform({parts}, lambda part: lower({cells.tidy('part')}))"

    def among(listed: str) -> str:
        names = ", ".join(f"lower({cells.tidy(sql.text(name))})" for name in parse_names(listed))
        return f"coalesce(list_has_any({values}, [{names}]), false)"

    is_target = among(logs.target_values)
    if role != SOURCE:
        return is_target
    if logs.source_values:
        return f"NOT {is_target} AND {among(logs.source_values)}"
    return f"NOT {is_target}"


@dataclasses.dataclass(frozen=True)
class Sources:
    """The sources' names, in the order of their numbers.

    Attributes:
        column: The column whose values they are; empty where each is a --source of its own.
        bare_first: Whether the first source's ids have no prefix, because it was once the only source.
    """

    names: list[str]
    column: str = ""
    bare_first: bool = False

    @classmethod
    def find(cls, logs: Logs, names: list[str]) -> "Sources":
        """Finds the sources: the values of --source_column if it is given, and otherwise each --source.

        Where one log holds both domains, each value of --domain_column that is not the target's is a source, unless
        those values are lists or too many.

        Args:
            names: The values that the source's rows have in the `naming_column`.
        """
        by_flag = cls(list(logs.source) if isinstance(logs.source, dict) else stems(logs.source_specs))
        column = naming_column(logs)
        if not names:
            return by_flag
        if logs.source_column and len(names) > MAX_SOURCES:
            raise UserError(
                f"{logs.source_specs[0]}, column {column!r}: it has over {MAX_SOURCES} values, the limit of sources"
            )
        has_lists = any(logs.separator in name for name in names)
        if logs.source_column or (1 < len(names) <= MAX_SOURCES and not has_lists):
            return cls(names, column)
        return by_flag

    def with_new(self, logs: Logs, names: list[str]) -> "Sources":
        """These sources, and after them any that a warm start's logs have for the first time."""
        if self.column:
            known = {name.lower() for name in self.names}
            new = [name for name in names if name.lower() not in known]
        else:
            new = Sources.find(logs, []).names[len(self.names) :]
            new = [
                f"{name}-{number}" if name in self.names else name for number, name in enumerate(new, len(self.names))
            ]
        if len(self.names) + len(new) > MAX_SOURCES:
            raise UserError(f"with the new {', '.join(new[:3])} there would be over {MAX_SOURCES} sources, the limit")
        bare_first = self.bare_first or (len(self.names) == 1 and bool(new))
        return Sources(self.names + new, self.column, bare_first)

    def number(self, table: Table, logs: Logs, given: int) -> str:
        """SQL for the number of a row's source, or null if its value names none. `given` is its --source's number."""
        if not self.column:
            return str(given)
        names = ", ".join(f"lower({sql.text(name)})" for name in self.names)
        return f"(list_position([{names}], lower({_source_name(table, self.column, logs)})) - 1)"

    def prefix(self, number: int, logs: Logs) -> str:
        """The text that goes before a source's ids, to keep them apart from those of other sources."""
        if len(self.names) < 2 or (self.bare_first and not number):
            return ""
        return self.names[number].replace(logs.separator, " ") + "/"

    def has_prefix(self, feature: Feature) -> bool:
        """Whether a feature's ids get a prefix. Shared columns do not, nor does the one that names the source."""
        return len(self.names) > 1 and not feature.shared and fold_name(feature.name) != fold_name(self.column)

    def cells(self, table: Table, feature: Feature, logs: Logs, number: str) -> Parsed | str:
        """SQL for a source's staged cells of a feature. `number` is SQL for the number of the row's source.

        Where there are several sources, each has ids of its own and may lack the column.
        """
        if len(self.names) < 2:
            return feature.parse(table, logs)
        if not table.find(feature.name):
            return f"{feature.blank}::{feature.staged_type}"
        parsed = feature.parse(table, logs)
        if not self.has_prefix(feature):
            return parsed
        by_source = [self.prefix(source, logs) for source in range(len(self.names))]
        prefixed = prefixes.add_in_sql(f"({parsed.value})", feature, by_source, number, logs.separator)
        return dataclasses.replace(parsed, value=prefixed)


def naming_column(logs: Logs) -> str:
    """The column whose values may be the sources, if there is one."""
    return logs.source_column or (logs.domain_column if logs.source_specs == [logs.target] else "")


def names_in(table: Table, column: str, logs: Logs) -> list[str]:
    """The values that a file's source rows have in a column."""
    text = _source_name(table, column, logs)
    query = f"SELECT DISTINCT {text} {table.rows} WHERE {in_domain(table, SOURCE, logs)} AND {table.filled}"
    with sql.blaming(table.file.path):
        return sorted(value for (value,) in table.db.run(f"{query} LIMIT {_MOST_VALUES_READ}"))


def distinct_names(of_files: Iterable[list[str]]) -> list[str]:
    """Merges `names_in` several files, sorted. Those that differ only in case are one."""
    return sorted({name.lower(): name for names in of_files for name in names}.values())


def _source_name(table: Table, column: str, logs: Logs) -> str:
    """SQL for the name of a row's source, which is its tidied cell in `column`."""
    text = cells.tidy(lists.as_delimited(table.need(column), logs.separator))
    return f"coalesce(nullif({text}, ''), '(empty)')"


def left_out(table: Table, keep: str, logs: Logs) -> Tally:
    """Counts the rows of a source's file that are in neither domain."""
    is_target = in_domain(table, TARGET, logs) if logs.domain_column and table.find(logs.domain_column) else "false"
    rows = table.db.count(f"SELECT 1 {table.rows} WHERE NOT ({keep}) AND NOT {is_target} AND {table.filled}")
    why = "are in neither domain" if logs.source_values else "are of a surface that only a warm start can add,"
    return Tally({f"rows of {table.file.path} {why} and were left out.": rows})
