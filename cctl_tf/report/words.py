"""A run's results in words, for the terminal and the page alike."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cctl_tf.errors import Note, Say
from cctl_tf.evaluation.intervals import NEGLIGIBLE
from cctl_tf.evaluation.metrics import LEAST_CLICKS_TO_COMPARE
from cctl_tf.report import tables
from cctl_tf.report.results import Publication, RunResults
from cctl_tf.report.tables import aligned, interval

_MOST_COLUMNS = 25
_MOST_SEGMENTS = 5


class Verdict(NamedTuple):
    """A short answer, and the evidence."""

    answer: str
    evidence: str

    def __str__(self) -> str:
        return f"{self.answer} {self.evidence}"


def tell_data(summary: Mapping[str, Any], say: Say) -> None:
    columns = tables.columns(summary)
    more = f"\nand {len(columns) - 1 - _MOST_COLUMNS} more columns" if len(columns) > _MOST_COLUMNS + 1 else ""
    say(f"{aligned(tables.splits(summary))}\n\n{aligned(columns[: _MOST_COLUMNS + 1])}{more}\n")
    for note in summary["notes"]:
        say(Note(note))


def _direction(gain: Mapping[str, float]) -> int:
    if abs(gain["value"]) < NEGLIGIBLE:
        return 0
    return 1 if gain["low"] > 0 else -1 if gain["high"] < 0 else 0


def judge(gain: Mapping[str, float] | None, ranking: Mapping[str, float] | None, rows: str, within: str) -> Verdict:
    """From the gains in AUC and in GAUC. It is a plain yes only if both are beyond chance."""
    if not gain:
        return Verdict("Not clearly.", f"The {rows} are all of one class.")
    found = {_direction(one) for one in (gain, ranking) if one}
    answer = (
        "Yes." if found == {1} else "Partly." if 1 in found else "No, it is worse." if -1 in found else "Not clearly."
    )
    evidence = f"AUC {interval(gain)}"
    if ranking:
        moved = {1: "better", 0: "not clearly different", -1: "worse"}[_direction(ranking)]
        evidence += f", and ranking within a {within} is {moved}: GAUC {interval(ranking)}"
    return Verdict(answer, f"{evidence}. The intervals are 95%, on {rows}.")


def _rows(results: RunResults) -> str:
    on_test = results.verdict["split"] == "test"
    return "test rows" if on_test else "validation rows, which also steered the run and so flatter it"


def baseline_verdict(results: RunResults) -> Verdict:
    """The answer to "is it better than the baseline?"."""
    assert results.baseline
    return judge(results.baseline["gain"], results.baseline["ranking_gain"], _rows(results), results.ranked_within)


def verdict(results: RunResults, label: str | None = None) -> Verdict:
    """The answer to "did the source help?", for the first label unless another is named."""
    found = results.labels[label]["verdict"] if label else results.verdict
    if not found["gain"]:
        has_control = "control" in (results.models or {})
        return Verdict(
            "Not measured.", "The rows are all of one class." if has_control else "No target-only control was trained."
        )
    split = results.data["splits"][found["split"]]
    figures = (
        (results.labels[label]["models"] if label else results.models or {}).get("model", {}).get(found["split"], {})
    )
    rows = figures.get("rows", split["rows"])
    clicks = figures.get("clicks", rows * split["rate"])  # Format 2 has only the rate.
    if min(clicks, rows - clicks) < LEAST_CLICKS_TO_COMPARE:
        return Verdict("Not clearly.", f"The {rows:,} held-out rows have too few clicks, or non-clicks, to tell.")
    answer, evidence = judge(found["gain"], found.get("ranking_gain"), _rows(results), results.ranked_within)
    answer, evidence = answer.replace("it is worse", "it hurt"), f"Against a model of the target alone, {evidence}"
    if found["split"] == "test" and results.choice and not label:
        evidence += f" Validation rows, which choose the export, gave {results.choice['value']:+.4f}."
    return Verdict(answer, evidence)


def exported(results: RunResults) -> str:
    """Which model was chosen, and by which routes the source reaches it."""
    if results.exported == "control":
        nights = " of this run and those before it" if results.routes["carried"] else ""
        chosen = f"the target-only control, as it was ahead on the validation rows{nights}."
        if results.keeps_source_ids:
            return f"{chosen} The {results.models['model']['method']} model scores ids that only the source knows."
        return f"{chosen} It uses nothing of the source."
    routes, used = results.routes, []
    if routes["rows"] == "selected" and (routes["share_taken"] or routes["carried"]):
        used.append(f"rows (mean weight {results.trust['mean']:.2f})" if results.trust else "rows")
    elif routes["rows"] not in ("selected", "none"):
        used.append("rows")
    if routes["statistics"]:
        used.append("target encodings")
    method = results.models["model"]["method"]
    if used:
        return f"the {method} model, which uses the source's {' and '.join(used)}."
    return f"the {method} model" + (", which uses nothing of the source." if routes["rows"] == "none" else ".")


def distrusted(results: RunResults) -> list[str]:
    """The parts of the source that the evidence is against beyond chance, the largest first."""
    found = []
    for segment in (results.trust or {}).get("distrusted", []):
        parts = (f"{name} = {value[:40] or '(empty)'}" for name, value in segment["values"].items())
        found.append(f"{' and '.join(parts) or 'all of them'} (weight {segment['weight']:.2f})")
    return found[:_MOST_SEGMENTS] + ([f"and {len(found) - _MOST_SEGMENTS} more"] if len(found) > _MOST_SEGMENTS else [])


def closing_summary(results: RunResults, report: str) -> str:
    lines = []
    if results.baseline:
        lines.append(f"Is it better than the baseline? {baseline_verdict(results)}")
    lines.append(f"Did the source help? {verdict(results)}")
    for name, label in list(results.labels.items())[1:]:
        own = tables.figure(label["test_auc"] or label["valid_auc"])
        rows = label["models"]["model"]["test" if label["test_auc"] else "valid"]["rows"]
        lines.append(
            f"For {name}, with an AUC of {own} on {rows:,} rows: {verdict(results, name).answer} "
            f"Gain {interval(label['verdict']['gain'])}."
        )
    if len(results.sources) > 1:
        each = (f"{name} ({rows} rows, weight {weight})" for name, rows, weight in tables.sources(results)[1:])
        lines.append(f"Sources: {', '.join(each)}")
    if low := distrusted(results):
        lines.append(f"Least trusted source rows: {', '.join(low)}")
    lines.append(f"Exported {exported(results)}")
    if results.refit:
        lines.append("It was then refitted on the held-out rows; the figures above are from before that.")
    ending = publication(results.export, results.publication), f"Report: {report}"
    return "\n".join([aligned(tables.models(results)), "", *map(tables.printable, lines), *ending])


def publication(export: str, offered: Publication | None) -> str:
    line = f"Model:  {export}"
    if not offered:
        return line
    if offered.published:
        return f"{line}\nPublished as {offered.published}. {offered.note}".rstrip()
    return f"{line}\nNOT published. {offered.note} `cctl-tf export --force` publishes it all the same."


def evaluation(found: Mapping[str, Any]) -> str:
    """What `evaluate` returned."""
    rows = (found.get("labels") or {"export": found}) | ({"baseline": found["baseline"]} if "baseline" in found else {})
    parts = [aligned(tables.figures(rows))]
    if baseline := found.get("baseline"):
        answer = judge(baseline["gain"], baseline["ranking_gain"], "these rows", "group")
        parts.append(f"Is it better than the baseline? {answer}")
    parts += [aligned(tables.figures(slices, name, brief=True)) for name, slices in found.get("slices", {}).items()]
    return "\n\n".join(parts)


def comparison(rows: Sequence[Mapping[str, Any]]) -> str:
    caveat = "" if rows[0]["rows"] == "test" else "\nThese validation rows also steered the runs, and so flatter them."
    return aligned(tables.comparison(rows)) + caveat
