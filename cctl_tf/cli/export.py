"""Export a finished run again, and publish it under a base path."""

import argparse

import cctl_tf
from cctl_tf.cli import flags as shared
from cctl_tf.cli.runtime import HELD_BACK, say, start_tensorflow
from cctl_tf.errors import UserError
from cctl_tf.settings import with_bindings


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", required=True, metavar="RUN", help="A run folder, or a published version to roll back to."
    )
    parser.add_argument("--export_dir", metavar="DIR", help="A base path to publish the next version under.")
    parser.add_argument("--force", action="store_true", help="Publish with no check against the live version.")
    shared.add_gin(parser)


def run(flags: argparse.Namespace) -> int:
    from cctl_tf.cli import config

    bound = config.parse(flags.gin_file, flags.gin_param)
    changes = {name: value for name, value in bound.items() if name.startswith("Serving.")}
    if any(not binding.strip().startswith("Serving.") for binding in flags.gin_param):
        raise UserError("only Serving settings can change once a model is trained")
    start_tensorflow()
    from cctl_tf.report import words
    from cctl_tf.report.results import Publication
    from cctl_tf.runs.folder import Run

    serving = None
    if changes:
        finished_run = Run(flags.model)
        finished_run.metrics()  # Raises a clear error if the folder is not a finished run.
        serving = with_bindings(finished_run.settings().serving, changes)
    result = cctl_tf.export(flags.model, flags.export_dir, serving, force=flags.force)
    publication = Publication(result["published"], result["note"]) if "published" in result else None
    say(words.publication(result["export"], publication))
    return 0 if result.get("published", True) else HELD_BACK
