"""Columns, their kinds, the three tokens and the two domains."""

import dataclasses
import re
from typing import Final

from cctl_tf.errors import UserError, nearest

TARGET: Final = "target"
SOURCE: Final = "source"
DOMAINS: Final = (TARGET, SOURCE)
TOKENS: Final = ("user", "item", "context")

KINDS: Final = ("id", "hashed", "numeric", "tags", "sequence", "vector")
SCALAR_KINDS: Final = ("id", "hashed")
LIST_KINDS: Final = ("tags", "sequence")
NUMBER_KINDS: Final = ("numeric", "vector")

MAX_COLUMNS: Final = 1000

_NAME = r'(?:\s*"(?:[^"]|"")*"\s*|[^",:]*)'
_COLUMN = re.compile(rf"({_NAME})(?::([^,:=]*)(?:=({_NAME}))?)?(?:,|$)")


def fold_name(name: str) -> str:
    """Column names match whatever their case and surrounding spaces."""
    return name.strip().casefold()


@dataclasses.dataclass(frozen=True)
class Column:
    """A column as the user declared it.

    Attributes:
        token: "user", "item" or "context".
        shared: Whether its ids mean the same thing in both domains.
        lists: For a sequence, the column whose ids it lists; empty where it has ids of its own.
        served: False for a column that is learnt from but not asked for at serving.
    """

    name: str
    kind: str = "id"
    token: str = "context"
    shared: bool = False
    lists: str = ""
    served: bool = True


def _unquote(text: str) -> str:
    text = text.strip()
    return text[1:-1].replace('""', '"').strip() if text.startswith('"') else text


def parse_columns(text: str, token: str = "context") -> list[Column]:
    """Parses `name[:kind[=column]],...`. A name that holds a colon or a comma goes in double quotes."""
    columns, position = [], 0
    while text[position:].strip():
        match = _COLUMN.match(text, position)
        if not match or not _unquote(match[1]):
            raise UserError(f'cannot read the column list {text!r}: expected name[:kind],... or "a name":kind')
        name, kind, lists = _unquote(match[1]), fold_name(match[2] or "id"), _unquote(match[3] or "")
        if kind not in KINDS:
            raise UserError(
                f"column {name!r} has the unknown kind {kind!r}; {nearest(kind, KINDS)} "
                "(a name that holds a colon goes in double quotes)"
            )
        if lists and kind != "sequence":
            raise UserError(f"column {name!r}: only a sequence can list another column")
        columns.append(Column(name, kind, token, lists=lists))
        position = match.end()
    return columns


def parse_names(text: str) -> list[str]:
    return [column.name for column in parse_columns(text)]


@dataclasses.dataclass(frozen=True)
class Schema:
    """The feature columns of both domains together."""

    columns: tuple[Column, ...]

    @classmethod
    def parse(cls, user: str, item: str, context: str = "", shared: str = "", training_only: str = "") -> "Schema":
        unserved = {fold_name(name): Column(name, served=False) for name in parse_names(training_only)}
        columns: dict[str, Column] = {}
        for token, text in zip(TOKENS, (user, item, context), strict=True):
            for column in parse_columns(text, token):
                if fold_name(column.name) in columns:
                    raise UserError(f"column {column.name!r} is named twice in --user, --item and --context")
                columns[fold_name(column.name)] = column
        if not columns.keys() - unserved.keys():
            raise UserError("no column to learn from: give at least one of --user, --item and --context")
        columns |= unserved
        if len(columns) > MAX_COLUMNS:
            raise UserError(f"{len(columns)} columns are declared; the limit is {MAX_COLUMNS}")

        def declared(name: str, flag: str) -> Column:
            if fold_name(name) not in columns:
                raise UserError(
                    f"{flag} names {name!r}, which is not in --user, --item or --context; {nearest(name, columns)}"
                )
            return columns[fold_name(name)]

        for name in parse_names(shared):
            columns[fold_name(name)] = dataclasses.replace(declared(name, "--shared"), shared=True)
        item_id = cls(tuple(columns.values())).id_of("item")
        for key, column in columns.items():
            listed = declared(column.lists, f"sequence {column.name!r}") if column.lists else item_id
            if column.kind == "sequence" and listed:
                if listed.kind not in SCALAR_KINDS:
                    raise UserError(f"sequence {column.name!r} lists {listed.name!r}, which is not an id column")
                columns[key] = dataclasses.replace(column, lists=listed.name)
        return cls(tuple(columns.values()))

    @property
    def ids(self) -> dict[str, str]:
        """The names of the "user" and the "item" id, where there are such."""
        return {token: column.name for token in ("user", "item") if (column := self.id_of(token))}

    def id_of(self, token: str) -> Column | None:
        """The token's id: its first column, if that holds one id a row."""
        first = next((column for column in self.columns if column.token == token and column.served), None)
        return first if first and first.kind in SCALAR_KINDS else None
