"""The target's items: the item columns of each one's latest row, and its clicks. The most clicked come first."""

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

    There is none without an item id; for a stream, of which only a sample is staged; or where the items are stand-ins.
    """
    manifest = data.manifest
    item = manifest.columns[TARGET].ids.get("item")
    if not item or manifest.streamed or not (manifest.has_target or item.shared):
        return
    names = [feature.staged for feature in features(manifest.columns[TARGET])]
    cells = ", ".join(names)
    parts = [f"SELECT {cells}, time, place, label::INT AS clicks FROM ({training})"]
    is_logged = "label" if manifest.has_events else "true"
    parts += [f"SELECT {cells}, time, place, 0 AS clicks FROM ({query}) WHERE {is_logged}" for query in held_out]
    if earlier and (before := stored(db, earlier)):
        if not manifest.vocabularies[item.vocabulary].hashed:
            before += f" WHERE {item.staged} IN (SELECT id FROM {sql.path(data.vocabulary_path(item.vocabulary))})"
        parts.append(f"SELECT {cells}, '-inf'::DOUBLE AS time, 0::UBIGINT AS place, trained_clicks AS clicks {before}")
    selected = [item.staged, "sum(clicks)::BIGINT AS trained_clicks"]
    if others := [name for name in names if name != item.staged]:
        selected.append(f"unnest(arg_max(struct_pack({', '.join(others)}), (coalesce(time, 0), place)))")
    db.save(
        f"SELECT {', '.join(selected)} FROM ({sql.union(parts)}) WHERE {item.staged} <> ''"
        f" GROUP BY {item.staged} ORDER BY trained_clicks DESC, {item.staged}",
        data.catalogue_path,
    )
