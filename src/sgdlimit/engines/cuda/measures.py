"""Kernel code that measures states on the GPU, so that only a few numbers need leave it.

It finds a state's divergence, its distance from the ODEs and, for erf networks, its risk. Q, M and
P are the overlaps among students, between students and teachers, and among teachers, of which there
are p and k. A *flat* state has Q, M and any other learnt *variables* end to end.
"""

from sgdlimit.engines.geometry import Variant
from sgdlimit.kernels.linear_algebra import copy
from sgdlimit.kernels.primitives import (
    Buffer,
    Repeated,
    Value,
    Variable,
    Vector,
    each_group,
    equal,
    loop,
    maximum,
    splat,
    where,
)
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.language.inputs import KernelInputs, parameter_symbols
from sgdlimit.problem.model import Model
from sgdlimit.problem.state import Layout
from sgdlimit.theory.means import recognition
from sgdlimit.theory.means.averages import erf
from sgdlimit.theory.means.recognition import SquaredCombination


def closed_risk(model: Model) -> SquaredCombination | None:
    """Return the risk's form if `risk` can compute it.

    The risk must be the mean square of a sum of erf units, whose weights read only the model's
    parameters and variables.
    """
    graph = graph_of(model)
    square = recognition.squared_combination(graph, "risk")
    is_erf = recognition.activations_of(graph) == ("erf", "erf")
    if not (square and is_erf):
        return None
    known = graph.parameters.keys() | graph.first_values.keys()
    return square if all(x.symbols <= known for x in (square.factor, *square.combination)) else None


def distance(x: Buffer, y: Vector, count: int) -> Value:
    """Return the largest of the first `count` entries of |x − y|, or NaN if any of them is NaN."""
    largest = Variable("largest", splat(0))
    for i in loop(count):
        size = abs(x[i] - y[i])
        largest.value = where(size >= 0, maximum(largest.value, size), size)  # NaN is not ≥ 0.
    return splat(largest.value)


def diverged_parts(layout: Layout, state: Buffer) -> Value:
    """Return how many parts of a flat state are past their limits, or are NaN."""
    sizes = [(distance(state[i:], Repeated(0.0), n), limit) for i, n, limit in layout.limited_parts]
    return splat(sum(where(size < limit, 0, 1) for size, limit in sizes))


def risk(
    variant: Variant,
    square: SquaredCombination,
    parameters: Buffer,
    P: Buffer,
    state: Buffer,
    work: Buffer,
) -> Value:
    """Return a flat state's risk, as a weighted sum of E[σσ] over all pairs of units. Their weights
    are copied to `work`, so that the loops over pairs need not be unrolled."""
    graph, layout = variant.graph, variant.layout
    p, k = layout.p, layout.k
    variables = {name: state[layout.offsets[name] :] for name, _ in layout.variables}
    inputs = KernelInputs(graph).with_packed(parameter_symbols(graph), parameters)
    # The combination has the students' weights, the teachers', and that of the label's noise.
    formulas = [square.factor, *square.combination]
    factor, *layers, noise = inputs.with_variables(variables).evaluate(formulas)
    students, teachers = work.reshape(p), work[p:].reshape(k)
    for formula, weights, out in zip(formulas[1:3], layers, (students, teachers), strict=True):
        copy(weights if formula.size > 1 else Repeated(weights[0]), out, out.length)
    Q, M = state.reshape(p, p), state[p * p :].reshape(p, k)
    total = Variable("risk", splat(noise[0] * noise[0]))
    # How often a pair of layers counts, their overlaps, and each one's own overlaps and weights.
    for count, between, (first, first_weights), (second, second_weights) in (
        (1, Q, (Q, students), (Q, students)),
        (2, M, (Q, students), (P, teachers)),
        (1, P, (P, teachers), (P, teachers)),
    ):
        for i in loop(first.length):
            for j in loop(second.length):
                mean = erf.correlation_in_kernel(between[i, j], first[i, i], second[j, j])
                total.value += mean * (count * first_weights[i] * second_weights[j])
    # A factor of 0 gives 0, even if a weight has no value there.
    return where(equal(splat(factor[0]), 0), 0, maximum(total.value, 0) * factor[0])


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
    """Write a row of `out` for each recorded state: how many of its parts have diverged, its risk
    if that is a `square`, and then its distance from each ODE in Q and in M."""
    layout = variant.layout
    p, k = layout.p, layout.k
    for group in each_group(states.length):
        for record in loop(states.shape[1]):
            state, row = states.in_lanes()[group, record], out.in_lanes()[group, record]
            row[0] = diverged_parts(layout, state)
            if square:
                row[1] = risk(variant, square, parameters, P, state, work.in_lanes()[group])
            for ode in loop(odes.length):
                reference = odes[ode, record]
                row[2 + 2 * ode] = distance(state, reference, p * p)
                row[3 + 2 * ode] = distance(state[p * p :], reference[p * p :], p * k)
