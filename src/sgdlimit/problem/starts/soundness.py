"""Refusing starts at which SGD has no meaning, and spotting those whose future rounding decides.

Runs and the ODE both call `check_start` before their first step. It asks only the model's *graph*,
which is all of its equations (*lines*) joined, so an argument of `Model` and the line that it
stands for are refused alike. `check_measures` makes those of the checks that concern the
*measures*, which are the lines whose means are recorded.

A unit's *field* is its weights times the input, over √d; lines call the students' h and the
teachers' z, and σ is the activation. Ω is the covariance of all fields, students first, and Q is
the part among the students.
"""

import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from sgdlimit.problem.activations import NAMES, AnyActivation
from sgdlimit.problem.activations.evaluation import values_and_slopes
from sgdlimit.problem.formulas.singularities import JUMPING_OPERATIONS
from sgdlimit.problem.formulas.tree import Call, Constant, Formula, Symbol, nodes
from sgdlimit.problem.language import equations, probes
from sgdlimit.problem.language.equations import teacher_activation
from sgdlimit.problem.language.graph import Graph
from sgdlimit.problem.language.inputs import ArrayInputs
from sgdlimit.problem.language.limits import INVERSE_D
from sgdlimit.problem.language.order import needed_for
from sgdlimit.problem.language.validation import (
    check_constant_chances,
    check_label_at_start,
    check_line_values,
)
from sgdlimit.problem.model import Model, mean_eigenvalue
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.problem.state import Array, Arrays

_MAX_DEVIATIONS = 15  # The theory needs σ up to so many standard deviations of a field.
_HUGE_D = 1e22  # Inputs' products are then within 1e-10 of their limits.
_NUDGE = 1e-100  # How far a field is moved from 0, to see whether the step jumps there.
# Bounds on two students' squared distance, as a share of the sum of their squared lengths. The gap
# between them keeps rounding alone from making an identical pair seem to have parted.
_IDENTICAL_BELOW = 1e-14
_APART_ABOVE = 1e-9
# Operations that have a value for all operands, and grow no faster than a low power of them.
# "chain" is the product that derivatives use, which is 0 wherever either factor is.
_SAFE_OPERATIONS = {"+", "-", "*", "negative", "chain", "sum", "index", "ones", "min", "max", "abs"}
_SAFE_OPERATIONS |= {"sign", "step", "relu", "softplus", "sigmoid", "tanh", "erf", "sin", "cos"}
_SAFE_OPERATIONS |= {"take", "add_at", "@"}
_SAFE_POWERS = range(7)  # Where "low" ends is arbitrary. A higher power is tried on samples.


def _check_finite(activation: AnyActivation, variance: float) -> None:
    """Refuse an activation that overflows, or whose slope does, for a field of this variance."""
    x = np.sqrt(abs(variance)) * np.linspace(-_MAX_DEVIATIONS, _MAX_DEVIATIONS, 200)
    finite = np.isfinite(values_and_slopes(activation, x)).all(axis=0)
    if not finite.all():
        raise ValueError(
            f"the activation {activation} or its slope is not finite at x = "
            f"{min(x[~finite], key=abs):.4g}, which the theory needs at an overlap of "
            f"{variance:.4g}; write it in a form that cannot overflow"
        )


def check_activations_finite(model: Model, omega: Array) -> None:
    """Refuse overlaps Ω at which the student's or the teacher's σ overflows. No named σ does."""
    students, teachers = np.split(omega.diagonal(), [len(omega) - model.k])
    for activation, variances in (
        (model.activation, students),
        (teacher_activation(model), teachers),
    ):
        if activation not in NAMES:
            _check_finite(activation, variances.max())


def _is_at_a_jump(model: Model, start: Overlaps, samples: Arrays) -> bool:
    """Return whether the step jumps when the students' fields that are 0 move very slightly, alone
    or with those students' lengths."""
    graph = equations.graph_of(model)
    generator, nudged = np.random.default_rng(0), dict(samples)
    for name in (fresh.student_fields.name for fresh in graph.inputs):
        nudges = _NUDGE * generator.choice([-1, 1], samples[name].shape)
        nudged[name] = np.where(samples[name] == 0, nudges, samples[name])
    longer = start.Q + np.diag(_NUDGE**2 * (start.Q.diagonal() <= 0))
    grown = probes.samples(model, _state(start) | {"Q": longer}, start.P.diagonal())
    before, *others = (graph.evaluate(graph.step.formulas, x) for x in (samples, nudged, grown))
    is_same = functools.partial(np.allclose, rtol=1e-9, atol=1e-12, equal_nan=True)
    return not all(all(map(is_same, before, after)) for after in others)


def _is_surely_finite(graph: Graph, node: Formula) -> bool:
    """Return whether a node's form shows that it has a value wherever its operands have."""
    match node:
        case Constant(value):
            return math.isfinite(value)
        case Call("/", (_, Constant(divisor) | Call("sqrt", (Constant(divisor),)))):
            return divisor != 0
        case Call("sqrt", (Constant(square),)):
            return square >= 0
        case Call("sqrt", (Symbol("noise"),)):  # A model refuses a negative noise.
            return True
        case Call("^", (_, Constant(power))) | Call("hermite", (Constant(power), _)):
            return power in _SAFE_POWERS
        # `check_activations_finite` tries the activations and their slopes on the fields.
        case Call("sigma" | "sigma'", (Symbol("h"),)):
            return True
        case Call(name, (Symbol("z"),)) if name == graph.teacher_sigma_name:
            return True
    return not isinstance(node, Call) or node.name in _SAFE_OPERATIONS


@functools.lru_cache(maxsize=1024)
def _may_lack_a_value(graph: Graph) -> bool:
    """Return whether the lines must be tried on samples, which is slow for a wide network. The
    learning rate's schedule is left out, since making a model checks its first value."""
    formulas = [x for x in graph.all_formulas if x != graph.line("schedule")]
    return not all(_is_surely_finite(graph, node) for node in nodes(formulas))


def _state(start: Overlaps) -> Arrays:
    return {"Q": start.Q, "M": start.M, "P": start.P} | start.variables


@functools.lru_cache(maxsize=1024)
def _jumps_near_the_limit(graph: Graph, formulas: tuple[Formula, ...]) -> list[Formula]:
    """Return the parts of some exact formulas that can jump, and that read 1/d or GGᵀ/d."""
    near_limit = {INVERSE_D.name, *(symbol.name for symbol in graph.input_products)}
    calls = (x for x in nodes(formulas) if isinstance(x, Call) and x.symbols & near_limit)
    return [x for x in calls if x.name in JUMPING_OPERATIONS or graph.activation_of(x)]


def _check_jumps_at_the_limit(model: Model, state: Arrays, exact: Iterable[Formula]) -> None:
    """Refuse these exact formulas if, in this state, they jump just where d → ∞ takes them.

    The limit puts the products GGᵀ/d of a sample's inputs G at their means. That is wrong for
    step(xx - 1), which is 1 in half of all samples at any d. So each part that can jump is tried at
    the limit, and as it would be at a huge d.
    """
    graph = equations.graph_of(model)
    if not (jumps := _jumps_near_the_limit(graph, tuple(exact))):
        return
    samples = probes.samples(model, state, state["P"].diagonal())
    count = sum(fresh.size for fresh in graph.inputs)
    noise = np.random.default_rng(0).standard_normal((count, count, samples["zeta"].shape[1]))

    def values(inverse_d: float) -> list[Array]:
        deviations = math.sqrt(inverse_d) * (noise + noise.swapaxes(0, 1))
        products = mean_eigenvalue(model) * (np.eye(count)[..., None] + deviations)
        inputs = ArrayInputs(graph, samples).with_dimension(np.full((1, 1), inverse_d))
        inputs = inputs.with_input_products(graph.inputs, products.reshape(count * count, -1))
        return probes.evaluate(model, jumps, inputs.values)

    for jump, at_limit, nearby in zip(jumps, values(0), values(1 / _HUGE_D), strict=True):
        if not np.allclose(at_limit, nearby, rtol=1e-3, atol=1e-3, equal_nan=True):
            lines = (x for x in graph.lines if x in graph and jump in nodes([graph.exact_line(x)]))
            raise ValueError(
                f"the line {graph.line_text(next(lines, graph.step_line))} jumps exactly at its "
                "limit for large d, where xx is its mean and two inputs are orthogonal. Their "
                "fluctuations would decide its value at any d, so no limit can be taken"
            )


def check_limit_exists(model: Model, start: Overlaps, measures: Sequence[str] | None) -> None:
    """Refuse these measures, or with None the step, if they have no limit at this start."""
    graph = equations.graph_of(model)
    exact = graph.exact_step.formulas if measures is None else map(graph.exact_line, measures)
    _check_jumps_at_the_limit(model, _state(start), exact)


def check_measures(model: Model, state: Arrays) -> None:
    """Refuse measures that have no limit in this state, that draw with constant chances which are
    no probabilities, or that read an unfit label. The state holds Q, M, P and any variables."""
    graph, names = equations.graph_of(model), equations.measure_names(model)
    _check_jumps_at_the_limit(model, state, map(graph.exact_line, names))
    needed = needed_for(["x", *names], graph.lines)  # The fields are those of the input x.
    if graph.chances:
        check_constant_chances(model, probes.samples(model, state, state["P"].diagonal()), needed)
    if "y0" in needed:
        check_label_at_start(model, state, state["P"])


def check_start(model: Model, start: Overlaps) -> None:
    """Refuse a start at which the label, σ or any line has no finite value, or at which a student
    with no weights sits exactly on a jump of the step."""
    state = _state(start)
    check_limit_exists(model, start, equations.measure_names(model))
    check_label_at_start(model, state, start.P)
    check_activations_finite(model, start.omega)
    has_zero_student = start.Q.diagonal().min() <= 0
    if not (has_zero_student or _may_lack_a_value(equations.graph_of(model))):
        return
    samples = probes.samples(model, state, start.P.diagonal())
    check_line_values(model, samples)
    if has_zero_student and _is_at_a_jump(model, start, samples):
        culprit = "a line" if model.equations else model.activation
        raise ValueError(
            f"a student starts with no weights, where {culprit} has no slope, so rounding would "
            "decide whether it learns; start it at a small Q above 0"
        )


def _relative_distances(Q: Array) -> Array:
    """Return |w_j − w_l|²/(|w_j|² + |w_l|²) for each pair of students, in the shape of Q."""
    squares = np.diagonal(Q, axis1=-2, axis2=-1)
    sums = squares[..., :, None] + squares[..., None, :]
    return np.asarray((sums - 2 * Q) / np.where(sums > 0, sums, 1))


def identical_students(Q: Array, variables: Arrays) -> Array:
    """Return a p × p mask of the pairs of different students that have the same weights and
    variables. If the lines treat all students alike, only rounding can part such a pair."""
    same = (_relative_distances(Q) <= _IDENTICAL_BELOW) & ~np.eye(len(Q), dtype=bool)
    for values in variables.values():
        if values.shape == (len(Q),):
            same &= values[:, None] == values
    return np.asarray(same)


def pairs_apart(Q: Array, pairs: Array) -> list[tuple[int, int]]:
    """Return each pair of students in the mask `pairs` that has parted, in any of the matrices
    along Q's leading axes."""
    with np.errstate(invalid="ignore"):  # A run that has diverged is infinite.
        is_apart = (_relative_distances(Q) > _APART_ABOVE).reshape(-1, *pairs.shape).any(axis=0)
    return [(j, l) for j, l in np.argwhere(np.triu(is_apart & pairs)).tolist()]
