"""States at which an activation leaves SGD with no meaning, and ones that rounding decides."""

import numpy as np

from sgdlimit.problem import algorithm
from sgdlimit.problem.activations import NAMES, AnyActivation
from sgdlimit.problem.model import Model
from sgdlimit.problem.overlaps import Overlaps
from sgdlimit.problem.state import Array

_FURTHEST = 15  # Standard deviations of a field, up to which the theory needs σ.
_SPLIT = 1e-9  # Of a squared distance between two students, over their squared length.
_SAME = 1e-14


def _check_finite(activation: AnyActivation, variance: float) -> None:
    from sgdlimit.problem.activations._arrays import values_and_slopes

    x = np.sqrt(abs(variance)) * np.linspace(-_FURTHEST, _FURTHEST, 200)
    finite = np.isfinite(values_and_slopes(activation, x)).all(axis=0)
    if not finite.all():
        raise ValueError(
            f"the activation {activation} or its slope is not finite at x = "
            f"{min(x[~finite], key=abs):.4g}, which the theory needs at an overlap of "
            f"{variance:.4g}; write it in a form that cannot overflow"
        )


def check_norms(model: Model, omega: Array) -> None:
    """Refuse overlaps at which σ overflows. No named one does."""
    of = algorithm.of(model)
    students, teachers = np.split(omega.diagonal(), [len(omega) - model.k])
    for activation, variances in (of.student, students), (of.teacher, teachers):
        if activation not in NAMES:
            _check_finite(activation, variances.max())


def check_start(model: Model, start: Overlaps) -> None:
    check_norms(model, start.omega)
    if start.Q.diagonal().min() <= 0:
        from sgdlimit.problem.activations._shape import shape

        of = shape(model.activation)
        if 0 in of.jumps or 0 in of.slope_jumps:
            raise ValueError(
                f"a student starts with no weights, where {model.activation} has no slope, so "
                "rounding would decide whether it learns; start it at a small Q above 0"
            )


def _relative_distances(Q: Array) -> Array:
    own = np.diagonal(Q, axis1=-2, axis2=-1)
    lengths = own[..., :, None] + own[..., None, :]
    return np.asarray((lengths - 2 * Q) / np.where(lengths > 0, lengths, 1))


def identical_students(Q: Array, a: Array | None) -> Array:
    """Which pairs of different students are identical. SGD keeps them so, but rounding may not."""
    same = (_relative_distances(Q) <= _SAME) & ~np.eye(len(Q), dtype=bool)
    return same if a is None else np.asarray(same & (a[:, None] == a))


def are_apart(Q: Array, pairs: Array) -> bool:
    """Whether any of these pairs is apart, in any of the matrices along the leading axes."""
    return bool((_relative_distances(Q)[..., pairs] > _SPLIT).any())
