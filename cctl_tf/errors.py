"""Errors that the user can put right, and how they are told of lesser things."""

import difflib
from collections.abc import Callable, Iterable

Say = Callable[[str], None]


def silent(_: str) -> None:
    """The `Say` of a caller who gave none."""


class UserError(Exception):
    """A mistake in the input, flags or settings. The command line prints it as one line."""


class NoRows(UserError):
    """A file is empty or absent. That is no mistake for one part of many, or for one night's source."""


class Note(str):
    """A remark on the input, rather than a result. The command line prints it to the error stream."""

    def __new__(cls, text: str) -> "Note":
        return super().__new__(cls, "Note: " + "".join(c if c.isprintable() else "?" for c in text))


class Preempted(Exception):
    """SIGTERM arrived in training, and the state has been saved."""


def nearest(name: str, known: Iterable[str]) -> str:
    """A hint to append to a message about an unknown name."""
    names = {candidate.casefold(): candidate for candidate in known}
    if close := difflib.get_close_matches(name.casefold(), names, n=1, cutoff=0.6):
        return f"did you mean {names[close[0]]!r}?"
    shown = [repr(candidate[:40]) for candidate in names.values()]
    return "there are only " + ", ".join(shown[:12]) + (", ..." if len(shown) > 12 else "")
