"""What an export holds besides its graph: the encoder's tables, the model's weights and the catalogue."""

import copy
import dataclasses
import hashlib
import json
import os

import pyarrow as pa
import tensorflow as tf

from cctl_tf import files
from cctl_tf.dataset import catalogue
from cctl_tf.features.columns import raw_tensors
from cctl_tf.serving.chosen import Chosen
from cctl_tf.serving.retrieval import SHORTLIST, Catalogue
from cctl_tf.serving.traced import Traced
from cctl_tf.spec import TARGET
from cctl_tf.version import __version__

_QUICK_SHORTLIST = 512  # Every anchor scores these, and an update must be quick.
_GRAPH_FILES = ("saved_model.pb", "assets.extra/tf_serving_warmup_requests")


class Contents:
    """Gathers them under `root`, by the names that a SavedModel's variables have.

    Args:
        anchors: Staged rows, whose users stand for all when a large catalogue is indexed.
        is_quick: For an update. Nothing is traced, and fewer of the catalogue's items are indexed.

    Attributes:
        catalogue: The target's items as variables, of any number of rows; None if the data has none.
    """

    def __init__(self, chosen: Chosen, histories: bool, anchors: pa.Table, is_quick: bool = False) -> None:
        self._chosen = chosen
        self._histories = histories
        self.manifest = chosen.main.model.data.manifest
        self.traced = Traced(chosen, histories, traces=not is_quick)
        self.catalogue = self._read_catalogue(anchors, _QUICK_SHORTLIST if is_quick else SHORTLIST)
        self.root = self._make_root()

    def with_traces(self) -> "Contents":
        traced = copy.copy(self)
        traced.traced = Traced(self._chosen, self._histories)
        traced.root = traced._make_root()
        return traced

    def _make_root(self) -> tf.Module:
        root = tf.Module()
        root.encoder = self.traced.encoder
        root.weights = self._chosen.variables
        if items := self.catalogue:
            root.catalogue = dict(items.columns)
            root.index = tf.nest.flatten([items.indexes, items.row_of_index, items.low_rank or ()])
        return root

    def _read_catalogue(self, anchors: pa.Table, shortlist: int) -> Catalogue | None:
        data = self._chosen.main.model.data
        if not files.gfile.exists(data.catalogue_path) or not len(rows := files.read_parquet(data.catalogue_path)):
            return None
        columns = self.manifest.columns[TARGET]
        users = raw_tensors(anchors, [feature for feature in columns.inputs if feature.token != "item"])
        items = Catalogue.of(
            self.traced.scorer, raw_tensors(rows, catalogue.features(columns)), len(rows), users, shortlist
        )

        def variable(cells: tf.Tensor, fixed: int) -> tf.Variable:
            """Its last `fixed` dimensions alone have a size in the graph."""
            shape = [None] * (cells.shape.rank - fixed) + cells.shape.as_list()[cells.shape.rank - fixed :]
            return tf.Variable(cells, trainable=False, shape=shape)

        return Catalogue(
            {name: variable(cells, cells.shape.rank - 1) for name, cells in items.columns.items()},
            variable(items.indexes, 0),
            variable(items.row_of_index, 0),
            items.low_rank and tf.nest.map_structure(lambda cells: variable(cells, 0), items.low_rank),
        )

    def graph_digest(self) -> str:
        """It is equal for the exports of one run that have the same graph. Sizes are constants in that graph."""
        shaping = [
            __version__,
            tf.__version__,
            self._histories,
            self.manifest.vocabularies,
            [part.model.layout.architecture for part in self._chosen.parts],
            [{name: variable.shape.as_list() for name, variable in named.items()} for named in self._chosen.variables],
            self.catalogue and bool(self.catalogue.low_rank),
        ]
        return hashlib.sha256(json.dumps(shaping, default=dataclasses.asdict).encode()).hexdigest()

    def save_with_graph_of(self, export: str, folder: str) -> None:
        """Writes a SavedModel without tracing: these variables, and the graph of an export of the same digest."""
        tf.train.Checkpoint(root=self.root).write(os.path.join(folder, "variables", "variables"))
        for name in _GRAPH_FILES:
            files.gfile.makedirs(os.path.dirname(os.path.join(folder, name)))
            files.gfile.copy(os.path.join(export, name), os.path.join(folder, name))
