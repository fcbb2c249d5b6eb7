"""Prepare once, train several methods over several seeds, and tabulate them."""

import argparse

import cctl_tf
from cctl_tf.cli import flags as shared
from cctl_tf.cli.runtime import say, share_out_cores, start_tensorflow
from cctl_tf.settings import METHODS


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output_dir", required=True, metavar="DIR", help="The folder for the runs and the table.")
    parser.add_argument("--methods", default=",".join(METHODS), help="Comma-separated; all five by default.")
    parser.add_argument("--seeds", type=whole_numbers, default=[0, 1, 2], help="Comma-separated; 0,1,2 by default.")
    shared.add_logs(parser)
    shared.add_gin(parser)


def run(flags: argparse.Namespace) -> None:
    configured = {name: shared.configure(flags, name) for name in map(str.strip, flags.methods.split(","))}
    data = shared.logs_or_prepared(flags, next(iter(configured.values()))[0])
    share_out_cores()
    start_tensorflow()
    methods = {name: settings for name, (_, settings) in configured.items()}
    cctl_tf.compare(data, flags.output_dir, methods, flags.seeds, say=say)


def whole_numbers(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]
