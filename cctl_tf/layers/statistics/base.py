"""What the layer of any statistic has: its tables as weights, and a way to read records."""

from collections.abc import Mapping
from typing import Any, ClassVar

import tensorflow as tf
import tf_keras as keras

from cctl_tf.dataset.records import Batch
from cctl_tf.features.columns import Columns
from cctl_tf.registry import Registry
from cctl_tf.statistics import Statistic

STATISTIC_LAYERS = Registry("statistic", "cctl_tf.layers.statistics")


class StatisticLayer(keras.layers.Layer):
    """Computes a statistic's `transform` with stock ops. A subclass sets `statistic_class` and defines `call`.

    Args:
        statistic: It says which tables there are. Their values are loaded afterwards, so it need not be fitted.
        columns: Where each column lies in the records of the "target" and of the "source".
        served: Whether the layer is for the target's rows alone.
        with_histories: False leaves out the `personal_tables`.

    Attributes:
        kind: A name by which `Network.extra_statistics` finds it, besides its import path.
        personal_tables: The tables that tell what single users did, which `Serving.histories` keeps out of an export.
        tables: A variable for each of the statistic's `table_specs`. Training does not change them.
    """

    kind: ClassVar[str]
    statistic_class: ClassVar[type[Statistic]]
    personal_tables: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            STATISTIC_LAYERS.add(cls.kind, cls)

    def __init__(
        self, statistic: Any, columns: Mapping[str, Columns], served: bool = False, with_histories: bool = True
    ) -> None:
        super().__init__()
        self.statistic = statistic
        self.columns = dict(columns)
        self.tables = {
            name: self.add_weight("table", spec.shape, tf.as_dtype(spec.dtype), "zeros", trainable=False)
            for name, spec in statistic.table_specs(served).items()
            if with_histories or name not in self.personal_tables
        }

    def cells(self, batch: Batch, side: str, name: str) -> tf.Tensor:
        """A column's cells, [batch, width]: what `Rows.cells` holds."""
        return self.columns[side].read(batch, name)

    def categories(self, batch: Batch, side: str, name: str) -> tf.Tensor:
        """A column's categories, [batch]: what `Rows.columns` holds.

        Beside a source, an id may be beyond the `Field.categories` of a model that ignores the source.
        """
        return self.columns[side][name].category(self.cells(batch, side, name))

    def call(self, batch: Batch, side: str) -> tf.Tensor:
        """From records of the "target" or of the "source" to [batch, statistic.width].

        A source's records have its number, from 0, in `batch["source"]`.
        """
        raise NotImplementedError
