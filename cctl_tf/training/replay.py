"""What held-out rows would read under --update_every, if each update had counted the rows before them."""

import functools
import os

import numpy as np

from cctl_tf import files
from cctl_tf.dataset import records, training_rows
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.dataset.training_rows import Loaded
from cctl_tf.models.statistics import Statistics
from cctl_tf.spec import TARGET
from cctl_tf.statistics import Folds, Statistic
from cctl_tf.statistics.folds import OutOfFold
from cctl_tf.statistics.partitions import Partitions
from cctl_tf.statistics.screening import Segment
from cctl_tf.training import counting_on, warm_start
from cctl_tf.training.counter import counting
from cctl_tf.training.job import Job

_FOLDER = f"replay{files.PARTIAL}"  # Where its tasks work, among the checkpoints


def write(job: Job, statistics: Statistics, source_ids: bool, distrusted: list[Segment]) -> None:
    """Counts the held-out rows of both domains period by period, and stores what those of the target read."""
    manifest = job.data.manifest
    later = Prepared(job.data.replay_path)
    remapping = training_rows.remapping(manifest, later)
    schema = training_rows.schema(later.manifest, source_ids)
    segments = warm_start.remapped_segments(distrusted, remapping)
    remapped = {key: statistic.remap(schema, remapping) for key, statistic in statistics.items()}
    shards = {TARGET: later.manifest.splits[TARGET].shards}
    names = [f"count-{number}" for number in range(len(statistics))]
    with counting(later, job.settings, os.path.join(job.checkpoints.folder, _FOLDER)) as counter:
        folds = Folds.by_period(manifest.update_seconds, schema.time_origin, counter.times)
        for name, statistic in zip(names, counting_on.ready_to_count(remapped, counter).values(), strict=True):
            counter.apply(name, functools.partial(_read, statistic, folds), statistic, segments, shards)
        widths = [statistic.width for statistic in statistics.values()]
        rows = records.concatenate(counter.map_outputs(_target_rows, names, shards, widths))
    files.remove(os.path.join(job.checkpoints.folder, _FOLDER))

    # An id that only held-out rows have gets the embedding of unknown ids, as it does in an update.
    columns = manifest.columns[TARGET]
    histories = [np.zeros((len(rows["row"]), 0), np.int32)]
    for feature in (feature for feature in columns if feature.derived):
        cells = columns.read(rows, feature.name)
        histories.append(np.where(cells > 0, later.earlier_indexes(feature.vocabulary)[cells].clip(0), cells))
    order = np.argsort(rows["row"])
    job.checkpoints.save_replayed(rows["encodings"][order], np.hstack(histories).astype(np.int32)[order])


def _read(statistic: Statistic, folds: Folds, partitions: Partitions) -> None:
    statistic.fit_partitions(partitions, folds)


def _target_rows(loaded: Loaded, outputs: list[list[OutOfFold]], _: int, widths: list[int]) -> records.Batch:
    """The "ids", the "row" and the "encodings" of one part's target records."""
    rows = records.concatenate(
        [{name: shard[name] for name in ("ids", "row")} for shard in loaded.data.records(TARGET)]
    )
    encodings = [by_domain[0][:][:, :width] for by_domain, width in zip(outputs, widths, strict=True)]
    return rows | {"encodings": np.hstack(encodings)}
