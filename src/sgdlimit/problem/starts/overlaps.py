"""Given overlaps, their checks and their factor."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sgdlimit import checks
from sgdlimit.problem.state import DIVERGED, Array, Arrays

_MOST_TEACHERS = 2**14
_LARGEST_IN_A_BAND = 1e200  # A small eigenvalue takes large weights.
# How far from symmetric and semidefinite, relative to its size, rounding takes a matrix that was
# computed in double precision, and in single precision.
_ROUNDING = 1e-12
_SINGLE_ROUNDING = 1e-6
_FLAT = 1e-13  # A row with less than this share of its square outside the others adds no direction.


def _symmetric(name: str, value: ArrayLike, largest: float = _LARGEST_IN_A_BAND) -> Array:
    matrix = checks.finite_array(name, value, 2)
    size = np.abs(matrix).max()
    if size >= largest:
        raise ValueError(f"{name} must have entries under {largest:g}")
    if np.array_equal(matrix, matrix.T):
        return matrix
    if matrix.shape != matrix.T.shape or np.abs(matrix - matrix.T).max() > _SINGLE_ROUNDING * size:
        raise ValueError(f"{name} must be square and symmetric")
    return checks.finite_array(name, (matrix + matrix.T) / 2, 2)


def _without_rounding(gram: Array) -> Array:
    """The matrix with 0 for each eigenvalue that single precision cannot tell from 0."""
    values, vectors = np.linalg.eigh(gram)
    kept = values > _SINGLE_ROUNDING * values[-1]
    return _symmetric("Ω", (vectors[:, kept] * values[kept]) @ vectors[:, kept].T)


def checked_gram(name: str, value: ArrayLike, largest_entry: float = DIVERGED) -> Array:
    """`value` as a symmetric, positive semidefinite matrix."""
    matrix = _symmetric(name, value, largest_entry)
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
        return _without_rounding(matrix)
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


def _omega(Q: ArrayLike, M: ArrayLike, P: ArrayLike | None, largest: float) -> Array:
    Q = _symmetric("Q", Q, largest)
    M = checks.finite_array("M", M, 2)
    checks.whole("the number of M's columns", M.shape[1], most=_MOST_TEACHERS)
    P = _symmetric("P", np.eye(M.shape[1]) if P is None else P, largest)
    if M.shape != (len(Q), len(P)):
        raise ValueError(f"M must have shape {(len(Q), len(P))} to fit Q and P, not {M.shape}")
    omega = np.block([[Q, M], [M.T, P]])
    del Q  # It may take a gigabyte.
    return checked_gram("Ω = [[Q, M], [Mᵀ, P]]", omega, largest)


def _refuse_several_states(Q: ArrayLike, M: ArrayLike, P: ArrayLike | None) -> None:
    for name, block in ("Q", Q), ("M", M):
        if extra := [x for x in ("seed", "time", "record") if x in getattr(block, "dims", ())]:
            raise ValueError(
                f"{name} has a {extra[0]} axis, and a start is one state; select one, as with "
                f".isel({extra[0]}=-1)"
            )
    if checks.axes(Q) > 2 and (checks.axes(Q), checks.axes(P)) != (3, 3):
        raise ValueError(
            f"Q has {checks.axes(Q)} axes. If they hold several seeds or times, select one; "
            "overlaps with a band axis need P, with that axis too"
        )


def _omega_of_each_band(Q: ArrayLike, M: ArrayLike, P: ArrayLike | None) -> Array:
    blocks = [checks.finite_array(name, x, 3) for name, x in zip("QMP", (Q, M, P), strict=True)]
    if len({len(block) for block in blocks}) > 1:
        raise ValueError("Q, M and P must have the same number of bands")
    return np.array([_omega(q, m, p, _LARGEST_IN_A_BAND) for q, m, p in zip(*blocks, strict=True)])


def checked_variables(a: ArrayLike | None, variables: Mapping[str, ArrayLike] | None) -> Arrays:
    """A start's, each as a vector."""
    given = {} if variables is None else variables
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise ValueError(f"variables must map names to values, not {checks.shown(variables)}")
    if a is not None and "a" in given:
        raise ValueError("a is given twice: as itself, and among the variables")
    given = {**given} if a is None else {**given, "a": a}
    return {name: checks.finite_array(name, given[name], 1) for name in sorted(given)}


def describe_variables(variables: Arrays) -> dict[str, Any]:
    """As the keywords of a start, in plain data."""
    others = {name: values.tolist() for name, values in variables.items()}
    found = {"a": others.pop("a")} if "a" in others else {}
    return found | ({"variables": others} if others else {})


@dataclass(frozen=True, eq=False, init=False)
class Overlaps:
    """A start from given overlaps. Ω = [[Q, M], [Mᵀ, P]] must be positive semidefinite.

    Overlaps that miss that by no more than single precision's rounding are moved to the nearest
    that are. With a spectrum, Q, M and P are the fields' covariances. Or they may all have a first
    axis for the bands, and are then those of each band's weights W_n: WₙᵀWₙ/d, and so on.

    Parameters
    ----------
    Q, M, P
        Those among the students, with the teachers, and among the teachers. By default P = I.
    a
        The student's second layer, by default all ones.
    variables
        First values for the variables of a model's own equations, by their names. They take the
        place of the lines such as `b(0)`.

    Examples
    --------
    >>> import sgdlimit as sl
    >>> start = sl.Overlaps(Q=[[1, 0], [0, 1]], M=[[0.3], [-0.1]])
    >>> start.P
    array([[1.]])
    """

    Q: Array
    M: Array
    P: Array
    variables: Arrays  # With any `a`.

    def __init__(
        self,
        Q: ArrayLike,
        M: ArrayLike,
        P: ArrayLike | None = None,
        a: ArrayLike | None = None,
        *,
        variables: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        _refuse_several_states(Q, M, P)
        has_bands = checks.axes(Q) == 3
        omega = _omega_of_each_band(Q, M, P) if has_bands else _omega(Q, M, P, DIVERGED)
        p = np.shape(Q)[-1] if np.ndim(Q) else 1
        given = checked_variables(a, variables)
        if a is not None and len(given["a"]) != p:
            raise ValueError(f"a must have a value for each of the {p} students")
        checks.set_frozen(
            self,
            Q=checks.finite_array("Q", omega[..., :p, :p], omega.ndim),
            M=checks.finite_array("M", omega[..., :p, p:], omega.ndim),
            P=checks.finite_array("P", omega[..., p:, p:], omega.ndim),
            variables=given,
        )

    @property
    def a(self) -> Array | None:
        """The second layer, if it was given."""
        return self.variables.get("a")

    @property
    def omega(self) -> Array:
        """The whole matrix, students first."""
        return np.block([[self.Q, self.M], [self.M.swapaxes(-1, -2), self.P]])

    @cached_property
    def _factor(self) -> Array:
        return triangular_factor(np.block([[self.P, self.M.T], [self.M, self.Q]]))


def factor(overlaps: Overlaps) -> Array:
    """The triangular factor of Ω. The teachers come first, since a step leaves their rows alone."""
    return overlaps._factor


def directions(overlaps: Overlaps) -> int:
    """The rank of Ω."""
    return int(factor(overlaps).any(axis=0).sum())


def from_omega(omega: Array, p: int, variables: Arrays | None = None) -> Overlaps:
    """From the whole matrix, or from one for each band."""
    return Overlaps(omega[..., :p, :p], omega[..., :p, p:], omega[..., p:, p:], variables=variables)


def has_bands(overlaps: Overlaps) -> bool:
    return overlaps.Q.ndim == 3


def without_rounding(overlaps: Overlaps) -> Overlaps:
    """Weights in single precision give overlaps whose rank seems higher than it is."""
    return from_omega(_without_rounding(overlaps.omega), len(overlaps.Q), overlaps.variables)
