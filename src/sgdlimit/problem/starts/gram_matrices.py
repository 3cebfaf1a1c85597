"""Checking and factoring Gram matrices, such as the matrix Ω of a start's overlaps.

A *Gram matrix* holds the inner products of some vectors, so it is symmetric and positive
semidefinite. A *factor* L with LLᵀ equal to it has such vectors as its rows, and is what an engine
starts from. These matrices are often singular, as when a student lies in the teachers' span, and a
user's may have been computed in single precision. The functions here allow for both.
"""

import contextlib

import numpy as np
from numpy.typing import ArrayLike

from sgdlimit import checks
from sgdlimit.problem.state import DIVERGENCE_LIMIT, Array

# The limit on the inner products over coordinates where the inputs have one variance (a *band*). It
# is so high since a tiny variance takes large weights.
MAX_BAND_ENTRY = 1e200
# How far from symmetric and semidefinite, relative to its size, rounding takes a matrix that was
# computed in double precision, and in single precision.
_DOUBLE_TOLERANCE = 1e-12
_SINGLE_TOLERANCE = 1e-6
# Below this share of the longest vector's length, a vector's square would keep under ten digits.
_SHORT_LENGTH = 1e-3
# In `pivoted_factor`, the least share of a vector's square that counts as a new direction.
_PIVOT_TOLERANCE = 1e-13


def as_symmetric(name: str, value: ArrayLike, max_entry: float = MAX_BAND_ENTRY) -> Array:
    """Return a matrix made exactly symmetric, or refuse one that is not so up to rounding."""
    matrix = checks.finite_array(name, value, ndim=2)
    size = np.abs(matrix).max()
    if size >= max_entry:
        raise ValueError(f"{name} must have entries under {max_entry:g}")
    if np.array_equal(matrix, matrix.T):
        return matrix
    if matrix.shape != matrix.T.shape or np.abs(matrix - matrix.T).max() > _SINGLE_TOLERANCE * size:
        raise ValueError(f"{name} must be square and symmetric")
    return checks.finite_array(name, (matrix + matrix.T) / 2, ndim=2)


def drop_rounding_eigenvalues(gram: Array) -> Array:
    """Return the matrix with 0 for each eigenvalue that single precision cannot tell from 0."""
    values, vectors = np.linalg.eigh(gram)
    kept = values > _SINGLE_TOLERANCE * values[-1]
    return as_symmetric("Ω", (vectors[:, kept] * values[kept]) @ vectors[:, kept].T)


def as_gram(name: str, value: ArrayLike, max_entry: float = DIVERGENCE_LIMIT) -> Array:
    """Return the value as a symmetric, positive semidefinite matrix, or refuse it. If single
    precision's rounding explains a negative eigenvalue, all that are so tiny are set to 0."""
    matrix = as_symmetric(name, value, max_entry)
    slack = _DOUBLE_TOLERANCE * np.abs(matrix).max() * len(matrix)
    with contextlib.suppress(np.linalg.LinAlgError):  # Cholesky is far quicker than eigenvalues.
        shifted = np.array(matrix)
        np.fill_diagonal(shifted, matrix.diagonal() + slack)
        np.linalg.cholesky(shifted)
        return matrix
    eigenvalues = np.linalg.eigvalsh(matrix)
    smallest, largest = eigenvalues[0], eigenvalues[-1]
    if smallest >= -slack:
        return matrix
    if smallest >= -_SINGLE_TOLERANCE * largest:
        return drop_rounding_eigenvalues(matrix)
    raise ValueError(
        f"{name} is not positive semidefinite (it has the eigenvalue {smallest:.3g}), "
        "so no weights have these overlaps"
    )


def triangular_factor(gram: Array, max_columns: int | None = None) -> Array:
    """Return a square, lower triangular L with LLᵀ = `gram`, and only as many non-zero columns as
    its rank. With `max_columns`, only so many of the largest eigenvalues are kept.

    Cholesky's algorithm is unstable on singular matrices, so this orthonormalises the rows of a
    square root instead, by Gram-Schmidt. A row that adds no new direction gets a zero column.
    """
    lengths = np.sqrt(gram.diagonal().clip(0))
    is_short = (lengths > 0) & (lengths < _SHORT_LENGTH * lengths.max(initial=0))
    if is_short.any():
        # The long vectors' rounding would swamp the short ones, so those are lengthened first. That
        # is not done for short vectors which are themselves only rounding, and so do not fit.
        scales = np.where(is_short, lengths / lengths.max(), 1)
        balanced = gram / scales / scales[:, None]
        is_gram = np.linalg.eigvalsh(balanced)[0] >= -_DOUBLE_TOLERANCE * lengths.max() ** 2
        if is_gram and (max_columns is None or rank(balanced) <= max_columns):
            return np.asarray(scales[:, None] * triangular_factor(balanced))
    values, vectors = np.linalg.eigh(gram)
    # Rounding moves an eigenvalue by about n·ε times the largest. The 4 is a margin on that.
    kept = values > 4 * len(gram) * np.finfo(float).eps * values[-1]
    if max_columns is not None:
        kept[:-max_columns] = False
    rows = vectors[:, kept] * np.sqrt(values[kept])
    basis = np.zeros_like(rows)
    for i, row in enumerate(rows):
        rest = row - basis[:i] @ row @ basis[:i]
        rest -= basis[:i] @ rest @ basis[:i]  # A second pass removes the first one's rounding.
        length = np.linalg.norm(rest)
        if length > _DOUBLE_TOLERANCE * np.linalg.norm(row):
            basis[i] = rest / length
    return np.asarray(np.tril(rows @ basis.T))


def pivoted_factor(gram: Array, max_columns: int) -> Array:
    """Return an L with LLᵀ = `gram` and as many columns as its rank, or its first `max_columns`.

    This is LAPACK's Cholesky with pivoting, which reads only the lower triangle. It is far quicker
    than `triangular_factor`, but L is not triangular. The matrix is first scaled to a unit
    diagonal, so that each row is accurate relative to its own length.
    """
    from scipy.linalg.lapack import dpstrf

    lengths = np.sqrt(gram.diagonal().clip(0))
    inverses = np.divide(1, lengths, out=np.zeros_like(lengths), where=lengths > 0)
    packed, order, pivot_count, _ = dpstrf(
        gram * np.outer(inverses, inverses), tol=_PIVOT_TOLERANCE, lower=True
    )
    rows = np.empty((len(gram), min(pivot_count, max_columns)))
    rows[order - 1] = np.tril(packed[:, : rows.shape[1]])  # LAPACK counts from 1.
    return np.asarray(rows * lengths[:, None])


def rank(gram: Array) -> int:
    return int(triangular_factor(gram).any(axis=0).sum())


def rank_in_single_precision(gram: Array) -> int:
    values = np.linalg.eigvalsh(gram)
    return int((values > _SINGLE_TOLERANCE * values[-1]).sum())
