"""All that is settled from the training rows before the first step, and stored beside the checkpoints."""

import numpy as np

from cctl_tf import files
from cctl_tf.dataset import categories
from cctl_tf.dataset.categories import Rows
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.features import effects
from cctl_tf.features.folds import Folds
from cctl_tf.models import design, fitting, matching
from cctl_tf.models.encodings import EncodingLayout
from cctl_tf.models.layout import Layout
from cctl_tf.training import memory, warm_start
from cctl_tf.training.inputs import left_out, trained_shards
from cctl_tf.training.job import Job
from cctl_tf.transfer import screening, segments
from cctl_tf.transfer.base import method_class
from cctl_tf.transfer.credit import Reference
from cctl_tf.transfer.segments import SOURCE_NUMBER, Segment

_TIME_SAMPLE = 200_000


def settle(job: Job, trains_here: bool) -> None:
    """Screens the source, chooses the architecture, and counts the target encodings, unless that has been done.

    A stream's data is a sample of it, whose counts its windows will replace.
    """
    if job.checkpoints.has_architecture:
        return
    manifest, settings = job.data.manifest, job.settings
    files.gfile.makedirs(job.checkpoints.folder)
    budget = memory.Budget(manifest, settings)
    budget.check_rows()
    rows = load_rows(job, job.data)
    distrusted, reference = _screen(job, rows)
    rows = weighed(rows, distrusted)
    if job.earlier:
        architecture = job.earlier.layout.layout.architecture
    elif job.checkpoints.progress():  # An unfinished model of format 1
        architecture = job.checkpoints.layout(manifest, settings).layout.architecture
    else:
        architecture = design.design(manifest, settings, rows)
    carried = warm_start.carried_statistics(job.earlier, job.data) if job.earlier else {}
    architecture, pairs = fitting.with_pairs(Layout(manifest, architecture), rows, carried)
    layout = EncodingLayout(Layout(manifest, architecture))
    budget.check_tables(layout, trains_here)
    shards = trained_shards(job.data, job.plan(architecture), architecture)
    statistics = count(job, layout, rows, pairs, carried, shards, job.checkpoints.encoded_prefix)
    job.checkpoints.save_start(architecture, statistics, distrusted, reference)


def load_rows(job: Job, data: Prepared) -> list[Rows]:
    """The target's, and those of each source. A source that is left out has none."""
    rows = categories.load(data, with_sources=job.settings.uses_source)
    for number in left_out(data.manifest, job.settings) if job.settings.uses_source else ():
        rows[1 + number] = rows[1 + number].take(slice(0))
    return rows


def weighed(rows: list[Rows], distrusted: list[Segment]) -> list[Rows]:
    """Weighs source rows down, in place. A whole source keeps its weight: an inverted one can be read upside down."""
    if parts := [segment for segment in distrusted if segment.columns]:
        for number, own in enumerate(rows[1:]):
            own.weight[:] *= np.asarray(segments.weights(parts, own.columns | {SOURCE_NUMBER: np.array([number])}))
    return rows


def count(
    job: Job,
    layout: EncodingLayout,
    rows: list[Rows],
    pairs: dict[str, np.ndarray],
    carried: dict[str, np.ndarray],
    shards: dict[str, list[int]],
    prefix: str,
) -> dict[str, np.ndarray]:
    """Adds rows to the `carried` statistics, and writes at `prefix` what those of the first `shards` read of them."""
    trained, folds = {domain: sum(own) for domain, own in shards.items()}, _folds(job, rows)
    fitter = fitting.Fitter(layout, rows, folds, pairs, carried, trained)
    statistics, column = fitter.fit(), layout.width - layout.match_width
    for match in layout.matches:
        statistics |= matching.fit(job.data, match, rows, folds, fitter.readers, column, carried)
        column += match.width
    if layout.width:
        fitter.write(prefix, shards)
    return statistics


def _screen(job: Job, rows: list[Rows]) -> tuple[list[Segment], Reference]:
    settings, manifest = job.settings, job.data.manifest
    if not (method_class(settings).has_selector and settings.transfer.credit):
        return [], Reference({})
    earlier = warm_start.carried_segments(job.earlier, job.data) if job.earlier else []
    if job.refit_share is not None:
        return earlier, Reference({})
    reference = Reference.fit(manifest, rows[0])
    return screening.screen(manifest, rows, reference, settings.transfer.significance, earlier), reference


def _folds(job: Job, rows: list[Rows]) -> Folds:
    """Served rows lag behind the statistics by up to the time between runs, or else by about the held-out span."""
    count = job.settings.network.folds
    # A stream's window may lack the target.
    times = [own.time[effects.evenly(len(own), _TIME_SAMPLE)] for own in rows if len(own)]
    if not job.data.manifest.timed or not times:
        return Folds(count)
    ours = times[0] if job.earlier else job.data.steering_rows()["time"]
    span = float(np.ptp(np.quantile(ours, [0.01, 0.99])))
    most = float(np.ptp(times[0])) / 4
    return Folds.by_time(2 * count, times, horizon=span if job.earlier else min(2 * span, most))
