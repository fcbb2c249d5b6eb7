"""What prepared data holds: the features of each domain, their vocabularies and the record files."""

import dataclasses
import functools
from typing import Any, Final

from cctl_tf.dataset.events import Links
from cctl_tf.dataset.origin import Origin
from cctl_tf.dataset.sketch import Sketch
from cctl_tf.dataset.sources import Sources, stems
from cctl_tf.features import Feature
from cctl_tf.features.columns import Columns
from cctl_tf.features.vocabulary import Vocabulary
from cctl_tf.migrations import prepared_data
from cctl_tf.spec import Source, Task, Thresholds, domain_of

FORMAT: Final = 3


@dataclasses.dataclass(frozen=True)
class Split:
    """The size and the label rates of one split: "source", "target" (for training), "valid" or "test".

    Attributes:
        rates: The weighted mean of each label, where it was observed.
        mean_weight: Training divides row weights by this, so that their scale does not weaken the prior.
        shards: The rows in each record file.
        partitions: The partition that each record file is of. Empty where there is only one.
    """

    rows: int
    clicks: int
    rates: list[float]
    mean_weight: float
    shards: list[int]
    partitions: list[int] = dataclasses.field(default_factory=list)

    @property
    def rate(self) -> float:
        """The weighted mean of the first label."""
        return self.rates[0]


@dataclasses.dataclass
class Manifest:
    """The content of manifest.json.

    Attributes:
        source_column: The column whose values the sources are, if any.
        tidy_ids: Whether the logs spelt ids as " 7" or "7.0", so that requests may too.
        source_cut: The time from which source rows are left out.
        streams: Formats 1 and 2 prepared only a sample under --stream. Such data lists each log's "files" here.
        trained_on: A sketch of the target's training rows, those of earlier runs included.
        links: How the logs repeat each other. An update's rows are held to that.
        clock_offsets: The seconds that were added to each source's times, because it keeps another clock.
        thresholds: The thresholds that make labels binary, under "target" and under each source's number.
        click_rows: The logs, named likewise, in which each click is a row of its own after its impression.
        users_repeat: In logs of events alone, whether users come back to items.
        seen_rows, kept_rows: For each domain, the training rows of its chain of runs, and those of them in `kept`.
        recounts: Whether it is a warm start's, and its training rows are all those of the chain.
        new_since: In a warm start with times, the time from which the target's rows are new.
        earlier_rows: The target rows that it has kept of earlier runs. If it recounts, they come first.
        has_updated_rows: Whether it has rows from updates that its own logs lack.
        bare_first_source: As in `Sources`.
        partitions: Into how many its training rows are split, by user.
    """

    origin: Origin
    columns: dict[str, Columns]
    sources: list[Source]
    source_column: str = ""
    list_separator: str = "|"
    tidy_ids: bool = False
    source_cut: float | None = None
    vocabularies: dict[str, Vocabulary] = dataclasses.field(default_factory=dict)
    splits: dict[str, Split] = dataclasses.field(default_factory=dict)
    streams: dict[str, list[dict[str, Any]]] = dataclasses.field(default_factory=dict)
    trained_on: Sketch = dataclasses.field(default_factory=Sketch)
    summary: dict[str, Any] = dataclasses.field(default_factory=dict)
    links: Links = dataclasses.field(default_factory=Links)
    clock_offsets: list[float] = dataclasses.field(default_factory=list)
    thresholds: dict[str, Thresholds] = dataclasses.field(default_factory=dict)
    click_rows: list[str] = dataclasses.field(default_factory=list)
    users_repeat: bool = False
    seen_rows: dict[str, int] = dataclasses.field(default_factory=dict)
    kept_rows: dict[str, int] = dataclasses.field(default_factory=dict)
    recounts: bool = False
    new_since: float | None = None
    earlier_rows: int = 0
    has_updated_rows: bool = False
    bare_first_source: bool = False
    partitions: int = 1

    def to_dict(self) -> dict[str, Any]:
        values: dict[str, Any] = dataclasses.asdict(self) | {"format": FORMAT}
        for domain, columns in self.columns.items():
            values["columns"][domain]["features"] = [feature.to_dict() for feature in columns]
        return values

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Manifest":
        """Reads what `to_dict` returned, in this format or an older one."""
        values = prepared_data.upgrade(values, name_source=lambda spec: stems([spec])[0])
        columns = {
            domain: Columns([Feature.from_dict(feature) for feature in stored["features"]], stored["id_names"])
            for domain, stored in values["columns"].items()
        }
        nested: dict[str, Any] = {
            "origin": Origin(**values["origin"]),
            "columns": columns,
            "sources": [Source(**source) for source in values["sources"]],
            "vocabularies": {key: Vocabulary(**value) for key, value in values["vocabularies"].items()},
            "splits": {name: Split(**value) for name, value in values["splits"].items()},
            "trained_on": Sketch(**values["trained_on"]),
            "links": Links.from_dict(values["links"]),
        }
        return cls(**values | nested)

    @functools.cached_property
    def task(self) -> Task:
        return self.origin.flags.task()

    @property
    def source_names(self) -> Sources:
        return Sources([source.name for source in self.sources], self.source_column, self.bare_first_source)

    @property
    def has_events(self) -> bool:
        """Whether the logs are of events alone. Their "source" and "target" splits are then queries and non-events."""
        return bool(self.origin.logs.get("events"))

    @property
    def has_target(self) -> bool:
        """False where the sources' rows stand in for the target's."""
        return bool(self.origin.logs["target"])

    @property
    def timed(self) -> bool:
        """Whether source rows are cut off at a time."""
        return self.source_cut is not None

    @functools.cached_property
    def update_seconds(self) -> float:
        """The time between updates that training must match, or 0. Events are read with no lag in any case."""
        return self.origin.flags.update_seconds if self.timed else 0.0

    def widths(self, split: str) -> dict[str, int]:
        """Returns the number of cells in a row, for each of a split's record columns that is a matrix."""
        return self.columns[domain_of(split)].widths | {"label": len(self.task.labels)}
