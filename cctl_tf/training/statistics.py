"""Fitting a model's statistics, before its first step: screen the source, choose the architecture, and count."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cctl_tf import files
from cctl_tf.dataset import records, training_rows
from cctl_tf.dataset.training_rows import Loaded
from cctl_tf.errors import UserError
from cctl_tf.models import design, scoring
from cctl_tf.models.architecture import Architecture
from cctl_tf.models.layout import Layout
from cctl_tf.models.statistics import ENCODINGS, EXTRA, Statistics, declare, encodings_of
from cctl_tf.spec import TARGET
from cctl_tf.statistics import Rows, screening
from cctl_tf.statistics.screening import Segment, TargetModel
from cctl_tf.tasks import work
from cctl_tf.training import memory, out_of_fold, redeciding, replay, warm_start
from cctl_tf.training.counter import Counter, counting
from cctl_tf.training.inputs import trained_shards
from cctl_tf.training.job import Job
from cctl_tf.transfer.base import method_class

_CHECKED_ROWS = 1024  # A layer that computes something else shows it on these.
_TOLERANCE = 1e-3  # About that of the float16 in which training reads statistics


def fit_statistics(job: Job, trains_here: bool) -> None:
    """Stores the statistics beside the checkpoints, unless that has been done.

    Args:
        trains_here: Whether the embedding tables will be in this machine's memory.
    """
    if job.checkpoints.has_counts:
        work.discard(job.checkpoints.folder)  # The driver may have been killed just before it did this.
        return
    files.gfile.makedirs(job.checkpoints.folder)
    budget = memory.Budget(job.data.manifest, job.settings)
    budget.check_rows()
    with counting(job.data, job.settings, job.checkpoints.folder, job.gives_to, job.takes_from) as counter:
        _fit_statistics(job, counter, budget, trains_here)


def _fit_statistics(job: Job, counter: Counter, budget: memory.Budget, trains_here: bool) -> None:
    manifest = job.data.manifest
    architecture, start, distrusted, target_model = counter.on_sample(_choose_the_model, job)
    encodings = encodings_of(start)
    start[ENCODINGS] = counter.apply("pairs", encodings.with_pairs_in, encodings, [], {})
    architecture = architecture.with_fitted(start)
    budget.check_tables(Layout(manifest, architecture), trains_here)

    shards = trained_shards(job.data, job.plan(architecture), architecture)
    counted = out_of_fold.count(job, counter, start, distrusted, shards)
    if target_model.effects:
        schema = training_rows.schema(manifest)
        known = distrusted
        # Logs of events are screened only here, by what the statistics have counted of all of them.
        significance = job.settings.transfer.significance if manifest.has_events else 0.0
        distrusted = screening.screen_whole(schema, counted.sample, target_model, known, counted.likeness, significance)
        if manifest.has_events and any(segment.columns and segment not in known for segment in distrusted):
            counted = out_of_fold.count(job, counter, start, distrusted, shards, attempt=1)
    del start, encodings
    statistics = counted.statistics
    architecture = architecture.with_fitted(statistics)
    keeps_weights = job.earlier and warm_start.has_same_inputs(job.earlier.layout, Layout(manifest, architecture))
    if not (keeps_weights or job.checkpoints.progress()):  # Weights expect their inputs as they were.
        architecture = dataclasses.replace(architecture, scaling=counted.scaling)
    if extra := {key: statistic for key, statistic in statistics.items() if key.startswith(EXTRA)}:
        counter.on_sample(_check_extra_layers, architecture, extra)
    if manifest.update_seconds and job.refit_share is None:
        replay.write(job, statistics, architecture.source_ids, distrusted)
    job.checkpoints.save_start(architecture, statistics, distrusted, target_model)


class _Chosen(NamedTuple):
    """A model's architecture, its statistics before today's rows, and what screening has found so far."""

    architecture: Architecture
    statistics: Statistics
    distrusted: list[Segment]
    target_model: TargetModel


def _choose_the_model(loaded: Loaded, job: Job) -> _Chosen:
    by_effects, target_model = _screen(job, loaded.logs)
    start = _start(job, loaded.weighed_down(by_effects), by_effects)
    distrusted = _screen_further(job, loaded, start.architecture, target_model, by_effects)
    if any(segment not in by_effects for segment in distrusted):
        start = _start(job, loaded.weighed_down(distrusted), distrusted)
    return _Chosen(*start, distrusted, target_model)


def _screen(job: Job, logs: Sequence[Rows]) -> tuple[list[Segment], TargetModel]:
    """The distrusted parts of the source, and the model of the target that the selector's credit goes by."""
    transfer = job.settings.transfer
    if not (method_class(job.settings).has_selector and transfer.credit):
        return [], TargetModel({})
    earlier = warm_start.carried_segments(job.earlier, job.data) if job.earlier else []
    # A refit decides nothing anew, and stand-ins would agree with the rows that they copy.
    if job.refit_share is not None or not job.data.manifest.has_target:
        return earlier, TargetModel({})
    schema = training_rows.schema(job.data.manifest)
    target_model = TargetModel.fit(schema, logs[0])
    if job.data.manifest.has_events:  # A source may differ in what is popular, and still know what goes together.
        return [], target_model
    return screening.screen(schema, logs, target_model, transfer.significance, earlier), target_model


def _screen_further(
    job: Job, loaded: Loaded, architecture: Architecture, target_model: TargetModel, distrusted: list[Segment]
) -> list[Segment]:
    """Screens the source by the tastes and the matches that the target's rows have called for."""
    if not target_model.effects or job.data.manifest.has_events:
        return distrusted
    schema = training_rows.schema(job.data.manifest)
    statistics = design.screening_statistics(schema, architecture, loaded.logs)
    logs = loaded.with_cells([name for statistic in statistics for name in statistic.whole_columns])
    significance = job.settings.transfer.significance
    return screening.screen_further(schema, logs, target_model, significance, distrusted, statistics)


def _start(job: Job, loaded: Loaded, distrusted: list[Segment]) -> redeciding.Start:
    if job.earlier:
        return redeciding.decide(job, job.earlier, loaded, distrusted)
    if job.checkpoints.progress():  # An unfinished model of an older format has weights, which need their architecture.
        architecture = job.checkpoints.layout(job.data.manifest, job.settings).architecture
    else:
        architecture = design.design(job.data, job.settings, loaded.logs)
    return redeciding.Start(architecture, Layout(job.data.manifest, architecture).statistics)


def _check_extra_layers(loaded: Loaded, architecture: Architecture, statistics: Statistics) -> None:
    """Training reads a statistic's `transform` and serving reads its layer, so a difference would go unseen."""
    data = loaded.data
    for key, statistic in statistics.items():
        layer = declare(statistic.schema, architecture)[key].layer(statistic, data.manifest.columns)
        for name, table in layer.tables.items():
            table.assign(statistic.array(name))
        batch = records.take(data.records(TARGET).read(0), slice(_CHECKED_ROWS))
        served = layer({name: batch[name] for name in scoring.COLUMNS}, TARGET).numpy()
        expected = statistic.transform(loaded.with_cells(statistic.whole_columns)[0].take(slice(len(served))))
        if served.shape != expected.shape or not np.allclose(served, expected, _TOLERANCE, _TOLERANCE):
            raise UserError(f"{type(layer).__name__} must compute what {type(statistic).__name__}.transform does")
