"""What may be wrong with a run's logs, judged against what the live version was trained on.

A finding is a *fault* or a *change*. A fault, such as inverted labels, spoils the run. A change, such as a column that
has gone blank, may be an outage or the new normal, and only the next run's logs can tell which.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cctl_tf.dataset.outcomes import codes, users
from cctl_tf.dataset.records import NO_USER, Batch
from cctl_tf.evaluation import intervals, metrics
from cctl_tf.features.columns import Columns

# A model's *lift* is its AUC less 0.5.
_KEPT_LIFT = 0.5  # The least part of the live version's own lift that sound rows allow
_SURE_ERRORS = 3.0  # Standard errors, which chance exceeds in one direction about once in 740 times
_LEARNT_ERRORS = 2.5  # Standard errors of lift, which a model of scrambled labels reaches on one night in 160
_LEAST_INVERSION = 0.05  # Of lift. What was popular and has gone stale gives less.
_MOST_RATE_CHANGE = 2.0  # Weekends and holidays move a click rate by less.
_LEAST_FURTHER_CLICKS = 30  # A label after the first, such as a purchase, may be rare and come in bursts.
_MOST_BLANK_RISE = 0.3  # In the share of rows that lack a column
_MOST_TOP_RISE = 0.5  # In the share of rows with one id. No campaign takes so much; "null" or "0" for a lost id does.
_LEAST_ROWS = 300  # In fewer, one busy user may well be most of the rows.
_MANY_ROWS = 5000
_FEW_ROWS_TOP_SHARE = 0.4  # Counts as usual in fewer than those, so that it takes nine tenths to raise a finding.
_UNRECORDED_TOP_SHARE = 0.25  # Formats 1 and 2 record none. Few logs have more in one user or item.
_ROUNDING_SLACK = 1e-9  # Two shares of the same rows may differ by this in floats.

ALL_ROWS = "held-out"  # The validation and test rows together, as messages name them
BLANK = "blank"  # The start of the name of a change in which a column has gone blank


@dataclasses.dataclass(frozen=True)
class Finding:
    """`change` names a change, so that the next night's can be matched with it. It is empty for a fault."""

    text: str
    change: str = ""


class Shares(NamedTuple):
    """Of some rows: the share in which each input is blank, and that of the commonest user and the commonest item."""

    blank: Mapping[str, float]
    top: Mapping[str, float]

    @classmethod
    def of(cls, columns: Columns, training: Batch) -> "Shares":
        """From training records, all of whose ids are known."""
        cells = {feature.name: columns.read(training, feature.name) for feature in columns.inputs}
        blank = {feature.name: float(feature.is_blank(cells[feature.name]).mean()) for feature in columns.inputs}
        return cls(blank, {name: _top_share(cells[name][:, 0]) for name in columns.id_names.values() if name in cells})

    @classmethod
    def of_staged(cls, columns: Columns, rows: pa.Table) -> "Shares":
        blank = {}
        for feature in columns.inputs:
            cells = rows[feature.staged]
            is_blank = pc.equal(cells, "") if feature.staged_type == "VARCHAR" else cells.is_null()
            blank[feature.name] = float(np.mean(is_blank))
        ids = [feature for feature in columns.ids.values() if feature.served]
        return cls(blank, {feature.name: _top_share(codes(rows[feature.staged])) for feature in ids})


def _top_share(ids: np.ndarray) -> float:
    return float(np.unique(ids, return_counts=True)[1].max() / len(ids))


def in_columns(new: Shares, live: Shares, ids: Iterable[str], where: str) -> list[Finding]:
    """Finds ids that have collapsed into one value, which is a fault, and columns that have gone blank, a change."""
    findings = []
    for name, live_share in (live.top or dict.fromkeys(ids, _UNRECORDED_TOP_SHARE)).items():
        share = new.top.get(name, 0)
        if share > live_share + _MOST_TOP_RISE:
            top_is_blank = new.blank[name] > share - _ROUNDING_SLACK
            state = "is empty" if top_is_blank else "has one value"
            findings.append(Finding(f"{name} {state} in {share:.0%} of the {where}."))
    for name, live_share in live.blank.items():
        share = new.blank.get(name, 0)
        if share > live_share + _MOST_BLANK_RISE:
            findings.append(Finding(f"{name} is now empty in {share:.0%} of the {where}.", f"{BLANK} {name}"))
    return findings


def in_staged(rows: pa.Table, columns: Columns, usual: Shares, where: str) -> list[Finding]:
    """As `in_columns`. One busy user can be half of a quiet hour, so a column must be blank for many users too."""
    if len(rows) < _LEAST_ROWS:
        return []
    shares = Shares.of_staged(columns, rows)
    if len(rows) < _MANY_ROWS:
        usual = usual._replace(top={name: max(usual.top.get(name, 0), _FEW_ROWS_TOP_SHARE) for name in shares.top})
    user = users(rows, columns)
    _, firsts = np.unique(user, return_index=True)
    one_for_each_user = np.union1d(firsts, np.flatnonzero(user == NO_USER))
    by_user = Shares.of_staged(columns, rows.take(one_for_each_user)).blank
    shares = shares._replace(blank={name: min(share, by_user[name]) for name, share in shares.blank.items()})
    return in_columns(shares, usual, columns.id_names.values(), f"{where} rows")


def if_inverted(outcomes: metrics.Outcomes, score: np.ndarray, label: str) -> list[Finding]:
    """For rows that have no model of their own, but only a `score` from the earlier click rates of their ids."""
    if not metrics.can_be_compared(outcomes):
        return []
    measured = lift(outcomes, score)
    if measured.value < -max(_LEAST_INVERSION, _SURE_ERRORS * measured.error):
        return [Finding(f"Earlier click rates have an AUC of {0.5 + measured.value:.4f} for {label}: is it inverted?")]
    return []


def in_ranking(
    outcomes: metrics.Outcomes, new: np.ndarray, live: np.ndarray, live_auc: float | None, label: str, where: str
) -> list[Finding]:
    """Finds labels that the live version ranks in reverse, or that neither model can predict.

    That the live version alone does badly shows nothing: the items may all be new.

    Args:
        new, live: The two models' scores of held-out rows, each [rows].
        live_auc: What the live version had on held-out rows of its own. Format 1 does not record it.
        where: "validation", "test" or ALL_ROWS. A part of the rows is suspect only if both models clearly fail on it.
    """
    live_never_learnt = live_auc is not None and live_auc <= 0.5
    if not metrics.can_be_compared(outcomes) or live_never_learnt:
        return []
    new_lift = lift(outcomes, new)
    live_lift = lift(outcomes, live)
    needed_lift = _KEPT_LIFT * (live_auc - 0.5) if live_auc else 0.0
    figures = f"On the {where} rows the live version has an AUC of {0.5 + live_lift.value:.4f} for {label}"
    if live_auc:
        figures += f", against at least {live_auc:.4f} on its own {'test' if where == 'test' else 'validation'} rows"
    if live_lift.value < -max(needed_lift, _SURE_ERRORS * live_lift.error):
        return [Finding(f"{figures}: are the labels inverted?")]

    # With no record of its AUC, the live version fails if it is within one standard error of chance.
    live_fails = live_lift.high < needed_lift if live_auc else live_lift.value < live_lift.error
    new_beats_chance = new_lift.value > _LEARNT_ERRORS * new_lift.error
    new_passes = new_beats_chance and new_lift.value >= needed_lift
    if not live_fails or new_passes:
        return []

    figures += f", and the new model has {0.5 + new_lift.value:.4f}"
    if where == ALL_ROWS and new_beats_chance:
        return [Finding(f"{figures}: are some of the labels scrambled?", f"lift {label}")]
    new_clearly_fails = new_lift.high < needed_lift and new_lift.value < new_lift.error
    if where == ALL_ROWS or new_clearly_fails:
        return [Finding(f"{figures}: are the labels scrambled?")]
    return []


def in_click_rate(
    outcomes: metrics.Outcomes, live: np.ndarray, label: str, where: str, is_first: bool = True
) -> list[Finding]:
    """Finds far more clicks, or far fewer, than the live version expects. The arguments are as for `in_ranking`.

    The clicks are taken as a Poisson count, whose logarithm has a standard error of about 1 / √count. One click is
    added to the observed and the expected count alike, so that a count of zero has a logarithm.
    """
    if not outcomes.weight.any():
        return []
    expected = float(np.sum(outcomes.weight * live))
    observed = float(np.sum(outcomes.weight * outcomes.label))
    click_weight = observed / metrics.count_clicks(outcomes)[0] if observed else float(outcomes.weight.mean())
    if not is_first and max(expected, observed) < _LEAST_FURTHER_CLICKS * click_weight:
        return []
    log_ratio = math.log((observed + click_weight) / (expected + click_weight))
    log_error = 1 / math.sqrt(max(expected, observed) / click_weight + 1)
    if abs(log_ratio) <= math.log(_MOST_RATE_CHANGE) + _SURE_ERRORS * log_error:
        return []
    text = f"On the {where} rows the live version expects {expected:,.0f} clicks where there are {observed:,.0f}"
    direction = "more" if log_ratio > 0 else "fewer"
    return [Finding(f"{text}: is {label} logged in full?", f"{direction} {label}")]


def lift(outcomes: metrics.Outcomes, score: np.ndarray) -> intervals.Difference:
    """Returns the AUC less 0.5, which is that of a constant score, with its error. The rows must have both classes."""
    difference = intervals.difference(outcomes, [score], [np.zeros_like(score)])
    assert difference
    return difference
