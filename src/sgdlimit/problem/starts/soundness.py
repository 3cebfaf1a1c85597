"""Starts that leave SGD with no meaning, and states whose future rounding decides."""

import functools

import numpy as np

from sgdlimit.problem.activations import NAMES, AnyActivation
from sgdlimit.problem.activations.evaluation import values_and_slopes
from sgdlimit.problem.keys import Keys, teacher_activation
from sgdlimit.problem.language import equations, probes
from sgdlimit.problem.language.validation import check_label_values, check_line_values
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.problem.state import Array, Arrays

_FURTHEST = 15  # Standard deviations of a field, up to which the theory needs σ.
# Two students are apart once their squared distance is this share of their squared length.
_SPLIT = 1e-9
_SAME = 1e-14
_HAIR = 1e-100


def _check_finite(activation: AnyActivation, variance: float) -> None:
    x = np.sqrt(abs(variance)) * np.linspace(-_FURTHEST, _FURTHEST, 200)
    finite = np.isfinite(values_and_slopes(activation, x)).all(axis=0)
    if not finite.all():
        raise ValueError(
            f"the activation {activation} or its slope is not finite at x = "
            f"{min(x[~finite], key=abs):.4g}, which the theory needs at an overlap of "
            f"{variance:.4g}; write it in a form that cannot overflow"
        )


def check_activations_finite(model: Keys, omega: Array) -> None:
    """Refuse overlaps at which σ overflows. No named one does."""
    students, teachers = np.split(omega.diagonal(), [len(omega) - model.k])
    for activation, variances in (
        (model.activation, students),
        (teacher_activation(model), teachers),
    ):
        if activation not in NAMES:
            _check_finite(activation, variances.max())


def _is_at_a_jump(model: Keys, samples: Arrays) -> bool:
    """Return whether the step jumps when the fields that are 0 move by a hair."""
    graph, fields = equations.graph_of(model), samples["h"]
    nudges = _HAIR * np.random.default_rng(0).choice([-1, 1], fields.shape)
    nudged = samples | {"h": np.where(fields == 0, nudges, fields)}
    before, after = (graph.evaluate(graph.step, each) for each in (samples, nudged))
    is_same = functools.partial(np.allclose, rtol=1e-9, atol=1e-12, equal_nan=True)
    return not all(map(is_same, before, after))


def check_start(model: Keys, start: Overlaps) -> None:
    check_label_values(model)
    check_activations_finite(model, start.omega)
    has_no_weights = start.Q.diagonal().min() <= 0
    if not (has_no_weights or model.equations):
        return
    samples = probes.samples(
        model, {"Q": start.Q, "M": start.M} | start.variables, start.P.diagonal()
    )
    if model.equations:
        check_line_values(model, samples)
    if has_no_weights and _is_at_a_jump(model, samples):
        what = "a line" if model.equations else model.activation
        raise ValueError(
            f"a student starts with no weights, where {what} has no slope, so rounding would "
            "decide whether it learns; start it at a small Q above 0"
        )


def _relative_distances(Q: Array) -> Array:
    own = np.diagonal(Q, axis1=-2, axis2=-1)
    lengths = own[..., :, None] + own[..., None, :]
    return np.asarray((lengths - 2 * Q) / np.where(lengths > 0, lengths, 1))


def identical_students(Q: Array, variables: Arrays) -> Array:
    """Which pairs of different students are identical. SGD keeps them so, but rounding may not."""
    same = (_relative_distances(Q) <= _SAME) & ~np.eye(len(Q), dtype=bool)
    for values in variables.values():
        if values.shape == (len(Q),):
            same &= values[:, None] == values
    return np.asarray(same)


def is_any_pair_apart(Q: Array, pairs: Array) -> bool:
    """Whether any of these pairs is apart, in any of the matrices along the leading axes."""
    with np.errstate(invalid="ignore"):  # A run that has diverged is infinite.
        return bool((_relative_distances(Q)[..., pairs] > _SPLIT).any())
