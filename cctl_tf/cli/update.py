"""Count newer rows into a finished run, with no training, and write its next export."""

import argparse

import cctl_tf
from cctl_tf.cli import flags as shared
from cctl_tf.cli.runtime import HELD_BACK, say, start_tensorflow


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="RUN", help="A run folder, or a folder of runs.")
    parser.add_argument(
        "--source", action="append", metavar="FILES", help="Newer source rows. Repeat it for each source of the run."
    )
    parser.add_argument("--target", metavar="FILES", help="Newer target rows.")
    parser.add_argument("--source_clicks", metavar="FILES", help="Their clicks, if the run's were logged apart.")
    parser.add_argument("--target_clicks", metavar="FILES", help="The same for the target.")
    parser.add_argument("--export_dir", metavar="DIR", help="A base path to publish the next version under.")
    parser.add_argument(
        "--keep", type=int, default=argparse.SUPPRESS, metavar="N", help="The updates' exports to keep; 3 by default."
    )
    parser.add_argument("--force", action="store_true", help="Count the rows even if they look broken.")
    shared.add_reading(parser)


def run(flags: argparse.Namespace) -> int:
    reading = shared.reading(flags)
    start_tensorflow()
    from cctl_tf.report import words

    names = ("source_clicks", "target_clicks", "keep", "force")
    options = {name: getattr(flags, name) for name in names if hasattr(flags, name)}
    result = cctl_tf.update(flags.model, flags.source, flags.target, flags.export_dir, reading, say=say, **options)
    say(words.update(result))
    return HELD_BACK if result["held_back"] or not result.get("published", True) else 0
