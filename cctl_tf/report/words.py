"""A run's results in words, for the terminal and the page alike."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cctl_tf.errors import Note, Say
from cctl_tf.evaluation.intervals import NEGLIGIBLE
from cctl_tf.evaluation.metrics import LEAST_CLICKS_TO_COMPARE
from cctl_tf.evaluation.top_lists import POPULAR, TOP
from cctl_tf.report import tables
from cctl_tf.report.results import Publication, RunResults
from cctl_tf.report.tables import aligned, interval

_MOST_COLUMNS = 25  # About one screen of a terminal
_MOST_SEGMENTS = 5  # They are listed on one line.
_MOST_VALUE_CHARACTERS = 40  # A value from the logs may be of any length.

# The directions of a gain, worded as a verdict states them.
_BETTER = "better"
_UNCLEAR = "not clearly different"
_WORSE = "worse"


class Verdict(NamedTuple):
    """A short answer, and the evidence."""

    answer: str
    evidence: str

    def __str__(self) -> str:
        return f"{self.answer} {self.evidence}"


def tell_data(summary: Mapping[str, Any], say: Say) -> None:
    """Says what the prepared data holds: its splits, its columns, and any notes on it."""
    header, *columns = tables.columns(summary)
    text = f"{aligned(tables.splits(summary))}\n\n{aligned([header, *columns[:_MOST_COLUMNS]])}"
    if len(columns) > _MOST_COLUMNS:
        text += f"\nand {len(columns) - _MOST_COLUMNS} more columns"
    say(f"{text}\n")
    for note in summary["notes"]:
        say(Note(note))


def comparing_caveats(has_events: bool, has_target: bool) -> list[str]:
    """What the figures of `compare` and `tune` are of, where that is not the target's clicks."""
    caveats = []
    if has_events:
        caveats.append(
            "These figures set each event against a few drawn items, and the scores are no probabilities. "
            "`train` measures top lists over the whole catalogue."
        )
    if not has_target:
        caveats.append(
            "There is no --target, so these figures are of held-out source rows, and target_only has learnt from "
            "copies of the source. A gain over it says nothing of transfer."
        )
    return caveats


def direction(gain: Mapping[str, float]) -> str:
    """Calls a gain better or worse only if it is not negligible and its whole interval is on one side of zero."""
    if abs(gain["value"]) < NEGLIGIBLE:
        return _UNCLEAR
    if gain["low"] > 0:
        return _BETTER
    if gain["high"] < 0:
        return _WORSE
    return _UNCLEAR


def answer(gain: Mapping[str, float]) -> str:
    """To "is it better?", by one gain."""
    return {_BETTER: "Yes.", _UNCLEAR: "Not clearly.", _WORSE: "No, it is worse."}[direction(gain)]


def judge(gain: Mapping[str, float] | None, ranking: Mapping[str, float] | None, rows: str, within: str) -> Verdict:
    """Says whether one model is better than another. It is a plain yes only if each gain given is beyond chance.

    Args:
        gain, ranking: The gains in AUC and in GAUC, with their intervals.
        rows: What to call the rows that they were measured on.
        within: What to call the groups of the GAUC, such as "user".
    """
    if not gain:
        return Verdict("Not clearly.", f"The {rows} are all of one class.")
    directions = {direction(gain)}
    evidence = f"AUC {interval(gain)}"
    if ranking:
        directions.add(direction(ranking))
        evidence += f", and ranking within each {within} is {direction(ranking)}: GAUC {interval(ranking)}"
    if directions == {_BETTER}:
        answer = "Yes."
    elif _BETTER in directions:
        answer = "Partly."
    elif _WORSE in directions:
        answer = "No, it is worse."
    else:
        answer = "Not clearly."
    return Verdict(answer, f"{evidence}. The intervals are 95%, on {rows}.")


def basis(figures: Mapping[str, Any], kind: str = "") -> str:
    """Says how many rows, and of how many users, some figures rest on."""
    rows = " ".join(filter(None, [f"{figures['rows']:,}", kind, "rows"]))
    return f"{rows} of {figures['users']:,} users" if figures.get("users") else rows


def _judged_rows(results: RunResults, figures: Mapping[str, Any] | None = None) -> str:
    """Names the rows that a run's verdicts were measured on, and counts them if their `figures` are given."""
    kind = "test" if results.verdict["split"] == "test" else "validation"
    rows = basis(figures, kind) if figures else f"{kind} rows"
    return rows if kind == "test" else f"{rows}, which also steered the run and so flatter it"


def _against(results: RunResults, other: Mapping[str, Any]) -> Verdict:
    return judge(other["gain"], other["ranking_gain"], _judged_rows(results, other), results.ranked_within)


def item_rate_verdict(results: RunResults) -> Verdict:
    """The answer to "is it better than the item's click rate?"."""
    assert results.item_rate
    return _against(results, results.item_rate)


def baseline_verdict(results: RunResults) -> Verdict:
    """The answer to "is it better than the baseline?"."""
    assert results.baseline
    return _against(results, results.baseline)


def verdict(results: RunResults, label: str | None = None) -> Verdict:
    """The answer to "did the source help?", for the first label unless another is named."""
    if not results.has_target:
        return Verdict("Not measured.", "There are no target rows yet.")
    if results.ranking and "control" in results.ranking["gain_over"]:
        return _by_top_lists(results, "control", "a model of the target alone")
    measured = results.labels[label]["verdict"] if label else results.verdict
    if not measured["gain"]:
        has_control = "control" in (results.models or {})
        reason = "The rows are all of one class." if has_control else "No target-only control was trained."
        return Verdict("Not measured.", reason)

    models = results.labels[label]["models"] if label else results.models
    figures = models["model"][measured["split"]]
    rows = figures["rows"]
    clicks = figures["clicks"]
    if min(clicks, rows - clicks) < LEAST_CLICKS_TO_COMPARE:
        return Verdict("Not clearly.", f"The {rows:,} held-out rows have too few clicks, or non-clicks, to tell.")

    judged = judge(
        measured["gain"], measured.get("ranking_gain"), _judged_rows(results, figures), results.ranked_within
    )
    answer = judged.answer.replace("it is worse", "it hurt")
    evidence = f"Against a model of the target alone, {judged.evidence}"
    if measured["split"] == "test" and results.choice and not label:
        evidence += f" Validation rows, which choose the export, gave {results.choice['value']:+.4f}."
    return Verdict(answer, evidence)


def _by_top_lists(results: RunResults, other: str, description: str) -> Verdict:
    assert results.ranking
    gain = results.ranking["gain_over"][other]
    evidence = (
        f"Against {description}, NDCG at {TOP} {interval(gain)}. The interval is 95%, on {_judged_rows(results)}."
    )
    return Verdict(answer(gain), evidence)


def popular_verdict(results: RunResults) -> Verdict:
    """The answer to "is it better than the most popular items?"."""
    return _by_top_lists(results, POPULAR, "those")


def performance(results: RunResults) -> str:
    """The export's own figures, in a sentence."""
    figures = results.models["export" if results.keeps_source_ids else results.exported][results.verdict["split"]]
    text = f"The model has an AUC of {tables.figure(figures['auc'])}"
    if figures["predicted_over_observed"]:
        text += f", and predicts {figures['predicted_over_observed']:.2f} clicks for each one observed"
    return f"{text}."


def scope(results: RunResults) -> list[str]:
    """What the figures and the scores are of, where that is not the target's clicks."""
    remarks = []
    if not results.has_target:
        remarks.append(
            "There was no --target. The figures are of held-out source rows, read as the new surface's would be, and "
            "the scores have the sources' level. Neither says how the model will do there."
        )
    if results.updating:
        updating = results.updating
        remarks.append(
            f"Held-out rows were replayed with an update every {updating['every']}. With no updates the AUC is "
            f"{tables.figure(updating['frozen_auc'])}, so updating gains {interval(updating['gain'])}."
        )
    if results.ranking:
        remarks.append("The logs hold events alone, so a score ranks items for a user and is not a probability.")
    return remarks


def exported(results: RunResults) -> str:
    """Says which model was exported and what it uses of the source, in words that follow "Exported"."""
    if results.exported == "control":
        nights = " of this run and those before it" if results.routes["carried"] else ""
        chosen = f"the target-only control, as it was ahead on the validation rows{nights}."
        if results.keeps_source_ids:
            return f"{chosen} The {results.models['model']['method']} model scores ids that only the source knows."
        return f"{chosen} It uses nothing of the source."
    routes = results.routes
    used = []
    if routes["rows"] == "selected" and (routes["share_taken"] or routes["carried"]):
        used.append(f"rows (mean weight {results.trust['mean']:.2f})" if results.trust else "rows")
    elif routes["rows"] not in ("selected", "none"):
        used.append("rows")
    if routes["statistics"]:
        used.append("target encodings")
    if routes.get("events"):
        used.append("events in collaborative filtering")
    method = results.models["model"]["method"]
    if used:
        return f"the {method} model, which uses the source's {' and '.join(used)}."
    if routes["rows"] == "none":
        return f"the {method} model, which uses nothing of the source."
    return f"the {method} model."


def distrusted(results: RunResults) -> list[str]:
    """Describes the segments of the source that the evidence is against beyond chance, the largest first."""
    descriptions = []
    for segment in (results.trust or {}).get("distrusted", []):
        conditions = [
            f"{name} = {value[:_MOST_VALUE_CHARACTERS] or '(empty)'}" for name, value in segment["values"].items()
        ]
        descriptions.append(f"{' and '.join(conditions) or 'all of them'} (weight {segment['weight']:.2f})")
    if len(descriptions) > _MOST_SEGMENTS:
        return [*descriptions[:_MOST_SEGMENTS], f"and {len(descriptions) - _MOST_SEGMENTS} more"]
    return descriptions


def closing_summary(results: RunResults, report: str) -> str:
    """Returns what `train` prints at its end: the figures, the verdicts, and the paths of the model and `report`."""
    lines = scope(results)
    if results.ranking:
        lines.append(f"Is it better than the most popular items? {popular_verdict(results)}")
    if results.baseline:
        lines.append(f"Is it better than the baseline? {baseline_verdict(results)}")
    elif results.item_rate:
        lines.append(f"Is it better than the item's click rate? {item_rate_verdict(results)}")
    lines.append(f"Did the source help? {verdict(results)}")
    for name in list(results.labels)[1:]:
        lines.append(_further_label(results, name))
    if len(results.sources) > 1:
        _, *source_rows = tables.sources(results)
        sources = [f"{name} ({rows} rows, weight {weight})" for name, rows, weight in source_rows]
        lines.append(f"Sources: {', '.join(sources)}")
    if segments := distrusted(results):
        lines.append(f"Least trusted source rows: {', '.join(segments)}")
    lines.append(f"Exported {exported(results)}")
    if results.refit:
        lines.append(refit(results))
    paths = [publication(results.export, results.publication), f"Report: {report}"]
    return "\n".join([aligned(tables.headline(results)), "", *map(tables.printable, lines), *paths])


def refit(results: RunResults) -> str:
    """Says which held-out rows the export has learnt."""
    splits = [{"valid": "validation"}.get(split, split) for split in results.refit_splits or ()]
    rows = f"the {' and '.join(splits)} rows" if splits else "the source rows that were kept out"
    return f"It was then refitted on {rows}; the figures are from before that."


def gate(offered: Publication) -> str:
    """Says what was live, and what the check before publishing decided."""
    decision = f"Published as {offered.published}." if offered.published else "Not published."
    live = f"{offered.live} was live." if offered.live else "" if offered.note else "No other version was live."
    return " ".join(filter(None, [decision, live, offered.note]))


def update(result: Mapping[str, Any]) -> str:
    """Formats what `update` returned."""
    if result["held_back"]:
        return f"NOT counted. {result['note']} --force counts these rows all the same."
    counted = " and ".join(f"{count:,} {domain}" for domain, count in result["rows"].items())
    lines = [f"Counted {counted} rows." if counted else "There are no new rows.", f"Model:  {result['export']}"]
    if "published" in result:
        lines.append(
            f"Published as {result['published']}." if result["published"] else f"NOT published. {result['note']}"
        )
    return "\n".join(lines)


def _further_label(results: RunResults, name: str) -> str:
    """Returns one line on a label after the first: its AUC, and whether the source helped."""
    label = results.labels[name]
    split = "test" if label["test_auc"] else "valid"
    auc = tables.figure(label[f"{split}_auc"])
    rows = label["models"]["model"][split]["rows"]
    answer = verdict(results, name).answer
    return f"For {name}, with an AUC of {auc} on {rows:,} rows: {answer} Gain {interval(label['verdict']['gain'])}."


def publication(export: str, offered: Publication | None) -> str:
    """Says where the export is and, if it was offered to a base path, whether it was published there."""
    line = f"Model:  {export}"
    if not offered:
        return line
    if offered.published:
        return f"{line}\nPublished as {offered.published}. {offered.note}".rstrip()
    return f"{line}\nNOT published. {offered.note} `cctl-tf export --force` publishes it all the same."


def evaluation(figures: Mapping[str, Any]) -> str:
    """Formats what `evaluate` returned."""
    if "lists" in figures:
        return aligned(tables.top_lists(figures, {}))
    rows = dict(figures.get("labels") or {"export": figures})
    if "baseline" in figures:
        rows["baseline"] = figures["baseline"]
    parts = [aligned(tables.figures(rows))]
    if baseline := figures.get("baseline"):
        answer = judge(baseline["gain"], baseline["ranking_gain"], basis(baseline), "group")
        parts.append(f"Is it better than the baseline? {answer}")
    for name, slices in figures.get("slices", {}).items():
        large = tables.large_slices(slices)
        table = aligned(tables.figures(large, name, brief=True)) if large else f"{name}:"
        parts.append(f"{table}\n{small_slices(slices)}".rstrip())
    return "\n\n".join(parts)


def small_slices(slices: Mapping[str, Mapping[str, Any]]) -> str:
    """Says what `tables.large_slices` leaves out, if anything."""
    small = slices.keys() - tables.large_slices(slices).keys()
    if not small:
        return ""
    rows = sum(slices[name]["rows"] for name in small)
    count = "1 slice" if len(small) == 1 else f"{len(small)} slices"
    return f"Left out as too small to measure: {count}, with {rows:,} rows."


def comparison(rows: Sequence[Mapping[str, Any]]) -> str:
    """Formats a comparison of methods, with a warning if it had no test rows."""
    caveat = "" if rows[0]["rows"] == "test" else "\nThese validation rows also steered the runs, and so flatter them."
    return aligned(tables.comparison(rows)) + caveat
