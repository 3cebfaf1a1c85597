"""The risk R, and any other measures that the model has.

R is the mean squared gap between the noiseless label and the prediction, with no ½.
"""

import functools
import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sgdlimit.problem.formulas.algebra import ONE, ZERO, call
from sgdlimit.problem.formulas.tree import Call, Constant
from sgdlimit.problem.language.equations import graph_of, measure_names
from sgdlimit.problem.model import Model, measures_need_bands
from sgdlimit.problem.starts import band_overlaps
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.theory.means import recognition
from sgdlimit.theory.means.averages.choice import correlation
from sgdlimit.theory.means.averages.protocol import Bounded, added
from sgdlimit.theory.means.measured_states import MeasuredStates, Network
from sgdlimit.theory.means.quadrature import points, roughness, sums, surveys
from sgdlimit.theory.means.quadrature.integrand import Integrand, integrand_for
from sgdlimit.theory.means.quadrature.surveys import Fault
from sgdlimit.theory.means.recognition import QuadraticInLabel

if TYPE_CHECKING:
    from sgdlimit.theory.means.tasks.label import Label

_ROUNDING = 4e-15
_FIELDS_AT_ONCE = 2**11
DEFAULT_POINT_COUNT, _MOST_POINTS = 2**11, 2**15  # In each set.
_FAIR_ERROR = 1e-3
# A sampled measure's stated error. That misses the true error once in two hundred.
_STANDARD_ERRORS = 4
_FEW_HITS = 0.02  # An error over this share of its mean suggests that a few points decide it.
_SHARE_OF_A_JUMP = 0.25  # A spread this large shows that the points still cross the jump.
_RUNAWAY = 25  # A state with an overlap or a variable past this may be on its way to diverging.


class _Sampling(NamedTuple):
    """How a measure that has no series is sampled."""

    first_count: int  # Of the points in each set.
    most_count: int
    needs_error: bool = True


def teacher_overlaps(model: Model, start: Overlaps) -> Array:
    """P as `measures` takes it."""
    if measures_need_bands(model):
        return band_overlaps.band_omegas(start)[:, model.p :, model.p :]
    return start.P


def measures(
    model: Model,
    P: Array,
    state: Arrays,
    alpha: Array | float = 0.0,
    count: int = DEFAULT_POINT_COUNT,
) -> dict[str, Bounded]:
    """The risk and the other measures by their names, over the leading axes of the state's blocks
    and of `alpha`, and then any entries. Where they need bands, the state and P have those.

    One that is sampled has `count` points in each set, or more if its error is large.
    """
    found = _signed_measures(
        MeasuredStates(model, P, state, alpha), measure_names(model), _Sampling(count, _MOST_POINTS)
    )
    for name, (values, errors) in found.items():
        match graph_of(model).line(name):
            case Call("^", (_, Constant(2))):  # Only rounding can take it below 0.
                values = np.asarray(np.maximum(values, 0))
        found[name] = Bounded(values, np.broadcast_to(errors, values.shape))
    return found


def risk(model: Model, P: Array, state: Arrays) -> Bounded:
    return measures(model, P, state)["risk"]


def smooth_measure(model: Model, name: str, P: Array, state: Arrays, alpha: float) -> Array:
    """A variable, or a measure from the same points at every state. Rounding can take a square
    below 0."""
    if name in state:
        return state[name]
    states = MeasuredStates(model, P, state, alpha)
    return _signed_measures(
        states, [name], _Sampling(DEFAULT_POINT_COUNT, DEFAULT_POINT_COUNT, needs_error=False)
    )[name].value


def rounding_error(model: Model, P: Array, state: Arrays, alpha: Array) -> float:
    """The risk is a difference of terms as large as E[σ²]. An arcsine near 1 magnifies theirs."""
    states, largest = MeasuredStates(model, P, state, alpha), 0.0
    gap = recognition.squared_combination(states.graph, "risk")
    weights = gap.combination if gap else recognition.network_weights(states.graph, "f")
    students, teachers = (weights.students, weights.teachers) if weights else (ZERO, ZERO)
    for activation, variances, each in states.students(students), states.teachers(teachers):
        variance = np.full(1, np.nanmax(variances, initial=0))
        scale = variances.shape[-1] * np.nanmax(np.abs(each), initial=0) or 1.0
        square = correlation(activation, activation, variance[None], variance, variance).value
        largest = max(largest, (square.item() + 1) * scale**2 * np.sqrt(1 + variance.item()))
    return float(_ROUNDING * largest)


def _signed_measures(
    states: MeasuredStates, names: list[str], sampling: _Sampling
) -> dict[str, Bounded]:
    squares = {name: recognition.squared_combination(states.graph, name) for name in names}
    found = {name: _mean_square(states, square) for name, square in squares.items() if square}
    if others := [name for name in names if name not in found]:
        found |= zip(others, _a_few_at_a_time(states, others, sampling), strict=True)
    return {name: found[name] for name in names}


def _a_few_at_a_time(
    states: MeasuredStates, names: list[str], sampling: _Sampling
) -> list[Bounded]:
    """`_general_measures` over any leading axes. They are NaN for a state that has diverged."""
    sizes, total = [states.graph.line(name).size for name in names], math.prod(states.leading)
    values, errors = ([np.full((total, size), np.nan) for size in sizes] for _ in range(2))
    finite = np.flatnonzero(np.isfinite(states.blocks["Q"]).all(axis=(-2, -1)))
    at_once = max(_FIELDS_AT_ONCE // states.graph.p, 1)
    for first in range(0, len(finite), at_once):
        some = finite[first : first + at_once]
        for i, found in enumerate(_general_measures(states.some(some), names, sampling)):
            values[i][some], errors[i][some] = (np.reshape(x, (-1, sizes[i])) for x in found)
    shapes = [(*states.leading, size) if size > 1 else states.leading for size in sizes]
    return [
        Bounded(x.reshape(shape), y.reshape(shape))
        for x, y, shape in zip(values, errors, shapes, strict=True)
    ]


def _mean_square(states: MeasuredStates, square: recognition.SquaredCombination) -> Bounded:
    students, teachers, noise = square.combination
    student, teacher = states.students(students), states.teachers(teachers)
    of_student = _mean_product(student, student, states.blocks["Q"])
    of_both = _mean_product(student, teacher, states.blocks["M"])
    mean = added([(1, of_student), (2, of_both), (1, _mean_product(teacher, teacher, states.P))])
    if (square.factor, noise) == (ONE, ZERO):
        return mean
    factor, deviation = (states.values(each)[..., 0] for each in (square.factor, noise))
    return Bounded(np.asarray(factor * (mean.value + deviation**2)), np.abs(factor) * mean.error)


def _sum(terms: Array) -> Array:
    """Sum over the last two axes as one contiguous axis, so that the order does not depend on the
    others."""
    return np.asarray(np.ascontiguousarray(terms).reshape(*terms.shape[:-2], -1).sum(axis=-1))


def _mean_product(first: Network, second: Network, covariance: Array) -> Bounded:
    """The mean of the product of two networks' outputs."""
    terms, error = correlation(
        first.activation, second.activation, covariance, first.variances, second.variances
    )
    weights = first.weights[..., None] * second.weights[..., None, :]
    bound = error if isinstance(error, float) else _sum(error * np.abs(weights))
    if weights.shape[-2:] == (1, 1):  # That saves a pass over the terms.
        return Bounded(_sum(terms) * weights[..., 0, 0], bound)
    return Bounded(_sum(terms * weights), bound)


@functools.lru_cache(maxsize=32)
def _label_suits_a_grid(model: Model, P: bytes) -> bool:
    """Return whether the label has neither a pole nor a narrow peak."""
    graph, p, omega = graph_of(model), model.p, np.eye(model.p + model.k)[None]
    omega[0, p:, p:] = np.frombuffer(P).reshape(model.k, model.k)
    with_square = integrand_for(graph, (graph.line("y0"), call("^", graph.line("y0"), 2)))
    return surveys.suits_a_grid(model, with_square, sums.States(omega, omega[..., p:], {}, 1.0))


def _general_measures(
    states: MeasuredStates, names: list[str], sampling: _Sampling
) -> list[Bounded]:
    """For states along one axis. With the default lines, a state needs a quadrature of its own only
    where the output meets a nonlinear function, and is not itself normal."""
    from sgdlimit.theory.means.tasks import label  # It imports SciPy.

    model, graph, state = states.model, states.graph, states.blocks
    averages = None if model.equations else label.averages(model, states.P)
    if averages and averages.needs_grid and not _label_suits_a_grid(model, states.P.tobytes()):
        averages = None
    if averages and (output := recognition.network_weights(graph, "f")):
        weights = np.broadcast_to(states.values(output.students), state["Q"].shape[:2])
        student = states.students(output.students)._replace(weights=weights)
        if names == ["risk"] and recognition.risk_is_squared_error(graph):
            return [_squared_error(student, averages, state)]
        if model.activation == "linear" and model.measures is None:
            forms = [recognition.quadratic_in_label(graph, name) for name in names]
            if None not in forms:
                return [_mean_for_normal_output(x, averages, state, weights) for x in forms if x]
    return _sampled(states, names, sampling)


def _over_sets(of: Integrand, states: sums.States, P: Array, count: int) -> tuple[Array, Array]:
    """Return the means over (state, entry), and the errors that the spread of the sets shows."""
    sets = (points.scramble(of, P, number, count) for number in range(points.SCRAMBLES))
    loadings, given = sums.state_arrays(of, states)
    each_set = [
        np.hstack(sums.means_over_points(of, loadings, given, [x]).formula_means) for x in sets
    ]
    with np.errstate(over="ignore", invalid="ignore"):
        spread = np.std(each_set, axis=0, ddof=1)
        return np.mean(each_set, axis=0), _STANDARD_ERRORS / math.sqrt(points.SCRAMBLES) * spread


@functools.lru_cache(maxsize=1024)
def _least_trusted_errors(model: Model, of: Integrand, count: int) -> Array:
    """Return, for each entry, the spread below which a state needs a survey. It is infinite if the
    points miss something at a typical state."""
    state = roughness.typical_states(model, of)[0]
    survey = surveys.survey(model, of, state, count, surveys.thorough(of))
    _, spread = _over_sets(of, state, np.eye(model.k), count)
    is_ordinary = (survey.faults == Fault.NONE) & (survey.unseen <= spread)
    return np.where(is_ordinary, _SHARE_OF_A_JUMP * survey.rare_jump, np.inf)


def _unseen(
    states: MeasuredStates, names: list[str], of: Integrand, count: int, spread: Array
) -> Array:
    """Return what the points could miss of each entry, and raise if a measure has no mean.

    A diverging run can overflow a measure that is sound. That only makes its error infinite.
    """
    model, sizes = states.model, [formula.size for formula in of.formulas]
    survey = surveys.survey(model, of, states.for_quadrature(), count, surveys.QUICK)
    reads_sample = [bool(formula.symbols & of.graph.random_inputs) for formula in of.formulas]
    # An error of exactly 0 is stated only after a closer look.
    is_flat = (spread + survey.unseen == 0) & np.repeat(reads_sample, sizes)
    if len(flat := np.flatnonzero(is_flat.any(axis=1))):
        flat_states = states.some(flat).for_quadrature()
        closer = surveys.survey(model, of, flat_states, count, surveys.thorough(of))
        for old, new in zip(survey, closer, strict=True):
            old[flat] = new
    blocks = (np.abs(x).reshape(len(x), -1).max(axis=1) for x in states.blocks.values())
    is_moderate = (np.max(list(blocks), axis=0) <= _RUNAWAY)[:, None]
    has_fault = np.isin(survey.faults, [Fault.TAIL, Fault.NO_VALUE])
    for state, entry in np.argwhere((survey.faults == Fault.POLE) | (has_fault & is_moderate)):
        raise surveys.refusal(np.repeat(names, sizes)[entry], survey.faults[state, entry])
    return np.where(has_fault, np.inf, survey.unseen)


def _sampled(states: MeasuredStates, names: list[str], sampling: _Sampling) -> list[Bounded]:
    """Each over (state, entry). A state gets more points, whatever the others need, if the error
    of its risk or of a listed measure is large."""
    of, count = (
        integrand_for(states.graph, tuple(map(states.graph.line, names))),
        sampling.first_count,
    )
    values, errors = _over_sets(of, states.for_quadrature(), states.P, count)
    if sampling.needs_error:
        # A survey costs several times as much as the points, so only doubtful states get one.
        is_trusted = errors >= _least_trusted_errors(states.model, of, count)
        is_trusted &= errors < _FEW_HITS * np.abs(values)
        if len(some := np.flatnonzero(~is_trusted.all(axis=1))):
            missed = _unseen(states.some(some), names, of, count, errors[some])
            errors[some] = np.hypot(errors[some], missed)
    ends = np.cumsum([formula.size for formula in of.formulas[:-1]], dtype=int)
    found = list(map(Bounded, np.split(values, ends, axis=1), np.split(errors, ends, axis=1)))
    asked = "risk", *(states.model.measures or ())
    is_poor = np.hstack(
        [
            (error > _FAIR_ERROR * np.maximum(np.abs(value), 1)) & (name in asked)
            for name, (value, error) in zip(names, found, strict=True)
        ]
    )
    poor = np.flatnonzero(is_poor.any(axis=1))
    if len(poor) and count < sampling.most_count:
        finer = _sampled(states.some(poor), names, sampling._replace(first_count=4 * count))
        for old, new in zip(found, finer, strict=True):
            old.value[poor], np.asarray(old.error)[poor] = new
    return found


def _with_noise(M: Array) -> Array:
    """Rows of covariances with the teachers, and then with ζ."""
    return np.pad(M.reshape(-1, M.shape[-1]), [(0, 0), (0, 1)])


def _squared_error(student: Network, label: "Label", state: Arrays) -> Bounded:
    """E[(y0 − f)²], in which the label meets one student at a time."""
    weights = student.weights
    each = label.times(student.activation, _with_noise(state["M"]), student.variances.ravel())
    value = (each.value.reshape(weights.shape) * weights).sum(axis=1)
    error = (np.reshape(each.error + 0 * each.value, weights.shape) * np.abs(weights)).sum(axis=1)
    of_student = _mean_product(student, student, state["Q"])
    return added([(1, of_student), (-2, Bounded(value, error)), (1, label.mean_square)])


def _mean_for_normal_output(
    measure: QuadraticInLabel, label: "Label", state: Arrays, weights: Array
) -> Bounded:
    """The output of linear students is one field."""
    from sgdlimit.theory.means.tasks.label import mean_of

    alone, times_label, times_square = measure
    variance = ((state["Q"] * weights[:, None]).sum(axis=2) * weights).sum(axis=1)
    covariances = _with_noise((state["M"] * weights[:, :, None]).sum(axis=1))
    with_label = label.times(times_label.function, covariances, variance)
    parts = [(alone.factor, mean_of(alone.function, variance)), (times_label.factor, with_label)]
    return added([*parts, (times_square, label.mean_square)])
