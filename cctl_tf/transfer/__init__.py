"""How a model learns from source rows: a class for each method, and the parts of CCTL."""

from cctl_tf.transfer.base import Figures, Loss, Method, Round

__all__ = ["Figures", "Loss", "Method", "Round"]
