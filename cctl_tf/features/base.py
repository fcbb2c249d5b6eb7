"""What every kind of column must say about itself."""

import abc
import dataclasses
import enum
import importlib
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import tensorflow as tf

from cctl_tf.errors import UserError
from cctl_tf.features import tensors
from cctl_tf.io import sql
from cctl_tf.io.cells import Parsed
from cctl_tf.io.tables import Table
from cctl_tf.registry import Registry
from cctl_tf.settings import Logs, Preparation
from cctl_tf.spec import Column, fold_name

KINDS = Registry("column kind", "cctl_tf.features.kinds")


def staged_name(column: str) -> str:
    """A column's name among staged rows. It is in hex, so it needs no quoting and cannot be `label` or the like."""
    return "c" + fold_name(column).encode().hex()


class Slot(enum.Enum):
    """How a model takes in a feature's cells."""

    ID = "one index, embedded"
    MEAN = "indexes, as the mean of their embeddings"
    ATTENTION = "indexes, which the candidate item attends over"
    DENSE = "numbers, as they are"


@dataclasses.dataclass(frozen=True)
class Fitting:
    """The training rows that a feature is fitted to.

    Attributes:
        rows: A query of the staged rows of the feature's own domain.
        all_rows: Those of each domain that has the column.
    """

    db: sql.Database
    rows: str
    all_rows: Mapping[str, str]
    separator: str
    preparation: Preparation


@dataclasses.dataclass(frozen=True)
class Lookup:
    """What encoding may use, all of it inside the export.

    Attributes:
        tidy: Respells ids as files are read, from strings to strings.
        index: From strings to their indexes in the feature's vocabulary; 0 for unknown ones.
    """

    separator: str
    tidy: Callable[[tf.Tensor], tf.Tensor]
    index: Callable[[tf.Tensor], tf.Tensor]


@dataclasses.dataclass(frozen=True)
class Feature(abc.ABC):
    """A column in one domain. A subclass with a `kind` of its own can be declared as `name:kind`.

    A cell goes from a file through `parse` to a staged value, through `raw` to what a request holds, and through
    `encode` to `width` indexes or numbers. A warm start keeps the fitted feature, with its dataclass fields.

    Attributes:
        width: The cells that it takes in a record.
        vocabulary: The key of its ids in the manifest; empty for a `Slot.DENSE`.
        shared: Whether its values mean the same thing in all domains.
        served: Whether the served model reads it.
        example_type: Its type in a tf.Example: "string", "int64" or "float32".
    """

    kind: ClassVar[str]
    slot: ClassVar[Slot]
    staged_type: ClassVar[str] = "VARCHAR"  # Its type in DuckDB. A request holds any other type as float32.
    derived: ClassVar[bool] = False  # Made from other columns, and in no file.
    hashed: ClassVar[bool] = False  # Whether its ids are hashed into buckets, with no vocabulary.
    is_content: ClassVar[bool] = False  # Whether it describes an item well enough to be matched with a user's clicks.

    name: str
    token: str = "context"
    width: int = 1
    vocabulary: str = ""
    shared: bool = False
    served: bool = True
    example_type: str = "string"

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            KINDS.add(cls.kind, cls)

    @classmethod
    def owner(cls, column: Column, columns: Mapping[str, Column], item_id: str | None) -> Column:
        """The declared column whose vocabulary it uses."""
        if column.lists:
            raise UserError(f"column {column.name!r}: only a sequence can list another column")
        return column

    def survey(self, table: Table, logs: Logs) -> Self:
        """Returns the feature with whatever `parse` needs to know, as found in the first file that has the column."""
        return self

    @abc.abstractmethod
    def parse(self, table: Table, logs: Logs) -> Parsed:
        """SQL that reads and checks the column's cells."""

    def fit(self, fitting: Fitting) -> Self:
        """Returns the feature with whatever `encode` needs to know, as learnt from the training rows."""
        return self

    @abc.abstractmethod
    def encode(self, values: tf.Tensor, lookup: Lookup) -> tf.Tensor:
        """From a request's column to [batch, width]: float32 for a `Slot.DENSE`, and otherwise int32 indexes."""

    def count_ids(self, db: sql.Database, rows: str, separator: str) -> str:
        """A query of each `id` in some staged rows, with its occurrences as `n`."""
        return f"SELECT {self.staged} AS id, count(*) AS n FROM ({rows}) GROUP BY id"

    def id_boundaries(self, separator: str) -> tuple[str, ...]:
        """RE2 patterns for what comes just before each id in a cell. By default the cell is one id.

        Where there are several sources, each one's name is put there to keep their ids apart. A kind whose cells hold
        no ids returns no pattern.
        """
        return () if self.is_dense else ("^",)

    def spec(self, name: str | None = None) -> tf.TensorSpec:
        """The shape and dtype of its column in a request."""
        return tf.TensorSpec([None], tf.string if self.staged_type == "VARCHAR" else tf.float32, name)

    def raw(self, column: pa.Array | pa.ChunkedArray) -> tf.Tensor:
        """From staged values to a request's column."""
        if self.staged_type == "VARCHAR":
            return tensors.from_texts(column)
        return tf.cast(column.to_numpy(zero_copy_only=False), tf.float32)

    def from_example(self, values: tf.RaggedTensor, separator: str) -> tf.Tensor:
        """From a parsed tf.Example feature, [batch, None], to a request's column."""
        if self.staged_type == "VARCHAR":
            return tensors.join_rows(values.with_values(tensors.as_text(values.values)), separator)
        return tensors.as_numbers(values, 1)[:, 0]

    def category(self, cells: tf.Tensor) -> tf.Tensor:
        """From encoded cells, [batch, width], to the one index, [batch], that target encodings count a row under.

        Index 0 stands for no category. The category of a `Slot.ID` is always its cell.
        """
        return cells[:, 0] if self.is_id else tf.zeros(tf.shape(cells)[:1], tf.int32)

    def categories(self, vocabulary_size: int) -> int:
        """The number of indexes that `category` may return; 0 if the feature has no categories."""
        return 0

    def is_blank(self, cells: np.ndarray) -> np.ndarray:
        """From the encoded cells of training rows to whether each was missing, [batch]."""
        return np.count_nonzero(cells if self.is_dense else cells > 0, axis=1) == 0

    def describe(self, category: int) -> str:
        """Puts into words one of the categories of a feature that has no vocabulary."""
        return str(category)

    @property
    def staged(self) -> str:
        return staged_name(self.name)

    @property
    def blank(self) -> str:
        """SQL for a staged cell that is missing."""
        return "''" if self.staged_type == "VARCHAR" else "NULL"

    @property
    def is_id(self) -> bool:
        return self.slot is Slot.ID

    @property
    def is_dense(self) -> bool:
        return self.slot is Slot.DENSE

    def to_dict(self) -> dict[str, Any]:
        """Its stored form. A kind from outside this package also records its module, for `from_dict` to import."""
        stored = {"kind": self.kind}
        module = type(self).__module__
        if not module.startswith("cctl_tf."):
            stored["module"] = module
        return stored | dataclasses.asdict(self)

    @staticmethod
    def from_dict(values: Mapping[str, Any]) -> "Feature":
        if values["kind"] not in KINDS.all() and "module" in values:
            try:
                importlib.import_module(values["module"])
            except ImportError as error:
                raise UserError(f"the column kind {values['kind']!r} needs its module: {error}") from error
        cls = KINDS.find(values["kind"])
        return cls(**{field.name: values[field.name] for field in dataclasses.fields(cls) if field.name in values})
