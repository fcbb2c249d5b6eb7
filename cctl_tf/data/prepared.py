"""A folder of prepared data."""

import contextlib
import os
import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf

from cctl_tf import files
from cctl_tf.data import examples, records, streaming
from cctl_tf.data.encoding import Encoder, history_domain
from cctl_tf.data.manifest import FORMAT, Field, Manifest, domain_of
from cctl_tf.data.records import Batch
from cctl_tf.errors import UserError

MANIFEST = "manifest.json"
OWN_FILE = re.compile(r"(ids|held-out)-.*\.parquet|history-.*\.npy|(source|target|valid|test)-\d{5}\.tfrecord")
_STEERING_ROWS = 200_000


class Prepared:
    """Reads what `prepare` wrote. Splits are "source", "target" (its training rows), "valid" and "test"."""

    def __init__(self, folder: files.PathLike, manifest: Manifest | None = None) -> None:
        self.folder = os.fspath(folder)
        if manifest is None and not files.gfile.exists(self.path(MANIFEST)):
            raise UserError(f"{self.folder} holds no prepared data: it has no {MANIFEST}")
        self.manifest = manifest or Manifest.from_dict(files.read_json(self.path(MANIFEST), FORMAT))

    def path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def vocabulary_path(self, key: str) -> str:
        return self.path(f"ids-{key}.parquet")

    def history_path(self, domain: str) -> str:
        return self.path(f"history-{domain}.npy")

    def held_out_path(self, split: str) -> str:
        """Staged rows that were not trained on. Warm starts learn from them, and exports are checked on them."""
        return self.path(f"held-out-{split}.parquet")

    def vocabulary(self, key: str, columns: list[str] | None = None) -> pa.Table:
        """See `vocabularies.count_ids`. Of a hashed column, at most its commonest ids are kept."""
        with files.local_copy(self.vocabulary_path(key)) as path, open(path, "rb") as file:
            return pq.read_table(file, columns=columns)

    def earlier_indexes(self, key: str) -> np.ndarray:
        """For each index, the index that its id had in the data that this was warm-started from, or −1."""
        if self.manifest.vocabularies[key].hashed:
            return np.arange(self.manifest.vocabularies[key].size)
        was = self.vocabulary(key, ["was"])["was"].to_numpy()
        return np.concatenate([[0], np.where(was > 0, was, -1)])

    def history(self, domain: str) -> np.ndarray:
        with files.local_copy(self.history_path(domain)) as path:
            return np.load(path)

    def encoder(
        self,
        domain: str,
        *,
        histories: bool = True,
        serving: bool = False,
        with_source: bool = True,
        only: Field | None = None,
    ) -> Encoder:
        """`serving` leaves out the fields that are not served, and `with_source=False` the source's own ids."""
        fields = [only] if only else [field for field in self.manifest.fields[domain] if field.served or not serving]
        ids = {}
        for key in dict.fromkeys(field.vocabulary for field in fields if field.vocabulary):
            vocabulary = self.manifest.vocabularies[key]
            if not vocabulary.hashed:
                size = vocabulary.size if with_source else vocabulary.target_size
                ids[key] = self.vocabulary(key, ["id"])["id"][: size - 1]
        stored = {f.name: self.history(history_domain(domain, f)) for f in fields if f.derived and histories}
        return Encoder(self.manifest, domain, ids, stored)

    def shards(self, split: str) -> Iterator[Batch]:
        """All rows once, as arrays. Each shard is an even sample of the split."""
        widths = self.manifest.widths(domain_of(split))
        for shard in np.flatnonzero(self.manifest.splits[split].shards).tolist() or [0]:
            with self._blaming(split):
                batch = records.read_shard(records.shard_path(self.path(split), shard), widths)
            yield {name: column.numpy() for name, column in batch.items()}

    def sample(self, split: str, rows: int) -> Batch:
        """All rows, or an even sample of about `rows`."""
        found: list[Batch] = []
        for shard in self.shards(split):
            found.append(shard)
            if sum(len(batch["label"]) for batch in found) >= rows:
                break
        batch = records.concatenate(found)
        count = len(batch["label"])
        return batch if count <= rows else records.take(batch, np.random.default_rng(0).permutation(count)[:rows])

    def steering_rows(self) -> Batch:
        """The validation rows that steer training: all, or a sample of very many."""
        return self.sample("valid", _STEERING_ROWS)

    def raw_rows(self, split: str, rows: np.ndarray) -> pa.Table:
        """The staged form of held-out records, by their "row"."""
        order, parts, start = np.sort(rows), [], 0
        with files.local_copy(self.held_out_path(split)) as path, open(path, "rb") as file:
            for batch in pq.ParquetFile(file).iter_batches():
                parts.append(batch.take(order[(order >= start) & (order < start + len(batch))] - start))
                start += len(batch)
        return pa.Table.from_batches(parts).take(np.searchsorted(order, rows))

    def training_rows(self, domain: str) -> int:
        streams = self.manifest.streams
        return int(streams[domain]["rows"]) if domain in streams else self.manifest.splits[domain].rows

    def rounds(self, domain: str, steps: int, batch: int, seed: int, rounds: range) -> Iterator[Batch]:
        """Shuffled training rows for each of the `rounds`, as tensors of shape [steps, batch, ...]."""
        size, widths = steps * batch, self.manifest.widths(domain)
        if domain in self.manifest.streams:
            chunks = streaming.shuffled(self.manifest, domain, self.encoder(domain), seed, rounds.start * size)
        else:
            split = self.manifest.splits[domain]
            chunks = records.shuffled(self.path(domain), split, widths, seed, rounds.start * size, len(rounds) * size)

        def stack(rows: Batch) -> Batch:
            return {name: tf.reshape(column, [steps, batch, *column.shape[1:]]) for name, column in rows.items()}

        with self._blaming(domain):
            yield from chunks.rebatch(size).take(len(rounds)).map(stack).prefetch(1)

    @contextlib.contextmanager
    def _blaming(self, split: str) -> Iterator[None]:
        streamed = self.manifest.origin["logs"][split] if split in self.manifest.streams else ""
        with examples.blaming(streamed or f"{self.path(split)}-*.tfrecord"):
            yield
