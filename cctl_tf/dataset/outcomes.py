"""The columns of a row that are no features: its labels, its weight, and what figures are broken down by."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from cctl_tf.dataset import records
from cctl_tf.features import tensors
from cctl_tf.features.base import staged_name
from cctl_tf.features.columns import Columns
from cctl_tf.io import cells, lists, sql
from cctl_tf.io.cells import Parsed
from cctl_tf.io.tables import Table
from cctl_tf.settings import Logs
from cctl_tf.spec import Task, Thresholds


def label_names(count: int) -> list[str]:
    """The labels' names among staged rows."""
    return ["label", *(f"label{number}" for number in range(1, count))]


def rating_names(count: int) -> list[str]:
    """Those of the labels as they were logged, where a threshold makes them 0 or 1."""
    return [name.replace("label", "rating") for name in label_names(count)]


def slice_name(column: str) -> str:
    return f"slice_{staged_name(column)}"


def staged_types(task: Task) -> dict[str, str]:
    ratings = dict.fromkeys(rating_names(len(task.labels)), "DOUBLE")
    others = {"weight": "DOUBLE", "group": "VARCHAR", "baseline": "DOUBLE"}
    slices = dict.fromkeys(map(slice_name, task.slices), "VARCHAR")
    return dict.fromkeys(label_names(len(task.labels)), "BOOLEAN") | ratings | others | slices


def is_weighted(parts: Iterable[Table], logs: Logs) -> bool:
    """Whether any of the files has the weight column. All of them then need it."""
    return bool(logs.weight) and any(table.find(logs.weight) for table in parts)


def find_thresholds(parts: Iterable[tuple[Table, str]], logs: Logs) -> Thresholds:
    """--label_threshold for each label that holds ratings in some tables, each given with a condition on its rows."""
    parts, thresholds = list(parts), []

    def has_ratings(table: Table, keep: str, name: str) -> bool:
        if not (cell := table.find(name)):
            return False
        value = cells.number(cell).value
        with sql.blaming(table.file.path):
            return bool(
                table.db.run(
                    f"SELECT 1 {table.rows} WHERE {keep} AND isfinite({value}) AND {value} NOT IN (0, 1) LIMIT 1"
                )
            )

    for name in logs.task().labels:
        is_rating = logs.label_threshold is not None and any(has_ratings(table, keep, name) for table, keep in parts)
        thresholds.append(logs.label_threshold if is_rating else None)
    return thresholds


def parse(
    table: Table,
    task: Task,
    logs: Logs,
    weighted: bool,
    needed: Iterable[str],
    thresholds: Sequence[float | str | None],
) -> dict[str, Parsed | str]:
    """SQL for each of `staged_types`. Columns that are not `needed` are null where the file lacks them."""
    for name in filter(None, needed):
        table.need(name)
    found: dict[str, Parsed | str] = {name: f"NULL::{kind}" for name, kind in staged_types(task).items()}
    count = len(task.labels)
    if not any(map(table.find, task.labels)):
        table.need(task.labels[0])
    for number, (name, threshold) in enumerate(zip(task.labels, thresholds, strict=True)):
        if cell := table.find(name):
            found[label_names(count)[number]] = cells.label(cell, threshold, optional=number > 0)
            if threshold is not None:
                found[rating_names(count)[number]] = cells.number(cell).value
    found["weight"] = cells.weight(table.need(task.weight), logs.reading.decimal_mark) if weighted else "1::DOUBLE"
    if task.group and (cell := table.find(task.group)):
        found["group"] = cells.identifier(cell)
    if task.baseline and (cell := table.find(task.baseline)):
        found["baseline"] = cells.number(cell, logs.reading.decimal_mark)
    for name in task.slices:
        if cell := table.find(name):
            found[slice_name(name)] = f"coalesce({cells.tidy(lists.as_delimited(cell, logs.separator))}, '')"
    return found


def labels(rows: pa.RecordBatch | pa.Table, count: int) -> np.ndarray:
    """Of staged rows, [rows, labels] float32, with NaN where one was not observed."""
    return np.stack([rows[name].cast(pa.float32()).to_numpy(zero_copy_only=False) for name in label_names(count)], 1)


def codes(texts: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """A number for each staged user or group, [rows]. Blank ones get `records.NO_USER`."""
    return tensors.fingerprint(tensors.from_texts(texts.fill_null(""))).numpy() % 2**31


def users(rows: pa.RecordBatch, columns: Columns) -> np.ndarray:
    """The `codes` of staged rows' user ids, if there is such a column."""
    user = columns.ids.get("user")
    return codes(rows[user.staged]) if user else np.full(len(rows), records.NO_USER)


def rates(db: sql.Database, query: str, count: int) -> dict[int, tuple[int, list[float | None]]]:
    """For each source's number, its rows and the weighted mean of each label."""
    means = (f"sum(weight * {n}::INT) / nullif(sum(weight * ({n} NOT NULL)::INT), 0)" for n in label_names(count))
    found = db.run(f"SELECT source, count(*), {', '.join(means)} FROM ({query}) GROUP BY source")
    return {number: (rows, [mean and round(mean, 9) for mean in found]) for number, rows, *found in found}
