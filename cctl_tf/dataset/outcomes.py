"""The columns of a row that are no features: its labels, its weight, and what figures are broken down by."""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from cctl_tf.dataset import records
from cctl_tf.features import tensors
from cctl_tf.features.base import staged_name
from cctl_tf.features.columns import Columns
from cctl_tf.io import cells, lists, sql
from cctl_tf.io.cells import Cell, Parsed
from cctl_tf.io.tables import Table
from cctl_tf.settings import Logs
from cctl_tf.spec import Task, parse_names

_RATE_DECIMALS = 9  # A sum's last digits depend on the order in which DuckDB's threads add it up.


def label_names(count: int) -> list[str]:
    """The labels' names among staged rows."""
    return ["label", *(f"label{number}" for number in range(1, count))]


def rating_names(count: int) -> list[str]:
    """The staged names of the labels as they were logged, before a threshold made them 0 or 1."""
    return [name.replace("label", "rating") for name in label_names(count)]


def slice_name(column: str) -> str:
    return f"slice_{staged_name(column)}"


def staged_types(task: Task) -> dict[str, str]:
    """The DuckDB type of each of these columns among staged rows."""
    clicks = dict.fromkeys(label_names(len(task.labels)), "BOOLEAN")
    ratings = dict.fromkeys(rating_names(len(task.labels)), "DOUBLE")
    others = {"weight": "DOUBLE", "group": "VARCHAR", "baseline": "DOUBLE"}
    slices = dict.fromkeys(map(slice_name, task.slices), "VARCHAR")
    return clicks | ratings | others | slices


def parse(
    table: Table,
    task: Task,
    logs: Logs,
    weighted: bool,
    needed: Iterable[str],
    thresholds: Sequence[float | str | None],
    unlabelled: bool | None = None,
) -> dict[str, Parsed | str]:
    """Returns SQL for each of `staged_types`. Columns that are not `needed` are null where the file lacks them.

    Args:
        unlabelled: The first label of the rows of a file that lacks it. With None, the file must have some label.
    """
    first = task.labels[0]
    needed = [name for name in needed if name and (name != first or unlabelled is None)]
    if unlabelled is None and (first in needed or not any(table.find(label) for label in task.labels)):
        _need_first_label(table, first)
    for name in needed:
        table.need(name)
    columns: dict[str, Parsed | str] = {name: f"NULL::{dtype}" for name, dtype in staged_types(task).items()}
    count = len(task.labels)
    if unlabelled is not None:
        columns["label"] = str(unlabelled)
    columns["weight"] = cells.weight(table.need(task.weight), logs.reading.decimal_mark) if weighted else "1::DOUBLE"
    for index, (name, threshold) in enumerate(zip(task.labels, thresholds, strict=True)):
        cell = None if logs.events else table.find(name)
        if not cell:
            continue
        if index == 0 and logs.positive:
            columns["label"] = cells.is_among(cell, parse_names(logs.positive))
        elif logs.impressions and (impressions := table.find(logs.impressions)):
            columns |= _counts(cell, impressions, columns["weight"], logs.reading.decimal_mark)
        else:
            columns[label_names(count)[index]] = cells.label(cell, threshold, optional=index > 0)
            if threshold is not None:
                columns[rating_names(count)[index]] = cells.number(cell).value
    if task.group and (cell := table.find(task.group)):
        columns["group"] = cells.identifier(cell)
    if task.baseline and (cell := table.find(task.baseline)):
        columns["baseline"] = cells.number(cell, logs.reading.decimal_mark)
    for name in task.slices:
        if cell := table.find(name):
            columns[slice_name(name)] = f"coalesce({cells.tidy(lists.as_delimited(cell, logs.separator))}, '')"
    return columns


def _need_first_label(table: Table, name: str) -> None:
    if table.find(name):
        return
    hint = " (if every row is an event, give --events or --source_events; if clicks are logged apart, --target_clicks)"
    table.need(name, hint)


def _counts(clicks: Cell, impressions: Cell, weight: Parsed | str, decimal_mark: str) -> dict[str, Parsed | str]:
    """A row of counts has all its impressions as its weight, and the share that was clicked as its rating."""
    share = cells.click_share(clicks, impressions, decimal_mark)
    total = cells.weight(impressions, decimal_mark)
    is_clicked = f"{share.value} > 0"
    if isinstance(weight, str):
        return {"rating": share, "label": is_clicked, "weight": total}
    return {
        "rating": share,
        "label": dataclasses.replace(weight, value=is_clicked),  # It carries the checks of the row's own weight.
        "weight": dataclasses.replace(total, value=f"{total.value} * {weight.value}"),
    }


def labels(rows: pa.RecordBatch | pa.Table, count: int) -> np.ndarray:
    """Returns the labels of staged rows as float32 [rows, labels], with NaN where one was not observed."""
    return np.stack([rows[name].cast(pa.float32()).to_numpy(zero_copy_only=False) for name in label_names(count)], 1)


def codes(texts: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """A number for each staged user or group, [rows]. Blank ones get `records.NO_USER`."""
    return tensors.fingerprint(tensors.from_texts(texts.fill_null(""))).numpy() % records.USER_CODES


def users(rows: pa.RecordBatch, columns: Columns) -> np.ndarray:
    """The `codes` of staged rows' user ids, if there is such a column."""
    user = columns.ids.get("user")
    return codes(rows[user.staged]) if user else np.full(len(rows), records.NO_USER)


def rates(db: sql.Database, query: str, count: int) -> dict[int, tuple[int, list[float | None]]]:
    """For each source's number, returns its rows and the weighted mean of each label (None if never observed)."""
    sums = ["count(*) AS n"]
    means = []
    for label in label_names(count):
        sums += [f"sum(weight * {label}::INT) AS {label}", f"sum(weight * ({label} NOT NULL)::INT) AS {label}_weight"]
        means.append(f"sum({label}) / nullif(sum({label}_weight), 0)")
    parts = db.gather(f"SELECT source, {', '.join(sums)} FROM ({query}) GROUP BY source")
    totals = {}
    for source, rows, *values in db.run(f"SELECT source, sum(n), {', '.join(means)} FROM ({parts}) GROUP BY source"):
        totals[source] = rows, [None if mean is None else round(mean, _RATE_DECIMALS) for mean in values]
    return totals
