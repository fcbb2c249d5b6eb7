"""run.json and metrics.json."""

from collections.abc import Mapping
from typing import Any

from cctl_tf.spec import HELD_OUT


def comparable_identity(
    record: Mapping[str, Any], wanted: dict[str, Any], defaults: Mapping[str, Any]
) -> dict[str, Any]:
    """The part of a command's identity that a stored run must match.

    Defaults changed after format 1, so there a setting that is left at today's default is not compared.
    """
    if record["format"] > 1:
        return wanted
    return {name: value for name, value in wanted.items() if "Settings." in name or defaults.get(name, ...) != value}


def upgrade_metrics(metrics: dict[str, Any]) -> dict[str, Any]:
    """Up to format 2, one night's gain chose the export, and figures did not count their clicks."""
    if "evidence" in metrics:
        return metrics
    metrics["evidence"] = {"auc": metrics["choice"]} if metrics.get("choice") else {}
    for label in (metrics, *metrics.get("labels", {}).values()):
        for figures in label["models"].values():
            for split in filter(figures.get, HELD_OUT):
                # The first label's rate is the only one that was stored.
                figures[split]["clicks"] = round(figures[split]["rows"] * metrics["data"]["splits"][split]["rate"])
    return metrics
