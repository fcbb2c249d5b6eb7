"""`python -m cctl_tf`."""

from cctl_tf.cli.main import run

run()
