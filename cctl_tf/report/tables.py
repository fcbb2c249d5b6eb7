"""A run's results as tables of text, for the terminal and the page alike. The first row is the header."""

from collections.abc import Mapping, Sequence
from typing import Any

from cctl_tf.report.results import RunResults

Table = list[list[str]]
_SPLITS = {"source": "source", "target": "target, train", "valid": "target, validation", "test": "target, test"}
_HELD_OUT = {"valid": "validation", "test": "test"}
_FIGURES = {
    "auc": "AUC",
    "gauc": "GAUC",
    "ndcg": "NDCG",
    "log_loss": "log loss",
    "predicted_over_observed": "predicted/observed",
}
_GAINS = {"baseline_gain": "AUC over the baseline", "gain": "AUC from the source"}


def figure(value: float | None, spec: str = ".4f") -> str:
    return "–" if value is None else format(value, spec)


def interval(gain: Mapping[str, float] | None) -> str:
    return f"{gain['value']:+.4f} ({gain['low']:+.4f} to {gain['high']:+.4f})" if gain else "–"


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)


def aligned(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in table)
    return "\n".join(printable(line.rstrip()) for line in lines)


def splits(summary: Mapping[str, Any]) -> Table:
    found = {
        label: split for name, label in _SPLITS.items() if (split := summary["splits"].get(name)) and split["rows"]
    }
    rows = [[label, f"{split['rows']:,}", f"{split['rate']:.2%}", split["span"]] for label, split in found.items()]
    return [row[: 4 if rows[0][3] else 3] for row in [["data", "rows", "click rate", "time (UTC)"], *rows]]


def columns(summary: Mapping[str, Any]) -> Table:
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


def figures(rows: Mapping[str, Mapping[str, Any]], title: str = "", brief: bool = False) -> Table:
    """A row for each entry's figures, with any gains that the entries have."""
    shown = {
        key: name for key, name in _FIGURES.items() if not brief or key in ("auc", "gauc", "predicted_over_observed")
    }
    gains = {key: name for key, name in _GAINS.items() if brief and any(key in found for found in rows.values())}
    body = [
        [
            label[:60],
            f"{found['rows']:,}",
            *(figure(found.get(key)) for key in shown),
            *(interval(found[key]) for key in gains),
        ]
        for label, found in rows.items()
    ]
    return [[title, "rows", *shown.values(), *gains.values()], *body]


def models(results: RunResults, label: str | None = None) -> Table:
    """Each model on each held-out split, for one label; by default the first, with the baseline."""
    each = results.labels[label]["models"] if label else results.models
    rows = {
        f"{m['method']}, {word}": m[split] for split, word in _HELD_OUT.items() for m in each.values() if split in m
    }
    if results.baseline and not label:
        rows[f"baseline, {_HELD_OUT[results.verdict['split']]}"] = results.baseline
    return figures(rows, label or "")


def sources(results: RunResults) -> Table:
    body = [[name, f"{source['rows']:,}", figure(source["weight"], ".2f")] for name, source in results.sources.items()]
    return [["source", "rows", "mean weight"], *body]


def importance(results: RunResults) -> Table:
    lent = results.importance_from_source
    body = [
        [name, f"{value:+.4f}", *([f"{lent[name]:+.4f}"] if lent else [])] for name, value in results.importance.items()
    ]
    return [["column", "AUC lost without it", *(["of which from the source"] if lent else [])], *body]


def cohorts(results: RunResults) -> Table:
    body = [
        [one["history"], f"{one['rows']:,}", figure(one["model"]), figure(one["control"])] for one in results.cohorts
    ]
    return [["target history", "rows", "AUC with the source", "without"], *body]


def comparison(rows: Sequence[Mapping[str, Any]]) -> Table:
    def between(row: Mapping[str, Any], key: str) -> str:
        return (
            "–"
            if row[key] is None
            else interval({"value": row[key], "low": row[f"{key}_low"], "high": row[f"{key}_high"]})
        )

    gains = {"gain": "over target_only (95%)"} | ({"worth": "the source's worth (95%)"} if "worth" in rows[0] else {})
    body = [
        [
            row["method"],
            figure(row.get("valid_auc")),
            f"{row['auc']:.4f}" + (f" ± {row['auc_sd']:.4f}" if row["seeds"] > 1 else ""),
            f"{row['log_loss']:.4f}",
            *(between(row, key) for key in gains),
        ]
        for row in rows
    ]
    seeds = "1 seed" if rows[0]["seeds"] == 1 else f"{rows[0]['seeds']} seeds"
    return [
        ["method", "validation AUC", f"{_HELD_OUT[rows[0]['rows']]} AUC ({seeds})", "log loss", *gains.values()],
        *body,
    ]
