"""Guarding delimited output against CSV injection.

A cell that a spreadsheet would run as a formula is written with a leading `'`, which reading takes off again.
"""

import re

from cctl_tf.io import sql

_MARK = sql.text("'")
# A spreadsheet runs a cell that starts with one of these characters.
_FORMULA = r"^\s*[=+@-]|^[\t\r]"
# These start like a formula but call nothing. They are left as they are, so that other tools can still join on them.
_SIGNED_WORD = r"\s*[+-][\w.,]*"
_LIST_OF_NUMBERS = r"[+-][\d.]+([eE][+-]?\d+)?([|,; ]+-?[\d.]+([eE][+-]?\d+)?)*"
_BASE64_WITH_LETTER = r"[+-][\w+/-]*[A-Za-z][\w+/-]{3,}={0,2}"
_LONG_BASE64 = r"[+-][\w+/-]{10,}={0,2}"
_HARMLESS = "|".join([_SIGNED_WORD, _LIST_OF_NUMBERS, _BASE64_WITH_LETTER, _LONG_BASE64])
MAY_BE_ESCAPED = re.compile(r"'(?:\s*[=+@-]|[\t\r])")  # Found in any text that holds an escaped cell


def _needs_mark(text: str) -> str:
    """Returns SQL for whether a text, without any leading marks, is a formula.

    A cell that already has marks before a formula needs one more, or reading would take off one of its own.
    """
    bare = f"ltrim({text}, {_MARK})"
    return f"regexp_matches({bare}, '{_FORMULA}') AND NOT regexp_full_match({bare}, '{_HARMLESS}')"


def escape(text: str) -> str:
    """Returns SQL that puts the mark before the SQL expression `text` where it is a formula."""
    return f"CASE WHEN {_needs_mark(text)} THEN {_MARK} || {text} ELSE {text} END"


def unescape(text: str) -> str:
    """Returns SQL that undoes `escape`."""
    return f"CASE WHEN starts_with({text}, {_MARK}) AND {_needs_mark(text)} THEN {text}[2:] ELSE {text} END"
