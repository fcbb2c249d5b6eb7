"""A short account of prepared data, with what looks wrong in it."""

import datetime
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from cctl_tf.dataset import records
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.dataset.records import Batch
from cctl_tf.features import Feature, Slot
from cctl_tf.io import sql, times
from cctl_tf.spec import DOMAINS, SOURCE, TARGET
from cctl_tf.statistics.auc import auc

_SAMPLE_ROWS = 50_000
_LOOKS_SHARED = 0.5  # The share of the target's ids that the source has too.
# The AUC of one column alone that is too good to be true: of the user or item id, and of any other column.
_GIVES_AWAY = {True: 0.95, False: 0.85}


def summarise(db: sql.Database, data: Prepared, rows: Mapping[str, str], notes: list[str]) -> dict[str, Any]:
    manifest, notes = data.manifest, list(notes)
    splits: dict[str, dict[str, Any]] = {}
    for name, split in manifest.splits.items():
        span = db.row(f"SELECT min(time), max(time) FROM ({rows[name]})")
        count = data.training_rows(name) if name in DOMAINS else split.rows
        splits[name] = {"rows": count, "rate": split.rate, "span": " to ".join(_day(t) for t in span if t is not None)}
    if manifest.streams:
        notes.append("Streaming: ids are hashed, matches and histories are off, and training rows are estimated.")

    if not 0 < manifest.splits["valid"].rate < 1:
        notes.append(
            "The validation rows are all of one class, so training will refuse them. Add rows, or give --valid."
        )
    for label, rate in zip(manifest.task.labels[1:], manifest.splits[TARGET].rates[1:], strict=True):
        if not 0 < rate < 1:
            notes.append(f"{label} is never {0 if rate else 1} in the target's training rows.")
    rates = splits[TARGET]["rate"], splits["valid"]["rate"]
    if max(rates) > 3 * min(rates) > 0:
        notes.append("The click rates of the training and validation rows are far apart. Was either down-sampled?")
    if 0 < 2 * splits[SOURCE]["rows"] < splits[TARGET]["rows"] and not manifest.origin.identity["--warm_start"]:
        notes.append("The source has under half the target's rows. Are the two the right way round?")

    training, valid = data.sample(TARGET, _SAMPLE_ROWS), data.sample("valid", _SAMPLE_ROWS)
    columns, undeclared = [], []
    for name in dict.fromkeys(feature.name for domain in DOMAINS for feature in manifest.columns[domain].logged):
        features = {domain: feature for domain in DOMAINS if (feature := manifest.columns[domain].get(name))}
        first = next(iter(features.values()))
        column: dict[str, Any] = {"name": name, "kind": first.kind, "domains": list(features), "shared": first.shared}
        if first.vocabulary and not manifest.vocabularies[first.vocabulary].hashed:
            column |= _count_ids(db, data, features, notes)
            if TARGET in features and first.served:
                ids = manifest.columns[TARGET].read(valid, name)
                unknown = (ids == 0) | (ids >= manifest.vocabularies[first.vocabulary].target_size)
                column["unknown"] = float(unknown.sum() / max((ids >= 0).sum(), 1))
        for domain in (domain for domain in features if splits[domain]["rows"]):
            if not db.run(
                f"SELECT 1 FROM ({rows[domain]}) WHERE {first.staged} IS DISTINCT FROM {first.blank} LIMIT 1"
            ):
                notes.append(f"{name} is empty in every {domain} training row.")
        is_id = name in manifest.columns[TARGET].id_names.values()
        if TARGET in features and _auc_alone(data, training, features[TARGET]) > _GIVES_AWAY[is_id]:
            notes.append(f"{name} all but gives the label away. Is it known before the click?")
        columns.append(column)
        if first.served and not column.get("shared") and column.get("overlap", 0) >= _LOOKS_SHARED:
            undeclared.append(name)
    if undeclared:
        notes.append(
            f"Not --shared, though the source has most of the target's ids: {', '.join(undeclared)}. "
            "Add each whose ids mean the same thing in both."
        )
    if manifest.sources and not any(feature.shared for feature in manifest.columns[TARGET]):
        notes.append("No column is --shared, so the source can teach little.")
    return {"splits": splits, "columns": columns, "notes": notes}


def _day(time: float) -> str:
    if not times.is_date(time):
        return f"{time:g}"
    return str(np.datetime64(int(time), "s").astype(datetime.datetime))[:16]


def _count_ids(db: sql.Database, data: Prepared, features: Mapping[str, Feature], notes: list[str]) -> dict[str, Any]:
    counted = {domain: data.vocabulary(feature.vocabulary, ["id", domain]) for domain, feature in features.items()}
    found: dict[str, Any] = {domain: int(np.count_nonzero(ids[domain].to_numpy())) for domain, ids in counted.items()}
    (domain, feature), *_ = features.items()
    if feature.is_content and len(features) == 2 and not feature.shared:
        notes.append(f"{feature.name} is not --shared, so the source's words teach the target nothing.")
    if feature.is_id and (
        kind := _likelier_kind(counted[domain]["id"][:200].to_pylist(), data.manifest.list_separator)
    ):
        notes.append(f"{feature.name} is read as an id, but its values look like those of {feature.name}:{kind}.")
    if len(features) == 2 and feature.slot is not Slot.ATTENTION:
        if feature.shared:
            both = int(np.count_nonzero(counted[TARGET][TARGET].to_numpy() * counted[SOURCE][SOURCE].to_numpy()))
        else:
            for domain, ids in counted.items():
                db.connection.register(f"{domain}_ids", ids)
            theirs = "regexp_replace(id, '^[^/]*/', '')" if len(data.manifest.sources) > 1 else "id"
            both = db.count(f"FROM target_ids WHERE id IN (SELECT {theirs} FROM source_ids)")
        found["overlap"] = both / max(found[TARGET], 1)
        if feature.shared and not both:
            notes.append(f"{feature.name} is --shared, but the domains have no id of it in common.")
    return found


def _likelier_kind(ids: list[str], separator: str) -> str | None:
    patterns = {"numeric": r"^-?\d+\.\d+$", "tags": re.escape(separator)}
    matched = {
        kind: np.mean([bool(re.search(pattern, id)) for id in ids or [""]]) for kind, pattern in patterns.items()
    }
    return next((kind for kind, fraction in matched.items() if fraction > 0.5), None)


def _auc_alone(data: Prepared, rows: Batch, feature: Feature) -> float:
    """The AUC, in half of the rows, of the other half's click rates by this column."""
    values = data.manifest.columns[TARGET].read(rows, feature.name)[:, 0]
    values = np.unique(np.round(values * 25) if feature.is_dense else values, return_inverse=True)[1]
    label, half = records.observed(rows)[0], len(values) // 2
    if min(label[half:].sum(), (1 - label[half:]).sum()) < 5:
        return 0.0
    sums, counts = (np.bincount(values[:half], weights, len(values)) for weights in (label[:half], None))
    score = ((sums + label.mean()) / (counts + 1))[values[half:]]
    return auc(label[half:], score, np.ones_like(score)) or 0.0
