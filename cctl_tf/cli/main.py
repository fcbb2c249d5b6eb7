"""The `cctl-tf` binary."""

import argparse
import io
import re
import signal
import sys
from typing import Any, NoReturn

from absl import app, logging
from absl import flags as absl_flags
from absl.flags import argparse_flags

import cctl_tf
from cctl_tf.cli import compare, demo, evaluate, export, predict, prepare, recommend, train, tune, weights
from cctl_tf.errors import Preempted, UserError, nearest

COMMANDS = {
    module.__name__.rpartition(".")[2]: module
    for module in (demo, train, predict, recommend, weights, evaluate, prepare, compare, tune, export)
}
_signals: list[int] = []


class _Parser(argparse_flags.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"cctl-tf: {message} (see {self.prog} --help)\n")


def parse(argv: list[str]) -> argparse.Namespace:
    """The command's flags, absl's own (--flagfile, --verbosity and so on) included."""
    if len(argv) < 2 or argv[1] not in COMMANDS:
        top = _Parser(
            prog="cctl-tf",
            description="Predict clicks on a small surface with the logs of big ones.",
            inherited_absl_flags=None,
        )
        top.add_argument("--version", action="version", version=f"cctl-tf {cctl_tf.__version__}")
        commands = top.add_subparsers(metavar="COMMAND", required=True)
        for name, module in COMMANDS.items():
            commands.add_parser(name, help=module.__doc__)
        top.parse_args(argv[1:2])
    module = COMMANDS[argv[1]]
    parser = _Parser(
        prog=f"cctl-tf {argv[1]}", description=module.__doc__, allow_abbrev=False, usage="%(prog)s [flags]"
    )
    module.add_flags(parser)
    try:
        words = absl_flags.FLAGS.read_flags_from_files(argv[2:], force_gnu=True)
    except absl_flags.Error as error:
        parser.error(str(error))
    # A misspelt flag is the likely cause of a missing one, so it comes first.
    own = re.findall(r"^  (?:-h, )?(--\w+)", parser.format_help(), re.MULTILINE)
    for name in (word.partition("=")[0] for word in words if word.startswith("--")):
        if name not in own and name[2:].removeprefix("no") not in absl_flags.FLAGS:
            parser.error(f"there is no flag {name}; {nearest(name, own)}")
    return parser.parse_args(words, argparse.Namespace(command=argv[1], run=module.run))


def main(flags: Any) -> int:
    try:
        return flags.run(flags) or 0
    except Preempted as error:
        return _fail(str(error), 128 + signal.SIGTERM)
    except BaseException as error:
        if _signals:  # DuckDB and TensorFlow turn an interruption into errors of their own.
            resumes = flags.command in ("train", "compare", "tune")
            return _fail("interrupted; the same command resumes" if resumes else "interrupted", 128 + _signals[0])
        if isinstance(error, UserError | OSError):
            return _fail(str(error), 1)
        if not isinstance(error, _environmental_errors()):
            raise
        return _fail(str(error).split("}} ")[-1].split(" [Op:")[0].strip(), 1)


def _environmental_errors() -> tuple[Any, ...]:
    """A full disk, a file that may not be read, a worker that has gone: none is a fault to show a traceback for."""
    from tensorflow import errors

    return (
        errors.DataLossError,
        errors.FailedPreconditionError,
        errors.NotFoundError,
        errors.PermissionDeniedError,
        errors.ResourceExhaustedError,
        errors.UnavailableError,
        errors.UnimplementedError,
    )


def _interrupt(number: int, _: object) -> None:
    """Unwinds the stack, so that scratch files go. Training has a handler of its own, which saves first."""
    _signals.append(number)
    raise KeyboardInterrupt


def _fail(message: str, status: int) -> int:
    print("cctl-tf:", " ".join(message.splitlines()), file=sys.stderr)
    return status


def run() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, _interrupt)

    def start(flags: argparse.Namespace) -> int:
        if not absl_flags.FLAGS["verbosity"].present:  # absl has raised it to INFO.
            logging.set_verbosity(logging.ERROR)
        return main(flags)

    app.run(start, flags_parser=parse)
