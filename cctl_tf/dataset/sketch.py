"""A small sample of the training rows' fingerprints, to tell whether other rows were trained on."""

import dataclasses
import math
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from cctl_tf.features import Feature, tensors

_SIZE = 4096
_RANGE = 2**32


def mix(first: np.ndarray, columns: Iterable[np.ndarray]) -> np.ndarray:
    """From columns of integers to a 64-bit hash of each row, [rows]. Exports store these, so it must not change."""
    found = first.astype(np.uint64)
    for column in columns:
        found = (found ^ column.astype(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
        found ^= found >> np.uint64(29)
    return found


def fingerprints(rows: pa.RecordBatch, features: Sequence[Feature], timed: bool) -> np.ndarray:
    """Of each staged row's ids, label and, if `timed`, time: [rows]. They are the same in every release."""
    label = rows["label"].fill_null(False).to_numpy(False)
    parts = [tensors.fingerprint(feature.raw(rows[feature.staged])).numpy() for feature in features if feature.is_id]
    parts += [np.floor(rows["time"].to_numpy(False)).astype(np.int64)] if timed else []
    return (mix(label, parts) >> np.uint64(32)).astype(np.int64)


@dataclasses.dataclass(frozen=True)
class Sketch:
    """All the fingerprints below `limit`, with their repeats."""

    values: list[int] = dataclasses.field(default_factory=list)
    limit: int = _RANGE

    def add(self, found: np.ndarray) -> "Sketch":
        values = np.sort(np.concatenate([np.array(self.values, np.int64), found[found < self.limit]]))
        limit = int(values[_SIZE]) if len(values) > _SIZE else self.limit
        return Sketch(values[values < limit].tolist(), limit)

    def share_seen(self, found: np.ndarray) -> float:
        """The share of some rows that are training rows; 0 unless more of them match than fresh rows would."""
        sampled, (values, counts) = found[found < self.limit], np.unique(self.values, return_counts=True)
        if not len(sampled) or not len(values):
            return 0.0
        chance = 1 - np.count_nonzero(counts == 1) / len(self.values)  # Good and Turing's estimate
        matched = float(np.isin(sampled, values).mean())
        margin = 0.05 + 3 * math.sqrt(chance * (1 - chance) / len(sampled))
        return float((matched - chance) / (1 - chance)) if matched > chance + margin else 0.0
