"""Labels and states that leave SGD with no meaning, and states that rounding decides."""

import functools

import numpy as np

from sgdlimit import checks
from sgdlimit.problem import equations
from sgdlimit.problem.activations import NAMES, AnyActivation
from sgdlimit.problem.activations.evaluation import values_and_slopes
from sgdlimit.problem.activations.shape import shape
from sgdlimit.problem.keys import Keys, teacher_activation
from sgdlimit.problem.overlaps import Overlaps
from sgdlimit.problem.state import Array, Arrays

_FURTHEST = 15  # Standard deviations of a field, up to which the theory needs σ.
# Two students are apart once their squared distance is this share of their squared length.
_SPLIT = 1e-9
_SAME = 1e-14
_MOST_TEACHERS = 2**14


def labels_at(model: Keys, fields: Array, zeta: Array) -> Array:
    """The noiseless labels, for the teachers' fields over (teacher, input)."""
    graph, sample = equations.graph_of(model), {"z": fields, "zeta": zeta[None]}
    (labels,) = graph.evaluate([graph.line("y0")], equations.inputs(model, {}) | sample)
    return np.broadcast_to(labels[0], zeta.shape)


@functools.lru_cache(maxsize=256)
def _check_label_values(model: Keys) -> None:
    """Try the label at fields of several sizes, half of which have every teacher's sign the
    same."""
    if model.target is None and model.loss != "logistic":
        return
    checks.whole("k, with a target or a loss for classes,", model.k, most=_MOST_TEACHERS)
    normals = np.random.RandomState(0).standard_normal((model.k + 1, 900))
    normals *= np.tile([0.3, 1, 3], 300)
    normals[:, ::2] = np.copysign(normals[:, ::2], normals[0, ::2])
    labels = labels_at(model, normals[1:], normals[0])
    if not np.isfinite(labels).all():
        raise ValueError("the target has no finite value at some fields, which can be any numbers")
    if model.loss != "logistic":
        return
    needs = f"the loss {model.loss!r} needs labels in [0, 1]"
    if model.noise:
        raise ValueError(
            f"{needs}, and noise takes them outside; set noise to 0, and put zeta in the target, "
            "as in step(z1 + 0.3*zeta)"
        )
    worst = labels[np.abs(labels - 0.5).argmax()]
    if not -1e-9 <= worst <= 1 + 1e-9:
        raise ValueError(f"{needs}, but one is {worst:.3g}; give a target such as step(z1)")


def check_label(model: Keys) -> None:
    """A user's own teacher is left to `check_start`, since making a model runs no user's code."""
    if model.target is not None:
        if others := [x for x in ("teacher_activation", "teacher_second") if getattr(model, x)]:
            given = " and ".join(["target", *others])
            raise ValueError(f"{given} belong to two targets, and a model has one")
        needed = max(equations.graph_of(model).named_teachers.values(), default=0) + 1
        if needed > model.k:
            raise ValueError(f"the target {model.target} has z{needed}, but k = {model.k}")
    if isinstance(teacher_activation(model), str):
        _check_label_values(model)


def _check_finite(activation: AnyActivation, variance: float) -> None:
    x = np.sqrt(abs(variance)) * np.linspace(-_FURTHEST, _FURTHEST, 200)
    finite = np.isfinite(values_and_slopes(activation, x)).all(axis=0)
    if not finite.all():
        raise ValueError(
            f"the activation {activation} or its slope is not finite at x = "
            f"{min(x[~finite], key=abs):.4g}, which the theory needs at an overlap of "
            f"{variance:.4g}; write it in a form that cannot overflow"
        )


def check_norms(model: Keys, omega: Array) -> None:
    """Refuse overlaps at which σ overflows. No named one does."""
    students, teachers = np.split(omega.diagonal(), [len(omega) - model.k])
    for activation, variances in (
        (model.activation, students),
        (teacher_activation(model), teachers),
    ):
        if activation not in NAMES:
            _check_finite(activation, variances.max())


def check_start(model: Keys, start: Overlaps) -> None:
    _check_label_values(model)
    check_norms(model, start.omega)
    if start.Q.diagonal().min() <= 0:
        sigma = shape(model.activation)
        if 0 in sigma.jumps or 0 in sigma.slope_jumps:
            raise ValueError(
                f"a student starts with no weights, where {model.activation} has no slope, so "
                "rounding would decide whether it learns; start it at a small Q above 0"
            )


def _relative_distances(Q: Array) -> Array:
    own = np.diagonal(Q, axis1=-2, axis2=-1)
    lengths = own[..., :, None] + own[..., None, :]
    return np.asarray((lengths - 2 * Q) / np.where(lengths > 0, lengths, 1))


def identical_students(Q: Array, variables: Arrays) -> Array:
    """Which pairs of different students are identical. SGD keeps them so, but rounding may not."""
    same = (_relative_distances(Q) <= _SAME) & ~np.eye(len(Q), dtype=bool)
    for values in variables.values():
        same &= values[:, None] == values
    return np.asarray(same)


def are_apart(Q: Array, pairs: Array) -> bool:
    """Whether any of these pairs is apart, in any of the matrices along the leading axes."""
    with np.errstate(invalid="ignore"):  # A run that has diverged is infinite.
        return bool((_relative_distances(Q)[..., pairs] > _SPLIT).any())
