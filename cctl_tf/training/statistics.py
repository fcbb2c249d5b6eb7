"""Fitting a model's statistics, before its first step: screen the source, choose the architecture, and count."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cctl_tf import files
from cctl_tf.dataset import event_logs, records, training_rows
from cctl_tf.dataset.training_rows import Loaded
from cctl_tf.errors import UserError
from cctl_tf.models import design, scoring
from cctl_tf.models.architecture import Architecture
from cctl_tf.models.input_scaling import Scaling
from cctl_tf.models.layout import Layout
from cctl_tf.models.statistics import ENCODINGS, EXTRA, Statistics, declare, encodings_of
from cctl_tf.spec import SOURCE, TARGET
from cctl_tf.statistics import Folds, Rows, Statistic, screening
from cctl_tf.statistics.arrays import evenly
from cctl_tf.statistics.folds import OutOfFold
from cctl_tf.statistics.screening import Segment, TargetModel
from cctl_tf.training import memory, redeciding, replay, warm_start
from cctl_tf.training.counting_on import load_rows, time_samples
from cctl_tf.training.inputs import trained_shards
from cctl_tf.training.job import Job
from cctl_tf.transfer.base import method_class

_INNER_QUANTILES = (0.01, 0.99)  # A span between these ignores a few rows with a wrong clock.
_SCALING_ROWS = 20_000  # Enough for the mean and the size of each column
_CHECKED_ROWS = 1024  # A layer that computes something else shows it on these.
_TOLERANCE = 1e-3  # About that of the float16 in which training reads statistics
_MOST_LAG = 0.25  # Of the training period. With a longer lag, too many rows would read no statistics at all.


def fit_statistics(job: Job, trains_here: bool) -> None:
    """Stores the statistics beside the checkpoints, unless that has been done.

    A stream's data is a sample of it, whose counts its windows will replace.

    Args:
        trains_here: Whether the embedding tables will be in this machine's memory.
    """
    if job.checkpoints.has_architecture:
        return
    manifest = job.data.manifest
    files.gfile.makedirs(job.checkpoints.folder)
    budget = memory.Budget(manifest, job.settings)
    budget.check_rows()

    loaded = load_rows(job.data, job.settings)
    by_effects, target_model = _screen(job, loaded.logs)
    weighed = loaded.weighed_down(by_effects)
    architecture, statistics = _start(job, weighed, by_effects)
    distrusted = _screen_further(job, loaded, architecture, target_model, by_effects)
    if distrusted != by_effects:
        weighed = loaded.weighed_down(distrusted)
    if any(segment not in by_effects for segment in distrusted):
        architecture, statistics = _start(job, weighed, distrusted)
    unweighed = loaded if manifest.has_events else None
    loaded = weighed

    statistics[ENCODINGS] = encodings_of(statistics).with_pairs_of(loaded.logs)
    architecture = architecture.with_fitted(statistics)
    budget.check_tables(Layout(manifest, architecture), trains_here)

    shards = trained_shards(job.data, job.plan(architecture), architecture)
    counted = count(job, statistics, loaded, shards, job.checkpoints.encoded_prefix)
    if target_model.effects:
        schema = training_rows.schema(manifest)
        known = distrusted
        # Logs of events are screened only here, by what the statistics have counted of all of them.
        significance = job.settings.transfer.significance if manifest.has_events else 0.0
        distrusted = screening.screen_whole(schema, loaded.logs, target_model, known, counted.out_of_fold, significance)
        if unweighed and any(segment.columns and segment not in known for segment in distrusted):
            counted = count(job, statistics, unweighed.weighed_down(distrusted), shards, job.checkpoints.encoded_prefix)
    statistics = counted.statistics
    architecture = architecture.with_fitted(statistics)
    keeps_weights = job.earlier and warm_start.has_same_inputs(job.earlier.layout, Layout(manifest, architecture))
    if not (keeps_weights or job.checkpoints.progress()):  # Weights expect their inputs as they were.
        architecture = dataclasses.replace(architecture, scaling=counted.scaling)
    _check_extra_layers(architecture, statistics, loaded)
    if manifest.update_seconds and job.refit_share is None:
        replay.write(job, statistics, architecture.source_ids, distrusted)
    job.checkpoints.save_start(architecture, statistics, distrusted, target_model)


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
    if job.checkpoints.progress():  # An unfinished model of format 1 has weights, but has stored no architecture.
        architecture = job.checkpoints.layout(job.data.manifest, job.settings).architecture
    else:
        architecture = design.design(job.data, job.settings, loaded.logs)
    return redeciding.Start(architecture, Layout(job.data.manifest, architecture).statistics)


def choose_folds(job: Job, logs: Sequence[Rows]) -> Folds:
    """With times, a training row's view lags as far as a served row's statistics will.

    That is up to the time between updates or, in a warm start, between runs. Otherwise it is the span of the
    validation and test rows.
    """
    manifest = job.data.manifest
    if manifest.has_events:
        return Folds(event_logs.FOLDS)
    count = job.settings.network.folds
    times = time_samples(logs)  # A window may lack the target.
    if manifest.source_cut is None or not times:
        return Folds(count)
    if manifest.update_seconds:
        return Folds.by_period(manifest.update_seconds, manifest.source_cut, times)
    if job.earlier:
        horizon = _span(times[0])
    else:
        horizon = 2 * _span(job.data.steering_rows()["time"])
        if manifest.new_since is not None:
            horizon += max(manifest.source_cut - manifest.new_since, 0)
        horizon = min(horizon, _MOST_LAG * float(np.ptp(times[0])))
    folds = Folds.by_time(2 * count, times, horizon)  # Twice as many spans take as long as random folds do.
    return dataclasses.replace(folds, have_own_levels=manifest.recounts)


def _span(times: np.ndarray) -> float:
    return float(np.ptp(np.quantile(times, _INNER_QUANTILES)))


class Counted(NamedTuple):
    """What `count` gives.

    Attributes:
        scaling: The `Architecture.scaling` that suits the records that training reads.
        out_of_fold: Each statistic, with what each domain's rows among those records read of it.
    """

    statistics: Statistics
    scaling: dict[str, list[list[float]]]
    out_of_fold: list[tuple[Statistic, list[OutOfFold]]]


def count(job: Job, statistics: Statistics, loaded: Loaded, shards: Mapping[str, list[int]], prefix: str) -> Counted:
    """Counts rows into the statistics, and writes at `prefix` what the records that training reads got out of fold.

    Args:
        shards: For the target and the source, the rows in each of those record files.
    """
    folds = choose_folds(job, loaded.logs)
    trained = [sum(shards[TARGET]), *[sum(shards[SOURCE])] * (len(loaded.logs) - 1)]
    first = [int(np.searchsorted(numbers, rows)) for numbers, rows in zip(loaded.record_numbers, trained, strict=True)]
    fitted = {}
    outputs = []
    for key, statistic in statistics.items():
        fitted[key], by_domain = statistic.fit_transform(loaded.for_statistic(statistic), folds, first)
        outputs.append((fitted[key], by_domain))
    scaling = {}
    if any(statistic.width for statistic in fitted.values()):
        for side in (side for side in (TARGET, SOURCE) if sum(shards[side])):
            sample = _write_out_of_fold(outputs, loaded, side, shards[side], f"{prefix}-{side}")
            scaling[side] = np.array(Scaling.of(sample)).tolist()
    return Counted(fitted, scaling, outputs)


def _check_extra_layers(architecture: Architecture, statistics: Statistics, loaded: Loaded) -> None:
    """Training reads a statistic's `transform` and serving reads its layer, so a difference would go unseen."""
    data = loaded.data
    for key, statistic in statistics.items():
        if not key.startswith(EXTRA):
            continue
        layer = declare(statistic.schema, architecture)[key].layer(statistic, data.manifest.columns)
        for name, table in layer.tables.items():
            table.assign(statistic.array(name))
        batch = records.take(data.records(TARGET).read(0), slice(_CHECKED_ROWS))
        served = layer({name: batch[name] for name in scoring.COLUMNS}, TARGET).numpy()
        expected = statistic.transform(loaded.with_cells(statistic.whole_columns)[0].take(slice(len(served))))
        if served.shape != expected.shape or not np.allclose(served, expected, _TOLERANCE, _TOLERANCE):
            raise UserError(f"{type(layer).__name__} must compute what {type(statistic).__name__}.transform does")


def _write_out_of_fold(
    outputs: Sequence[tuple[Statistic, list[OutOfFold]]], loaded: Loaded, side: str, shards: list[int], prefix: str
) -> np.ndarray:
    """Writes a file beside each record file, with the same rows, and returns a sample of them, [rows, Σ widths]."""
    domains = range(1) if side == TARGET else range(1, len(loaded.logs))
    start = 0
    samples = []
    for shard, rows in enumerate(shards):
        features = []
        offset = np.zeros((rows, len(loaded.data.manifest.task.labels)), np.float32)
        for statistic, by_domain in outputs:
            values = np.zeros((rows, statistic.width + statistic.offsets), np.float16)
            for domain in domains:
                numbers = loaded.record_numbers[domain]
                in_shard = slice(*np.searchsorted(numbers, np.array([start, start + rows], numbers.dtype)))
                values[numbers[in_shard] - start] = by_domain[domain][in_shard]
            if not np.isfinite(values).all():
                raise UserError(
                    f"{type(statistic).__name__}.transform gave NaN, or a number too large for float16. "
                    "It must also work before any row has been counted"
                )
            if side == TARGET:
                values = statistic.augment(values, np.random.default_rng(shard))
            features.append(values[:, : statistic.width])
            if statistic.offsets:
                offset += values[:, statistic.width :]
        encodings = np.concatenate(features, axis=1)
        records.write_added(prefix, shard, {"encodings": encodings, "offset": offset})
        samples.append(encodings[evenly(rows, -(-_SCALING_ROWS // len(shards)))])
        start += rows
    return np.concatenate(samples)
