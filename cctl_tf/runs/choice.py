"""Choosing the export: the transfer model, unless validation rows show its control to be clearly ahead.

A tie goes to transfer, because validation rows hold mostly ids that the target knows, and say little of those that
only a source does. In a chain of warm starts, each night's evidence is added to that of the nights before.
"""

import dataclasses
import math

import numpy as np

from cctl_tf.evaluation import intervals, metrics
from cctl_tf.evaluation.intervals import NEGLIGIBLE, Difference
from cctl_tf.report.results import RunResults
from cctl_tf.runs.folder import CONTROL, MODEL
from cctl_tf.runs.held_out import HeldOut, Scored
from cctl_tf.serving.chosen import SourceOnlyIds

_NIGHTLY_DRIFT = 0.002  # How far the true gain may move from one run to the next, so that old evidence fades
_BREAK = 4.0  # Standard errors between tonight's gain and the earlier ones, beyond which those no longer hold
_TO_LEAVE, _TO_STAY = 1.96, 1.0  # Standard errors by which the control must lead. The gap keeps a choice from flipping.


@dataclasses.dataclass(frozen=True)
class Choice:
    """What is exported.

    Attributes:
        exported: MODEL or CONTROL.
        keeps_source_ids: Whether, beside the control, the transfer model scores the ids that only sources know.
        evidence: The transfer model's gains on validation rows, with those of earlier nights: in "auc", in "gauc"
            under --group, and in "source_only_auc" on the rows with such ids.
        scores: The export's, of each held-out split, [rows, labels].
    """

    exported: str
    keeps_source_ids: bool
    evidence: dict[str, Difference]
    scores: dict[str, np.ndarray]


def choose(held_out: HeldOut, model: Scored, control: Scored | None, earlier: RunResults | None = None) -> Choice:
    """`earlier` has the results of the run that this one went on from."""
    if not control:
        return Choice(MODEL, False, {}, model.scores)
    outcomes, ours, theirs = held_out.outcomes("valid"), model.scores["valid"][:, 0], control.scores["valid"][:, 0]
    before, was_control = _carried(held_out, earlier), bool(earlier and earlier.exported == CONTROL)
    tonight = {"auc": _gain(outcomes, ours, theirs)}
    if held_out.data.manifest.task.group:
        tonight["gauc"] = intervals.ranking_difference(outcomes, ours, theirs)
    evidence = _add(before, tonight)
    # What was shown together is ranked together, so where that is clear it decides.
    if (_lead(evidence.get("gauc"), was_control) or _lead(evidence.get("auc"), was_control)) >= 0:
        return Choice(MODEL, False, evidence, model.scores)

    source_only = SourceOnlyIds(held_out.data, model.settings, model.checkpoints)
    if not source_only.tables:
        return Choice(CONTROL, False, evidence, control.scores)
    is_new = {split: held_out.apply(source_only, split) for split in held_out.rows}
    rows = is_new["valid"]
    evidence = _add(before, tonight | {"source_only_auc": _gain(outcomes[rows], ours[rows], theirs[rows])})
    if _lead(evidence.get("source_only_auc"), was_control=False) < 0:
        return Choice(CONTROL, False, evidence, control.scores)
    scores = {
        split: np.where(own[:, None], model.scores[split], control.scores[split]) for split, own in is_new.items()
    }
    return Choice(CONTROL, True, evidence, scores)


def _gain(outcomes: metrics.Outcomes, ours: np.ndarray, theirs: np.ndarray) -> Difference | None:
    """None for a handful of clicks, whose standard error cannot be trusted."""
    return intervals.difference(outcomes, [ours], [theirs]) if metrics.can_be_compared(outcomes) else None


def _lead(gain: Difference | None, was_control: bool) -> int:
    """1 if the transfer model is clearly ahead, −1 if the control is, and else 0."""
    if not gain or abs(gain.value) < NEGLIGIBLE:
        return 0
    if gain.value > _TO_LEAVE * gain.error:
        return 1
    return -1 if gain.value < -(_TO_STAY if was_control else _TO_LEAVE) * gain.error else 0


def _carried(held_out: HeldOut, earlier: RunResults | None) -> dict[str, Difference]:
    """The earlier evidence, unless it is of the same --valid files, which would then count twice."""
    if not earlier or (earlier.validated_on and earlier.validated_on == held_out.digest):
        return {}
    stored = earlier.evidence
    return {name: Difference.of(one["value"], math.hypot(one["error"], _NIGHTLY_DRIFT)) for name, one in stored.items()}


def _add(before: dict[str, Difference], tonight: dict[str, Difference | None]) -> dict[str, Difference]:
    """Each gain's mean over both, weighted by precision: a step of a Kalman filter."""
    evidence = dict(before)
    for name, new in tonight.items():
        if new:
            evidence[name], old = new, before.get(name)
            if old and abs(new.value - old.value) < _BREAK * (spread := math.hypot(old.error, new.error)):
                value = old.value + (new.value - old.value) * (old.error / spread) ** 2
                evidence[name] = Difference.of(value, old.error * new.error / spread)
    return evidence
