"""Measure a run's export on labelled target rows."""

import argparse
import json

import cctl_tf
from cctl_tf.cli import flags as shared
from cctl_tf.cli.runtime import say, start_tensorflow


def add_flags(parser: argparse.ArgumentParser) -> None:
    shared.add_model(parser, "Labelled target rows")
    parser.add_argument(
        "--negative_rate", type=float, metavar="X", help="The share of non-clicks that these rows kept."
    )
    parser.add_argument("--json", action="store_true", help="Print JSON in place of a table.")


def run(flags: argparse.Namespace) -> None:
    reading = shared.reading(flags)
    start_tensorflow()
    from cctl_tf.report import words

    found = cctl_tf.evaluate(flags.model, flags.input, reading, negative_rate=flags.negative_rate, say=say)
    say(json.dumps(found) if flags.json else words.aligned(words.metric_table({"export": found})))
