"""The risk R, and any other measures that the loss has.

R is the mean squared gap between the noiseless label and the prediction, with no ½.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sgdlimit.problem import algorithm, numbers
from sgdlimit.problem.activations import AnyActivation
from sgdlimit.problem.model import Model, update
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.theory.averages.choice import correlation
from sgdlimit.theory.averages.protocol import Bounded, added

if TYPE_CHECKING:
    from sgdlimit.theory.tasks.label import Label

_ROUNDING = 4e-15
_FIELDS_AT_ONCE = 2**11


class _Network(NamedTuple):
    activation: AnyActivation
    variances: Array
    layer: Array | None
    scale: float  # Its output over the mean of its units.


def _scale(model: Model, units: int) -> float:
    return units / update(model).divisor(units)


def names(model: Model) -> list[str]:
    return ["risk", *(measure.name for measure in algorithm.of(model).loss.measures)]


def measures(model: Model, P: Array, state: Arrays) -> dict[str, Bounded]:
    """By their `names`, each over the leading axes of the state's blocks."""
    found = _signed_measures(model, P, state)
    found[0] = found[0]._replace(value=np.asarray(np.maximum(found[0].value, 0)))
    shaped = (Bounded(value, np.broadcast_to(error, value.shape)) for value, error in found)
    return dict(zip(names(model), shaped, strict=True))


def risk(model: Model, P: Array, state: Arrays) -> Bounded:
    return measures(model, P, state)["risk"]


def signed_risk(model: Model, P: Array, state: Arrays) -> Bounded:
    """The risk's formula, which is smooth. Rounding can take it below 0."""
    return _signed_measures(model, P, state)[0]


def rounding_error(model: Model, P: Array, state: Arrays) -> float:
    """The risk is a difference of terms as large as E[σ²]. An arcsine near 1 magnifies theirs."""
    of, largest = algorithm.of(model), 0.0
    students = of.student, state["Q"], state.get("a", 1.0)
    teachers = of.teacher, P, algorithm.target_table(model)
    for activation, overlaps, layer in students, teachers:
        variance = np.full(1, np.nanmax(overlaps, initial=0))
        square = correlation(activation, activation, variance[None], variance, variance).value
        size = (square.item() + 1) * np.nanmax(np.square(layer), initial=0)
        largest = max(largest, size * np.sqrt(1 + variance.item()))
    return float(_ROUNDING * largest * _scale(model, max(model.p, model.k)) ** 2)


def _signed_measures(model: Model, P: Array, state: Arrays) -> list[Bounded]:
    if algorithm.of(model).has_network_risk:
        return [_between_networks(model, P, state)]
    leading = state["Q"].shape[:-2]
    flat = {name: state[name].reshape(-1, *state[name].shape[len(leading) :]) for name in state}
    finite = np.flatnonzero(np.isfinite(flat["Q"]).all(axis=(1, 2)))
    values, errors = np.full((2, len(names(model)), len(flat["Q"])), np.nan)
    at_once = max(_FIELDS_AT_ONCE // model.p, 1)
    for first in range(0, len(finite), at_once):
        some = finite[first : first + at_once]
        for number, found in enumerate(_of_any_task(model, P, {x: flat[x][some] for x in flat})):
            values[number, some], errors[number, some] = found
    return [
        Bounded(x.reshape(leading), y.reshape(leading)) for x, y in zip(values, errors, strict=True)
    ]


def _student(model: Model, state: Arrays) -> _Network:
    variances = np.diagonal(state["Q"], axis1=-2, axis2=-1)
    return _Network(model.activation, variances, state.get("a"), _scale(model, model.p))


def _between_networks(model: Model, P: Array, state: Arrays) -> Bounded:
    student, table = _student(model, state), algorithm.target_table(model)
    teacher = _Network(algorithm.of(model).teacher, P.diagonal(), table, _scale(model, model.k))
    of_student = _mean_product(student, student, state["Q"])
    of_both = _mean_product(student, teacher, state["M"])
    return added([(1, of_student), (-2, of_both), (1, _mean_product(teacher, teacher, P))])


def _mean(terms: Array) -> Array:
    """Along one contiguous axis, so that the order of the sum does not depend on the others."""
    in_a_row = np.ascontiguousarray(terms).reshape(*terms.shape[:-2], -1)
    return np.asarray(in_a_row.mean(axis=-1))


def _mean_product(first: _Network, second: _Network, covariance: Array) -> Bounded:
    """The mean of the product of two networks' outputs."""
    terms, error = correlation(
        first.activation, second.activation, covariance, first.variances, second.variances
    )
    if first.layer is not None and second.layer is not None:
        terms = terms * first.layer[..., None] * second.layer[..., None, :]
        error = error * np.abs(first.layer[..., None] * second.layer[..., None, :])
    scale = first.scale * second.scale
    return Bounded(
        scale * _mean(terms), error if isinstance(error, float) else scale * _mean(error)
    )


def _of_any_task(model: Model, P: Array, state: Arrays) -> list[Bounded]:
    """Over the blocks' first axis. Only where the output meets a nonlinear function, and is not
    itself normal, does a state need a quadrature of its own."""
    from sgdlimit.theory.tasks import label, sampled

    loss, of_label = algorithm.of(model).loss, label.of(model, P)
    layer = state.get("a", np.ones(state["Q"].shape[:2])) * numbers.for_theory(model).readout
    if of_label and loss.prediction == "x" and not loss.measures:
        return [_of_output(model, of_label, state, layer)]
    if of_label and model.activation == "linear":
        return _of_normal_output(model, of_label, state, layer)
    return sampled.means(model, P, state, loss.prediction, loss.measures)


def _with_noise(M: Array) -> Array:
    """Rows of covariances with the teachers, and then with ζ."""
    return np.pad(M.reshape(-1, M.shape[-1]), [(0, 0), (0, 1)])


def _of_output(model: Model, label: "Label", state: Arrays, layer: Array) -> Bounded:
    """E[(h − f̂)²], in which the label h meets one student at a time."""
    student = _student(model, state)
    each = label.times(model.activation, _with_noise(state["M"]), student.variances.ravel())
    value = (each.value.reshape(layer.shape) * layer).sum(axis=1)
    error = (np.reshape(each.error + 0 * each.value, layer.shape) * np.abs(layer)).sum(axis=1)
    of_student = _mean_product(student, student, state["Q"])
    return added([(1, of_student), (-2, Bounded(value, error)), (1, label.mean_square)])


def _of_normal_output(model: Model, label: "Label", state: Arrays, layer: Array) -> list[Bounded]:
    """The output of linear students is one field."""
    from sgdlimit.theory.tasks.label import mean_of

    loss = algorithm.of(model).loss
    variance = ((state["Q"] * layer[:, None]).sum(axis=2) * layer).sum(axis=1)
    field = _with_noise((state["M"] * layer[:, :, None]).sum(axis=1)), variance
    of_prediction = mean_of(f"({loss.prediction})^2", variance)
    of_both = label.times(loss.prediction, *field)
    found = [added([(1, of_prediction), (-2, of_both), (1, label.mean_square)])]
    for measure in loss.measures:
        alone = mean_of(measure.alone, variance)
        found.append(added([(1, alone), (1, label.times(measure.times_label, *field))]))
    return found
