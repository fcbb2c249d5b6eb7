"""The `cctl-tf` binary."""

import argparse
import io
import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from absl import app, logging
from absl import flags as absl_flags
from absl.flags import argparse_flags

import cctl_tf
from cctl_tf.cli import (
    compare,
    demo,
    evaluate,
    export,
    history,
    predict,
    prepare,
    recommend,
    train,
    tune,
    update,
    weights,
)
from cctl_tf.errors import Preempted, UserError, nearest, without_op_names

# Each command is a module with `add_flags(parser)` and `run(flags)`. Its docstring is its line in --help.
COMMANDS = {
    module.__name__.rpartition(".")[2]: module
    for module in (demo, train, update, predict, recommend, weights, evaluate, history, prepare, compare, tune, export)
}
_RESUMABLE_COMMANDS = ("train", "compare", "tune")
_FAILED = 1  # The exit status for a mistake in the input or the environment.
_BAD_USAGE = 2  # The exit status for bad flags, as in argparse.
_KILLED_BY_SIGNAL = 128  # As in a shell, the exit status after a signal is this plus the signal's number.
_received_signals: list[int] = []


def _recording(add_argument: Callable[..., argparse.Action], names: list[str]) -> Callable[..., argparse.Action]:
    """Wraps an `add_argument` so that it also appends to `names` each long flag that --help shows."""

    def add_and_record(*args: Any, **kwargs: Any) -> argparse.Action:
        action = add_argument(*args, **kwargs)
        if action.help != argparse.SUPPRESS:
            names.extend(name for name in action.option_strings if name.startswith("--"))
        return action

    return add_and_record


class _Parser(argparse_flags.ArgumentParser):
    """Reports an error in one line, and records its flags as they are added, since argparse does not list them."""

    def __init__(self, **options: Any) -> None:
        self._ungrouped_flags: list[str] = []
        self._grouped_flags: list[str] = []
        super().__init__(**options)

    def add_argument(self, *args: Any, **kwargs: Any) -> argparse.Action:
        add_argument = _recording(super().add_argument, self._ungrouped_flags)
        return add_argument(*args, **kwargs)

    def add_argument_group(self, *args: Any, **kwargs: Any) -> Any:
        group: Any = super().add_argument_group(*args, **kwargs)
        group.add_argument = _recording(group.add_argument, self._grouped_flags)
        return group

    def error(self, message: str) -> NoReturn:
        self.exit(_BAD_USAGE, f"cctl-tf: {message} (see {self.prog} --help)\n")

    def refuse_unknown_flags(self, arguments: list[str]) -> None:
        """Exits at the first flag that is neither this parser's nor absl's, and suggests a similar one."""
        known_flags = self._ungrouped_flags + self._grouped_flags
        for argument in arguments:
            if not argument.startswith("--"):
                continue
            flag = argument.partition("=")[0]
            absl_name = flag.removeprefix("--").removeprefix("no")  # absl turns a boolean off with --noNAME.
            if flag not in known_flags and absl_name not in absl_flags.FLAGS:
                self.error(f"there is no flag {flag}; {nearest(flag, known_flags)}")


def _answer_without_command(arguments: list[str]) -> None:
    """Prints the list of commands, the version or an error, whichever the arguments call for, and exits."""
    parser = _Parser(
        prog="cctl-tf",
        description="Predict clicks on a small surface with the logs of big ones.",
        inherited_absl_flags=None,
    )
    parser.add_argument("--version", action="version", version=f"cctl-tf {cctl_tf.__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
        commands.add_parser(name, help=module.__doc__)
    parser.parse_args(arguments)


def parse(argv: list[str]) -> argparse.Namespace:
    """Parses a command and its flags, absl's own (--flagfile, --verbosity and so on) included."""
    if len(argv) < 2 or argv[1] not in COMMANDS:
        _answer_without_command(argv[1:2])
    command = argv[1]
    module = COMMANDS[command]
    parser = _Parser(
        prog=f"cctl-tf {command}", description=module.__doc__, allow_abbrev=False, usage="%(prog)s [flags]"
    )
    module.add_flags(parser)
    try:
        arguments = absl_flags.FLAGS.read_flags_from_files(argv[2:], force_gnu=True)
    except absl_flags.Error as error:
        parser.error(str(error))
    # argparse would report a missing flag first, even in `parse_known_args`, but a misspelt one is its likely cause.
    parser.refuse_unknown_flags(arguments)
    return parser.parse_args(arguments, argparse.Namespace(command=command, run=module.run))


def main(flags: Any) -> int:
    """Runs a parsed command, and returns its exit status. Only a fault in cctl-tf itself ends in a traceback."""
    try:
        return flags.run(flags) or 0
    except Preempted as error:
        return _fail(str(error), _KILLED_BY_SIGNAL + signal.SIGTERM)
    except BaseException as error:
        if _received_signals:  # DuckDB and TensorFlow turn an interruption into errors of their own.
            can_resume = flags.command in _RESUMABLE_COMMANDS
            message = "interrupted; the same command resumes" if can_resume else "interrupted"
            return _fail(message, _KILLED_BY_SIGNAL + _received_signals[0])
        if isinstance(error, UserError | OSError):
            return _fail(str(error), _FAILED)
        if isinstance(error, _environmental_errors()):
            return _fail(without_op_names(error.message), _FAILED)
        raise


def _environmental_errors() -> tuple[Any, ...]:
    """Returns TensorFlow's errors for such things as a full disk, a forbidden file or a worker that has gone."""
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
    """Unwinds the stack, so that scratch files are deleted. Training has a handler of its own, which saves first."""
    _received_signals.append(number)
    raise KeyboardInterrupt


def _fail(message: str, status: int) -> int:
    print("cctl-tf:", " ".join(message.splitlines()), file=sys.stderr)
    return status


def run() -> None:
    """The entry point of the binary."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # The terminal's encoding may lack characters that we print.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, _interrupt)

    def start(flags: argparse.Namespace) -> int:
        if not absl_flags.FLAGS["verbosity"].present:  # absl has raised it to INFO.
            logging.set_verbosity(logging.ERROR)
        return main(flags)

    app.run(start, flags_parser=parse)
