"""Cells that a spreadsheet would run. In delimited text they get a leading `'`, which reading takes off again."""

import re

from cctl_tf.io import sql

_MARK = sql.text("'")
# A spreadsheet runs a cell that starts so.
_FORMULA = r"^\s*[=+@-]|^[\t\r]"
# Numbers, lists of them, plain words and base64 ids call nothing, and must still join.
_HARMLESS = (
    r"\s*[+-][\w.,]*|[+-][\d.]+([eE][+-]?\d+)?([|,; ]+-?[\d.]+([eE][+-]?\d+)?)*"
    r"|[+-][\w+/-]*[A-Za-z][\w+/-]{3,}={0,2}|[+-][\w+/-]{10,}={0,2}"
)
MAY_BE_ESCAPED = re.compile(r"'(?:\s*[=+@-]|[\t\r])")  # Found in any text that holds an escaped cell


def _needs_mark(text: str) -> str:
    """A cell that already has marks before a formula needs one more, or reading would take off one of its own."""
    bare = f"ltrim({text}, {_MARK})"
    return f"regexp_matches({bare}, '{_FORMULA}') AND NOT regexp_full_match({bare}, '{_HARMLESS}')"


def escape(text: str) -> str:
    """From SQL for a text to SQL for it as it is written."""
    return f"CASE WHEN {_needs_mark(text)} THEN {_MARK} || {text} ELSE {text} END"


def unescape(text: str) -> str:
    """The inverse of `escape`."""
    return f"CASE WHEN starts_with({text}, {_MARK}) AND {_needs_mark(text)} THEN {text}[2:] ELSE {text} END"
