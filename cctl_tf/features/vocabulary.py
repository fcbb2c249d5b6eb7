"""The ids that the training rows have in a column."""

import dataclasses
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from cctl_tf.features.columns import Columns
from cctl_tf.io import sql
from cctl_tf.spec import DOMAINS

LOW_CARDINALITY = 256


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
        """From `count_ids`. The selector would fit single users and items to noise, and the report would name them.

        A hashed column with few values gets few buckets.
        """
        in_target, in_source = (int(np.count_nonzero(ids[domain].to_numpy())) for domain in DOMAINS)
        low = not is_user_or_item and 0 < in_source <= LOW_CARDINALITY and len(ids) <= 16 * LOW_CARDINALITY
        if not hashed:
            return cls(len(ids) + 1, in_target + 1, hashed, low)
        if not is_user_or_item and max(in_target, in_source) <= LOW_CARDINALITY:
            buckets = min(buckets, 16 * LOW_CARDINALITY)
        return cls(buckets, buckets, hashed, low and buckets <= 16 * LOW_CARDINALITY)


def count_ids(
    db: sql.Database,
    key: str,
    columns: Mapping[str, Columns],
    rows: Mapping[str, str],
    separator: str,
    earlier: pa.Table | None,
    expire_after: int,
) -> pa.Table:
    """A vocabulary's ids in order of their indexes, from 1. The order of the target's does not depend on the source.

    Columns: `id`; `target` and `source`, its occurrences; `idle`, the runs since the last one; and `was`, its
    index in the `earlier` vocabulary, or 0.
    """
    parts = []
    for domain in DOMAINS:
        for feature in columns[domain].logged:
            if feature.vocabulary == key:
                counted = feature.count_ids(db, rows[domain], separator)
                parts.append(f"SELECT id, n AS {domain}, 0 AS idle FROM ({counted})")
    if earlier is not None:
        db.connection.register("earlier", earlier.append_column("index", pa.array(np.arange(1, len(earlier) + 1))))
        parts.append("SELECT id, target, source, idle + 1 AS idle, index AS was FROM earlier")
    parts.append("SELECT '' AS id, 0 AS target, 0 AS source, 0 AS idle, 0 AS was")
    return db.table(
        "FROM (SELECT id, coalesce(sum(target), 0)::BIGINT AS target, coalesce(sum(source), 0)::BIGINT AS source,"
        " min(idle)::INTEGER AS idle, coalesce(max(was), 0)::INTEGER AS was"
        f" FROM ({' UNION ALL BY NAME '.join(parts)}) GROUP BY id)"
        f" WHERE id <> '' AND idle < {expire_after or 2**31}"
        " ORDER BY target DESC, CASE WHEN target = 0 THEN source END DESC, id"
    )
