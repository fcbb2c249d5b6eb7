"""Errors that the user can put right, and how they are told of lesser things."""

import difflib
from collections.abc import Callable, Iterable

Say = Callable[[str], None]


class UserError(Exception):
    """A mistake in the input, flags or settings. The command line prints it as one line."""


class Preempted(Exception):
    """SIGTERM arrived in training, and the state has been saved."""


def nearest(name: str, known: Iterable[str]) -> str:
    """A hint to append to a message about an unknown name."""
    names = {candidate.casefold(): candidate for candidate in known}
    if close := difflib.get_close_matches(name.casefold(), names, n=1, cutoff=0.6):
        return f"did you mean {names[close[0]]!r}?"
    shown = [repr(candidate[:40]) for candidate in names.values()]
    return "there are only " + ", ".join(shown[:12]) + (", ..." if len(shown) > 12 else "")
