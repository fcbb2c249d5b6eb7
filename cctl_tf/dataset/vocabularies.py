"""Writing the vocabularies of prepared data, from the ids that each partition counts."""

import dataclasses
from collections.abc import Mapping

import pyarrow.parquet as pq

from cctl_tf.dataset.prepared import Prepared
from cctl_tf.features import vocabulary
from cctl_tf.features.columns import Columns
from cctl_tf.features.vocabulary import MOST_LISTED_IDS, Vocabulary
from cctl_tf.io import sql
from cctl_tf.settings import Preparation
from cctl_tf.spec import DOMAINS

_HASHED_SAMPLE = 100_000  # Rows enough to find a hashed column's commonest ids, which only the report needs.
_COUNTS = "id_counts"


def write(
    db: sql.Database,
    data: Prepared,
    rows: Mapping[str, str],
    preparation: Preparation,
    earlier: Prepared | None,
    is_update: bool,
) -> None:
    """Writes the ids of each domain's training `rows`, and sets the manifest's vocabularies.

    A hashed vocabulary that the manifest or the `earlier` data has keeps its buckets, which weights may depend on.
    """
    manifest = data.manifest
    known = (earlier.manifest.vocabularies if earlier else {}) | manifest.vocabularies
    features = [feature for domain in DOMAINS for feature in manifest.columns[domain] if feature.vocabulary]
    hashed = {feature.vocabulary for feature in features if feature.hashed}
    hashed |= {key for key, stored in known.items() if stored.hashed}
    sampled = {domain: rows[domain] for domain in DOMAINS}
    if hashed and not manifest.origin.refitted:
        sampled = {domain: sql.even_sample(db, rows[domain], _HASHED_SAMPLE) for domain in DOMAINS}
    rows_by_key = {feature.vocabulary: sampled if feature.vocabulary in hashed else rows for feature in features}

    db.apply(_count_ids, manifest.columns, rows_by_key, manifest.list_separator, changes=[_COUNTS])
    counts = db.gather(vocabulary.summed(db.together(f"FROM {_COUNTS}", "hash(id)")))
    keys = list(rows_by_key)
    sizes = db.apply_once(_write_ids, counts, keys, hashed, data, preparation, earlier)
    for key, sized in zip(keys, sizes, strict=True):
        if key in known and key in hashed:
            sized = known[key]
        elif key in known:  # The earlier model's weights must still fit.
            sized = dataclasses.replace(sized, low_cardinality=known[key].low_cardinality)
            sized = sized.with_room(known[key]) if is_update else sized
        manifest.vocabularies[key] = sized


def _count_ids(
    db: sql.Database, columns: Mapping[str, Columns], rows_by_key: Mapping[str, Mapping[str, str]], separator: str
) -> None:
    db.create(_COUNTS, vocabulary.counting_query(db, columns, rows_by_key, separator))


def _write_ids(
    db: sql.Database,
    counts: str,
    keys: list[str],
    hashed: set[str],
    data: Prepared,
    preparation: Preparation,
    earlier: Prepared | None,
) -> list[Vocabulary]:
    manifest = data.manifest
    id_keys = {feature.vocabulary for domain in DOMAINS for feature in manifest.columns[domain].ids.values()}
    further = vocabulary.by_vocabulary(db, counts, len(keys)) if earlier and manifest.origin.refitted else None
    sizes = []
    for number, key in enumerate(keys):
        earlier_ids = earlier.vocabulary(key) if earlier else None
        if further:
            ids = vocabulary.with_further_ids(earlier_ids, further[number])
        else:
            own = f"FROM ({counts}) WHERE vocabulary = {number}"
            ids = vocabulary.ordered_ids(db, own, earlier_ids, preparation.expire_after)
        sizes.append(Vocabulary.of(ids, key in hashed, preparation.hash_buckets, is_user_or_item=key in id_keys))
        listed = ids[:MOST_LISTED_IDS] if key in hashed else ids
        pq.write_table(listed, data.vocabulary_path(key), use_dictionary=False)
    return sizes
