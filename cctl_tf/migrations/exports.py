"""An export's description."""

from typing import Any

from cctl_tf.spec import parse_names, quote_name


def upgrade(description: dict[str, Any]) -> dict[str, Any]:
    logs = description["logs"]
    if description["format"] <= 1:  # It had one label, whose name could hold a comma.
        logs["label"] = quote_name(logs["label"])
    if description["format"] <= 2:  # One threshold held for every label.
        description["thresholds"] = [logs["label_threshold"]] * len(parse_names(logs["label"]))
    return description
