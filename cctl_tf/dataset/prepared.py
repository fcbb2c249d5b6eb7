"""A folder of prepared data."""

import os
import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cctl_tf import files
from cctl_tf.dataset.manifest import FORMAT, Manifest
from cctl_tf.dataset.records import Batch, Records
from cctl_tf.errors import UserError
from cctl_tf.features import Feature, tensors
from cctl_tf.features.encoder import Encoder
from cctl_tf.features.kinds.history import History
from cctl_tf.spec import SOURCE, domain_of

MANIFEST = "manifest.json"
# The names of all other files in the folder.
OWN_FILE = re.compile(
    r"(ids-.*|held-out-.*|kept-.*|catalogue)\.parquet|history-.*\.npy|replay"
    r"|(source|target|valid|test)(-events|-kept)?-\d{5,}\.tfrecord"
)
_STEERING_ROWS = 200_000  # They are scored after every round, and more would add time but little precision.


class Prepared:
    """Reads what `prepare` wrote. Splits are "source", "target" (its training rows), "valid" and "test"."""

    def __init__(self, folder: files.PathLike, manifest: Manifest | None = None) -> None:
        self.folder = os.fspath(folder)
        if manifest is None and not files.gfile.exists(self.path(MANIFEST)):
            raise UserError(f"{self.folder} holds no prepared data: it has no {MANIFEST}")
        self.manifest = manifest or Manifest.from_dict(files.read_json(self.path(MANIFEST), FORMAT))
        self._partitions: Mapping[str, Collection[int]] = {}

    def __fspath__(self) -> str:
        return self.folder

    def path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def vocabulary_path(self, key: str) -> str:
        return self.path(f"ids-{key}.parquet")

    @property
    def catalogue_path(self) -> str:
        """See `dataset.catalogue`. Not all data has this file."""
        return self.path("catalogue.parquet")

    def history_path(self, domain: str) -> str:
        return self.path(f"history-{domain}.npy")

    def held_out_path(self, split: str, partition: int = 0) -> str:
        """A file of staged rows that were not trained on, for warm starts to learn and for checks of exports."""
        return self.path(f"held-out-{split}-{partition}.parquet" if partition else f"held-out-{split}.parquet")

    def held_out_paths(self, split: str) -> list[str]:
        """The source has a file for each partition, and "valid" and "test" have one each."""
        return [
            self.held_out_path(split, number) for number in range(self.manifest.partitions if split == SOURCE else 1)
        ]

    def held_out_rows(self, split: str) -> int:
        rows = 0
        for stored in self.held_out_paths(split):
            with files.local_copy(stored) as path:
                rows += pq.read_metadata(path).num_rows
        return rows

    def write_manifest(self) -> None:
        """It marks the folder as whole, so it comes last."""
        files.write_json(self.path(MANIFEST), self.manifest.to_dict())

    def kept_path(self, domain: str) -> str:
        """See `dataset.kept`."""
        return self.path(f"kept-{domain}.parquet")

    @property
    def replay_path(self) -> str:
        """Under --update_every, the folder of data that goes on from this with all of its held-out rows."""
        return self.path("replay")

    def vocabulary(self, key: str, columns: list[str] | None = None) -> pa.Table:
        """See `vocabulary.ordered_ids`. Of a hashed column, at most its commonest ids are kept."""
        return files.read_parquet(self.vocabulary_path(key), columns)

    def earlier_indexes(self, key: str) -> np.ndarray:
        """For each index, the index that its id had in the data that this was warm-started from, or −1."""
        if self.manifest.vocabularies[key].hashed:
            return np.arange(self.manifest.vocabularies[key].size)
        was = self.vocabulary(key, ["was"])["was"].to_numpy()
        return np.concatenate([[0], np.where(was > 0, was, -1)])

    def history(self, domain: str) -> np.ndarray:
        """Each user's latest clicks as item indexes, [users, length], oldest first and padded on the left."""
        with files.local_copy(self.history_path(domain)) as path:
            return np.load(path)

    def encoder(
        self,
        domain: str,
        features: Sequence[Feature] | None = None,
        histories: bool = True,
        with_source: bool = True,
        subsets: Mapping[str, pa.Table] | None = None,
    ) -> Encoder:
        """Builds an encoder with the ids and histories that `features` need, by default all of the domain's.

        With `with_source=False`, ids that only the source has are left out, and so count as unknown.
        `subsets` has, for some vocabularies, the `id` and the `index` of the only ids that are needed.
        """
        manifest = self.manifest
        features = manifest.columns[domain].features if features is None else features
        ids: dict[str, pa.ChunkedArray | pa.Table] = dict(subsets or {})
        stored_histories = {}
        for feature in features:
            vocabulary = manifest.vocabularies.get(feature.vocabulary)
            if vocabulary and not vocabulary.hashed and feature.vocabulary not in ids:
                size = vocabulary.size if with_source else vocabulary.target_size
                ids[feature.vocabulary] = self.vocabulary(feature.vocabulary, ["id"])["id"][: size - 1]
            if isinstance(feature, History) and histories:
                stored_histories[feature.name] = self.history(feature.clicked_in(domain))
        columns = manifest.columns[domain]
        return Encoder(
            columns, manifest.vocabularies, manifest.list_separator, manifest.tidy_ids, ids, stored_histories
        )

    def ids_by_index(self, domain: str, feature: Feature) -> np.ndarray:
        """An id column's value at each index, or "". A hashed bucket has its commonest id, if that was kept."""
        vocabulary = self.manifest.vocabularies[feature.vocabulary]
        ids = self.vocabulary(feature.vocabulary, ["id"])["id"]
        indexes = 1 + np.arange(len(ids))
        if vocabulary.hashed:
            indexes = feature.category(self.encoder(domain, [feature]).encode(feature, tensors.from_texts(ids))).numpy()
        by_index = np.full(vocabulary.size, "", object)
        by_index[indexes[::-1]] = ids.to_numpy()[::-1]
        return by_index

    def records(self, split: str) -> Records:
        stored = self.manifest.splits[split]
        numbers = list(range(len(stored.shards)))
        if self._partitions and stored.partitions:
            own = self._partitions[domain_of(split)]
            numbers = [number for number in numbers if stored.partitions[number] in own]
        shards = [stored.shards[number] for number in numbers]
        return Records(self.path(split), numbers, shards, self.manifest.widths(split))

    def subset(self, partitions: Mapping[str, Collection[int]]) -> "Prepared":
        """The same data, whose training `records` are only those of some partitions of each domain."""
        subset = Prepared(self.folder, self.manifest)
        subset._partitions = partitions
        return subset

    def sample(self, split: str, rows: int) -> Batch:
        return self.records(split).sample(rows)

    def is_new(self, training: Batch) -> np.ndarray:
        """Whether each of some of the target's training records is new to a warm start that `recounts`, [rows]."""
        manifest = self.manifest
        if not manifest.recounts:
            return np.ones(len(training["row"]), bool)
        if manifest.new_since is not None:
            return np.asarray(training["time"]) >= manifest.new_since
        is_numbered_in_order = manifest.partitions == 1 and not manifest.has_events
        return np.asarray(training["row"]) >= manifest.earlier_rows * is_numbered_in_order

    def steering_rows(self) -> Batch:
        """The validation rows that steer training: all, or a sample of very many."""
        return self.sample("valid", _STEERING_ROWS)

    def is_blank(self, split: str, feature: Feature) -> np.ndarray:
        """Whether each row of a held-out split has an empty cell in an id column, [rows]."""
        cells = files.read_parquet(self.held_out_path(split), [feature.staged])[0]
        return pc.equal(cells.fill_null(""), "").to_numpy()

    def raw_rows(self, split: str, rows: np.ndarray) -> pa.Table:
        """Returns the staged form of some held-out records, given their "row", in the order given."""
        ascending = np.sort(rows)
        parts = []
        start = 0
        with files.local_copy(self.held_out_path(split)) as path, open(path, "rb") as file:
            for batch in pq.ParquetFile(file).iter_batches():
                in_batch = (ascending >= start) & (ascending < start + len(batch))
                parts.append(batch.take(ascending[in_batch] - start))
                start += len(batch)
        return pa.Table.from_batches(parts).take(np.searchsorted(ascending, rows))
