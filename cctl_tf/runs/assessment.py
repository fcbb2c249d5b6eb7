"""What trained models show on held-out rows, and which of them is exported."""

import dataclasses
from typing import Any

import numpy as np

from cctl_tf.evaluation import intervals, metrics
from cctl_tf.report.results import RunResults
from cctl_tf.runs import trust
from cctl_tf.runs.folder import CONTROL, MODEL
from cctl_tf.runs.held_out import HeldOut, Scored
from cctl_tf.spec import TARGET

# Transfer must be ahead by this many standard errors, because the validation rows also steered it.
MARGIN = 0.25
_LITTLE_HISTORY = 10
_LEAST_COHORT_CLICKS = 5


def gain(held_out: HeldOut, split: str, model: Scored, control: Scored, label: int = 0) -> intervals.Difference | None:
    scores = ([scored.scores[split][:, label]] for scored in (model, control))
    return intervals.difference(held_out.outcomes(split, label), *scores)


def is_kept(deciding: intervals.Difference | None) -> bool:
    """Whether a gain on validation rows is enough to export the model rather than its control."""
    return bool(deciding and deciding.value > MARGIN * deciding.error)


def assess(held_out: HeldOut, model: Scored, control: Scored | None) -> RunResults:
    split, manifest, progress = held_out.verdict_split, held_out.data.manifest, model.progress
    deciding = gain(held_out, "valid", model, control) if control else None
    scored = {MODEL: model} | ({CONTROL: control} if control else {})
    exported = MODEL if not control or is_kept(deciding) else CONTROL
    labels = {name: _label(held_out, scored, exported, label) for label, name in enumerate(held_out.labels)}
    architecture = model.checkpoints.layout(manifest, model.settings).layout.architecture
    trusted = trust.measure(held_out.data, model)
    rows = model.settings.transfer.rows
    return RunResults(
        train_rows=progress.rows,
        train_rows_per_second=progress.timed_rows / max(progress.timed_seconds, 1e-9),
        exported=exported,
        **labels[held_out.labels[0]],
        choice=dataclasses.asdict(deciding) if deciding else None,
        labels=labels,
        sources=trust.by_source(manifest, model.settings, trusted),
        routes={
            "rows": rows if isinstance(rows, str) else repr(rows),
            "share_taken": progress.mean_sync_share(),
            "carried": bool(manifest.origin.identity["--warm_start"]),
            "statistics": architecture.source_encodings and any(one.shared for one in architecture.encodings),
        },
        trust=trusted,
        cohorts=_cohorts(held_out, model, control),
        reliability=_reliability(held_out.outcomes(split), scored[exported].scores[split][:, 0]),
        history=progress.history,
        data=manifest.summary,
    )


def _label(held_out: HeldOut, scored: dict[str, Scored], exported: str, label: int) -> dict[str, Any]:
    """One label's figures and verdict."""
    split, models = held_out.verdict_split, {name: _describe(held_out, one, label) for name, one in scored.items()}
    found = gain(held_out, split, scored[MODEL], scored[CONTROL], label) if CONTROL in scored else None
    return {
        "valid_auc": models[exported]["valid"]["auc"],
        "test_auc": models[exported].get("test", {}).get("auc"),
        "models": models,
        "verdict": {"split": split, "gain": dataclasses.asdict(found) if found else None},
    }


def _describe(held_out: HeldOut, scored: Scored, label: int) -> dict[str, Any]:
    progress = scored.progress
    return {
        "method": scored.settings.method,
        "steps": progress.step,
        "best_step": int(progress.history[progress.best_round - 1]["step"]) if progress.best_round else 0,
        "calibration": dataclasses.asdict(scored.calibrations[label]),
        **{s: metrics.measure(held_out.outcomes(s, label), scores[:, label]) for s, scores in scored.scores.items()},
    }


def _cohorts(held_out: HeldOut, model: Scored, control: Scored | None) -> list[dict[str, Any]]:
    """AUC by how many target training rows the user has, unless a cohort has too few clicks or non-clicks."""
    data, split, found = held_out.data, held_out.verdict_split, []
    user = data.manifest.columns[TARGET].ids.get("user")
    if not user or data.manifest.vocabularies[user.vocabulary].hashed:
        return []
    seen = np.append(0, data.vocabulary(user.vocabulary, [TARGET])[TARGET].to_numpy())[held_out.rows[split]["user id"]]
    cohorts = {
        "none": seen == 0,
        f"little (1 to {_LITTLE_HISTORY} rows)": (seen > 0) & (seen <= _LITTLE_HISTORY),
        f"much (over {_LITTLE_HISTORY} rows)": seen > _LITTLE_HISTORY,
    }
    for name, rows in cohorts.items():
        outcomes = held_out.outcomes(split)[rows]
        enough = _LEAST_COHORT_CLICKS <= outcomes.label.sum() <= rows.sum() - _LEAST_COHORT_CLICKS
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
