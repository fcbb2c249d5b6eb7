"""A randomised truncated SVD, by subspace iteration (Halko, Martinsson and Tropp, 2011).

SciPy's `svds` iterates until it converges, which takes many times as long on the flat spectra of click logs. Here a
subspace that is near the leading one does as well.
"""

from typing import TypeAlias

import numpy as np
import scipy.sparse

Matrix: TypeAlias = scipy.sparse.csr_array | np.ndarray

_LEAST_EIGENVALUE = 1e-7  # Of the largest. Below that, float32 holds only rounding errors.
_OVERSAMPLING = 16  # Extra directions, which make the leading ones converge in few iterations
_ITERATIONS = 3


def _principal_axes(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The squared singular values of [n, k], largest first, and its right singular vectors, [k, rank]."""
    eigenvalues, eigenvectors = np.linalg.eigh((columns.T @ columns).astype(float))
    is_real = eigenvalues > _LEAST_EIGENVALUE * max(eigenvalues[-1], 1e-9)
    return eigenvalues[is_real][::-1].astype(np.float32), eigenvectors[:, is_real][:, ::-1].astype(np.float32)


def orthonormal(columns: np.ndarray) -> np.ndarray:
    """An orthonormal basis of the columns of [n, k], as [n, rank]. For tall arrays it is far faster than a QR."""
    eigenvalues, eigenvectors = _principal_axes(columns)
    return columns @ (eigenvectors / np.sqrt(eigenvalues))


def leading_subspace(matrix: Matrix, rank: int, iterations: int) -> np.ndarray:
    """An orthonormal basis, [columns, at most rank], of about the leading right singular vectors of [rows, columns]."""
    basis = np.random.default_rng(0).standard_normal((matrix.shape[1], rank), np.float32)
    for _ in range(iterations):
        basis = matrix.T @ (matrix @ basis)
        if not basis.any():
            break
        basis = orthonormal(basis)
    return basis


def leading_directions(matrix: Matrix, count: int) -> np.ndarray:
    """The first `count` right singular vectors of [rows, columns] in order, as [columns, at most count]."""
    basis = leading_subspace(matrix, min(count + _OVERSAMPLING, *matrix.shape), _ITERATIONS)
    if not basis.any():
        return basis[:, :count]
    _, rotation = _principal_axes(matrix @ basis)
    return basis @ rotation[:, :count]
