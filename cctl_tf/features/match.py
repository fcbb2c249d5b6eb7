"""How well a candidate matches what its user clicked, by text, vector, tags or category.

A row's *content* is a unit vector. A user's *profile* in a domain is the sum of the contents that they clicked there,
and the sum of those that they passed over. Like target encodings, a training row reads it without its own fold.
"""

import dataclasses
from typing import Any

import numpy as np
import scipy.sparse
import tensorflow as tf

FEATURES = ("cosine with clicks", "mean likeness to clicks", "mean likeness to the rest")
DESCRIBED_SCALE = 3.0
_SCALES = (2.0, 6.0, 6.0)  # They bring each to about the range of the tower's other inputs.


@dataclasses.dataclass(frozen=True)
class Match:
    """The declaration of one.

    Attributes:
        size: The length of its contents.
        shared: Whether its values mean the same in the sources, whose rows then shape the contents too.
        follows_users: Whether a row also reads its user's profile in the other domains.
        described: How many of a content's leading numbers the model also reads as they are.
    """

    column: str
    size: int
    shared: bool
    follows_users: bool
    described: int = 0


def leading_directions(matrix: scipy.sparse.csr_array | np.ndarray, count: int) -> np.ndarray:
    """At most `count` right singular vectors of [rows, columns], as [columns, count], by a randomised SVD."""

    def principal(basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, vectors = np.linalg.eigh((basis.T @ basis).astype(float))
        real = values > 1e-7 * max(values[-1], 1e-9)
        return values[real][::-1].astype(np.float32), vectors[:, real][:, ::-1].astype(np.float32)

    basis = np.random.default_rng(0).standard_normal((matrix.shape[1], min(count + 16, *matrix.shape)), np.float32)
    for _ in range(3):
        if not (basis := matrix.T @ (matrix @ basis)).any():
            return basis[:, :count]
        values, vectors = principal(basis)
        basis = basis @ (vectors / np.sqrt(values))
    return basis @ principal(matrix @ basis)[1][:, :count]


def word_basis(texts: np.ndarray, words: int, size: int) -> np.ndarray:
    """For distinct texts' word indexes, [n, width]: a vector for each word, [words, size], by TF-IDF and an SVD."""
    row, place = np.nonzero((texts > 0) & (texts < words))
    counts = scipy.sparse.csc_array(
        (np.ones(len(row), np.float32), (row, texts[row, place])), (max(len(texts), 1), words)
    )
    frequency, basis = np.diff(counts.indptr), np.zeros((words, size), np.float32)
    # A word of one text alone links it to no other.
    if len(kept := np.flatnonzero(frequency > (1 if np.count_nonzero(frequency > 1) > size else 0))):
        rarity = (np.log((1 + len(texts)) / (1 + frequency[kept])) + 1).astype(np.float32)
        matrix = (counts[:, kept] * rarity).tocsr()
        leading = leading_directions((matrix / np.sqrt((matrix**2).sum(axis=1) + 1e-9)[:, None]).tocsr(), size)
        basis[kept, : leading.shape[1]] = leading * rarity[:, None]
    return basis


def dense_basis(cells: np.ndarray, size: int) -> np.ndarray:
    """For distinct vectors, [n, width]: their leading directions and, as a last row, their mean's. [width + 1, size]"""
    given = cells[cells.any(axis=1)][:50_000].astype(np.float32)
    basis = np.zeros((cells.shape[1] + 1, size), np.float32)
    if len(given):
        leading = leading_directions(given - given.mean(axis=0), size)
        basis[:-1, : leading.shape[1]] = leading
        basis[-1] = given.mean(axis=0) @ basis[:-1]
    return basis


def category_basis(categories: int, size: int, seed: int) -> np.ndarray:
    """A code for each category, [categories, size]: one-hot where there is room, and else random. The first is 0."""
    random = np.random.default_rng([seed, categories]).standard_normal((categories, size), np.float32) / np.sqrt(size)
    basis = np.eye(categories, size, k=-1, dtype=np.float32) if categories <= size + 1 else random
    basis[0] = 0
    return basis.astype(np.float32)


def content(cells: Any, basis: Any) -> tf.Tensor:
    """From a column's encoded cells, [batch, width], to [batch, size]. A missing value gives zeros."""
    cells, basis = tf.convert_to_tensor(cells), tf.convert_to_tensor(basis)
    if cells.dtype.is_floating:
        given = tf.cast(tf.reduce_any(cells != 0, axis=1, keepdims=True), tf.float32)
        return tf.math.l2_normalize(tf.concat([cells, -given], axis=1) @ basis, axis=1)
    known = tf.where((cells > 0) & (cells < basis.shape[0]))
    sums = tf.sparse.segment_sum(basis, tf.gather_nd(cells, known), known[:, 0], num_segments=tf.shape(cells)[0])
    return tf.math.l2_normalize(tf.ensure_shape(sums, [None, basis.shape[1]]), axis=1)


def counted(contents: Any) -> tf.Tensor:
    """Contents [..., size] with a last cell of 1, or of 0 if they are missing, so that a sum holds its own count."""
    return tf.concat([contents, tf.cast(tf.reduce_any(contents != 0, axis=-1, keepdims=True), tf.float32)], axis=-1)


def likeness(contents: Any, clicked: Any, passed: Any) -> tf.Tensor:
    """From contents [batch, size] and two sums of `counted` contents [batch, size + 1], to [batch, len(FEATURES)]."""
    dots = [tf.reduce_sum(contents * total[:, :-1], axis=1) for total in (clicked, passed)]
    cosine = dots[0] * tf.math.rsqrt(tf.reduce_sum(tf.square(clicked[:, :-1]), axis=1) + 1e-3)
    return tf.stack([cosine, dots[0] / (clicked[:, -1] + 1), dots[1] / (passed[:, -1] + 1)], axis=1) * _SCALES


@dataclasses.dataclass
class Profiles:
    """The users of one domain. `sums` is [users, 2, size + 1]: of what each clicked, and of the rest."""

    sums: np.ndarray

    def empty(self) -> "Profiles":
        return Profiles(np.zeros_like(self.sums))

    def __add__(self, other: "Profiles") -> "Profiles":
        return Profiles(self.sums + other.sums)

    def add(
        self, users: np.ndarray, label: np.ndarray, weight: np.ndarray, which: np.ndarray, contents: np.ndarray
    ) -> None:
        """Takes arrays of [rows], where `which` is each row's place among the `counted` contents, [n, size + 1]."""
        slots, slot = np.unique(2 * users.astype(np.int64) + (label == 0), return_inverse=True)
        shown = scipy.sparse.csr_array((weight * (users > 0), (slot, which)), (len(slots), len(contents)))
        self.sums.reshape(-1, contents.shape[1])[slots] += shown @ contents
