"""Carrying a trained model over to data with other vocabularies."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from cctl_tf.dataset import training_rows
from cctl_tf.dataset.manifest import Manifest
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.layers import tables
from cctl_tf.models.layout import Layout
from cctl_tf.models.statistics import Statistics
from cctl_tf.statistics.screening import SOURCE_NUMBER, Segment
from cctl_tf.storage.bundles import Stored
from cctl_tf.training.job import Earlier
from cctl_tf.training.trainer import Trainer
from cctl_tf.transfer.weighing import selector_columns

_NewIndexes = Callable[[str], np.ndarray]  # `training_rows.new_indexes` of a vocabulary


def carried_statistics(earlier: Earlier, data: Prepared) -> Statistics:
    """All that the earlier model has counted, by today's indexes."""
    schema = Layout(data.manifest, earlier.layout.architecture).schema
    remapping = training_rows.remapping(earlier.layout.manifest, data)
    stored = earlier.checkpoints.load_statistics(earlier.layout)
    return {key: statistic.remap(schema, remapping) for key, statistic in stored.items()}


def carried_segments(earlier: Earlier, data: Prepared) -> list[Segment]:
    """The segments that the earlier run distrusted, by today's indexes, less those of forgotten values."""
    distrusted = earlier.checkpoints.distrusted()
    if not distrusted:
        return []
    new_indexes = training_rows.remapping(earlier.layout.manifest, data).source
    segments = []
    for segment in distrusted:
        named = zip(segment.columns, segment.categories, strict=True)
        categories = [old if name == SOURCE_NUMBER else int(new_indexes[name][old]) for name, old in named]
        if -1 not in categories:
            segments.append(dataclasses.replace(segment, categories=categories))
    return segments


def carry_weights(earlier: Earlier, data: Prepared, trainer: Trainer) -> None:
    """Gives the model its dense weights, and old ids their rows, a chunk at a time."""
    stored = earlier.checkpoints.best(trainer.ranker)
    new_indexes = functools.cache(functools.partial(training_rows.new_indexes, earlier.layout.manifest, data))
    new_rows = _new_table_rows(earlier.layout, trainer.ranker.layout, new_indexes)
    for learner in trainer.method.learners:
        stored.load(learner.named_dense())
        for name, table in learner.named_tables().items():
            # Earlier rows count once in the optimiser's sums, however many epochs went over them.
            scale = 1 / earlier.checkpoints.finished().best_epochs if name == "slots" else 1
            for start, chunk in stored.chunks(name):
                rows = new_rows[start : start + len(chunk)]
                kept = np.flatnonzero((rows >= 0) & (rows < table.shape[0]))
                for part in tables.chunks([len(kept), *chunk.shape[1:]]):
                    tables.fill_rows(table, rows[kept[part]], scale * chunk[kept[part]])

    # The selector's optimiser starts anew.
    state = {name: weight for name, weight in trainer.method.state().items() if not name.startswith("selector_adam")}
    if "selector/table" in state:
        _carry_selector_table(state.pop("selector/table"), stored, earlier.layout.manifest, data.manifest, new_indexes)
    stored.load(state)


def _new_table_rows(old: Layout, new: Layout, new_indexes: _NewIndexes) -> np.ndarray:
    """For each row of the old embedding table, its row in the new one, or −1."""
    new_rows = np.full(old.rows, -1, np.int32)
    for block, new_span in new.tables.items():
        old_span = old.tables[block]
        indexes = new_indexes(block.vocabulary)[: len(old_span)]
        is_kept = (indexes >= 0) & (indexes < len(new_span))
        new_rows[old_span.start : old_span.stop] = np.where(is_kept, new_span.start + indexes, -1)
    return new_rows


def _carry_selector_table(table: Any, stored: Stored, old: Manifest, new: Manifest, new_indexes: _NewIndexes) -> None:
    """The table has a block for each of the selector's columns, and then a row for each source if there are several."""
    values = tf.convert_to_tensor(table).numpy()
    old_values = stored.array("selector/table")
    old_start = 0
    new_start = 0
    for feature in selector_columns(new):
        indexes = new_indexes(feature.vocabulary)
        kept = np.flatnonzero(indexes >= 0)
        values[new_start + indexes[kept]] = old_values[old_start + kept]
        old_start += old.vocabularies[feature.vocabulary].size
        new_start += new.vocabularies[feature.vocabulary].size
    values[new_start:] = old_values[old_start:]
    table.assign(values)
