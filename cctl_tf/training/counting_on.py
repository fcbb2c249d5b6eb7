"""Counting further rows into a finished model, with no training: for a refit, an update, or a replay of updates."""

import dataclasses
import functools

from cctl_tf.dataset import event_logs
from cctl_tf.dataset.manifest import Manifest
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.models.layout import Layout
from cctl_tf.models.statistics import ENCODINGS, Statistics, encodings_of
from cctl_tf.settings import Settings
from cctl_tf.statistics import Folds
from cctl_tf.statistics.screening import Segment, TargetModel
from cctl_tf.storage.checkpoints import Checkpoints
from cctl_tf.training import warm_start
from cctl_tf.training.counter import Counter, counting
from cctl_tf.training.job import Earlier

_ROWS_PER_STEP = 2000  # Effects take one Newton step for each fold. A fold of fewer rows would gain nothing by it.
_MOST_STEPS = 8


def ready_to_count(statistics: Statistics, counter: Counter) -> Statistics:
    """With room for the pairs of some further rows. Those alone make too poor a graph for the graph prior."""
    encodings = encodings_of(statistics)
    if encodings.crosses:
        encodings = counter.apply("pairs", encodings.with_pairs_in, encodings, [], {})
    return statistics | {ENCODINGS: dataclasses.replace(encodings, embeds_graph=False, has_fixed_pairs=True)}


def _folds(manifest: Manifest, counter: Counter) -> Folds:
    if manifest.has_events:
        return Folds(event_logs.FOLDS)
    steps = min(1 + sum(counter.rows) // _ROWS_PER_STEP, _MOST_STEPS)
    if manifest.timed and counter.times:
        return Folds.by_time(steps, counter.times, horizon=0.0)
    return Folds(steps)


def count_on(earlier: Earlier, data: Prepared, settings: Settings, checkpoints: Checkpoints, is_update: bool) -> None:
    """Writes the checkpoints of the `earlier` model with the training rows of `data` counted, unless they are there.

    Args:
        is_update: Whether tables get room to spare, and only the weights that are served are kept.
    """
    if checkpoints.progress():
        return
    distrusted: list[Segment] = warm_start.carried_segments(earlier, data)
    with counting(data, settings, checkpoints.folder) as counter:
        statistics = ready_to_count(warm_start.carried_statistics(earlier, data), counter)
        folds = _folds(data.manifest, counter)
        for number, (key, statistic) in enumerate(statistics.items()):
            fit = functools.partial(statistic.fit_partitions, folds=folds)
            statistics[key] = counter.apply(f"count-{number}", fit, statistic, distrusted, {})
            if is_update:
                statistics[key] = statistics[key].with_room(earlier.layout.statistics[key])
    architecture = earlier.layout.architecture.with_fitted(statistics)
    weights = warm_start.moved_weights(earlier, data, Layout(data.manifest, architecture), settings, is_update)
    checkpoints.save_start(architecture, statistics, distrusted, TargetModel({}))
    progress = earlier.checkpoints.finished()
    checkpoints.save(weights, dataclasses.replace(progress, round=progress.best_round, reference_logits=[], step=0))
