"""What held-out rows would read under --update_every, if each update had counted the rows before them."""

import numpy as np

from cctl_tf.dataset import records, training_rows
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.models.statistics import Statistics
from cctl_tf.spec import TARGET
from cctl_tf.statistics import Folds
from cctl_tf.statistics.screening import Segment
from cctl_tf.training import counting_on, warm_start
from cctl_tf.training.job import Job


def write(job: Job, statistics: Statistics, source_ids: bool, distrusted: list[Segment]) -> None:
    """Counts the held-out rows of both domains period by period, and stores what those of the target read."""
    manifest = job.data.manifest
    later = Prepared(job.data.replay_path)
    remapping = training_rows.remapping(manifest, later)
    schema = training_rows.schema(later.manifest, source_ids)
    loaded = counting_on.load_rows(later, job.settings)
    loaded = loaded.weighed_down(warm_start.remapped_segments(distrusted, remapping))
    remapped = {key: statistic.remap(schema, remapping) for key, statistic in statistics.items()}
    folds = Folds.by_period(manifest.update_seconds, schema.time_origin, counting_on.time_samples(loaded.logs))
    first = [len(loaded.logs[0]), *[0] * (len(loaded.logs) - 1)]
    encodings = []
    for statistic in counting_on.ready_to_count(remapped, loaded.logs).values():
        _, (output, *_) = statistic.fit_transform(loaded.for_statistic(statistic), folds, first)
        encodings.append(output[:][:, : statistic.width])

    # An id that only held-out rows have gets the embedding of unknown ids, as it does in an update.
    rows = records.concatenate([{name: shard[name] for name in ("ids", "row")} for shard in later.records(TARGET)])
    columns = manifest.columns[TARGET]
    histories = [np.zeros((len(rows["row"]), 0), np.int32)]
    for feature in (feature for feature in columns if feature.derived):
        cells = columns.read(rows, feature.name)
        histories.append(np.where(cells > 0, later.earlier_indexes(feature.vocabulary)[cells].clip(0), cells))
    order = np.argsort(rows["row"])
    job.checkpoints.save_replayed(np.hstack(encodings)[order], np.hstack(histories).astype(np.int32)[order])
