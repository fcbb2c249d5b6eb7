"""From a text file as it was saved to plain UTF-8 with one kind of line end."""

import bz2
import dataclasses
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from cctl_tf.errors import NoRows, UserError
from cctl_tf.io import formulas

_UNPACKERS: dict[bytes, Callable[[str], Any]] = {  # By a file's first bytes
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda path: pa.input_stream(path, "zstd"),
    b"": lambda path: pa.input_stream(path, None),
}
_BLANK_LINE = re.compile(r"(?<=\n)[ \t]+(?=\n|\Z)")


@dataclasses.dataclass
class Text:
    """A plain copy, and what was seen in making it. `start` is its first character that is not a space."""

    path: str
    start: str = ""
    lines: int = 0
    has_quotes: bool = False
    has_escapes: bool = False


def plain_copy(path: str, local: str, head: bytes, encoding: str, copy: str) -> Text:
    """Copies the file at `local`, which starts with `head`, and which messages call `path`."""
    unpack, text = next(unpack for magic, unpack in _UNPACKERS.items() if head.startswith(magic)), Text(copy)
    try:
        with io.TextIOWrapper(unpack(local), encoding) as saved, open(copy, "w", encoding="utf-8", newline="") as plain:
            while chunk := saved.read(2**22) + saved.readline():
                chunk = chunk if text.start else chunk.removeprefix("\ufeff")
                if "\n " in chunk or "\n\t" in chunk or chunk[:1].isspace():
                    chunk = _BLANK_LINE.sub("", "\n" + chunk)[1:]
                text.start = text.start or chunk.lstrip()[:1]
                text.lines += chunk.count("\n")
                text.has_quotes |= '"' in chunk
                text.has_escapes = text.has_escapes or bool(formulas.MAY_BE_ESCAPED.search(chunk))
                plain.write(chunk)
    except UnicodeError as error:
        raise UserError(f"{path}: this is not {encoding} text; save it as UTF-8, or give --encoding") from error
    except (EOFError, lzma.LZMAError, zlib.error) as error:
        raise UserError(f"{path}: {error}") from error
    if not text.start:
        raise NoRows(f"{path}: the file is empty")
    return text
