"""Applying a finished run to files of rows: predict, weights and evaluate."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from cctl_tf import files
from cctl_tf.data import readers, records, sampling, sketch, sql, staging, tables, writers
from cctl_tf.data.encoding import fingerprint, raw_tensors
from cctl_tf.data.parallel import map_ahead
from cctl_tf.data.requests import Request
from cctl_tf.errors import Note, Say, UserError, silent
from cctl_tf.evaluation import metrics
from cctl_tf.runs.folder import MODEL, Run, check_not_stored
from cctl_tf.schema import SOURCE
from cctl_tf.serving.models import Trained
from cctl_tf.serving.scoring import DESCRIPTION, Export, live_version
from cctl_tf.settings import Logs, Reading, from_dict
from cctl_tf.training.loop import outcomes


def load(model: files.PathLike) -> Export:
    """The newest export of a run folder or under a base path, or one version's folder."""
    folder = os.fspath(model)
    if files.gfile.exists(os.path.join(folder, DESCRIPTION)):
        return Export(folder)
    found = live_version(os.path.join(folder, "export")) or live_version(folder)
    if not found:
        Run(folder).metrics()  # Says what is wrong with a folder that is no finished run.
        raise UserError(f"{folder} has no export; make one with `cctl-tf export`")
    return Export(found)


def predict(
    model: files.PathLike,
    input: files.PathLike,
    output: files.PathLike,
    reading: Reading | None = None,
    *,
    say: Say | None = None,
) -> int:
    """Writes the input's rows, in order, plus `score`. Returns how many there were."""
    export = load(model)
    description = export.description
    request = Request(description.fields, description.ids, Logs(**description.logs, reading=reading or Reading()))
    return _annotate(request, os.fspath(input), os.fspath(output), "score", export, say)


def weights(
    model: files.PathLike,
    input: files.PathLike,
    output: files.PathLike,
    reading: Reading | None = None,
    *,
    say: Say | None = None,
) -> int:
    """Writes source rows, in order, plus the selector's `weight`, whichever model was exported."""
    run = Run(model)
    run.metrics()
    settings, data = run.settings(), run.data()
    if settings.transfer.rows != "selected":
        raise UserError(f"{run.folder} was trained by {settings.method}, which has no selector; use cctl or paper")
    selector, encoder = Trained(data, settings, run.checkpoints(MODEL), SOURCE), data.encoder(SOURCE)
    logs = dataclasses.replace(from_dict(Logs, data.manifest.origin["logs"]), reading=reading or Reading())
    request = Request(data.manifest.logged(SOURCE), data.manifest.ids[SOURCE], logs, logs.renames())
    return _annotate(request, os.fspath(input), os.fspath(output), "weight", lambda raw: selector(encoder(raw)), say)


def evaluate(
    model: files.PathLike,
    input: files.PathLike,
    reading: Reading | None = None,
    *,
    negative_rate: float | None = None,
    say: Say | None = None,
) -> dict[str, float | None]:
    """AUC, GAUC by user, log loss and predicted ÷ observed of an export, on labelled target rows.

    Args:
        negative_rate: The share of their non-clicks that the rows kept. By default 1 or that of the training rows,
            as their click rate shows.

    Returns:
        Those figures. If some of the rows were trained on, which flatters them, also their share as `trained_on`.
    """
    export, say = load(model), say or silent
    description = export.description
    logs = Logs(**description.logs, test_negative_rate=negative_rate, reading=reading or Reading())
    request, user = Request(description.fields, description.ids, logs), description.ids.get("user")

    def score_rows(rows: pa.RecordBatch) -> records.Batch:
        raw = raw_tensors(rows, request.fields)
        return {
            "label": rows["label"].to_numpy(False),
            "weight": rows["weight"].to_numpy(),
            "user": fingerprint(raw[user]).numpy() % 2**31 if user else np.full(len(rows), records.NO_USER),
            "score": export(raw),
            "fingerprint": sketch.fingerprints(rows, request.fields, timed="time" in rows.schema.names),
        }

    parts: list[records.Batch] = []
    with sql.Database() as db:
        opened = request.open(db, os.fspath(input), say)
        for table in opened:
            outcome = table.outcome(logs, tables.is_weighted(opened, logs))
            if logs.time and table.find(logs.time):
                with contextlib.suppress(UserError):  # The times serve only to know training rows again.
                    outcome["time"] = f"coalesce({table.time(logs.time, logs.reading.time_format).value}, 0)::DOUBLE"
            batches = request.batches(table, outcome, staging.in_domain(table, "test", logs))
            parts += map_ahead(score_rows, filter(len, batches))
    if not any(part["weight"].any() for part in parts):
        raise UserError(f"{input}: there are no target rows{' with a weight above 0' * bool(parts)}")
    rows = records.concatenate(parts)
    clicks = float(np.sum(rows["label"] * rows["weight"]) / rows["weight"].mean())
    counts = sampling.Counts(clicks, len(rows["label"]) - clicks), sampling.Counts(*description.counts)
    rate = sampling.negative_rate(*counts, logs.negative_rate, negative_rate, str(input), "--negative_rate")
    if logs.negative_rate < 1 and not negative_rate:
        say(Note(f"{input} is taken to hold {rate:.0%} of its non-clicks; --negative_rate states that."))
    found = metrics.measure(outcomes(rows).undo_sampling(rate), rows["score"])
    if share := sketch.Sketch(**description.trained_on).share_seen(rows["fingerprint"]):
        say(Note(f"The model was trained on about {share:.0%} of these rows, so the figures flatter it."))
        found["trained_on"] = share
    return found


def _annotate(
    request: Request,
    spec: str,
    output: str,
    name: str,
    function: Callable[[Mapping[str, Any]], np.ndarray],
    say: Say | None,
) -> int:
    reading = request.logs.reading
    inputs = [
        path for given in (spec, reading.user_table, reading.item_table) if given for path in readers.expand(given)
    ]
    if os.path.realpath(output) in map(os.path.realpath, inputs):
        raise UserError(f"{output} is also an input; choose another --output")
    check_not_stored(output)
    with sql.Database() as db:
        opened = request.open(db, spec, say or silent)
        kept, as_json = writers.kept_columns(opened, output, name, request.logs.list_separator)

        # Stand-in names keep the files' columns apart from the staged ones.
        own = [f"own {place}" for place in range(len(kept[0]))]

        def annotated(rows: pa.RecordBatch) -> pa.RecordBatch:
            values = function(raw_tensors(rows, request.fields)) if len(rows) else np.zeros(0, np.float32)
            return pa.record_batch([*rows.select(own).columns, pa.array(values)], [*kept[0], name])

        batches = (
            rows
            for table, columns in zip(opened, kept, strict=True)
            for rows in request.batches(table, dict(zip(own, columns.values(), strict=True)))
        )
        return writers.write(db, map_ahead(annotated, batches), output, as_json)
