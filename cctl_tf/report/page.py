"""report.html: one file that needs no network."""

from collections.abc import Mapping
from typing import Any

import jinja2

from cctl_tf.report import charts, words
from cctl_tf.report.results import RunResults

_MOST_VALUES = 24  # A column with more shows its lowest and highest weights.


def render(results: RunResults, settings: Mapping[str, Any]) -> str:
    trust, history = results.trust, results.history
    images = {
        "reliability": charts.reliability(results.reliability),
        "auc": charts.over_training(history, "validation AUC", {"valid_auc": ""}),
    }
    losses = {"loss_pure": "pure tower", "loss_tgt": "mixed tower"} if trust else {"loss_tgt": ""}
    images["losses"] = charts.over_training(history, "loss on target rows", losses)
    columns = []
    if trust:
        images["spread"] = charts.weight_spread(trust["histogram"])
        images["reward"] = charts.over_training(history, "reward", {"reward": ""})
        images["sync"] = charts.over_training(history, "share", {"sync": "taken by the sync", "weight": "mean weight"})
        if trust["over_time"]:
            images["over_time"] = charts.weight_over_time(trust["over_time"])
        for name, entries in trust["columns"].items():
            spread = sum(entry["share"] * (entry["weight"] - trust["mean"]) ** 2 for entry in entries)
            shown = (
                entries
                if len(entries) <= _MOST_VALUES
                else entries[: _MOST_VALUES // 2] + entries[-_MOST_VALUES // 2 :]
            )
            columns.append({"name": name, "spread": spread, "entries": shown, "left_out": len(entries) - len(shown)})
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cctl_tf.report", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    return environment.get_template("page.html").render(
        results=results,
        settings=settings,
        images=images,
        words=words,
        columns=sorted(columns, key=lambda column: -column["spread"]),
    )
