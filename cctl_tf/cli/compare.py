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
    entries = _entries(flags)
    names = _display_names(entries)
    configured = {name: _configure(flags, entry) for name, entry in zip(names, entries, strict=True)}
    logs, _ = configured[names[0]]  # All methods train on the same data, which is that of the first.
    data = shared.logs_or_prepared(flags, logs)
    methods = {name: settings for name, (_, settings) in configured.items()}
    set_up_training(*methods.values())
    start_tensorflow()
    cctl_tf.compare(data, flags.output_dir, methods, flags.seeds, leave_one_out=flags.leave_one_out, say=say)


def _entries(flags: argparse.Namespace) -> list[str]:
    """Returns what is to be compared. Each entry is the name of a method or the path of a gin file."""
    if flags.methods:
        return [entry.strip() for entry in flags.methods.split(",")]
    return ["cctl"] if flags.leave_one_out else list(METHODS)


def _display_names(entries: list[str]) -> list[str]:
    """Names a gin file by its stem, unless another entry or a method has that name too."""
    stems = [Path(entry).stem for entry in entries]
    names = []
    for entry, stem in zip(entries, stems, strict=True):
        is_unique = stems.count(stem) == 1 and stem not in METHODS
        names.append(stem if is_unique else entry)
    return names


def _configure(flags: argparse.Namespace, entry: str) -> tuple[Logs, Settings]:
    """Returns the logs and settings of an entry. A gin file is read after those of --gin_file."""
    if not entry.endswith(".gin"):
        return shared.configure(flags, entry)
    entry_flags = argparse.Namespace(**vars(flags))
    entry_flags.gin_file = [*flags.gin_file, entry]
    return shared.configure(entry_flags)


def whole_numbers(text: str) -> list[int]:
    """Parses "0,1,2". argparse shows this function's name when a value is refused."""
    return [int(part) for part in text.split(",")]
