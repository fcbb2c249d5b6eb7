"""A randomised truncated SVD, by subspace iteration (Halko, Martinsson and Tropp, 2011).

SciPy's `svds` iterates until it converges, which is slow on the flat spectra of click logs. Here a subspace that is
near the leading one does as well.

`scipy.linalg` is avoided: its BLAS has other threads than NumPy's, and a loop over both takes three times as long.
"""

from typing import TypeAlias

import numpy as np
import scipy.sparse

Matrix: TypeAlias = scipy.sparse.csr_array | np.ndarray

_LEAST_EIGENVALUE = 1e-6  # Of the largest. Below that, float32 holds little but rounding errors.
_OVERSAMPLING = 16  # Extra directions, which make the leading ones converge in few iterations
_ITERATIONS = 3
_FLAT_ITERATIONS = 6  # Close singular values part slowly. With 3, factors of sparse purchases lost 0.008 of AUC.


def orthonormal(columns: np.ndarray) -> np.ndarray:
    """An orthonormal basis of the columns of [n, k], with columns near 0 beyond their rank. It is faster than a QR."""
    eigenvalues, eigenvectors = np.linalg.eigh((columns.T @ columns).astype(float))
    lengths = np.sqrt(np.maximum(eigenvalues, max(_LEAST_EIGENVALUE * eigenvalues[-1], 1e-30)))
    return columns @ (eigenvectors / lengths).astype(np.float32)


def leading_subspaces(matrix: Matrix, rank: int, iterations: int) -> tuple[np.ndarray, np.ndarray]:
    """About the leading left and right singular vectors of [rows, columns], as [rows, rank] and [columns, rank].

    Each is scaled by the singular values, and mixed by some rotation.
    """
    right = np.random.default_rng(0).standard_normal((matrix.shape[1], rank), np.float32)
    for _ in range(iterations):
        left = matrix @ orthonormal(right)
        right = matrix.T @ orthonormal(left)
    return left, right


def _principal_axes(projected: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The first `count` right singular vectors of a tall [n, k], as [k, at most count], and their singular values."""
    eigenvalues, rotation = np.linalg.eigh((projected.T @ projected).astype(float))
    leading = np.flatnonzero(eigenvalues > _LEAST_EIGENVALUE * max(eigenvalues[-1], 1e-9))[::-1][:count]
    return rotation[:, leading].astype(np.float32), np.sqrt(eigenvalues[leading]).astype(np.float32)


def leading_directions(matrix: Matrix, count: int) -> np.ndarray:
    """The first `count` right singular vectors of [rows, columns] in order, as [columns, at most count]."""
    _, right = leading_subspaces(matrix, min(count + _OVERSAMPLING, *matrix.shape), _ITERATIONS)
    basis = orthonormal(right)
    return basis @ _principal_axes(matrix @ basis, count)[0]


def of_flat_spectrum(matrix: Matrix, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The SVD `matrix ≈ left · diag(values) · rightᵀ`, with at most `count` values in falling order.

    Only the shorter side is made orthonormal in each iteration, which saves most of the time. It loses the directions
    whose singular values are under a thirtieth of the first, so it suits a normalised graph and little else.
    """
    if matrix.shape[0] < matrix.shape[1]:
        right, values, left = of_flat_spectrum(matrix.T, count)
        return left, values, right
    shape = matrix.shape[1], min(count + _OVERSAMPLING, matrix.shape[1])
    basis = np.random.default_rng(0).standard_normal(shape, np.float32)
    for _ in range(_FLAT_ITERATIONS):
        basis = orthonormal(matrix.T @ (matrix @ basis))
    projected = matrix @ basis
    rotation, values = _principal_axes(projected, count)
    return projected @ (rotation / values), values, basis @ rotation
