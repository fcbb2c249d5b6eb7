"""Applying a finished run to files of rows: predict, weights and evaluate."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from cctl_tf import files
from cctl_tf.data import readers, sql, staging, tables, writers
from cctl_tf.data.encoding import fingerprint, raw_tensors
from cctl_tf.data.parallel import map_ahead
from cctl_tf.data.requests import Request
from cctl_tf.errors import Say, UserError
from cctl_tf.evaluation import metrics
from cctl_tf.runs.folder import MODEL, Run
from cctl_tf.schema import SOURCE
from cctl_tf.serving.models import Trained
from cctl_tf.serving.scoring import DESCRIPTION, Export, live_version
from cctl_tf.settings import Logs, Reading, from_dict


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
    model: files.PathLike, input: files.PathLike, reading: Reading | None = None, *, say: Say | None = None
) -> dict[str, float | None]:
    """AUC, GAUC by user, log loss and predicted ÷ observed of an export, on labelled target rows."""
    export = load(model)
    description = export.description
    logs = Logs(**description.logs, reading=reading or Reading())
    request, user = Request(description.fields, description.ids, logs), description.ids.get("user")

    def score_rows(rows: pa.RecordBatch) -> tuple[np.ndarray, ...]:
        raw = raw_tensors(rows, request.fields)
        users = fingerprint(raw[user]).numpy() if user else np.zeros(len(rows), int)
        return rows["label"].to_numpy(False), rows["weight"].to_numpy(), users, export(raw)

    parts: list[tuple[np.ndarray, ...]] = []
    with sql.Database() as db:
        opened = request.open(db, os.fspath(input), say)
        for table in opened:
            outcome = table.outcome(logs, tables.is_weighted(opened, logs))
            batches = request.batches(table, outcome, staging.in_domain(table, "test", logs))
            parts += map_ahead(score_rows, filter(len, batches))
    if not any(weight.any() for _, weight, *_ in parts):
        raise UserError(f"{input}: there are no target rows{' with a weight above 0' * bool(parts)}")
    *columns, score = map(np.concatenate, zip(*parts, strict=True))
    found = metrics.measure(metrics.Outcomes(*columns).undo_sampling(logs.negative_rate), score)
    return found if user else found | {"gauc": None}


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
    with sql.Database() as db:
        opened = request.open(db, spec, say)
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
