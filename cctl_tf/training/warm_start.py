"""Carrying a trained model over to data with other vocabularies."""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from cctl_tf.data.prepared import Prepared
from cctl_tf.layers.layout import Layout
from cctl_tf.layers.selector import own_blocks
from cctl_tf.training import tallies
from cctl_tf.training.checkpoints import Checkpoints
from cctl_tf.training.model import Model


@dataclasses.dataclass(frozen=True)
class Earlier:
    """A finished model to go on from, with its layout."""

    checkpoints: Checkpoints
    layout: Layout


def carry_over(earlier: Earlier, data: Prepared, model: Model) -> dict[str, np.ndarray]:
    """Gives old ids their rows and the model its dense weights. Returns the statistics' sums, by today's indexes."""
    stored, progress = earlier.checkpoints.best(), earlier.checkpoints.progress()
    assert progress
    was = functools.cache(data.earlier_indexes)

    def moved(fresh: np.ndarray, old: np.ndarray, blocks: Mapping[tuple[str, range], range]) -> np.ndarray:
        for (vocabulary, block), old_block in blocks.items():
            index = was(vocabulary)[: len(block)]
            known = np.flatnonzero((index >= 0) & (index < len(old_block)))
            fresh[block.start + known] = old[old_block.start + index[known]]
        return fresh

    blocks = {(key[1], block): earlier.layout.blocks[key] for key, block in model.layout.blocks.items()}
    learners = [model.pure] + [model.mixed] * bool(model.selector)
    for name, table in model.pure.tables().items():
        old = stored[name]
        if name == "slots":
            old = old / progress.best_passes  # Earlier rows count once, however many passes were made over them.
        values = moved(tf.convert_to_tensor(table).numpy(), old, blocks)
        for learner in learners:
            learner.tables()[name].assign(values)
    for learner in learners:
        stored.load(learner.dense())
    if model.selector:
        old_blocks = own_blocks(earlier.layout.manifest)
        blocks = {(key, block): old_blocks[key] for key, block in model.selector.blocks.items()}
        for place, weight in enumerate(model.selector.weights):
            old = stored[f"selector_{place}"]
            weight.assign(
                moved(tf.convert_to_tensor(weight).numpy(), old, blocks) if weight is model.selector.table else old
            )

    sums, stored = {}, earlier.checkpoints.statistics()
    for domain, fields in tallies.tallied(model.layout).items():
        for field, vocabulary in fields.items():
            old = stored[name := tallies.sums_name(model.layout, domain, field)]
            fresh = np.zeros((model.layout.indexes(vocabulary), old.shape[1]), np.float32)
            sums[name] = moved(fresh, old, {(vocabulary, range(len(fresh))): range(len(old))})
    return sums
