"""The report's charts, as SVG images. None holds a user's text, which stays in the page's tables."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import dates, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_BLUE, _ORANGE, _GREY = "#2563a8", "#c8551b", "#8a929b"


def _axes(x_label: str, y_label: str) -> Axes:
    axes = Figure(figsize=(4.6, 2.9)).add_axes((0.17, 0.17, 0.80, 0.78))
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.locator_params(nbins=5)
    return axes


def _image(axes: Axes) -> str:
    figure = axes.get_figure(root=True)
    assert figure
    figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def weight_spread(histogram: Sequence[float]) -> str:
    axes, width = _axes("weight", "share of source rows"), 1 / len(histogram)
    centres = (np.arange(len(histogram)) + 0.5) * width
    axes.bar(centres, histogram, 0.9 * width, color=_BLUE)
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1, decimals=0))
    return _image(axes)


def weight_over_time(points: Sequence[Mapping[str, float]]) -> str:
    axes = _axes("", "mean weight")
    times = np.array([point["time"] for point in points]).astype("datetime64[s]")
    axes.plot(times, [point["weight"] for point in points], color=_BLUE, marker=".")
    axes.xaxis.set_major_locator(locator := dates.AutoDateLocator(minticks=2, maxticks=6))
    axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    axes.set_ylim(0, 1.03)
    return _image(axes)


def over_training(history: Sequence[Mapping[str, Any]], y_label: str, lines: Mapping[str, str]) -> str:
    """`lines` has the legend's text for each figure to draw."""
    axes = _axes("step", y_label)
    for (key, label), colour in zip(lines.items(), (_BLUE, _ORANGE), strict=False):
        points = [(figures["step"], figures[key]) for figures in history if key in figures]
        axes.plot(
            *zip(*points, strict=True), color=colour, label=label, marker=".", linestyle="" if key == "sync" else "-"
        )
    if "reward" in lines:
        axes.axhline(0, color=_GREY, linewidth=0.8)
        axes.ticklabel_format(axis="y", scilimits=(-2, 3), useMathText=False)
    if len(lines) > 1:
        axes.legend(frameon=False)
    return _image(axes)


def reliability(points: Sequence[Mapping[str, float]]) -> str:
    axes = _axes("predicted click rate", "observed click rate")
    axes.axline((0, 0), slope=1, color=_GREY, linewidth=0.8)
    axes.plot([point["predicted"] for point in points], [point["observed"] for point in points], "o", color=_BLUE)
    return _image(axes)
