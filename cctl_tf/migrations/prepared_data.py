"""manifest.json."""

from collections.abc import Callable
from typing import Any

from cctl_tf.features.base import staged_name
from cctl_tf.spec import DOMAINS, SOURCE, TARGET, quote_name

_Json = dict[str, Any]


def upgrade(manifest: _Json, name_source: Callable[[str], str]) -> _Json:
    """Takes a function from a --source to its name. Returns today's fields, without "format"."""
    version = manifest.pop("format")
    if version <= 1:
        manifest = _from_format_1(manifest, name_source)
    if version <= 2:
        manifest = _from_format_2(manifest)
    manifest["origin"].pop("by_url", None)  # Some data of format 3 has it, beside digests of the older kind.
    return manifest


def _from_format_1(old: _Json, name_source: Callable[[str], str]) -> _Json:
    """Format 1 has one source and one label, and other names for some things."""

    def feature(field: _Json) -> _Json:
        kind = "history" if field["name"].startswith(" ") else field["kind"]
        return field | {"kind": kind, "shared": field["vocabulary"].startswith("shared")}

    logs = old["origin"]["logs"]
    if "," in logs["label"] or '"' in logs["label"]:  # It is now a list of names.
        logs["label"] = quote_name(logs["label"])
    for split in old["splits"].values():
        split["rates"] = [split.pop("rate")]
    for vocabulary in old["vocabularies"].values():
        vocabulary["low_cardinality"] = vocabulary.pop("few")
        del vocabulary["shared"]
    fields = old.pop("fields")
    ids = old.pop("ids")
    source = old["splits"][SOURCE]
    return old | {
        "columns": {side: {"features": list(map(feature, fields[side])), "id_names": ids[side]} for side in fields},
        "sources": [
            {"name": name_source(logs["source"] or logs["target"]), "rows": source["rows"], "rates": source["rates"]}
        ],
        "streams": {side: [stored] for side, stored in old["streams"].items()},
        "trained_on": {},
    }


def _from_format_2(old: _Json) -> _Json:
    """One threshold held for every label, and the rule for repeats was fixed."""
    labels = len(old["splits"][TARGET]["rates"])
    links = {
        "held_out": _identity(old, TARGET, TARGET),
        "sources": [_identity(old, TARGET, SOURCE)] * len(old["sources"]),
        "folding": {side: {"by_group": True, "identity": _identity(old, side, side)} for side in DOMAINS},
    }
    return old | {"links": links, "thresholds": {TARGET: [old["origin"]["logs"]["label_threshold"]] * labels}}


def _identity(manifest: _Json, side: str, other_side: str) -> _Json | None:
    """An event was known by its time and its user and item, or without those by all the columns of both logs."""
    columns = manifest["columns"][side]
    inputs = [field["name"] for field in columns["features"] if field["served"] and field["kind"] != "history"]
    other_names = [field["name"] for field in manifest["columns"][other_side]["features"]]
    common = [name for name in inputs if name in other_names]
    if not common or len(common) < min(len(inputs), 2):
        return None
    ids = [name for name in columns["id_names"].values() if name in common]
    lags = [] if manifest["source_cut"] is None else [[-0.5, 0.5]]
    return {"columns": list(map(staged_name, ids if len(ids) == 2 else common)), "lags": lags, "is_seen": True}
