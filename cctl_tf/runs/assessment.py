"""What trained models show on held-out rows."""

import dataclasses
from typing import Any

import numpy as np

from cctl_tf.dataset.outcomes import slice_name
from cctl_tf.evaluation import comparisons, intervals, metrics
from cctl_tf.report.results import RunResults
from cctl_tf.runs import trust
from cctl_tf.runs.choice import Choice
from cctl_tf.runs.folder import CONTROL, EXPORT, MODEL
from cctl_tf.runs.held_out import HeldOut, Scored
from cctl_tf.spec import TARGET

_LITTLE_HISTORY = 10


def gain(held_out: HeldOut, split: str, model: Scored, control: Scored, label: int = 0) -> intervals.Difference | None:
    scores = ([scored.scores[split][:, label]] for scored in (model, control))
    return intervals.difference(held_out.outcomes(split, label), *scores)


def assess(held_out: HeldOut, model: Scored, control: Scored | None, choice: Choice) -> RunResults:
    split, manifest, progress = held_out.verdict_split, held_out.data.manifest, model.progress
    deciding = gain(held_out, "valid", model, control) if control else None
    scored = {MODEL: model} | ({CONTROL: control} if control else {})
    exported = choice.exported
    labels = {name: _label(held_out, scored, choice, label) for label, name in enumerate(held_out.labels)}
    architecture = model.checkpoints.layout(manifest, model.settings).architecture
    trusted = trust.measure(held_out.data, model)
    rows, score = model.settings.transfer.rows, choice.scores[split][:, 0]
    gains = {"gain": (model.scores[split][:, 0], control.scores[split][:, 0])} if control else {}
    baseline = None
    if manifest.task.baseline:
        gains["baseline_gain"] = score, held_out.column(split, "baseline").to_numpy()
        baseline = comparisons.against_baseline(held_out.outcomes(split), *gains["baseline_gain"])
    important = scored[exported].importance
    lent = (
        {name: value - control.importance[name] for name, value in important.items()}
        if control and exported == MODEL
        else {}
    )
    return RunResults(
        train_rows=progress.rows,
        train_rows_per_second=progress.timed_rows / max(progress.timed_seconds, 1e-9),
        exported=exported,
        **labels[held_out.labels[0]],
        choice=dataclasses.asdict(deciding) if deciding else None,
        evidence={name: dataclasses.asdict(one) for name, one in choice.evidence.items()},
        validated_on=held_out.digest,
        keeps_source_ids=choice.keeps_source_ids,
        labels=labels,
        sources=trust.by_source(manifest, model.settings, trusted),
        routes={
            "rows": rows if isinstance(rows, str) else repr(rows),
            "share_taken": progress.mean_sync_share(),
            "carried": bool(manifest.origin.identity["--warm_start"]),
            "statistics": architecture.source_encodings and any(one.shared for one in architecture.encodings),
        },
        trust=trusted,
        baseline=baseline,
        slices={
            name: comparisons.by_slice(held_out.outcomes(split), own, score, gains)
            for name, own in _slices(held_out).items()
        },
        importance=important,
        importance_from_source=lent,
        crosses=[one.columns for one in architecture.encodings if one.is_cross and exported == MODEL],
        ranked_within=manifest.task.group or "user",
        cohorts=_cohorts(held_out, model, control),
        reliability=_reliability(held_out.outcomes(split), score),
        history=progress.history,
        data=manifest.summary,
    )


def _label(held_out: HeldOut, scored: dict[str, Scored], choice: Choice, label: int) -> dict[str, Any]:
    """One label's figures and verdict."""
    split, models = held_out.verdict_split, {name: _describe(held_out, one, label) for name, one in scored.items()}
    if choice.keeps_source_ids:
        models[EXPORT] = {"method": "the export", **_measure(held_out, choice.scores, label)}
    exported = EXPORT if choice.keeps_source_ids else choice.exported
    found = ranking = None
    if CONTROL in scored:
        found = gain(held_out, split, scored[MODEL], scored[CONTROL], label)
        ours, theirs = (scored[name].scores[split][:, label] for name in (MODEL, CONTROL))
        ranking = intervals.ranking_difference(held_out.outcomes(split, label), ours, theirs)
    return {
        "valid_auc": models[exported]["valid"]["auc"],
        "test_auc": models[exported].get("test", {}).get("auc"),
        "models": models,
        "verdict": {"split": split, "gain": comparisons.as_dict(found), "ranking_gain": comparisons.as_dict(ranking)},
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
    return {split: metrics.measure(held_out.outcomes(split, label), own[:, label]) for split, own in scores.items()}


def _training_rows(held_out: HeldOut, token: str) -> np.ndarray | None:
    """For each of the verdict's rows, the target training rows of its user or its item; None if that is not known."""
    data, feature = held_out.data, held_out.data.manifest.columns[TARGET].ids.get(token)
    if not feature or data.manifest.vocabularies[feature.vocabulary].hashed:
        return None
    counts = np.append(0, data.vocabulary(feature.vocabulary, [TARGET])[TARGET].to_numpy())
    return counts[held_out.rows[held_out.verdict_split][f"{token} id"]]


def _slices(held_out: HeldOut) -> dict[str, dict[str, np.ndarray]]:
    """Which of the verdict's rows are in each slice: of new and known items and users, and of each declared column."""
    found = {}
    for token in ("item", "user"):
        if (seen := _training_rows(held_out, token)) is not None:
            found[f"new and known {token}s"] = {"new": seen == 0, "known": seen > 0}
    for name in held_out.data.manifest.task.slices:
        found[name] = comparisons.by_value(held_out.column(held_out.verdict_split, slice_name(name)))
    return found


def _cohorts(held_out: HeldOut, model: Scored, control: Scored | None) -> list[dict[str, Any]]:
    """AUC by how many target training rows the user has, unless a cohort has too few clicks or non-clicks."""
    split, found = held_out.verdict_split, []
    if (seen := _training_rows(held_out, "user")) is None:
        return []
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
        found += [{"history": name, "rows": int(rows.sum())} | aucs] if rows.any() else []
    return found


def _reliability(outcomes: metrics.Outcomes, score: np.ndarray) -> list[dict[str, float]]:
    """Predicted and observed click rates, by tenth of the scores."""
    tenths = [rows for rows in np.array_split(np.argsort(score), 10) if outcomes.weight[rows].any()]
    columns = {"predicted": score, "observed": outcomes.label}
    return [
        {name: float(np.average(column[rows], weights=outcomes.weight[rows])) for name, column in columns.items()}
        for rows in tenths
    ]
