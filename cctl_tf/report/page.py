"""report.html: one file that needs no network."""

from collections.abc import Mapping
from typing import Any

import jinja2

from cctl_tf.report import charts, plots, tables, words
from cctl_tf.report.results import RunResults

_MOST_VALUES = 24  # A column with more shows its lowest and highest weights.


def _weights_by_column(trust: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns the selector's mean weight for each value of each column, as the page shows it.

    A value is marked "low" if it is distrusted by itself, and not only in a pair. Its column is then marked "named".
    """
    distrusted_values = set()
    for segment in trust["distrusted"]:
        if len(segment["values"]) == 1:
            distrusted_values.update(segment["values"].items())
    half = _MOST_VALUES // 2
    columns = []
    for name, entries in trust["columns"].items():
        shown = entries if len(entries) <= _MOST_VALUES else entries[:half] + entries[-half:]
        marked = [entry | {"low": (name, entry["value"]) in distrusted_values} for entry in shown]
        is_named = any(entry["low"] for entry in marked)
        columns.append({"name": name, "entries": marked, "left_out": len(entries) - len(shown), "named": is_named})
    return columns


def template(name: str) -> jinja2.Template:
    """Text from the user's logs is escaped in it."""
    loader = jinja2.PackageLoader("cctl_tf.report", ".")
    return jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined).get_template(name)


def render(results: RunResults, settings: Mapping[str, Any]) -> str:
    """Returns the page's HTML."""
    columns = _weights_by_column(results.trust) if results.trust else []
    return template("page.html").render(
        results=results,
        settings=settings,
        charts=charts.draw(results),
        plots=plots,
        words=words,
        tables=tables,
        columns=columns,
    )
