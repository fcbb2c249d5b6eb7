"""Score target rows through a run's export."""

import argparse

import cctl_tf
from cctl_tf.cli import flags as shared
from cctl_tf.cli.runtime import say, start_tensorflow


def add_flags(parser: argparse.ArgumentParser) -> None:
    shared.add_model(parser, "Target rows", "The rows in order, plus `score`")
    parser.add_argument(
        "--explain", action="store_true", help="Add each column's part in the score's logit, as because_COLUMN."
    )


def run(flags: argparse.Namespace) -> None:
    reading = shared.reading(flags)
    start_tensorflow()
    rows = cctl_tf.predict(flags.model, flags.input, flags.output, reading, explain=flags.explain, say=say)
    say(f"Wrote {rows:,} rows to {flags.output}")
