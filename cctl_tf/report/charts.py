"""What the report's charts show, scaled for the page's SVG."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from cctl_tf.io import times
from cctl_tf.report.results import RunResults

Points = Sequence[tuple[float, float]]

_MARGIN = 0.03  # Of an axis, left free at each end so that no line runs along the frame.
_DATA_EXTENT = 0.94  # What the two margins leave
# Ticks are a round multiple of a power of ten apart: the least that leaves room for their labels.
_ROUND_MULTIPLES = (1, 2, 5, 10)
_LEAST_INTERVALS = 3  # The power of ten fits into the axis at least this many times.
_MOST_INTERVALS = 4.5  # So an axis has five ticks at most.
_DIGITS = 9  # Rounding to these hides the error of floats, as in 0.30000000000000004.
_TICK_CHARACTERS = 5  # Of a name. They hold the month and the day of a date.
_MONTH_AND_DAY = slice(5, 10)  # Of "2026-01-31T00:00:00"


@dataclasses.dataclass(frozen=True)
class Chart:
    """Lines by their legends, and each axis's ticks by their labels. Positions run from 0 to 1.

    Attributes:
        band: The outline of an interval around the first line.
    """

    x_label: str
    y_label: str
    lines: dict[str, Points]
    x_ticks: dict[str, float]
    y_ticks: dict[str, float]
    band: Points = ()
    has_dots: bool = False


def _number(value: float) -> str:
    return f"{round(value, _DIGITS) + 0.0:,g}"  # The sum turns −0 into 0.


def _percent(share: float) -> str:
    return f"{_number(100 * share)}%"


def axis(
    values: Sequence[float], spell: Callable[[float], str] = _number
) -> tuple[Callable[[float], float], dict[str, float]]:
    """Fits an axis to `values`. Returns a function from a value to its position, and the ticks' positions by label."""
    low = min(values)
    high = max(values)
    span = (high - low) or abs(high) or 1.0  # Above zero, even if all values are equal.
    power = 10.0 ** math.floor(math.log10(span / _LEAST_INTERVALS))
    step = power * min(multiple for multiple in _ROUND_MULTIPLES if span / (multiple * power) <= _MOST_INTERVALS)

    def position(value: float) -> float:
        return _MARGIN + _DATA_EXTENT * (value - low) / span

    ticks = step * np.arange(math.ceil(low / step), math.floor(high / step) + 1)
    return position, {spell(float(tick)): position(tick) for tick in ticks}


def _day(seconds: float) -> str:
    return str(np.datetime64(int(seconds), "s"))[_MONTH_AND_DAY] if times.is_date(seconds) else _number(seconds)


def _chart(
    x_label: str,
    y_label: str,
    lines: Mapping[str, Points],
    y_covers: Sequence[float] = (),
    spell_x: Callable[[float], str] = _number,
    band: Points = (),
    spell_y: Callable[[float], str] = _number,
) -> Chart:
    """Scales `lines`, which are by their legends, to fit a chart. Its y axis also takes in the values of `y_covers`."""
    all_points = [point for points in lines.values() for point in points] + list(band)
    x_position, x_ticks = axis([x for x, _ in all_points], spell_x)
    y_position, y_ticks = axis([*y_covers, *(y for _, y in all_points)], spell_y)
    scaled: dict[str, Points] = {}
    for legend, points in lines.items():
        scaled[legend] = [(x_position(x), y_position(y)) for x, y in points]
    return Chart(x_label, y_label, scaled, x_ticks, y_ticks, [(x_position(x), y_position(y)) for x, y in band])


def over_names(
    names: Sequence[str], y_label: str, lines: Mapping[str, Points], y_covers: Sequence[float], band: Points
) -> Chart:
    """A chart of a few points, whose x is an index into `names`. A long name is shown by its end."""
    chart = _chart("", y_label, lines, y_covers, band=band)
    whole = {int(label.replace(",", "")): position for label, position in chart.x_ticks.items() if "." not in label}
    ticks = {names[index][-_TICK_CHARACTERS:]: position for index, position in whole.items()}
    return dataclasses.replace(chart, x_ticks=ticks, has_dots=True)


def draw(results: RunResults) -> dict[str, Chart]:
    """Returns a run's charts, under the names that the page uses. Some are only for runs that have a selector."""

    def over_training(y_label: str, legends: Mapping[str, str], y_covers: Sequence[float] = ()) -> Chart:
        """Plots figures of the training history against the step. `legends` has a legend for each figure's key."""
        lines = {
            legend: [(entry["step"], entry[key]) for entry in results.history if key in entry]
            for key, legend in legends.items()
        }
        return _chart("step", y_label, lines, y_covers)

    trust = results.trust
    deciles = [(decile["predicted"], decile["observed"]) for decile in results.reliability]
    diagonal = [(predicted, predicted) for predicted, _ in deciles]
    loss_legends = {"loss_pure": "pure tower", "loss_tgt": "mixed tower"} if trust else {"loss_tgt": ""}
    lines = {"the model": deciles, "ideal": diagonal}
    calibration = _chart("predicted click rate", "observed", lines, spell_x=_percent, spell_y=_percent)
    charts = {
        "reliability": dataclasses.replace(calibration, has_dots=True),
        "auc": over_training("validation AUC", {"valid_auc": ""}),
        "losses": over_training("loss on target rows", loss_legends),
    }
    for name, entries in results.position_bias.items():
        if all(entry["value"].isdecimal() for entry in entries):
            curve = _chart(name, "relative odds of a click", {"": [(int(e["value"]), e["odds"]) for e in entries]}, [0])
            ticks = {label: position for label, position in curve.x_ticks.items() if "." not in label}
            charts[f"bias of {name}"] = dataclasses.replace(curve, x_ticks=ticks, has_dots=True)
    if trust:
        bins = len(trust["histogram"])
        histogram = [((index + 0.5) / bins, share) for index, share in enumerate(trust["histogram"])]  # At bin centres
        charts["spread"] = _chart("weight", "part of the source rows", {"": histogram}, y_covers=[0])
        charts["reward"] = over_training("reward", {"reward": ""}, y_covers=[0])
        charts["sync"] = over_training("", {"sync": "taken by the sync", "weight": "mean weight"}, y_covers=[0, 1])
        weight_by_time = [(period["time"], period["weight"]) for period in trust["over_time"]]
        if weight_by_time:
            charts["over_time"] = _chart("", "mean weight", {"": weight_by_time}, y_covers=[0, 1], spell_x=_day)
    return charts
