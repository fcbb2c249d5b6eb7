"""The ids that the training rows have in a column."""

import dataclasses
import itertools
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cctl_tf.features.columns import Columns
from cctl_tf.io import sql
from cctl_tf.spec import DOMAINS, SOURCE, TARGET
from cctl_tf.statistics.arrays import room_for

LOW_CARDINALITY = 256  # With at most this many values, each has rows enough for the selector to learn its worth.
MOST_LISTED_IDS = 16 * LOW_CARDINALITY  # Indexes for a column of few values: enough that their hashes seldom collide.
_NEVER = 2**31  # More runs than an id can have been idle for.


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """The size of a column's vocabulary. Index 0 stands for unknown and missing ids, and the target's ids come next.

    Attributes:
        size: Indexes in all.
        target_size: Indexes that a model which ignores the source needs.
        low_cardinality: Whether the source has so few values that the selector embeds each.
    """

    size: int
    target_size: int
    hashed: bool = False
    low_cardinality: bool = False

    @classmethod
    def of(cls, ids: pa.Table, hashed: bool, buckets: int, is_user_or_item: bool) -> "Vocabulary":
        """Sizes the vocabulary of the `ids` that `ordered_ids` gave. A hashed column with few values gets few buckets.

        Users and items never count as of low cardinality: the selector would fit single ones to noise, and the report
        would name them.
        """
        in_target = int(np.count_nonzero(ids[TARGET].to_numpy()))
        in_source = int(np.count_nonzero(ids[SOURCE].to_numpy()))
        low_cardinality = not is_user_or_item and 0 < in_source <= LOW_CARDINALITY and len(ids) <= MOST_LISTED_IDS
        if not hashed:
            return cls(len(ids) + 1, in_target + 1, hashed, low_cardinality)
        if not is_user_or_item and max(in_target, in_source) <= LOW_CARDINALITY:
            buckets = min(buckets, MOST_LISTED_IDS)
        return cls(buckets, buckets, hashed, low_cardinality and buckets <= MOST_LISTED_IDS)

    def with_room(self, earlier: "Vocabulary") -> "Vocabulary":
        """With spare indexes, and with the `earlier` sizes as long as those have any."""
        target_size = room_for(self.target_size, earlier.target_size)
        size = max(room_for(self.size, earlier.size), target_size)
        return dataclasses.replace(self, size=size, target_size=target_size)


def counting_query(
    db: sql.Database, columns: Mapping[str, Columns], rows: Mapping[str, Mapping[str, str]], separator: str
) -> str:
    """A query of each `vocabulary`'s number and each `id`, with occurrences in the `target` and the `source`.

    An id may have several rows, which `summed` adds up.

    Args:
        rows: For each vocabulary's key, a query of each domain's staged rows. They are numbered in this order.
    """
    queries = ["SELECT 0 AS vocabulary, '' AS id, 0::BIGINT AS target, 0::BIGINT AS source"]  # It has every column.
    for number, (key, by_domain) in enumerate(rows.items()):
        for domain in DOMAINS:
            for feature in columns[domain].logged:
                if feature.vocabulary == key:
                    counted = feature.count_ids(db, by_domain[domain], separator)
                    queries.append(f"SELECT {number} AS vocabulary, id, n::BIGINT AS {domain} FROM ({counted})")
    return f"FROM ({' UNION ALL BY NAME '.join(queries)}) WHERE id <> ''"


def summed(counts: str) -> str:
    return (
        "SELECT vocabulary, id, coalesce(sum(target), 0)::BIGINT AS target, coalesce(sum(source), 0)::BIGINT AS source"
        f" FROM ({counts}) GROUP BY vocabulary, id"
    )


def by_vocabulary(db: sql.Database, counts: str, vocabularies: int) -> list[pa.Table]:
    """Some `summed` counts as a table for each vocabulary, the commonest ids first."""
    table = db.table(f"FROM ({counts}) ORDER BY vocabulary, target DESC, source DESC, id")
    starts = np.searchsorted(table["vocabulary"].to_numpy(), np.arange(vocabularies + 1))
    return [table[start:stop] for start, stop in itertools.pairwise(starts)]


def with_further_ids(earlier: pa.Table, further: pa.Table) -> pa.Table:
    """As `ordered_ids`, from its result and a table of `by_vocabulary`. It sorts nothing, and no id expires.

    Ids keep their order, with the new ones after them, but that the target's all come first.
    """
    further_ids = further["id"].cast(earlier["id"].type)
    match = pc.index_in(earlier["id"], further_ids).fill_null(-1).to_numpy()
    new = np.setdiff1d(np.arange(len(further)), match[match >= 0], assume_unique=True)
    match = np.concatenate([match, new])
    columns = {"id": pa.chunked_array(earlier["id"].chunks + further_ids.take(new).chunks, earlier["id"].type)}
    for domain in DOMAINS:
        added = np.append(further[domain].to_numpy(), 0)[match]
        columns[domain] = np.pad(earlier[domain].to_numpy(), (0, len(new))) + added
    columns["idle"] = np.pad(earlier["idle"].to_numpy(), (0, len(new))) * (match < 0)
    columns["was"] = np.pad(np.arange(1, len(earlier) + 1, dtype=np.int32), (0, len(new)))
    return pa.table(columns).take(np.argsort(columns[TARGET] == 0, kind="stable"))


def ordered_ids(db: sql.Database, counts: str, earlier: pa.Table | None, expire_after: int) -> pa.Table:
    """From the `summed` counts of one vocabulary to its ids in the order of their indexes, which start at 1.

    The target's ids come first, commonest first, in an order that does not depend on the source. Ids that have not
    occurred for `expire_after` runs are dropped, unless that is 0.

    Returns:
        A table with the columns `id`; `target` and `source`, its occurrences in each; `idle`, the runs since it last
        occurred; and `was`, its index in the `earlier` vocabulary, or 0.
    """
    ids = f"SELECT id, target, source, 0 AS idle, 0 AS was FROM ({counts})"
    if earlier is not None:
        db.connection.register("earlier", earlier.append_column("index", pa.array(np.arange(1, len(earlier) + 1))))
        ids = (
            "SELECT id, sum(target)::BIGINT AS target, sum(source)::BIGINT AS source, min(idle)::INTEGER AS idle,"
            f" max(was)::INTEGER AS was FROM ({ids} UNION ALL SELECT id, target, source, idle + 1, index FROM earlier)"
            " GROUP BY id"
        )
    return db.table(
        f"FROM ({ids}) WHERE idle < {expire_after or _NEVER}"
        " ORDER BY target DESC, CASE WHEN target = 0 THEN source END DESC, id"
    )
