"""Given overlaps, their checks and their factor."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from sgdlimit import checks
from sgdlimit.problem.state import DIVERGED, Array

_MOST_TEACHERS = 2**14
# How far from symmetric and semidefinite, relative to its size, rounding takes a matrix that was
# computed in double precision, and in single precision.
_ROUNDING = 1e-12
_SINGLE_ROUNDING = 1e-6


def _symmetric(name: str, value: ArrayLike) -> Array:
    matrix = checks.finite_array(name, value, 2)
    size = np.abs(matrix).max()
    if size >= DIVERGED:
        raise ValueError(f"{name} must have entries under {DIVERGED:g}")
    if matrix.shape != matrix.T.shape or np.abs(matrix - matrix.T).max() > _SINGLE_ROUNDING * size:
        raise ValueError(f"{name} must be square and symmetric")
    return checks.finite_array(name, (matrix + matrix.T) / 2, 2)


def _without_rounding(gram: Array) -> Array:
    """The matrix with 0 for each eigenvalue that single precision cannot tell from 0."""
    values, vectors = np.linalg.eigh(gram)
    kept = values > _SINGLE_ROUNDING * values[-1]
    return _symmetric("Ω", (vectors[:, kept] * values[kept]) @ vectors[:, kept].T)


def checked_gram(name: str, value: ArrayLike) -> Array:
    """`value` as a symmetric, positive semidefinite matrix."""
    matrix = _symmetric(name, value)
    eigenvalues = np.linalg.eigvalsh(matrix)
    least, largest = eigenvalues[0], eigenvalues[-1]
    if least >= -_ROUNDING * np.abs(matrix).max() * len(matrix):
        return matrix
    if least >= -_SINGLE_ROUNDING * largest:
        return _without_rounding(matrix)
    raise ValueError(
        f"{name} is not positive semidefinite (it has the eigenvalue {least:.3g}), "
        "so no weights have these overlaps"
    )


def triangular_factor(gram: Array) -> Array:
    """A lower triangular L with LLᵀ = `gram`, and only as many non-zero columns as its rank.

    Cholesky's algorithm is unstable on singular matrices, so this orthonormalises the rows of a
    square root instead. A row that adds no new direction gets a zero column.
    """
    values, vectors = np.linalg.eigh(gram)
    kept = values > 4 * len(gram) * np.finfo(float).eps * values[-1]
    rows = vectors[:, kept] * np.sqrt(values[kept])
    frame = np.zeros_like(rows)
    for i, row in enumerate(rows):
        rest = row - frame[:i] @ row @ frame[:i]
        rest -= frame[:i] @ rest @ frame[:i]
        length = np.linalg.norm(rest)
        if length > _ROUNDING * np.linalg.norm(row):
            frame[i] = rest / length
    return np.asarray(np.tril(rows @ frame.T))


def rank(gram: Array) -> int:
    return int(triangular_factor(gram).any(axis=0).sum())


@dataclass(frozen=True, eq=False, init=False)
class Overlaps:
    """Ω = [[Q, M], [Mᵀ, P]], which must be positive semidefinite. `P` defaults to the identity.

    `a` is the student's second layer, by default all ones. Overlaps that miss being semidefinite
    by no more than single precision's rounding are moved to the nearest that are.
    """

    Q: Array
    M: Array
    P: Array
    a: Array | None

    def __init__(
        self, Q: ArrayLike, M: ArrayLike, P: ArrayLike | None = None, a: ArrayLike | None = None
    ) -> None:
        Q = _symmetric("Q", Q)
        M = checks.finite_array("M", M, 2)
        checks.whole("the number of M's columns", M.shape[1], most=_MOST_TEACHERS)
        P = _symmetric("P", np.eye(M.shape[1]) if P is None else P)
        p = len(Q)
        if M.shape != (p, len(P)):
            raise ValueError(f"M must have shape {(p, len(P))} to fit Q and P, not {M.shape}")
        layer = None if a is None else checks.finite_array("a", a, 1)
        if layer is not None and len(layer) != p:
            raise ValueError(f"a must have a value for each of the {p} students")
        omega = checked_gram("Ω = [[Q, M], [Mᵀ, P]]", np.block([[Q, M], [M.T, P]]))
        checks.set_frozen(
            self,
            Q=checks.finite_array("Q", omega[:p, :p], 2),
            M=checks.finite_array("M", omega[:p, p:], 2),
            P=checks.finite_array("P", omega[p:, p:], 2),
            a=layer,
        )

    @property
    def omega(self) -> Array:
        """The whole matrix, students first."""
        return np.block([[self.Q, self.M], [self.M.T, self.P]])

    @cached_property
    def _factor(self) -> Array:
        return triangular_factor(np.block([[self.P, self.M.T], [self.M, self.Q]]))


def factor(overlaps: Overlaps) -> Array:
    """The triangular factor of Ω. The teachers come first, since a step leaves their rows alone."""
    return overlaps._factor


def directions(overlaps: Overlaps) -> int:
    """The rank of Ω."""
    return int(factor(overlaps).any(axis=0).sum())


def without_rounding(overlaps: Overlaps) -> Overlaps:
    """Weights in single precision give overlaps whose rank seems higher than it is."""
    omega, p = _without_rounding(overlaps.omega), len(overlaps.Q)
    return Overlaps(omega[:p, :p], omega[:p, p:], omega[p:, p:], overlaps.a)
