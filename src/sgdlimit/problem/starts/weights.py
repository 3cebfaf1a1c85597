"""A start that is given by the weights themselves."""

import base64
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sgdlimit import checks
from sgdlimit.problem.starts import overlaps
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.problem.state import Array

_MOST_UNITS = 2**14


def _columns(name: str, value: ArrayLike) -> Array:
    """A vector is one unit."""
    if checks.axes(value) == 1:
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


def in_bands(start: Weights, sizes: Array) -> Weights:
    """The same weights, with the overlaps of each band of rows."""
    both = np.hstack([start.student, start.teacher])
    omegas = [rows.T @ rows / len(both) for rows in np.split(both, np.cumsum(sizes)[:-1])]
    of_bands = overlaps.from_omega(np.array(omegas), start.student.shape[1])
    banded = Weights(start.student, start.teacher, variables=start.variables)
    checks.set_frozen(banded, Q=of_bands.Q, M=of_bands.M, P=of_bands.P)
    return banded


def rows(start: Weights, on_sphere: bool) -> Array:
    """w/√d for each unit, with the teachers first."""
    root = np.sqrt(len(start.student))
    lengths = np.linalg.norm(start.student, axis=0) if on_sphere else root
    return np.hstack([start.teacher / root, start.student / lengths]).T


def describe(start: Weights) -> dict[str, Any]:
    """Each matrix is its little-endian doubles, row by row, in Base64."""
    description: dict[str, Any] = {"d": len(start.student)}
    for name, matrix in ("student", start.student), ("teacher", start.teacher):
        description[name] = base64.b64encode(matrix.astype("<f8").tobytes()).decode()
    return description | overlaps.describe_variables(start.variables)


def from_description(description: dict[str, Any]) -> Weights:
    student, teacher = (
        np.frombuffer(base64.b64decode(description[name]), "<f8").reshape(description["d"], -1)
        for name in ("student", "teacher")
    )
    return Weights(student, teacher, description.get("a"), variables=description.get("variables"))
