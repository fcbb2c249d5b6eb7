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
from cctl_tf.serving.trained import Trained
from cctl_tf.settings import Settings
from cctl_tf.spec import TARGET
from cctl_tf.statistics.encodings import Block
from cctl_tf.statistics.encodings.sums import ROWS
from cctl_tf.storage.checkpoints import Checkpoints


class SourceOnlyIds:
    """Tells which of the target's records have a shared id that only sources have training rows of.

    Attributes:
        tables: For each column that has any such id, whether each index is one.
    """

    def __init__(self, data: Prepared, settings: Settings, checkpoints: Checkpoints) -> None:
        self._columns, layout = data.manifest.columns[TARGET], checkpoints.layout(data.manifest, settings)
        self.tables: dict[str, tf.Variable] = {}
        for feature in (feature for feature in self._columns.inputs if feature.is_id and feature.shared):
            vocabulary = data.manifest.vocabularies[feature.vocabulary]
            is_source_only = np.arange(vocabulary.size) >= vocabulary.target_size
            numbers = [
                n for n, encoding in enumerate(layout.architecture.encodings) if encoding.columns == [feature.name]
            ]
            if vocabulary.hashed and numbers and layout.architecture.source_encodings:
                stored = checkpoints.statistics(layout)
                blocks = (Block(0, domain, numbers[0]) for domain in range(1 + layout.sources))
                target, *sources = (stored.array(f"sums/{block.name}")[:, ROWS] for block in blocks)
                is_source_only = (target == 0) & (sum(sources) > 0)
                is_source_only[0] = False
            if is_source_only.any():
                self.tables[feature.name] = tf.Variable(is_source_only, trainable=False)

    def __call__(self, batch: Batch) -> tf.Tensor:
        """[batch]"""
        ids = {name: tf.convert_to_tensor(self._columns.read(batch, name)[:, 0]) for name in self.tables}
        return tf.reduce_any(tf.stack([read_rows(table, ids[name]) for name, table in self.tables.items()]), axis=0)


@dataclasses.dataclass(frozen=True)
class Calibrated:
    """A model with the calibration of each label."""

    model: Trained
    calibrations: Sequence[Calibration]

    def scores(self, logits: Any) -> tf.Tensor:
        """Both are [batch, labels]."""
        slopes, intercepts = np.array([[one.slope, one.intercept] for one in self.calibrations], np.float32).T
        return tf.sigmoid(slopes * logits + intercepts)


@dataclasses.dataclass(frozen=True)
class Chosen:
    """One model; or the control, and the transfer model for the ids that the control has never heard of."""

    main: Calibrated
    for_source_ids: Calibrated | None = None
    source_only: SourceOnlyIds | None = None

    @property
    def parts(self) -> list[Calibrated]:
        return [self.main, *filter(None, [self.for_source_ids])]

    @property
    def variables(self) -> list[dict[str, Any]]:
        return [part.model.variables for part in self.parts] + ([self.source_only.tables] if self.source_only else [])

    def _combine(self, batch: Batch, logits: list[Any]) -> tf.Tensor:
        scores = [part.scores(own) for part, own in zip(self.parts, logits, strict=True)]
        return tf.where(self.source_only(batch)[:, None], scores[1], scores[0]) if self.source_only else scores[0]

    def in_graph(self, batch: Batch) -> tf.Tensor:
        """From records to scores, [batch, labels], inside a tf.function."""
        return self._combine(batch, [part.model.ranker(batch) for part in self.parts])

    def __call__(self, batch: Batch) -> np.ndarray:
        """The same for any number of records."""
        return self._combine(batch, [part.model(batch) for part in self.parts]).numpy()
