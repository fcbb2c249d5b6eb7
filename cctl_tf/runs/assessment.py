"""Measuring trained models on held-out rows, for metrics.json and the report."""

import dataclasses
from typing import Any

import numpy as np

from cctl_tf.dataset.outcomes import slice_name
from cctl_tf.evaluation import comparisons, intervals, metrics
from cctl_tf.models.architecture import Architecture
from cctl_tf.report.results import RunResults
from cctl_tf.runs.choice import Choice
from cctl_tf.runs.counts import Counts
from cctl_tf.runs.folder import CONTROL, EXPORT, MODEL
from cctl_tf.runs.held_out import HeldOut, Scored
from cctl_tf.spec import TARGET, fold_name

_LITTLE_HISTORY = 10  # The report treats a user with at most so many training rows as still nearly cold.
_RELIABILITY_BINS = 10  # A reliability diagram is customarily drawn by decile.
_LEAST_SECONDS = 1e-9  # Avoids a division by zero where no round was timed.


def gain(held_out: HeldOut, split: str, model: Scored, control: Scored, label: int = 0) -> intervals.Difference | None:
    """The model's AUC minus the control's on one split, with its interval."""
    model_score = model.scores[split][:, label]
    control_score = control.scores[split][:, label]
    return intervals.difference(held_out.outcomes(split, label), [model_score], [control_score])


def assess(held_out: HeldOut, model: Scored, control: Scored | None, choice: Choice) -> RunResults:
    """Gathers a run's results, apart from its `diagnostics`. Those not given for each label are of the first."""
    split = held_out.verdict_split
    manifest = held_out.data.manifest
    progress = model.progress
    exported = choice.exported
    scored = {MODEL: model} | ({CONTROL: control} if control else {})

    valid_gain = gain(held_out, "valid", model, control) if control else None
    labels = {name: _label(held_out, scored, choice, label) for label, name in enumerate(held_out.labels)}
    architecture = model.checkpoints.layout(manifest, model.settings).architecture

    export_score = choice.scores[split][:, 0]
    score_pairs = {}  # The two scores behind each gain that is broken down by slice
    if control:
        score_pairs["gain"] = model.scores[split][:, 0], control.scores[split][:, 0]
    baseline = None
    if manifest.task.baseline:
        score_pairs["baseline_gain"] = export_score, held_out.column(split, "baseline").to_numpy()
        baseline = comparisons.against_baseline(held_out.outcomes(split), *score_pairs["baseline_gain"])

    counted = Counts(held_out.data, scored[exported])
    rates = counted.item_rates(held_out.rows[split].get("item id"), held_out.negative_rate)

    return RunResults(
        train_rows=progress.rows,
        train_rows_per_second=progress.timed_rows / max(progress.timed_seconds, _LEAST_SECONDS),
        exported=exported,
        **labels[held_out.labels[0]],
        choice=dataclasses.asdict(valid_gain) if valid_gain else None,
        evidence={name: dataclasses.asdict(difference) for name, difference in choice.evidence.items()},
        validated_on=held_out.digest,
        keeps_source_ids=choice.keeps_source_ids,
        labels=labels,
        routes=_routes(held_out, model, architecture),
        baseline=baseline,
        item_rate=comparisons.against_baseline(held_out.outcomes(split), export_score, rates)
        if rates is not None
        else None,
        position_bias=counted.position_bias(),
        slices={
            name: comparisons.by_slice(held_out.outcomes(split), masks, export_score, score_pairs)
            for name, masks in _slices(held_out).items()
        },
        crosses=[encoding.columns for encoding in architecture.encodings if encoding.is_cross and exported == MODEL],
        ranked_within=manifest.task.group or "user",
        cohorts=_cohorts(held_out, model, control),
        reliability=_reliability(held_out.outcomes(split), export_score),
        history=progress.history,
        data=manifest.summary,
        has_target=manifest.has_target,
        updating=_updating(held_out, scored[exported]),
    )


def _updating(held_out: HeldOut, exported: Scored) -> dict[str, Any] | None:
    """What updates gain on the verdict's rows, over counts that stay as training left them."""
    if exported.frozen_scores is None:
        return None
    outcomes = held_out.outcomes(held_out.verdict_split)
    frozen = exported.frozen_scores[:, 0]
    gained = intervals.difference(outcomes, [exported.scores[held_out.verdict_split][:, 0]], [frozen])
    return {
        "every": held_out.data.manifest.origin.flags.update_every,
        "frozen_auc": metrics.auc(outcomes, frozen),
        "gain": comparisons.as_dict(gained),
    }


def _routes(held_out: HeldOut, model: Scored, architecture: Architecture) -> dict[str, Any]:
    """The ways in which the source reached the model: by its rows, by a warm start, and by its statistics."""
    method = model.settings.transfer.rows
    return {
        "rows": method if isinstance(method, str) else repr(method),
        "share_taken": model.progress.mean_sync_share(),
        "carried": bool(held_out.data.manifest.origin.identity["--warm_start"]),
        "statistics": architecture.source_encodings and any(encoding.shared for encoding in architecture.encodings),
        "events": any(affinity.with_sources for affinity in architecture.affinities),
    }


def _label(held_out: HeldOut, scored: dict[str, Scored], choice: Choice, label: int) -> dict[str, Any]:
    """One label's metrics for each model, and its verdict: the model's gains over the control in AUC and GAUC."""
    split = held_out.verdict_split
    models = {name: _describe(held_out, model, label) for name, model in scored.items()}
    if choice.keeps_source_ids:
        models[EXPORT] = {"method": "the export", **_measure(held_out, choice.scores, label)}
    exported = EXPORT if choice.keeps_source_ids else choice.exported
    auc_gain = None
    gauc_gain = None
    if CONTROL in scored:
        auc_gain = gain(held_out, split, scored[MODEL], scored[CONTROL], label)
        model_score = scored[MODEL].scores[split][:, label]
        control_score = scored[CONTROL].scores[split][:, label]
        gauc_gain = intervals.ranking_difference(held_out.outcomes(split, label), model_score, control_score)
    verdict = {"split": split, "gain": comparisons.as_dict(auc_gain), "ranking_gain": comparisons.as_dict(gauc_gain)}
    return {
        "valid_auc": models[exported]["valid"]["auc"],
        "test_auc": models[exported].get("test", {}).get("auc"),
        "models": models,
        "verdict": verdict,
    }


def _describe(held_out: HeldOut, scored: Scored, label: int) -> dict[str, Any]:
    progress = scored.progress
    return {
        "method": scored.settings.method,
        "steps": progress.step,
        "best_step": int(progress.history[progress.best_round - 1]["step"]) if progress.best_round else 0,
        "calibration": dataclasses.asdict(scored.calibrations[label]),
        **_measure(held_out, scored.scores, label),
    }


def _measure(held_out: HeldOut, scores: dict[str, np.ndarray], label: int) -> dict[str, Any]:
    return {split: metrics.measure(held_out.outcomes(split, label), score[:, label]) for split, score in scores.items()}


def _training_rows(held_out: HeldOut, token: str) -> np.ndarray | None:
    """For each of the verdict's rows, the target training rows of its user or its item; −1 if it has no id.

    It returns None where those rows are not known.
    """
    data = held_out.data
    feature = data.manifest.columns[TARGET].ids.get(token)
    if not feature or data.manifest.vocabularies[feature.vocabulary].hashed:
        return None
    counts = np.append(0, data.vocabulary(feature.vocabulary, [TARGET])[TARGET].to_numpy())
    split = held_out.verdict_split
    return np.where(data.is_blank(split, feature), -1, counts[held_out.rows[split][f"{token} id"]])


def _slices(held_out: HeldOut) -> dict[str, dict[str, np.ndarray]]:
    """Which of the verdict's rows are in each slice: of new and known items and users, and of each declared column."""
    masks = {}
    for token in ("item", "user"):
        seen = _training_rows(held_out, token)
        if seen is not None:
            masks[f"new and known {token}s"] = {"new": seen == 0, "known": seen > 0, "no id": seen < 0}
    task = held_out.data.manifest.task
    split = held_out.verdict_split
    for name in task.slices:
        seconds = held_out.column(split, "time").to_numpy() if fold_name(name) == fold_name(task.time) else None
        masks[name] = comparisons.by_value(held_out.column(split, slice_name(name)), seconds)
    return masks


def _cohorts(held_out: HeldOut, model: Scored, control: Scored | None) -> list[dict[str, Any]]:
    """AUC by how many target training rows the user has, unless a cohort has too few clicks or non-clicks."""
    split = held_out.verdict_split
    seen = _training_rows(held_out, "user")
    if seen is None:
        return []
    table = []
    cohorts = {
        "none": seen == 0,
        f"little (1 to {_LITTLE_HISTORY} rows)": (seen > 0) & (seen <= _LITTLE_HISTORY),
        f"much (over {_LITTLE_HISTORY} rows)": seen > _LITTLE_HISTORY,
    }
    for name, rows in cohorts.items():
        outcomes = held_out.outcomes(split)[rows]
        enough = metrics.has_enough_of_each_class(outcomes)
        aucs = {
            role: metrics.auc(outcomes, scored.scores[split][rows, 0]) if scored and enough else None
            for role, scored in ((MODEL, model), (CONTROL, control))
        }
        if rows.any():
            table.append({"history": name, "rows": int(rows.sum())} | aucs)
    return table


def _reliability(outcomes: metrics.Outcomes, score: np.ndarray) -> list[dict[str, float]]:
    """Predicted and observed click rates, by tenth of the scores."""
    tenths = [rows for rows in np.array_split(np.argsort(score), _RELIABILITY_BINS) if outcomes.weight[rows].any()]
    columns = {"predicted": score, "observed": outcomes.label}
    return [
        {name: float(np.average(column[rows], weights=outcomes.weight[rows])) for name, column in columns.items()}
        for rows in tenths
    ]
