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
_CLEAR_LEAD = 1.96  # Standard errors by which a model is clearly ahead: its 95% interval then excludes 0.
_LEAD_TO_STAY = 1.0  # A control that was exported last time needs less, so that the choice does not flip each night.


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
    """Chooses the transfer model, the control, or the control with the transfer model for ids that only sources know.

    Args:
        earlier: The results of the run that this one was warm-started from.
    """
    if not control:
        return Choice(MODEL, False, {}, model.scores)
    outcomes = held_out.outcomes("valid")
    model_score = model.scores["valid"][:, 0]
    control_score = control.scores["valid"][:, 0]
    prior = _earlier_evidence(held_out, earlier)
    was_control = bool(earlier and earlier.exported == CONTROL)

    gains = {"auc": _gain(outcomes, model_score, control_score)}
    if held_out.data.manifest.task.group:
        gains["gauc"] = intervals.ranking_difference(outcomes, model_score, control_score)
    evidence = _update_evidence(prior, gains)
    # Rows that were shown together are ranked together, so a clear lead in GAUC decides. Otherwise AUC does.
    lead = _lead(evidence.get("gauc"), was_control) or _lead(evidence.get("auc"), was_control)
    if lead >= 0:
        return Choice(MODEL, False, evidence, model.scores)

    # The control is ahead, but it knows nothing of ids that only sources have. Those rows are judged on their own.
    source_only = SourceOnlyIds(held_out.data, model.settings, model.checkpoints)
    if not source_only.tables:
        return Choice(CONTROL, False, evidence, control.scores)
    is_source_only = {split: held_out.apply(source_only, split) for split in held_out.rows}
    rows = is_source_only["valid"]
    gains["source_only_auc"] = _gain(outcomes[rows], model_score[rows], control_score[rows])
    evidence = _update_evidence(prior, gains)
    if _lead(evidence.get("source_only_auc"), was_control=False) < 0:
        return Choice(CONTROL, False, evidence, control.scores)
    scores = {
        split: np.where(mask[:, None], model.scores[split], control.scores[split])
        for split, mask in is_source_only.items()
    }
    return Choice(CONTROL, True, evidence, scores)


def _gain(outcomes: metrics.Outcomes, model_score: np.ndarray, control_score: np.ndarray) -> Difference | None:
    """The model's AUC minus the control's. It is None for a handful of clicks, whose standard error is unreliable."""
    if not metrics.can_be_compared(outcomes):
        return None
    return intervals.difference(outcomes, [model_score], [control_score])


def _lead(gain: Difference | None, was_control: bool) -> int:
    """1 if the transfer model is clearly ahead, −1 if the control is, and else 0."""
    if not gain or abs(gain.value) < NEGLIGIBLE:
        return 0
    if gain.value > _CLEAR_LEAD * gain.error:
        return 1
    control_needs = _LEAD_TO_STAY if was_control else _CLEAR_LEAD
    return -1 if gain.value < -control_needs * gain.error else 0


def _earlier_evidence(held_out: HeldOut, earlier: RunResults | None) -> dict[str, Difference]:
    """The Kalman filter's prediction step: each earlier gain keeps its value, and its variance grows by drift².

    Evidence from the same --valid files is dropped, because it would count twice.
    """
    if not earlier or (earlier.validated_on and earlier.validated_on == held_out.digest):
        return {}
    return {
        name: Difference.of(gain["value"], math.hypot(gain["error"], _NIGHTLY_DRIFT))
        for name, gain in earlier.evidence.items()
    }


def _update_evidence(prior: dict[str, Difference], gains: dict[str, Difference | None]) -> dict[str, Difference]:
    """Adds this run's gains to the earlier ones. A gain that was not measured this time keeps its earlier value."""
    evidence = dict(prior)
    for name, measured in gains.items():
        if measured:
            evidence[name] = _kalman_update(prior.get(name), measured)
    return evidence


def _kalman_update(prior: Difference | None, measured: Difference) -> Difference:
    """The Kalman filter's update step, which is the mean of the two weighted by precision.

    With variances P (prior) and R (measured), K = P ÷ (P + R). The value is prior + K × (measured − prior), and its
    variance is P × R ÷ (P + R). If the two disagree by `_BREAK` standard errors or more, the prior is dropped.
    """
    if not prior:
        return measured
    innovation = measured.value - prior.value
    innovation_error = math.hypot(prior.error, measured.error)
    if abs(innovation) < _BREAK * innovation_error:
        kalman_gain = (prior.error / innovation_error) ** 2
        return Difference.of(prior.value + innovation * kalman_gain, prior.error * measured.error / innovation_error)
    return measured
