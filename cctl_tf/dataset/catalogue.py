"""The target's items: the item columns of each one's latest row, and its clicks. The most clicked come first."""

import functools
import os
from collections.abc import Iterable

from cctl_tf import files
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.features import Feature
from cctl_tf.features.columns import Columns
from cctl_tf.io import sql
from cctl_tf.spec import TARGET


def features(columns: Columns) -> list[Feature]:
    return [feature for feature in columns.inputs if feature.token == "item"]


def stored(db: sql.Database, data: Prepared) -> str:
    """A query of the catalogue of prepared data; empty if it has none."""
    if not files.gfile.exists(data.catalogue_path):
        return ""
    path = db.scratch("catalogue.parquet")
    files.gfile.copy(data.catalogue_path, path)
    return f"FROM read_parquet({sql.path(path)}, hive_partitioning = false)"


def as_events(db: sql.Database, data: Prepared) -> str:
    """The stored catalogue as the `items` of a `non_events.Drawer`."""
    query = stored(db, data)
    item = data.manifest.columns[TARGET].ids["item"].staged
    return query and f"SELECT *, hash({item}) AS place, 0 AS source, trained_clicks AS n {query}"


def write(db: sql.Database, data: Prepared, training: str, held_out: Iterable[str], earlier: Prepared | None) -> None:
    """Writes it from the target's staged rows, and from the `earlier` items that the vocabulary still has.

    There is none without an item id, or where the items are stand-ins.
    """
    manifest = data.manifest
    item = manifest.columns[TARGET].ids.get("item")
    if not item or not (manifest.has_target or item.shared):
        return
    names = [feature.staged for feature in features(manifest.columns[TARGET])]
    cells = ", ".join(names)
    parts = [f"SELECT {cells}, time, place, label::INT AS clicks FROM ({training})"]
    is_logged = "label" if manifest.has_events else "true"
    parts += [f"SELECT {cells}, time, place, 0 AS clicks FROM ({query}) WHERE {is_logged}" for query in held_out]
    latest = functools.partial(_latest, item=item.staged, others=[name for name in names if name != item.staged])
    rows = f"FROM ({sql.union(parts)}) WHERE {item.staged} <> ''"
    items = db.gather(latest(db.together(rows, f"hash({item.staged})", latest)))
    if earlier and (before := stored(db, earlier)):
        if not manifest.vocabularies[item.vocabulary].hashed:
            before += f" WHERE {item.staged} IN (SELECT id FROM {sql.path(data.vocabulary_path(item.vocabulary))})"
        before = f"SELECT {cells}, '-inf'::DOUBLE AS time, 0::UBIGINT AS place, trained_clicks AS clicks {before}"
        items = latest(sql.union([items, before]))
    others = "".join(f", {name}" for name in names if name != item.staged)
    query = f"SELECT {item.staged}, clicks AS trained_clicks{others} FROM ({items}) ORDER BY clicks DESC, {item.staged}"
    db.apply_once(sql.Database.save, query, os.path.abspath(data.catalogue_path))


def _latest(rows: str, item: str, others: list[str]) -> str:
    """A query of each item's latest row, with the clicks of all its rows."""
    cells = f"struct_pack({', '.join([*others, 'time', 'place'])})"
    return (
        f"SELECT {item}, sum(clicks)::BIGINT AS clicks, unnest(arg_max({cells}, (coalesce(time, 0), place)))"
        f" FROM ({rows}) GROUP BY {item}"
    )
