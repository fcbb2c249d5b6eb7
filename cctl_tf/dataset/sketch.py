"""A small sample of the training rows' fingerprints, to tell whether other rows were trained on."""

import dataclasses
import math
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from cctl_tf.features import Feature, tensors

_SIZE = 4096  # The fingerprints that are kept. They estimate a share to about 1%, and are few enough to store as JSON.
_FINGERPRINT_BITS = 32
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴/φ, the multiplier of Fibonacci hashing.
_SHIFT = np.uint64(29)  # Multiplying mixes only upwards, so the high bits are folded back down.
# By how much the share of matches must exceed that of fresh rows: a fixed part, as that is only an estimate, and a
# part for the noise of the sample.
_LEAST_EXCESS = 0.05
_STANDARD_ERRORS = 3


def mix(first: np.ndarray, columns: Iterable[np.ndarray]) -> np.ndarray:
    """Combines columns of integers into a 64-bit hash of each row, [rows]. Exports store these: it must not change."""
    hashes = first.astype(np.uint64)
    for column in columns:
        hashes = (hashes ^ column.astype(np.uint64)) * _GOLDEN_RATIO
        hashes ^= hashes >> _SHIFT
    return hashes


def fingerprints(rows: pa.RecordBatch, features: Sequence[Feature], timed: bool) -> np.ndarray:
    """Hashes each staged row's ids, label and, if `timed`, time: [rows]. The result is the same in every release."""
    label = rows["label"].fill_null(False).to_numpy(zero_copy_only=False)
    columns = [tensors.fingerprint(feature.raw(rows[feature.staged])).numpy() for feature in features if feature.is_id]
    if timed:
        columns.append(np.floor(rows["time"].to_numpy(zero_copy_only=False)).astype(np.int64))
    return (mix(label, columns) >> np.uint64(64 - _FINGERPRINT_BITS)).astype(np.int64)


@dataclasses.dataclass(frozen=True)
class Sketch:
    """A bottom-k sketch: all the training rows' fingerprints that are below `limit`, with their repeats.

    Any other row whose fingerprint is below `limit` can thus be looked up exactly.
    """

    values: list[int] = dataclasses.field(default_factory=list)
    limit: int = 2**_FINGERPRINT_BITS

    def add(self, fingerprints: np.ndarray) -> "Sketch":
        """Returns the sketch with further training rows in it."""
        values = np.sort(np.concatenate([np.array(self.values, np.int64), fingerprints[fingerprints < self.limit]]))
        limit = int(values[_SIZE]) if len(values) > _SIZE else self.limit
        return Sketch(values[values < limit].tolist(), limit)

    def merge(self, other: "Sketch") -> "Sketch":
        """The sketch of the rows of both."""
        return Sketch([], min(self.limit, other.limit)).add(np.array(self.values + other.values, np.int64))

    def share_seen(self, fingerprints: np.ndarray) -> float:
        """Estimates the share of some rows that are training rows, as (matched − expected) / (1 − expected).

        `expected` is the share of fresh rows that would match too, by Good and Turing's estimate: 1 − the share of
        training rows whose fingerprint occurs once. Returns 0 unless clearly more than that match.
        """
        sampled = fingerprints[fingerprints < self.limit]
        values, counts = np.unique(self.values, return_counts=True)
        if not len(sampled) or not len(values):
            return 0.0
        expected = 1 - np.count_nonzero(counts == 1) / len(self.values)
        matched = float(np.isin(sampled, values).mean())
        margin = _LEAST_EXCESS + _STANDARD_ERRORS * math.sqrt(expected * (1 - expected) / len(sampled))
        return float((matched - expected) / (1 - expected)) if matched > expected + margin else 0.0
