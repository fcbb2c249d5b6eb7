"""A warm start that goes on from earlier counts: deciding anew what to count, and carrying over what still holds.

The *evidence* is the rows that earlier runs kept, and today's. A statistic that is new is filled from the kept rows.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cctl_tf.dataset import kept, training_rows
from cctl_tf.dataset.training_rows import Loaded
from cctl_tf.models import design
from cctl_tf.models.architecture import Architecture
from cctl_tf.models.layout import Layout
from cctl_tf.models.statistics import ENCODINGS, Statistics, encodings_of
from cctl_tf.spec import DOMAINS, TARGET, kept_of
from cctl_tf.statistics import Folds, Rows, Statistic
from cctl_tf.statistics.encodings import TargetEncodings
from cctl_tf.statistics.screening import Segment
from cctl_tf.training import warm_start
from cctl_tf.training.counter import load_rows, time_samples
from cctl_tf.training.job import Earlier, Job

_ENOUGH_ROWS = 150_000  # Of each domain. A first run decides on samples of about this size.
_MOST_NEW_ROWS = 2_000_000  # Of each of today's logs, in the evidence
_FOLDS = 8  # Effects take a Newton step for each, and are near their optimum after so many.
_ROUNDING = 0.99  # Counts are weighted, in float32.


class Start(NamedTuple):
    """A model's architecture, and its statistics before today's rows."""

    architecture: Architecture
    statistics: Statistics


def decide(job: Job, earlier: Earlier, today: Loaded, distrusted: Sequence[Segment]) -> Start:
    """Keeps the earlier architecture unless the evidence calls for something that it lacks."""
    manifest = job.data.manifest
    before = earlier.layout.architecture
    carried = warm_start.carried_statistics(earlier, job.data)
    if job.refit_share is not None or manifest.has_events or not manifest.has_target:
        return Start(before, carried)
    if job.checkpoints.progress() or not _is_enough(job, earlier, encodings_of(carried)):
        return Start(before, carried)
    old = load_rows(job.data, job.settings, tuple(map(kept_of, DOMAINS))).weighed_down(distrusted)

    def evidence(names: Sequence[str] = ()) -> list[Rows]:
        pairs = zip(today.with_cells(names), old.with_cells(names), strict=True)
        joined = [Rows.concatenate([new.sample(_MOST_NEW_ROWS), rows]) for new, rows in pairs]
        return [rows.take(_interleaved(len(rows))) for rows in joined]

    logs = evidence()
    proposed = design.design(job.data, job.settings, logs)
    lapsed = {key for key, statistic in carried.items() if not statistic.still_holds(evidence(statistic.whole_columns))}
    is_kept = not lapsed and _parts(proposed) <= _parts(before)
    architecture = dataclasses.replace(before, estimates={}) if is_kept else proposed
    times = [sample for sample in time_samples(logs) if len(sample)]
    folds = Folds.by_time(_FOLDS, times, 0.0) if manifest.timed else Folds(_FOLDS)
    holding = [statistic for key, statistic in carried.items() if key not in lapsed]

    statistics: Statistics = {}
    for key, declared in Layout(manifest, architecture).statistics.items():
        if key == ENCODINGS:
            encodings = encodings_of({key: declared})
            with_priors = dataclasses.replace(encodings, priors=encodings.partial_fit(logs, folds).priors)
            statistics[key] = with_priors.partial_fit(old.logs, folds).with_sums_of(encodings_of(carried))
            continue
        continued = next(filter(None, map(declared.going_on_from, holding)), None)
        statistics[key] = continued or _filled(declared, evidence(declared.whole_columns), old, folds)
    return Start(architecture.with_fitted(statistics), statistics)


def _is_enough(job: Job, earlier: Earlier, counted: TargetEncodings) -> bool:
    """Whether the evidence is as large as what the earlier decisions may have rested on."""
    splits = job.data.manifest.splits
    if kept_of(TARGET) not in splits:  # An earlier release prepared the data.
        return False
    for domain in DOMAINS if job.settings.uses_source else [TARGET]:
        rows = splits[domain].rows + splits[kept_of(domain)].rows
        # Older formats record only their own rows, but their encodings have counted those of the whole chain.
        seen = max(kept.seen_rows(earlier.layout.manifest, domain), _ROUNDING * counted.rows(domain == TARGET))
        if rows < min(seen, _ENOUGH_ROWS, job.settings.preparation.kept_rows):
            return False
    return True


def _interleaved(count: int) -> np.ndarray:
    """An order in which the first rows are a sample of all, as they are in records."""
    return training_rows.spread(np.arange(count)).argsort()


def _filled(declared: Statistic, evidence: Sequence[Rows], old: Loaded, folds: Folds) -> Statistic:
    """What parts must have in common, such as a basis of words, is fitted to all the evidence."""
    return declared.partial_fit(evidence, folds).empty().partial_fit(old.for_statistic(declared), folds)


def _parts(architecture: Architecture) -> set[tuple[object, ...]]:
    """A name for each thing that a model reads."""
    parts: set[tuple[object, ...]] = {("slot", name) for name in architecture.slots}
    for encoding in architecture.encodings:
        parts |= {("encoding", *encoding.columns, feature) for feature in encoding.features}
    for taste in architecture.tastes:
        chosen = {"factors": taste.rank, "neighbours": taste.neighbours, "meetings": taste.meetings}
        parts |= {("taste", taste.label, taste.with_sources, name) for name, size in chosen.items() if size}
    parts |= {("match", match.column) for match in architecture.matches}
    parts |= {("pieces", name) for name in architecture.pieces}
    parts |= {("indicators", name, place) for name, size in architecture.indicators.items() for place in range(size)}
    return parts | {("recent", recent.column, recent.period) for recent in architecture.recent}
