"""Choosing which parts of collaborative filtering to count, since each takes time and adds noise where it is no use.

One trial fit leaves out some training rows. A part is kept if it predicts those of the target or of the sources, or
the validation rows, beyond chance and given the parts before it. It must also hold in the validation rows.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.special

from cctl_tf.statistics import confirming, logistic
from cctl_tf.statistics.folds import Folds
from cctl_tf.statistics.logistic import Observations
from cctl_tf.statistics.rows import Rows
from cctl_tf.statistics.schema import TARGET_DOMAIN, Schema
from cctl_tf.statistics.tastes.statistic import Taste, Tastes

_PARTS = ("meetings", "factors", "neighbours")  # The cheapest first
_HELD_SHARE = 0.125
_TESTED_ROWS = 30_000  # Of each side, and of the validation rows. They show any gain that is worth having.
# The trial is fitted to the rows of an eighth of the users, or of more if that leaves fewer rows than this.
_LEAST_TRIAL_ROWS = 1_200_000
_TRIAL_SHARE = 0.125
_TRIAL_RANK = 24  # Tastes that only later factors show are too weak to learn.
_P_VALUE = 1e-3
_LEAST_VARIANCE = 0.004  # Of the logit, that a part must explain: about 0.001 of AUC
_RIDGE = 100.0  # On the coefficients of standardised features, which are seldom over 0.2
# There are fewer factors where users and items are many, which bounds the time, and fewer neighbours likewise.
_FACTOR_CELLS = 2**22
_NEIGHBOUR_CELLS = 2**23
_LEAST_LENGTH = 32
# At that length an item takes 500 bytes. A hashed column counts with all its buckets.
_MOST_ITEMS = 2**23
_MOST_USERS = 2**27


class _Tested(NamedTuple):
    """Rows that the trial has not counted, with the logits so far as offsets; and each part's features of them."""

    rows: Observations
    features: dict[str, np.ndarray]


def choose(schema: Schema, logs: Sequence[Rows], valid: Rows, rank: int, neighbours: int) -> list[Taste]:
    """For each label, perhaps one of all domains' rows, and perhaps one of the target's alone.

    Args:
        rank, neighbours: The most factors and neighbours of an item.
    """
    if len(schema.target.ids) < 2:
        return []
    graph = Tastes(schema, Taste(0, 0, False, are_linked(schema, logs)))
    if graph.nodes("user").total > _MOST_USERS or graph.nodes("item").total > _MOST_ITEMS:
        return []
    counted, held = _split(schema, logs)

    def largest(label: int, with_sources: bool) -> Taste:
        return _affordable(Tastes(schema, Taste(0, 0, False, with_sources, label)), rank, neighbours)

    def what_pays(whole: Taste) -> Taste:
        trial = Tastes(schema, dataclasses.replace(whole, rank=min(whole.rank, _TRIAL_RANK), meetings=True))
        parts = _paying_parts(_read(trial.partial_fit(counted, Folds(1)), held, valid))
        # Where either factors or neighbours pay, the other nearly always adds a little that no test shows.
        if not parts & {"factors", "neighbours"}:
            whole = dataclasses.replace(whole, rank=0, neighbours=0)
        return dataclasses.replace(whole, meetings="meetings" in parts)

    chosen = []
    for label in range(schema.labels):
        alone = largest(label, with_sources=False)
        if not are_linked(schema, logs):
            chosen.append(what_pays(alone))
            continue
        pooled = what_pays(largest(label, with_sources=True))
        # A large source takes the leading factors, so the target's own tastes need factors of their own.
        if not (pooled.rank or pooled.neighbours):
            alone = what_pays(alone)
        chosen += [pooled, dataclasses.replace(alone, meetings=alone.meetings and not pooled.meetings)]
    return [taste for taste in chosen if taste.rank or taste.neighbours or taste.meetings]


def _affordable(tastes: Tastes, rank: int, neighbours: int) -> Taste:
    items = tastes.nodes("item").total
    rank = min(rank, max(_FACTOR_CELLS // (tastes.nodes("user").total + items), _LEAST_LENGTH))
    neighbours = min(neighbours, max(_NEIGHBOUR_CELLS // items, _LEAST_LENGTH))
    return dataclasses.replace(tastes.taste, rank=rank, neighbours=neighbours)


def are_linked(schema: Schema, logs: Sequence[Rows]) -> bool:
    """Whether the sources have rows of users and items, of which either are the target's too."""
    ids = schema.target.ids
    shares_one = any(schema.target.fields[name].shared and schema.source.ids.get(t) == name for t, name in ids.items())
    return len(schema.source.ids) == 2 and shares_one and any(map(len, logs[1:]))


def _split(schema: Schema, logs: Sequence[Rows]) -> tuple[list[Rows], list[Rows]]:
    """Each domain's rows to count, and its rows to test on. With times, the latter are the latest."""
    total = sum(map(len, logs))
    share = max(_TRIAL_SHARE, _LEAST_TRIAL_ROWS / total)
    is_timed = logs[TARGET_DOMAIN].time.any()
    cut = np.quantile(logs[TARGET_DOMAIN].time, 1 - _HELD_SHARE) if is_timed else 1 - _HELD_SHARE
    counted = []
    held = []
    for domain, rows in enumerate(logs):
        if share < 1 and len(rows):
            rows = rows.take(rows.cluster_sample(max(int(share * len(rows)), 1), schema.side(domain).ids.get("user")))
        is_held = (rows.time if is_timed else rows.position) > cut
        counted.append(rows.take(~is_held))
        held.append(rows.take(np.flatnonzero(is_held)).sample(_TESTED_ROWS // (len(logs) - 1 if domain else 1)))
    return counted, held


def _read(trial: Tastes, held: Sequence[Rows], valid: Rows) -> list[_Tested]:
    """The validation rows, the target's held rows, and any of the sources', given a regression on their degrees."""
    groups = [[(valid.sample(_TESTED_ROWS), TARGET_DOMAIN)], [(held[TARGET_DOMAIN], TARGET_DOMAIN)]]
    if trial.taste.with_sources:
        groups.append([(rows, domain) for domain, rows in enumerate(held) if domain != TARGET_DOMAIN])
    tested = []
    for group in groups:
        values = np.concatenate([trial.transform(rows, domain) for rows, domain in group])
        by_domain = (rows.observations(trial.taste.label) for rows, _ in group)
        rows = Observations(*map(np.concatenate, zip(*by_domain, strict=True)))
        features = {name: values[:, columns.start : columns.stop] for name, columns in trial.parts.items()}
        tested.append(_given(_Tested(rows, features), "degrees"))
    return tested


def _paying_parts(tested: list[_Tested]) -> set[str]:
    """Takes the validation rows first."""
    paying = set()
    for name in _PARTS:
        valid = tested[0]
        if name not in valid.features:
            continue
        fits = (_regress(part.features[name], part.rows) for part in tested)
        terms = (valid.features[name] @ coefficients for coefficients, is_significant in fits if is_significant)
        if any(confirming.holds(term, valid.rows) for term in terms):
            paying.add(name)
            tested = [_given(part, name) for part in tested]
    return paying


def _given(tested: _Tested, name: str) -> _Tested:
    """With a regression on one part's features added to the offsets."""
    term = tested.features[name] @ _regress(tested.features[name], tested.rows)[0]
    centred = term - term.sum() / max(len(term), 1)
    return tested._replace(rows=tested.rows.with_offset(tested.rows.offset + centred))


def _regress(features: np.ndarray, rows: Observations) -> tuple[np.ndarray, bool]:
    """A logistic regression's coefficients for features, [rows, n], and whether it gains enough and beyond chance."""
    if not rows.weight.any():
        return np.zeros(features.shape[1], np.float32), False
    deviations = features.std(axis=0) + 1e-6
    standardised = (features - features.mean(axis=0)) / deviations
    coefficients = logistic.regress(standardised, rows, 0, _RIDGE).astype(np.float32)
    z, _ = confirming.score_test(standardised @ coefficients, rows)
    freedom = features.shape[1]  # The term was fitted to these rows, so its z² is about χ² with so many degrees.
    explained = (z**2 - freedom) / (logistic.derivatives(rows, rows.offset)[1].sum() + 1e-9)
    return coefficients / deviations, bool(
        scipy.special.chdtrc(freedom, z**2) < _P_VALUE and explained > _LEAST_VARIANCE
    )
