"""Filling a folder of prepared data: vocabularies, histories, records and the manifest."""

import dataclasses
import os
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cctl_tf import files
from cctl_tf.dataset import outcomes, records, sketch, summary
from cctl_tf.dataset.prepared import MANIFEST, Prepared
from cctl_tf.features import tensors
from cctl_tf.features.clicks import Clicks
from cctl_tf.features.columns import raw_tensors
from cctl_tf.features.encoder import Encoder
from cctl_tf.features.kinds.history import HISTORY, History
from cctl_tf.features.vocabulary import LOW_CARDINALITY, Vocabulary, count_ids
from cctl_tf.io import sql
from cctl_tf.io.parallel import map_ahead
from cctl_tf.settings import Preparation
from cctl_tf.spec import DOMAINS, SOURCE, TARGET, Source, domain_of

_CHUNK_CELLS = 2**21
_HASHED_SAMPLE = 100_000
_BUCKETS_PER_ID, _MOST_BUCKETS = 128, 2**21


@dataclasses.dataclass
class Writer:
    """Writes the folder of `data`, and completes its manifest."""

    db: sql.Database
    data: Prepared
    preparation: Preparation
    earlier: Prepared | None

    def write(
        self, rows: Mapping[str, str], held_out: Mapping[str, str], notes: list[str], unkeyed: Mapping[str, str]
    ) -> None:
        """Takes a query of staged rows for each split, and one for each set of rows that is not trained on.

        `unkeyed` is as in `Splits`.
        """
        db, data, manifest = self.db, self.data, self.data.manifest
        keyed, rows = {domain: rows[domain] for domain in DOMAINS}, {**rows, **unkeyed}
        for name, query in held_out.items():
            with db.in_order():
                db.save(query, path := os.path.abspath(data.held_out_path(name)))
            if name not in DOMAINS:  # So that a record's "row" is its place in that file.
                rows[name] = f"SELECT * FROM read_parquet({sql.path(path)}, hive_partitioning = false)"
        if self.earlier:
            manifest.trained_on = self.earlier.manifest.trained_on
        self._write_vocabularies(rows)
        encoders = {domain: data.encoder(domain, histories=False) for domain in DOMAINS}
        clicks = {d: self._clicks(d, rows[d], encoders[d]) for d in DOMAINS if manifest.columns[d].get(HISTORY)}
        labels = len(manifest.task.labels)
        for name, query in rows.items():
            batches = self._encode(name, keyed.get(name, query), encoders[domain_of(name)], clicks)
            count = db.count(query)
            with db.in_order():
                manifest.splits[name] = records.write(data.path(name), batches, count, labels)
        found = outcomes.rates(db, rows[SOURCE], labels)
        manifest.sources = [
            Source(one.name, *found.get(n, (0, [None] * labels))) for n, one in enumerate(manifest.sources)
        ]
        manifest.summary = manifest.summary or summary.summarise(db, data, rows, notes)
        files.write_json(data.path(MANIFEST), manifest.to_dict())

    def _write_vocabularies(self, rows: Mapping[str, str]) -> None:
        manifest, earlier = self.data.manifest, self.earlier
        features = [feature for domain in DOMAINS for feature in manifest.columns[domain]]
        ids = {feature.vocabulary for domain in DOMAINS for feature in manifest.columns[domain].ids.values()}
        for key in dict.fromkeys(feature.vocabulary for feature in features if feature.vocabulary):
            before = earlier.manifest.vocabularies[key] if earlier else None
            hashed = manifest.streamed or any(feature.hashed for feature in features if feature.vocabulary == key)
            # Only the commonest ids of a hashed column are kept, for the report.
            counted = {d: sql.even_sample(self.db, rows[d], _HASHED_SAMPLE) for d in DOMAINS} if hashed else rows
            known = earlier.vocabulary(key) if earlier else None
            separator, expiry = manifest.list_separator, self.preparation.expire_after
            table = count_ids(self.db, key, manifest.columns, counted, separator, known, expiry)
            buckets = self.preparation.hash_buckets
            if manifest.streamed and buckets == Preparation.hash_buckets:  # Ids in one bucket blur each other's counts.
                buckets = min(max(buckets, 1 << (_BUCKETS_PER_ID * len(table)).bit_length()), _MOST_BUCKETS)
            vocabulary = Vocabulary.of(table, hashed, buckets, is_user_or_item=key in ids)
            if before:
                vocabulary = (
                    before if hashed else dataclasses.replace(vocabulary, low_cardinality=before.low_cardinality)
                )
            manifest.vocabularies[key] = vocabulary
            table = table[: 16 * LOW_CARDINALITY] if hashed else table
            pq.write_table(table, self.data.vocabulary_path(key), use_dictionary=False)

    def _clicks(self, domain: str, query: str, encoder: Encoder) -> Clicks:
        manifest, columns = self.data.manifest, self.data.manifest.columns[domain]
        user, item = columns.ids.values()

        def encode(batch: pa.RecordBatch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            users, items = (encoder.encode(one, one.raw(batch[one.staged])).numpy()[:, 0] for one in (user, item))
            return users, batch["time"].to_numpy(), items

        carried = None
        if self.earlier:
            was_user, was_item = (self.data.earlier_indexes(feature.vocabulary) for feature in (user, item))
            now = np.full(self.earlier.manifest.vocabularies[item.vocabulary].size + 1, tensors.PADDING, np.int32)
            now[was_item[was_item >= 0]] = np.flatnonzero(was_item >= 0)
            carried = np.where(was_user[:, None] > 0, now[self.earlier.history(domain)[was_user]], tensors.PADDING)
        batches = self.db.batches(f"SELECT {user.staged}, {item.staged}, time FROM ({query}) WHERE label", 2**18)
        clicks = Clicks(self.db, map(encode, batches), columns[HISTORY].width, carried)
        np.save(self.data.history_path(domain), clicks.latest(manifest.vocabularies[user.vocabulary].size))
        return clicks

    def _encode(
        self, split: str, query: str, encoder: Encoder, clicks: Mapping[str, Clicks]
    ) -> Iterator[records.Batch]:
        manifest, domain, training = self.data.manifest, domain_of(split), split in DOMAINS
        columns, labels = manifest.columns[domain], len(manifest.task.labels)
        features, user = columns.logged if training else columns.inputs, columns.ids.get("user")

        def encode(rows: pa.RecordBatch) -> records.Batch:
            raw, time = raw_tensors(rows, features), rows["time"].to_numpy(False)
            batch: records.Batch = {name: column.numpy() for name, column in encoder(raw).items()}
            for feature in columns:
                if isinstance(feature, History) and user:
                    users, own = columns.read(batch, user.name)[:, 0], clicks[feature.clicked_in(domain)]
                    columns.read(batch, feature.name)[:] = own.before(users, time if training else 1e11)
            if split == TARGET:
                batch["fingerprint"] = sketch.fingerprints(rows, columns.inputs, manifest.timed)
            return batch | {
                "label": outcomes.labels(rows, labels),
                "weight": rows["weight"].to_numpy(),
                "source": rows["source"].to_numpy(),
                "position": (rows["key"].to_numpy() >> 40) / 2**24,
                "user": outcomes.users(rows, columns),
                "time": time,
            }

        names = [*(feature.staged for feature in features), *outcomes.label_names(labels), "weight", "source", "time"]
        size = min(max(_CHUNK_CELLS // sum(manifest.widths(split).values()), 1024), 2**17)
        chunks = self.db.batches(f"SELECT {', '.join(names)}, key FROM ({query})", size)
        for batch in map_ahead(encode, chunks):
            if split == TARGET:
                manifest.trained_on = manifest.trained_on.add(batch["fingerprint"])
            yield batch
