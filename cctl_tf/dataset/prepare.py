"""From raw logs to a folder of prepared data."""

import dataclasses
import os

from cctl_tf import files
from cctl_tf.arguments import checked
from cctl_tf.dataset import catalogue, continuing, event_splits, launch, origin, splits, staging, streaming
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
from cctl_tf.spec import DOMAINS, HELD_OUT, SOURCE, Source, events_of


@checked
def prepare(
    logs: Logs, output_dir: files.PathLike, preparation: Preparation | None = None, earlier: Prepared | None = None
) -> Prepared:
    """Prepares logs for training, unless the folder already holds just that.

    Args:
        earlier: The data of a run to go on from. Its ids and histories carry on, and its held-out rows now train.

    Raises:
        UserError: The logs cannot be read, or the folder holds something else.
    """
    folder = os.fspath(output_dir)
    preparation = preparation or Preparation()
    with frames.scratch() as scratch:
        logs = launch.with_defaults(scratch.logs(logs), earlier.manifest.origin.flags if earlier else None)
        wanted = Origin.of(logs, preparation, earlier.manifest.origin if earlier else None)
        if files.gfile.exists(os.path.join(folder, MANIFEST)):
            if changed := origin.difference(Prepared(folder).manifest.origin.identity, wanted.identity):
                raise UserError(f"{folder} holds other data: {changed}. Choose another --output_dir")
            return Prepared(folder)
        _check_empty(folder)
        with sql.Database() as db, files.replacing(folder) as partial:
            files.gfile.makedirs(partial)
            _prepare(db, logs, wanted, preparation, earlier, partial)
    return Prepared(folder)


def _check_empty(folder: str) -> None:
    entries = list(files.entries(folder))
    if files.is_remote(folder):  # An upload to an object store may have been cut short, and can simply be made again.
        entries = [name for name in entries if not OWN_FILE.fullmatch(name)]
    if entries or (files.gfile.exists(folder) and not files.gfile.isdir(folder)):
        raise UserError(f"{folder} is not an empty folder. Choose another --output_dir")


def _prepare(
    db: sql.Database, logs: Logs, wanted: Origin, preparation: Preparation, earlier: Prepared | None, folder: str
) -> None:
    """Stages the logs, splits them, fits the features to the training rows, and writes the folder."""
    learnt = wanted.learnt_paths()
    staged = staging.stage(db, logs, learnt, earlier.manifest if earlier else None)
    if learnt:
        staged.notes.append(f"{len(learnt):,} of the files were learnt by an earlier run, and were skipped.")
    carried = None
    if earlier:
        continuing.check_same_task(staged, wanted, earlier.manifest)
        continuing.check_new_rows(db, staged, logs, earlier)
        carried = continuing.carried_rows(db, staged, logs, earlier)
    split = _split(db, staged, logs, carried, earlier)
    columns = earlier.manifest.columns if earlier else _fit(db, staged, split, logs, preparation)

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
    )
    if logs.stream:
        manifest.streams = streaming.describe(logs, manifest, learnt, staged.rounded_up)
    held_out = {name: query for name, query in split.rows.items() if name in HELD_OUT} | {SOURCE: split.withheld}
    writer = Writer(db, Prepared(folder, manifest), preparation, earlier)
    writer.write(split.rows, held_out, staged.notes, split.unkeyed)


def _split(
    db: sql.Database, staged: staging.Staged, logs: Logs, carried: dict[str, str] | None, earlier: Prepared | None
) -> splits.Splits:
    if logs.source_events and not logs.events:
        event_splits.draw_for_sources(db, staged, logs)
    if not logs.target:
        launch.move_to_target(db, staged, logs)
    if logs.events:  # Such a run is always refitted, so no row is carried.
        known_items = catalogue.as_events(db, earlier) if earlier and logs.target else ""
        split = event_splits.split(db, staged, logs, earlier.manifest.users_repeat if earlier else None, known_items)
    else:
        split = splits.split(db, staged, logs, carried)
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


def prepare_refit(data: Prepared, folder: str, preparation: Preparation) -> Prepared:
    """Prepares data that goes on from `data` and trains on its held-out rows, so validation is in-sample."""
    if not files.gfile.exists(os.path.join(folder, MANIFEST)):
        with sql.Database() as db, files.replacing(folder) as partial:
            files.gfile.makedirs(partial)
            refitted = dataclasses.replace(data.manifest.origin, refitted=True)
            manifest = dataclasses.replace(data.manifest, origin=refitted, vocabularies={}, splits={}, streams={})
            rows = continuing.held_out(db, data, manifest.task)
            if manifest.has_events:
                events = {domain: f"SELECT * EXCLUDE (key) FROM ({rows[domain]}) WHERE label" for domain in DOMAINS}
                known_items = catalogue.as_events(db, data)
                sampler = event_splits.Sampler(db, manifest.columns, manifest.users_repeat, known_items)
                rows |= sampler.rows(events, folds=1)
            writer = Writer(db, Prepared(partial, manifest), dataclasses.replace(preparation, expire_after=0), data)
            writer.write(rows, {"valid": rows["valid"]}, [], {})
    return Prepared(folder)
