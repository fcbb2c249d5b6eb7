"""An export, loaded once to score many rows."""

import os
from typing import Any

import numpy as np

from cctl_tf import files
from cctl_tf.dataset import requests
from cctl_tf.dataset.requests import Request
from cctl_tf.errors import UserError, nearest, silent
from cctl_tf.features.columns import raw_tensors
from cctl_tf.io import frames, sql
from cctl_tf.io.parallel import map_ahead
from cctl_tf.runs.folder import Run
from cctl_tf.serving.scoring import DESCRIPTION, Export, live_version
from cctl_tf.settings import Logs, Reading
from cctl_tf.spec import parse_names


class Model:
    """A loaded export."""

    def __init__(self, export: Export) -> None:
        self.export, self.labels = export, export.description.labels

    def request(self, reading: Reading | None, **flags: Any) -> Request:
        """How to read rows for it."""
        logs = Logs(**self.export.description.logs | flags, reading=reading or Reading())
        others = [
            *self.labels,
            logs.weight,
            logs.time,
            logs.group,
            logs.baseline,
            logs.domain_column,
            *parse_names(logs.slices),
        ]
        return Request(self.export.inputs, logs, [name for name in others if name])

    def predict(self, rows: Any, reading: Reading | None = None, label: str | None = None) -> np.ndarray:
        """The score of each row, [rows], in order.

        Args:
            rows: An Arrow table, a pandas or Polars frame, or files.
            label: One of `labels`; the first by default.
        """
        if label is not None and label not in self.labels:
            raise UserError(f"the model has no label {label!r}; {nearest(label, self.labels)}")
        with frames.as_files(rows=rows, reading=reading) as (spec, reading), sql.Database() as db:
            request = self.request(reading)
            batches = (
                b for table in request.open(db, spec, silent) for b in requests.batches(table, request.cells(table))
            )
            scores = list(map_ahead(lambda batch: self.export(raw_tensors(batch, request.columns)), batches))
        return np.concatenate(scores)[:, self.labels.index(label) if label else 0]


def load(model: files.PathLike) -> Model:
    """The newest export of a run folder or under a base path, or one version's folder."""
    folder = os.fspath(model)
    if files.gfile.exists(os.path.join(folder, DESCRIPTION)):
        return Model(Export(folder))
    found = live_version(os.path.join(folder, "export")) or live_version(folder)
    if not found:
        Run(folder).results()  # Says what is wrong with a folder that is no finished run.
        raise UserError(f"{folder} has no export; make one with `cctl-tf export`")
    return Model(Export(found))
