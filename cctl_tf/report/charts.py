"""What the report's charts show, scaled for the page's SVG. None holds a user's text, which stays in the tables."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from cctl_tf.io import times
from cctl_tf.report.results import RunResults

Points = Sequence[tuple[float, float]]


@dataclasses.dataclass(frozen=True)
class Chart:
    """Lines by their legends, and each axis's ticks by their labels. Positions run from 0 to 1."""

    x_label: str
    y_label: str
    lines: dict[str, Points]
    x_ticks: dict[str, float]
    y_ticks: dict[str, float]


def _axis(values: Sequence[float], spell: Callable[[float], str]) -> tuple[Callable[[float], float], dict[str, float]]:
    low, high = min(values), max(values)
    span = high - low or abs(high) or 1.0
    power = 10.0 ** math.floor(math.log10(span / 3))
    step = power * min(multiple for multiple in (1, 2, 5, 10) if span / (multiple * power) <= 4.5)

    def place(value: float) -> float:
        return 0.03 + 0.94 * (value - low) / span

    ticks = step * np.arange(math.ceil(low / step), math.floor(high / step) + 1)
    return place, {spell(float(tick)): place(tick) for tick in ticks}


def _number(value: float) -> str:
    return f"{round(value, 9):,g}"


def _day(seconds: float) -> str:
    return str(np.datetime64(int(seconds), "s"))[5:10] if times.is_date(seconds) else _number(seconds)


def _chart(
    x_label: str,
    y_label: str,
    lines: Mapping[str, Points],
    y_covers: Sequence[float] = (),
    spell_x: Callable[[float], str] = _number,
) -> Chart:
    across, x_ticks = _axis([x for points in lines.values() for x, _ in points], spell_x)
    up, y_ticks = _axis([*y_covers, *(y for points in lines.values() for _, y in points)], _number)
    scaled: dict[str, Points] = {name: [(across(x), up(y)) for x, y in points] for name, points in lines.items()}
    return Chart(x_label, y_label, scaled, x_ticks, y_ticks)


def draw(results: RunResults) -> dict[str, Chart]:
    def over_training(y_label: str, legends: Mapping[str, str], *y_covers: float) -> Chart:
        lines = {
            text: [(one["step"], one[key]) for one in results.history if key in one] for key, text in legends.items()
        }
        return _chart("step", y_label, lines, y_covers)

    tenths, trust = [(one["predicted"], one["observed"]) for one in results.reliability], results.trust
    losses = {"loss_pure": "pure tower", "loss_tgt": "mixed tower"} if trust else {"loss_tgt": ""}
    found = {
        "reliability": _chart(
            "predicted click rate", "observed", {"by tenth": tenths, "ideal": [(x, x) for x, _ in tenths]}
        ),
        "auc": over_training("validation AUC", {"valid_auc": ""}),
        "losses": over_training("loss on target rows", losses),
    }
    if trust:
        spread = [((place + 0.5) / len(trust["histogram"]), part) for place, part in enumerate(trust["histogram"])]
        found["spread"] = _chart("weight", "part of the source rows", {"": spread}, [0])
        found["reward"] = over_training("reward", {"reward": ""}, 0)
        found["sync"] = over_training("", {"sync": "taken by the sync", "weight": "mean weight"}, 0, 1)
        if points := [(one["time"], one["weight"]) for one in trust["over_time"]]:
            found["over_time"] = _chart("", "mean weight", {"": points}, [0, 1], _day)
    return found
