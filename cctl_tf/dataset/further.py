"""Prepared data that goes on from other data with some further rows, and with its columns as they were fitted.

It is what a refit, a replay of held-out rows, and an update count.
"""

import dataclasses
import os
from collections.abc import Collection, Mapping

from cctl_tf import files
from cctl_tf.dataset import building, catalogue, continuing, event_splits
from cctl_tf.dataset.manifest import Manifest
from cctl_tf.dataset.prepared import MANIFEST, Prepared
from cctl_tf.dataset.writing import Writer
from cctl_tf.io import sql
from cctl_tf.settings import Preparation
from cctl_tf.spec import DOMAINS, SOURCE, TARGET


def write(
    db: sql.Database,
    earlier: Prepared,
    rows: Mapping[str, str],
    folder: str,
    preparation: Preparation,
    is_update: bool = False,
) -> Prepared:
    """Writes a new local folder from a query of each domain's staged rows, and of any "valid" rows.

    Args:
        is_update: Whether vocabularies get room to spare, so that the next export can have the same graph.
    """
    files.gfile.makedirs(folder)
    manifest: Manifest = dataclasses.replace(
        earlier.manifest,
        origin=dataclasses.replace(earlier.manifest.origin, refitted=True),
        vocabularies={},
        splits={},
        streams={},
        kept_rows={},
        seen_rows={},
    )
    rows = dict(rows)
    if manifest.has_events:
        events = {domain: f"SELECT * EXCLUDE (key) FROM ({rows[domain]}) WHERE label" for domain in DOMAINS}
        known_items = catalogue.as_events(db, earlier)
        rows |= event_splits.Sampler(db, manifest.columns, manifest.users_repeat, known_items).rows(events, folds=1)
    data = Prepared(folder, manifest)
    Writer(db, data, preparation, earlier, is_update).write(rows, "", [], {})
    data.write_manifest()
    return data


def of_held_out(
    db: sql.Database, data: Prepared, splits: Collection[str], folder: str, preparation: Preparation
) -> Prepared:
    """Trains on the source rows that were kept out, and on some held-out `splits`. Its validation may be in-sample."""
    rows = continuing.held_out(db, data, data.manifest.task)
    learnt = [rows[split] for split in splits if split in rows]
    target = " UNION ALL ".join(learnt) or f"FROM ({rows['valid']}) WHERE false"
    rows = {domain: rows[domain] for domain in (*DOMAINS, "valid")} | {TARGET: target}
    return write(db, data, rows, folder, preparation)


def prepare_refit(data: Prepared, splits: Collection[str], folder: str, preparation: Preparation) -> Prepared:
    """As `of_held_out`, whole or not at all, unless that has been done."""
    if not files.gfile.exists(os.path.join(folder, MANIFEST)):
        rows = sum(map(data.held_out_rows, data.manifest.splits.keys() & {SOURCE, *splits}))
        with building.building(folder, rows, preparation.partition_rows, sorted(splits)) as (db, partial):
            of_held_out(db, data, splits, partial, preparation)
    return Prepared(folder)
