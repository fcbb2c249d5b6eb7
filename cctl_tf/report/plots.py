"""The report's plots with a labelled row for each entry: gains as dots with intervals, and importance as bars.

They are drawn in HTML, so that their labels wrap on a phone. Positions run from 0 to 1.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from cctl_tf.evaluation.top_lists import POPULAR, TOP
from cctl_tf.report import charts, tables, words
from cctl_tf.report.results import RunResults


class Dot(NamedTuple):
    """A gain and its 95% interval. `basis` says what it rests on, and `direction` is its `words.direction`."""

    label: str
    basis: str
    gain: Mapping[str, float]
    direction: str
    low: float
    at: float
    high: float


class Dots(NamedTuple):
    """Gains on one axis, with the position of its zero and of each tick."""

    rows: list[Dot]
    zero: float
    ticks: dict[str, float]


class Bar(NamedTuple):
    """`part` is the length of the bar's first part, which has a colour of its own."""

    label: str
    text: str
    length: float
    part: float = 0.0


_Entry = tuple[str, str, Mapping[str, float] | None]  # A label, a basis, and a gain if it was measured


def _dots(entries: list[_Entry]) -> Dots | None:
    measured = [(label, basis, gain) for label, basis, gain in entries if gain]
    if not measured:
        return None
    position, ticks = charts.axis([0, *(gain[end] for *_, gain in measured for end in ("low", "high"))])
    rows = [
        Dot(label, basis, gain, words.direction(gain), *(position(gain[key]) for key in ("low", "value", "high")))
        for label, basis, gain in measured
    ]
    return Dots(rows, position(0), ticks)


def headline(results: RunResults) -> Dots | None:
    """The gains that the verdicts rest on: over each baseline, and from the source."""
    if results.comparison:
        return _dots(
            [(row["method"], "AUC over target_only", tables.gain_of(row, "gain")) for row in results.comparison]
        )
    if results.ranking:
        basis = f"NDCG at {TOP}, {results.ranking['events']:,} events"
        gains = results.ranking["gain_over"]
        rivals = {POPULAR: "the most popular items", "control": "the target alone"}
        return _dots([(f"Over {rival}", basis, gains.get(name)) for name, rival in rivals.items()])

    with_source = results.models["model"][results.verdict["split"]] | results.verdict
    rivals_figures = {
        "the baseline": results.baseline,
        f"the {tables.ITEM_RATE}": results.item_rate,
        "the target alone": with_source,
    }
    entries: list[_Entry] = []
    for rival, figures in rivals_figures.items():
        if figures:
            groups = f"within {tables.figure(figures.get('groups'), ',')} values of {results.ranked_within}"
            if results.ranked_within == "user":
                groups = f"within {tables.figure(figures.get('groups'), ',')} users"
            entries.append((f"AUC over {rival}", words.basis(figures), figures["gain"]))
            entries.append((f"GAUC over {rival}", groups, figures.get("ranking_gain")))
    return _dots(entries)


def by_slice(slices: Mapping[str, Mapping[str, Any]], key: str) -> Dots | None:
    """The gain under `key` of each slice that is large enough."""
    large = tables.large_slices(slices)
    return _dots(
        [(name[: tables.MOST_LABEL_CHARACTERS], words.basis(own), own.get(key)) for name, own in large.items()]
    )


def importance(results: RunResults) -> list[Bar]:
    """The AUC that is lost without each column, with the source's part of it first."""
    longest = max([*results.importance.values(), 1e-9])
    bars = []
    for name, lost in results.importance.items():
        part = tables.source_part(results, name) or 0.0
        bars.append(Bar(name, f"{lost:.4f}", max(lost, 0) / longest, part / longest))
    return bars


def odds(entries: list[dict[str, Any]]) -> list[Bar]:
    """The position bias of a column whose values have no order."""
    longest = max(entry["odds"] for entry in entries)
    return [
        Bar(entry["value"][: tables.MOST_LABEL_CHARACTERS], f"{entry['odds']:.2f}", entry["odds"] / longest)
        for entry in entries
    ]
