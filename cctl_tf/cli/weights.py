"""Give each source row the weight that the selector puts on it."""

import argparse

import cctl_tf
from cctl_tf.cli import flags as shared
from cctl_tf.cli.runtime import say, start_tensorflow


def add_flags(parser: argparse.ArgumentParser) -> None:
    shared.add_model(parser, "Source rows", "The rows in order, plus `weight`")
    parser.add_argument(
        "--source", metavar="NAME", help="Which of several sources they are from, if their file's name does not tell."
    )


def run(flags: argparse.Namespace) -> None:
    reading = shared.reading(flags)
    start_tensorflow()
    rows = cctl_tf.weights(flags.model, flags.input, flags.output, reading, source=flags.source, say=say)
    say(f"Wrote {rows:,} rows to {flags.output}")
