"""Train on simulated logs of two sources, one of which is harmful."""

import argparse
import tempfile

import cctl_tf
from cctl_tf.cli import flags as shared
from cctl_tf.cli.runtime import say, set_up_training, start_tensorflow

# The logs are large enough to show the gain from transfer, and small enough to train on quickly without a GPU.
_SOURCE_ROWS = 150_000
_TARGET_ROWS = 30_000
_USERS = 8000


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output_dir", default="cctl-demo", metavar="RUN", help="The run folder; cctl-demo by default."
    )
    shared.add_method(parser)
    shared.add_gin(parser)


def run(flags: argparse.Namespace) -> None:
    _, settings = shared.configure(flags)
    set_up_training(settings)
    start_tensorflow()
    from cctl_tf.dataset.simulator import Simulation

    say("Simulated logs of a shop, whose items have titles, and of two sources. The source `giveaway` misleads.\n")
    with tempfile.TemporaryDirectory(prefix="cctl-tf-") as folder:
        logs = Simulation(_SOURCE_ROWS, _TARGET_ROWS, users=_USERS).write_two_sources(folder)
        cctl_tf.train(logs, flags.output_dir, settings, say=say)
