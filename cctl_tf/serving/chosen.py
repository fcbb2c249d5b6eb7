"""What an export computes: the calibrated scores of the chosen model."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from cctl_tf.dataset.prepared import Prepared
from cctl_tf.dataset.records import Batch
from cctl_tf.evaluation.calibration import Calibration
from cctl_tf.layers.tables import read_rows
from cctl_tf.models.layout import Layout
from cctl_tf.serving.trained import Trained
from cctl_tf.settings import Settings
from cctl_tf.spec import TARGET
from cctl_tf.statistics.encodings import Block
from cctl_tf.statistics.encodings.sums import ROWS
from cctl_tf.storage.checkpoints import Checkpoints


def _counted_only_in_sources(checkpoints: Checkpoints, layout: Layout, encoding_index: int) -> np.ndarray:
    """Returns, for each index of a column, whether its target encoding counted source rows and no target row."""
    stored = checkpoints.statistics(layout)
    # These are the first label's blocks. Domain 0 is the target, and the sources follow it.
    blocks = [Block(0, domain, encoding_index) for domain in range(1 + layout.sources)]
    target_rows, *source_rows = (stored.array(f"sums/{block.name}")[:, ROWS] for block in blocks)
    is_source_only = (target_rows == 0) & (sum(source_rows) > 0)
    is_source_only[0] = False  # Index 0 stands for a missing id.
    return is_source_only


class SourceOnlyIds:
    """Tells which of the target's records have a shared id that only sources have training rows of.

    Attributes:
        tables: For each column that has any such id, whether each index is one.
    """

    def __init__(self, data: Prepared, settings: Settings, checkpoints: Checkpoints) -> None:
        self._columns = data.manifest.columns[TARGET]
        layout = checkpoints.layout(data.manifest, settings)
        self.tables: dict[str, tf.Variable] = {}
        shared_ids = [feature for feature in self._columns.inputs if feature.is_id and feature.shared]
        for feature in shared_ids:
            vocabulary = data.manifest.vocabularies[feature.vocabulary]
            encoding_indexes = [
                index
                for index, encoding in enumerate(layout.architecture.encodings)
                if encoding.columns == [feature.name]
            ]
            # A listed vocabulary has each id's rows. For a hashed one, the target encodings have them.
            if vocabulary.hashed and encoding_indexes and layout.architecture.source_encodings:
                is_source_only = _counted_only_in_sources(checkpoints, layout, encoding_indexes[0])
            else:
                is_source_only = np.zeros(vocabulary.size, bool)
                if not vocabulary.hashed:
                    counts = data.vocabulary(feature.vocabulary, [TARGET])[TARGET].to_numpy()
                    is_source_only[1 : 1 + len(counts)] = counts == 0
            if is_source_only.any():
                self.tables[feature.name] = tf.Variable(is_source_only, trainable=False)

    def __call__(self, batch: Batch) -> tf.Tensor:
        """Returns whether each record has such an id in any column, [batch]."""
        ids = {name: tf.convert_to_tensor(self._columns.read(batch, name)[:, 0]) for name in self.tables}
        return tf.reduce_any(tf.stack([read_rows(table, ids[name]) for name, table in self.tables.items()]), axis=0)


@dataclasses.dataclass(frozen=True)
class Calibrated:
    """A model with the calibration of each label."""

    model: Trained
    calibrations: Sequence[Calibration]

    def scores(self, logits: Any) -> tf.Tensor:
        """Returns `sigmoid(slope · logit + intercept)`, which is Platt scaling. Both are [batch, labels]."""
        slopes = np.array([calibration.slope for calibration in self.calibrations], np.float32)
        intercepts = np.array([calibration.intercept for calibration in self.calibrations], np.float32)
        return tf.sigmoid(slopes * logits + intercepts)


@dataclasses.dataclass(frozen=True)
class Chosen:
    """The model to serve, with perhaps a second one for the ids that it was not trained on.

    Attributes:
        main: The model that scores rows by default.
        for_source_ids: Where `main` is the target-only control, the transfer model. It scores the rows with an id that
            only sources have.
        source_only: Tells which rows those are.
    """

    main: Calibrated
    for_source_ids: Calibrated | None = None
    source_only: SourceOnlyIds | None = None

    @property
    def parts(self) -> list[Calibrated]:
        if self.for_source_ids:
            return [self.main, self.for_source_ids]
        return [self.main]

    @property
    def variables(self) -> list[dict[str, Any]]:
        """Every variable that scoring reads, for a SavedModel to track."""
        variables = [part.model.variables for part in self.parts]
        if self.source_only:
            variables.append(self.source_only.tables)
        return variables

    def _combine(self, batch: Batch, logits: list[Any]) -> tf.Tensor:
        """Calibrates the logits of each of `parts`, and takes each row's scores from the part that serves it."""
        scores = [part.scores(part_logits) for part, part_logits in zip(self.parts, logits, strict=True)]
        if not self.source_only:
            return scores[0]
        main_scores, transfer_scores = scores
        return tf.where(self.source_only(batch)[:, None], transfer_scores, main_scores)

    def in_graph(self, batch: Batch) -> tf.Tensor:
        """Returns the records' scores, [batch, labels], inside a tf.function."""
        return self._combine(batch, [part.model.ranker(batch) for part in self.parts])

    def __call__(self, batch: Batch) -> np.ndarray:
        """Returns the scores, [rows, labels], of any number of records, which it runs in chunks."""
        return self._combine(batch, [part.model(batch) for part in self.parts]).numpy()
