"""Each domain's training rows in memory, with one small integer for each column: what statistics are made from."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from cctl_tf.dataset import records
from cctl_tf.dataset.manifest import Manifest
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.features import Feature, effects
from cctl_tf.features.effects import Observations, evenly
from cctl_tf.spec import SOURCE, TARGET


def count_categories(manifest: Manifest, feature: Feature) -> int:
    vocabulary = manifest.vocabularies.get(feature.vocabulary)
    return feature.categories(vocabulary.size if vocabulary else 0)


@dataclasses.dataclass(frozen=True)
class Rows:
    """The training rows of the target or of one source, in the order of their records. Arrays are [rows].

    Attributes:
        columns: Each column's `Feature.category`.
        label: [rows, labels], NaN where one was not observed.
        time: Seconds from the start of validation.
        place: The row's number among the target's records, or among those of all sources.
    """

    columns: dict[str, np.ndarray]
    label: np.ndarray
    weight: np.ndarray
    position: np.ndarray
    time: np.ndarray
    place: np.ndarray

    def __len__(self) -> int:
        return len(self.weight)

    def take(self, rows: np.ndarray | slice) -> "Rows":
        arrays = {field.name: getattr(self, field.name)[rows] for field in dataclasses.fields(self)[1:]}
        return Rows({name: column[rows] for name, column in self.columns.items()}, **arrays)

    def sample(self, rows: int) -> "Rows":
        """At most `rows` rows, evenly from all."""
        return self.take(evenly(len(self), rows))

    def sample_places(self, rows: int, whole: str | None) -> np.ndarray:
        """Of about `rows` rows. It has all the rows of a value of the column `whole`, or none of them."""
        every = -(-len(self) // rows)
        if every > 1 and whole in self.columns:
            places = np.flatnonzero(self.columns[whole] % np.uint32(every) == every // 2)
            if len(places) > rows // 4:  # Unless few values have all the rows
                return places[evenly(len(places), 2 * rows)]
        return evenly(len(self), rows)

    def observations(self, label: int = 0, rate: float | None = None) -> Observations:
        """With the log-odds of their click rate, or of the given one, as the offset."""
        values, weight = records.observed({"label": self.label, "weight": self.weight}, label)
        values = values.astype(np.float32)
        if rate is None:
            rate = (float(np.sum(values * weight, dtype=float)) + 0.5) / (float(np.sum(weight, dtype=float)) + 1)
        return Observations(values, weight, np.full(len(self), effects.log_odds(rate), np.float32))

    def compact(self, names: Mapping[str, int]) -> dict[str, effects.Column]:
        """Some columns, given with their numbers of categories."""
        return {name: effects.compact(self.columns[name], size) for name, size in names.items()}


def sizes(manifest: Manifest, domain: str) -> dict[str, int]:
    """The number of categories of each column that has any."""
    counts = {feature.name: count_categories(manifest, feature) for feature in manifest.columns[domain].logged}
    return {name: count for name, count in counts.items() if count}


def load(data: Prepared, with_sources: bool) -> list[Rows]:
    """The target's rows, and then each source's. Weights have a mean of 1."""
    target, _ = _load(data, TARGET)
    if not with_sources:
        return [target]
    rows, source = _load(data, SOURCE)
    count = len(data.manifest.sources)
    return [target, *(rows.take(source == number) if count > 1 else rows for number in range(count))]


def _load(data: Prepared, domain: str) -> tuple[Rows, np.ndarray]:
    manifest, columns, split = data.manifest, data.manifest.columns[domain], data.manifest.splits[domain]
    count, source = split.rows, np.empty(split.rows, np.uint8)
    rows = Rows(
        {name: np.empty(count, np.min_scalar_type(size)) for name, size in sizes(manifest, domain).items()},
        np.empty((count, len(split.rates)), np.float16),
        np.empty(count, np.float32),
        np.empty(count, np.float16 if manifest.timed else np.float32),
        np.empty(count, np.float32),
        np.arange(count, dtype=np.min_scalar_type(count)),
    )
    start = 0
    for batch in data.records(domain):
        part = slice(start, start := start + len(batch["weight"]))
        for name, column in rows.columns.items():
            column[part] = columns[name].category(columns.read(batch, name))
        rows.label[part], rows.weight[part], source[part] = (
            batch["label"],
            batch["weight"] / split.mean_weight,
            batch["source"],
        )
        rows.time[part] = batch["time"] - manifest.source_cut if manifest.source_cut is not None else 0
        rows.position[part] = batch["row"] * 0.6180339887 % 1 if manifest.timed else batch["position"]
    return rows, source
