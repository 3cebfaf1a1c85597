"""Labels and states that leave SGD with no meaning, and states that rounding decides."""

import functools

import numpy as np

from sgdlimit import checks
from sgdlimit.problem import algorithm, numbers, schedules
from sgdlimit.problem.activations import NAMES, AnyActivation
from sgdlimit.problem.model import Model
from sgdlimit.problem.overlaps import Overlaps
from sgdlimit.problem.state import Array

_FURTHEST = 15  # Standard deviations of a field, up to which the theory needs σ.
_SPLIT = 1e-9  # Of a squared distance between two students, over their squared length.
_SAME = 1e-14
_MOST_TEACHERS = 2**14


def labels_at(model: Model, fields: Array, zeta: Array) -> Array:
    """The noiseless labels, for the teachers' fields over (teacher, input)."""
    of, values = algorithm.of(model), fields
    if of.teacher != "linear":
        from sgdlimit.problem.activations._arrays import values_and_slopes

        values, _ = values_and_slopes(of.teacher, fields)
    table, constants = algorithm.target_table(model), numbers.for_theory(model)
    return np.asarray(of.label(in_kernels=False)(values, zeta, model.k, table, constants))


@functools.lru_cache(maxsize=256)
def _check_labels(model: Model) -> None:
    """At trial fields of several sizes, half of which have every teacher's sign the same."""
    of = algorithm.of(model)
    if of.formula is None and of.loss.labels is None:
        return
    checks.whole("k, with a target or a loss for classes,", model.k, most=_MOST_TEACHERS)
    normals = np.random.RandomState(0).standard_normal((model.k + 1, 900))
    normals *= np.tile([0.3, 1, 3], 300)
    normals[:, ::2] = np.copysign(normals[:, ::2], normals[0, ::2])
    labels = labels_at(model, normals[1:], normals[0])
    if not np.isfinite(labels).all():
        raise ValueError("the target has no finite value at some fields, which can be any numbers")
    if of.loss.labels is None:
        return
    least, most = of.loss.labels
    needs = f"the loss {model.loss!r} needs labels in [{least:g}, {most:g}]"
    if model.noise:
        raise ValueError(
            f"{needs}, and noise takes them outside; set noise to 0, and put zeta in the target, "
            "as in step(z1 + 0.3*zeta)"
        )
    worst = labels[np.abs(labels - (least + most) / 2).argmax()]
    if not least - 1e-9 <= worst <= most + 1e-9:
        raise ValueError(f"{needs}, but one is {worst:.3g}; give a target such as step(z1)")


def check_model(model: Model) -> None:
    """A user's own teacher is left to `check_start`, since making a model runs no user's code."""
    schedules.factors(model, np.zeros(1))
    if isinstance(algorithm.of(model).teacher, str):
        _check_labels(model)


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
    _check_labels(model)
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
    with np.errstate(invalid="ignore"):  # A run that has diverged is infinite.
        return bool((_relative_distances(Q)[..., pairs] > _SPLIT).any())
