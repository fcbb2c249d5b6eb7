"""Export a finished run again, and publish it under a base path."""

import argparse

import cctl_tf
from cctl_tf.cli import flags as shared
from cctl_tf.cli.runtime import say, start_tensorflow
from cctl_tf.errors import UserError
from cctl_tf.report import words


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="RUN", help="A run folder.")
    parser.add_argument("--export_dir", metavar="DIR", help="A base path to publish the next version under.")
    shared.add_gin(parser)


def run(flags: argparse.Namespace) -> None:
    _, settings = shared.configure(flags)
    if any(not binding.strip().startswith("Serving.") for binding in flags.gin_param):
        raise UserError("only Serving settings can change once a model is trained")
    start_tensorflow()
    serving = settings.serving if flags.gin_file or flags.gin_param else None
    say(words.publication(cctl_tf.export(flags.model, flags.export_dir, serving)))
