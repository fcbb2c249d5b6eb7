"""The check that a model must pass before it replaces the live version."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from cctl_tf.evaluation import intervals, metrics

_CLEARLY_WORSE_AUC = 0.002  # Behind by more than this, with the whole interval below zero.
_CLEARLY_WORSE_LOSS = 1.25
_KEPT_LIFT = 0.5  # The least share of its lead over guessing that the live model must keep on new rows.
_MOST_RATE_CHANGE = 2.0


@dataclasses.dataclass(frozen=True)
class Decision:
    """Whether to hold a model back, a sentence on why, and whether the model is unfit to be trained further."""

    held_back: bool
    note: str
    spoiled: bool = False


def suspect_labels(outcomes: metrics.Outcomes, live: np.ndarray, own_auc: float | None) -> str:
    """What is wrong, if the live model does far worse on these rows than on its own validation rows."""
    lift = intervals.difference(outcomes, [live], [np.zeros_like(live)])
    if own_auc is None:  # Format 1 does not record it.
        if lift and lift.low < 0:
            return f"has an AUC of {0.5 + lift.value:.4f}, not clearly above guessing"
    elif lift and lift.high < _KEPT_LIFT * (own_auc - 0.5):
        return f"has an AUC of {0.5 + lift.value:.4f}, against {own_auc:.4f} on its own validation rows"
    predicted, observed = (float(np.sum(outcomes.weight * values)) for values in (live, outcomes.label))
    click = float(np.mean(outcomes.weight[outcomes.label > 0])) if observed else float(outcomes.weight.min())
    chance = 3 / math.sqrt(np.count_nonzero(outcomes.label) + 1)
    if abs(math.log((predicted + click) / (observed + click))) > math.log(_MOST_RATE_CHANGE) + chance:
        return f"expects {predicted:,.0f} clicks where there are {observed:,.0f}"
    return ""


def compare(outcomes: metrics.Outcomes, new: np.ndarray, live: np.ndarray) -> tuple[bool, str]:
    """Whether the new scores are clearly worse, and the figures."""
    gap, losses = intervals.difference(outcomes, [new], [live]), [metrics.log_loss(outcomes, s) for s in (new, live)]
    if not gap:
        return False, "the rows are all of one class"
    worse = (gap.high < 0 and gap.value < -_CLEARLY_WORSE_AUC) or losses[0] > _CLEARLY_WORSE_LOSS * losses[1]
    figures = (
        f"AUC {gap.value:+.4f} ({gap.low:+.4f} to {gap.high:+.4f}), log loss {losses[0]:.4f} against {losses[1]:.4f}"
    )
    return worse, figures


def decide(
    name: str,
    own_auc: float | None,
    outcomes: Mapping[str, metrics.Outcomes],
    live: Mapping[str, np.ndarray],
    candidates: Mapping[str, np.ndarray],
) -> Decision:
    """Judges a run by its held-out rows.

    Args:
        name, own_auc: The live version's folder, and the AUC that it had when it was trained.
        outcomes, live: For each held-out split, what happened and the live version's scores.
        candidates: Scores of the validation rows, by the words for what gave them. None may be clearly worse.
    """
    for split, rows in outcomes.items():
        if wrong := suspect_labels(rows, live[split], own_auc):
            words = "validation" if split == "valid" else split
            return Decision(
                True, f"On the {words} rows {name} {wrong}: are the labels scrambled, inverted or incomplete?", True
            )
    compared = {what: compare(outcomes["valid"], scores, live["valid"]) for what, scores in candidates.items()}
    worse = any(is_worse for is_worse, _ in compared.values())
    figures = "; ".join(f"{what} has {text}" for what, (_, text) in compared.items())
    note = f"Against {name} on this run's validation rows, {figures}."
    return Decision(worse, f"It is clearly worse. {note}" if worse else note, worse)
