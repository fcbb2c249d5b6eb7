"""A short account of prepared data, with what looks wrong in it."""

import datetime
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from cctl_tf.dataset import records
from cctl_tf.dataset.manifest import Manifest
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.dataset.records import Batch
from cctl_tf.features import Feature, Slot
from cctl_tf.io import sql, times
from cctl_tf.spec import DOMAINS, HELD_OUT, SOURCE, TARGET, events_of
from cctl_tf.statistics.auc import auc

# These limits decide only which notes are shown. They are rules of thumb, and none affects the model.
_SAMPLE_ROWS = 50_000  # Enough for a rough AUC or share, and quick to read
_LOOKS_SHARED = 0.5  # If the source has this share of a column's target ids, they probably name the same things.
_LEAKY_AUC = 0.85  # One column alone seldom predicts so well, unless it was recorded after the label.
_LEAKY_ID_AUC = 0.95  # The user or the item id can honestly predict more.
_MOST_RATE_RATIO = 3  # Between the click rates of two splits. Drift alone seldom makes more.
_IDS_TO_INSPECT = 200  # Enough to tell what most of a column's values look like
_BINS_PER_UNIT = 25  # Scaled numbers are rounded to bins, so that each bin has rows to give it a click rate.
_LEAST_ROWS_PER_CLASS = 5  # With fewer, an AUC near 1 comes too easily by chance.


def summarise(db: sql.Database, data: Prepared, rows: Mapping[str, str], notes: list[str]) -> dict[str, Any]:
    """Returns a description of the "splits" and of the "columns", and "notes" that warn of likely mistakes.

    Args:
        rows: For each split, the SQL query of its rows.
        notes: The notes so far, which come first in the result. The list is not changed.
    """
    manifest = data.manifest
    splits = _describe_splits(db, data, rows)
    notes = notes + _notes_on_splits(manifest, splits)

    training = data.sample(TARGET, _SAMPLE_ROWS)
    valid = data.sample("valid", _SAMPLE_ROWS)
    columns = []
    undeclared = []
    for name in dict.fromkeys(feature.name for domain in DOMAINS for feature in manifest.columns[domain].logged):
        features = _features_by_domain(manifest, name)
        first = next(iter(features.values()))
        column: dict[str, Any] = {"name": name, "kind": first.kind, "domains": list(features), "shared": first.shared}
        if first.vocabulary and not manifest.vocabularies[first.vocabulary].hashed:
            column |= _count_ids(db, data, features, notes)
            if TARGET in features and first.served:
                column["unknown"] = _unknown_share(data, valid, first)
        for domain in features:
            if splits[domain]["rows"] and _is_always_empty(db, rows[domain], first):
                notes.append(f"{name} is empty in every {domain} training row.")
        if TARGET in features and _leaks_label(data, training, features[TARGET]):
            notes.append(f"{name} all but gives the label away. Is it known before the click?")
        columns.append(column)
        if first.served and not first.shared and column.get("overlap", 0) >= _LOOKS_SHARED:
            undeclared.append(name)

    notes += _notes_on_sharing(manifest, undeclared)
    return {"splits": splits, "columns": columns, "notes": notes}


def _describe_splits(db: sql.Database, data: Prepared, rows: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """Returns each split's number of rows, click rate and span of time."""
    splits = {}
    for name in filter(data.manifest.splits.get, (*DOMAINS, *HELD_OUT)):
        split = data.manifest.splits[name]
        first_and_last = sql.time_span(db, rows[name])
        span = " to ".join(_format_time(time) for time in first_and_last if time is not None)
        splits[name] = {"rows": split.rows, "rate": split.rate, "span": span}
        if data.manifest.has_events:  # Its rate is only that of our own draws.
            splits[name] |= {"rows": data.manifest.splits.get(events_of(name), split).clicks, "rate": None}
    return splits


def _notes_on_splits(manifest: Manifest, splits: Mapping[str, Mapping[str, Any]]) -> list[str]:
    notes = []
    if not 0 < manifest.splits["valid"].rate < 1:
        notes.append(
            "The validation rows are all of one class, so training will refuse them. Add rows, or give --valid."
        )
    for label, rate in zip(manifest.task.labels[1:], manifest.splits[TARGET].rates[1:], strict=True):
        if not 0 < rate < 1:
            notes.append(f"{label} is never {0 if rate else 1} in the target's training rows.")
    rates = [manifest.splits[name].rate for name in (TARGET, "valid")]
    if min(rates) > 0 and max(rates) > _MOST_RATE_RATIO * min(rates):
        notes.append("The click rates of the training and validation rows are far apart. Was either down-sampled?")
    source_is_small = 0 < 2 * splits[SOURCE]["rows"] < splits[TARGET]["rows"]
    if source_is_small and not manifest.origin.identity["--warm_start"]:
        notes.append("The source has under half the target's rows. Are the two the right way round?")
    return notes


def _notes_on_sharing(manifest: Manifest, undeclared: list[str]) -> list[str]:
    """`undeclared` names the columns whose ids the domains have in common, but which are not --shared."""
    notes = []
    if undeclared:
        notes.append(
            f"Not --shared, though the source has most of the target's ids: {', '.join(undeclared)}. "
            "Add each whose ids mean the same thing in both."
        )
    if manifest.sources and not any(feature.shared for feature in manifest.columns[TARGET]):
        notes.append("No column is --shared, so the source can teach little.")
    return notes


def _features_by_domain(manifest: Manifest, name: str) -> dict[str, Feature]:
    """Returns the feature of this name in each domain that has one."""
    features = {domain: manifest.columns[domain].get(name) for domain in DOMAINS}
    return {domain: feature for domain, feature in features.items() if feature}


def _unknown_share(data: Prepared, valid: Batch, feature: Feature) -> float:
    """Returns the share of a column's ids in the validation rows that the target's training rows do not have."""
    ids = data.manifest.columns[TARGET].read(valid, feature.name)
    is_unknown = (ids == 0) | (ids >= data.manifest.vocabularies[feature.vocabulary].target_size)
    is_present = ids >= 0  # Lists are padded with negative indexes.
    if feature.is_id:  # An empty cell has the index of unknown ids, and is no id at all.
        is_present = ~data.is_blank("valid", feature)[valid["row"], None]
    return float((is_unknown & is_present).sum() / max(is_present.sum(), 1))


def _is_always_empty(db: sql.Database, query: str, feature: Feature) -> bool:
    return not db.run(f"SELECT 1 FROM ({query}) WHERE {feature.staged} IS DISTINCT FROM {feature.blank} LIMIT 1")


def _leaks_label(data: Prepared, training: Batch, feature: Feature) -> bool:
    """Whether a column alone predicts the label too well to have been known before it."""
    if data.manifest.has_events:
        return False
    is_user_or_item = feature.name in data.manifest.columns[TARGET].id_names.values()
    return _auc_alone(data, training, feature) > (_LEAKY_ID_AUC if is_user_or_item else _LEAKY_AUC)


def _format_time(time: float) -> str:
    """Formats a time as a date to the minute, or as a plain number if it is no date."""
    if not times.is_date(time):
        return f"{time:g}"
    return str(np.datetime64(int(time), "s").astype(datetime.datetime))[: len("YYYY-MM-DD hh:mm")]


def _count_ids(db: sql.Database, data: Prepared, features: Mapping[str, Feature], notes: list[str]) -> dict[str, Any]:
    """Returns a column's number of distinct ids in each domain, and appends any warnings to `notes`.

    For a column of both domains, "overlap" is the share of the target's ids that the source has too.
    """
    vocabularies = {domain: data.vocabulary(feature.vocabulary, ["id", domain]) for domain, feature in features.items()}
    counts: dict[str, Any] = {
        domain: int(np.count_nonzero(vocabulary[domain].to_numpy())) for domain, vocabulary in vocabularies.items()
    }
    first_domain, feature = next(iter(features.items()))
    in_both_domains = len(features) == len(DOMAINS)
    if feature.is_content and in_both_domains and not feature.shared:
        notes.append(f"{feature.name} is not --shared, so the source's words teach the target nothing.")
    is_user_or_item = feature.name in data.manifest.columns[first_domain].id_names.values()
    if feature.is_id:
        ids = vocabularies[first_domain]["id"][:_IDS_TO_INSPECT].to_pylist()
        kind = _likelier_kind(ids, data.manifest.list_separator)
        if kind and not (is_user_or_item and kind == "numeric"):  # Some trackers' user ids are like 1003.1700.
            notes.append(f"{feature.name} is read as an id, but its values look like those of {feature.name}:{kind}.")
    if in_both_domains and feature.slot is not Slot.ATTENTION:
        common = _count_common_ids(db, data.manifest, feature, vocabularies)
        counts["overlap"] = common / max(counts[TARGET], 1)
        if feature.shared and not common:
            notes.append(f"{feature.name} is --shared, but the domains have no id of it in common.")
    return counts


def _count_common_ids(db: sql.Database, manifest: Manifest, feature: Feature, vocabularies: Mapping[str, Any]) -> int:
    """Counts the ids that both domains have. Each domain's vocabulary is a table of ids and their counts in it."""
    if feature.shared:  # The domains have one vocabulary, so the tables line up.
        target_counts = vocabularies[TARGET][TARGET].to_numpy()
        source_counts = vocabularies[SOURCE][SOURCE].to_numpy()
        return int(np.count_nonzero(target_counts * source_counts))
    for domain, vocabulary in vocabularies.items():
        db.connection.register(f"{domain}_ids", vocabulary)
    # With several sources, an unshared id has its source and a slash in front.
    source_id = "regexp_replace(id, '^[^/]*/', '')" if len(manifest.sources) > 1 else "id"
    return int(db.row(f"SELECT count(*) FROM target_ids WHERE id IN (SELECT {source_id} FROM source_ids)")[0])


def _likelier_kind(ids: list[str], separator: str) -> str | None:
    """Returns "numeric" if most of the ids are decimal fractions, "tags" if most are lists, and otherwise None."""
    patterns = {"numeric": r"^-?\d+\.\d+$", "tags": re.escape(separator)}
    for kind, pattern in patterns.items():
        matches = sum(bool(re.search(pattern, value)) for value in ids or [""])
        if matches > len(ids) / 2:
            return kind
    return None


def _auc_alone(data: Prepared, rows: Batch, feature: Feature) -> float:
    """Returns the AUC of a column's target encoding, fitted on the first half of the rows and tested on the second.

    A value's encoding is `(clicks + mean label) / (rows + 1)`. The result is 0 if either class has too few test rows.
    """
    values = data.manifest.columns[TARGET].read(rows, feature.name)[:, 0]
    if feature.is_dense:
        values = np.round(values * _BINS_PER_UNIT)
    _, codes = np.unique(values, return_inverse=True)
    label, _ = records.observed(rows)
    half = len(codes) // 2
    test_label = label[half:]
    if min(test_label.sum(), (1 - test_label).sum()) < _LEAST_ROWS_PER_CLASS:
        return 0.0
    clicks = np.bincount(codes[:half], weights=label[:half], minlength=len(codes))
    counts = np.bincount(codes[:half], minlength=len(codes))
    encodings = (clicks + label.mean()) / (counts + 1)
    scores = encodings[codes[half:]]
    return auc(test_label, scores, np.ones_like(scores)) or 0.0
