"""Measuring an export on labelled target rows."""

import contextlib
from typing import Any

import numpy as np
import pyarrow as pa

from cctl_tf import files
from cctl_tf.arguments import checked
from cctl_tf.dataset import outcomes, records, requests, sampling, sketch, sources
from cctl_tf.dataset.requests import Request
from cctl_tf.errors import Note, Say, UserError, silent
from cctl_tf.evaluation import comparisons, metrics
from cctl_tf.io import frames, sql
from cctl_tf.io.parallel import map_ahead
from cctl_tf.runs.loading import Model, load
from cctl_tf.settings import Reading
from cctl_tf.spec import Task, parse_names


@checked
def evaluate(
    model: files.PathLike,
    input: Any,
    reading: Reading | None = None,
    *,
    negative_rate: float | None = None,
    baseline: str = "",
    group: str | None = None,
    slices: str = "",
    say: Say | None = None,
) -> dict[str, Any]:
    """Measures an export on labelled rows: AUC, GAUC, NDCG, log loss and predicted ÷ observed clicks.

    Args:
        negative_rate: The share of their non-clicks that the rows kept. By default 1 or that of the training rows,
            as their click rate shows.
        baseline, group, slices: As in `Logs`. The group is the run's by default, if the rows have that column.

    Returns:
        The first label's figures, and under "labels" those of each if there are several; "baseline" and "slices" if
        they were asked for. If some of the rows were trained on, also their share as "trained_on".
    """
    loaded = load(model)
    say = say or silent
    flags = {"baseline": baseline, "slices": slices}
    if group is not None:
        flags["group"] = group
    with frames.scratch() as scratch:
        request = loaded.request(reading, test_negative_rate=negative_rate, **flags).with_tables(scratch)
        logs = request.logs
        spec = scratch.path(input, "input", request.wanted)
        task = Task((), tuple(loaded.labels), "", logs.weight, logs.group, baseline, tuple(parse_names(slices)))
        required_columns = [task.labels[0], group or "", baseline, *task.slices]
        rows = _score(loaded, request, task, required_columns, spec, say)
        rate = _negative_rate(loaded, rows, negative_rate, spec, say)
    figures = _measure(rows, task, rate)
    share_seen = loaded.export.description.sketch.share_seen(rows["fingerprint"])
    if share_seen:
        say(Note(f"The model was trained on about {share_seen:.0%} of these rows, so the figures flatter it."))
        figures["trained_on"] = share_seen
    return figures


def _measure(rows: records.Batch, task: Task, negative_rate: float) -> dict[str, Any]:
    """Returns the figures of scored rows. The baseline and the slices are measured on the first label."""
    by_label = {
        name: metrics.measure(metrics.Outcomes.of(rows, index, negative_rate), rows["score"][:, index])
        for index, name in enumerate(task.labels)
    }
    figures: dict[str, Any] = dict(by_label[task.labels[0]])
    if len(by_label) > 1:
        figures["labels"] = by_label

    first_label = metrics.Outcomes.of(rows, 0, negative_rate)
    score = rows["score"][:, 0]
    gains = {}
    if task.baseline:
        figures["baseline"] = comparisons.against_baseline(first_label, score, rows["baseline"])
        gains["baseline_gain"] = (score, rows["baseline"])
    for name in task.slices:
        masks = comparisons.by_value(pa.array(rows[outcomes.slice_name(name)]))
        figures.setdefault("slices", {})[name] = comparisons.by_slice(first_label, masks, score, gains)
    return figures


def _score(
    loaded: Model, request: Request, task: Task, required_columns: list[str], spec: str, say: Say
) -> records.Batch:
    """Reads and scores the target rows of `spec`. Returns their outcomes, "score" [rows, labels] and "fingerprint"."""
    logs = request.logs
    thresholds = loaded.export.description.thresholds

    def score(rows: pa.RecordBatch) -> records.Batch:
        raw = request.tensors(rows)
        copied = {name: rows[name].to_numpy(False) for name in ("baseline", *map(outcomes.slice_name, task.slices))}
        return copied | {
            "group": outcomes.codes(rows["group"]),
            "label": outcomes.labels(rows, len(task.labels)),
            "weight": rows["weight"].to_numpy(),
            "user": outcomes.users(rows, request.columns),
            "score": loaded.export(raw),
            "fingerprint": sketch.fingerprints(rows, request.columns.features, timed="time" in rows.schema.names),
        }

    parts: list[records.Batch] = []
    with sql.Database() as db:
        tables = loaded.open(request, db, spec, say)
        for table in tables:
            weighted = outcomes.is_weighted(tables, logs)
            cells = request.cells(table) | outcomes.parse(table, task, logs, weighted, required_columns, thresholds)
            if logs.time and table.find(logs.time):
                with contextlib.suppress(UserError):  # The times serve only to recognise rows that were trained on.
                    cells["time"] = f"coalesce({table.time(logs.time, logs.reading.time_format).value}, 0)::DOUBLE"
            batches = requests.batches(table, cells, sources.in_domain(table, "test", logs))
            parts += map_ahead(score, filter(len, batches))
    if not parts:
        raise UserError(f"{spec}: there are no target rows")
    if not any(part["weight"].any() for part in parts):
        raise UserError(f"{spec}: there are no target rows with a weight above 0")
    rows = records.concatenate(parts)
    has_groups = (rows["group"] != records.NO_USER).any()
    if not has_groups:
        del rows["group"]  # Ranking is then measured within each user.
    return rows


def _negative_rate(loaded: Model, rows: records.Batch, stated: float | None, spec: str, say: Say) -> float:
    """Returns the share of their non-clicks that the rows kept: the `stated` one, or what their click rate suggests."""
    description = loaded.export.description
    training_rate = description.logs["negative_rate"]
    training_counts = sampling.Counts(*description.counts)
    label, weight = records.observed(rows)
    clicks = float(np.sum(label * weight) / rows["weight"].mean())
    counts = sampling.Counts(clicks, len(label) - clicks)
    rate = sampling.negative_rate(counts, training_counts, training_rate, stated, spec, "--negative_rate")
    if training_rate < 1 and not stated:
        say(Note(f"{spec} is taken to hold {rate:.0%} of its non-clicks; --negative_rate states that."))
    return rate
