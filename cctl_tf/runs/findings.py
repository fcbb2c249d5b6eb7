"""What may be wrong with a night's logs, judged against what the live version was trained on.

A *fault* spoils the run. A *change* may be an outage or the new normal, and only the next night can tell which.
"""

import dataclasses
import math

import numpy as np

from cctl_tf.evaluation import intervals, metrics
from cctl_tf.serving.scoring import Description

# A model's *lift* is its AUC less 0.5.
_KEPT_LIFT = 0.5  # The least part of the live version's own lift that sound rows allow
_SURELY = 3.0  # standard errors
_LEARNT_ERRORS = 2.5  # Standard errors of lift, which a model of scrambled labels reaches on one night in 160
_MOST_RATE_CHANGE = 2.0  # Weekends and holidays move a click rate by less.
_MOST_BLANK_RISE = 0.3  # In the share of rows that lack a column
_MOST_TOP_RISE = 0.5  # In the share of rows with one id. No campaign takes so much; "null" or "0" for a lost id does.
_UNRECORDED_TOP_SHARE = 0.25  # Formats 1 and 2 record none. Few logs have more in one user or item.

ALL_ROWS = "held-out"
BLANK = "blank"


@dataclasses.dataclass(frozen=True)
class Finding:
    """`change` names a change, so that the next night's can be matched with it. It is empty for a fault."""

    text: str
    change: str = ""


def in_columns(new: Description, live: Description) -> list[Finding]:
    """Columns that have gone blank, and ids that have become one value."""
    findings = []
    for name, before in (live.top_shares or dict.fromkeys(live.ids.values(), _UNRECORDED_TOP_SHARE)).items():
        if (share := new.top_shares.get(name, 0)) > before + _MOST_TOP_RISE:
            value = "is empty" if new.blank_shares[name] > share - 1e-9 else "has one value"
            findings.append(Finding(f"{name} {value} in {share:.0%} of the training rows."))
    for name, before in live.blank_shares.items():
        if (share := new.blank_shares.get(name, 0)) > before + _MOST_BLANK_RISE:
            findings.append(Finding(f"{name} is now empty in {share:.0%} of the training rows.", f"{BLANK} {name}"))
    return findings


def in_ranking(
    outcomes: metrics.Outcomes, new: np.ndarray, live: np.ndarray, live_auc: float | None, label: str, where: str
) -> list[Finding]:
    """Labels that neither model can predict, or that the live one predicts upside down.

    That the live one alone does badly shows nothing: the items may all be new.

    Args:
        new, live: The two models' scores of held-out rows.
        live_auc: What the live version had on held-out rows of its own. Format 1 does not record it.
        where: "validation", "test" or ALL_ROWS. A part of the rows is suspect only if both models clearly fail on it.
    """
    if not metrics.can_be_compared(outcomes) or (live_auc is not None and live_auc <= 0.5):
        return []
    ours = lift(outcomes, new)
    theirs = lift(outcomes, live)
    needed = _KEPT_LIFT * (live_auc - 0.5) if live_auc else 0.0
    figures = f"On the {where} rows the live version has an AUC of {0.5 + theirs.value:.4f} for {label}"
    if live_auc:
        figures += f", against at least {live_auc:.4f} on its own {'test' if where == 'test' else 'validation'} rows"
    if theirs.value < -max(needed, _SURELY * theirs.error):
        return [Finding(f"{figures}: are the labels inverted?")]

    live_fails = theirs.high < needed if live_auc else theirs.value < theirs.error
    has_learnt = ours.value > _LEARNT_ERRORS * ours.error
    if not live_fails or (has_learnt and ours.value >= needed):
        return []
    figures += f", and the new model has {0.5 + ours.value:.4f}"
    if where == ALL_ROWS and has_learnt:
        return [Finding(f"{figures}: are some of the labels scrambled?", f"lift {label}")]
    if where == ALL_ROWS or (ours.high < needed and ours.value < ours.error):
        return [Finding(f"{figures}: are the labels scrambled?")]
    return []


def in_click_rate(outcomes: metrics.Outcomes, live: np.ndarray, label: str, where: str) -> list[Finding]:
    """Far more clicks, or far fewer, than the live version expects. The arguments are as for `in_ranking`."""
    if not outcomes.weight.any():
        return []
    expected = float(np.sum(outcomes.weight * live))
    observed = float(np.sum(outcomes.weight * outcomes.label))
    click_weight = observed / metrics.count_clicks(outcomes)[0] if observed else float(outcomes.weight.mean())
    log_ratio = math.log((observed + click_weight) / (expected + click_weight))
    log_error = 1 / math.sqrt(max(expected, observed) / click_weight + 1)  # Of a Poisson count
    if abs(log_ratio) <= math.log(_MOST_RATE_CHANGE) + _SURELY * log_error:
        return []
    text = f"On the {where} rows the live version expects {expected:,.0f} clicks where there are {observed:,.0f}"
    return [Finding(f"{text}: is {label} logged in full?", f"{'more' if log_ratio > 0 else 'fewer'} {label}")]


def lift(outcomes: metrics.Outcomes, score: np.ndarray) -> intervals.Difference:
    """Of rows that have both classes."""
    difference = intervals.difference(outcomes, [score], [np.zeros_like(score)])
    assert difference
    return difference
