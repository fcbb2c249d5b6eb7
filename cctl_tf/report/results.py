"""A run's results: the content of metrics.json, and all that the summary and the report draw on."""

import dataclasses
from typing import Any

from cctl_tf.evaluation.calibration import Calibration


@dataclasses.dataclass(frozen=True)
class Publication:
    """What became of an export that was offered to a base path.

    Attributes:
        published: Its folder there, or None if it was held back.
        spoiled: Whether its labels or scores were at fault, so that a warm start should pass over the run.
        live: The version that was live there at the time, if any.
    """

    published: str | None
    note: str
    spoiled: bool = False
    live: str | None = None


@dataclasses.dataclass
class RunResults:
    """docs/formats.md describes each field. Those at the top are the first label's."""

    train_rows: int
    train_rows_per_second: float
    valid_auc: float
    test_auc: float | None
    exported: str
    models: dict[str, dict[str, Any]]
    verdict: dict[str, Any]
    routes: dict[str, Any]
    cohorts: list[dict[str, Any]]
    reliability: list[dict[str, float]]
    history: list[dict[str, float]]
    data: dict[str, Any]
    trust: dict[str, Any] | None = None
    choice: dict[str, float] | None = None
    evidence: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)
    validated_on: str = ""
    keeps_source_ids: bool = False
    labels: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    sources: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    baseline: dict[str, Any] | None = None
    item_rate: dict[str, Any] | None = None
    position_bias: dict[str, list[dict[str, Any]]] = dataclasses.field(default_factory=dict)
    slices: dict[str, dict[str, dict[str, Any]]] = dataclasses.field(default_factory=dict)
    importance: dict[str, float] = dataclasses.field(default_factory=dict)
    importance_from_source: dict[str, float] = dataclasses.field(default_factory=dict)
    crosses: list[list[str]] = dataclasses.field(default_factory=list)
    ranked_within: str = "user"
    name: str = ""
    date: str = ""
    refit: dict[str, Any] | None = None
    resumed_from_step: int = 0
    export: str = ""
    publication: Publication | None = None
    comparison: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    ranking: dict[str, Any] | None = None
    has_target: bool = True
    updating: dict[str, Any] | None = None

    @property
    def served_models(self) -> list[str]:
        """The names of the models in the export."""
        return [self.exported, "model"] if self.keeps_source_ids else [self.exported]

    @property
    def refit_splits(self) -> list[str] | None:
        """The held-out splits that the refit learnt; None without one. Up to format 2 it learnt them all."""
        return self.refit.get("splits", ["valid", "test"]) if self.refit else None

    def to_dict(self) -> dict[str, Any]:
        """The content of metrics.json, in which the publication's fields lie at the top level."""
        values = dataclasses.asdict(self)
        publication = values.pop("publication") or {}
        return values | publication

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "RunResults":
        publication = {name: values[name] for name in ("published", "note", "spoiled", "live") if name in values}
        fields = {name: value for name, value in values.items() if name not in publication}
        return cls(**fields, publication=Publication(**publication) if publication else None)

    def calibrations(self, name: str, refitted: bool) -> list[Calibration]:
        """Returns each label's calibration for the "model" or the "control". A refit of format 1 has its own."""
        if refitted and self.refit and "calibration" in self.refit:
            return [Calibration(**self.refit["calibration"])]
        by_label = [label["models"] for label in self.labels.values()] or [self.models]
        return [Calibration(**models[name]["calibration"]) for models in by_label]
