"""Structure in a model's graph, for which the theory has closed forms or series.

A *combination* is Σ_j u_j σ(h_j) + Σ_r v_r σ*(z_r) + c ζ, with coefficients that no sample changes.
A step is *plain* if dw is a combination times σ′(h), as it is for the square and the correlation
loss. Each function gives None where its structure is absent, and the theory then samples.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from sgdlimit.problem import activations
from sgdlimit.problem.formulas import algebra, arrays, printing
from sgdlimit.problem.formulas.algebra import ONE, ZERO, call, factors, multiply, summands
from sgdlimit.problem.formulas.derivatives import derivative_name
from sgdlimit.problem.formulas.tree import (
    Call,
    Constant,
    Formula,
    Symbol,
    map_nodes,
    nodes,
    substitute,
)
from sgdlimit.problem.keys import teacher_activation
from sgdlimit.problem.language import equations
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.language.graph import Graph, treats_students_alike, variable_dims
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


class FactoredStep(NamedTuple):
    dw: Product  # With σ′, and no rest.
    changes: dict[str, Product]  # Each variable's change, with σ.


def _unit(graph: Graph, product: Sequence[Formula], size: int) -> tuple[str, Formula] | None:
    """If the product is σ of a layer of this size, or of one of its units: that layer, and the
    weight of each of its units."""
    teacher_sigma = "teacher_sigma" if "teacher_sigma" in graph.activations else "sigma"
    layers = {
        ("sigma", graph.student_fields): "students",
        (teacher_sigma, graph.teacher_fields): "teachers",
    }
    match product:
        case [Call(name, (Symbol() as fields,))] if (
            fields.size == size and (name, fields) in layers
        ):
            return layers[name, fields], ONE
        case [Call(name, (Call("index", (Symbol() as fields, Constant(index))),))] if size == 1:
            only_it = call("vector", *(float(i == index) for i in range(fields.size)))
            return (layers[name, fields], only_it) if (name, fields) in layers else None
    return None


def _combination(graph: Graph, formula: Formula) -> Combination | None:
    found = Combination()._asdict()
    for product, coefficient in summands(formula, graph.random_inputs).items():
        weight: Formula = ONE
        match product:
            case (Call("sum", (units,)),):
                weight, of_unit = factors(units, graph.random_inputs)
                unit = _unit(graph, of_unit, units.size)
            case _:
                unit = (
                    ("noise", ONE) if product == (graph.label_noise,) else _unit(graph, product, 1)
                )
        if unit is None or coefficient.size > 1:
            return None
        found[unit[0]] = algebra.add(
            found[unit[0]], multiply(multiply(coefficient, weight), unit[1])
        )
    return Combination(**found)


def _can_be_recognised(graph: Graph, formula: Formula) -> bool:
    return not graph.is_mixture and algebra.is_short(formula)


def _product(graph: Graph, formula: Formula, function: str) -> Product | None:
    terms, of_unit = summands(formula, graph.random_inputs), call(function, graph.student_fields)
    rest = terms.pop((), ZERO)
    match list(terms.items()):
        case [((first, second), factor)] if of_unit in (first, second):
            combination = _combination(graph, second if first == of_unit else first)
            return combination and Product(rest, factor, combination)
    return None


def _change(graph: Graph, formula: Formula) -> Product | None:
    """Return a variable's change as a product with σ. One that reads no sample is all `rest`."""
    if not formula.symbols & graph.random_inputs:
        return Product(formula, ZERO, Combination())
    return _product(graph, formula, "sigma") if formula.size == graph.p else None


@functools.lru_cache(maxsize=1024)
def factored_step(graph: Graph) -> FactoredStep | None:
    if not all(_can_be_recognised(graph, each) for each in graph.step):
        return None
    dw = _product(graph, graph.dw, derivative_name("sigma"))
    changes = {name: _change(graph, formula) for name, formula in graph.changes.items()}
    recognised = {name: change for name, change in changes.items() if change}
    has_random_decay = "decay" in graph and graph.line("decay").symbols & graph.random_inputs
    if dw is None or dw.rest != ZERO or recognised != changes or has_random_decay:
        return None
    return FactoredStep(dw, recognised)


class SquaredCombination(NamedTuple):
    """factor · (a combination)², where no sample changes the factor."""

    factor: Formula
    combination: Combination


@functools.lru_cache(maxsize=1024)
def squared_combination(graph: Graph, line: str) -> SquaredCombination | None:
    formula = graph.line(line)
    if formula.size > 1 or not _can_be_recognised(graph, formula):
        return None
    match factors(formula, graph.random_inputs):
        case factor, [Call("^", (gap, Constant(2)))]:
            found = _combination(graph, gap)
            return found and SquaredCombination(factor, found)
    return None


@functools.lru_cache(maxsize=1024)
def network_weights(graph: Graph, line: str) -> Combination | None:
    """If the line is one network's output, and has no noise."""
    is_short = line in graph and _can_be_recognised(graph, graph.line(line))
    found = _combination(graph, graph.line(line)) if is_short else None
    return found if found and found.count(ZERO) == 2 and found.noise == ZERO else None


@functools.lru_cache(maxsize=1024)
def label_formula(graph: Graph) -> Formula | None:
    """The noiseless label, if it is a formula in z1, z2, … and zeta."""

    def by_name(node: Formula) -> Formula:
        match node:
            case Call("index", (Symbol("z"), Constant(index))):
                return Symbol(f"z{index + 1:.0f}")
        return node

    if "y0" not in graph or not _can_be_recognised(graph, graph.line("y0")):
        return None
    formula = map_nodes(graph.line("y0"), by_name)
    has_only_fields = graph.line("y0").symbols <= {"z", "zeta"} and "z" not in formula.symbols
    return formula if has_only_fields and arrays.is_scalar(formula) else None


class FunctionOfOutput(NamedTuple):
    """A number times a formula in x, which stands for the output f."""

    factor: float
    function: str


def _function_of_output(formula: Formula) -> FunctionOfOutput:
    factor, product = factors(formula, {_OUTPUT.name})
    function = substitute(algebra.product_of(product), _OUTPUT, Symbol("x"))
    return FunctionOfOutput(arrays.constant_value(factor), printing.as_text(function))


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
        times_square, twice = (
            arrays.constant_value(slope) ** 2,
            Constant(2 * arrays.constant_value(slope)),
        )
        alone, slope = call("^", alone, 2), multiply(twice, alone)
    return QuadraticInLabel(_function_of_output(alone), _function_of_output(slope), times_square)


def risk_is_squared_error(graph: Graph) -> bool:
    return graph.line("risk", "y0", "f") == call("^", call("-", _LABEL, _OUTPUT), 2)


def has_factored_step(model: Model) -> bool:
    return factored_step(graph_of(model)) is not None


@functools.lru_cache(maxsize=1024)
def _is_reducible(graph: Graph) -> bool:
    step = factored_step(graph)
    if step is None or not treats_students_alike(graph) or "norm2" in graph.step_reads:
        return False
    if any(change.factor == ZERO for change in step.changes.values()):
        return False
    products = step.dw, *step.changes.values()
    coefficients = [x for each in products for x in (each.rest, each.factor, *each.combination)]
    coefficients += [graph.line("decay")] if "decay" in graph else []
    has_sums = any(isinstance(x, Call) and x.name == "sum" for x in nodes(coefficients))
    return not has_sums and all(variable_dims(graph, x) == ("student",) for x in graph.first_values)


def is_reducible(model: Model) -> bool:
    """Whether a few students can stand for others that are like them."""
    return _is_reducible(graph_of(model))


def has_network_risk(model: Model) -> bool:
    """Whether the risk, and any other measure, is the squared gap between two networks."""
    return all(
        squared_combination(graph_of(model), name) for name in equations.measure_names(model)
    )


def _activations(model: Model) -> set[activations.AnyActivation]:
    return {model.activation, teacher_activation(model)}


def has_factored_erf_step(model: Model) -> bool:
    return _activations(model) == {"erf"} and has_factored_step(model)


def _has_exact_averages(model: Model) -> bool:
    return _activations(model) == {"erf"} or all(map(activations.coefficients, _activations(model)))


def has_closed_drift(model: Model) -> bool:
    """Whether ψ is exact. If not, it comes from quadrature."""
    return _has_exact_averages(model) and has_factored_step(model)


def has_closed_risk(model: Model) -> bool:
    closed = _has_exact_averages(model) or _activations(model) <= {"relu", "linear"}
    return closed and has_network_risk(model)
