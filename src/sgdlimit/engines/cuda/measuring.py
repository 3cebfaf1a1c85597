"""The kernel that measures recorded states on the GPU, so that only numbers need leave it."""

from sgdlimit.engines.geometry import Variant
from sgdlimit.kernels.control import each_group, loop
from sgdlimit.kernels.memory import Buffer, Variable, copy
from sgdlimit.kernels.values import Value, maximum, splat, where
from sgdlimit.problem.formulas.in_kernels import Repeated, Vector, compute
from sgdlimit.problem.formulas.tree import Formula, Symbol
from sgdlimit.problem.keys.keys import teacher_activation
from sgdlimit.problem.language.equations import graph_of, measure_names
from sgdlimit.problem.model import Model
from sgdlimit.theory.means import recognition
from sgdlimit.theory.means.averages import erf
from sgdlimit.theory.means.recognition import SquaredCombination


def closed_risk(model: Model) -> SquaredCombination | None:
    """The risk's form, if `measure` can find it and the model has no other measure. It must be the
    square of a sum of erf units, whose weights are parameters or variables."""
    graph = graph_of(model)
    square = recognition.squared_combination(graph, "risk")
    is_erf = model.activation == teacher_activation(model) == "erf"
    if not (square and is_erf and len(measure_names(model)) == 1):
        return None
    known = graph.parameters.keys() | graph.first_values.keys()
    return square if all(x.symbols <= known for x in (square.factor, *square.combination)) else None


def _distance(x: Buffer, y: Vector, count: int) -> Value:
    """The largest entry of |x − y|. It is NaN if any entry is."""
    largest = Variable("largest", splat(0))
    for i in loop(count):
        size = abs(x[i] - y[i])
        largest.value = where(size >= 0, maximum(largest.value, size), size)
    return splat(largest.value)


def _known(variant: Variant, parameters: Buffer, state: Buffer) -> dict[Formula, Vector]:
    graph, layout = variant.graph, variant.layout
    known: dict[Formula, Vector] = {}
    for name, size in graph.parameters.items():
        known[Symbol(name, size)], parameters = parameters, parameters[size:]
    for name, first in graph.first_values.items():
        if name in layout.offsets:
            known[Symbol(name, first.size)] = state[layout.offsets[name] :]
        else:
            (known[Symbol(name, first.size)],) = compute([first], known, graph.kernel_functions)
    return known


def _risk(
    variant: Variant,
    square: SquaredCombination,
    parameters: Buffer,
    P: Buffer,
    state: Buffer,
    work: Buffer,
) -> Value:
    """The weights are copied to `work`, so that the loops over pairs need not be unrolled."""
    p, k = variant.layout.p, variant.layout.k
    formulas, known = [square.factor, *square.combination], _known(variant, parameters, state)
    factor, *layers, noise = compute(formulas, known, variant.graph.kernel_functions)
    students, teachers = work.reshape(p), work[p:].reshape(k)
    for formula, weights, out in zip(formulas[1:3], layers, (students, teachers), strict=True):
        copy(weights if formula.size > 1 else Repeated(weights[0]), out, out.length)
    Q, M = state.reshape(p, p), state[p * p :].reshape(p, k)
    total = Variable("risk", splat(noise[0] * noise[0]))
    for count, between, (first, of_first), (second, of_second) in (
        (1, Q, (Q, students), (Q, students)),
        (2, M, (Q, students), (P, teachers)),
        (1, P, (P, teachers), (P, teachers)),
    ):
        for i in loop(first.length):
            for j in loop(second.length):
                mean = erf.correlation_in_kernel(between[i, j], first[i, i], second[j, j])
                total.value += mean * (count * of_first[i] * of_second[j])
    return maximum(total.value, 0) * splat(factor[0])


def measure(
    variant: Variant,
    square: SquaredCombination | None,
    parameters: Buffer,
    P: Buffer,
    odes: Buffer,
    states: Buffer,
    work: Buffer,
    out: Buffer,
) -> None:
    """For each state, write how many of its parts have diverged, its risk if that is a `square`,
    and its distance from each ODE in Q and in M."""
    layout, p, k = variant.layout, variant.layout.p, variant.layout.k
    for group in each_group(states.length):
        for record in loop(states.shape[1]):
            state, found = states.in_lanes()[group, record], out.in_lanes()[group, record]
            found[0] = sum(
                where(_distance(state[first:], Repeated(0.0), size) < limit, 0, 1)
                for first, size, limit in layout.limited_parts
            )
            if square:
                found[1] = _risk(variant, square, parameters, P, state, work.in_lanes()[group])
            for ode in loop(odes.length):
                of_ode = odes[ode, record]
                found[2 + 2 * ode] = _distance(state, of_ode, p * p)
                found[3 + 2 * ode] = _distance(state[p * p :], of_ode[p * p :], p * k)
