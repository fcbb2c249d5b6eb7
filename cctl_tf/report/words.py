"""A run's results in words, for the terminal and the page alike."""

from collections.abc import Mapping, Sequence
from typing import Any

from cctl_tf.errors import Note, Say
from cctl_tf.report.results import Publication, RunResults

_SPLITS = {"source": "source", "target": "target, train", "valid": "target, validation", "test": "target, test"}
_MOST_COLUMNS = 25
_LOW_WEIGHT = 0.5  # Of the column's best value.
_NOTABLE_SHARE = 0.01
_NOTABLE_ROWS = 100
_LEAST_CLICKS = 10

Table = list[list[str]]


def figure(value: float | None, spec: str = ".4f") -> str:
    return "–" if value is None else format(value, spec)


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)


def aligned(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in table)
    return "\n".join(_printable(line.rstrip()) for line in lines)


def split_table(summary: Mapping[str, Any]) -> Table:
    splits = {label: summary["splits"][name] for name, label in _SPLITS.items() if name in summary["splits"]}
    rows = [[label, f"{split['rows']:,}", f"{split['rate']:.2%}", split["span"]] for label, split in splits.items()]
    rows = [row for row in rows if row[1] != "0"]
    return [row[: 4 if rows[0][3] else 3] for row in [["data", "rows", "click rate", "time (UTC)"], *rows]]


def column_table(summary: Mapping[str, Any]) -> Table:
    def ids(column: Mapping[str, Any], domain: str) -> str:
        return f"{column[domain]:,}" if domain in column else "yes" if domain in column["domains"] else "–"

    rows = [
        [
            column["name"],
            column["kind"] + (", shared" if column.get("shared") else ""),
            ids(column, "source"),
            ids(column, "target"),
            figure(column.get("overlap"), ".0%"),
            figure(column.get("unknown"), ".0%"),
        ]
        for column in summary["columns"]
    ]
    return [["column", "kind", "source ids", "target ids", "overlap", "unknown in validation"], *rows]


def tell_data(summary: Mapping[str, Any], say: Say) -> None:
    columns = column_table(summary)
    more = f"\nand {len(columns) - 1 - _MOST_COLUMNS} more columns" if len(columns) > _MOST_COLUMNS + 1 else ""
    say(f"{aligned(split_table(summary))}\n\n{aligned(columns[: _MOST_COLUMNS + 1])}{more}\n")
    for note in summary["notes"]:
        say(Note(note))


def verdict(results: RunResults) -> tuple[str, str]:
    """The answer to "did the source help?", and the evidence."""
    gain, on_test = results.verdict["gain"], results.verdict["split"] == "test"
    if not gain:
        return "Not measured.", "No target-only control was trained beside this model."
    split = results.data["splits"][results.verdict["split"]]
    if split["rows"] * min(split["rate"], 1 - split["rate"]) < _LEAST_CLICKS:
        return "Not clearly.", f"The {split['rows']:,} held-out rows have too few clicks, or non-clicks, to tell."
    answer = "Yes." if gain["low"] > 0 else "No, it hurt." if gain["high"] < 0 else "Not clearly."
    rows = "test rows" if on_test else "validation rows, which also steered the run and so flatter it"
    evidence = (
        f"AUC {gain['value']:+.4f} against a model of the target alone "
        f"(95% interval {gain['low']:+.4f} to {gain['high']:+.4f}), on {rows}."
    )
    if on_test and (choice := results.choice):
        evidence += f" Validation rows, which choose the export, gave {choice['value']:+.4f}."
        if answer == ("Yes." if results.exported == "control" else "No, it hurt."):
            return "Not clearly.", f"{evidence} The two disagree."
    return answer, evidence


def exported(results: RunResults) -> str:
    """Which model was chosen, and by which routes the source reaches it."""
    if results.exported == "control":
        return "the target-only control, as transfer was not ahead on validation rows. It uses nothing of the source."
    routes, used = results.routes, []
    if routes["rows"] == "selected" and (routes["share_taken"] or routes["carried"]):
        used.append(f"rows (mean weight {results.trust['mean']:.2f})" if results.trust else "rows")
    elif routes["rows"] in ("pooled", "pretrained"):
        used.append("rows")
    if routes["statistics"]:
        used.append("id statistics")
    method = results.models["model"]["method"]
    if used:
        return f"the {method} model, which uses the source's {' and '.join(used)}."
    return f"the {method} model" + (", which uses nothing of the source." if routes["rows"] == "none" else ".")


def is_low(entry: Mapping[str, Any], entries: Sequence[Mapping[str, Any]]) -> bool:
    return bool(entry["weight"] < _LOW_WEIGHT * entries[-1]["weight"])


def distrusted(results: RunResults) -> list[str]:
    """Values whose rows get far less weight than others of their column, the lowest first."""
    least = max(_NOTABLE_SHARE, _NOTABLE_ROWS / max(results.data["splits"]["source"]["rows"], 1))
    low = [
        (entry["weight"], f"{name} = {entry['value'][:40] or '(empty)'} (weight {entry['weight']:.2f})")
        for name, entries in (results.trust or {}).get("columns", {}).items()
        for entry in entries
        if entry["share"] >= least and is_low(entry, entries)
    ]
    return [text for _, text in sorted(low)[:5]]


def metric_table(rows: Mapping[str, Mapping[str, Any]]) -> Table:
    names = {"auc": "AUC", "gauc": "GAUC", "log_loss": "log loss", "predicted_over_observed": "predicted/observed"}
    body = [[label, f"{found['rows']:,}", *(figure(found[key]) for key in names)] for label, found in rows.items()]
    return [["", "rows", *names.values()], *body]


def model_table(results: RunResults) -> Table:
    splits = {"valid": "validation", "test": "test"}
    models = results.models.values()
    return metric_table({f"{m['method']}, {splits[s]}": m[s] for s in splits for m in models if s in m})


def cohort_table(results: RunResults) -> Table:
    body = [
        [
            cohort["history"],
            f"{cohort['rows']:,}",
            figure(cohort["model"]),
            figure(cohort["control"]),
            figure(cohort["model"] and cohort["model"] - cohort["control"], "+.4f"),
        ]
        for cohort in results.cohorts
    ]
    return [["target history", "rows", "with the source", "without", "gain"], *body]


def closing_summary(results: RunResults, report: str) -> str:
    lines = [aligned(model_table(results)), "", "Did the source help? " + " ".join(verdict(results))]
    if low := distrusted(results):
        lines.append(_printable(f"Least trusted source rows: {', '.join(low)}"))
    lines.append(f"Exported {exported(results)}")
    if results.refit:
        lines.append("It was then refitted on the held-out rows; the figures above are from before that.")
    return "\n".join([*lines, publication(results.export, results.publication), f"Report: {report}"])


def publication(export: str, offered: Publication | None) -> str:
    line = f"Model:  {export}"
    if not offered:
        return line
    if offered.published:
        return f"{line}\nPublished as {offered.published}. {offered.note}".rstrip()
    return f"{line}\nNOT published. {offered.note} `cctl-tf export --force` publishes it all the same."


def comparison_table(rows: Sequence[Mapping[str, Any]]) -> Table:
    split = "test" if rows[0]["rows"] == "test" else "validation"
    body = [
        [
            row["method"],
            f"{row['auc']:.4f}" + f" ± {row['auc_sd']:.4f}" * (row["seeds"] > 1),
            f"{row['log_loss']:.4f}",
            f"{row['gain']:+.4f}",
            f"{row['gain_low']:+.4f} to {row['gain_high']:+.4f}",
        ]
        for row in rows
    ]
    seeds = f"{rows[0]['seeds']} seed{'s' * (rows[0]['seeds'] > 1)}"
    return [["method", f"{split} AUC ({seeds})", "log loss", "over target_only", "95% interval"], *body]


def comparison(rows: Sequence[Mapping[str, Any]]) -> str:
    caveat = "" if rows[0]["rows"] == "test" else "\nThese validation rows also steered the runs, and so flatter them."
    return aligned(comparison_table(rows)) + caveat
