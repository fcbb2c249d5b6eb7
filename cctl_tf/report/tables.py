"""A run's results as tables of text, for the terminal and the page alike. The first row is the header."""

from collections.abc import Mapping, Sequence
from typing import Any

from cctl_tf.evaluation.metrics import LEAST_CLICKS_TO_COMPARE
from cctl_tf.evaluation.top_lists import POPULAR, TOP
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
_BRIEF_FIGURES = ("auc", "gauc", "predicted_over_observed")  # They leave room for the gains.
_GAINS = {"baseline_gain": "AUC over the baseline", "gain": "AUC from the source"}
_LEAST_SLICE_ROWS = 100  # With fewer, even a balanced slice has an AUC that is uncertain by more than 0.1.
ITEM_RATE = "item's click rate"
MOST_LABEL_CHARACTERS = 60  # A slice's label is a value from the logs, which may be of any length.


def figure(value: float | None, spec: str = ".4f") -> str:
    """Formats a number, or gives a dash for None."""
    return "–" if value is None else format(value, spec)


def interval(gain: Mapping[str, float] | None) -> str:
    """Formats a difference with its confidence interval, or gives a dash for None."""
    return f"{gain['value']:+.4f} ({gain['low']:+.4f} to {gain['high']:+.4f})" if gain else "–"


def printable(text: str) -> str:
    """Replaces control characters, so that text from the logs cannot act on a terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)


def aligned(table: Table) -> str:
    """Lays a table out as lines of text, with each column padded to its widest cell."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in table)
    return "\n".join(printable(line.rstrip()) for line in lines)


def splits(summary: Mapping[str, Any]) -> Table:
    """Each split's rows and click rate, and its span of time if the logs have times."""
    header = ["data", "rows", "click rate", "time (UTC)"]
    body = []
    for name, label in _SPLITS.items():
        split = summary["splits"].get(name)
        if split and split["rows"]:
            body.append([label, f"{split['rows']:,}", figure(split["rate"], ".2%"), split["span"]])
    has_times = bool(body[0][-1])
    return [row if has_times else row[:-1] for row in [header, *body]]


def columns(summary: Mapping[str, Any]) -> Table:
    """Each column's kind, its number of ids in each domain, their overlap, and the share unknown in validation."""

    def ids(column: Mapping[str, Any], domain: str) -> str:
        if domain in column:
            return f"{column[domain]:,}"
        return "yes" if domain in column["domains"] else "–"  # A column with no ids is just present or absent.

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


def large_slices(slices: Mapping[str, Mapping[str, Any]]) -> dict[str, Mapping[str, Any]]:
    """Those with enough rows, clicks and non-clicks for their figures to mean something."""

    def is_large(entry: Mapping[str, Any]) -> bool:
        rarer = min(entry["clicks"], entry["rows"] - entry["clicks"])
        return entry["rows"] >= _LEAST_SLICE_ROWS and rarer >= LEAST_CLICKS_TO_COMPARE

    return {name: entry for name, entry in slices.items() if is_large(entry)}


def figures(rows: Mapping[str, Mapping[str, Any]], title: str = "", brief: bool = False) -> Table:
    """A row for each entry's figures. A `brief` table has fewer of them, and adds any gains that the entries have.

    "groups" are the users or requests that have both classes, and so count in GAUC and NDCG.
    """
    shown = _FIGURES
    gains = {}
    if brief:
        shown = {key: _FIGURES[key] for key in _BRIEF_FIGURES}
        gains = {key: name for key, name in _GAINS.items() if any(key in entry for entry in rows.values())}
    body = [
        [
            label[:MOST_LABEL_CHARACTERS],
            f"{entry['rows']:,}",
            figure(entry.get("groups"), ","),
            *(figure(entry.get(key)) for key in shown),
            *(interval(entry[key]) for key in gains),
        ]
        for label, entry in rows.items()
    ]
    return [[title, "rows", "groups", *shown.values(), *gains.values()], *body]


def models(results: RunResults, label: str | None = None) -> Table:
    """Each model on each held-out split, for one label; by default the first, with the baselines."""
    label_models = results.labels[label]["models"] if label else results.models
    rows = {}
    for split, split_name in _HELD_OUT.items():
        for model in label_models.values():
            if split in model:
                rows[f"{model['method']}, {split_name}"] = model[split]
    if results.baseline and not label:
        rows[f"baseline, {_HELD_OUT[results.verdict['split']]}"] = results.baseline
    if results.item_rate and not label:
        rows[f"{ITEM_RATE}, {_HELD_OUT[results.verdict['split']]}"] = results.item_rate
    return figures(rows, label or "")


def top_lists(ranking: Mapping[str, Any], names: Mapping[str, str]) -> Table:
    """Each model's recall and NDCG with their intervals, and its coverage. `names` has what to call the models."""

    def with_interval(mean: Mapping[str, float]) -> str:
        return f"{mean['value']:.4f} ({max(mean['low'], 0):.4f} to {mean['high']:.4f})"

    names = {POPULAR: "most popular", **names}
    body = [
        [names.get(name, name), with_interval(own["recall"]), with_interval(own["ndcg"]), f"{own['coverage']:.1%}"]
        for name, own in ranking["lists"].items()
    ]
    header = [f"{ranking['events']:,} events", f"recall at {TOP}", f"NDCG at {TOP}"]
    return [[*header, f"of {ranking['catalogue']:,} items recommended"], *body]


def headline(results: RunResults) -> Table:
    """The figures that a run is judged by."""
    if results.ranking:
        return top_lists(results.ranking, {name: model["method"] for name, model in results.models.items()})
    return models(results)


def sources(results: RunResults) -> Table:
    """Each source's rows, and the selector's mean weight of them."""
    body = [[name, f"{source['rows']:,}", figure(source["weight"], ".2f")] for name, source in results.sources.items()]
    return [["source", "rows", "mean weight"], *body]


def source_part(results: RunResults, column: str) -> float | None:
    """The part of a column's importance that the control lacks, or None where that is no part of the whole."""
    part = results.importance_from_source.get(column)
    return part if part is not None and 0 < part <= results.importance[column] else None


def cohorts(results: RunResults) -> Table:
    """The AUC with the source and without it, for users grouped by how much history they have in the target."""
    body = [
        [cohort["history"], f"{cohort['rows']:,}", figure(cohort["model"]), figure(cohort["control"])]
        for cohort in results.cohorts
        if cohort["rows"] >= _LEAST_SLICE_ROWS and cohort["model"] is not None
    ]
    return [["target history", "rows", "AUC with the source", "without"], *body]


def gain_of(row: Mapping[str, Any], key: str) -> dict[str, float] | None:
    """One of the gains in a row of a comparison, with its interval."""
    return None if row[key] is None else {"value": row[key], "low": row[f"{key}_low"], "high": row[f"{key}_high"]}


def comparison(rows: Sequence[Mapping[str, Any]]) -> Table:
    """A row for each method that was compared, with its figures over the seeds and its gains."""

    first = rows[0]
    gains = {"gain": "over target_only (95%)"}
    if "worth" in first:
        gains["worth"] = "the source's worth (95%)"
    seeds = "1 seed" if first["seeds"] == 1 else f"{first['seeds']} seeds"
    header = ["method", "validation AUC", f"{_HELD_OUT[first['rows']]} AUC ({seeds})", "log loss", *gains.values()]
    body = []
    for row in rows:
        auc = f"{row['auc']:.4f}"
        if row["seeds"] > 1:
            auc += f" ± {row['auc_sd']:.4f}"
        gain_cells = [interval(gain_of(row, key)) for key in gains]
        body.append([row["method"], figure(row.get("valid_auc")), auc, f"{row['log_loss']:.4f}", *gain_cells])
    return [header, *body]
