"""All the statistics of a model, side by side as one input."""

from collections.abc import Mapping
from typing import NamedTuple

import tensorflow as tf
import tf_keras as keras

from cctl_tf.dataset.records import Batch
from cctl_tf.errors import UserError
from cctl_tf.features.columns import Columns
from cctl_tf.layers.statistics import STATISTIC_LAYERS, StatisticLayer
from cctl_tf.layers.statistics.affinities import AffinitiesLayer
from cctl_tf.layers.statistics.encodings import TargetEncodingsLayer
from cctl_tf.layers.statistics.indicators import IndicatorsLayer
from cctl_tf.layers.statistics.matches import ProfileMatchLayer
from cctl_tf.layers.statistics.pieces import PieceEncodingsLayer
from cctl_tf.layers.statistics.recent import RecentCountsLayer
from cctl_tf.layers.statistics.tastes import TastesLayer
from cctl_tf.models.architecture import Architecture
from cctl_tf.statistics import Schema, Statistic
from cctl_tf.statistics.affinities import Affinities
from cctl_tf.statistics.encodings import TargetEncodings
from cctl_tf.statistics.indicators import Indicators
from cctl_tf.statistics.matches import ProfileMatch
from cctl_tf.statistics.pieces import PieceEncodings
from cctl_tf.statistics.recent import RecentCounts
from cctl_tf.statistics.tastes import Tastes

# A model's statistics are kept in a dict, under what goes before the names of their stored arrays.
Statistics = dict[str, Statistic]
ENCODINGS = ""  # The key of the target encodings, which come first
EXTRA = "extra/"  # How the keys of `Network.extra_statistics` start


class Declared(NamedTuple):
    """A statistic that is yet to be fitted or loaded, and the layer that serves it."""

    statistic: Statistic
    layer: type[StatisticLayer]


def find_layer(name: str) -> type[StatisticLayer]:
    """One of `Network.extra_statistics`."""
    layer = STATISTIC_LAYERS.find(name)
    if not hasattr(layer, "statistic_class"):
        raise UserError(f"Network.extra_statistics: {name} must be a StatisticLayer that sets statistic_class")
    return layer


def declare(schema: Schema, architecture: Architecture) -> dict[str, Declared]:
    """The statistics of an architecture, in the order of their columns in the model's input."""
    encodings = TargetEncodings(
        schema, architecture.encodings, architecture.estimates, architecture.source_encodings, architecture.source_rows
    )
    declared = {ENCODINGS: Declared(encodings, TargetEncodingsLayer)}
    for number, match in enumerate(architecture.matches):
        declared[f"matches/{number}/"] = Declared(ProfileMatch(schema, match, seed=number), ProfileMatchLayer)
    for number, taste in enumerate(architecture.tastes):
        declared[f"tastes/{number}/"] = Declared(Tastes(schema, taste), TastesLayer)
    for number, affinity in enumerate(architecture.affinities):
        declared[f"affinities/{number}/"] = Declared(Affinities(schema, affinity), AffinitiesLayer)
    for number, (column, shared) in enumerate(sorted(architecture.pieces.items())):
        declared[f"pieces/{number}/"] = Declared(PieceEncodings(schema, column, shared), PieceEncodingsLayer)
    for number, recent in enumerate(architecture.recent):
        declared[f"recent/{number}/"] = Declared(RecentCounts(schema, recent), RecentCountsLayer)
    if architecture.indicators:
        sizes = dict(sorted(architecture.indicators.items()))
        declared["indicators/"] = Declared(Indicators(schema, sizes), IndicatorsLayer)
    for number, name in enumerate(architecture.extra_statistics):
        layer = find_layer(name)
        declared[f"{EXTRA}{number}/"] = Declared(layer.statistic_class(schema), layer)
    return declared


def encodings_of(statistics: Mapping[str, Statistic]) -> TargetEncodings:
    encodings = statistics[ENCODINGS]
    assert isinstance(encodings, TargetEncodings)
    return encodings


class StatisticLayers(keras.layers.Layer):
    """From records to what they read of all training rows, [batch, Σ widths]. The arguments are as for each layer."""

    def __init__(
        self,
        declared: Mapping[str, Declared],
        columns: Mapping[str, Columns],
        served: bool = False,
        with_histories: bool = True,
    ) -> None:
        super().__init__()
        self.parts = {
            prefix: layer(statistic, columns, served, with_histories) for prefix, (statistic, layer) in declared.items()
        }

    def named_weights(self) -> dict[str, tf.Variable]:
        return {prefix + name: table for prefix, part in self.parts.items() for name, table in part.tables.items()}

    def call(self, batch: Batch, side: str) -> tf.Tensor:
        return tf.concat([part(batch, side) for part in self.parts.values()], axis=1)
