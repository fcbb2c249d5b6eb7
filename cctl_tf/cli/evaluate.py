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
    parser.add_argument(
        "--baseline", default="", metavar="X", help="A column with the score of the model in production."
    )
    parser.add_argument(
        "--group", metavar="X", help="The column that says which rows were shown together; by default the run's."
    )
    parser.add_argument("--slices", default="", metavar="X", help="Columns to break the figures down by.")
    parser.add_argument("--target_clicks", default="", metavar="FILES", help="Their clicks, if those are logged apart.")
    parser.add_argument("--json", action="store_true", help="Print JSON in place of a table.")


def run(flags: argparse.Namespace) -> None:
    reading = shared.reading(flags)
    start_tensorflow()
    from cctl_tf.report import words

    options = {name: getattr(flags, name) for name in ("negative_rate", "baseline", "group", "slices", "target_clicks")}
    metrics = cctl_tf.evaluate(flags.model, flags.input, reading, say=say, **options)
    say(json.dumps(metrics) if flags.json else words.evaluation(metrics))
