"""Carrying a trained model over to data with other vocabularies."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from cctl_tf.dataset import training_rows
from cctl_tf.dataset.manifest import Manifest
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.layers import tables
from cctl_tf.models.layout import Layout
from cctl_tf.models.statistics import Statistics
from cctl_tf.settings import Settings
from cctl_tf.statistics import Remapping
from cctl_tf.statistics.arrays import move_rows
from cctl_tf.statistics.screening import SOURCE_NUMBER, Segment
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
    return remapped_segments(distrusted, training_rows.remapping(earlier.layout.manifest, data)) if distrusted else []


def remapped_segments(distrusted: list[Segment], remapping: Remapping) -> list[Segment]:
    new_indexes = remapping.source
    segments = []
    for segment in distrusted:
        named = zip(segment.columns, segment.categories, strict=True)
        categories = [old if name == SOURCE_NUMBER else int(new_indexes[name][old]) for name, old in named]
        if -1 not in categories:
            segments.append(dataclasses.replace(segment, categories=categories))
    return segments


def carry_weights(earlier: Earlier, data: Prepared, trainer: Trainer) -> None:
    """Gives old ids their rows, a chunk at a time; and the model its dense weights, if it reads the same inputs."""
    stored = earlier.checkpoints.best(trainer.ranker)
    keeps_dense = has_same_inputs(earlier.layout, trainer.ranker.layout)
    new_indexes = functools.cache(functools.partial(training_rows.new_indexes, earlier.layout.manifest, data))
    new_rows = _new_table_rows(earlier.layout, trainer.ranker.layout, new_indexes)
    for learner in trainer.method.learners:
        if keeps_dense:
            stored.load(learner.named_dense())
        for name, table in learner.named_tables().items():
            # Earlier rows count once in the optimiser's sums, however many epochs went over them.
            scale = 1 / earlier.checkpoints.finished().best_epochs if name == "slots" else 1
            for start, chunk in stored.chunks(name):
                rows = new_rows[start : start + len(chunk)]
                kept = np.flatnonzero((rows >= 0) & (rows < table.shape[0]))
                for part in tables.chunks([len(kept), *chunk.shape[1:]]):
                    tables.fill_rows(table, rows[kept[part]], scale * chunk[kept[part]])

    if not keeps_dense:
        return
    # The selector's optimiser starts anew.
    state = {name: weight for name, weight in trainer.method.state().items() if not name.startswith("selector_adam")}
    if "selector/table" in state:
        table = state.pop("selector/table")
        values = tf.convert_to_tensor(table).numpy()
        _move_selector_rows(stored.array("selector/table"), values, earlier.layout.manifest, data.manifest, new_indexes)
        table.assign(values)
    stored.load(state)


def has_same_inputs(old: Layout, new: Layout) -> bool:
    """Whether the old dense weights fit. An architecture that was decided anew has a `scaling` of its own, or none."""

    def outline(layout: Layout) -> tuple[object, ...]:
        architecture = layout.architecture
        return layout.sources, layout.statistics_width, architecture.slots, architecture.scaling, architecture.positions

    return outline(old) == outline(new)


def moved_weights(
    earlier: Earlier, data: Prepared, layout: Layout, settings: Settings, served: bool
) -> dict[str, np.ndarray]:
    """The arrays of the earlier model's best checkpoint, by today's indexes; if `served`, only those that score.

    A new id gets the embedding of unknown ids, by which it has been scored so far.
    """
    old = earlier.layout
    new_indexes = functools.cache(functools.partial(training_rows.new_indexes, old.manifest, data))
    arrays = earlier.checkpoints.best_arrays(old, settings, served)
    old_rows = np.zeros(layout.rows, np.int32)
    for block, span in layout.tables.items():
        old_rows[span.start : span.stop] = old.tables[block].start
    new_rows = _new_table_rows(old, layout, new_indexes)
    old_rows[new_rows[new_rows >= 0]] = np.flatnonzero(new_rows >= 0)
    for name in ("vectors", "biases"):
        arrays[name] = arrays[name][old_rows[: layout.served_rows if served else None]]
    if "slots" in arrays:
        arrays["slots"] = move_rows(arrays["slots"], new_rows, layout.rows)
    if "selector/table" in arrays:
        table = arrays["selector/table"]
        sizes = [
            sum(manifest.vocabularies[f.vocabulary].size for f in selector_columns(manifest))
            for manifest in (old.manifest, data.manifest)
        ]
        arrays["selector/table"] = np.zeros((len(table) - sizes[0] + sizes[1], table.shape[1]), np.float32)
        _move_selector_rows(table, arrays["selector/table"], old.manifest, data.manifest, new_indexes)
    return {name: array for name, array in arrays.items() if not name.startswith("selector_adam")}


def _new_table_rows(old: Layout, new: Layout, new_indexes: _NewIndexes) -> np.ndarray:
    """For each row of the old embedding table, its row in the new one, or −1."""
    new_rows = np.full(old.rows, -1, np.int32)
    for block, new_span in new.tables.items():
        old_span = old.tables.get(block, range(0))
        indexes = new_indexes(block.vocabulary)[: len(old_span)]
        is_kept = (indexes >= 0) & (indexes < len(new_span))
        new_rows[old_span.start : old_span.stop] = np.where(is_kept, new_span.start + indexes, -1)
    return new_rows


def _move_selector_rows(
    old_values: np.ndarray, values: np.ndarray, old: Manifest, new: Manifest, new_indexes: _NewIndexes
) -> None:
    """The table has a block for each of the selector's columns, and then a row for each source if there are several."""
    old_start = 0
    new_start = 0
    for feature in selector_columns(new):
        indexes = new_indexes(feature.vocabulary)
        kept = np.flatnonzero(indexes >= 0)
        values[new_start + indexes[kept]] = old_values[old_start + kept]
        old_start += old.vocabularies[feature.vocabulary].size
        new_start += new.vocabularies[feature.vocabulary].size
    values[new_start:] = old_values[old_start:]
