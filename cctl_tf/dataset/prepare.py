"""From raw logs to a folder of prepared data."""

import dataclasses
import os
from collections.abc import Sequence

from cctl_tf import files
from cctl_tf.arguments import checked
from cctl_tf.dataset import (
    catalogue,
    continuing,
    event_splits,
    further,
    kept,
    launch,
    origin,
    splits,
    staging,
    streaming,
)
from cctl_tf.dataset.manifest import Manifest
from cctl_tf.dataset.origin import Origin
from cctl_tf.dataset.prepared import MANIFEST, OWN_FILE, Prepared
from cctl_tf.dataset.writing import Writer
from cctl_tf.errors import UserError
from cctl_tf.features import Fitting
from cctl_tf.features.columns import Columns
from cctl_tf.features.kinds import history
from cctl_tf.io import frames, sql
from cctl_tf.settings import Logs, Preparation
from cctl_tf.spec import DOMAINS, HELD_OUT, SOURCE, TARGET, Source, events_of, kept_of

_STRAY_SHARE = 0.01  # Of a log's rows, which may have arrived late or have a wrong clock


@checked
def prepare(
    logs: Logs,
    output_dir: files.PathLike,
    preparation: Preparation | None = None,
    earlier: Prepared | None = None,
    updates: Sequence[continuing.Counted] = (),
) -> Prepared:
    """Prepares logs for training, unless the folder already holds just that.

    Args:
        earlier: The data of a run to go on from. Its ids and histories carry on, and its held-out rows now train.
        updates: The rows that updates have counted into that run. They join today's.

    Raises:
        UserError: The logs cannot be read, or the folder holds something else.
    """
    folder = os.fspath(output_dir)
    preparation = preparation or Preparation()
    with frames.scratch() as scratch:
        logs = launch.with_defaults(scratch.logs(logs), earlier.manifest.origin.flags if earlier else None)
        stored = Prepared(folder).manifest.origin if files.gfile.exists(os.path.join(folder, MANIFEST)) else None
        wanted = Origin.of(logs, preparation, earlier.manifest.origin if earlier else None, stored)
        if stored:
            if changed := origin.difference(stored.identity, wanted.identity):
                raise UserError(f"{folder} holds other data: {changed}. Choose another --output_dir")
            return Prepared(folder)
        _check_empty(folder)
        with sql.Database() as db, files.replacing(folder) as partial:
            files.gfile.makedirs(partial)
            _prepare(db, logs, wanted, preparation, earlier, updates, partial)
    return Prepared(folder)


def _check_empty(folder: str) -> None:
    entries = list(files.entries(folder))
    if entries and files.is_object_store(folder):  # An upload may have been cut short, and can simply be made again.
        entries = [name for name in entries if not OWN_FILE.fullmatch(name)]
    if entries or (files.gfile.exists(folder) and not files.gfile.isdir(folder)):
        raise UserError(f"{folder} is not an empty folder. Choose another --output_dir")


def _prepare(
    db: sql.Database,
    logs: Logs,
    wanted: Origin,
    preparation: Preparation,
    earlier: Prepared | None,
    updates: Sequence[continuing.Counted],
    folder: str,
) -> None:
    """Stages the logs, splits them, fits the features to the training rows, and writes the folder."""
    learnt = wanted.learnt_paths()
    staged = staging.stage(db, logs, learnt, earlier.manifest if earlier else None)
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
        (new_since,) = db.row(f"SELECT quantile_disc(time, {_STRAY_SHARE}) FROM ({staged.rows[TARGET]})")
    split = _split(db, staged, logs, carried, earlier, recounts)
    counted = None if recounts else earlier  # The data whose ids and histories carry on
    columns = counted.manifest.columns if counted else _fit(db, staged, split, logs, preparation)

    has_untidy_ids = any(db.run(f"SELECT 1 FROM ({query}) WHERE untidy LIMIT 1") for query in staged.rows.values())
    manifest = Manifest(
        wanted,
        columns,
        [Source(name) for name in staged.sources.names],
        staged.sources.column,
        logs.separator,
        has_untidy_ids or bool(earlier and earlier.manifest.tidy_ids),
        split.source_cut,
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
    if logs.stream:
        manifest.streams = streaming.describe(logs, manifest, learnt, staged.rounded_up)
    held_out = {name: query for name, query in split.rows.items() if name in HELD_OUT} | {SOURCE: split.withheld}
    data = Prepared(folder, manifest)
    rows = dict(split.rows)
    if counted and not logs.events:  # Their records let the model decide anew what to count.
        kept_rows = kept.rows(db, counted, manifest.task)
        rows |= {kept_of(domain): kept_rows.get(domain, f"FROM ({rows[domain]}) LIMIT 0") for domain in DOMAINS}
    Writer(db, data, preparation, counted).write(rows, held_out, staged.notes, split.unkeyed)
    if manifest.update_seconds:
        further.of_held_out(db, data, HELD_OUT, data.replay_path, dataclasses.replace(preparation, kept_rows=0))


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
    fitted = {}
    for domain, columns in staged.columns.items():
        features = []
        for feature in columns:
            all_rows = {other: rows[other] for other in DOMAINS if staged.columns[other].get(feature.name)}
            features.append(feature.fit(Fitting(db, rows[domain], all_rows, logs.separator, preparation)))
        fitted[domain] = Columns(features, columns.id_names)
    if logs.time and preparation.history_length and not (logs.stream or logs.events):
        derived = history.derive({domain: fitted[domain].ids for domain in DOMAINS}, preparation.history_length)
        for domain in DOMAINS:
            fitted[domain].features.extend(derived[domain])
    return fitted
