"""A surface with no logs yet. The sources' rows *stand in* for the target's, so the run is like any other.

A stand-in is in the same fold as the source row that it copies, so neither reads its own label through the other.
Its ids that are not shared get a prefix, which no id of the new surface will have.
"""

import dataclasses
import functools

from cctl_tf.dataset import prefixes
from cctl_tf.dataset.splits import Splits
from cctl_tf.dataset.staging import Staged
from cctl_tf.errors import UserError
from cctl_tf.features.columns import Columns
from cctl_tf.io import sql
from cctl_tf.settings import Logs
from cctl_tf.spec import HELD_OUT, SOURCE, TARGET, events_of, fold_name, quote_name

_PREFIX = "stand-in/"
_MOST_ROWS = 200_000  # They train the network. With more, the target's own rows would take long to outweigh them.


def with_defaults(logs: Logs, earlier: Logs | None) -> Logs:
    """Without --target and --shared, all columns are shared. A warm start from such a run keeps that."""
    if earlier and earlier.target and not logs.target:
        raise UserError("--target is required, since the earlier run had one")
    if earlier and not earlier.target and not logs.shared:
        return dataclasses.replace(logs, shared=earlier.shared)
    if logs.target or logs.shared:
        return logs
    names = [column.name for column in logs.task().columns if fold_name(column.name) != fold_name(logs.source_column)]
    return dataclasses.replace(logs, shared=",".join(map(quote_name, names)))


def move_to_target(db: sql.Database, staged: Staged, logs: Logs) -> None:
    """Makes the staged source rows the target's, so that they are split as a target's are."""
    item = staged.columns[TARGET].ids.get("item")
    if logs.events and item and not item.shared:
        raise UserError(
            f"with --events and no --target, only the sources' items are known; add {item.name} to --shared"
        )
    for table in ("staged", "carried"):
        db.create(f"{table}_{TARGET}", f"FROM {table}_{SOURCE}")
    db.create(f"staged_{SOURCE}", f"FROM staged_{SOURCE} LIMIT 0")
    staged.precision[TARGET] = staged.precision[SOURCE]
    shared = ", ".join(feature.name for feature in staged.columns[TARGET] if feature.shared)
    staged.notes.append(
        f"There is no --target, so the sources' rows stand in for it. Its ids are taken to be theirs in: {shared}."
    )


def as_stand_ins(query: str, columns: Columns, separator: str, is_blank: bool = False) -> str:
    """A query of some source rows as the target's. With `is_blank`, they have no ids but the shared ones."""
    cells = ["0 AS source"]
    for feature in columns.logged:
        if feature.vocabulary and not feature.shared:
            prefixed = prefixes.add_in_sql(feature.staged, feature, [_PREFIX], "0", separator)
            cells.append(f"{feature.blank if is_blank else prefixed} AS {feature.staged}")
    return f"SELECT * REPLACE ({', '.join(cells)}) FROM ({query})"


def stand_in(db: sql.Database, split: Splits, staged: Staged, logs: Logs) -> Splits:
    """From the splits of the moved rows to those of both domains."""
    copy = functools.partial(as_stand_ins, columns=staged.columns[TARGET], separator=logs.separator)
    rows = dict(split.rows)
    held_out = [role for role in HELD_OUT if role in rows]
    rows[SOURCE] = rows[TARGET]
    if logs.events:
        rows[events_of(SOURCE)] = rows[events_of(TARGET)]
        rows |= {role: copy(rows[role]) for role in (TARGET, events_of(TARGET), *held_out)}
    else:
        rows[TARGET] = copy(sql.even_sample(db, rows[TARGET], _MOST_ROWS))
        rows |= {role: copy(rows[role], is_blank=True) for role in held_out}  # As new to the model as they will be
    withheld = sql.union(split.rows[role] for role in held_out)
    return dataclasses.replace(split, rows=rows, withheld=withheld, unkeyed={})
