"""Structure in a model's graph, for which the theory has closed forms or series.

A *combination* is Σ_j u_j σ(h_j) + Σ_r v_r σ*(z_r) + c ζ, with coefficients that no sample changes.
A step is *plain* if dw is a combination times σ′(h), as it is for the square and the correlation
loss. Each function gives None where its structure is absent, and the theory then samples.
"""

import functools
from typing import NamedTuple

from sgdlimit.problem import activations, equations
from sgdlimit.problem.equations import graph_of
from sgdlimit.problem.formulas import algebra, arrays, text
from sgdlimit.problem.formulas.algebra import ZERO, call, factors, multiply, summands
from sgdlimit.problem.formulas.derivatives import slope_of
from sgdlimit.problem.formulas.tree import Call, Constant, Formula, Symbol, substituted
from sgdlimit.problem.graph import Graph
from sgdlimit.problem.keys import teacher_activation
from sgdlimit.problem.model import Model

_LABEL, _OUTPUT = Symbol("y0"), Symbol("f")


class Combination(NamedTuple):
    students: Formula = ZERO
    teachers: Formula = ZERO
    noise: Formula = ZERO


class Product(NamedTuple):
    """rest + factor · (a combination) · (σ or σ′ of each student), where no sample changes the
    rest."""

    rest: Formula
    factor: Formula
    combination: Combination


class PlainStep(NamedTuple):
    dw: Product  # With σ′, and no rest.
    changes: dict[str, Product]  # Each variable's change, with σ.


def _combination(graph: Graph, formula: Formula) -> Combination | None:
    teacher_sigma = "teacher_sigma" if "teacher_sigma" in graph.activations else "sigma"
    parts: dict[tuple[Formula, ...], str] = {
        (call("sigma", graph.student_fields),): "students",
        (call(teacher_sigma, graph.teacher_fields),): "teachers",
    }
    found = Combination()._asdict()
    for product, coefficient in summands(formula, graph.random_inputs).items():
        match product:
            case (Call("sum", (units,)),) if coefficient.size == 1:
                weight, unit = factors(units, graph.random_inputs)
                part, coefficient = parts.get(tuple(unit)), multiply(coefficient, weight)
            case _:
                part = (
                    "noise" if product == (graph.label_noise,) and coefficient.size == 1 else None
                )
        if part is None:
            return None
        found[part] = algebra.add(found[part], coefficient)
    return Combination(**found)


def _product(graph: Graph, formula: Formula, function: str) -> Product | None:
    terms, of_unit = summands(formula, graph.random_inputs), call(function, graph.student_fields)
    rest = terms.pop((), ZERO)
    match list(terms.items()):
        case [((first, second), factor)] if of_unit in (first, second):
            combination = _combination(graph, second if first == of_unit else first)
            return combination and Product(rest, factor, combination)
    return None


@functools.lru_cache(maxsize=1024)
def plain_step(graph: Graph) -> PlainStep | None:
    dw = _product(graph, graph.line("dw"), slope_of("sigma"))
    changes = {name: _product(graph, change, "sigma") for name, change in graph.changes.items()}
    recognised = {name: change for name, change in changes.items() if change}
    has_random_decay = "decay" in graph and graph.line("decay").symbols & graph.random_inputs
    if dw is None or dw.rest != ZERO or recognised != changes or has_random_decay:
        return None
    return PlainStep(dw, recognised)


@functools.lru_cache(maxsize=1024)
def risk_gap(graph: Graph) -> Combination | None:
    """The gap between two networks, if the risk is its mean square."""
    match graph.line("risk"):
        case Call("^", (gap, Constant(2))):
            found = _combination(graph, gap)
            return found if found and found.noise == ZERO else None
    return None


@functools.lru_cache(maxsize=1024)
def network_weights(graph: Graph, line: str) -> Combination | None:
    """If the line is one network's output, and has no noise."""
    found = _combination(graph, graph.line(line))
    return found if found and found.count(ZERO) == 2 and found.noise == ZERO else None


@functools.lru_cache(maxsize=1024)
def label_formula(graph: Graph) -> Formula | None:
    """The noiseless label, if it is a formula in z1, z2, … and zeta."""
    formula = graph.line("y0", *graph.named_teachers)
    return formula if formula.symbols <= {*graph.named_teachers, "zeta"} else None


class FunctionOfOutput(NamedTuple):
    """A number times a formula in x, which stands for the output f."""

    factor: float
    function: str


def _function_of_output(formula: Formula) -> FunctionOfOutput:
    factor, product = factors(formula, {_OUTPUT.name})
    function = substituted(algebra.product_of(product), _OUTPUT, Symbol("x"))
    return FunctionOfOutput(arrays.constant(factor), text.written(function))


class QuadraticInLabel(NamedTuple):
    """alone + times_label·y0 + times_square·y0²."""

    alone: FunctionOfOutput
    times_label: FunctionOfOutput
    times_square: float


@functools.lru_cache(maxsize=1024)
def quadratic_in_label(graph: Graph, measure: str) -> QuadraticInLabel | None:
    formula = graph.line(measure, _LABEL.name, _OUTPUT.name)
    inner, is_square = formula, False
    match formula:
        case Call("^", (base, Constant(2))):
            inner, is_square = base, True
    terms = summands(inner, {_LABEL.name})
    alone, slope = terms.pop((), ZERO), terms.pop((_LABEL,), ZERO)
    if terms or formula.symbols - {_LABEL.name, _OUTPUT.name} or (is_square and slope.symbols):
        return None
    times_square = 0.0
    if is_square:
        times_square, twice = arrays.constant(slope) ** 2, Constant(2 * arrays.constant(slope))
        alone, slope = call("^", alone, 2), multiply(twice, alone)
    return QuadraticInLabel(_function_of_output(alone), _function_of_output(slope), times_square)


def risk_is_squared_error(graph: Graph) -> bool:
    return graph.line("risk", "y0", "f") == call("^", call("-", _LABEL, _OUTPUT), 2)


def is_plain(model: Model) -> bool:
    return plain_step(graph_of(model)) is not None


def has_network_risk(model: Model) -> bool:
    """Whether the risk is the gap between two networks' outputs, and is the only measure."""
    return risk_gap(graph_of(model)) is not None and equations.measure_names(model) == ["risk"]


def _activations(model: Model) -> set[activations.AnyActivation]:
    return {model.activation, teacher_activation(model)}


def is_plain_erf(model: Model) -> bool:
    return _activations(model) == {"erf"} and is_plain(model)


def _has_exact_averages(model: Model) -> bool:
    return _activations(model) == {"erf"} or all(map(activations.coefficients, _activations(model)))


def has_closed_drift(model: Model) -> bool:
    """Whether ψ is exact. If not, it comes from quadrature."""
    return _has_exact_averages(model) and is_plain(model)


def has_closed_risk(model: Model) -> bool:
    closed = _has_exact_averages(model) or _activations(model) <= {"relu", "linear"}
    return closed and has_network_risk(model)
