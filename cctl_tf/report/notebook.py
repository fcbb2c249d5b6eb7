"""The dicts that `train` and `evaluate` return, which a notebook shows as a report and as a table."""

import html
import os
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from cctl_tf import files
from cctl_tf.report import words

_FRAME_STYLE = "width: 100%; height: 48rem; border: 1px solid #e2e6ea"


def report_frame(folder: str) -> str | None:
    """A run's report in a frame, which keeps its styles from the notebook's. None if the folder has no report."""
    path = os.path.join(folder, "report.html")
    if not files.gfile.exists(path):
        return None
    with files.gfile.GFile(path) as file:
        page = html.escape(file.read())
    return f'<iframe title="The report" sandbox="" style="{_FRAME_STYLE}" srcdoc="{page}"></iframe>'


class RunMetrics(dict[str, Any]):
    """The content of a run's metrics.json. Wherever a run's folder goes, this does too."""

    def __init__(self, metrics: Mapping[str, Any], folder: str) -> None:
        super().__init__(metrics)
        self.folder = folder if files.is_remote(folder) else os.path.abspath(folder)

    def __fspath__(self) -> str:
        return self.folder

    def _repr_html_(self) -> str | None:
        return report_frame(self.folder)


class Evaluation(dict[str, Any]):
    """The figures that `evaluate` has measured."""

    @property
    def table(self) -> pa.Table:
        """A row for each label, for any baseline and for each slice. Of a model of events, one for each top list."""
        if "lists" in self:
            entries = dict(self["lists"])
        else:
            entries = dict(self.get("labels") or {"export": self})
            if "baseline" in self:
                entries["baseline"] = self["baseline"]
            for column, slices in self.get("slices", {}).items():
                entries |= {f"{column} = {value}": figures for value, figures in slices.items()}
        rows = [{"name": name} | _numbers(figures) for name, figures in entries.items()]
        names = dict.fromkeys(name for row in rows for name in row)
        return pa.table({name: [row.get(name) for row in rows] for name in names})

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(words.evaluation(self))}</pre>"


def _numbers(figures: Mapping[str, Any]) -> dict[str, Any]:
    """The figures that are single numbers, with one that has an interval as three."""
    numbers = {}
    for name, figure in figures.items():
        if not isinstance(figure, Mapping):
            numbers[name] = figure
        elif isinstance(figure.get("value"), float):
            numbers |= {name: figure["value"], f"{name}_low": figure["low"], f"{name}_high": figure["high"]}
    return numbers
