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
    """AUC, GAUC, NDCG, log loss and predicted ÷ observed of an export.

    Args:
        negative_rate: The share of their non-clicks that the rows kept. By default 1 or that of the training rows,
            as their click rate shows.
        baseline, group, slices: As in `Logs`. The group is the run's by default, if the rows have that column.

    Returns:
        The first label's figures, and under "labels" those of each if there are several; "baseline" and "slices" if
        they were asked for. If some of the rows were trained on, also their share as "trained_on".
    """
    loaded, say = load(model), say or silent
    with frames.scratch() as scratch:
        flags = {"baseline": baseline, "slices": slices} | ({} if group is None else {"group": group})
        request = loaded.request(reading, test_negative_rate=negative_rate, **flags).with_tables(scratch)
        logs, spec = request.logs, scratch.path(input, "input", request.wanted)
        task = Task((), tuple(loaded.labels), "", logs.weight, logs.group, baseline, tuple(parse_names(slices)))
        rows = _score(loaded, request, task, [task.labels[0], group or "", baseline, *task.slices], spec, say)
        rate = _negative_rate(loaded, rows, negative_rate, spec, say)
    each = {
        name: metrics.measure(metrics.Outcomes.of(rows, n, rate), rows["score"][:, n])
        for n, name in enumerate(task.labels)
    }
    found: dict[str, Any] = each[task.labels[0]] | ({"labels": each} if len(each) > 1 else {})
    first, score = metrics.Outcomes.of(rows, 0, rate), rows["score"][:, 0]
    gains = {"baseline_gain": (score, rows["baseline"])} if baseline else {}
    if baseline:
        found["baseline"] = comparisons.against_baseline(first, score, rows["baseline"])
    for name in task.slices:
        values = comparisons.by_value(pa.array(rows[outcomes.slice_name(name)]))
        found.setdefault("slices", {})[name] = comparisons.by_slice(first, values, score, gains)
    if seen := loaded.export.description.sketch.share_seen(rows["fingerprint"]):
        say(Note(f"The model was trained on about {seen:.0%} of these rows, so the figures flatter it."))
        found["trained_on"] = seen
    return found


def _score(loaded: Model, request: Request, task: Task, needed: list[str], spec: str, say: Say) -> records.Batch:
    logs = request.logs

    def score(rows: pa.RecordBatch) -> records.Batch:
        raw = request.tensors(rows)
        others = {name: rows[name].to_numpy(False) for name in ("baseline", *map(outcomes.slice_name, task.slices))}
        return others | {
            "group": outcomes.codes(rows["group"]),
            "label": outcomes.labels(rows, len(task.labels)),
            "weight": rows["weight"].to_numpy(),
            "user": outcomes.users(rows, request.columns),
            "score": loaded.export(raw),
            "fingerprint": sketch.fingerprints(rows, request.columns.features, timed="time" in rows.schema.names),
        }

    parts: list[records.Batch] = []
    with sql.Database() as db:
        opened = loaded.open(request, db, spec, say)
        for table in opened:
            weighted, thresholds = outcomes.is_weighted(opened, logs), loaded.export.description.label_thresholds
            cells = request.cells(table) | outcomes.parse(table, task, logs, weighted, needed, thresholds)
            if logs.time and table.find(logs.time):
                with contextlib.suppress(UserError):  # The times serve only to know training rows again.
                    cells["time"] = f"coalesce({table.time(logs.time, logs.reading.time_format).value}, 0)::DOUBLE"
            parts += map_ahead(
                score, filter(len, requests.batches(table, cells, sources.in_domain(table, "test", logs)))
            )
    if not any(part["weight"].any() for part in parts):
        raise UserError(f"{spec}: there are no target rows{' with a weight above 0' if parts else ''}")
    rows = records.concatenate(parts)
    return {name: column for name, column in rows.items() if name != "group" or (column != records.NO_USER).any()}


def _negative_rate(loaded: Model, rows: records.Batch, stated: float | None, spec: str, say: Say) -> float:
    description, (label, weight) = loaded.export.description, records.observed(rows)
    clicks, trained_at = float(np.sum(label * weight) / rows["weight"].mean()), description.logs["negative_rate"]
    counts = sampling.Counts(clicks, len(label) - clicks), sampling.Counts(*description.counts)
    rate = sampling.negative_rate(*counts, trained_at, stated, spec, "--negative_rate")
    if trained_at < 1 and not stated:
        say(Note(f"{spec} is taken to hold {rate:.0%} of its non-clicks; --negative_rate states that."))
    return rate
