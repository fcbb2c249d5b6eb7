"""Write each user's best items from a catalogue."""

import argparse

import cctl_tf
from cctl_tf.cli import flags as shared
from cctl_tf.cli.runtime import say, start_tensorflow


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="RUN", help="A run folder.")
    parser.add_argument("--users", required=True, metavar="FILES", help="Rows with the user and context columns.")
    parser.add_argument("--items", metavar="FILES", help="Rows with the item columns. By default, the target's items.")
    parser.add_argument("--exclude", metavar="FILES", help="Rows with a user id and an item id, to leave out.")
    parser.add_argument("--top", type=int, default=10, metavar="K", help="The items for each user; 10 by default.")
    parser.add_argument("--output", required=True, metavar="FILE", help="A .csv, .tsv, .jsonl or .parquet file.")
    shared.add_reading(parser)


def run(flags: argparse.Namespace) -> None:
    reading = shared.reading(flags)
    start_tensorflow()
    rows = cctl_tf.recommend(
        flags.model, flags.users, flags.items, flags.output, flags.top, reading, exclude=flags.exclude, say=say
    )
    say(f"Wrote {rows:,} rows to {flags.output}")
