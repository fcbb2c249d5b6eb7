"""How far a trained selector trusts each part of the source."""

from typing import Any

import numpy as np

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

_SAMPLE_ROWS = 20_000  # The report shows only means and a histogram, for which a sample is enough.
_BINS = 20  # The bars of the histogram, and the points of the chart over time


def has_selector(settings: Settings) -> bool:
    return method_class(settings).has_selector


def measure(data: Prepared, model: Scored) -> dict[str, Any] | None:
    """Weighs a sample of source rows with the best checkpoint's selector. It returns None if there is no selector.

    Returns:
        The weights' mean and histogram; their means by source, by column value and over time; and the segments that
        screening distrusted.
    """
    manifest = data.manifest
    if not has_selector(model.settings) or not manifest.splits[SOURCE].rows:
        return None
    rows = data.sample(SOURCE, _SAMPLE_ROWS)
    weights = Trained(data, model.settings, model.checkpoints, SOURCE)(rows, threaded=False).astype(float)
    names = {feature.name: _names(data, feature) for feature in selector_columns(manifest)}
    columns = {
        column: _by_value(manifest.columns[SOURCE].read(rows, column)[:, 0], weights, values)
        for column, values in names.items()
    }
    spans = np.array_split(np.argsort(rows["time"]), _BINS) if manifest.timed else []
    source_weights = {source.name: weights[rows["source"] == number] for number, source in enumerate(manifest.sources)}
    return {
        "mean": float(weights.mean()),
        "histogram": (np.histogram(weights, _BINS, (0, 1))[0] / len(weights)).tolist(),
        "sources": {name: float(sample.mean()) for name, sample in source_weights.items() if len(sample)},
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


def _by_value(cells: np.ndarray, weights: np.ndarray, values: dict[int, str]) -> list[dict[str, Any]]:
    """Each value's share of the rows and its mean weight, least trusted first. `cells` and `weights` are [rows]."""
    size = max(values) + 1
    counts = np.bincount(cells, minlength=size)
    sums = np.bincount(cells, weights, minlength=size)
    entries: list[dict[str, Any]] = [
        {"value": value, "share": float(counts[index] / len(cells)), "weight": float(sums[index] / counts[index])}
        for index, value in values.items()
        if counts[index]
    ]
    return sorted(entries, key=lambda entry: entry["weight"])


def _names(data: Prepared, feature: Feature) -> dict[int, str]:
    """The values of a source column, by their indexes."""
    return {index: value for index, value in enumerate(data.ids_by_index(SOURCE, feature)) if value or not index}


def _describe(data: Prepared, segment: Segment, names: dict[str, dict[int, str]]) -> dict[str, Any]:
    values = {}
    for name, category in zip(segment.columns, segment.categories, strict=True):
        if name == SOURCE_NUMBER:
            values["source"] = data.manifest.sources[category].name
            continue
        feature = data.manifest.columns[SOURCE][name]
        if feature.vocabulary:
            values[name] = (names.get(name) or _names(data, feature)).get(category, "?")
        else:
            values[name] = feature.describe(category)
    return {"values": values, "weight": segment.weight}


def by_source(manifest: Manifest, settings: Settings, trust: dict[str, Any] | None) -> dict[str, dict[str, Any]]:
    """Each source's training rows and their mean weight, which without a selector is 1 or 0."""
    fixed = None if has_selector(settings) else float(settings.transfer.rows != "none")
    weights = (trust["sources"] if trust else {}) | dict.fromkeys(parse_names(settings.transfer.without), 0.0)
    return {
        source.name: {"rows": source.rows, "weight": weights.get(source.name, fixed)} for source in manifest.sources
    }
