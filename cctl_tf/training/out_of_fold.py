"""Counting a model's statistics, and writing beside the records what each training row read of them out of fold."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cctl_tf.dataset import event_logs, records
from cctl_tf.dataset.training_rows import Loaded
from cctl_tf.errors import UserError
from cctl_tf.models.input_scaling import Scaling
from cctl_tf.models.statistics import Statistics
from cctl_tf.spec import SOURCE, TARGET
from cctl_tf.statistics import Folds, Rows, Statistic, screening
from cctl_tf.statistics.arrays import evenly
from cctl_tf.statistics.folds import OutOfFold
from cctl_tf.statistics.screening import Segment
from cctl_tf.training import side_by_side
from cctl_tf.training.counter import Counter, Shards, own_shards
from cctl_tf.training.job import Job

_INNER_QUANTILES = (0.01, 0.99)  # A span between these ignores a few rows with a wrong clock.
_SCALING_ROWS = 20_000  # Enough for the mean and the size of each column
_FLOAT16_EXPONENT = 0x7C00  # All these bits are set in a NaN or an infinity. `isfinite` is slow on float16.
_MOST_LAG = 0.25  # Of the training period. With a longer lag, too many rows would read no statistics at all.


def choose_folds(job: Job, times: Sequence[np.ndarray]) -> Folds:
    """With times, a training row's view lags as far as a served row's statistics will.

    That is up to the time between updates or, in a warm start, between runs. Otherwise it is the span of the
    validation and test rows.

    Args:
        times: As `Counter.times`.
    """
    manifest = job.data.manifest
    if manifest.has_events:
        return Folds(event_logs.FOLDS)
    count = job.settings.network.folds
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
        sample: Some of each domain's rows among those records, unless no statistic has `likeness_columns`.
        likeness: What those rows read in all such columns, [rows, columns].
    """

    statistics: Statistics
    scaling: dict[str, list[list[float]]]
    sample: list[Rows]
    likeness: list[np.ndarray]


def count(
    job: Job, counter: Counter, statistics: Statistics, segments: Sequence[Segment], shards: Shards, attempt: int = 0
) -> Counted:
    """Counts all rows into the statistics, and writes what the records in `shards` read out of fold.

    Args:
        segments: Those of the source that are weighed down.
        attempt: Another number each time that one counter counts.
    """
    folds = choose_folds(job, counter.times)
    names = [f"count-{attempt}-{number}" for number in range(len(statistics))]

    fit = functools.partial(counter.fit, folds=folds, segments=segments, shards=shards)
    fitted = dict(zip(statistics, side_by_side.each(job.data.manifest, fit, names, statistics.values()), strict=True))
    if job.gives_to:
        job.gives_to.close()
    declared = [statistic.with_arrays({}) for statistic in fitted.values()]
    parts = counter.map_outputs(_write_part, names, shards, declared, segments, shards, job.checkpoints.encoded_prefix)

    scaling = {}
    for side in (TARGET, SOURCE):
        if samples := [sample for part in parts for sample in part.scaling[side]]:
            scaling[side] = np.array(Scaling.of(np.concatenate(samples))).tolist()
    sample = list(map(Rows.concatenate, zip(*(part.sample for part in parts), strict=True)))
    likeness = list(map(np.concatenate, zip(*(part.likeness for part in parts), strict=True)))
    return Counted(fitted, scaling, sample, likeness)


class _Written(NamedTuple):
    """One part's share of `Counted`. `scaling` has samples of each side's values, [rows, Σ widths]."""

    scaling: dict[str, list[np.ndarray]]
    sample: list[Rows]
    likeness: list[np.ndarray]


def _write_part(
    loaded: Loaded,
    by_statistic: Sequence[list[OutOfFold]],
    parts: int,
    statistics: Sequence[Statistic],
    segments: Sequence[Segment],
    shards: Shards,
    prefix: str,
) -> _Written:
    outputs = list(zip(statistics, by_statistic, strict=True))
    written = _Written({TARGET: [], SOURCE: []}, [], [])
    if any(statistic.width for statistic in statistics):
        for side, samples in written.scaling.items():
            samples += _write_side(outputs, loaded, side, shards, f"{prefix}-{side}")
    alike = [(statistic.likeness_columns, by_domain) for statistic, by_domain in outputs if statistic.likeness_columns]
    if alike:
        sizes = screening.whole_sample_sizes(len(loaded.logs))
        for domain, (rows, size) in enumerate(zip(loaded.weighed_down(segments).logs, sizes, strict=True)):
            first = slice(min(-(-size // parts), len(by_statistic[0][domain])))
            written.sample.append(rows.take(first))
            written.likeness.append(np.hstack([by_domain[domain][first][:, columns] for columns, by_domain in alike]))
    return written


def _write_side(
    outputs: Sequence[tuple[Statistic, list[OutOfFold]]], loaded: Loaded, side: str, shards: Shards, prefix: str
) -> list[np.ndarray]:
    """Writes a file beside each record file, with the same rows, and returns a sample of each, [rows, Σ widths]."""
    domains = range(1) if side == TARGET else range(1, len(loaded.logs))
    start = 0
    samples = []
    for shard, rows in own_shards(loaded, shards, side).items():
        features = []
        offset = np.zeros((rows, len(loaded.data.manifest.task.labels)), np.float32)
        for statistic, by_domain in outputs:
            values = np.zeros((rows, statistic.width + statistic.offsets), np.float16)
            for domain in domains:
                numbers = loaded.record_numbers[domain]
                in_shard = slice(*np.searchsorted(numbers, np.array([start, start + rows], numbers.dtype)))
                values[numbers[in_shard] - start] = by_domain[domain][in_shard]
            if (values.view(np.uint16) & _FLOAT16_EXPONENT).max(initial=0) == _FLOAT16_EXPONENT:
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
        samples.append(encodings[evenly(rows, -(-_SCALING_ROWS // len(shards[side])))])
        start += rows
    return samples
