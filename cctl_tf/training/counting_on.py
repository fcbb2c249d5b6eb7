"""Counting further rows into a finished model, with no training: for a refit, an update, or a replay of updates."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from cctl_tf.dataset import event_logs, training_rows
from cctl_tf.dataset.manifest import Manifest
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.dataset.training_rows import Loaded
from cctl_tf.models.layout import Layout
from cctl_tf.models.statistics import ENCODINGS, Statistics, encodings_of
from cctl_tf.settings import Settings
from cctl_tf.spec import DOMAINS
from cctl_tf.statistics import Folds, Rows
from cctl_tf.statistics.arrays import evenly
from cctl_tf.statistics.screening import Segment, TargetModel
from cctl_tf.storage.checkpoints import Checkpoints
from cctl_tf.training import warm_start
from cctl_tf.training.inputs import left_out
from cctl_tf.training.job import Earlier

TIME_SAMPLE = 200_000  # Enough for the quantiles that part the folds
_ROWS_PER_STEP = 2000  # Effects take one Newton step for each fold. A fold of fewer rows would gain nothing by it.
_MOST_STEPS = 8


def load_rows(data: Prepared, settings: Settings, splits: tuple[str, ...] = DOMAINS) -> Loaded:
    """The target's rows, and those of each source if the model uses any. A source that is left out has none."""
    loaded = training_rows.load(data, settings.uses_source, splits)
    return loaded.without_sources(left_out(data.manifest, settings)) if settings.uses_source else loaded


def time_samples(logs: Sequence[Rows]) -> list[np.ndarray]:
    """Of each domain that has rows."""
    return [rows.time[evenly(len(rows), TIME_SAMPLE)] for rows in logs if len(rows)]


def ready_to_count(statistics: Statistics, logs: Sequence[Rows]) -> Statistics:
    """With room for the pairs of some further rows. Those alone make too poor a graph for the graph prior."""
    encodings = encodings_of(statistics).with_pairs_of(logs)
    return statistics | {ENCODINGS: dataclasses.replace(encodings, embeds_graph=False)}


def _folds(manifest: Manifest, logs: Sequence[Rows]) -> Folds:
    times = time_samples(logs)
    if manifest.has_events:
        return Folds(event_logs.FOLDS)
    steps = min(1 + sum(map(len, logs)) // _ROWS_PER_STEP, _MOST_STEPS)
    if manifest.timed and times:
        return Folds.by_time(steps, times, horizon=0.0)
    return Folds(steps)


def count_on(earlier: Earlier, data: Prepared, settings: Settings, checkpoints: Checkpoints, is_update: bool) -> None:
    """Writes the checkpoints of the `earlier` model with the training rows of `data` counted, unless they are there.

    Args:
        is_update: Whether tables get room to spare, and only the weights that are served are kept.
    """
    if checkpoints.progress():
        return
    distrusted: list[Segment] = warm_start.carried_segments(earlier, data)
    loaded = load_rows(data, settings).weighed_down(distrusted)
    statistics = ready_to_count(warm_start.carried_statistics(earlier, data), loaded.logs)
    folds = _folds(data.manifest, loaded.logs)
    for key, statistic in statistics.items():
        statistics[key] = statistic.partial_fit(loaded.for_statistic(statistic), folds)
        if is_update:
            statistics[key] = statistics[key].with_room(earlier.layout.statistics[key])
    architecture = earlier.layout.architecture.with_fitted(statistics)
    weights = warm_start.moved_weights(earlier, data, Layout(data.manifest, architecture), settings, is_update)
    checkpoints.save_start(architecture, statistics, distrusted, TargetModel({}))
    progress = earlier.checkpoints.finished()
    checkpoints.save(weights, dataclasses.replace(progress, round=progress.best_round, reference_logits=[], step=0))
