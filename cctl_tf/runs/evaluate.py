"""Measuring an export on labelled target rows."""

import dataclasses
from typing import Any

import numpy as np
import pyarrow as pa

from cctl_tf import files
from cctl_tf.arguments import checked
from cctl_tf.dataset import outcomes, records, sampling, sketch, sources, trackers
from cctl_tf.dataset.by_user import map_by_user
from cctl_tf.dataset.requests import Request
from cctl_tf.errors import Note, Say, UserError, silent
from cctl_tf.evaluation import comparisons, metrics
from cctl_tf.io import frames, readers, sql
from cctl_tf.io.tables import Table, open_all
from cctl_tf.report.notebook import Evaluation
from cctl_tf.runs import ranking
from cctl_tf.runs.loading import Model, load
from cctl_tf.settings import Reading
from cctl_tf.spec import Task, fold_name, parse_names

_ROWS = "evaluated"  # A DuckDB table
_BATCH_ROWS = 16384  # Enough that the cost of each call to the model does not count


@checked
def evaluate(
    model: files.PathLike,
    input: Any,
    reading: Reading | None = None,
    *,
    negative_rate: float | None = None,
    baseline: str = "",
    group: str | None = None,
    slices: Any = "",
    target_clicks: Any = "",
    say: Say | None = None,
) -> Evaluation:
    """Measures an export on labelled rows: AUC, GAUC, NDCG, log loss and predicted ÷ observed clicks.

    Args:
        negative_rate: The share of their non-clicks that the rows kept. By default 1 or that of the training rows,
            as their click rate shows.
        baseline, group, slices, target_clicks: As in `Logs`. The group is the run's by default, if the rows have it.

    Returns:
        The first label's figures, and under "labels" those of each if there are several; "baseline" and "slices" if
        they were asked for. If some of the rows were trained on, also their share as "trained_on".
        For a model of events alone, the rows are events, and the figures are those of `top_lists.measure`.
    """
    loaded = load(model)
    say = say or silent
    flags = {"baseline": baseline, "slices": slices or ""}
    if group is not None:
        flags["group"] = group
    with frames.scratch() as scratch, sql.Database() as db:
        request = loaded.request(reading, test_negative_rate=negative_rate, **flags).with_tables(scratch)
        logs = request.logs
        spec = scratch.path(input, "input", request.wanted)
        clicks = scratch.path(target_clicks, "target_clicks", request.wanted)
        task = Task(
            (), tuple(loaded.labels), logs.time, logs.weight, logs.group, baseline, tuple(parse_names(logs.slices))
        )
        _stage(db, loaded, request, task, [group or "", baseline, *task.slices], spec, clicks, say)
        if logs.events:
            figures, rows = _rank(db, loaded, request)
        else:
            rows = _score(db, loaded, request, task, spec)
            figures = _measure(rows, task, _negative_rate(loaded, rows, negative_rate, spec, say))
    share_seen = loaded.export.description.sketch.share_seen(rows["fingerprint"])
    if share_seen:
        is_left_out = logs.events and loaded.export.scorer.had
        effect = (
            "which it never recommends again, so they count as misses" if is_left_out else "so the figures flatter it"
        )
        say(Note(f"The model was trained on about {share_seen:.0%} of these rows, {effect}."))
        figures["trained_on"] = share_seen
    return Evaluation(figures)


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
        seconds = rows.get("time") if fold_name(name) == fold_name(task.time) else None
        masks = comparisons.by_value(pa.array(rows[outcomes.slice_name(name)]), seconds)
        figures.setdefault("slices", {})[name] = comparisons.by_slice(first_label, masks, score, gains)
    return figures


def _stage(
    db: sql.Database, loaded: Model, request: Request, task: Task, needed: list[str], spec: str, clicks: str, say: Say
) -> None:
    """Reads the target rows of `spec` into the table _ROWS, with their `clicks` joined as in training."""
    logs = request.logs
    description = loaded.export.description
    unlabelled = True if logs.events else False if clicks else None
    tables = loaded.open(request, db, spec, say)
    has_times = bool(logs.time) and all(table.find(logs.time) for table in tables)
    weighted = bool(logs.weight) and any(table.find(logs.weight) for table in tables)
    queries = []
    for table in tables:
        cells = request.cells(table)
        cells |= outcomes.parse(
            table, task, logs, weighted, [task.labels[0], *needed], description.thresholds, unlabelled
        )
        if has_times:
            try:
                cells["time"] = f"coalesce({table.time(logs.time, logs.reading.time_format).value}, 0)::DOUBLE"
            except (
                UserError
            ):  # Unless there are clicks to join, times serve only to recognise rows that were trained on.
                if clicks or description.click_rows:
                    raise
                has_times = False
        path = db.scratch("rows.parquet")
        with table.selecting(cells, sources.in_domain(table, "test", logs)) as query:
            db.save(query, path)
        queries.append(f"FROM read_parquet({sql.path(path)})")
    db.run(f"CREATE TABLE {_ROWS} AS SELECT *, row_number() OVER () - 1 AS number FROM ({sql.union(queries)})")
    if not db.count(f"FROM {_ROWS}"):
        raise UserError(f"{spec}: there are no target rows")
    if not has_times:
        db.run(f"ALTER TABLE {_ROWS} DROP COLUMN IF EXISTS time")
        logs = dataclasses.replace(logs, time="")

    joiner = trackers.Joiner(db, logs, task.labels, request.columns.ids, [_ROWS])
    if logs.impressions:
        trackers.split_counts(db, _ROWS)
    elif clicks:
        read = joiner.click_reader()
        for file in open_all(db, readers.expand(clicks), logs.reading, request.wanted):
            read(Table(db, file))
        say(Note(joiner.mark().note(clicks)))
    elif not logs.events and joiner.has_click_rows(description.click_rows):
        say(Note(joiner.join_click_rows().note(spec)))


def _fingerprints(rows: pa.RecordBatch | pa.Table, request: Request) -> np.ndarray:
    return sketch.fingerprints(rows, request.columns.features, timed="time" in rows.schema.names)


def _rank(db: sql.Database, loaded: Model, request: Request) -> tuple[dict[str, Any], records.Batch]:
    """The figures of the staged events, and their "fingerprint"."""
    export = loaded.export
    events = db.table(f"FROM {_ROWS}")
    users = {name: cells for name, cells in request.tensors(events).items() if name not in export.catalogue}
    figures = ranking.measure({"export": export.scorer}, export.inputs, events, users, export.catalogue)
    return figures, {"fingerprint": _fingerprints(events, request)}


def _score(db: sql.Database, loaded: Model, request: Request, task: Task, spec: str) -> records.Batch:
    """Scores the staged rows. Returns their outcomes, "score" [rows, labels] and "fingerprint"."""

    def score(rows: pa.RecordBatch) -> records.Batch:
        raw = request.tensors(rows)
        names = ("baseline", "time", *map(outcomes.slice_name, task.slices))
        copied = {name: rows[name].to_numpy(False) for name in names if name in rows.schema.names}
        return copied | {
            "group": outcomes.codes(rows["group"]),
            "label": outcomes.labels(rows, len(task.labels)),
            "weight": rows["weight"].to_numpy(),
            "user": outcomes.users(rows, request.columns),
            "score": loaded.export(raw),
            "fingerprint": _fingerprints(rows, request),
        }

    batches = db.batches(f"FROM {_ROWS}", _BATCH_ROWS)
    parts = [part for _, part in map_by_user(score, batches, loaded.export.history_owner)]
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
