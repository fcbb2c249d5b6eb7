"""Errors that the user can put right, and notes on the input that do not stop a run."""

import collections
import difflib
from collections.abc import Callable, Iterable

# A function that shows one message to the user, such as `print`.
Say = Callable[[str], None]

_MIN_SIMILARITY = 0.6  # difflib's usual cutoff. Below it, a suggestion is more often wrong than right.
# A hint lists this many names, each cut to this length, so that it stays one readable line.
_MAX_NAMES_SHOWN = 12
_MAX_NAME_LENGTH = 40


def silent(_: str) -> None:
    """Discards a message. It is the default wherever a `Say` is taken."""


class UserError(Exception):
    """A mistake in the input, flags or settings. The command line prints it as one line."""


class NoRows(UserError):
    """A file is empty or absent. Callers catch this where that is allowed, as for one file among many."""


class ClusterError(UserError):
    """The cluster could not run a task. The job's work so far is kept, for the same command to go on from."""


class Note(str):
    """A remark on the input, rather than a result. The command line prints it to the error stream."""

    def __new__(cls, text: str) -> "Note":
        # The text may quote the input, whose control characters must not reach a terminal.
        printable = "".join(character if character.isprintable() else "?" for character in text)
        return super().__new__(cls, f"Note: {printable}")


class Tally(collections.Counter[str]):
    """Numbers of rows, each under the rest of the sentence that reports it. Those of a file's pieces add up."""

    def notes(self) -> list[str]:
        return [f"{count:,} {text}" for text, count in self.items() if count]


class Preempted(Exception):
    """SIGTERM arrived in training, and the state has been saved."""


def nearest(name: str, known: Iterable[str]) -> str:
    """Returns a hint for a message about an unknown name: the most similar known name, or else a list of them."""
    spellings = {candidate.casefold(): candidate for candidate in known}
    similar = difflib.get_close_matches(name.casefold(), spellings, n=1, cutoff=_MIN_SIMILARITY)
    if similar:
        return f"did you mean {spellings[similar[0]]!r}?"
    shown = [repr(candidate[:_MAX_NAME_LENGTH]) for candidate in spellings.values()]
    if len(shown) > _MAX_NAMES_SHOWN:
        shown = [*shown[:_MAX_NAMES_SHOWN], "..."]
    return "there are only " + ", ".join(shown)


def without_op_names(message: str) -> str:
    """Returns the cause from a TensorFlow message of the form "{{function_node ...}} cause [Op:Name] name: ...".

    TensorFlow writes those tags into `OpError.message` itself, and has no call that gives the cause alone.
    """
    after_node = message.rpartition("}} ")[2]
    return after_node.partition("[Op:")[0].strip()
