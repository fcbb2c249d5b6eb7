"""Filling a folder of prepared data: vocabularies, histories, records and the manifest."""

import dataclasses
import os
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cctl_tf import files
from cctl_tf.dataset import catalogue, kept, outcomes, records, sketch, summary
from cctl_tf.dataset.prepared import MANIFEST, Prepared
from cctl_tf.features import Feature, tensors
from cctl_tf.features.clicks import Clicks
from cctl_tf.features.columns import raw_tensors
from cctl_tf.features.encoder import Encoder
from cctl_tf.features.kinds.history import HISTORY, History
from cctl_tf.features.vocabulary import MOST_LISTED_IDS, Vocabulary, count_further_ids, count_ids, with_further_ids
from cctl_tf.io import sql
from cctl_tf.io.parallel import map_ahead
from cctl_tf.settings import Preparation
from cctl_tf.spec import DOMAINS, HELD_OUT, SOURCE, TARGET, Source, domain_of, events_of

_CHUNK_CELLS = 2**21  # Rows are encoded in chunks of about this many cells, which bounds memory however wide they are.
_LEAST_CHUNK_ROWS = 1024  # With fewer, the cost of each call would dominate.
_MOST_CHUNK_ROWS = 2**17  # With more, threads would have too few chunks to share.
_CLICK_CHUNK_ROWS = 2**18  # Clicks have only three columns.
_HASHED_SAMPLE = 100_000  # Rows enough to find a hashed column's commonest ids, which only the report needs.
_BUCKETS_PER_ID = 128  # For each id in a stream's sample. Ids that share a bucket blur each other's counts.
_MOST_BUCKETS = 2**21  # Each bucket is a row of an embedding table.
_END_OF_TIME = 1e11  # Later than any time that the logs may hold.


@dataclasses.dataclass
class Writer:
    """Writes the folder of `data`, and completes its manifest.

    Attributes:
        earlier: The data that it goes on from, if any.
        is_update: Whether vocabularies get room to spare. Such data keeps no rows, and counts none of its own.
    """

    db: sql.Database
    data: Prepared
    preparation: Preparation
    earlier: Prepared | None
    is_update: bool = False

    def write(
        self, rows: Mapping[str, str], held_out: Mapping[str, str], notes: list[str], unkeyed: Mapping[str, str]
    ) -> None:
        """Writes the held-out rows, the vocabularies, the histories, the records and, last, the manifest.

        Args:
            rows: A query of the staged rows of each split, with their fold keys.
            held_out: A query for each set of rows that is not trained on. These are also kept in their staged form.
            notes: What the summary should tell the user.
            unkeyed: As in `Splits`.
        """
        manifest = self.data.manifest
        label_count = len(manifest.task.labels)
        keyed = {domain: rows[domain] for domain in DOMAINS}
        rows = {**rows, **unkeyed}
        for split, query in held_out.items():
            saved = self._save_held_out(split, query)
            if split not in DOMAINS:  # Its records are made from that file, so that their "row" is an index into it.
                rows[split] = saved
        if self.earlier:
            manifest.trained_on = self.earlier.manifest.trained_on
        logged = rows | {domain: rows[events_of(domain)] for domain in DOMAINS if manifest.has_events}
        self._write_vocabularies(logged)
        new_held_out = [rows[split] for split in HELD_OUT if split in rows and not manifest.origin.refitted]
        catalogue.write(self.db, self.data, logged[TARGET], new_held_out, self.earlier)

        if not self.is_update:
            kept.write(self.db, self.data, logged, self.earlier, self.preparation.kept_rows)

        encoders = {domain: self.data.encoder(domain, histories=False) for domain in DOMAINS}
        clicks = {
            domain: self._write_history(domain, rows[domain], encoders[domain])
            for domain in DOMAINS
            if manifest.columns[domain].get(HISTORY)
        }
        for split, query in rows.items():
            batches = self._encode(split, keyed.get(split, query), encoders[domain_of(split)], clicks)
            count = self.db.count(query)
            with self.db.in_order():
                manifest.splits[split] = records.write(self.data.path(split), batches, count, label_count)
            if manifest.origin.refitted and self.earlier and split in DOMAINS:
                # A few further rows must weigh as they would have among the earlier ones.
                mean_weight = self.earlier.manifest.splits[split].mean_weight
                manifest.splits[split] = dataclasses.replace(manifest.splits[split], mean_weight=mean_weight)

        totals = outcomes.rates(self.db, rows[SOURCE], label_count)
        if manifest.has_events:
            counts = outcomes.rates(self.db, logged[SOURCE], label_count)
            totals = {number: (count, totals.get(number, (0, [None]))[1]) for number, (count, _) in counts.items()}
        manifest.sources = [
            Source(source.name, *totals.get(number, (0, [None] * label_count)))
            for number, source in enumerate(manifest.sources)
        ]
        manifest.summary = manifest.summary or summary.summarise(self.db, self.data, logged, notes)
        files.write_json(self.data.path(MANIFEST), manifest.to_dict())

    def _save_held_out(self, split: str, query: str) -> str:
        """Saves staged rows as Parquet, and returns a query of that file."""
        path = os.path.abspath(self.data.held_out_path(split))
        with self.db.in_order():
            self.db.save(query, path)
        return f"SELECT * FROM read_parquet({sql.path(path)}, hive_partitioning = false)"

    def _write_vocabularies(self, rows: Mapping[str, str]) -> None:
        manifest = self.data.manifest
        features = [feature for domain in DOMAINS for feature in manifest.columns[domain]]
        id_keys = {feature.vocabulary for domain in DOMAINS for feature in manifest.columns[domain].ids.values()}
        keys = list(dict.fromkeys(feature.vocabulary for feature in features if feature.vocabulary))
        counted = self.earlier if manifest.origin.refitted else None
        further = count_further_ids(self.db, keys, manifest.columns, rows, manifest.list_separator) if counted else {}
        for key in keys:
            hashed = manifest.streamed or any(feature.hashed for feature in features if feature.vocabulary == key)
            if counted:
                ids = with_further_ids(counted.vocabulary(key), further[key])
            else:
                ids = self._count_ids(key, rows, hashed)
            vocabulary = Vocabulary.of(ids, hashed, self._buckets(len(ids)), is_user_or_item=key in id_keys)
            if self.earlier:  # The earlier model's weights must still fit.
                before = self.earlier.manifest.vocabularies[key]
                if hashed:
                    vocabulary = before
                else:
                    vocabulary = dataclasses.replace(vocabulary, low_cardinality=before.low_cardinality)
                    vocabulary = vocabulary.with_room(before) if self.is_update else vocabulary
            manifest.vocabularies[key] = vocabulary
            if hashed:  # Only its commonest ids are kept, for the report.
                ids = ids[:MOST_LISTED_IDS]
            pq.write_table(ids, self.data.vocabulary_path(key), use_dictionary=False)

    def _count_ids(self, key: str, rows: Mapping[str, str], hashed: bool) -> pa.Table:
        manifest = self.data.manifest
        if hashed:
            rows = {domain: sql.even_sample(self.db, rows[domain], _HASHED_SAMPLE) for domain in DOMAINS}
        earlier_ids = self.earlier.vocabulary(key) if self.earlier else None
        expire_after = self.preparation.expire_after
        return count_ids(self.db, key, manifest.columns, rows, manifest.list_separator, earlier_ids, expire_after)

    def _buckets(self, id_count: int) -> int:
        """The buckets of a hashed column. For a stream, the default grows with the ids that its sample has."""
        buckets = self.preparation.hash_buckets
        if not self.data.manifest.streamed or buckets != Preparation.hash_buckets:
            return buckets
        next_power_of_two = 1 << (_BUCKETS_PER_ID * id_count).bit_length()
        return min(max(buckets, next_power_of_two), _MOST_BUCKETS)

    def _write_history(self, domain: str, query: str, encoder: Encoder) -> Clicks:
        """Saves each user's latest clicks in a domain's training rows. Returns all the clicks, indexed by time."""
        manifest = self.data.manifest
        columns = manifest.columns[domain]
        user, item = columns.ids.values()

        def indexes(feature: Feature, batch: pa.RecordBatch) -> np.ndarray:
            return encoder.encode(feature, feature.raw(batch[feature.staged])).numpy()[:, 0]

        earlier = self._earlier_history(domain, user, item)
        clicked = f"SELECT {user.staged}, {item.staged}, time FROM ({query}) WHERE label"
        batches = self.db.batches(clicked, _CLICK_CHUNK_ROWS)
        chunks = ((indexes(user, batch), batch["time"].to_numpy(), indexes(item, batch)) for batch in batches)
        clicks = Clicks(self.db, chunks, columns[HISTORY].width, earlier)
        np.save(self.data.history_path(domain), clicks.latest(manifest.vocabularies[user.vocabulary].size))
        return clicks

    def _earlier_history(self, domain: str, user: Feature, item: Feature) -> np.ndarray | None:
        """The earlier data's histories in today's indexes of users and items, [users, length]."""
        if not self.earlier:
            return None
        old_user = self.data.earlier_indexes(user.vocabulary)
        old_item = self.data.earlier_indexes(item.vocabulary)
        old_size = self.earlier.manifest.vocabularies[item.vocabulary].size
        # The extra entry at the end is where PADDING, which is −1, finds itself again.
        new_item = np.full(old_size + 1, tensors.PADDING, np.int32)
        new_item[old_item[old_item >= 0]] = np.flatnonzero(old_item >= 0)
        histories = new_item[self.earlier.history(domain)[old_user]]
        return np.where(old_user[:, None] > 0, histories, tensors.PADDING)

    def _encode(
        self, split: str, query: str, encoder: Encoder, clicks: Mapping[str, Clicks]
    ) -> Iterator[records.Batch]:
        """Yields a split's staged rows as records. The target's training rows also go into the manifest's sketch."""
        manifest = self.data.manifest
        domain = domain_of(split)
        is_training = split not in HELD_OUT
        is_sketched = split == (events_of(TARGET) if manifest.has_events else TARGET)
        columns = manifest.columns[domain]
        label_count = len(manifest.task.labels)
        features = columns.logged if is_training else columns.inputs
        user = columns.ids.get("user")

        def encode(rows: pa.RecordBatch) -> records.Batch:
            times = rows["time"].to_numpy(zero_copy_only=False)
            encoded = encoder(raw_tensors(rows, features))
            batch: records.Batch = {name: column.numpy() for name, column in encoded.items()}
            as_of = times if is_training else _END_OF_TIME  # A held-out row sees all training clicks, as if served.
            if is_training and manifest.update_seconds:
                as_of = times - times % manifest.update_seconds  # The clicks that the last update would have counted
            for feature in columns:
                if isinstance(feature, History) and user:
                    users = columns.read(batch, user.name)[:, 0]
                    columns.read(batch, feature.name)[:] = clicks[feature.clicked_in(domain)].before(users, as_of)
            if is_sketched:
                batch["fingerprint"] = sketch.fingerprints(rows, columns.inputs, bool(manifest.task.time))
            return batch | {
                "label": outcomes.labels(rows, label_count),
                "weight": rows["weight"].to_numpy(),
                "source": rows["source"].to_numpy(),
                "position": records.positions(rows["key"].to_numpy()),
                "user": outcomes.users(rows, columns),
                "time": times,
            }

        names = [feature.staged for feature in features]
        names += [*outcomes.label_names(label_count), "weight", "source", "time", "key"]
        row_cells = sum(manifest.widths(split).values())
        chunk_rows = min(max(_CHUNK_CELLS // row_cells, _LEAST_CHUNK_ROWS), _MOST_CHUNK_ROWS)
        chunks = self.db.batches(f"SELECT {', '.join(names)} FROM ({query})", chunk_rows)
        for batch in map_ahead(encode, chunks):
            if is_sketched:
                manifest.trained_on = manifest.trained_on.add(batch["fingerprint"])
            yield batch
