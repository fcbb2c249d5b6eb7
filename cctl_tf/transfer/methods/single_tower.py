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
    """Pre-trains on source rows alone, and then fine-tunes on target rows alone."""

    name = "pretrained"
    pretraining_epochs = 2
