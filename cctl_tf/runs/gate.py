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
from cctl_tf.spec import HELD_OUT, TARGET, fold_name
from cctl_tf.statistics.arrays import evenly
from cctl_tf.storage.replayed import Replayed

FORMAT: Final = 1  # Of the file of held-back changes
_HELD_BACK = ".held-back.json"  # In a base path, where TF Serving looks only at numbered folders
_CHECKED_ROWS = 200_000  # At most, of each held-out split, which bounds the time that the check takes.
_CLEARLY_WORSE_AUC = 0.002  # Behind by more than this, with the whole interval below zero
_CLEARLY_WORSE_LOSS = 1.25  # Times the live version's. Scores that are off by a factor of three give about that.
_SAME_NIGHT_SHARE = 0.15  # A random split holds out a fifth of the rows that another one did.
_LEARNT_SHARE = 0.1  # Of the validation rows. A live version that has learnt more has an unfair lead on them.


@dataclasses.dataclass(frozen=True)
class _Trial:
    """One label of some held-out rows, with each model's scores of them, [rows].

    Attributes:
        where: Which rows: "validation", "test" or `findings.ALL_ROWS`.
        live: The live version's scores.
        new: The new model's scores before any refit, when it had not learnt these rows.
        refitted: The new model's scores after its refit, if it had one.
        live_auc: What the live version had on held-out rows of its own, if it records that.
        is_first: Whether it is the first label.
    """

    label: str
    where: str
    outcomes: metrics.Outcomes
    live: np.ndarray
    new: np.ndarray
    refitted: np.ndarray | None
    live_auc: float | None
    is_first: bool

    def findings(self) -> list[Finding]:
        ranking = findings.in_ranking(self.outcomes, self.new, self.live, self.live_auc, self.label, self.where)
        return ranking + findings.in_click_rate(self.outcomes, self.live, self.label, self.where, self.is_first)


def compare(outcomes: metrics.Outcomes, new: np.ndarray, live: np.ndarray) -> tuple[bool, str]:
    """Returns whether the new scores are clearly worse than the live ones, in AUC or log loss, and the figures."""
    gain = intervals.difference(outcomes, [new], [live])
    if not gain or not metrics.can_be_compared(outcomes):
        return False, "too few clicks to compare"
    new_loss = metrics.log_loss(outcomes, new)
    live_loss = metrics.log_loss(outcomes, live)
    auc_is_worse = gain.high < 0 and gain.value < -_CLEARLY_WORSE_AUC
    loss_is_worse = new_loss > _CLEARLY_WORSE_LOSS * live_loss
    auc_text = f"AUC {gain.value:+.4f} ({gain.low:+.4f} to {gain.high:+.4f})"
    return auc_is_worse or loss_is_worse, f"{auc_text}, log loss {new_loss:.4f} against {live_loss:.4f}"


def check(run: Run, results: RunResults, serving: Serving, export: str, live: str) -> Publication:
    """Judges a run's `export` against the `live` version, by each label of the run's held-out rows.

    It is held back for the first of these that holds:

    1. It does not take the live version's inputs, or does not give its labels.
    2. Its logs have a fault (see `findings`).
    3. It is clearly worse on the validation rows.
    4. It needs an input that the live version's clients do not send.
    5. Its logs show a change that no earlier run's logs have shown.

    Returns:
        The export as `published` if it passes.
    """
    new_export = Export(export)
    live_export = Export(live)
    if name := _first_difference(new_export, live_export):
        return Publication(None, f"{live} uses {name!r} as this run does not, so it cannot be compared.")

    rows = _scored_rows(run, results, serving, new_export, live_export)
    trials = _trials(rows, new_export.description, live_export.description)
    descriptions = new_export.description, live_export.description
    new_shares, live_shares = (findings.Shares(own.blank_shares, own.top_shares) for own in descriptions)
    suspicions = findings.in_columns(new_shares, live_shares, live_export.description.ids.values(), "training rows")
    suspicions += _in_own_splits(run, live_shares)
    for trial in trials:
        suspicions += trial.findings()
    faults = [finding for finding in suspicions if not finding.change]
    if faults:
        return Publication(None, faults[0].text, spoiled=True)

    learnt_share = live_export.description.sketch.share_seen(rows["fingerprint"][rows["is_valid"]])
    validation_trials = [trial for trial in trials if trial.where == "validation"]
    is_worse, figures = _against_live(validation_trials, learnt_share)
    model = "the model before its refit" if results.refit else "the export"
    note = f"Against {live} on this run's validation rows, {model} has {figures}."
    if learnt_share > _LEARNT_SHARE:
        note += f" The live version has learnt about {learnt_share:.0%} of those rows, which flatters it."
    if is_worse:
        return Publication(None, f"It is clearly worse. {note}", spoiled=True)

    if added := [feature.name for feature in new_export.inputs if not live_export.inputs.get(feature.name)]:
        advice = "Publish it under a new base path."
        return Publication(None, f"It needs the input {added[0]!r}, which the clients of {live} do not send. {advice}")

    if suspicions:
        if not _confirm_or_record(suspicions, rows["fingerprint"], run, live):
            advice = "If the next run's logs show the same, the change has lasted and that run is published."
            return Publication(None, f"{suspicions[0].text} {advice}")
        note += " Its logs differ from the live version's as those of the run before did, so that change has lasted."
    return Publication(export, note)


def _in_own_splits(run: Run, live: findings.Shares) -> list[Finding]:
    """Tests the columns of the newest rows, which the run itself held out and the export has learnt."""
    data = run.data()
    manifest = data.manifest
    found = []
    for split, where in (("valid", "validation"), ("test", "test")):
        if manifest.timed and manifest.has_target and split in manifest.splits and not manifest.origin.logs[split]:
            rows = data.raw_rows(split, evenly(manifest.splits[split].rows, _CHECKED_ROWS))
            found += findings.in_staged(rows, manifest.columns[TARGET], live, where)
    return found


def _first_difference(new: Export, live: Export) -> str | None:
    """Returns the name of an input or a label of the live version that the new one lacks, or has in another form."""

    def outline(feature: Feature) -> tuple[object, ...]:
        return feature.name, feature.kind, tuple(feature.spec().shape[1:])

    new_inputs = [outline(feature) for feature in new.inputs]
    for feature in live.inputs:
        if outline(feature) not in new_inputs:
            return feature.name
    new_labels = [fold_name(label) for label in new.description.labels]
    for label in live.description.labels:
        if fold_name(label) not in new_labels:
            return label
    first_label = live.description.labels[0]  # The one that is served as `score`
    return first_label if fold_name(first_label) != new_labels[0] else None


def _scored_rows(run: Run, results: RunResults, serving: Serving, new: Export, live: Export) -> records.Batch:
    """Returns a sample of the held-out records, with "fingerprint", "is_valid" and each model's scores.

    The scores are "live", "new" and, after a refit, "refitted". They are [rows, labels], and are described in `_Trial`.
    """
    data = run.data()
    has_learnt = bool(new.description.update or results.refit)
    before_refit = chosen_model(run, results, serving, run.stage()) if has_learnt else None
    # A live version that updates have kept fresh would have an unfair lead over frozen counts.
    replays = bool(live.description.update) and serving.histories and not results.keeps_source_ids
    replayed = Replayed(data, run.checkpoints(results.exported))
    parts = []
    for split in HELD_OUT:
        if not data.manifest.splits.get(split):
            continue
        rows = data.sample(split, _CHECKED_ROWS)
        staged = data.raw_rows(split, rows["row"])
        raw = raw_tensors(staged, new.inputs)
        rows["live"] = live(raw)
        rows["new"] = new(raw)
        rows["fingerprint"] = sketch.fingerprints(staged, live.inputs.features, bool(data.manifest.task.time))
        rows["is_valid"] = np.full(len(staged), split == "valid")
        if before_refit:
            # A refit on events counts them as had, and may rightly score them low. So may counts that are far newer.
            if not (data.manifest.has_events or data.manifest.update_seconds or new.description.update):
                rows["refitted"] = rows["new"]
            served = as_served(rows, data.manifest, serving)
            rows["new"] = before_refit(replayed(served, split) if replays else served)
        parts.append(rows)
    return records.concatenate(parts)


def _trials(rows: records.Batch, new: Description, live: Description) -> list[_Trial]:
    """Returns three trials for each label of the live version: on the validation rows, the test rows, and both."""
    new_labels = [fold_name(label) for label in new.labels]
    selections = {"validation": rows["is_valid"], "test": ~rows["is_valid"], findings.ALL_ROWS: slice(None)}
    trials = []
    for where, selection in selections.items():
        selected = records.take(rows, selection)
        for live_index, label in enumerate(live.labels):
            new_index = new_labels.index(fold_name(label))
            trial = _Trial(
                label=label,
                where=where,
                outcomes=metrics.Outcomes.of(selected, new_index, new.logs["negative_rate"]),
                live=selected["live"][:, live_index],
                new=selected["new"][:, new_index],
                refitted=selected["refitted"][:, new_index] if "refitted" in selected else None,
                live_auc=live.least_auc(label, "test" if where == "test" else "valid"),
                is_first=not live_index,
            )
            trials.append(trial)
    return trials


def _against_live(trials: list[_Trial], learnt_share: float) -> tuple[bool, str]:
    """Returns whether the new model is clearly worse on any label, and its figures.

    Args:
        learnt_share: The share of the trials' rows that the live version was trained on.
    """
    any_worse = False
    texts = []
    for trial in trials:
        is_worse, text = compare(trial.outcomes, trial.new, trial.live)
        if is_worse and learnt_share > _LEARNT_SHARE and trial.live_auc:
            # These rows flatter the live version, so the fair figure is its AUC on its own held-out rows.
            highest_new_auc = 0.5 + findings.lift(trial.outcomes, trial.new).high
            is_worse = highest_new_auc < trial.live_auc
        if len(trials) > 1:
            text += f" for {trial.label}"
        if trial.refitted is not None:
            # A refit has learnt these rows, so they can show it to be broken, but not how good it is.
            refit_is_worse, _ = compare(trial.outcomes, trial.refitted, trial.new)
            if refit_is_worse:
                is_worse = True
                text += ", and its refit is worse"
        any_worse |= is_worse
        texts.append(text)
    return any_worse, "; ".join(texts)


def _confirm_or_record(suspicions: list[Finding], fingerprints: np.ndarray, run: Run, live: str) -> bool:
    """Returns whether an earlier run, on other rows, showed these changes against the same live version.

    Changes that are not on record yet are written to the base path, for the next run to find.

    Args:
        fingerprints: Those of the held-out rows. They tell new logs from the same logs with a few late rows added.
    """
    base, version = os.path.split(live)
    path = os.path.join(base, _HELD_BACK)
    changes = {finding.change for finding in suspicions}
    logs = run.data().manifest.origin.identity["Logs.target"]
    earlier = files.read_json(path, FORMAT) if files.gfile.exists(path) else None
    if earlier and earlier["live"] == version and changes <= set(earlier["changes"]):
        # A blank column shows in the training rows, which may be new beside the same --valid files.
        shows_in_training = all(change.startswith(findings.BLANK) for change in changes)
        has_new_rows = sketch.Sketch(**earlier["rows"]).share_seen(fingerprints) < _SAME_NIGHT_SHARE
        return earlier["logs"] != logs and (has_new_rows or shows_in_training)
    record = {"live": version, "logs": logs, "changes": sorted(changes), "rows": sketch.Sketch().add(fingerprints)}
    files.write_json(path, {"format": FORMAT, **record})
    return False
