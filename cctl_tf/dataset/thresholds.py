"""Finding which labels of which logs are ratings, to which --label_threshold applies. The others are 0 or 1 already."""

import itertools
from collections.abc import Collection, Mapping, Sequence

from cctl_tf.dataset import sources
from cctl_tf.dataset.log_files import LogFiles
from cctl_tf.dataset.opening import Log
from cctl_tf.dataset.sources import Sources
from cctl_tf.errors import UserError
from cctl_tf.io import cells, sql
from cctl_tf.io.tables import Table
from cctl_tf.settings import Logs
from cctl_tf.spec import DOMAINS, HELD_OUT, SOURCE, TARGET, Thresholds

_BINARY_THRESHOLD = 1.0  # It leaves labels of 0 or 1 as they are.


def find(
    files: LogFiles,
    found: Mapping[Log, Collection[str]],
    known: Sources,
    logs: Logs,
    earlier: dict[str, Thresholds],
    notes: list[str],
) -> dict[str, Thresholds]:
    """Returns each label's threshold, or None, under "target" and under each source's number. Adds to `notes`.

    What the `earlier` data found is kept, since one night's ratings or counts may all happen to be 0 or 1.

    Args:
        found: The columns of each log that has any file.

    Raises:
        UserError: The target has ratings, and its held-out rows do not.
    """
    labels = logs.task().labels

    def of_log(log: Log, numbers: Sequence[int]) -> list[Thresholds]:
        """Those of each of some sources that share the log's files; or with the number 0, of any other log."""
        rated: set[tuple[int, str]] = set()
        if logs.label_threshold is not None and numbers:
            rated = rated.union(*files.each(log, _ratings, log.role, numbers, known, logs))
        return [[logs.label_threshold if (number, label) in rated else None for label in labels] for number in numbers]

    thresholds = dict(earlier)
    for log in (log for log in dict.fromkeys([Log(TARGET), *found]) if log.role in DOMAINS):
        keys = {0: TARGET}
        if log.role == SOURCE:
            keys = {number: str(number) for number in (range(len(known.names)) if known.column else [log.source])}
        numbers = [number for number, key in keys.items() if key not in earlier]
        for number, own in zip(numbers, of_log(log, numbers), strict=True):
            thresholds[keys[number]] = own
            name = f"the source {known.names[number]}" if log.role == SOURCE else logs.target
            for label, threshold in zip(labels, own, strict=True):
                if threshold != logs.label_threshold and label in found.get(log, ()):
                    notes.append(f"{label} is all 0 or 1 in {name}, so --label_threshold is not applied to it.")

    if not logs.target:
        thresholds[TARGET] = thresholds["0"]
    for role in HELD_OUT:
        has_label = labels[0] in found.get(Log(role), ())  # A missing column gets a better message later.
        if has_label and thresholds[TARGET][0] is not None and of_log(Log(role), [0])[0][0] is None:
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


def _ratings(table: Table, role: str, numbers: Sequence[int], known: Sources, logs: Logs) -> set[tuple[int, str]]:
    """Each source's number and label for which some row of a file has a number other than 0 and 1."""
    rated = set()
    for number, label in itertools.product(numbers, logs.task().labels):
        cell = table.find(label)
        if not cell:
            continue
        value = cells.number(cell).value
        conditions = [sources.in_domain(table, role, logs), f"isfinite({value}) AND {value} NOT IN (0, 1)"]
        if role == SOURCE:
            conditions.append(f"{known.number(table, logs, number)} = {number}")
        with sql.blaming(table.file.path):
            if table.db.run(f"SELECT 1 {table.rows} WHERE {' AND '.join(conditions)} LIMIT 1"):
                rated.add((number, label))
    return rated
