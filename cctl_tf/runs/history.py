"""A folder of nightly runs: how each live model did on the next rows, and whether the source still helps."""

import dataclasses
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from cctl_tf import files
from cctl_tf.arguments import checked
from cctl_tf.dataset import continuing, counted, kept, outcomes, records, sketch
from cctl_tf.dataset.manifest import Manifest
from cctl_tf.errors import Say, UserError
from cctl_tf.evaluation import drift, metrics
from cctl_tf.evaluation.intervals import Difference
from cctl_tf.features.columns import raw_tensors
from cctl_tf.io import sql
from cctl_tf.models.scoring import in_chunks
from cctl_tf.report import nights as report
from cctl_tf.report.results import RunResults
from cctl_tf.runs import chain, exporting
from cctl_tf.runs.folder import Run, check_not_stored
from cctl_tf.runs.ledger import Ledger
from cctl_tf.spec import TARGET

_MEASURED_ROWS = 100_000  # Of each night. They give an AUC to about 0.003.
_NEWEST_QUANTILE = 0.99  # Stands for the newest time that a model has learnt, as a few rows may have a wrong clock.


@checked
def history(
    runs: files.PathLike, output: files.PathLike | None = None, *, say: Say | None = None
) -> list[dict[str, Any]]:
    """Describes each run in a folder, in the order of their names, and writes a page of charts.

    Args:
        output: The page; by default history.html in that folder.
        say: Receives the table.

    Returns:
        For each night: its "name"; its "status" and the gate's "note"; the run that was "live" before it, with that
        model's "figures" on this night's rows and each of the "columns"' drift; the source's "gain", and the
        "pooled_gain" of all nights so far; and its own "updates". docs/formats.md has the details.
    """
    folder = os.fspath(runs)
    found = chain.runs_inside(folder)[::-1]
    if not found:
        why = "it is one run; give the folder that it is in" if chain.is_run(folder) else "there is no run in it"
        raise UserError(f"{folder} is no folder of runs: {why}")
    page = os.path.join(folder, "history.html") if output is None else os.fspath(output)
    check_not_stored(page)
    if not page.lower().endswith((".html", ".htm")):
        raise UserError(f"{page}: the page's name must end in .html")

    nights = []
    live = None
    gains: dict[str, Difference] = {}
    for run in found:
        night = _night(run, live)
        if run.finished and night["status"] != report.SPOILED and night["gain"]:
            # Nights that are judged on the same files count once.
            identity = run.data().manifest.origin.identity
            rows = identity["Logs.test" if run.results().verdict["split"] == "test" else "Logs.valid"]
            gains[rows or run.folder] = Difference.of(night["gain"]["value"], night["gain"]["error"])
        night["pooled_gain"] = dataclasses.asdict(pooled(list(gains.values()))) if gains else None
        nights.append(night)
        if night["status"] in (report.PUBLISHED, report.FINISHED):
            live = run
    files.write_text(page, report.render(nights, os.path.basename(os.path.abspath(folder))))
    if say:
        say(f"{report.summary(nights)}\nPage: {page}")
    return nights


def pooled(gains: Sequence[Difference]) -> Difference:
    """Their mean, weighted by precision. If they differ by more than their errors allow, its error grows to match."""
    values = np.array([gain.value for gain in gains])
    precisions = 1 / np.maximum([gain.error for gain in gains], np.finfo(np.float32).eps) ** 2
    mean = float(np.average(values, weights=precisions))
    dispersion = float(precisions @ (values - mean) ** 2) / max(len(gains) - 1, 1)
    return Difference.of(mean, math.sqrt(max(dispersion, 1) / precisions.sum()))


def _night(run: Run, live: Run | None) -> dict[str, Any]:
    night: dict[str, Any] = {"name": _name(run), "status": report.UNFINISHED, "note": "", "live": live and _name(live)}
    night |= {"figures": None, "columns": {}, "gain": None, "updates": None}
    if not run.finished:
        return night
    results = run.results()
    night |= {"status": _status(results), "gain": _gain(results), "updates": _updates(run)}
    if results.publication:
        night["note"] = results.publication.note
    if live and _reads_alike(live, run):
        with sql.Database() as db:
            rows, count = _unseen_rows(db, run, live)
            if len(rows):
                night["figures"], night["columns"] = _measure(live, rows, _newest_rows(db, live, count))
    return night


def _name(run: Run) -> str:
    return os.path.basename(run.folder)


def _status(results: RunResults) -> str:
    publication = results.publication
    if not publication:
        return report.FINISHED
    if publication.published:
        return report.PUBLISHED
    return report.SPOILED if publication.spoiled else report.HELD_BACK


def _gain(results: RunResults) -> dict[str, float] | None:
    """The source's gain in AUC or, for events alone, in NDCG."""
    gain = results.ranking["gain_over"].get("control") if results.ranking else results.verdict["gain"]
    return gain if gain and gain["error"] else None


def _updates(run: Run) -> dict[str, Any] | None:
    """How many updates counted rows, why others were held back, and the AUC that their rows had before each."""
    ledger = Ledger(run)
    if not ledger.entries:
        return None
    paths = [part.path for part in ledger.counted() if part.domain == TARGET]
    auc = None
    if paths and not run.data().manifest.has_events:
        rows = pa.concat_tables(files.read_parquet(path, ["label", "weight", "score"]) for path in paths)
        batch = {"label": outcomes.labels(rows, 1), "weight": rows["weight"].to_numpy(), "user": np.zeros(len(rows))}
        auc = metrics.auc(metrics.Outcomes.of(batch), rows["score"].to_numpy())
    held_back = [f"{entry.date}: {entry.held_back}" for entry in ledger.entries if entry.held_back]
    return {"count": ledger.number, "held_back": held_back, "auc": auc}


def _reads_alike(live: Run, run: Run) -> bool:
    """Whether the live model can score the run's rows, and they have its first label."""
    old, new = live.data().manifest, run.data().manifest
    inputs = [{(feature.staged, feature.kind) for feature in own.columns[TARGET].inputs} for own in (old, new)]
    return inputs[0] <= inputs[1] and old.task.labels[0] == new.task.labels[0] and new.has_target


def _unseen_rows(db: sql.Database, run: Run, live: Run) -> tuple[pa.Table, int]:
    """A sample of the run's staged target rows that the live model had not learnt in training, and their number."""
    data = run.data()
    manifest = data.manifest
    before = live.data()
    query = continuing.held_out(db, data, manifest.task)[TARGET]
    if manifest.timed and before.manifest.timed:
        training = kept.rows(db, data, manifest.task).get(TARGET)
        learnt = continuing.held_out(db, before, before.manifest.task)
        splits = [learnt[split] for split in live.results().refit_splits or () if split in learnt]
        newest = before.manifest.source_cut
        if splits:
            newest = db.row(f"SELECT quantile_disc(time, {_NEWEST_QUANTILE}) FROM ({sql.union(splits)})")[0]
        query = f"FROM ({sql.union([query, training] if training else [query])}) WHERE time >= {newest!r}::DOUBLE"
        query += "".join(f" AND time NOT IN (SELECT time FROM ({split}))" for split in splits)
    rows = db.table(sql.even_sample(db, query, _MEASURED_ROWS))
    learnt_rows = live.data(bool(live.results().refit)).manifest
    fingerprints = sketch.fingerprints(rows, learnt_rows.columns[TARGET].inputs, manifest.timed)
    is_seen = learnt_rows.trained_on.share_seen(fingerprints) > counted.LATE_SHARE
    return rows[:0] if is_seen else rows, db.count(query)


def _newest_rows(db: sql.Database, run: Run, count: int) -> pa.Table:
    """A sample of a run's last `count` target rows: a whole night's span the same hours as the next one's."""
    data = run.data()
    task = data.manifest.task
    parts = [continuing.held_out(db, data, task)[TARGET], kept.rows(db, data, task).get(TARGET)]
    newest = kept.newest(db, sql.union(filter(None, parts)), count, data.manifest.timed)
    return db.table(sql.even_sample(db, newest, _MEASURED_ROWS))


def _measure(
    live: Run, rows: pa.Table, usual_rows: pa.Table
) -> tuple[dict[str, Any], dict[str, dict[str, float | None]]]:
    """The live model's figures on some staged rows, before any update, and what has become of each of its inputs."""
    results = live.results()
    stage = live.stage(bool(results.refit))
    manifest = stage.data.manifest
    columns = manifest.columns[TARGET]
    with tf.device("CPU"):
        chosen = exporting.chosen_model(live, results, live.settings().serving, stage)
        encoder = stage.data.encoder(TARGET, [feature for feature in columns if feature.served])
        batch = {name: cells.numpy() for name, cells in encoder(raw_tensors(rows, columns.inputs)).items()}
        scores = in_chunks(chosen.in_graph, batch, ("ids", "numbers"))[:, 0]
    batch |= {"label": outcomes.labels(rows, 1), "weight": rows["weight"].to_numpy()}
    batch["user"] = outcomes.users(rows, columns)
    labelled = metrics.Outcomes.of(batch, 0, manifest.origin.logs["negative_rate"])
    figures = metrics.measure(labelled, scores)
    figures["click_rate"] = (
        float(np.average(labelled.label, weights=labelled.weight)) if labelled.weight.any() else None
    )

    usual = {name: cells.numpy() for name, cells in encoder(raw_tensors(usual_rows, columns.inputs)).items()}
    return figures, _columns(stage.data.manifest, usual, batch, rows)


def _columns(
    manifest: Manifest, usual: records.Batch, batch: records.Batch, rows: pa.Table
) -> dict[str, dict[str, Any]]:
    """Each input's "drift", where it has categories, and the share of its ids that are "unknown" to the model."""
    columns = manifest.columns[TARGET]
    described = {}
    for feature in columns.inputs:
        cells = columns.read(batch, feature.name)
        vocabulary = manifest.vocabularies.get(feature.vocabulary)
        moved = unknown = None
        is_counted = np.ones(len(rows), bool)
        if vocabulary and not vocabulary.hashed:
            is_given = rows[feature.staged].to_numpy(zero_copy_only=False) != ""
            unknown = int(np.sum(cells[is_given] == 0)) / max(int(np.sum(cells[is_given] >= 0)), 1)
            is_counted = ~is_given | (cells > 0).any(axis=1)  # Unknown ids have their own figure.
        if feature.categories(vocabulary.size if vocabulary else 0) and is_counted.any():
            before, after = (np.maximum(feature.category(columns.read(own, feature.name)), 0) for own in (usual, batch))
            moved = drift.population_stability(before, after[is_counted])
        described[feature.name] = {"drift": moved, "unknown": unknown}
    return described
