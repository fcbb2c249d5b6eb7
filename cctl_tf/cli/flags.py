"""Flags that several commands share, and what they parse to."""

import argparse
import dataclasses
from typing import Any

from cctl_tf.cli.runtime import say
from cctl_tf.errors import Note, UserError
from cctl_tf.settings import Logs, Reading, Settings, bindings

# The flags whose one value is a comma-separated list. A user may expect to repeat them instead.
_FILE_LISTS = ("target", "valid", "test", "input", "target_clicks", "source_clicks")
_LISTS = (*_FILE_LISTS, "label", "user", "item", "context", "shared", "slices", "source_names", "positive")


class _StoreLast(argparse.Action):
    """Stores a flag's last value, with a note if that discards an earlier value of a list."""

    def __call__(self, parser: Any, flags: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        if getattr(flags, self.dest, None) and self.dest in _LISTS:
            say(Note(f"only the last {flag} counts. To give several, separate them with commas."))
        setattr(flags, self.dest, value)


def _add_fields(parser: argparse.ArgumentParser, cls: Any, title: str) -> None:
    """Adds a group of flags: one for each field of the dataclass `cls` that has a help text."""
    group = parser.add_argument_group(title)
    for field in dataclasses.fields(cls):
        if not field.metadata:
            continue
        help_text = field.metadata["help"].replace("%", "%%")  # argparse applies %-formatting to it.
        # With SUPPRESS, a flag that is not given is absent from the result, and so does not override a gin file.
        group.add_argument(f"--{field.name}", default=argparse.SUPPRESS, help=help_text, **_flag_options(field))


def _flag_options(field: dataclasses.Field[Any]) -> dict[str, Any]:
    """Returns the arguments of `add_argument` that depend on a field's type."""
    if field.type is bool:
        return {"action": "store_true"}
    is_number = field.type in (float, float | None)
    action = "append" if field.name == "source" else _StoreLast  # --source is given once for each source.
    return {"type": float if is_number else str, "metavar": "X", "action": action}


def add_reading(parser: argparse.ArgumentParser) -> None:
    _add_fields(parser, Reading, "reading files")


def add_logs(parser: argparse.ArgumentParser, prepared: bool = True) -> None:
    _add_fields(parser, Logs, "logs and columns")
    add_reading(parser)
    if prepared:
        parser.add_argument("--prepared", metavar="DIR", help="A folder that `prepare` wrote, in place of the logs.")


def add_cluster(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cluster", metavar="ADDRESS", help="A Ray cluster to prepare and count on, or auto.")


def add_gin(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("settings")
    group.add_argument(
        "--gin_file", action="append", default=[], metavar="F", help="A gin file, or a packaged one's name."
    )
    group.add_argument("--gin_param", action="append", default=[], metavar="B", help="A binding: Schedule.passes=3.")


def add_method(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--method", help="cctl (the default), paper, target_only, pooled or finetune.")
    seed_help = "On CPUs, one seed gives one result. 0 by default."
    parser.add_argument("--seed", type=int, default=argparse.SUPPRESS, help=seed_help)


def add_model(parser: argparse.ArgumentParser, rows: str, output: str | None = None) -> None:
    """Adds the flags of a command that applies a model. `rows` and `output` describe its files in --help."""
    parser.add_argument("--model", required=True, metavar="RUN", help="A run folder.")
    parser.add_argument(
        "--input", required=True, action=_StoreLast, metavar="FILES", help=f"{rows}: files, globs or folders."
    )
    if output:
        parser.add_argument(
            "--output", required=True, metavar="FILE", help=f"{output}: .csv, .tsv, .jsonl or .parquet."
        )
    add_reading(parser)


def reading(flags: argparse.Namespace) -> Reading:
    """Returns how files are to be read, from the flags of `add_reading`."""
    return Reading(**{name: value for name, value in vars(flags).items() if name in Reading.__dataclass_fields__})


def configure(flags: argparse.Namespace, method: str | None = None) -> tuple[Logs, Settings]:
    """Returns the logs and settings that the flags and their gin files give. `method` overrides --method."""
    from cctl_tf.cli import config  # Gin is slow to import, and --help does not need it.

    return config.load(method or getattr(flags, "method", None), flags.gin_file, flags.gin_param, vars(flags))


def logs_or_prepared(flags: argparse.Namespace, logs: Logs) -> Logs | str:
    """Returns the data to train on: the folder of --prepared if that is given, and otherwise the logs."""
    if not getattr(flags, "prepared", None):
        logs.task()  # Checks the declared columns before the slow import of TensorFlow.
        return logs
    log_flags = [name.split(".")[1] for name in bindings(logs)]
    given = [name for name in log_flags if hasattr(flags, name)]
    if given:
        raise UserError(f"--prepared stands for the logs and their columns, so --{given[0]} cannot go with it")
    return str(flags.prepared)
