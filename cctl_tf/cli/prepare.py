"""Read, check, split and encode logs, for several runs to share."""

import argparse

import cctl_tf
from cctl_tf.cli import flags as shared
from cctl_tf.cli.runtime import say, start_tensorflow


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output_dir", required=True, metavar="DIR", help="The folder for the prepared data.")
    shared.add_cluster(parser)
    shared.add_logs(parser, prepared=False)
    shared.add_gin(parser)


def run(flags: argparse.Namespace) -> None:
    logs, settings = shared.configure(flags)
    logs.task()  # Checks the declared columns before the slow import of TensorFlow.
    start_tensorflow()
    from cctl_tf.report import words
    from cctl_tf.tasks import pools

    with pools.using(flags.cluster, show_progress=True):
        data = cctl_tf.prepare(logs, flags.output_dir, settings.preparation)
    words.tell_data(data.manifest.summary, say)
    say(f"Train on it with --prepared={data.folder}")
