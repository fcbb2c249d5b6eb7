"""Carrying a trained model over to data with other vocabularies."""

import dataclasses
import functools

import numpy as np
import tensorflow as tf

from cctl_tf.dataset.prepared import Prepared
from cctl_tf.layers import tables
from cctl_tf.models.encodings import EncodingLayout, side
from cctl_tf.models.ranker import Ranker
from cctl_tf.training.checkpoints import Checkpoints
from cctl_tf.training.trainer import Trainer
from cctl_tf.transfer.weighing import selector_columns


@dataclasses.dataclass(frozen=True)
class Earlier:
    """A finished model to go on from, with its layout."""

    checkpoints: Checkpoints
    layout: EncodingLayout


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
                for part in tables.chunks(len(kept)):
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


def carried_sums(earlier: Earlier, data: Prepared, ranker: Ranker) -> dict[str, np.ndarray]:
    stored, layout, sums = earlier.checkpoints.statistics(ranker), ranker.encodings.layout, {}
    for block, rows in layout.blocks.items():
        old = stored.array(name := "sums/{}/{}/{}".format(*block))
        vocabulary = data.manifest.columns[side(block.domain)][layout.encodings[block.encoding].columns[0]].vocabulary
        new = _new_rows(data, [(vocabulary, range(len(old)), range(len(rows)))], len(old))
        sums[name] = np.zeros((len(rows), old.shape[1]), np.float32)
        sums[name][new[new >= 0]] = old[new >= 0]
    return sums
