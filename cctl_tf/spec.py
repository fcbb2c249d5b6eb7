"""The task: a target and its sources, the labels to predict, and the columns to learn from."""

import dataclasses
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Final

from cctl_tf.errors import UserError, nearest

# The two sides of a task. The rows of all sources are stored and batched together, each with its source's number.
TARGET: Final = "target"
SOURCE: Final = "source"
DOMAINS: Final = (TARGET, SOURCE)
HELD_OUT: Final = ("valid", "test")
TOKENS: Final = ("user", "item", "context")

MAX_COLUMNS: Final = 1000
MAX_SOURCES: Final = 32
MAX_LABELS: Final = 16

_NAME = r'(?:\s*"(?:[^"]|"")*"\s*|[^",:]*)'
_COLUMN = re.compile(rf"({_NAME})(?::([^,:=]*)(?:=({_NAME}))?)?(?:,|$)")


# For each label, the least rating that counts as 1; None where it is logged as 0 or 1.
Thresholds = list[float | None]


def fold_name(name: str) -> str:
    """Column names match whatever their case and surrounding spaces."""
    return name.strip().casefold()


def domain_of(split: str) -> str:
    return SOURCE if split == SOURCE else TARGET


@dataclasses.dataclass(frozen=True)
class Column:
    """A column as the user declared it.

    Attributes:
        token: "user", "item" or "context".
        shared: Whether its values mean the same thing in all domains.
        lists: The column whose ids it lists, as in `clicked:sequence=category`.
        served: False for a column that is learnt from but not asked for at serving.
    """

    name: str
    kind: str = "id"
    token: str = "context"
    shared: bool = False
    lists: str = ""
    served: bool = True


@dataclasses.dataclass(frozen=True)
class Source:
    """One of the sources, with its training rows and their weighted mean of each label (None if never observed)."""

    name: str
    rows: int = 0
    rates: list[float | None] = dataclasses.field(default_factory=list)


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
        columns.append(Column(_unquote(match[1]), fold_name(match[2] or "id"), token, lists=_unquote(match[3] or "")))
        position = match.end()
    return columns


def top_level_names(names: Iterable[str]) -> set[str]:
    """The folded names of the columns that may hold these. `a.b` is a column, or a key inside the column `a`."""
    return {fold_name(name.rsplit(".", cuts)[0]) for name in names for cuts in range(name.count(".") + 1)}


def quote_name(name: str) -> str:
    """As `parse_names` reads it, whatever it holds."""
    return '"{}"'.format(name.replace('"', '""'))


def parse_names(text: str) -> list[str]:
    """Parses `name,...`, where a name with a comma goes in double quotes."""
    return [name for part in re.findall(r'(?:"(?:[^"]|"")*"|[^,"])+', text) if (name := _unquote(part))]


@dataclasses.dataclass(frozen=True)
class Task:
    """What to predict, and from what. Names that are not given are empty.

    Attributes:
        labels: The first steers training.
        group: The column that says which rows were shown together.
        baseline: The column with the score of the model in production.
        slices: Columns to break the figures down by.
    """

    columns: tuple[Column, ...]
    labels: tuple[str, ...]
    time: str = ""
    weight: str = ""
    group: str = ""
    baseline: str = ""
    slices: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if len(self.columns) > MAX_COLUMNS:
            raise UserError(f"{len(self.columns)} columns are declared; the limit is {MAX_COLUMNS}")
        if len(self.labels) > MAX_LABELS:
            raise UserError(f"{len(self.labels)} labels are declared; the limit is {MAX_LABELS}")
        if len(set(map(fold_name, self.labels))) < len(self.labels):
            raise UserError("--label names a column twice")
        features = {fold_name(column.name) for column in self.columns}
        for role, name in [*(("label", label) for label in self.labels), ("baseline", self.baseline)]:
            if fold_name(name) in features:
                raise UserError(f"the {role} {name!r} cannot also be a feature")

    @property
    def names(self) -> list[str]:
        """Every column that may be read."""
        roles = (*self.labels, self.time, self.weight, self.group, self.baseline, *self.slices)
        return [column.name for column in self.columns] + [name for name in roles if name]


def declare(texts: Sequence[str], shared: str = "", training_only: str = "") -> tuple[Column, ...]:
    """The columns of --user, --item and --context, whose `texts` come in that order."""
    columns: dict[str, Column] = {}
    for token, text in zip(TOKENS, texts, strict=True):
        for column in parse_columns(text, token):
            if fold_name(column.name) in columns:
                raise UserError(f"column {column.name!r} is named twice in --user, --item and --context")
            columns[fold_name(column.name)] = column
    unserved = {fold_name(column.name): Column(column.name, served=False) for column in parse_columns(training_only)}
    if not columns.keys() - unserved.keys():
        raise UserError("no column to learn from: give at least one of --user, --item and --context")
    columns |= unserved

    def declared(name: str, flag: str) -> Column:
        if fold_name(name) not in columns:
            hint = nearest(name, columns)
            raise UserError(f"{flag} names {name!r}, which is not in --user, --item or --context; {hint}")
        return columns[fold_name(name)]

    for column in parse_columns(shared):
        columns[fold_name(column.name)] = dataclasses.replace(declared(column.name, "--shared"), shared=True)
    for key, column in columns.items():
        if column.lists:
            columns[key] = dataclasses.replace(column, lists=declared(column.lists, repr(column.name)).name)
    return tuple(columns.values())


def id_names(columns: Iterable[Column], id_kinds: Collection[str]) -> dict[str, str]:
    """The names of the "user" and the "item" id: each token's first column, if that is of one of the `id_kinds`."""
    first: dict[str, Column] = {}
    for column in columns:
        if column.served:
            first.setdefault(column.token, column)
    return {token: first[token].name for token in ("user", "item") if token in first and first[token].kind in id_kinds}
