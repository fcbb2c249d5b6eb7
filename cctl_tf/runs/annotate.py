"""Writing rows back out with a model's scores or a selector's weights."""

import collections
import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from cctl_tf import files
from cctl_tf.arguments import checked
from cctl_tf.dataset import requests, sources
from cctl_tf.dataset.requests import Request
from cctl_tf.errors import Note, Say, UserError, nearest, silent
from cctl_tf.features.columns import Columns
from cctl_tf.io import frames, readers, sql, writers
from cctl_tf.io.cells import Parsed
from cctl_tf.io.parallel import map_ahead
from cctl_tf.io.tables import Table
from cctl_tf.runs import trust
from cctl_tf.runs.folder import MODEL, Run, check_not_stored
from cctl_tf.runs.loading import load
from cctl_tf.serving.trained import Trained
from cctl_tf.settings import Reading
from cctl_tf.spec import SOURCE


@checked
def predict(
    model: files.PathLike, input: Any, output: files.PathLike, reading: Reading | None = None, *, say: Say | None = None
) -> int:
    """Writes the input's rows, in order, plus `score` and one for each further label. Returns how many there were."""
    loaded, unknown, tell = load(model), list[dict[str, int]](), say or silent
    with frames.scratch() as scratch, sql.Database() as db:
        request, export = loaded.request(reading).with_tables(scratch), loaded.export
        check_output(output := os.fspath(output), [spec := scratch.path(input, "input")], request.logs.reading)

        def score(rows: pa.RecordBatch) -> np.ndarray:
            raw = request.tensors(rows)
            unknown.append(export.count_unknown(raw) if say else {})
            return export(raw)

        tables = loaded.open(request, db, spec, tell)
        count = _annotate(tables, request.cells, score, export.score_names, output, request.logs.separator)
    for name, rows in sum(map(collections.Counter, unknown), collections.Counter[str]()).items():
        kind = "unknown or empty" if name in export.inputs.id_names.values() else "unknown"
        tell(Note(f"{rows:,} of {count:,} rows have an {kind} {name}."))
    return count


@checked
def weights(
    model: files.PathLike,
    input: Any,
    output: files.PathLike,
    reading: Reading | None = None,
    *,
    source: str | None = None,
    say: Say | None = None,
) -> int:
    """Writes source rows, in order, plus the selector's `weight`, whichever model was exported.

    Args:
        source: The name of the source that they are from, if the run has several and their file's name does not tell.
    """
    run, say = Run(model), say or silent
    run.results()
    settings, data = run.settings(), run.data()
    if not trust.has_selector(settings):
        raise UserError(f"{run.folder} was trained by {settings.method}, which has no selector; use cctl or paper")
    selector, encoder = Trained(data, settings, run.checkpoints(MODEL), SOURCE), data.encoder(SOURCE)
    columns, known = data.manifest.columns[SOURCE], data.manifest.source_names
    with frames.scratch() as scratch, sql.Database() as db:
        logs = dataclasses.replace(data.manifest.origin.flags, reading=reading or Reading())
        request = Request(Columns(columns.logged, columns.id_names), logs, renames=logs.renames()).with_tables(scratch)
        check_output(output := os.fspath(output), [spec := scratch.path(input, "input")], request.logs.reading)

        def cells(table: Table) -> dict[str, Parsed | str]:
            number = _source_number(known, table, request, source, say)
            own = {feature.staged: known.cells(table, feature, logs, number) for feature in request.columns}
            return own | {"source": f"{number}::INTEGER"}

        def weigh(rows: pa.RecordBatch) -> np.ndarray:
            records = encoder(request.tensors(rows)) | {"source": rows["source"].to_numpy()}
            return selector(records)[:, None]

        return _annotate(request.open(db, spec, say), cells, weigh, ["weight"], output, logs.separator)


def _source_number(known: sources.Sources, table: Table, request: Request, named: str | None, say: Say) -> str:
    """SQL for the source of a file's rows: the `named` one, or by the source column, or by the file's path."""
    if named and named not in known.names:
        raise UserError(f"the run has no source {named!r}; {nearest(named, known.names)}")
    if named or len(known.names) == 1:
        return str(known.names.index(named) if named else 0)
    if known.column and table.find(known.column):
        return f"coalesce({known.number(table, request.logs, 0)}, 0)"
    if by_path := [name for name in sources.path_parts(table.file.path) if name in known.names]:
        return str(known.names.index(by_path[0]))
    if known.column:
        say(
            Note(f"{table.file.path} has no column {known.column!r}, and is taken as {known.names[0]}'s; see --source.")
        )
        return "0"
    raise UserError(f"{table.file.path}: say which source this is with --source, one of {', '.join(known.names)}")


def check_output(output: str, specs: Sequence[str], reading: Reading) -> None:
    inputs = [
        path for spec in (*specs, reading.user_table, reading.item_table) if spec for path in readers.expand(spec)
    ]
    if os.path.realpath(output) in map(os.path.realpath, inputs):
        raise UserError(f"{output} is also an input; choose another --output")
    check_not_stored(output)


def _annotate(
    tables: list[Table],
    cells: Callable[[Table], Mapping[str, Parsed | str]],
    function: Callable[[pa.RecordBatch], np.ndarray],
    added: list[str],
    output: str,
    separator: str,
) -> int:
    """`function` takes rows that are staged by `cells`, and returns [rows, len(added)]."""
    staged = [cells(table) for table in tables]
    kept, as_json = writers.kept_columns(tables, output, added, separator)
    own = [f"own {place}" for place in range(len(kept[0]))]  # Apart from the staged columns' names

    def annotated(rows: pa.RecordBatch) -> pa.RecordBatch:
        values = function(rows) if len(rows) else np.zeros((0, len(added)), np.float32)
        return pa.record_batch([*rows.select(own).columns, *map(pa.array, values.T)], [*kept[0], *added])

    batches = (
        rows
        for table, features, columns in zip(tables, staged, kept, strict=True)
        for rows in requests.batches(table, {**features, **dict(zip(own, columns.values(), strict=True))})
    )
    return writers.write(tables[0].db, map_ahead(annotated, batches), output, as_json)
