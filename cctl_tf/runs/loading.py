"""An export, loaded once to score many rows."""

import itertools
import os
import warnings
from typing import Any

import numpy as np
import pyarrow as pa

from cctl_tf import files
from cctl_tf.arguments import checked
from cctl_tf.dataset import requests
from cctl_tf.dataset.by_user import map_by_user
from cctl_tf.dataset.requests import Request
from cctl_tf.errors import Note, Say, UserError, nearest, silent
from cctl_tf.features.kinds.lists import Sequence
from cctl_tf.io import frames, sql
from cctl_tf.io.tables import Table
from cctl_tf.report import notebook
from cctl_tf.runs.folder import Run
from cctl_tf.serving.scoring import DESCRIPTION, Export, live_version
from cctl_tf.settings import Logs, Reading
from cctl_tf.spec import parse_names


class Model:
    """A loaded export. Wherever a function takes a `model`, this does too."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.export = Export(folder)
        self.labels = self.export.description.labels
        self._exports, _ = os.path.split(folder.rstrip("/") if files.is_remote(folder) else os.path.abspath(folder))

    def __fspath__(self) -> str:
        return self.folder

    def _repr_html_(self) -> str | None:
        return notebook.report_frame(self.run_folder) if self.run_folder else None

    @property
    def run_folder(self) -> str | None:
        """That of the run which it was loaded from; None for an export alone."""
        run = Run(os.path.dirname(self._exports))
        return run.folder if os.path.basename(self._exports) == "export" and run.finished else None

    def request(self, reading: Reading | None, **flags: Any) -> Request:
        """Returns how to read rows for this model. `flags` replace those of `Logs` that the export recorded."""
        logs = Logs(**self.export.description.logs | flags, reading=reading or Reading())
        other_columns = [*self.labels, logs.weight, logs.time, logs.group, logs.baseline, logs.domain_column]
        other_columns += [logs.impressions, *self.export.history_inputs, *parse_names(logs.slices)]
        return Request(
            self.export.inputs,
            logs,
            [name for name in other_columns if name],
            histories=[Sequence(name, "user") for name in self.export.taken_histories],
        )

    def open(self, request: Request, db: sql.Database, spec: str, say: Say) -> list[Table]:
        """Opens rows to score, and says what becomes of a column of histories in them."""
        tables = request.open(db, spec, say)
        for history in self._given_histories(tables):
            if history in self.export.taken_histories:
                where = " in the source" if history == self.export.history_inputs[1] else ""
                say(Note(f"The column {history} is taken as the items that each row's user has just clicked{where}."))
            else:
                say(
                    Note(
                        f"The column {history} is not read, as this model has no histories that such clicks could join."
                    )
                )
        return tables

    def _given_histories(self, tables: list[Table]) -> list[str]:
        return [name for name in self.export.history_inputs if any(table.find(name) for table in tables)]

    @checked
    def predict(self, rows: Any, reading: Reading | None = None, label: str | None = None) -> np.ndarray:
        """Returns the score of each row, [rows], in order. It warns of a column whose values it mostly does not know.

        Args:
            rows: Files; a pandas, Polars or Arrow frame; a dict of columns; or one dict for each row. The columns
                `history` and `source_history` are used as the signature `with_histories` uses them.
            label: One of `labels`; the first by default.
        """
        if label is not None and label not in self.labels:
            raise UserError(f"the model has no label {label!r}; {nearest(label, self.labels)}")
        with frames.scratch() as scratch, sql.Database() as db:
            request = self.request(reading).with_tables(scratch)
            tables = request.open(db, scratch.path(rows, "rows", request.wanted), silent)
            for history in self._given_histories(tables):
                if history not in self.export.taken_histories:
                    raise UserError(
                        f"this model has no histories that the clicks in the column {history!r} could join; drop it"
                    )
            batches = (batch for table in tables for batch in requests.batches(table, request.cells(table)))
            first = next(batches)
            self._warn_of_unknown_values(first, request)
            scored = map_by_user(
                lambda rows: self.export(request.tensors(rows)),
                itertools.chain([first], batches),
                self.export.history_owner,
            )
            label_index = self.labels.index(label) if label else 0
            return np.concatenate([scores[:, label_index] for _, scores in scored])

    def _warn_of_unknown_values(self, rows: pa.RecordBatch, request: Request) -> None:
        """Warns of each column in which most rows have a value that the model does not know.

        The text holds no figure, so that Python shows it once, however often a server calls.
        """
        for name, count in self.export.count_ids(request.tensors(rows)).unknown.items():
            if count > len(rows) / 2:
                message = f"Most rows have a {name} that the model does not know. Is it spelt as in the logs?"
                warnings.warn(message, stacklevel=4)  # The caller of `predict`


def run_folder_of(model: files.PathLike, purpose: str) -> files.PathLike:
    """Returns a path as it is, and a loaded model's run folder. The error for one without names the `purpose`."""
    if not isinstance(model, Model):
        return model
    if not model.run_folder:
        raise UserError(f"{model.folder} is an export alone, and {purpose} needs the checkpoints of its run folder")
    return model.run_folder


@checked
def load(model: files.PathLike) -> Model:
    """Loads one version's folder, or the newest export of a run folder or under a base path."""
    if isinstance(model, Model):
        return model
    folder = os.fspath(model)
    if files.gfile.exists(os.path.join(folder, DESCRIPTION)):
        return Model(folder)
    newest = live_version(os.path.join(folder, "export")) or live_version(folder)
    if not newest:
        Run(folder).results()  # Raises, with the reason, if the folder holds no finished run.
        raise UserError(f"{folder} has no export; make one with `cctl-tf export`")
    return Model(newest)
