"""Flags that several commands share, and what they parse to."""

import argparse
import dataclasses
from typing import Any

from cctl_tf.cli.runtime import say
from cctl_tf.errors import Note, UserError
from cctl_tf.settings import Logs, Reading, Settings, bindings

_LISTS = ("target", "valid", "test", "input", "label", "user", "item", "context", "shared", "slices", "source_names")


class _Once(argparse.Action):
    """A flag that takes a list in one value, and says so if it is repeated."""

    def __call__(self, parser: Any, flags: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        if getattr(flags, self.dest, None) and self.dest in _LISTS:
            say(Note(f"only the last {flag} counts. To give several, separate them with commas."))
        setattr(flags, self.dest, value)


def _add_fields(parser: argparse.ArgumentParser, cls: Any, title: str) -> None:
    group = parser.add_argument_group(title)
    for field in dataclasses.fields(cls):
        if field.metadata:
            is_number = field.type in (float, float | None)
            how: dict[str, Any] = {"type": float if is_number else str, "metavar": "X", "action": _Once}
            if field.name == "source":
                how["action"] = "append"
            if field.type is bool:
                how = {"action": "store_true"}
            text = field.metadata["help"].replace("%", "%%")
            group.add_argument(f"--{field.name}", default=argparse.SUPPRESS, help=text, **how)


def add_reading(parser: argparse.ArgumentParser) -> None:
    _add_fields(parser, Reading, "reading files")


def add_logs(parser: argparse.ArgumentParser, prepared: bool = True) -> None:
    _add_fields(parser, Logs, "logs and columns")
    add_reading(parser)
    if prepared:
        parser.add_argument("--prepared", metavar="DIR", help="A folder that `prepare` wrote, in place of the logs.")


def add_gin(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("settings")
    group.add_argument(
        "--gin_file", action="append", default=[], metavar="F", help="A gin file, or a packaged one's name."
    )
    group.add_argument("--gin_param", action="append", default=[], metavar="B", help="A binding: Schedule.passes=3.")


def add_method(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--method", help="cctl (the default), paper, target_only, pooled or finetune.")
    parser.add_argument("--seed", type=int, default=argparse.SUPPRESS, help="One seed gives one result. 0 by default.")


def add_model(parser: argparse.ArgumentParser, rows: str, output: str | None = None) -> None:
    parser.add_argument("--model", required=True, metavar="RUN", help="A run folder.")
    parser.add_argument(
        "--input", required=True, action=_Once, metavar="FILES", help=f"{rows}: files, globs or folders."
    )
    if output:
        parser.add_argument(
            "--output", required=True, metavar="FILE", help=f"{output}: .csv, .tsv, .jsonl or .parquet."
        )
    add_reading(parser)


def reading(flags: argparse.Namespace) -> Reading:
    return Reading(**{name: value for name, value in vars(flags).items() if name in Reading.__dataclass_fields__})


def configure(flags: argparse.Namespace, method: str | None = None) -> tuple[Logs, Settings]:
    from cctl_tf.cli import config  # Gin is slow to import, and --help does not need it.

    return config.load(method or getattr(flags, "method", None), flags.gin_file, flags.gin_param, vars(flags))


def logs_or_prepared(flags: argparse.Namespace, logs: Logs) -> Logs | str:
    if not getattr(flags, "prepared", None):
        logs.task()
        return logs
    if given := [name for key in bindings(logs) if hasattr(flags, name := key.split(".")[1])]:
        raise UserError(f"--prepared stands for the logs and their columns, so --{given[0]} cannot go with it")
    return str(flags.prepared)
