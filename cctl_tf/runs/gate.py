"""The check that a model must pass before it replaces the live version."""

import math

import numpy as np

from cctl_tf.dataset.records import Batch
from cctl_tf.evaluation import intervals, metrics
from cctl_tf.features import Feature
from cctl_tf.features.columns import raw_tensors
from cctl_tf.report.results import Publication, RunResults
from cctl_tf.runs.exporting import as_served, chosen_model
from cctl_tf.runs.folder import Run
from cctl_tf.serving.scoring import Export
from cctl_tf.settings import Serving
from cctl_tf.spec import HELD_OUT, TARGET, fold_name

_CHECKED_ROWS = 200_000
_CLEARLY_WORSE_AUC = 0.002  # Behind by more than this, with the whole interval below zero.
_CLEARLY_WORSE_LOSS = 1.25
_KEPT_LIFT = 0.5  # The least part of its lead over guessing that the live model must keep on new rows.
_MOST_RATE_CHANGE = 2.0
_LEAST_CLICKS = 10


def suspect_labels(outcomes: metrics.Outcomes, live: np.ndarray, own_auc: float | None) -> str:
    """What is wrong, if the live model does far worse on these rows than on its own validation rows."""
    if not outcomes.weight.any():
        return ""
    clicks = np.count_nonzero(outcomes.label)
    if clicks >= _LEAST_CLICKS and (lift := intervals.difference(outcomes, [live], [np.zeros_like(live)])):
        if own_auc is None and lift.value < lift.error:  # Format 1 does not record its own.
            return f"has an AUC of {0.5 + lift.value:.4f}, no better than guessing"
        if own_auc and lift.high < _KEPT_LIFT * (own_auc - 0.5):
            return f"has an AUC of {0.5 + lift.value:.4f}, against {own_auc:.4f} on its own validation rows"
    predicted, observed = (float(np.sum(outcomes.weight * values)) for values in (live, outcomes.label))
    click = observed / clicks if observed else float(outcomes.weight.mean())
    chance = 3 / math.sqrt(max(predicted, observed) / click + 1)
    if abs(math.log((predicted + click) / (observed + click))) > math.log(_MOST_RATE_CHANGE) + chance:
        return f"expects {predicted:,.0f} clicks where there are {observed:,.0f}"
    return ""


def compare(outcomes: metrics.Outcomes, new: np.ndarray, live: np.ndarray) -> tuple[bool, str]:
    """Whether the new scores are clearly worse, and the figures."""
    if not (gap := intervals.difference(outcomes, [new], [live])):
        return False, "rows of one class only"
    ours, theirs = (metrics.log_loss(outcomes, score) for score in (new, live))
    worse = (gap.high < 0 and gap.value < -_CLEARLY_WORSE_AUC) or ours > _CLEARLY_WORSE_LOSS * theirs
    return worse, f"AUC {gap.value:+.4f} ({gap.low:+.4f} to {gap.high:+.4f}), log loss {ours:.4f} against {theirs:.4f}"


def check(run: Run, results: RunResults, serving: Serving, export: str, live: str) -> Publication:
    """Judges a run's `export` against the `live` version, by each label of the run's held-out rows.

    Returns:
        The export as `published` if it passes.
    """

    def outline(feature: Feature) -> tuple[object, ...]:
        return feature.name, feature.kind, tuple(feature.spec().shape[1:])

    data, theirs = run.data(), Export(live)
    inputs, labels = data.manifest.columns[TARGET].inputs, list(map(fold_name, data.manifest.task.labels))
    lacking = [feature.name for feature in theirs.inputs if outline(feature) not in map(outline, inputs)]
    lacking += [label for label in theirs.description.labels if fold_name(label) not in labels]
    if lacking or fold_name(theirs.description.labels[0]) != labels[0]:
        name = lacking[0] if lacking else theirs.description.labels[0]
        return Publication(None, f"{live} uses {name!r} as this run does not, so it cannot be compared.")

    rows = {split: data.sample(split, _CHECKED_ROWS) for split in HELD_OUT if split in data.manifest.splits}
    raw = {split: raw_tensors(data.raw_rows(split, rows[split]["row"]), inputs) for split in rows}
    scores = {split: theirs(raw[split]) for split in rows}
    candidates = {"the export": Export(export)(raw["valid"])} | _before_refit(run, results, serving, rows["valid"])
    worse, figures = False, []
    for place, name in enumerate(theirs.description.labels):
        label, which = labels.index(fold_name(name)), f" for {name}" if len(labels) > 1 else ""
        outcomes = {s: metrics.Outcomes.of(rows[s], label, data.manifest.origin.logs["negative_rate"]) for s in rows}
        for split in rows:
            if wrong := suspect_labels(
                outcomes[split], scores[split][:, place], theirs.description.valid_aucs.get(name)
            ):
                where = "validation" if split == "valid" else split
                note = f"On the {where} rows {live}{which} {wrong}: are the labels scrambled, inverted or incomplete?"
                return Publication(None, note, spoiled=True)
        for what, own in candidates.items():
            is_worse, text = compare(outcomes["valid"], own[:, label], scores["valid"][:, place])
            worse |= is_worse
            figures.append(f"{what}{which} has {text}")
    note = f"Against {live} on this run's validation rows, {'; '.join(figures)}."
    return Publication(None, f"It is clearly worse. {note}", spoiled=True) if worse else Publication(export, note)


def _before_refit(run: Run, results: RunResults, serving: Serving, valid: Batch) -> dict[str, np.ndarray]:
    """A refit has seen the held-out rows, which flatters it. So the model from before it must pass as well."""
    if not results.refit:
        return {}
    chosen = chosen_model(run, results, serving, refit=False)
    return {"the model before its refit": chosen(as_served(valid, run.data().manifest, serving))}
