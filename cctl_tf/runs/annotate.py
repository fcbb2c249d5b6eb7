"""Writing rows back out with a model's scores or a selector's weights."""

import collections
import dataclasses
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from cctl_tf import files
from cctl_tf.arguments import checked
from cctl_tf.dataset import requests, sources
from cctl_tf.dataset.by_user import map_by_user
from cctl_tf.dataset.requests import Request
from cctl_tf.errors import Note, Say, UserError, nearest, silent
from cctl_tf.features import Feature
from cctl_tf.features.columns import Columns
from cctl_tf.io import frames, readers, sql, writers
from cctl_tf.io.cells import Parsed
from cctl_tf.io.tables import Table
from cctl_tf.runs import exporting, trust
from cctl_tf.runs.folder import MODEL, Run, check_not_stored
from cctl_tf.runs.ledger import Ledger
from cctl_tf.runs.loading import Model, load, run_folder_of
from cctl_tf.serving.explaining import Explainer
from cctl_tf.serving.scoring import IdCounts
from cctl_tf.serving.trained import Trained
from cctl_tf.settings import Reading, Serving
from cctl_tf.spec import SOURCE


@checked
def predict(
    model: files.PathLike,
    input: Any,
    output: files.PathLike | None = None,
    reading: Reading | None = None,
    *,
    explain: bool = False,
    say: Say | None = None,
) -> Any:
    """Writes the input's rows, in order, plus `score` and one for each further label.

    Args:
        explain: Add the columns of `serving.explaining`, which say what made each score. It needs a run folder.

    Returns:
        The number of rows; or with no `output` the rows themselves, as the kind of frame that `input` is.
    """
    loaded = load(model)
    export = loaded.export
    output = None if output is None else os.fspath(output)
    tell = say or silent
    explainer = _explainer(loaded) if explain else None
    added = dict.fromkeys(export.score_names, pa.float32()) | (explainer.types if explainer else {})
    id_counts: list[IdCounts] = []  # Of each batch, as several threads score at once
    with frames.scratch() as scratch, sql.Database() as db:
        request = loaded.request(reading).with_tables(scratch)
        spec = scratch.path(input, "input")
        check_output(output, [spec], request.logs.reading)

        def score(rows: pa.RecordBatch) -> list[Any]:
            raw = request.tensors(rows)
            if say:
                id_counts.append(export.count_ids(raw))
            scores = export(raw)
            return [*scores.T, *(explainer(raw, scores[:, 0]) if explainer else ())]

        tables = loaded.open(request, db, spec, tell)
        delivered = _annotate(tables, request.cells, score, export.history_owner, added, output, request.logs.separator)

    count = len(delivered) if output is None else delivered
    unknown: collections.Counter[str] = collections.Counter()
    blank: collections.Counter[str] = collections.Counter()
    for counts in id_counts:
        unknown += collections.Counter(counts.unknown)
        blank += collections.Counter(counts.blank)
    for totals, kind in ((unknown, "an unknown"), (blank, "no")):
        for name, rows in totals.items():
            tell(Note(f"{rows:,} of {count:,} rows have {kind} {name}."))
    return frames.like(input, delivered, added) if output is None else delivered


def _explainer(loaded: Model) -> Explainer:
    run = Run(run_folder_of(loaded, "--explain"))
    histories = loaded.export.description.histories
    serving = run.settings().serving if histories is None else Serving(histories)
    with tf.device("CPU"):
        return Explainer(exporting.chosen_model(run, run.results(), serving, Ledger(run).current()), serving.histories)


@checked
def weights(
    model: files.PathLike,
    input: Any,
    output: files.PathLike | None = None,
    reading: Reading | None = None,
    *,
    source: str | None = None,
    say: Say | None = None,
) -> Any:
    """Writes source rows, in order, plus the selector's `weight`, whichever model was exported.

    Args:
        source: The name of the source that they are from, if the run has several and their file's name does not tell.

    Returns:
        As `predict`.
    """
    run = Run(run_folder_of(model, "weights"))
    output = None if output is None else os.fspath(output)
    say = say or silent
    run.results()  # Raises if the folder holds no finished run.
    settings = run.settings()
    data = run.data()
    if not trust.has_selector(settings):
        raise UserError(f"{run.folder} was trained by {settings.method}, which has no selector; use cctl or paper")
    selector = Trained(data, settings, run.checkpoints(MODEL), SOURCE)
    encoder = data.encoder(SOURCE)
    columns = data.manifest.columns[SOURCE]
    known = data.manifest.source_names
    with frames.scratch() as scratch, sql.Database() as db:
        logs = dataclasses.replace(data.manifest.origin.flags, reading=reading or Reading())
        request = Request(Columns(columns.logged, columns.id_names), logs, renames=logs.renames()).with_tables(scratch)
        spec = scratch.path(input, "input")
        check_output(output, [spec], request.logs.reading)

        def cells(table: Table) -> dict[str, Parsed | str]:
            number = _source_number(known, table, request, source, say)
            features = {feature.staged: known.cells(table, feature, logs, number) for feature in request.columns}
            return features | {"source": f"{number}::INTEGER"}

        def weigh(rows: pa.RecordBatch) -> list[Any]:
            records = encoder(request.tensors(rows)) | {"source": rows["source"].to_numpy()}
            return [selector(records)]

        tables = request.open(db, spec, say)
        user = columns.ids.get("user") if selector.layout.architecture.tastes else None
        delivered = _annotate(tables, cells, weigh, user, {"weight": pa.float32()}, output, logs.separator)
    return frames.like(input, delivered, ["weight"]) if output is None else delivered


def _source_number(known: sources.Sources, table: Table, request: Request, named: str | None, say: Say) -> str:
    """Returns SQL for the index of the source that each of a file's rows is from.

    That is the `named` source; or else the one in the row's source column; or else one that the file's path names.
    """
    if named:
        if named not in known.names:
            raise UserError(f"the run has no source {named!r}; {nearest(named, known.names)}")
        return str(known.names.index(named))
    if len(known.names) == 1:
        return "0"
    if known.column and table.find(known.column):
        return f"coalesce({known.number(table, request.logs, 0)}, 0)"
    path = table.file.path
    for name in sources.path_parts(path):
        if name in known.names:
            return str(known.names.index(name))
    if known.column:
        say(Note(f"{path} has no column {known.column!r}, and is taken as {known.names[0]}'s; see --source."))
        return "0"
    raise UserError(f"{path}: say which source this is with --source, one of {', '.join(known.names)}")


def check_output(output: str | None, specs: Sequence[str], reading: Reading) -> None:
    """Raises if writing to `output` would overwrite an input, a table of users or items, or what a run has stored."""
    if output is None:
        return
    inputs: list[str] = []
    for spec in (*specs, reading.user_table, reading.item_table):
        if spec:
            inputs += readers.expand(spec)
    if os.path.realpath(output) in map(os.path.realpath, inputs):
        raise UserError(f"{output} is also an input; choose another --output")
    check_not_stored(output)


def _annotate(
    tables: list[Table],
    cells: Callable[[Table], Mapping[str, Parsed | str]],
    function: Callable[[pa.RecordBatch], list[Any]],
    user: Feature | None,
    added: Mapping[str, pa.DataType],
    output: str | None,
    separator: str,
) -> Any:
    """Copies the tables' rows to `output` with some columns added. Returns what `writers.deliver` does.

    Args:
        cells: Returns the SQL for each column of a table that `function` reads.
        function: Takes a batch of those columns, and returns the values of each new one, [rows].
        user: As for `map_by_user`.
        added: The names and types of the new columns.
    """
    feature_cells = [cells(table) for table in tables]
    copied_cells, as_json = writers.kept_columns(tables, output, list(added), separator)
    copied_names = list(copied_cells[0])
    # The copied columns are read under aliases, so that their names cannot clash with the features'.
    aliases = [f"own {index}" for index in range(len(copied_names))]

    def values_of(rows: pa.RecordBatch) -> list[Any]:
        return function(rows) if len(rows) else [np.zeros(0, object)] * len(added)

    def annotated(rows: pa.RecordBatch, values: list[Any]) -> pa.RecordBatch:
        columns = map(pa.array, values, added.values())
        return pa.record_batch([*rows.select(aliases).columns, *columns], [*copied_names, *added])

    def batches() -> Iterator[pa.RecordBatch]:
        for table, features, copied in zip(tables, feature_cells, copied_cells, strict=True):
            aliased = dict(zip(aliases, copied.values(), strict=True))
            yield from requests.batches(table, {**features, **aliased})

    scored = map_by_user(values_of, batches(), user)
    return writers.deliver(tables[0].db, itertools.starmap(annotated, scored), output, as_json)
