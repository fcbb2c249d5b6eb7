"""Train on the logs of both domains, and export a model for TF Serving."""

import argparse

import cctl_tf
from cctl_tf.cli import flags as shared
from cctl_tf.cli.runtime import HELD_BACK, say, set_up_training, start_tensorflow
from cctl_tf.settings import STRATEGIES


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output_dir", required=True, metavar="RUN", help="The run folder. An unfinished one is resumed."
    )
    shared.add_method(parser)
    parser.add_argument("--warm_start", metavar="RUN", help="A finished run to go on from, with newer logs alone.")
    parser.add_argument(
        "--refit", action="store_true", default=None, help="Before the export, learn --valid and --test too."
    )
    parser.add_argument(
        "--norefit", action="store_false", dest="refit", default=None, help="Learn no held-out row before the export."
    )
    parser.add_argument("--export_dir", metavar="DIR", help="A base path to publish the next version under.")
    parser.add_argument(
        "--strategy",
        default="auto",
        choices=STRATEGIES,
        metavar="NAME",
        help=f"One of {', '.join(STRATEGIES)}. auto follows TF_CONFIG and the devices found.",
    )
    shared.add_cluster(parser)
    shared.add_logs(parser)
    shared.add_gin(parser)


def run(flags: argparse.Namespace) -> int:
    logs, settings = shared.configure(flags)
    data = shared.logs_or_prepared(flags, logs)
    set_up_training(settings)
    start_tensorflow()
    from cctl_tf.training.strategies import serve_if_told_to

    serve_if_told_to(flags.strategy)
    options = {name: getattr(flags, name) for name in ("warm_start", "refit", "export_dir", "strategy", "cluster")}
    metrics = cctl_tf.train(data, flags.output_dir, settings, say=say, **options)
    return 0 if metrics.get("published", True) else HELD_BACK
