"""How far a trained selector trusts each part of the source."""

from typing import Any

import numpy as np
import tensorflow as tf

from cctl_tf.dataset.manifest import Manifest
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.features import Feature
from cctl_tf.runs.held_out import Scored
from cctl_tf.serving.trained import Trained
from cctl_tf.settings import Settings
from cctl_tf.spec import SOURCE, parse_names
from cctl_tf.statistics.screening import SOURCE_NUMBER, Segment
from cctl_tf.transfer.base import method_class
from cctl_tf.transfer.weighing import selector_columns

_SAMPLE_ROWS = 50_000
_BINS = 20


def has_selector(settings: Settings) -> bool:
    return method_class(settings).has_selector


def measure(data: Prepared, model: Scored) -> dict[str, Any] | None:
    """The best checkpoint's weights of a sample of source rows: their spread, by source, by value, and over time."""
    manifest = data.manifest
    if not has_selector(model.settings) or not manifest.splits[SOURCE].rows:
        return None
    rows, columns = data.sample(SOURCE, _SAMPLE_ROWS), {}
    weights = Trained(data, model.settings, model.checkpoints, SOURCE)(rows).astype(float)
    names = {feature.name: _names(data, feature) for feature in selector_columns(manifest)}
    for feature in selector_columns(manifest):
        indexes, values = np.array(list(names[feature.name])), names[feature.name].values()
        cells = manifest.columns[SOURCE].read(rows, feature.name)[:, 0]
        counts, sums = (np.bincount(cells, own, indexes.max() + 1) for own in (None, weights))
        found: list[dict[str, Any]] = [
            {"value": value, "share": float(counts[index] / len(cells)), "weight": float(sums[index] / counts[index])}
            for value, index in zip(values, indexes, strict=True)
            if counts[index]
        ]
        columns[feature.name] = sorted(found, key=lambda entry: entry["weight"])
    spans = np.array_split(np.argsort(rows["time"]), _BINS) if manifest.timed else []
    own = {source.name: weights[rows["source"] == number] for number, source in enumerate(manifest.sources)}
    return {
        "mean": float(weights.mean()),
        "histogram": (np.histogram(weights, _BINS, (0, 1))[0] / len(weights)).tolist(),
        "sources": {name: float(found.mean()) for name, found in own.items() if len(found)},
        "distrusted": [
            _describe(data, segment, names) for segment in model.checkpoints.distrusted() if segment.certain
        ],
        "columns": columns,
        "over_time": [
            {"time": float(rows["time"][span].mean()), "weight": float(weights[span].mean())}
            for span in spans
            if len(span)
        ],
    }


def _names(data: Prepared, feature: Feature) -> dict[int, str]:
    """The values of a source column, by their indexes."""
    values = ["", *data.vocabulary(feature.vocabulary, ["id"])["id"].to_pylist()]
    if not data.manifest.vocabularies[feature.vocabulary].hashed:
        return dict(enumerate(values))
    indexes = feature.category(data.encoder(SOURCE, [feature]).encode(feature, tf.constant(values)))
    return dict(zip(indexes.numpy().tolist(), values, strict=True))


def _describe(data: Prepared, segment: Segment, names: dict[str, dict[int, str]]) -> dict[str, Any]:
    values = {}
    for name, category in zip(segment.columns, segment.categories, strict=True):
        if name == SOURCE_NUMBER:
            values["source"] = data.manifest.sources[category].name
        elif (feature := data.manifest.columns[SOURCE][name]).vocabulary:
            values[name] = (names.get(name) or _names(data, feature)).get(category, "?")
        else:
            values[name] = feature.describe(category)
    return {"values": values, "weight": segment.weight}


def by_source(manifest: Manifest, settings: Settings, trust: dict[str, Any] | None) -> dict[str, dict[str, Any]]:
    """Each source's training rows and their mean weight, which without a selector is 1 or 0."""
    fixed = None if has_selector(settings) else float(settings.transfer.rows != "none")
    weights = (trust["sources"] if trust else {}) | dict.fromkeys(parse_names(settings.transfer.without), 0.0)
    return {one.name: {"rows": one.rows, "weight": weights.get(one.name, fixed)} for one in manifest.sources}
