"""What prepared data holds: the fields of each domain, their vocabularies and the record files."""

import dataclasses
from typing import Any, Final

from cctl_tf.schema import LIST_KINDS, NUMBER_KINDS, SCALAR_KINDS, SOURCE, TARGET

FORMAT: Final = 2

# Fields derived from times. A declared name is stripped of spaces, so it cannot be one of these.
HISTORY: Final = " history"
SOURCE_HISTORY: Final = " source history"


@dataclasses.dataclass(frozen=True)
class Field:
    """A column in one domain, ready to encode.

    Attributes:
        width: Cells that it takes in a record: the longest list, a vector's length, 2 for a number, else 1.
        vocabulary: The key of its ids in `Manifest.vocabularies`; empty for numbers.
        served: Whether the served model reads it.
        quantiles: For a number, rising values and the share of the training rows below each.
        example_type: Its type in a tf.Example: "string", "int64" or "float32".
    """

    name: str
    kind: str
    token: str
    width: int = 1
    vocabulary: str = ""
    served: bool = True
    quantiles: list[list[float]] = dataclasses.field(default_factory=list)
    example_type: str = "string"

    @property
    def derived(self) -> bool:
        return self.name in (HISTORY, SOURCE_HISTORY)

    @property
    def is_scalar(self) -> bool:
        return self.kind in SCALAR_KINDS

    @property
    def is_list(self) -> bool:
        return self.kind in LIST_KINDS

    @property
    def is_number(self) -> bool:
        return self.kind in NUMBER_KINDS


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """The ids of a column. Index 0 stands for unknown and missing ids, and the target's ids come next.

    Attributes:
        size: Indexes in all.
        target_size: Indexes that a model which ignores the source needs.
        few: Whether the source has so few values that the selector embeds each.
    """

    size: int
    target_size: int
    shared: bool = False
    hashed: bool = False
    few: bool = False


@dataclasses.dataclass(frozen=True)
class Split:
    """Rows of one kind: "source", "target" (for training), "valid" or "test".

    Attributes:
        shards: The rows in each record file.
        rate: The weighted share of clicks.
        mean_weight: Training divides row weights by this, so that their scale does not weaken the prior.
    """

    rows: int
    clicks: int
    rate: float
    mean_weight: float
    shards: list[int]


@dataclasses.dataclass(frozen=True)
class Manifest:
    """The content of manifest.json.

    Attributes:
        origin: The flags, settings and file digests that the data came from.
        ids: For each domain, the names of its "user" and "item" id fields, where it has them.
        tidy_ids: Whether the logs spelt ids as " 7" or "7.0", so that requests may too.
        streams: With --stream, each domain's files.
        source_cut: The time from which source rows are left out.
        time_folds: Whether the records' positions follow time.
        trained_on: A `sketch.Sketch` of the target's training rows, those of earlier runs included.
    """

    origin: dict[str, Any]
    fields: dict[str, list[Field]]
    ids: dict[str, dict[str, str]]
    vocabularies: dict[str, Vocabulary]
    list_separator: str = "|"
    tidy_ids: bool = False
    splits: dict[str, Split] = dataclasses.field(default_factory=dict)
    streams: dict[str, Any] = dataclasses.field(default_factory=dict)
    source_cut: float | None = None
    time_folds: bool = True
    trained_on: dict[str, Any] = dataclasses.field(default_factory=dict)
    summary: dict[str, Any] = dataclasses.field(default_factory=dict)
    format: int = FORMAT

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Manifest":
        nested: dict[str, Any] = {
            "fields": {domain: [Field(**field) for field in fields] for domain, fields in values["fields"].items()},
            "vocabularies": {key: Vocabulary(**value) for key, value in values["vocabularies"].items()},
            "splits": {name: Split(**value) for name, value in values["splits"].items()},
        }
        return cls(**values | nested)

    @property
    def streamed(self) -> bool:
        """Whether the model goes without a preparing pass. That holds for a refit of it too, which has no `streams`."""
        return bool(self.origin["logs"]["stream"])

    @property
    def timed(self) -> bool:
        return self.source_cut is not None

    @property
    def refitted(self) -> bool:
        return bool(self.origin.get("refitted"))

    def field(self, domain: str, name: str | None) -> Field | None:
        return next((field for field in self.fields[domain] if field.name == name), None)

    def id_field(self, domain: str, token: str) -> Field | None:
        return self.field(domain, self.ids[domain].get(token))

    def inputs(self, domain: str) -> list[Field]:
        """The raw columns that scoring a row takes."""
        return [field for field in self.fields[domain] if field.served and not field.derived]

    def logged(self, domain: str) -> list[Field]:
        """Those and the training-only columns, which the selector reads too."""
        return [field for field in self.fields[domain] if not field.derived]

    def cells(self, domain: str, name: str) -> range:
        """Where a field lies in a record's `numbers` if it is a number, else in its `ids`."""
        starts = {True: 0, False: 0}
        for field in self.fields[domain]:
            if field.name == name:
                return range(starts[field.is_number], starts[field.is_number] + field.width)
            starts[field.is_number] += field.width
        raise KeyError(name)

    def widths(self, domain: str) -> dict[str, int]:
        fields = self.fields[domain]
        numbers = sum(field.width for field in fields if field.is_number)
        return {"ids": sum(field.width for field in fields) - numbers, "numbers": numbers}


def domain_of(split: str) -> str:
    return SOURCE if split == SOURCE else TARGET
