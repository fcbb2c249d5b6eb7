"""From one partition's staged rows to records, with the histories that they read."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cctl_tf.dataset import outcomes, records, sketch
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.dataset.sketch import Sketch
from cctl_tf.features import Feature
from cctl_tf.features.clicks import Clicks
from cctl_tf.features.columns import raw_tensors
from cctl_tf.features.encoder import Encoder
from cctl_tf.features.kinds.history import HISTORY, History
from cctl_tf.io import sql
from cctl_tf.io.parallel import map_ahead
from cctl_tf.spec import DOMAINS, HELD_OUT, TARGET, domain_of, events_of

_CHUNK_CELLS = 2**21  # Rows are encoded in chunks of about this many cells, which bounds memory however wide they are.
_LEAST_CHUNK_ROWS = 1024  # With fewer, the cost of each call would dominate.
_MOST_CHUNK_ROWS = 2**17  # With more, threads would have too few chunks to share.
_CLICK_CHUNK_ROWS = 2**18  # Clicks have only three columns.

_Histories = Callable[[str, np.ndarray, np.ndarray], np.ndarray]  # From a domain, users and times to their clicks


class Encoded(NamedTuple):
    """What one partition's training rows add to the data.

    Attributes:
        totals: Of each split.
        trained_on: The sketch of its target rows.
        histories: For each domain that has them, its users with clicks, [users], and their latest, [users, length].
    """

    totals: dict[str, records.Totals]
    trained_on: Sketch
    histories: dict[str, tuple[np.ndarray, np.ndarray]]


@dataclasses.dataclass
class _Encoding:
    db: sql.Database
    data: Prepared
    encoders: Mapping[str, Encoder]
    trained_on: Sketch = dataclasses.field(default_factory=Sketch)

    def clicks(self, domain: str, query: str, earlier: np.ndarray | None) -> Clicks:
        columns = self.data.manifest.columns[domain]
        user, item = columns.ids.values()

        def indexes(feature: Feature, batch: pa.RecordBatch) -> np.ndarray:
            return self.encoders[domain].encode(feature, feature.raw(batch[feature.staged])).numpy()[:, 0]

        clicked = f"SELECT {user.staged}, {item.staged}, time FROM ({query}) WHERE label"
        batches = self.db.batches(clicked, _CLICK_CHUNK_ROWS)
        chunks = ((indexes(user, batch), batch["time"].to_numpy(), indexes(item, batch)) for batch in batches)
        return Clicks(self.db, chunks, columns[HISTORY].width, earlier)

    def write(self, split: str, query: str, shards: Sequence[int], histories: _Histories) -> records.Totals:
        with self.db.in_order():
            batches = self._batches(split, query, histories)
            return records.write(self.data.path(split), batches, shards, len(self.data.manifest.task.labels))

    def _batches(self, split: str, query: str, histories: _Histories) -> Iterator[records.Batch]:
        """Yields a split's staged rows as records. The target's training rows also go into the sketch."""
        manifest = self.data.manifest
        domain = domain_of(split)
        is_training = split not in HELD_OUT
        is_sketched = split == (events_of(TARGET) if manifest.has_events else TARGET)
        is_numbered = is_training and manifest.partitions > 1
        columns = manifest.columns[domain]
        label_count = len(manifest.task.labels)
        features = columns.logged if is_training else columns.inputs
        user = columns.ids.get("user")

        def encode(rows: pa.RecordBatch) -> records.Batch:
            times = rows["time"].to_numpy(zero_copy_only=False)
            encoded = self.encoders[domain](raw_tensors(rows, features))
            batch: records.Batch = {name: column.numpy() for name, column in encoded.items()}
            # Under --update_every, a row sees the clicks that the last update would have counted.
            as_of = times - times % manifest.update_seconds if manifest.update_seconds else times
            for feature in columns:
                if isinstance(feature, History) and user:
                    users = columns.read(batch, user.name)[:, 0]
                    columns.read(batch, feature.name)[:] = histories(feature.clicked_in(domain), users, as_of)
            if is_sketched:
                batch["fingerprint"] = sketch.fingerprints(rows, columns.inputs, bool(manifest.task.time))
            if is_numbered:
                batch["row"] = rows["number"].to_numpy()
            return batch | {
                "label": outcomes.labels(rows, label_count),
                "weight": rows["weight"].to_numpy(),
                "source": rows["source"].to_numpy(),
                "position": records.positions(rows["key"].to_numpy()),
                "user": outcomes.users(rows, columns),
                "time": times,
            }

        names = [feature.staged for feature in features]
        names += [*outcomes.label_names(label_count), "weight", "source", "time", "key", *["number"] * is_numbered]
        row_cells = sum(manifest.widths(split).values())
        chunk_rows = min(max(_CHUNK_CELLS // row_cells, _LEAST_CHUNK_ROWS), _MOST_CHUNK_ROWS)
        chunks = self.db.batches(f"SELECT {', '.join(names)} FROM ({query})", chunk_rows)
        for batch in map_ahead(encode, chunks):
            if is_sketched:
                self.trained_on = self.trained_on.add(batch["fingerprint"])
            yield batch


def _encoder(db: sql.Database, data: Prepared, domain: str, queries: Sequence[str]) -> Encoder:
    """With partitions it knows only the users that some queries have, as all of them would fill every task."""
    manifest = data.manifest
    columns = manifest.columns[domain]
    user = columns.ids.get("user")
    subsets = {}
    if manifest.partitions > 1 and user and not manifest.vocabularies[user.vocabulary].hashed:
        sharing = [feature for feature in columns.logged if feature.vocabulary == user.vocabulary]
        counted = [feature.count_ids(db, query, manifest.list_separator) for feature in sharing for query in queries]
        stored = f"read_parquet({sql.path(data.vocabulary_path(user.vocabulary))}, hive_partitioning = false)"
        subsets[user.vocabulary] = db.table(
            f"SELECT id, (file_row_number + 1)::INTEGER AS index FROM {stored}"
            f" WHERE id IN (SELECT id FROM ({sql.union(counted)}))"
        )
    return data.encoder(domain, histories=False, subsets=subsets)


def encode_training_rows(
    db: sql.Database,
    data: Prepared,
    rows: Mapping[str, str],
    shards: Mapping[str, list[list[int]]],
    earlier_histories: Mapping[str, np.ndarray | None],
) -> Encoded:
    """Writes the records of a partition.

    Args:
        rows: A query of the staged rows of each split that trains.
        shards: For each of those, the numbers of each partition's record files.
        earlier_histories: For each domain that has histories, what precedes today's clicks, as `Clicks` takes it.
    """
    encoders = {}
    for domain in DOMAINS:
        encoders[domain] = _encoder(db, data, domain, [rows[split] for split in rows if domain_of(split) == domain])
    encoding = _Encoding(db, data, encoders)
    clicks = {domain: encoding.clicks(domain, rows[domain], earlier) for domain, earlier in earlier_histories.items()}

    def histories(domain: str, users: np.ndarray, times: np.ndarray) -> np.ndarray:
        return clicks[domain].before(users, times)

    totals = {split: encoding.write(split, rows[split], shards[split][db.partition], histories) for split in rows}
    return Encoded(totals, encoding.trained_on, {domain: own.latest() for domain, own in clicks.items()})


def encode_held_out_rows(db: sql.Database, data: Prepared, rows: Mapping[str, str]) -> dict[str, records.Totals]:
    """Saves the staged rows of "valid" and "test", and writes their records, whose "row" is an index into that file.

    A held-out row sees all training clicks, as if it were served.
    """
    saved = {}
    counts = {}
    for split, query in rows.items():
        path = os.path.abspath(data.held_out_path(split))
        order = " ORDER BY number, place" if data.manifest.partitions > 1 else ""
        counts[split] = db.save_in_order(f"SELECT * EXCLUDE (number) FROM ({query}){order}", path)
        saved[split] = f"FROM read_parquet({sql.path(path)}, hive_partitioning = false)"
    derived = [feature for feature in data.manifest.columns[TARGET] if isinstance(feature, History)]
    domains = [feature.clicked_in(TARGET) for feature in derived]
    tables = {domain: np.load(data.history_path(domain), mmap_mode="r") for domain in domains}
    encoding = _Encoding(db, data, {TARGET: _encoder(db, data, TARGET, list(saved.values()))})
    return {
        split: encoding.write(
            split, query, records.deal_shards([counts[split]])[0], lambda domain, users, _: tables[domain][users]
        )
        for split, query in saved.items()
    }
