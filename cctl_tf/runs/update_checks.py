"""Whether an update's rows look broken, by the gate's `findings`. Any finding holds them back.

The gate lets a change pass once a second night has shown it. An outage may well last two hours, so here it never does.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cctl_tf.dataset import outcomes, records, training_rows
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.evaluation import metrics
from cctl_tf.features.columns import raw_tensors
from cctl_tf.models.scoring import in_chunks
from cctl_tf.runs import findings
from cctl_tf.runs.findings import Finding, Shares
from cctl_tf.serving.chosen import Chosen
from cctl_tf.serving.scoring import Description
from cctl_tf.spec import SOURCE, TARGET
from cctl_tf.statistics import logistic
from cctl_tf.statistics.arrays import evenly

_CHECKED_ROWS = 20_000  # They give a share to within 1%.
_PRIOR_ROWS = 20.0  # Shrinks the click rate of an item or a user with few rows.
_WHERE = "new"


class Checked(NamedTuple):
    """What was found, and each staged target row's score of the first label from before the update, [rows]."""

    findings: list[Finding]
    scores: np.ndarray


def check_target(rows: pa.Table, live: Chosen, description: Description) -> Checked:
    data = live.main.model.data
    manifest = data.manifest
    columns = manifest.columns[TARGET]
    encoder = data.encoder(TARGET, [feature for feature in columns if feature.served])
    batch = {name: cells.numpy() for name, cells in encoder(raw_tensors(rows, columns.inputs)).items()}
    scores = in_chunks(live.in_graph, batch, ("ids", "numbers"))
    found = findings.in_staged(rows, columns, Shares(description.blank_shares, description.top_shares), _WHERE)
    if manifest.has_events or not manifest.has_target:  # There is no click rate, or no figure of this surface's.
        return Checked(found, scores[:, 0])

    batch = _outcomes(rows, data, TARGET)
    for number, label in enumerate(manifest.task.labels):
        labelled = metrics.Outcomes.of(batch, number, description.logs["negative_rate"])
        own_auc = description.least_auc(label, "valid")
        by_item = _by_other_users(rows, data, labelled)
        found += findings.in_ranking(labelled, by_item, scores[:, number], own_auc, label, _WHERE)
        found += findings.in_click_rate(labelled, scores[:, number], label, _WHERE, is_first=not number)
    return Checked(found, scores[:, 0])


def check_source(rows: pa.Table, data: Prepared) -> list[Finding]:
    """Compares them with a sample of the source's training rows, whose click rates of each id stand in for a model."""
    manifest = data.manifest
    if not manifest.splits[SOURCE].rows:
        return []
    rows = rows.take(evenly(len(rows), _CHECKED_ROWS))
    columns = manifest.columns[SOURCE]
    sample = data.records(SOURCE).read(0)  # A uniform sample
    found = []
    if len(manifest.sources) == 1:  # Otherwise the shares follow which sources have rows.
        found = findings.in_staged(rows, columns, Shares.of(columns, sample), _WHERE)
    if manifest.has_events or manifest.origin.flags.source_events:
        return _of_source(found)

    batch = _outcomes(rows, data, SOURCE)
    ids = list(columns.ids.values())
    encoder = data.encoder(SOURCE, ids, histories=False)
    label, weight = records.observed(sample)
    source = rows["source"].to_numpy()
    rates = np.array([part.rates[0] if part.rates[0] is not None else np.nan for part in manifest.sources])
    is_known = (rates[source] > 0) & (rates[source] < 1)
    rates = np.nan_to_num(rates)
    logits = np.array(list(map(logistic.log_odds, rates)))[source]
    rate = rates[sample["source"]]
    for feature in ids:
        size = training_rows.count_indexes(manifest, feature.vocabulary)
        seen = columns.read(sample, feature.name)[:, 0]
        excess = np.bincount(seen, weight * (label - rate), size)
        hessian = np.bincount(seen, weight * rate * (1 - rate), size) + _PRIOR_ROWS * rate.mean()
        index = encoder.encode(feature, feature.raw(rows[feature.staged])).numpy()[:, 0]
        logits += (excess / hessian)[index] * (index > 0)
    labelled = metrics.Outcomes.of(batch)[is_known]
    scores = logistic.sigmoid(logits)[is_known]
    name = manifest.task.labels[0]
    found += findings.if_inverted(labelled, scores, name) + findings.in_click_rate(labelled, scores, name, _WHERE)
    return _of_source(found)


def _of_source(found: list[Finding]) -> list[Finding]:
    return [Finding(f"In the source: {finding.text}") for finding in found]


def _outcomes(rows: pa.Table, data: Prepared, domain: str) -> records.Batch:
    return {
        "label": outcomes.labels(rows, len(data.manifest.task.labels)),
        "weight": rows["weight"].to_numpy(),
        "user": outcomes.users(rows, data.manifest.columns[domain]),
    }


def _by_other_users(rows: pa.Table, data: Prepared, labelled: metrics.Outcomes) -> np.ndarray:
    """Each row's item's click rate among the other half of the users. It stands in for the gate's new model."""
    item = data.manifest.columns[TARGET].ids.get("item")
    if not item:
        return np.zeros(len(rows))
    _, index = np.unique(outcomes.codes(rows[item.staged]), return_inverse=True)
    user = outcomes.users(rows, data.manifest.columns[TARGET])
    half = np.where(user == records.NO_USER, np.arange(len(rows)), user) % 2
    excess = labelled.weight * (
        labelled.label - np.sum(labelled.weight * labelled.label) / (labelled.weight.sum() or 1)
    )
    size = 2 * index.max() + 2
    lifts = np.bincount(2 * index + half, excess, size) / (
        np.bincount(2 * index + half, labelled.weight, size) + _PRIOR_ROWS
    )
    return lifts[2 * index + 1 - half]
