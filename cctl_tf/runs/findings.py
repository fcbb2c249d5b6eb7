"""What trained models show on held-out rows: the content of metrics.json and of the report."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from cctl_tf.data import records
from cctl_tf.data.prepared import Prepared
from cctl_tf.evaluation import intervals, metrics
from cctl_tf.evaluation.calibration import Calibration, calibrate
from cctl_tf.schema import SOURCE, TARGET
from cctl_tf.serving.models import Trained
from cctl_tf.settings import Settings
from cctl_tf.training.checkpoints import Checkpoints, Progress
from cctl_tf.training.loop import outcomes

# Transfer must be ahead by this many standard errors, because the validation rows also steered it.
MARGIN = 0.25
_LITTLE_HISTORY = 10
_LEAST_COHORT_CLICKS = 5
_TRUST_ROWS = 50_000
_BINS = 20


class HeldOut:
    """The validation and test rows, less their features.

    Attributes:
        logged: For each split, its outcomes as logged.
        outcomes: The same, weighted to undo any down-sampling.
        verdict_split: "test" where there are test rows of both classes, else "valid".
    """

    def __init__(self, data: Prepared) -> None:
        self.data, manifest = data, data.manifest
        self.negative_rate = float(manifest.origin["logs"]["negative_rate"])
        user = manifest.id_field(TARGET, "user")
        cell = manifest.cells(TARGET, user.name)[0] if user else None
        self.logged: dict[str, metrics.Outcomes] = {}
        self._users: dict[str, np.ndarray] = {}
        self.order: dict[str, np.ndarray] = {}
        for split in ("valid", "test"):
            if split in manifest.splits:
                rows = records.concatenate(
                    [
                        {name: shard[name] for name in ("label", "weight", "user", "row")}
                        | {"index": shard["user"] if cell is None else shard["ids"][:, cell].copy()}
                        for shard in data.shards(split)
                    ]
                )
                self.order[split] = np.argsort(rows["row"])
                rows = records.take(rows, self.order[split])
                rows["user"] = rows["user"] if user else np.full(len(rows["user"]), records.NO_USER)
                self._users[split] = rows.pop("index")
                self.logged[split] = outcomes(rows)
        self.outcomes = {split: logged.undo_sampling(self.negative_rate) for split, logged in self.logged.items()}
        test = manifest.splits.get("test")
        self.verdict_split = "test" if test and 0 < test.rate < 1 else "valid"

    def cohorts(self) -> dict[str, np.ndarray]:
        """The verdict's rows, by how many target training rows their user has."""
        user = self.data.manifest.id_field(TARGET, "user")
        if not user or self.data.manifest.vocabularies[user.vocabulary].hashed:
            return {}
        counts = np.append(0, self.data.vocabulary(user.vocabulary, [TARGET])[TARGET].to_numpy())
        rows = counts[self._users[self.verdict_split]]
        return {
            "none": rows == 0,
            f"little (1 to {_LITTLE_HISTORY} rows)": (rows > 0) & (rows <= _LITTLE_HISTORY),
            f"much (over {_LITTLE_HISTORY} rows)": rows > _LITTLE_HISTORY,
        }


@dataclasses.dataclass(frozen=True)
class Scored:
    """A finished model, with its calibrated scores of each held-out split."""

    settings: Settings
    checkpoints: Checkpoints
    progress: Progress
    calibration: Calibration
    scores: dict[str, np.ndarray]

    @classmethod
    def of(cls, held_out: HeldOut, settings: Settings, checkpoints: Checkpoints) -> "Scored":
        model, progress = Trained(held_out.data, settings, checkpoints), checkpoints.progress()
        assert progress
        logits = {
            s: np.concatenate(list(map(model, held_out.data.shards(s))))[order] for s, order in held_out.order.items()
        }
        calibration = calibrate(held_out.logged["valid"], logits["valid"], held_out.negative_rate)
        return cls(settings, checkpoints, progress, calibration, {s: calibration(z) for s, z in logits.items()})

    def describe(self, held_out: HeldOut) -> dict[str, Any]:
        history = self.progress.history
        return {
            "method": self.settings.method,
            "steps": self.progress.step,
            "best_step": int(history[self.progress.best_round - 1]["step"]) if self.progress.best_round else 0,
            "calibration": dataclasses.asdict(self.calibration),
            **{split: metrics.measure(held_out.outcomes[split], score) for split, score in self.scores.items()},
        }


def gain(held_out: HeldOut, split: str, model: Scored, control: Scored) -> intervals.Difference | None:
    return intervals.difference(held_out.outcomes[split], [model.scores[split]], [control.scores[split]])


def choose(held_out: HeldOut, model: Scored, control: Scored | None) -> Scored:
    """The control, unless transfer is ahead on validation rows."""
    if not control:
        return model
    found = gain(held_out, "valid", model, control)
    return model if found and found.value > MARGIN * found.error else control


def gather(held_out: HeldOut, model: Scored, control: Scored | None) -> dict[str, Any]:
    split, chosen = held_out.verdict_split, choose(held_out, model, control)
    outcomes, progress = held_out.outcomes[split], model.progress
    deciding = gain(held_out, "valid", model, control) if control else None
    described = {"model": model.describe(held_out)} | ({"control": control.describe(held_out)} if control else {})
    exported = "model" if chosen is model else "control"
    found = gain(held_out, split, model, control) if control else None
    return {
        "train_rows": progress.rows,
        "train_rows_per_second": progress.timed_rows / max(progress.timed_seconds, 1e-9),
        "valid_auc": described[exported]["valid"]["auc"],
        "test_auc": described[exported].get("test", {}).get("auc"),
        "exported": exported,
        "models": described,
        "verdict": {"split": split, "gain": dataclasses.asdict(found) if found else None},
        "choice": dataclasses.asdict(deciding) if deciding else None,
        "routes": {
            "rows": model.settings.transfer.rows,
            "share_taken": progress.share_taken(),
            "carried": bool(held_out.data.manifest.origin["identity"]["--warm_start"]),
            "statistics": model.settings.source_statistics and _has_source_statistics(held_out.data),
        },
        "trust": _trust(held_out.data, model) if _weighs_rows(held_out.data, model.settings) else None,
        "cohorts": _cohorts(held_out, model, control),
        "reliability": _reliability(outcomes, chosen.scores[split]),
        "history": progress.history,
        "data": held_out.data.manifest.summary,
    }


def _cohorts(held_out: HeldOut, model: Scored, control: Scored | None) -> list[dict[str, Any]]:
    """Each cohort's AUC, unless it has too few clicks or non-clicks for one to mean anything."""
    split, found = held_out.verdict_split, []
    for name, rows in held_out.cohorts().items():
        outcomes = held_out.outcomes[split][rows]
        enough = _LEAST_COHORT_CLICKS <= outcomes.label.sum() <= rows.sum() - _LEAST_COHORT_CLICKS
        aucs = {
            role: metrics.auc(outcomes, scored.scores[split][rows]) if scored and enough else None
            for role, scored in (("model", model), ("control", control))
        }
        found += [{"history": name, "rows": int(rows.sum())} | aucs] if rows.any() else []
    return found


def _weighs_rows(data: Prepared, settings: Settings) -> bool:
    return settings.transfer.rows == "selected" and data.manifest.splits[SOURCE].rows > 0


def _has_source_statistics(data: Prepared) -> bool:
    manifest = data.manifest
    shared = (field.is_scalar and manifest.vocabularies[field.vocabulary].shared for field in manifest.inputs(TARGET))
    return not manifest.streamed and any(shared)


def _reliability(outcomes: metrics.Outcomes, score: np.ndarray) -> list[dict[str, float]]:
    """Predicted and observed click rates, by tenth of the scores."""
    tenths = [rows for rows in np.array_split(np.argsort(score), 10) if outcomes.weight[rows].any()]
    columns = {"predicted": score, "observed": outcomes.label}
    return [
        {name: float(np.average(column[rows], weights=outcomes.weight[rows])) for name, column in columns.items()}
        for rows in tenths
    ]


def _trust(data: Prepared, model: Scored) -> dict[str, Any]:
    """The best checkpoint's weights of a sample of source rows: their spread, by value, and over time."""
    manifest, rows = data.manifest, data.sample(SOURCE, _TRUST_ROWS)
    weights = Trained(data, model.settings, model.checkpoints, SOURCE)(rows).astype(float)
    columns = {}
    for field in manifest.logged(SOURCE):
        if field.is_scalar and manifest.vocabularies[field.vocabulary].few:
            values = ["", *data.vocabulary(field.vocabulary, ["id"])["id"].to_pylist()]
            indexes = data.encoder(SOURCE, only=field).encode(field, tf.constant(values)).numpy()[:, 0]
            cells = rows["ids"][:, manifest.cells(SOURCE, field.name)[0]]
            found = [
                {"value": value, "share": float(matches.mean()), "weight": float(weights[matches].mean())}
                for value, index in zip(values, indexes, strict=True)
                if (matches := cells == index).any()
            ]
            columns[field.name] = sorted(found, key=lambda entry: entry["weight"])
    spans = np.array_split(np.argsort(rows["time"]), _BINS) if np.isfinite(rows["time"]).all() else []
    return {
        "mean": float(weights.mean()),
        "histogram": (np.histogram(weights, _BINS, (0, 1))[0] / len(weights)).tolist(),
        "columns": columns,
        "over_time": [
            {"time": float(rows["time"][span].mean()), "weight": float(weights[span].mean())}
            for span in spans
            if len(span)
        ],
    }
