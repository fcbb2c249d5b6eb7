"""Measuring an export on labelled target rows."""

import contextlib
from typing import Any

import numpy as np
import pyarrow as pa

from cctl_tf import files
from cctl_tf.dataset import outcomes, records, requests, sampling, sketch, sources
from cctl_tf.dataset.requests import Request
from cctl_tf.errors import Note, Say, UserError, silent
from cctl_tf.evaluation import metrics
from cctl_tf.features import tensors
from cctl_tf.features.columns import raw_tensors
from cctl_tf.io import frames, sql
from cctl_tf.io.parallel import map_ahead
from cctl_tf.runs.loading import Model, load
from cctl_tf.settings import Reading
from cctl_tf.spec import Task


def evaluate(
    model: files.PathLike,
    input: Any,
    reading: Reading | None = None,
    *,
    negative_rate: float | None = None,
    say: Say | None = None,
) -> dict[str, Any]:
    """AUC, GAUC, log loss and predicted ÷ observed of an export.

    Args:
        negative_rate: The share of their non-clicks that the rows kept. By default 1 or that of the training rows,
            as their click rate shows.

    Returns:
        The first label's figures, and under "labels" those of each if there are several. If some of the rows were
        trained on, which flatters the figures, also their share as "trained_on".
    """
    loaded, say = load(model), say or silent
    with frames.as_files(input=input, reading=reading) as (spec, reading):
        request = loaded.request(reading, test_negative_rate=negative_rate)
        task = Task((), tuple(loaded.labels), weight=request.logs.weight)
        rows = _score(loaded, request, task, spec, say)
        rate = _negative_rate(loaded, rows, negative_rate, spec, say)
    each = {
        name: metrics.measure(metrics.Outcomes.of(rows, n, rate), rows["score"][:, n])
        for n, name in enumerate(task.labels)
    }
    found: dict[str, Any] = each[task.labels[0]] | ({"labels": each} if len(each) > 1 else {})
    if seen := loaded.export.description.sketch.share_seen(rows["fingerprint"]):
        say(Note(f"The model was trained on about {seen:.0%} of these rows, so the figures flatter it."))
        found["trained_on"] = seen
    return found


def _score(loaded: Model, request: Request, task: Task, spec: str, say: Say) -> records.Batch:
    logs, user = request.logs, request.columns.id_names.get("user")

    def score(rows: pa.RecordBatch) -> records.Batch:
        raw = raw_tensors(rows, request.columns)
        return {
            "label": outcomes.labels(rows, len(task.labels)),
            "weight": rows["weight"].to_numpy(),
            "user": tensors.fingerprint(raw[user]).numpy() % 2**31 if user else np.full(len(rows), records.NO_USER),
            "score": loaded.export(raw),
            "fingerprint": sketch.fingerprints(rows, request.columns.features, timed="time" in rows.schema.names),
        }

    parts: list[records.Batch] = []
    with sql.Database() as db:
        opened = request.open(db, spec, say)
        for table in opened:
            cells = request.cells(table) | outcomes.parse(
                table, task, logs, outcomes.is_weighted(opened, logs), task.labels[:1]
            )
            if logs.time and table.find(logs.time):
                with contextlib.suppress(UserError):  # The times serve only to know training rows again.
                    cells["time"] = f"coalesce({table.time(logs.time, logs.reading.time_format).value}, 0)::DOUBLE"
            parts += map_ahead(
                score, filter(len, requests.batches(table, cells, sources.in_domain(table, "test", logs)))
            )
    if not any(part["weight"].any() for part in parts):
        raise UserError(f"{spec}: there are no target rows{' with a weight above 0' if parts else ''}")
    return records.concatenate(parts)


def _negative_rate(loaded: Model, rows: records.Batch, stated: float | None, spec: str, say: Say) -> float:
    description, (label, weight) = loaded.export.description, records.observed(rows)
    clicks, trained_at = float(np.sum(label * weight) / rows["weight"].mean()), description.logs["negative_rate"]
    counts = sampling.Counts(clicks, len(label) - clicks), sampling.Counts(*description.counts)
    rate = sampling.negative_rate(*counts, trained_at, stated, spec, "--negative_rate")
    if trained_at < 1 and not stated:
        say(Note(f"{spec} is taken to hold {rate:.0%} of its non-clicks; --negative_rate states that."))
    return rate
