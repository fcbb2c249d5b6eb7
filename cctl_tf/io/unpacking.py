"""Copying a text file, however it is compressed and encoded, to plain UTF-8 with one kind of line end."""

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

# How to open a compressed file, by its first bytes.
_DECOMPRESSORS: dict[bytes, Callable[[str], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda path: pa.input_stream(path, "zstd"),
}
_CHUNK_CHARACTERS = 2**22  # A few megabytes at a time keep memory small, and the Python loop short.
_BYTE_ORDER_MARK = "\ufeff"
_BLANK_LINE = re.compile(r"(?<=\n)[ \t]+(?=\n|\Z)")  # The spaces of a line that has nothing else


@dataclasses.dataclass
class PlainCopy:
    """A plain UTF-8 copy of a text file, and what was seen while it was made.

    Attributes:
        first_character: Its first character that is not white space.
        lines: The number of its line ends.
        has_quotes: Whether it has a double quote anywhere.
        has_escapes: Whether it may have cells that `formulas.escape` has marked.
    """

    path: str
    first_character: str = ""
    lines: int = 0
    has_quotes: bool = False
    has_escapes: bool = False


def is_compressed(head: bytes) -> bool:
    return head.startswith(tuple(_DECOMPRESSORS))


def _open_decompressed(path: str, head: bytes) -> Any:
    for magic, decompress in _DECOMPRESSORS.items():
        if head.startswith(magic):
            return decompress(path)
    return pa.input_stream(path, compression=None)


def _empty_blank_lines(chunk: str) -> str:
    """Removes the spaces and tabs of lines that have nothing else. The chunk starts at the start of a line."""
    may_have_any = "\n " in chunk or "\n\t" in chunk or chunk[:1].isspace()  # Much faster than the pattern
    if not may_have_any:
        return chunk
    return _BLANK_LINE.sub("", "\n" + chunk)[1:]


def plain_copy(path: str, local: str, head: bytes, encoding: str, copy: str) -> PlainCopy:
    """Writes a plain copy of a text file.

    Args:
        path: What messages call the file.
        local: Where it is on this machine.
        head: Its first bytes, which tell its compression.
        encoding: Its encoding.
        copy: Where to write the copy.
    """
    text = PlainCopy(copy)
    try:
        with (
            io.TextIOWrapper(_open_decompressed(local, head), encoding) as reader,
            open(copy, "w", encoding="utf-8", newline="") as writer,
        ):
            while chunk := reader.read(_CHUNK_CHARACTERS) + reader.readline():  # Each chunk ends with a whole line.
                if not text.first_character:
                    chunk = chunk.removeprefix(_BYTE_ORDER_MARK)
                chunk = _empty_blank_lines(chunk)
                text.first_character = text.first_character or chunk.lstrip()[:1]
                text.lines += chunk.count("\n")
                text.has_quotes = text.has_quotes or '"' in chunk
                text.has_escapes = text.has_escapes or bool(formulas.MAY_BE_ESCAPED.search(chunk))
                writer.write(chunk)
    except UnicodeError as error:
        raise UserError(f"{path}: this is not {encoding} text; save it as UTF-8, or give --encoding") from error
    except (EOFError, lzma.LZMAError, zlib.error) as error:
        raise UserError(f"{path}: {error}") from error
    if not text.first_character:
        raise NoRows(f"{path}: the file is empty")
    return text
