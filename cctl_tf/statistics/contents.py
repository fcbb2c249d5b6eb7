"""An item's *content*: a unit vector that stands for its text, vector, tags or category.

A *basis* turns a column's cells into contents. For words, tags and categories it has a vector for each, and the
content is their sum. For vectors it is a projection.
"""

import numpy as np
import scipy.sparse

from cctl_tf.statistics import svd

_MOST_VECTORS = 50_000  # Enough to tell their principal axes


def word_basis(texts: np.ndarray, words: int, size: int) -> np.ndarray:
    """From distinct texts' word indexes, [n, width], to a vector for each word, [words, size].

    It is latent semantic analysis: an SVD of the texts' TF-IDF rows, with `idf = ln((1 + n) / (1 + df)) + 1`.
    """
    counts = _word_counts(texts, words, rows=max(len(texts), 1)).tocsc()
    document_frequency = np.diff(counts.indptr)
    # A word of one text alone links it to no other, so it is left out unless the others are too few.
    least_frequency = 2 if np.count_nonzero(document_frequency > 1) > size else 1
    kept = np.flatnonzero(document_frequency >= least_frequency)
    basis = np.zeros((words, size), np.float32)
    if len(kept):
        idf = (np.log((1 + len(texts)) / (1 + document_frequency[kept])) + 1).astype(np.float32)
        tf_idf = (counts[:, kept] * idf).tocsr()
        lengths = np.sqrt((tf_idf**2).sum(axis=1) + 1e-9)
        directions = svd.leading_directions((tf_idf / lengths[:, None]).tocsr(), size)
        basis[kept, : directions.shape[1]] = directions * idf[:, None]
    return basis


def dense_basis(vectors: np.ndarray, size: int) -> np.ndarray:
    """From distinct vectors, [n, width], to [width + 1, size]: their principal axes, and their mean on those axes."""
    given = vectors[vectors.any(axis=1)][:_MOST_VECTORS].astype(np.float32)
    basis = np.zeros((vectors.shape[1] + 1, size), np.float32)
    if len(given):
        directions = svd.leading_directions(given - given.mean(axis=0), size)
        basis[:-1, : directions.shape[1]] = directions
        basis[-1] = given.mean(axis=0) @ basis[:-1]
    return basis


def category_basis(categories: int, size: int, seed: int) -> np.ndarray:
    """A code for each category, [categories, size]: one-hot where there is room, and else random. The first is 0."""
    if categories <= size + 1:
        return np.eye(categories, size, k=-1, dtype=np.float32)
    basis = np.random.default_rng([seed, categories]).standard_normal((categories, size), np.float32) / np.sqrt(size)
    basis[0] = 0
    return basis.astype(np.float32)


def contents(cells: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """From a column's cells, [rows, width], to unit vectors, [rows, size]. A missing value gives zeros."""
    if np.issubdtype(cells.dtype, np.floating):
        is_given = cells.any(axis=1, keepdims=True).astype(np.float32)
        vectors = np.concatenate([cells, -is_given], axis=1) @ basis  # The last term takes the mean off.
    else:
        vectors = _word_counts(cells, len(basis), len(cells)).tocsr() @ basis
    return vectors / np.sqrt(np.maximum(np.einsum("ij,ij->i", vectors, vectors), 1e-12))[:, None]


def _word_counts(texts: np.ndarray, words: int, rows: int) -> scipy.sparse.coo_array:
    text, cell = np.nonzero((texts > 0) & (texts < words))
    return scipy.sparse.coo_array((np.ones(len(text), np.float32), (text, texts[text, cell])), (rows, words))
