"""The check that a model must pass before it replaces the live version."""

import dataclasses
import os
from typing import Final

import numpy as np

from cctl_tf import files
from cctl_tf.dataset import records, sketch
from cctl_tf.evaluation import intervals, metrics
from cctl_tf.features import Feature
from cctl_tf.features.columns import raw_tensors
from cctl_tf.report.results import Publication, RunResults
from cctl_tf.runs import findings
from cctl_tf.runs.exporting import as_served, chosen_model
from cctl_tf.runs.findings import Finding
from cctl_tf.runs.folder import Run
from cctl_tf.serving.scoring import Description, Export
from cctl_tf.settings import Serving
from cctl_tf.spec import HELD_OUT, fold_name

FORMAT: Final = 1
_HELD_BACK = ".held-back.json"  # In a base path, where TF Serving looks only at numbered folders
_CHECKED_ROWS = 200_000
_CLEARLY_WORSE_AUC = 0.002  # Behind by more than this, with the whole interval below zero
_CLEARLY_WORSE_LOSS = 1.25  # Times the live version's. Scores that are off by a factor of three give about that.
_SAME_NIGHT_SHARE = 0.15  # A random split holds out a fifth of the rows that another one did.
_LEARNT_SHARE = 0.1  # Of the validation rows. A live version that has learnt more has an unfair lead on them.


@dataclasses.dataclass(frozen=True)
class _Trial:
    """One label of some held-out rows, with the scores of the live version and of the new model before any refit."""

    label: str
    where: str
    outcomes: metrics.Outcomes
    live: np.ndarray
    new: np.ndarray
    refitted: np.ndarray | None
    live_auc: float | None

    def findings(self) -> list[Finding]:
        ranking = findings.in_ranking(self.outcomes, self.new, self.live, self.live_auc, self.label, self.where)
        return ranking + findings.in_click_rate(self.outcomes, self.live, self.label, self.where)


def compare(outcomes: metrics.Outcomes, new: np.ndarray, live: np.ndarray) -> tuple[bool, str]:
    """Whether the new scores are clearly worse, and the figures."""
    gap = intervals.difference(outcomes, [new], [live])
    if not gap or not metrics.can_be_compared(outcomes):
        return False, "too few clicks to compare"
    ours, theirs = (metrics.log_loss(outcomes, score) for score in (new, live))
    worse = (gap.high < 0 and gap.value < -_CLEARLY_WORSE_AUC) or ours > _CLEARLY_WORSE_LOSS * theirs
    return worse, f"AUC {gap.value:+.4f} ({gap.low:+.4f} to {gap.high:+.4f}), log loss {ours:.4f} against {theirs:.4f}"


def check(run: Run, results: RunResults, serving: Serving, export: str, live: str) -> Publication:
    """Judges a run's `export` against the `live` version, by each label of the run's held-out rows.

    Returns:
        The export as `published` if it passes.
    """
    ours, theirs = Export(export), Export(live)
    if name := _first_difference(ours, theirs):
        return Publication(None, f"{live} uses {name!r} as this run does not, so it cannot be compared.")
    rows = _scored_rows(run, results, serving, ours, theirs)
    trials = _trials(rows, ours.description, theirs.description)
    learnt = theirs.description.sketch.share_seen(rows["fingerprint"][rows["is_valid"]])
    suspect = findings.in_columns(ours.description, theirs.description)
    suspect += [finding for trial in trials for finding in trial.findings()]
    if faults := [finding for finding in suspect if not finding.change]:
        return Publication(None, faults[0].text, spoiled=True)

    is_worse, figures = _against_live([trial for trial in trials if trial.where == "validation"], learnt)
    model = "the model before its refit" if results.refit else "the export"
    note = f"Against {live} on this run's validation rows, {model} has {figures}."
    if learnt > _LEARNT_SHARE:
        note += f" The live version has learnt about {learnt:.0%} of those rows, which flatters it."
    if is_worse:
        return Publication(None, f"It is clearly worse. {note}", spoiled=True)
    if suspect and not _is_confirmed(suspect, rows["fingerprint"], run, live):
        advice = "If the next run's logs show the same, the change has lasted and that run is published."
        return Publication(None, f"{suspect[0].text} {advice}")
    lasting = " Its logs differ from the live version's as those of the run before did, so that change has lasted."
    return Publication(export, note + lasting * bool(suspect))


def _first_difference(ours: Export, theirs: Export) -> str | None:
    """An input or a label of the live version that the new one lacks, or has in another form."""

    def outline(feature: Feature) -> tuple[object, ...]:
        return feature.name, feature.kind, tuple(feature.spec().shape[1:])

    labels, live_labels = list(map(fold_name, ours.description.labels)), theirs.description.labels
    lacking = [feature.name for feature in theirs.inputs if outline(feature) not in map(outline, ours.inputs)]
    lacking += [label for label in live_labels if fold_name(label) not in labels]
    if fold_name(live_labels[0]) != labels[0]:
        lacking.append(live_labels[0])
    return lacking[0] if lacking else None


def _scored_rows(run: Run, results: RunResults, serving: Serving, ours: Export, theirs: Export) -> records.Batch:
    """Held-out records, with the "live" and the "new" scores, any "refitted" ones, "fingerprint" and "is_valid"."""
    data = run.data()
    before_refit = chosen_model(run, results, serving, refit=False) if results.refit else None
    parts = []
    for split in filter(data.manifest.splits.get, HELD_OUT):
        rows = data.sample(split, _CHECKED_ROWS)
        staged = data.raw_rows(split, rows["row"])
        raw = raw_tensors(staged, ours.inputs)
        rows |= {
            "live": theirs(raw),
            "new": ours(raw),
            "fingerprint": sketch.fingerprints(staged, theirs.inputs.features, data.manifest.timed),
            "is_valid": np.full(len(staged), split == "valid"),
        }
        if before_refit:
            rows |= {"refitted": rows["new"], "new": before_refit(as_served(rows, data.manifest, serving))}
        parts.append(rows)
    return records.concatenate(parts)


def _trials(rows: records.Batch, ours: Description, live: Description) -> list[_Trial]:
    """For each label of the live version, one of the validation rows, one of the test rows and one of both."""
    labels = list(map(fold_name, ours.labels))
    parts = {"validation": rows["is_valid"], "test": ~rows["is_valid"], findings.ALL_ROWS: slice(None)}
    trials = []
    for where, part in parts.items():
        own = records.take(rows, part)
        for index, name in enumerate(live.labels):
            label = labels.index(fold_name(name))
            outcomes = metrics.Outcomes.of(own, label, ours.logs["negative_rate"])
            refitted = own["refitted"][:, label] if "refitted" in own else None
            live_auc = live.least_auc(name, "test" if where == "test" else "valid")
            trials.append(
                _Trial(name, where, outcomes, own["live"][:, index], own["new"][:, label], refitted, live_auc)
            )
    return trials


def _against_live(trials: list[_Trial], learnt: float) -> tuple[bool, str]:
    """Whether the new model is clearly worse on any label, and its held-out figures."""
    any_worse, figures = False, []
    for trial in trials:
        is_worse, text = compare(trial.outcomes, trial.new, trial.live)
        if is_worse and learnt > _LEARNT_SHARE and trial.live_auc:  # The fair figure of the live one is its own.
            is_worse = 0.5 + findings.lift(trial.outcomes, trial.new).high < trial.live_auc
        # A refit has learnt these rows, so they can show it to be broken, but not how good it is.
        is_broken = trial.refitted is not None and compare(trial.outcomes, trial.refitted, trial.new)[0]
        any_worse |= is_worse or is_broken
        figures.append(text + f" for {trial.label}" * (len(trials) > 1) + ", and its refit is worse" * is_broken)
    return any_worse, "; ".join(figures)


def _is_confirmed(suspect: list[Finding], fingerprints: np.ndarray, run: Run, live: str) -> bool:
    """Whether other rows showed these changes against the same live version. If not, notes them for the next run.

    Args:
        fingerprints: Of the held-out rows. A night that is run again with a few late rows is no second night.
    """
    base, version = os.path.split(live)
    path = os.path.join(base, _HELD_BACK)
    changes = {finding.change for finding in suspect}
    logs = run.data().manifest.origin.identity["Logs.target"]
    before = files.read_json(path, FORMAT) if files.gfile.exists(path) else None
    if before and before["live"] == version and changes <= set(before["changes"]):
        # A blank column shows in the training rows, which may be new beside the same --valid files.
        is_in_training = all(change.startswith(findings.BLANK) for change in changes)
        is_new = sketch.Sketch(**before["rows"]).share_seen(fingerprints) < _SAME_NIGHT_SHARE
        return before["logs"] != logs and (is_new or is_in_training)
    noted = {"live": version, "logs": logs, "changes": sorted(changes), "rows": sketch.Sketch().add(fingerprints)}
    files.write_json(path, {"format": FORMAT, **noted})
    return False
