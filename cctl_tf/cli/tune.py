"""Search for settings on validation rows, and write the best as a gin file."""

import argparse

import cctl_tf
from cctl_tf.cli import flags as shared
from cctl_tf.cli.runtime import say, set_up_training, start_tensorflow


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output_dir", required=True, metavar="DIR", help="The folder for the search. One that is there goes on."
    )
    parser.add_argument("--trials", type=int, default=20, metavar="N", help="The trials in all; 20 by default.")
    shared.add_method(parser)
    shared.add_logs(parser)
    shared.add_gin(parser)


def run(flags: argparse.Namespace) -> None:
    logs, settings = shared.configure(flags)
    data = shared.logs_or_prepared(flags, logs)
    set_up_training(settings)
    start_tensorflow()
    cctl_tf.tune(data, flags.output_dir, settings, flags.trials, say=say)
