"""What a model learns from: a class for each kind of column, and for each feature that is derived from them."""

from cctl_tf.features.base import Feature, Fitting, Lookup, Slot

__all__ = ["Feature", "Fitting", "Lookup", "Slot"]
