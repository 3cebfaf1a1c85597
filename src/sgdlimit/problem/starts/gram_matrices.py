"""Checks and factors of Gram matrices."""

import contextlib

import numpy as np
from numpy.typing import ArrayLike

from sgdlimit import checks
from sgdlimit.problem.state import DIVERGENCE_LIMIT, Array

MAX_BAND_ENTRY = 1e200  # A small eigenvalue takes large weights.
# How far from symmetric and semidefinite, relative to its size, rounding takes a matrix that was
# computed in double precision, and in single precision.
_ROUNDING = 1e-12
_SINGLE_ROUNDING = 1e-6
_FLAT = 1e-13  # A row with less than this share of its square outside the others adds no direction.


def as_symmetric(name: str, value: ArrayLike, largest: float = MAX_BAND_ENTRY) -> Array:
    matrix = checks.finite_array(name, value, 2)
    size = np.abs(matrix).max()
    if size >= largest:
        raise ValueError(f"{name} must have entries under {largest:g}")
    if np.array_equal(matrix, matrix.T):
        return matrix
    if matrix.shape != matrix.T.shape or np.abs(matrix - matrix.T).max() > _SINGLE_ROUNDING * size:
        raise ValueError(f"{name} must be square and symmetric")
    return checks.finite_array(name, (matrix + matrix.T) / 2, 2)


def drop_rounding_eigenvalues(gram: Array) -> Array:
    """The matrix with 0 for each eigenvalue that single precision cannot tell from 0."""
    values, vectors = np.linalg.eigh(gram)
    kept = values > _SINGLE_ROUNDING * values[-1]
    return as_symmetric("Ω", (vectors[:, kept] * values[kept]) @ vectors[:, kept].T)


def as_gram(name: str, value: ArrayLike, largest_entry: float = DIVERGENCE_LIMIT) -> Array:
    """`value` as a symmetric, positive semidefinite matrix."""
    matrix = as_symmetric(name, value, largest_entry)
    slack = _ROUNDING * np.abs(matrix).max() * len(matrix)
    with contextlib.suppress(np.linalg.LinAlgError):  # This is far quicker than the eigenvalues.
        shifted = np.array(matrix)
        np.fill_diagonal(shifted, matrix.diagonal() + slack)
        np.linalg.cholesky(shifted)
        return matrix
    eigenvalues = np.linalg.eigvalsh(matrix)
    least, largest = eigenvalues[0], eigenvalues[-1]
    if least >= -slack:
        return matrix
    if least >= -_SINGLE_ROUNDING * largest:
        return drop_rounding_eigenvalues(matrix)
    raise ValueError(
        f"{name} is not positive semidefinite (it has the eigenvalue {least:.3g}), "
        "so no weights have these overlaps"
    )


def triangular_factor(gram: Array, most_columns: int | None = None) -> Array:
    """A lower triangular L with LLᵀ = `gram`, and only as many non-zero columns as its rank.

    Cholesky's algorithm is unstable on singular matrices, so this orthonormalises the rows of a
    square root instead. A row that adds no new direction gets a zero column.
    """
    values, vectors = np.linalg.eigh(gram)
    kept = values > 4 * len(gram) * np.finfo(float).eps * values[-1]
    if most_columns is not None:
        kept[:-most_columns] = False
    rows = vectors[:, kept] * np.sqrt(values[kept])
    frame = np.zeros_like(rows)
    for i, row in enumerate(rows):
        rest = row - frame[:i] @ row @ frame[:i]
        rest -= frame[:i] @ rest @ frame[:i]
        length = np.linalg.norm(rest)
        if length > _ROUNDING * np.linalg.norm(row):
            frame[i] = rest / length
    return np.asarray(np.tril(rows @ frame.T))


def pivoted_factor(gram: Array, most_columns: int) -> Array:
    """An L with LLᵀ = `gram` and as many columns as its rank, from its lower triangle alone.

    It is far quicker than `triangular_factor`. Each row is accurate beside its own length.
    """
    from scipy.linalg.lapack import dpstrf

    lengths = np.sqrt(gram.diagonal().clip(0))
    inverses = np.divide(1, lengths, out=np.zeros_like(lengths), where=lengths > 0)
    packed, order, found, _ = dpstrf(gram * np.outer(inverses, inverses), tol=_FLAT, lower=True)
    rows = np.empty((len(gram), min(found, most_columns)))
    rows[order - 1] = np.tril(packed[:, : rows.shape[1]])
    return np.asarray(rows * lengths[:, None])


def rank(gram: Array) -> int:
    return int(triangular_factor(gram).any(axis=0).sum())


def rank_in_single_precision(gram: Array) -> int:
    values = np.linalg.eigvalsh(gram)
    return int((values > _SINGLE_ROUNDING * values[-1]).sum())
