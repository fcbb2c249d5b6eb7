"""Finding an export and scoring through it."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, Final

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from cctl_tf import files
from cctl_tf.dataset.sketch import Sketch
from cctl_tf.errors import UserError
from cctl_tf.features import Feature
from cctl_tf.features.columns import Columns
from cctl_tf.serving.signatures import DEFAULT, argument_name, score_names
from cctl_tf.spec import parse_names

FORMAT: Final = 2
DESCRIPTION: Final = "assets.extra/cctl_tf.json"


@dataclasses.dataclass(frozen=True)
class Description:
    """What it takes to read files of rows for an export. Serving itself does not need it.

    Attributes:
        columns: Each input's feature.
        ids: The user and item id columns.
        logs: How the training logs gave their label, weight and so on.
        run: Tells which run this came from.
        valid_aucs: Each label's AUC on that run's validation rows. Format 1 lacks this and what follows.
        counts: The clicks and non-clicks among the target's training rows.
        trained_on: A `sketch.Sketch` of those rows.
    """

    columns: list[dict[str, Any]]
    ids: dict[str, str]
    logs: dict[str, Any]
    run: str
    valid_aucs: dict[str, float | None] = dataclasses.field(default_factory=dict)
    counts: list[float] = dataclasses.field(default_factory=lambda: [0, 0])
    trained_on: dict[str, Any] = dataclasses.field(default_factory=dict)
    format: int = FORMAT

    @property
    def inputs(self) -> Columns:
        return Columns([Feature.from_dict(column) for column in self.columns], self.ids)

    @property
    def labels(self) -> list[str]:
        return parse_names(self.logs["label"]) if self.format > 1 else [self.logs["label"]]

    @property
    def sketch(self) -> Sketch:
        return Sketch(**self.trained_on)

    @classmethod
    def read(cls, folder: str) -> "Description":
        if not files.gfile.exists(path := os.path.join(folder, DESCRIPTION)):
            raise UserError(f"{folder} is not an export of cctl-tf: it has no {DESCRIPTION}")
        return cls(**files.read_json(path, FORMAT))


def live_version(base: str) -> str | None:
    """The newest whole version under a base path."""
    names = sorted((name for name in files.entries(base) if name.isdecimal()), key=int, reverse=True)
    folders = (os.path.join(base, name) for name in names)
    return next((folder for folder in folders if files.gfile.exists(os.path.join(folder, "saved_model.pb"))), None)


class Export:
    """An export's `serving_default`: from raw columns to scores, [rows, labels]."""

    def __init__(self, folder: str) -> None:
        self.description = Description.read(folder)
        self.inputs, self.score_names = self.description.inputs, score_names(self.description.labels)
        try:
            self._loaded = tf.saved_model.load(folder)
        except (tf.errors.OpError, OSError, ValueError, IndexError, DecodeError) as error:
            raise UserError(f"{folder}: the export is damaged: {str(error).strip().splitlines()[0][:300]}") from error

    def __call__(self, raw: Mapping[str, tf.Tensor]) -> np.ndarray:
        found = self._loaded.signatures[DEFAULT](**{argument_name(one.name): raw[one.name] for one in self.inputs})
        return np.stack([found[name].numpy() for name in self.score_names], axis=1)

    def count_unknown(self, raw: Mapping[str, tf.Tensor]) -> dict[str, int]:
        """By the names of the user and the item id, the rows whose id it does not know. Format 1 cannot tell."""
        if not (count := getattr(self._loaded, "count_unknown", None)):
            return {}
        return {name: int(rows) for name, rows in count({name: raw[name] for name in count.input_signature[0]}).items()}
