"""Carrying a trained model over to data with other vocabularies."""

import dataclasses
import functools
import itertools

import numpy as np
import tensorflow as tf

from cctl_tf.dataset.categories import count_categories
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.features import Feature
from cctl_tf.features.target_encoding import PAIR_BASE, pair_keys
from cctl_tf.layers import tables
from cctl_tf.models.encodings import Block, side
from cctl_tf.models.layout import Layout
from cctl_tf.models.matches import MatchLayout
from cctl_tf.spec import SOURCE, TARGET
from cctl_tf.training.job import Earlier
from cctl_tf.training.trainer import Trainer
from cctl_tf.transfer.segments import SOURCE_NUMBER, Segment
from cctl_tf.transfer.weighing import selector_columns


def _new_rows(data: Prepared, blocks: list[tuple[str, range, range]], old_rows: int) -> np.ndarray:
    """For each row of an old table, its row in the new one, or −1. Takes each block's vocabulary, old and new rows."""
    found, earlier_indexes = np.full(old_rows, -1, np.int32), functools.cache(data.earlier_indexes)
    for vocabulary, old, new in blocks:
        index = earlier_indexes(vocabulary)[: len(new)]
        known = np.flatnonzero((index >= 0) & (index < len(old)))
        found[old.start + index[known]] = new.start + known
    return found


def carry_weights(earlier: Earlier, data: Prepared, trainer: Trainer) -> None:
    """Gives old ids their rows, a chunk at a time, and the model its dense weights."""
    stored, old = earlier.checkpoints.best(trainer.ranker), earlier.layout.layout
    blocks = [(table.vocabulary, old.tables[table], rows) for table, rows in trainer.ranker.layout.tables.items()]
    new_rows = _new_rows(data, blocks, old.rows)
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

    state = {
        name: variable for name, variable in trainer.method.state().items() if not name.startswith("selector_adam")
    }
    if (table := state.pop("selector/table", None)) is not None:
        values, before = tf.convert_to_tensor(table).numpy(), stored.array("selector/table")
        blocks, starts = [], [0, 0]
        for feature in selector_columns(data.manifest):
            sizes = [manifest.vocabularies[feature.vocabulary].size for manifest in (old.manifest, data.manifest)]
            blocks.append(
                (feature.vocabulary, range(starts[0], starts[0] + sizes[0]), range(starts[1], starts[1] + sizes[1]))
            )
            starts = [starts[0] + sizes[0], starts[1] + sizes[1]]
        rows = _new_rows(data, blocks, len(before))
        values[rows[rows >= 0]] = before[rows >= 0]
        values[starts[1] :] = before[starts[0] :]  # The sources' own rows
        table.assign(values)
    stored.load(state)


def _new_categories(earlier: Earlier, data: Prepared, feature: Feature) -> np.ndarray:
    """For each of a column's earlier categories, today's, or −1 if it has been forgotten."""
    old, new = (
        range(count_categories(manifest, feature)) for manifest in (earlier.layout.layout.manifest, data.manifest)
    )
    return _new_rows(data, [(feature.vocabulary, old, new)], len(old)) if feature.vocabulary else np.array(old)


def carried_statistics(earlier: Earlier, data: Prepared) -> dict[str, np.ndarray]:
    """The earlier sums, [values, len(SUMS)], the crosses' pairs and the matches' tables, by today's indexes."""
    layout, found = earlier.layout, dict[str, np.ndarray]()
    stored, today = earlier.checkpoints.statistics(layout), Layout(data.manifest, layout.layout.architecture)
    for number, encoding in enumerate(layout.encodings):
        if encoding.is_cross:
            parts = zip(encoding.columns, np.divmod(stored.array(f"pairs/{number}", tf.int64), PAIR_BASE), strict=True)
            moved = (_new_categories(earlier, data, data.manifest.columns[TARGET][name])[old] for name, old in parts)
            keys = pair_keys(*(np.maximum(side, 0) for side in moved)).numpy()
            found[f"pairs/{number}"], pairs = np.unique(keys, return_inverse=True)
        for label, domain in itertools.product(range(layout.layout.labels), range(1 + layout.layout.sources)):
            if (name := f"sums/{Block(label, domain, number).name}") in stored:
                old = stored.array(name)
                if encoding.is_cross:
                    new, size = pairs, len(found[f"pairs/{number}"])
                else:
                    feature = data.manifest.columns[side(domain)][encoding.columns[0]]
                    new = _new_categories(earlier, data, feature)[: len(old)]
                    size = feature.categories(today.indexes(feature.vocabulary))
                # Rows of forgotten values join those of missing ones, so that the totals stay whole.
                kept = (new > 0) & (new < size)
                found[name] = np.zeros((size, old.shape[1]), np.float32)
                found[name][new[kept]], found[name][0, :2] = old[kept], old[~kept, :2].sum(axis=0)
    return found | _carried_matches(earlier, data, today)


def _carried_matches(earlier: Earlier, data: Prepared, today: Layout) -> dict[str, np.ndarray]:
    stored, found = earlier.checkpoints.statistics(earlier.layout), {}
    for before in earlier.layout.matches:
        now = MatchLayout(today, before.number)
        owners = {"basis": now.feature, "items": now.item, "profiles": now.user}
        for table, feature in owners.items():
            name = now.name(table)
            found[name] = old = stored.array(name)
            if feature and feature.vocabulary:
                blocks = now.domains if table == "profiles" else 1
                found[name] = np.zeros(now.shapes[name], np.float32)
                old, new = old.reshape(blocks, -1, old.shape[1]), found[name].reshape(blocks, -1, old.shape[1])
                rows = _new_rows(data, [(feature.vocabulary, range(old.shape[1]), range(new.shape[1]))], old.shape[1])
                new[:, rows[rows >= 0]] = old[:, rows >= 0]
    return found


def carried_segments(earlier: Earlier, data: Prepared) -> list[Segment]:
    """The segments that the earlier run distrusted, by today's indexes."""
    found = []
    for segment in earlier.checkpoints.distrusted():
        moved = [
            old
            if name == SOURCE_NUMBER
            else int(_new_categories(earlier, data, data.manifest.columns[SOURCE][name])[old])
            for name, old in zip(segment.columns, segment.categories, strict=True)
        ]
        found += [dataclasses.replace(segment, categories=moved)] if -1 not in moved else []
    return found
