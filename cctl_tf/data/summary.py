"""A short account of prepared data, with what looks wrong in it."""

import datetime
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from cctl_tf.data import sql, times
from cctl_tf.data.manifest import Field
from cctl_tf.data.prepared import Prepared
from cctl_tf.data.records import Batch
from cctl_tf.data.staging import staged_name
from cctl_tf.schema import DOMAINS, SOURCE, TARGET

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
        notes.append("Streaming: ids are hashed, statistics and histories are off, and training rows are estimated.")

    if not 0 < manifest.splits["valid"].rate < 1:
        notes.append(
            "The validation rows are all of one class, so training will refuse them. Add rows, or give --valid."
        )
    rates = splits[TARGET]["rate"], splits["valid"]["rate"]
    if max(rates) > 3 * min(rates) > 0:
        notes.append("The click rates of the training and validation rows are far apart. Was either down-sampled?")
    if 0 < 2 * splits[SOURCE]["rows"] < splits[TARGET]["rows"] and not manifest.origin["identity"]["--warm_start"]:
        notes.append("The source has under half the target's rows. Are the two the right way round?")

    training, valid = data.sample(TARGET, _SAMPLE_ROWS), data.sample("valid", _SAMPLE_ROWS)
    columns, undeclared = [], []
    for name in dict.fromkeys(f.name for domain in DOMAINS for f in manifest.fields[domain] if not f.derived):
        fields = {domain: field for domain in DOMAINS if (field := manifest.field(domain, name))}
        first = next(iter(fields.values()))
        column: dict[str, Any] = {"name": name, "kind": first.kind, "domains": list(fields)}
        if not first.is_number and not manifest.vocabularies[first.vocabulary].hashed:
            column |= _count_ids(db, data, fields, notes)
            if first.is_scalar and (kind := _likelier_kind(data, first)):
                notes.append(f"{name} is read as an id, but its values look like those of {name}:{kind}.")
            if TARGET in fields and first.served:
                ids = valid["ids"][:, manifest.cells(TARGET, name)]
                unknown = (ids == 0) | (ids >= manifest.vocabularies[first.vocabulary].target_size)
                column["unknown"] = float(unknown.sum() / max((ids >= 0).sum(), 1))
        for domain in (domain for domain in fields if splits[domain]["rows"]):
            blank = "''" if not first.is_number else "NULL"
            if not db.run(f"SELECT 1 FROM ({rows[domain]}) WHERE {staged_name(name)} IS DISTINCT FROM {blank} LIMIT 1"):
                notes.append(f"{name} is empty in every {domain} training row.")
        is_id = name in manifest.ids[TARGET].values()
        if TARGET in fields and _auc_alone(data, training, fields[TARGET]) > _GIVES_AWAY[is_id]:
            notes.append(f"{name} all but gives the label away. Is it known before the click?")
        columns.append(column)
        if first.served and not column.get("shared") and column.get("overlap", 0) >= _LOOKS_SHARED:
            undeclared.append(name)
    if undeclared:
        notes.append(
            f"Not --shared, though the source has most of the target's ids: {', '.join(undeclared)}. "
            "Add each whose ids mean the same thing in both."
        )
    if manifest.fields[SOURCE] and not any(vocabulary.shared for vocabulary in manifest.vocabularies.values()):
        notes.append("No column is --shared, so the source can teach little.")
    return {"splits": splits, "columns": columns, "notes": notes}


def _day(time: float) -> str:
    if not times.is_date(time):
        return f"{time:g}"
    return str(np.datetime64(int(time), "s").astype(datetime.datetime))[:16]


def _count_ids(db: sql.Database, data: Prepared, fields: Mapping[str, Field], notes: list[str]) -> dict[str, Any]:
    counted = {domain: data.vocabulary(field.vocabulary, ["id", domain]) for domain, field in fields.items()}
    found: dict[str, Any] = {domain: int(np.count_nonzero(ids[domain].to_numpy())) for domain, ids in counted.items()}
    field = next(iter(fields.values()))
    found["shared"] = data.manifest.vocabularies[field.vocabulary].shared
    if len(fields) == 2 and field.kind != "sequence":
        for domain, ids in counted.items():
            db.connection.register(f"{domain}_ids", ids)
        both = db.row("SELECT count(*) FROM target_ids JOIN source_ids USING (id) WHERE target > 0 AND source > 0")[0]
        found["overlap"] = both / max(found[TARGET], 1)
        if found["shared"] and not both:
            notes.append(f"{field.name} is --shared, but the domains have no id of it in common.")
    return found


def _likelier_kind(data: Prepared, field: Field) -> str | None:
    ids = data.vocabulary(field.vocabulary, ["id"])["id"][:200].to_pylist()
    patterns = {"numeric": r"^-?\d+\.\d+$", "tags": re.escape(data.manifest.list_separator)}
    shares = {kind: np.mean([bool(re.search(pattern, id)) for id in ids or [""]]) for kind, pattern in patterns.items()}
    return next((kind for kind, share in shares.items() if share > 0.5), None)


def _auc_alone(data: Prepared, rows: Batch, field: Field) -> float:
    """The AUC, in half of the rows, of the other half's click rates by this column."""
    values = rows["numbers" if field.is_number else "ids"][:, data.manifest.cells(TARGET, field.name)[0]]
    values = np.unique(np.round(values * 25) if field.is_number else values, return_inverse=True)[1]
    label, half = rows["label"], len(values) // 2
    if min(label[half:].sum(), (1 - label[half:]).sum()) < 5:
        return 0.0
    sums, counts = (np.bincount(values[:half], weights, len(values)) for weights in (label[:half], None))
    score = ((sums + label.mean()) / (counts + 1))[values[half:]]
    clicks, others = score[label[half:] > 0], np.sort(score[label[half:] == 0])
    below = np.searchsorted(others, clicks, "left") + np.searchsorted(others, clicks, "right")
    return float(below.mean() / (2 * len(others)))
