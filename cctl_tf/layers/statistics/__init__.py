"""The layer that serves each statistic. Each module here is found by `STATISTIC_LAYERS`."""

from cctl_tf.layers.statistics.base import STATISTIC_LAYERS, StatisticLayer

__all__ = ["STATISTIC_LAYERS", "StatisticLayer"]
