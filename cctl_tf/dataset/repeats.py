"""Knowing a stream's records again. It is `events.Identity` for rows that are encoded and never staged."""

from collections.abc import Iterable

import numpy as np

from cctl_tf.dataset.events import MOST_REPEATS
from cctl_tf.dataset.prepared import Prepared
from cctl_tf.dataset.records import Batch
from cctl_tf.dataset.sketch import mix
from cctl_tf.features import Feature, effects
from cctl_tf.spec import HELD_OUT, TARGET


def is_among(keys: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    return ordered[np.searchsorted(ordered, keys) % len(ordered)] == keys if len(ordered) else np.zeros(len(keys), bool)


class Events:
    """Compares one domain's records with the target's: by time, user and item, or without those by all columns."""

    def __init__(self, data: Prepared, domain: str) -> None:
        self._data, self._domain, manifest = data, domain, data.manifest
        ours, theirs = manifest.columns[TARGET], manifest.columns[domain]

        def is_alike(feature: Feature) -> bool:
            """Equal cells must be encoded alike, and each domain scales its numbers in its own way."""
            if not (other := theirs.get(feature.name)) or feature.is_dense:
                return feature == other
            return manifest.vocabularies[feature.vocabulary].size == manifest.vocabularies[other.vocabulary].size

        self._names = [feature.name for feature in ours.inputs if is_alike(feature)]
        self._pair = [name for name in ours.id_names.values() if name in self._names]
        self._are_comparable = len(self._names) > 1 or len(self._names) == len(ours.inputs)

    def keys(self, batch: Batch, domain: str) -> np.ndarray:
        """Of records of the target or of this domain, [rows]."""
        columns, second = self._data.manifest.columns[domain], np.nan_to_num(batch["time"]).astype(np.int64)
        cells = {name: columns.read(batch, name).view(np.int32) for name in self._names}
        found = mix(np.zeros(1), [second, *(cell for own in cells.values() for cell in own.T)])
        if len(self._pair) < 2:
            return found
        user, item = (cells[name][:, 0] for name in self._pair)
        return np.where((user > 0) & (item > 0), mix(np.zeros(1), [second, user, item]), found)

    def of_target(self, batches: Iterable[Batch]) -> np.ndarray:
        """The sorted keys of some target records, but for those that too many have to be one event."""
        found = [self.keys(batch, TARGET) for batch in batches] if self._are_comparable else []
        keys, counts = np.unique(np.concatenate([np.zeros(0, np.uint64), *found]), return_counts=True)
        return keys[counts <= MOST_REPEATS]

    def _sampled(self) -> np.ndarray:
        return effects.distinct(
            np.concatenate([self.keys(own, self._domain) for own in self._data.records(self._domain)])
        )

    def held_out(self) -> np.ndarray:
        """The held-out keys. Preparing took their repeats out of the sample, so a key still there is no one event."""
        splits = filter(self._data.manifest.splits.get, HELD_OUT)
        keys = self.of_target(batch for split in splits for batch in self._data.records(split))
        return keys[~is_among(keys, self._sampled())]

    def has_target_rows(self) -> bool:
        """Whether this domain's sample repeats any row of the target's."""
        return bool(is_among(self._sampled(), self.of_target(self._data.records(TARGET))).any())
