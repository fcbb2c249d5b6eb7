"""The columns that `predict --explain` adds, for the first label.

because_base, because_COLUMN    parts that sum to the logit of the score; see `attribution`
from_source                     how much of those parts rests on the sources' rows
similar_items                   the user's earlier clicks that count most among the item's neighbours
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.special
import tensorflow as tf

from cctl_tf.dataset.records import Batch
from cctl_tf.errors import UserError
from cctl_tf.features.kinds.history import HISTORY
from cctl_tf.layers.statistics.graph import GraphLayer
from cctl_tf.serving.attribution import Attribution
from cctl_tf.serving.chosen import Chosen
from cctl_tf.serving.retrieval import Raw
from cctl_tf.serving.signatures import history_inputs
from cctl_tf.serving.traced import SOURCE_CLICKS, Traced
from cctl_tf.serving.trained import Trained
from cctl_tf.spec import SOURCE, TARGET, fold_name

_SIMILAR_ITEMS = 3  # As many as a sentence like "because you liked …" names
_TOLERANCE = 1e-3  # In a score. The checkpoints of another export differ by more.


class _SimilarItems:
    """From records to the names of each one's items, joined as a list. It is blank for a model with no neighbours."""

    def __init__(self, model: Trained) -> None:
        layers = (layer for layer in model.ranker.statistics.parts.values() if isinstance(layer, GraphLayer))
        with_neighbours = [layer for layer in layers if layer.retrieves and "neighbours" in layer.tables]
        # The one that counts all domains has the target's items too.
        self.layer = max(with_neighbours, key=lambda layer: layer.statistic.with_sources, default=None)
        if not self.layer:
            return
        manifest = model.data.manifest
        nodes = self.layer.statistic.nodes("item")
        self._separator = manifest.list_separator
        self._names = model.data.ids_by_index(TARGET, manifest.columns[TARGET].ids["item"])[: nodes.target]
        if nodes.source_start:
            ids = model.data.ids_by_index(SOURCE, manifest.columns[SOURCE].ids["item"])
            prefix = f"{manifest.sources[0].name}/" if len(manifest.sources) == 1 else ""  # Those of several have one.
            self._names = np.concatenate([self._names, np.where(ids == "", "", prefix + ids)])

    def __call__(self, batch: Batch) -> np.ndarray:
        if not self.layer:
            return np.full(len(batch["ids"]), "", object)
        nodes, terms = map(np.asarray, self.layer.clicked_neighbours(batch))
        best = np.argsort(-terms, axis=1, kind="stable")[:, :_SIMILAR_ITEMS]
        names = self._names[np.take_along_axis(nodes, best, axis=1)]
        is_named = (np.take_along_axis(terms, best, axis=1) > 0) & (names != "")
        starts = np.append(0, np.cumsum(is_named.sum(axis=1)))
        lists = pa.ListArray.from_arrays(starts, pa.array(names[is_named], pa.string()))
        return pc.binary_join(lists, self._separator).to_numpy(zero_copy_only=False)


class Explainer:
    """Works on the checkpoints behind an export.

    Attributes:
        types: The names and types of the columns that it gives, in order.
    """

    def __init__(self, chosen: Chosen, histories: bool) -> None:
        columns = chosen.main.model.data.manifest.columns[TARGET]
        self._chosen = chosen
        self._traced = Traced(chosen, histories, traces=False)
        self._input_names = dict(zip(history_inputs(columns), (HISTORY, SOURCE_CLICKS), strict=True))
        self._attributions = [Attribution(part) for part in chosen.parts]
        self._similar_items = [_SimilarItems(part.model) for part in chosen.parts]
        names = [feature.name for feature in columns.inputs]
        while "base" in map(fold_name, names):  # Such a column gives way to the base.
            names = [f"column_{name}" if fold_name(name).endswith("base") else name for name in names]
        self.types = {f"because_{name}": pa.float32() for name in ("base", *names)} | {"from_source": pa.float32()}
        if any(similar.layer for similar in self._similar_items):
            self.types["similar_items"] = pa.string()

    def __call__(self, raw: Raw, scores: np.ndarray) -> list[Any]:
        """Takes an export's inputs, and its scores of them, [rows]. Returns the values of each of `types`, [rows]."""
        with tf.device("CPU"):
            batch = self._traced.records({self._input_names.get(name, name): cells for name, cells in raw.items()})
            by_model = []
            for attribution, similar_items in zip(self._attributions, self._similar_items, strict=True):
                parts = attribution(batch)
                by_model.append([parts.base, *parts.by_column.T, parts.from_source, similar_items(batch)])
            columns = by_model[0]
            if self._chosen.source_only:
                is_transferred = self._chosen.source_only(batch).numpy()
                columns = [
                    np.where(is_transferred, transferred, main) for main, transferred in zip(*by_model, strict=True)
                ]
        if not np.allclose(scipy.special.expit(sum(columns[:-2])), scores, rtol=0, atol=_TOLERANCE):
            raise UserError("--explain works on a run's newest export, and this one has since been replaced")
        return columns[: len(self.types)]
