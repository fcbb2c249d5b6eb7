"""From raw logs to a folder of prepared data."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from cctl_tf import files
from cctl_tf.arguments import checked
from cctl_tf.dataset import (
    building,
    catalogue,
    continuing,
    event_splits,
    further,
    kept,
    launch,
    log_files,
    origin,
    splits,
    staging,
)
from cctl_tf.dataset.manifest import Manifest
from cctl_tf.dataset.origin import Origin
from cctl_tf.dataset.prepared import MANIFEST, Prepared
from cctl_tf.dataset.writing import Writer
from cctl_tf.errors import UserError
from cctl_tf.features import Fitting
from cctl_tf.features.columns import Columns
from cctl_tf.features.kinds import history
from cctl_tf.io import frames, sql
from cctl_tf.settings import Logs, Preparation
from cctl_tf.spec import DOMAINS, HELD_OUT, SOURCE, TARGET, Source, events_of, kept_of
from cctl_tf.tasks import pools, work

_STRAY_SHARE = 0.01  # Of a log's rows, which may have arrived late or have a wrong clock
_FITTING_ROWS = 1_000_000  # Of each domain. With partitions, features are fitted to a sample of about this size.


@checked
def prepare(
    logs: Logs,
    output_dir: files.PathLike,
    preparation: Preparation | None = None,
    earlier: Prepared | None = None,
    updates: Sequence[continuing.Counted] = (),
    *,
    cluster: str | None = None,
) -> Prepared:
    """Prepares logs for training, unless the folder already holds just that.

    Args:
        earlier: The data of a run to go on from. Its ids and histories carry on, and its held-out rows now train.
        updates: The rows that updates have counted into that run. They join today's.
        cluster: The address of a Ray cluster to prepare on.

    Raises:
        UserError: The logs cannot be read, or the folder holds something else.
    """
    folder = os.fspath(output_dir)
    preparation = preparation or Preparation()
    with pools.using(cluster), scratch_for(folder) as scratch:
        logs = launch.with_defaults(scratch.logs(logs), earlier.manifest.origin.flags if earlier else None)
        stored = Prepared(folder).manifest.origin if files.gfile.exists(os.path.join(folder, MANIFEST)) else None
        wanted = Origin.of(logs, preparation, earlier.manifest.origin if earlier else None, stored)
        if stored:
            if changed := origin.difference(stored.identity, wanted.identity):
                raise UserError(f"{folder} holds other data: {changed}. Choose another --output_dir")
            work.discard(folder)  # The driver may have been killed just before it did this.
            return Prepared(folder)
        building.check_empty(folder)
        _build(folder, logs, wanted, preparation, earlier, updates)
    return Prepared(folder)


@contextlib.contextmanager
def scratch_for(folder: str) -> Iterator[frames.Scratch]:
    """A scratch for the logs' frames. On a cluster it lies beside `folder`, so that the nodes can read them."""
    work.check_folder(folder)
    parent = None
    if pools.current().is_cluster:
        parent = os.path.dirname(os.path.abspath(folder))
        os.makedirs(parent, exist_ok=True)
    with frames.scratch(parent) as scratch:
        yield scratch


def complete_stream(sample: Prepared, preparation: Preparation, earlier: Prepared | None) -> Prepared:
    """Formats 1 and 2 prepared only a sample under --stream. This prepares all rows in its place, with its buckets."""
    manifest = sample.manifest
    logs = manifest.origin.flags
    specs = {domain: [",".join(log["files"]) for log in manifest.streams.get(domain, [])] for domain in DOMAINS}
    if len(specs[SOURCE]) == len(logs.source_specs):
        logs = dataclasses.replace(logs, source=specs[SOURCE] or "")
    logs = dataclasses.replace(logs, target=specs[TARGET][0])
    # Hard links may share its files with the folder that they came from, so they are replaced and not overwritten.
    with files.replacing(sample.folder) as partial:
        _build(partial, logs, manifest.origin, preparation, earlier, (), like=manifest)
    return Prepared(sample.folder)


def _build(
    folder: str,
    logs: Logs,
    wanted: Origin,
    preparation: Preparation,
    earlier: Prepared | None,
    updates: Sequence[continuing.Counted],
    like: Manifest | None = None,
) -> None:
    paths = staging.list_files(logs, wanted.learnt_paths(), earlier.manifest if earlier else None)
    rows = log_files.estimate_rows(paths) + (continuing.most_carried_rows(earlier) if earlier else 0)
    with building.building(folder, rows, preparation.partition_rows, [wanted.identity, updates]) as (db, partial):
        _prepare(db, logs, wanted, preparation, earlier, updates, like, partial)


def _prepare(
    db: sql.Database,
    logs: Logs,
    wanted: Origin,
    preparation: Preparation,
    earlier: Prepared | None,
    updates: Sequence[continuing.Counted],
    like: Manifest | None,
    folder: str,
) -> None:
    """Stages the logs, splits them, fits the features to the training rows, and writes the folder.

    Args:
        like: Data of the same logs, whose fitted features and hashed vocabularies are taken.
    """
    learnt = wanted.learnt_paths()
    staged = staging.stage(
        db, logs, learnt, earlier.manifest if earlier else None, hash_buckets=preparation.hash_buckets
    )
    if learnt:
        staged.notes.append(f"{len(learnt):,} of the files were learnt by an earlier run, and were skipped.")
    carried = None
    new_since = None
    has_updated_rows = False
    recounts = bool(earlier and continuing.can_recount(logs, preparation, earlier.manifest))
    if earlier:
        continuing.check_same_task(staged, wanted, earlier.manifest)
        continuing.drop_learnt_early(db, staged, logs, earlier)
        continuing.check_new_rows(db, staged, logs, earlier)
        has_updated_rows = continuing.add_counted(db, staged, logs, earlier.manifest, updates)
        carried = continuing.carried_rows(db, staged, logs, earlier, recounts)
        if logs.time and len(times := splits.sample_times(db, staged.rows[TARGET])):
            new_since = float(np.quantile(times, _STRAY_SHARE, method="inverted_cdf"))
    split = _split(db, staged, logs, carried, earlier, recounts)
    counted = None if recounts else earlier  # The data whose ids and histories carry on
    fitted = counted.manifest if counted else like
    columns = fitted.columns if fitted else _fit(db, staged, split, logs, preparation)

    has_untidy_ids = any(db.has_rows(f"FROM ({query}) WHERE untidy") for query in staged.rows.values())
    manifest = Manifest(
        wanted,
        columns,
        [Source(name) for name in staged.sources.names],
        staged.sources.column,
        logs.separator,
        has_untidy_ids or bool(earlier and earlier.manifest.tidy_ids),
        split.source_cut,
        vocabularies=dict(like.vocabularies) if like else {},
        links=split.links,
        clock_offsets=staged.clock_offsets,
        thresholds=staged.thresholds,
        click_rows=staged.click_rows,
        users_repeat=split.users_repeat,
        recounts=recounts,
        new_since=new_since,
        has_updated_rows=has_updated_rows,
        earlier_rows=earlier.manifest.kept_rows.get(TARGET, 0) if earlier else 0,
        bare_first_source=staged.sources.bare_first,
    )
    data = Prepared(folder, manifest)
    rows = dict(split.rows)
    if counted and not logs.events:  # Their records let the model decide anew what to count.
        kept_rows = kept.rows(db, counted, manifest.task)
        rows |= {kept_of(domain): kept_rows.get(domain, f"FROM ({rows[domain]}) LIMIT 0") for domain in DOMAINS}
    notes = list(map(frames.with_frames_named, staged.notes))
    Writer(db, data, preparation, counted).write(rows, split.withheld, notes, split.unkeyed)
    if manifest.update_seconds:
        further.of_held_out(db, data, HELD_OUT, data.replay_path, dataclasses.replace(preparation, kept_rows=0))
    data.write_manifest()


def _split(
    db: sql.Database,
    staged: staging.Staged,
    logs: Logs,
    carried: dict[str, str] | None,
    earlier: Prepared | None,
    recounts: bool,
) -> splits.Splits:
    if logs.source_events and not logs.events:
        event_splits.draw_for_sources(db, staged, logs)
    if not logs.target:
        launch.move_to_target(db, staged, logs)
    if logs.events:
        known_items = catalogue.as_events(db, earlier) if earlier and logs.target and not recounts else ""
        known_repeats = earlier.manifest.users_repeat if earlier else None
        split = event_splits.split(db, staged, logs, carried, known_repeats, known_items)
    else:
        # After --refit, rows that are held out tonight would never train a network that is carried on.
        trains_later = earlier and earlier.manifest.has_target and (recounts or not earlier.manifest.origin.refitted)
        earlier_rows = kept.seen_rows(earlier.manifest, TARGET) if earlier and trains_later else 0
        split = splits.split(db, staged, logs, carried, earlier_rows)
    return split if logs.target else launch.stand_in(db, split, staged, logs)


def _fit(
    db: sql.Database, staged: staging.Staged, split: splits.Splits, logs: Logs, preparation: Preparation
) -> dict[str, Columns]:
    """Fits each feature to the training rows, and derives the histories."""
    rows = split.rows | split.unkeyed
    rows = {domain: rows.get(events_of(domain), rows[domain]) for domain in DOMAINS}
    if db.partitions > 1:
        rows = {domain: db.gather(sql.even_sample(db, query, _FITTING_ROWS)) for domain, query in rows.items()}
    fitted = db.apply_once(_fit_features, staged.columns, rows, logs.separator, preparation)
    if logs.time and preparation.history_length and not logs.events:
        derived = history.derive({domain: fitted[domain].ids for domain in DOMAINS}, preparation.history_length)
        for domain in DOMAINS:
            fitted[domain].features.extend(derived[domain])
    return fitted


def _fit_features(
    db: sql.Database, columns: Mapping[str, Columns], rows: Mapping[str, str], separator: str, preparation: Preparation
) -> dict[str, Columns]:
    fitted = {}
    for domain, declared in columns.items():
        features = []
        for feature in declared:
            all_rows = {other: rows[other] for other in DOMAINS if columns[other].get(feature.name)}
            features.append(feature.fit(Fitting(db, rows[domain], all_rows, separator, preparation)))
        fitted[domain] = Columns(features, declared.id_names)
    return fitted
