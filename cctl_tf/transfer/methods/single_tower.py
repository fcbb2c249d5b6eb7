"""The methods that CCTL is measured against."""

from cctl_tf.transfer.base import Method


class TargetOnly(Method):
    """No source row is trained on."""

    name = "none"
    reads_source = False


class Pooled(Method):
    """Every source row counts in full."""

    name = "pooled"


class Pretrained(Method):
    """Source rows alone at first, and then target rows alone."""

    name = "pretrained"
    pretraining_epochs = 2
