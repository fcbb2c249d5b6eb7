"""The check that a model must pass before it replaces the live version."""

import dataclasses
import os
from typing import Final

import numpy as np

from cctl_tf import files
from cctl_tf.dataset import sketch
from cctl_tf.evaluation import intervals, metrics
from cctl_tf.features import Feature
from cctl_tf.features.columns import raw_tensors
from cctl_tf.report.results import Publication, RunResults
from cctl_tf.runs import findings
from cctl_tf.runs.exporting import as_served, chosen_model
from cctl_tf.runs.findings import Finding
from cctl_tf.runs.folder import Run
from cctl_tf.serving.scoring import Export
from cctl_tf.settings import Serving
from cctl_tf.spec import HELD_OUT, fold_name

FORMAT: Final = 1
_HELD_BACK = ".held-back.json"  # In a base path, where TF Serving looks only at numbered folders
_CHECKED_ROWS = 200_000
_CLEARLY_WORSE_AUC = 0.002  # Behind by more than this, with the whole interval below zero
_CLEARLY_WORSE_LOSS = 1.25  # Times the live version's. Scores that are off by a factor of three give about that.
_LEARNT_SHARE = 0.1  # Of the validation rows. A live version that has learnt more has an unfair lead on them.


@dataclasses.dataclass(frozen=True)
class _Trial:
    """One label of one held-out split, with the scores of the live version and of the new model before any refit."""

    label: str
    split: str
    outcomes: metrics.Outcomes
    live: np.ndarray
    new: np.ndarray
    refitted: np.ndarray | None
    live_auc: float | None

    def findings(self) -> list[Finding]:
        where = "validation" if self.split == "valid" else self.split
        ranking = findings.in_ranking(self.outcomes, self.new, self.live, self.live_auc, self.label, where)
        return ranking + findings.in_click_rate(self.outcomes, self.live, self.label, where)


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
    trials, learnt = _trials(run, results, serving, ours, theirs)
    suspect = findings.in_columns(ours.description, theirs.description)
    suspect += [finding for trial in trials for finding in trial.findings()]
    if faults := [finding for finding in suspect if not finding.change]:
        return Publication(None, faults[0].text, spoiled=True)

    is_worse, figures = _against_live([trial for trial in trials if trial.split == "valid"], learnt)
    model = "the model before its refit" if results.refit else "the export"
    note = f"Against {live} on this run's validation rows, {model} has {figures}."
    if learnt > _LEARNT_SHARE:
        note += f" The live version has learnt about {learnt:.0%} of those rows, which flatters it."
    if is_worse:
        return Publication(None, f"It is clearly worse. {note}", spoiled=True)
    if suspect and not _is_confirmed(suspect, run, live):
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


def _trials(
    run: Run, results: RunResults, serving: Serving, ours: Export, theirs: Export
) -> tuple[list[_Trial], float]:
    """Those of each label of the live version, and the share of the validation rows that it has learnt."""
    data, live = run.data(), theirs.description
    manifest, labels = data.manifest, list(map(fold_name, ours.description.labels))
    before_refit = chosen_model(run, results, serving, refit=False) if results.refit else None
    trials, learnt = [], 0.0
    for split in filter(manifest.splits.get, HELD_OUT):
        records = data.sample(split, _CHECKED_ROWS)
        staged = data.raw_rows(split, records["row"])
        raw = raw_tensors(staged, ours.inputs)
        live_scores, exported = theirs(raw), ours(raw)
        new_scores = before_refit(as_served(records, manifest, serving)) if before_refit else exported
        if split == "valid":
            learnt = live.sketch.share_seen(sketch.fingerprints(staged, theirs.inputs.features, manifest.timed))
        for index, name in enumerate(live.labels):
            label = labels.index(fold_name(name))
            outcomes = metrics.Outcomes.of(records, label, manifest.origin.logs["negative_rate"])
            refitted = exported[:, label] if before_refit else None
            live_auc = live.least_auc(name, split)
            trials.append(
                _Trial(name, split, outcomes, live_scores[:, index], new_scores[:, label], refitted, live_auc)
            )
    return trials, learnt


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


def _is_confirmed(suspect: list[Finding], run: Run, live: str) -> bool:
    """Whether other logs showed these changes against the same live version. If not, notes them for the next run."""
    base, version = os.path.split(live)
    path, changes = os.path.join(base, _HELD_BACK), {finding.change for finding in suspect}
    logs = run.data().manifest.origin.identity["Logs.target"]
    if files.gfile.exists(path):
        before = files.read_json(path, FORMAT)
        if before["live"] == version and before["logs"] != logs and changes <= set(before["changes"]):
            return True
    files.write_json(path, {"format": FORMAT, "live": version, "logs": logs, "changes": sorted(changes)})
    return False
