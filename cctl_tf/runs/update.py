"""Counting newer rows into a finished run, and writing its next export."""

import dataclasses
import datetime
import functools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf

from cctl_tf import files
from cctl_tf.arguments import checked
from cctl_tf.dataset import further, launch, new_rows, origin
from cctl_tf.errors import Note, Say, UserError, silent
from cctl_tf.io import frames, sql
from cctl_tf.report.results import Publication
from cctl_tf.runs import chain, exporting, publish, refit, update_checks
from cctl_tf.runs.findings import Finding
from cctl_tf.runs.folder import Run, Stage, models
from cctl_tf.runs.ledger import Entry, Ledger
from cctl_tf.runs.loading import run_folder_of
from cctl_tf.serving.scoring import Description, live_version
from cctl_tf.settings import Logs, Reading, Serving
from cctl_tf.spec import DOMAINS, SOURCE, TARGET
from cctl_tf.training.counting_on import count_on

KEPT_EXPORTS = 3  # The one that is live, one that a server may still be unloading, and one to roll back to


@checked
def update(
    model: files.PathLike,
    source: Any = None,
    target: Any = None,
    export_dir: files.PathLike | None = None,
    reading: Reading | None = None,
    *,
    source_clicks: Any = None,
    target_clicks: Any = None,
    keep: int = KEPT_EXPORTS,
    force: bool = False,
    say: Say | None = None,
) -> dict[str, Any]:
    """Counts newer rows into a finished run, trains nothing, and writes the run's next export.

    Files and rows that the run has counted are passed over, and so are files that an earlier update held back.

    Args:
        model: A run folder. Given a folder of runs, it takes the one that is live under `export_dir`, or else the
            newest that passed its checks.
        source, target, source_clicks, target_clicks: As in `Logs`. They are read as the run's own logs were.
        export_dir: A base path to publish under, unless another run's model is live there.
        keep: How many of the updates' exports stay, in the run's folder and under `export_dir`.
        force: Count the rows even if they look broken, or were held back before.

    Returns:
        The "rows" that were counted of each domain, the run's newest "export", whether the rows were "held_back", and a
        "note". With `export_dir` also the "published" folder, or None.
    """
    if keep < 1:
        raise UserError(f"--keep must be at least 1, got {keep}")
    base = None if export_dir is None else os.fspath(export_dir)
    if base:
        files.check_folder(base)
    run = chain.run_to_update(run_folder_of(model, "update"), base)
    given = {SOURCE: source, TARGET: target, "source_clicks": source_clicks, "target_clicks": target_clicks}
    with files.locked(run.folder), frames.scratch() as scratch, tf.device("CPU"):
        ledger = Ledger(run)
        logs = scratch.logs(new_rows.logs_of(run.data().manifest, given, reading))
        entry = _update(run, ledger, logs, force, say or silent)
        export = live_version(run.path("export")) or ""
        is_counted = bool(entry and entry.number)
        result: dict[str, Any] = {
            "rows": entry.rows if entry and is_counted else {},
            "export": export,
            "held_back": bool(entry and entry.held_back),
            "note": entry.held_back if entry else "",
        }
        publish.prune(run.path("export"), keep)
        if base:
            publication = Publication(None, result["note"])
            if not result["held_back"]:
                publication = publish.publish_update(run, export, base, keep, is_new=is_counted)
            result |= {"published": publication.published, "note": publication.note}
        return result


def _update(run: Run, ledger: Ledger, logs: Logs, force: bool, say: Say) -> Entry | None:
    """Returns what it has added to the ledger, if there were any new files."""
    data = run.data()
    results = run.results()
    digests = origin.digests_of_logs(logs, say)
    held_back = {digest for entry in ledger.entries if entry.held_back for digest in entry.files}
    known = {digest for entry in ledger.entries if not entry.held_back for digest in entry.files}
    trained = run.data(run.goes_on_from_refit).manifest.origin
    known.update(digests[path] for path in trained.trained_paths(digests))
    broken = [] if force else [path for path, digest in digests.items() if digest in held_back - known]
    if broken:
        say(Note(f"{len(broken):,} of the files were held back before, and were skipped; --force counts them."))
    new = {path: digest for path, digest in digests.items() if digest not in known and path not in broken}
    if not new:
        return None

    with sql.Database() as db:
        staged = new_rows.stage(db, logs, digests.keys() - new.keys(), data, results.refit_splits, ledger.counted())
        for note in staged.notes:
            say(Note(note))
        queries = {domain: f"SELECT *, place AS key FROM ({staged.rows[domain]})" for domain in DOMAINS}
        tables = {domain: table for domain, query in queries.items() if len(table := db.table(query))}
        newest = {domain: db.row(f"SELECT max(time) FROM ({queries[domain]})")[0] for domain in tables}
        date = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%d %H:%M UTC")
        entry = Entry(0, date, sorted(set(new.values())), {name: len(rows) for name, rows in tables.items()}, newest)
        if tables:
            entry = _check_and_count(db, run, ledger, entry, queries, tables, force)
    ledger.add(entry)
    return entry


def _check_and_count(
    db: sql.Database,
    run: Run,
    ledger: Ledger,
    entry: Entry,
    queries: dict[str, str],
    tables: dict[str, pa.Table],
    force: bool,
) -> Entry:
    """Writes all that the next update consists of, unless its rows look broken. Returns its entry for the ledger."""
    before = ledger.current()
    after = ledger.stage(ledger.number + 1)
    folder = os.path.dirname(after.data_folder)
    files.remove(folder)  # An update that was killed may have left it.
    with ThreadPoolExecutor(1) as pool, files.replacing(folder) as partial:
        checking = pool.submit(_check, run, before, tables)
        _count(
            db, run, before, queries, dataclasses.replace(after, data_folder=f"{partial}/data", prefix=f"{partial}/")
        )
        found, scores = checking.result()
    if found and not force:
        return dataclasses.replace(entry, held_back=found[0].text)  # The ledger then deletes that folder.

    for domain, table in tables.items():
        with files.replacing(ledger.rows_path(after.update, domain)) as partial:
            pq.write_table(table.append_column("score", pa.array(scores)) if domain == TARGET else table, partial)
    write = functools.partial(exporting.write_update, run, run.results(), _serving(run), after, _newest_export(run))
    export = publish.add_version(run.path("export"), write)
    return dataclasses.replace(entry, number=after.update, export=os.path.basename(export))


def _check(run: Run, stage: Stage, tables: dict[str, pa.Table]) -> update_checks.Checked:
    found: list[Finding] = []
    scores = np.zeros(0)
    with tf.device("CPU"):
        if TARGET in tables:
            live = exporting.chosen_model(run, run.results(), _serving(run), stage)
            found, scores = update_checks.check_target(tables[TARGET], live, _description(run))
        if SOURCE in tables:
            found += update_checks.check_source(tables[SOURCE], run.data())
    return update_checks.Checked(found, scores)


def _newest_export(run: Run) -> str:
    export = live_version(run.path("export"))
    if not export:
        raise UserError(f"{run.folder} has no export; make one with `cctl-tf export`")
    return export


def _description(run: Run) -> Description:
    return Description.read(_newest_export(run))


def _serving(run: Run) -> Serving:
    """The run's settings, unless it was last exported without its histories."""
    serving = run.settings().serving
    has_histories = _description(run).histories
    return serving if has_histories is None else dataclasses.replace(serving, histories=has_histories)


def _count(db: sql.Database, run: Run, before: Stage, queries: dict[str, str], after: Stage) -> None:
    settings = run.settings()
    manifest = before.data.manifest
    if not manifest.has_target:
        stand_ins = launch.as_stand_ins(queries[SOURCE], manifest.columns[TARGET], manifest.list_separator)
        queries = queries | {TARGET: sql.union([queries[TARGET], stand_ins])}
    data = further.write(db, before.data, queries, after.data_folder, settings.preparation, is_update=True)
    for name in run.results().served_models:
        earlier = refit.earlier_model(run, name, before)
        count_on(earlier, data, models(settings)[name], after.checkpoints(name), is_update=True)
