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
# The groups that columns are declared in. The model embeds each group as one token.
TOKENS: Final = ("user", "item", "context")

# The model grows with each of these, so a task beyond them is refused before any file is read in full.
MAX_COLUMNS: Final = 1000
MAX_SOURCES: Final = 32
MAX_LABELS: Final = 16

_QUOTED = r'"(?:[^"]|"")*"'  # Inside double quotes, a quote is written twice.
_NAME = rf'(?:\s*{_QUOTED}\s*|[^",:]*)'
# One entry of a column list, `name[:kind[=column]]`, up to its comma.
_COLUMN = re.compile(rf"(?P<name>{_NAME})(?::(?P<kind>[^,:=]*)(?:=(?P<lists>{_NAME}))?)?(?:,|$)")


# For each label, the least rating that counts as 1; None where it is logged as 0 or 1.
Thresholds = list[float | None]


def fold_name(name: str) -> str:
    """Returns the form in which column names are compared, which ignores case and surrounding spaces."""
    return name.strip().casefold()


def domain_of(split: str) -> str:
    """Returns the domain that a split's rows come from. The held-out splits are target rows."""
    return SOURCE if split in (SOURCE, events_of(SOURCE), kept_of(SOURCE)) else TARGET


def kept_of(domain: str) -> str:
    """Names the split with the rows that earlier runs have counted and kept, which only a warm start may have."""
    return f"{domain}-kept"


def events_of(domain: str) -> str:
    """Names the split with all of a domain's training events, which only logs of events alone have."""
    return f"{domain}-events"


@dataclasses.dataclass(frozen=True)
class Column:
    """A column as the user declared it.

    Attributes:
        kind: How its cells are read and embedded, such as "id" or "tags".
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
    if not text.startswith('"'):
        return text
    return text[1:-1].replace('""', '"').strip()


def parse_columns(text: str, token: str = "context") -> list[Column]:
    """Parses `name[:kind[=column]],...`. A name that holds a colon or a comma goes in double quotes."""
    columns = []
    position = 0
    while text[position:].strip():
        match = _COLUMN.match(text, position)
        if not match or not _unquote(match["name"]):
            raise UserError(f'cannot read the column list {text!r}: expected name[:kind],... or "a name":kind')
        name = _unquote(match["name"])
        kind = fold_name(match["kind"] or "id")
        listed_column = _unquote(match["lists"] or "")
        columns.append(Column(name, kind, token, lists=listed_column))
        position = match.end()
    return columns


def top_level_names(names: Iterable[str]) -> set[str]:
    """Returns the folded names of the file columns that may hold the columns `names`.

    `a.b` may be a column, or the key `b` inside the column `a`, so it gives both `a.b` and `a`.
    """
    prefixes = set()
    for name in names:
        parts = name.split(".")
        for length in range(1, len(parts) + 1):
            prefixes.add(fold_name(".".join(parts[:length])))
    return prefixes


def quote_name(name: str) -> str:
    """Quotes a name so that `parse_names` reads it back, even if it holds commas or quotes."""
    return '"{}"'.format(name.replace('"', '""'))


def join_names(entries: Iterable[object], has_kinds: bool = False) -> str:
    """From a list to the text that `parse_names` reads, or with `has_kinds` that `parse_columns` does.

    Each entry is one name, whatever it holds. With `has_kinds` a colon starts its kind, unless it is quoted already.
    """
    texts = []
    for entry in map(str, entries):
        name, colon, kind = entry.partition(":") if has_kinds else (entry, "", "")
        needs_quotes = not re.match(_QUOTED, entry) and re.search('[,"]', name)
        texts.append(quote_name(name) + colon + kind if needs_quotes else entry)
    return ",".join(texts)


def parse_names(text: str) -> list[str]:
    """Parses `name,...`, where a name with a comma goes in double quotes."""
    entries = re.findall(rf'(?:{_QUOTED}|[^,"])+', text)
    names = map(_unquote, entries)
    return [name for name in names if name]


@dataclasses.dataclass(frozen=True)
class Task:
    """What to predict, and from what. Names that are not given are empty.

    Attributes:
        labels: The columns to predict. The first is the one that steers training.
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
        roles = [("label", label) for label in self.labels]
        roles.append(("baseline", self.baseline))
        for role, name in roles:
            if fold_name(name) in features:
                raise UserError(f"the {role} {name!r} cannot also be a feature")

    @property
    def names(self) -> list[str]:
        """Every column that may be read."""
        roles = (*self.labels, self.time, self.weight, self.group, self.baseline, *self.slices)
        return [column.name for column in self.columns] + [name for name in roles if name]


def declare(texts: Sequence[str], shared: str = "", training_only: str = "") -> tuple[Column, ...]:
    """Parses the column flags, and checks them against each other.

    Args:
        texts: The values of --user, --item and --context, in that order.
        shared: The columns whose values mean the same thing in all domains.
        training_only: The columns that are learnt from but not asked for at serving.
    """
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
        shared_column = declared(column.name, "--shared")
        columns[fold_name(column.name)] = dataclasses.replace(shared_column, shared=True)
    for key, column in columns.items():
        if column.lists:
            listed_column = declared(column.lists, repr(column.name))
            columns[key] = dataclasses.replace(column, lists=listed_column.name)
    return tuple(columns.values())


def id_names(columns: Iterable[Column], id_kinds: Collection[str]) -> dict[str, str]:
    """Maps "user" and "item" to the names of their id columns.

    A token's id is its first served column, provided that this is of one of the `id_kinds`. Otherwise it has none.
    """
    first_columns: dict[str, Column] = {}
    for column in columns:
        if column.served:
            first_columns.setdefault(column.token, column)
    names: dict[str, str] = {}
    for token in ("user", "item"):
        if token in first_columns and first_columns[token].kind in id_kinds:
            names[token] = first_columns[token].name
    return names
