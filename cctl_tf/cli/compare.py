"""Prepare once, train several methods over several seeds, and tabulate them."""

import argparse
from pathlib import Path

import cctl_tf
from cctl_tf.cli import flags as shared
from cctl_tf.cli.runtime import say, set_up_training, start_tensorflow
from cctl_tf.settings import METHODS, Logs, Settings


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output_dir", required=True, metavar="DIR", help="The folder for the runs and the table.")
    parser.add_argument("--methods", help="Methods or .gin files, comma-separated; all five methods by default.")
    parser.add_argument("--seeds", type=whole_numbers, default=[0, 1, 2], help="Comma-separated; 0,1,2 by default.")
    parser.add_argument(
        "--leave_one_out",
        action="store_true",
        help="Also train the first method, by default cctl alone, without each source.",
    )
    shared.add_logs(parser)
    shared.add_gin(parser)


def run(flags: argparse.Namespace) -> None:
    entries = [
        entry.strip() for entry in (flags.methods or ("cctl" if flags.leave_one_out else ",".join(METHODS))).split(",")
    ]
    stems = [Path(entry).stem for entry in entries]
    names = [
        stem if stems.count(stem) == 1 and stem not in METHODS else entry
        for stem, entry in zip(stems, entries, strict=True)
    ]
    configured = {name: _configure(flags, entry) for name, entry in zip(names, entries, strict=True)}
    data = shared.logs_or_prepared(flags, configured[names[0]][0])
    set_up_training(*(settings for _, settings in configured.values()))
    start_tensorflow()
    methods = {name: settings for name, (_, settings) in configured.items()}
    cctl_tf.compare(data, flags.output_dir, methods, flags.seeds, leave_one_out=flags.leave_one_out, say=say)


def _configure(flags: argparse.Namespace, entry: str) -> tuple[Logs, Settings]:
    if not entry.endswith(".gin"):
        return shared.configure(flags, entry)
    return shared.configure(argparse.Namespace(**vars(flags) | {"gin_file": [*flags.gin_file, entry]}))


def whole_numbers(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]
