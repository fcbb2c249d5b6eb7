"""The `cctl-tf` binary."""

import argparse
import io
import signal
import sys
from typing import Any, NoReturn

from absl import app
from absl import flags as absl_flags

import cctl_tf
from cctl_tf.cli import compare, demo, evaluate, export, predict, prepare, train, weights
from cctl_tf.cli.runtime import say
from cctl_tf.errors import Note, Preempted, UserError, nearest

COMMANDS = (demo, train, predict, weights, evaluate, prepare, compare, export)
_LISTS = ("--source", "--target", "--valid", "--test", "--input", "--user", "--item", "--context", "--shared")
_signals: list[int] = []


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"cctl-tf: {message} (see {self.prog} --help)\n")


def parse(argv: list[str]) -> argparse.Namespace:
    absl_flags.FLAGS.mark_as_parsed()
    parser = _Parser("cctl-tf", description="Predict clicks on a small surface with the logs of a big one.")
    parser.add_argument("--version", action="version", version=f"cctl-tf {cctl_tf.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    parsers = {}
    for module in COMMANDS:
        name, text = module.__name__.rpartition(".")[2], module.__doc__
        parsers[name] = commands.add_parser(
            name, help=text, description=text, allow_abbrev=False, usage="%(prog)s [flags]"
        )
        parsers[name].set_defaults(run=module.run)
        module.add_flags(parsers[name])
    if len(argv) > 1 and argv[1] in parsers:  # A misspelt flag is the likely cause of a missing one, so it comes first.
        known = parsers[argv[1]]._option_string_actions
        names = [word.partition("=")[0] for word in argv[2:] if word.startswith("--")]
        for name in names:
            if name not in known:
                parsers[argv[1]].error(f"there is no flag {name}; {nearest(name, known)}")
        for name in _LISTS:
            if names.count(name) > 1:
                say(Note(f"only the last {name} counts. To give several, separate them with commas."))
    return parser.parse_args(argv[1:])


def main(flags: Any) -> int:
    try:
        return flags.run(flags) or 0
    except Preempted as error:
        return _fail(str(error), 128 + signal.SIGTERM)
    except BaseException as error:
        if _signals:  # DuckDB and TensorFlow turn an interruption into errors of their own.
            resumes = flags.command in ("train", "compare")
            return _fail("interrupted; the same command resumes" if resumes else "interrupted", 128 + _signals[0])
        if isinstance(error, UserError):
            return _fail(str(error), 1)
        if not _is_environmental(error):
            raise
        return _fail(getattr(error, "message", str(error)).split("}} ")[-1].split(" [Op:")[0].strip(), 1)


def _interrupt(number: int, _: object) -> None:
    """Unwinds the stack, so that scratch files go. Training has a handler of its own, which saves first."""
    _signals.append(number)
    raise KeyboardInterrupt


def _is_environmental(error: BaseException) -> bool:
    """A full disk, a file that may not be read, a worker that has gone: none is a fault to show a traceback for."""
    names = ("ResourceExhausted", "PermissionDenied", "NotFound", "Unavailable", "DataLoss", "FailedPrecondition")
    return isinstance(error, OSError) or type(error).__name__.removesuffix("Error") in (*names, "Unimplemented")


def _fail(message: str, status: int) -> int:
    print("cctl-tf:", " ".join(message.splitlines()), file=sys.stderr)
    return status


def run() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, _interrupt)
    app.run(main, flags_parser=parse)
