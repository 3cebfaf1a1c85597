"""Given overlaps, their checks and their factor.

A start that is given by the weights themselves.
"""

import base64
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sgdlimit import checks
from sgdlimit.problem.starts import overlaps
from sgdlimit.problem.starts.gram_matrices import (
    MAX_BAND_ENTRY,
    as_gram,
    as_symmetric,
    drop_rounding_eigenvalues,
    triangular_factor,
)
from sgdlimit.problem.state import DIVERGENCE_LIMIT, Array, Arrays

_MOST_TEACHERS = 2**14


def _omega(Q: ArrayLike, M: ArrayLike, P: ArrayLike | None, largest: float) -> Array:
    Q = as_symmetric("Q", Q, largest)
    M = checks.finite_array("M", M, 2)
    checks.integer("the number of M's columns", M.shape[1], maximum=_MOST_TEACHERS)
    P = as_symmetric("P", np.eye(M.shape[1]) if P is None else P, largest)
    if M.shape != (len(Q), len(P)):
        raise ValueError(f"M must have shape {(len(Q), len(P))} to fit Q and P, not {M.shape}")
    omega = np.block([[Q, M], [M.T, P]])
    del Q  # It may take a gigabyte.
    return as_gram("Ω = [[Q, M], [Mᵀ, P]]", omega, largest)


def _refuse_several_states(Q: ArrayLike, M: ArrayLike, P: ArrayLike | None) -> None:
    for name, block in ("Q", Q), ("M", M):
        if extra := [x for x in ("seed", "time", "record") if x in getattr(block, "dims", ())]:
            raise ValueError(
                f"{name} has a {extra[0]} axis, and a start is one state; select one, as with "
                f".isel({extra[0]}=-1)"
            )
    if checks.axis_count(Q) > 2 and (checks.axis_count(Q), checks.axis_count(P)) != (3, 3):
        raise ValueError(
            f"Q has {checks.axis_count(Q)} axes. If they hold several seeds or times, select one; "
            "overlaps with a band axis need P, with that axis too"
        )


def _omega_of_each_band(Q: ArrayLike, M: ArrayLike, P: ArrayLike | None) -> Array:
    blocks = [checks.finite_array(name, x, 3) for name, x in zip("QMP", (Q, M, P), strict=True)]
    if len({len(block) for block in blocks}) > 1:
        raise ValueError("Q, M and P must have the same number of bands")
    return np.array([_omega(q, m, p, MAX_BAND_ENTRY) for q, m, p in zip(*blocks, strict=True)])


def checked_variables(a: ArrayLike | None, variables: Mapping[str, ArrayLike] | None) -> Arrays:
    """A start's, each as a vector."""
    given = {} if variables is None else variables
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise ValueError(f"variables must map names to values, not {checks.short_repr(variables)}")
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
        has_bands = checks.axis_count(Q) == 3
        omega = _omega_of_each_band(Q, M, P) if has_bands else _omega(Q, M, P, DIVERGENCE_LIMIT)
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
    return from_omega(
        drop_rounding_eigenvalues(overlaps.omega), len(overlaps.Q), overlaps.variables
    )


_MOST_UNITS = 2**14


def _columns(name: str, value: ArrayLike) -> Array:
    """A vector is one unit."""
    if checks.axis_count(value) == 1:
        return checks.finite_array(name, value, 1)[:, None]
    return checks.finite_array(name, value, 2)


@dataclasses.dataclass(frozen=True, eq=False, init=False)
class Weights(Overlaps):
    """A start from given weights. A field is λ = w·x/√d.

    The engine "weights" starts from the matrices themselves, and all else from their overlaps.

    Parameters
    ----------
    student, teacher
        Matrices of d × p and d × k. With a spectrum, their rows follow the bands in order.
    a, variables
        As in `Overlaps`.

    Examples
    --------
    >>> import sgdlimit as sl
    >>> sl.Weights(student=[[1], [0]], teacher=[[1], [1]]).M
    array([[0.5]])
    """

    student: Array = dataclasses.field(repr=False)
    teacher: Array = dataclasses.field(repr=False)

    def __init__(
        self,
        student: ArrayLike,
        teacher: ArrayLike,
        a: ArrayLike | None = None,
        *,
        variables: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        student, teacher = _columns("student", student), _columns("teacher", teacher)
        units = student.shape[1] + teacher.shape[1]
        if len(student) != len(teacher) or units > _MOST_UNITS:
            raise ValueError(
                f"student must be d × p and teacher d × k, with p+k at most {_MOST_UNITS:,}; they "
                f"have the shapes {student.shape} and {teacher.shape}, so try their transposes"
            )
        d = len(student)
        super().__init__(
            student.T @ student / d,
            student.T @ teacher / d,
            teacher.T @ teacher / d,
            a,
            variables=variables,
        )
        checks.set_frozen(self, student=student, teacher=teacher)


def weights_in_bands(start: Weights, sizes: Array) -> Weights:
    """The same weights, with the overlaps of each band of rows."""
    both = np.hstack([start.student, start.teacher])
    omegas = [rows.T @ rows / len(both) for rows in np.split(both, np.cumsum(sizes)[:-1])]
    of_bands = overlaps.from_omega(np.array(omegas), start.student.shape[1])
    banded = Weights(start.student, start.teacher, variables=start.variables)
    checks.set_frozen(banded, Q=of_bands.Q, M=of_bands.M, P=of_bands.P)
    return banded


def weight_rows(start: Weights, on_sphere: bool) -> Array:
    """w/√d for each unit, with the teachers first."""
    root = np.sqrt(len(start.student))
    lengths = np.linalg.norm(start.student, axis=0) if on_sphere else root
    return np.hstack([start.teacher / root, start.student / lengths]).T


def describe_weights(start: Weights) -> dict[str, Any]:
    """Each matrix is its little-endian doubles, row by row, in Base64."""
    description: dict[str, Any] = {"d": len(start.student)}
    for name, matrix in ("student", start.student), ("teacher", start.teacher):
        description[name] = base64.b64encode(matrix.astype("<f8").tobytes()).decode()
    return description | overlaps.describe_variables(start.variables)


def weights_from_description(description: dict[str, Any]) -> Weights:
    student, teacher = (
        np.frombuffer(base64.b64decode(description[name]), "<f8").reshape(description["d"], -1)
        for name in ("student", "teacher")
    )
    return Weights(student, teacher, description.get("a"), variables=description.get("variables"))
