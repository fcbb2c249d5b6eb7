"""Show a folder of nightly runs: is the live model drifting, and is the source still helping?"""

import argparse

import cctl_tf
from cctl_tf.cli.runtime import say, start_tensorflow


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUNS", help="A folder of runs, whose names are in the order of their nights.")
    parser.add_argument("--output", metavar="FILE", help="The page of charts. By default history.html in that folder.")


def run(flags: argparse.Namespace) -> None:
    start_tensorflow()
    cctl_tf.history(flags.runs, flags.output, say=say)
