"""Finding an export and scoring through it."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, Final, NamedTuple

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from cctl_tf import files
from cctl_tf.dataset.sketch import Sketch
from cctl_tf.errors import UserError
from cctl_tf.features import Feature
from cctl_tf.features.columns import Columns
from cctl_tf.migrations import exports as migrations
from cctl_tf.serving.signatures import DEFAULT, WITH_HISTORIES, WITH_HISTORY, argument_name, history_inputs, score_names
from cctl_tf.serving.traced import scorer_of
from cctl_tf.spec import Thresholds, parse_names

FORMAT: Final = 3
DESCRIPTION: Final = "assets.extra/cctl_tf.json"
_MOST_ERROR_CHARACTERS = 300  # TensorFlow's errors can be very long.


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
        least_aucs: For each label and held-out split, the AUC less two standard errors. Format 2 lacks it and the rest.
        thresholds: Those of the target's labels.
        blank_shares: For each input, the share of the training rows in which it was missing.
        top_shares: For the user and the item id, the share of the training rows with their commonest value.
        click_rows: Whether the target logged each click as a row of its own.
        histories: `Serving.histories`.
        update: The number of the run's update that wrote it, or 0.
        graph: A digest of all that shapes an update's graph. The next update's export may then have the same one.
    """

    columns: list[dict[str, Any]]
    ids: dict[str, str]
    logs: dict[str, Any]
    run: str
    valid_aucs: dict[str, float | None] = dataclasses.field(default_factory=dict)
    counts: list[float] = dataclasses.field(default_factory=lambda: [0, 0])
    trained_on: dict[str, Any] = dataclasses.field(default_factory=dict)
    least_aucs: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)
    thresholds: Thresholds = dataclasses.field(default_factory=list)
    blank_shares: dict[str, float] = dataclasses.field(default_factory=dict)
    top_shares: dict[str, float] = dataclasses.field(default_factory=dict)
    click_rows: bool = False
    histories: bool | None = None
    update: int = 0
    graph: str = ""
    format: int = FORMAT

    @property
    def inputs(self) -> Columns:
        return Columns([Feature.from_dict(column) for column in self.columns], self.ids)

    @property
    def labels(self) -> list[str]:
        return parse_names(self.logs["label"])

    def least_auc(self, label: str, split: str) -> float | None:
        """Returns a lower bound on the AUC to expect on rows like the export's "valid" or "test" rows."""
        by_split = self.least_aucs.get(label, {})
        return by_split.get(split) or by_split.get("valid") or self.valid_aucs.get(label)

    @property
    def sketch(self) -> Sketch:
        return Sketch(**self.trained_on)

    @classmethod
    def read(cls, folder: str) -> "Description":
        path = os.path.join(folder, DESCRIPTION)
        if not files.gfile.exists(path):
            raise UserError(f"{folder} is not an export of cctl-tf: it has no {DESCRIPTION}")
        return cls(**migrations.upgrade(files.read_json(path, FORMAT)))


def made_by(export: str) -> str | None:
    """Returns the digest of the run that wrote an export, or None if the folder is no export of cctl-tf."""
    if not files.gfile.exists(os.path.join(export, DESCRIPTION)):
        return None
    return Description.read(export).run


def live_version(base: str) -> str | None:
    """Returns the highest-numbered folder under `base` that holds a SavedModel, or None if there is none."""
    names = sorted((name for name in files.entries(base) if name.isdecimal()), key=int, reverse=True)
    folders = (os.path.join(base, name) for name in names)
    return next((folder for folder in folders if files.gfile.exists(os.path.join(folder, "saved_model.pb"))), None)


class IdCounts(NamedTuple):
    """Numbers of rows, by column.

    Attributes:
        unknown: With an id that the export does not know. A blank is no such id, and hashed columns are left out.
            Format 2 counts only the user and the item id, and format 1 nothing.
        blank: With no user id, and with no item id.
    """

    unknown: dict[str, int]
    blank: dict[str, int]


class Export:
    """An export's `serving_default`: from raw columns to scores, [rows, labels].

    Attributes:
        history_inputs: The names of the inputs that bring a user's latest clicks, in the target and in the sources.
        taken_histories: Those of them that it has. Columns that include one go to the signature that takes it.
        scorer: It, for retrieval.
        catalogue: The raw columns of the target's items, the most clicked first. It is empty if it has none.
    """

    def __init__(self, folder: str) -> None:
        self.description = Description.read(folder)
        self.inputs = self.description.inputs
        self.score_names = score_names(self.description.labels)
        try:
            self._loaded = tf.saved_model.load(folder)
        except (tf.errors.OpError, OSError, ValueError, IndexError, DecodeError) as error:
            reason = str(error).strip().splitlines()[0][:_MOST_ERROR_CHARACTERS]
            raise UserError(f"{folder}: the export is damaged: {reason}") from error
        self.history_inputs = history_inputs(self.inputs)
        signatures = [name for name in (WITH_HISTORY, WITH_HISTORIES) if name in self._loaded.signatures]
        self.taken_histories = self.history_inputs[: len(signatures)]
        self.scorer = scorer_of(self, getattr(self._loaded, "retrieval", {}), self.inputs.id_names, self.history_inputs)
        self.catalogue = {name: cells.read_value() for name, cells in getattr(self._loaded, "catalogue", {}).items()}

    @property
    def history_owner(self) -> Feature | None:
        """The user id, if scoring reads users' histories."""
        return self.inputs.ids.get("user") if self.taken_histories else None

    def __call__(self, raw: Mapping[str, tf.Tensor]) -> np.ndarray:
        columns = {feature.name: raw[feature.name] for feature in self.inputs}
        # Each signature takes one history more than the one before it. A blank stands for the stored history.
        needed = max((number for number, name in enumerate(self.taken_histories, 1) if name in raw), default=0)
        columns |= {name: raw.get(name, tf.constant([""])) for name in self.taken_histories[:needed]}
        signature = self._loaded.signatures[(DEFAULT, WITH_HISTORY, WITH_HISTORIES)[needed]]
        outputs = signature(**{argument_name(name): column for name, column in columns.items()})
        return np.stack([outputs[name].numpy() for name in self.score_names], axis=1)

    def count_ids(self, raw: Mapping[str, tf.Tensor]) -> IdCounts:
        blank = {name: int(tf.math.count_nonzero(raw[name] == "")) for name in self.inputs.id_names.values()}
        count_unknown = getattr(self._loaded, "count_unknown", None)
        if not count_unknown:
            return IdCounts({}, blank)
        counts = count_unknown({name: raw[name] for name in count_unknown.input_signature[0]})
        # The stored function counts a blank user or item id too.
        return IdCounts({name: int(rows) - blank.get(name, 0) for name, rows in counts.items()}, blank)
