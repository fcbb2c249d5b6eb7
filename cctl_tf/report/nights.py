"""What `history` has found, as a table, as two answers and as a page."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from cctl_tf.report import charts, page, tables, words
from cctl_tf.report.charts import Chart
from cctl_tf.report.tables import figure, interval
from cctl_tf.report.words import Verdict

Night = Mapping[str, Any]

PUBLISHED = "published"
FINISHED = "finished"  # It was offered to no base path.
HELD_BACK = "held back"
SPOILED = "spoiled"  # Held back, and passed over by warm starts
UNFINISHED = "unfinished"

_LARGE_DRIFT = 0.25  # The customary limit of the population stability index
_DRIFT_RATIO = 2  # A column that always turns over, as news items do, is named only if it moves this much more.
_AUC_FALL = 0.02  # Night-to-night noise is less, given some thousand clicks.
_AUC_ERRORS = 3.0  # With fewer clicks, a fall must also be beyond so many standard errors.
_MOST_RATIO = 1.25  # Of predicted to observed clicks, either way
_CLICK_ERRORS = 3.0


def _worst(night: Night, key: str) -> tuple[str, float] | None:
    values = {name: column[key] for name, column in night["columns"].items() if column[key] is not None}
    return max(values.items(), key=lambda item: item[1], default=None)


def table(nights: Sequence[Night]) -> list[list[str]]:
    rows = [
        [
            "night",
            "status",
            "live",
            "rows",
            "click rate",
            "live AUC",
            "predicted/observed",
            "most drift",
            "most unknown",
        ]
    ]
    for night in nights:
        figures = night["figures"] or {}
        moved, unknown = _worst(night, "drift"), _worst(night, "unknown")
        rows.append(
            [
                night["name"],
                night["status"],
                night["live"] or "–",
                figure(figures.get("rows"), ","),
                figure(figures.get("click_rate"), ".2%"),
                figure(figures.get("auc")),
                figure(figures.get("predicted_over_observed"), ".2f"),
                f"{moved[0]} {moved[1]:.2f}" if moved else "–",
                f"{unknown[0]} {unknown[1]:.0%}" if unknown else "–",
            ]
        )
    return rows


def gains(nights: Sequence[Night]) -> list[list[str]]:
    rows = [["night", "the source's gain (95%)", "pooled so far (95%)", "updates", "held back", "AUC with updates"]]
    for night in nights:
        updates = night["updates"] or {"count": 0, "held_back": [], "auc": None}
        counts = str(updates["count"]), str(len(updates["held_back"]))
        rows.append(
            [night["name"], interval(night["gain"]), interval(night["pooled_gain"]), *counts, figure(updates["auc"])]
        )
    return rows


def columns(nights: Sequence[Night], key: str, spec: str) -> list[list[str]]:
    """One of each column's figures, by night."""
    measured = [night for night in nights if night["columns"]]
    names = dict.fromkeys(name for night in measured for name in night["columns"])
    cells = {name: [night["columns"].get(name, {}).get(key) for night in measured] for name in names}
    rows = [[name, *(figure(cell, spec) for cell in own)] for name, own in cells.items() if set(own) != {None}]
    return [["column", *(night["name"] for night in measured)], *rows]


def notes(nights: Sequence[Night]) -> list[str]:
    """Why each night, and each update, was held back."""
    lines = []
    for night in nights:
        if night["status"] in (HELD_BACK, SPOILED):
            lines.append(f"{night['name']} was held back. {night['note']}")
        for why in night["updates"]["held_back"] if night["updates"] else ():
            lines.append(f"An update of {night['name']} was held back on {why}")
    return lines


def drifting(nights: Sequence[Night]) -> Verdict:
    """Compares the latest night that has figures with the median of those before it."""
    measured = [night for night in nights if night["figures"] and night["figures"]["auc"]]
    if not measured:
        return Verdict("Not measured.", "No night has rows that the model before it had not seen.")
    *earlier, latest = measured
    figures = latest["figures"]
    rarer = min(figures["clicks"], figures["rows"] - figures["clicks"])
    ratio = figures["predicted_over_observed"]
    signs = []
    if earlier:
        usual = float(np.median([night["figures"]["auc"] for night in earlier]))
        if figures["auc"] < usual - max(_AUC_FALL, _AUC_ERRORS / np.sqrt(12 * rarer)):
            signs.append(f"its AUC fell to {figures['auc']:.4f} from a usual {usual:.4f}")
    if abs(np.log(ratio)) > np.log(_MOST_RATIO) + _CLICK_ERRORS / np.sqrt(figures["clicks"]):
        signs.append(f"it predicted {ratio:.2f} times the clicks")
    moved = {name: column["drift"] or 0 for name, column in latest["columns"].items()} if earlier else {}
    for name, drift in moved.items():
        usual_drift = np.median([night["columns"].get(name, {}).get("drift") or 0 for night in earlier])
        if drift > max(_LARGE_DRIFT, _DRIFT_RATIO * usual_drift):
            signs.append(f"{name} has a drift of {drift:.2f}")
    if signs:
        return Verdict("Yes.", f"On the rows of {latest['name']}, {'; '.join(signs)}.")
    return Verdict(
        "No.",
        f"On the rows of {latest['name']} its AUC is {figures['auc']:.4f}, and nothing has moved more than usual.",
    )


def helping(nights: Sequence[Night]) -> Verdict:
    gain = nights[-1]["pooled_gain"]
    if not gain:
        return Verdict("Not measured.", "No night has both a source and a control.")
    latest = next(night for night in reversed(nights) if night["gain"])
    evidence = f"Pooled over the nights, it gains {interval(gain)}; in {latest['name']}, {interval(latest['gain'])}."
    if gain["low"] > 0 > latest["gain"]["high"]:
        return Verdict("It did, but no longer.", evidence)
    return Verdict(words.answer(gain), evidence)


def summary(nights: Sequence[Night]) -> str:
    lines = [f"Is the live model drifting? {drifting(nights)}", f"Is the source still helping? {helping(nights)}"]
    lines = list(map(tables.printable, [*notes(nights), *lines]))
    return "\n".join([tables.aligned(table(nights)), "", tables.aligned(gains(nights)), "", *lines])


def _draw(nights: Sequence[Night]) -> dict[str, Chart]:
    def points(value: Callable[[Night], float | None]) -> charts.Points:
        return [(number, y) for number, night in enumerate(nights) if (y := value(night)) is not None]

    def field(key: str, name: str) -> charts.Points:
        return points(lambda night: (night[key] or {}).get(name))

    def worst(key: str) -> charts.Points:
        return points(lambda night: (_worst(night, key) or ("", None))[1])

    wanted: dict[str, tuple[str, dict[str, charts.Points], list[float]]] = {
        "auc": ("AUC", {"as trained": field("figures", "auc"), "with updates": field("updates", "auc")}, []),
        "calibration": ("predicted ÷ observed", {"": field("figures", "predicted_over_observed")}, [1]),
        "rate": ("click rate", {"": field("figures", "click_rate")}, [0]),
        "gain": ("gain", {"pooled": field("pooled_gain", "value"), "each night": field("gain", "value")}, [0]),
        "drift": ("drift", {"": worst("drift")}, [0, _LARGE_DRIFT]),
        "unknown": ("unknown share", {"": worst("unknown")}, [0]),
    }
    band = [*field("pooled_gain", "low"), *reversed(field("pooled_gain", "high"))]
    names = [night["name"] for night in nights]
    drawn = {}
    for name, (y_label, lines, y_covers) in wanted.items():
        if lines := {legend: own for legend, own in lines.items() if own}:
            drawn[name] = charts.over_names(names, y_label, lines, y_covers, band if name == "gain" else ())
    return drawn


def render(nights: Sequence[Night], name: str) -> str:
    return page.template("nights.html").render(
        name=name,
        nights=nights,
        charts=_draw(nights),
        drifting=drifting(nights),
        helping=helping(nights),
        overview=table(nights),
        gains=gains(nights),
        notes=notes(nights),
        drift=columns(nights, "drift", ".2f"),
        unknown=columns(nights, "unknown", ".0%"),
    )
