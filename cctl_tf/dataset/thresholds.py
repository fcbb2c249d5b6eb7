"""Finding which labels of which logs are ratings, to which --label_threshold applies. The others are 0 or 1 already."""

from collections.abc import Sequence
from typing import NamedTuple

from cctl_tf.dataset import sources
from cctl_tf.dataset.opening import Opened
from cctl_tf.dataset.sources import Sources
from cctl_tf.errors import UserError
from cctl_tf.io import cells, sql
from cctl_tf.io.tables import Table
from cctl_tf.settings import Logs
from cctl_tf.spec import HELD_OUT, SOURCE, TARGET, Thresholds

_BINARY_THRESHOLD = 1.0  # It leaves labels of 0 or 1 as they are.


class _LogFile(NamedTuple):
    """A file, and the SQL condition that picks out one log's rows in it."""

    table: Table
    condition: str


def find(opened: Opened, known: Sources, logs: Logs, earlier: dict[str, Thresholds]) -> dict[str, Thresholds]:
    """Returns each label's threshold, or None, under "target" and under each source's number. Adds to `opened.notes`.

    What the `earlier` data found is kept, since one night's ratings or counts may all happen to be 0 or 1.

    Raises:
        UserError: The target has ratings, and its held-out rows do not.
    """

    def log_files(role: str, tables: list[Table], source: int = 0) -> list[_LogFile]:
        picked = []
        for table in tables:
            in_source = f"{known.number(table, logs, source)} = {source}" if role == SOURCE else "true"
            picked.append(_LogFile(table, f"{sources.in_domain(table, role, logs)} AND {in_source}"))
        return picked

    files_by_log = {TARGET: log_files(TARGET, opened.target[TARGET])}
    log_names = {TARGET: logs.target}
    for number, name in enumerate(known.names):
        tables = opened.sources[0 if known.column else number]
        if tables:
            files_by_log[str(number)] = log_files(SOURCE, tables, number)
            log_names[str(number)] = f"the source {name}"

    labels = logs.task().labels
    thresholds = dict(earlier)
    for key, files in files_by_log.items():
        if key in earlier:
            continue
        thresholds[key] = [_threshold(files, label, logs) for label in labels]
        for label, threshold in zip(labels, thresholds[key], strict=True):
            if threshold != logs.label_threshold and files and files[0].table.find(label):
                opened.notes.append(
                    f"{label} is all 0 or 1 in {log_names[key]}, so --label_threshold is not applied to it."
                )

    if not logs.target:
        thresholds[TARGET] = thresholds["0"]
    for role in HELD_OUT:
        held_out = opened.target.get(role)
        if not held_out or thresholds[TARGET][0] is None:
            continue
        if _threshold(log_files(role, held_out), labels[0], logs) is None:
            held_out[0].need(labels[0])  # A missing column has a better message.
            raise UserError(
                f"{getattr(logs, role)}, column {labels[0]!r}: it is all 0 or 1, "
                "while the target has ratings; give both alike"
            )
    return thresholds


def by_row(of_sources: Sequence[Thresholds], source: str) -> list[float | str | None]:
    """Each label's threshold in a file that mixes sources. Where they differ it is SQL, as the row's `source` is."""
    merged: list[float | str | None] = []
    for of_label in zip(*of_sources, strict=True):
        if len(set(of_label)) == 1:
            merged.append(of_label[0])
        else:
            listed = [_BINARY_THRESHOLD if threshold is None else threshold for threshold in of_label]
            merged.append(f"{listed}[{source} + 1]")
    return merged


def _threshold(files: Sequence[_LogFile], label: str, logs: Logs) -> float | None:
    is_rating = logs.label_threshold is not None and any(_has_ratings(file, label) for file in files)
    return logs.label_threshold if is_rating else None


def _has_ratings(file: _LogFile, label: str) -> bool:
    """Whether any of its rows has a label that is a number other than 0 and 1."""
    table = file.table
    cell = table.find(label)
    if not cell:
        return False
    value = cells.number(cell).value
    is_rating = f"isfinite({value}) AND {value} NOT IN (0, 1)"
    with sql.blaming(table.file.path):
        return bool(table.db.run(f"SELECT 1 {table.rows} WHERE {file.condition} AND {is_rating} LIMIT 1"))
