"""Finding structure in a model's equations for which the theory has closed forms or series.

Each equation is a *line*, and the model's *graph* holds them all. The line y0 is the label before
noise is added, f is the output, and dw gives each student's step. Other lines give the change of
each *variable*, such as a bias, and the *measures*, such as the risk, whose means are recorded.

The students' fields are h and the teachers' are z, their activations are σ and σ*, and ζ is the
noise, which y0 may read. A *coefficient* is a formula that no sample changes, though state or time
may. A *combination* is Σ_j u_j σ(h_j) + Σ_r v_r σ*(z_r) + c ζ, with coefficients u, v and c.

A step is *factored* if it has one fresh input, and dw is a combination times σ′(h), as it is for
the square and the correlation loss. It may also move the students along the units' weights, by
coefficients. A measure has a closed form or a series if it is the square of a combination, or if it
is a `LabelMeasure`. Any further input's fields have other symbols than h and z, and match nothing.

A function here returns None where its structure is absent, and the theory then samples. Only the
graph is read, so an argument of `Model` is treated like the lines it stands for.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from sgdlimit.problem import activations
from sgdlimit.problem.activations import AnyActivation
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
from sgdlimit.problem.language.axes import variable_dims
from sgdlimit.problem.language.equations import graph_of, measure_names
from sgdlimit.problem.language.exchangeability import treats_students_alike
from sgdlimit.problem.language.graph import Graph
from sgdlimit.problem.model import Model

_LABEL, _OUTPUT, _X = Symbol("y0"), Symbol("f"), Symbol("x")
# Operations that have no pole, do not oscillate, and grow no faster than a polynomial.
_REGULAR_OPERATIONS = frozenset(
    {"+", "-", "*", "negative", "hermite", "abs", "min", "max", "relu", "sign", "step"}
    | {"arctan", "erf", "sigmoid", "softplus", "tanh"}
)
# The named activations by their formulas. The name "erf" stands for erf(x/√2), and not for erf(x).
_ACTIVATION_NAMES = {"x": "linear", "erf(x/sqrt(2))": "erf"} | {
    f"{name}(x)": name for name in activations.NAMES if name != "erf"
}


def as_activation(function: Formula) -> str:
    """Return a formula in x as an activation: its name if it has one, and otherwise its text."""
    text = printing.as_text(function)
    return _ACTIVATION_NAMES.get(text, text)


def _is_regular(function: Formula) -> bool:
    """Return whether a formula in x is sure to have every Gaussian moment, as has its slope."""

    def is_regular_node(node: Formula) -> bool:
        match node:
            case Call("/", (_, denominator)) if not denominator.symbols:
                return True
            case Call("^", (_, power)) if (arrays.whole_number(power) or 0) >= 1:
                return True
            case Call(name) if node.symbols:
                return name in _REGULAR_OPERATIONS
        return True

    return arrays.is_scalar(function) and all(map(is_regular_node, nodes([function])))


class _Teachers(NamedTuple):
    """The teachers' activation σ*, and the formula σ*(z) as the graph has it."""

    activation: AnyActivation
    values: Formula


@functools.lru_cache(maxsize=1024)
def _teachers(graph: Graph) -> _Teachers:
    """Return σ*. If no line applies `sigma` or `teacher_sigma` to z, then σ* is a regular function
    that the label writes out, as in y0 = mean(tanh(z)). Failing that, it is linear if the step
    reads z at all."""
    name = graph.teacher_sigma_name
    z = graph.teacher_fields
    named = _Teachers(graph.activations[name], call(name, z))
    if graph.applies_activation_to_teachers:
        return named
    if "y0" in graph and algebra.is_short(graph.line("y0")):
        for node in nodes([graph.line("y0")]):
            if isinstance(node, Call) and node.name == "sum":
                values = algebra.product_of(factors(node.operands[0], graph.random_inputs)[1])
                if values.symbols == {"z"} and _is_regular(function := substitute(values, z, _X)):
                    return _Teachers(as_activation(function), values)
    return _Teachers("linear", z) if "z" in graph.step.reads else named


def activations_of(graph: Graph) -> tuple[AnyActivation, AnyActivation]:
    """Return the students' activation σ and the teachers' σ*. The latter is "linear" if the lines
    read the teachers' fields as they are, as a target does."""
    return graph.activations["sigma"], _teachers(graph).activation


def has_python_activation(graph: Graph) -> bool:
    """Return whether either activation is Python code. No closed form reaches such code, and it
    must not be run just to choose a method, since a config or a stored result is not trusted."""
    return not all(isinstance(activation, str) for activation in activations_of(graph))


class Combination(NamedTuple):
    """The coefficients of σ(h), of σ*(z) and of ζ. One number may stand for a whole layer's."""

    students: Formula = ZERO
    teachers: Formula = ZERO
    noise: Formula = ZERO


def _layer_weights(
    graph: Graph, product: Sequence[Formula], size: int
) -> tuple[str, Formula] | None:
    """Return a layer's name and its units' weights, if the product of these factors is that whole
    layer's activations, or is a single unit's. The product stands in a vector of this size."""
    layers = {
        call("sigma", graph.student_fields): "students",
        _teachers(graph).values: "teachers",
    }
    values = algebra.product_of(product)
    if values in layers and values.size == size:
        return layers[values], ONE
    match values:
        case Call(name, (Call("index", (Symbol() as fields, Constant(index))),)) if size == 1:
            if name in graph.activations and (layer := layers.get(call(name, fields))):
                return layer, call("vector", *(float(i == index) for i in range(fields.size)))
    return None


def _combination(graph: Graph, formula: Formula) -> Combination | None:
    coefficients, name = Combination()._asdict(), algebra.product_name(formula)
    for product, coefficient in summands(formula, graph.random_inputs).items():
        inner_coefficient: Formula = ONE
        match product:
            case (Call("sum", (units,)),):
                inner_coefficient, unit_factors = factors(units, graph.random_inputs)
                term = _layer_weights(graph, unit_factors, units.size)
            case (Symbol("zeta"),):
                term = "noise", ONE
            case _:
                term = _layer_weights(graph, product, 1)
        if term is None or coefficient.size > 1:
            return None
        layer, weights = term
        weights = multiply(multiply(coefficient, inner_coefficient, name), weights, name)
        coefficients[layer] = algebra.add(coefficients[layer], weights)
    return Combination(**coefficients)


class FactoredLine(NamedTuple):
    """The line offset + factor · (a combination) · g(h), where g is σ or σ′, and the offset and the
    factor are coefficients. The factor may be a mask: where it is 0, the combination's coefficients
    need not have a value."""

    offset: Formula
    factor: Formula
    combination: Combination


class FactoredStep(NamedTuple):
    """A step in which dw has g = σ′ and no offset, and each variable's change has g = σ."""

    dw: FactoredLine
    changes: dict[str, FactoredLine]


def _factored_line(graph: Graph, formula: Formula, function: str) -> FactoredLine | None:
    """Return the formula as a `FactoredLine` whose g is the function of this name."""
    terms, g = summands(formula, graph.random_inputs), call(function, graph.student_fields)
    offset = terms.pop((), ZERO)
    match list(terms.items()):
        case [((first, second), factor)] if g in (first, second):
            combination = _combination(graph, second if first == g else first)
            return combination and FactoredLine(offset, factor, combination)
    return None


def _factored_change(graph: Graph, formula: Formula) -> FactoredLine | None:
    """Return a variable's change as a `FactoredLine`. One that reads no sample is all offset."""
    if not formula.symbols & graph.random_inputs:
        return FactoredLine(formula, ZERO, Combination())
    return _factored_line(graph, formula, "sigma") if formula.size == graph.p else None


@functools.lru_cache(maxsize=1024)
def factored_step(graph: Graph) -> FactoredStep | None:
    """Return the step in factored form, if it has one fresh input, if dw and the variables' changes
    have that form, and if no sample changes its decay or its part A along the units' weights."""
    step = graph.step
    if step.input_count > 1 or not all(
        algebra.is_short(x) for x in (step.dw, *step.changes.values())
    ):
        return None
    if any(x and x.symbols & graph.random_inputs for x in (step.decay, *step.along_rows.values())):
        return None
    dw = _factored_line(graph, graph.step.dw, derivative_name("sigma"))
    changes = {
        name: _factored_change(graph, formula) for name, formula in graph.step.changes.items()
    }
    recognised = {name: change for name, change in changes.items() if change}
    if dw is None or dw.offset != ZERO or recognised != changes:
        return None
    return FactoredStep(dw, recognised)


class SquaredCombination(NamedTuple):
    """The measure factor · (a combination)², where the factor is a coefficient. It may be a mask,
    as in a `FactoredLine`."""

    factor: Formula
    combination: Combination


@functools.lru_cache(maxsize=1024)
def squared_combination(graph: Graph, line: str) -> SquaredCombination | None:
    """Return the line of this name as a `SquaredCombination`, which the default risk is."""
    formula = graph.line(line)
    if formula.size > 1 or not algebra.is_short(formula):
        return None
    match factors(formula, graph.random_inputs):
        case factor, [Call("^", (gap, Constant(2)))]:
            combination = _combination(graph, gap)
            return combination and SquaredCombination(factor, combination)
    return None


@functools.lru_cache(maxsize=1024)
def network_weights(graph: Graph, line: str) -> Combination | None:
    """Return the line of this name as a combination, if it is one layer's sum with no noise."""
    is_candidate = line in graph and algebra.is_short(graph.line(line))
    network = _combination(graph, graph.line(line)) if is_candidate else None
    if network is None or network.noise != ZERO:
        return None
    has_one_layer = (network.students == ZERO) != (network.teachers == ZERO)
    return network if has_one_layer else None


def output_weights(graph: Graph) -> Formula | None:
    """Return u, if the output f is the students' network Σ_j u_j σ(h_j)."""
    output = network_weights(graph, "f")
    return output.students if output and output.teachers == ZERO else None


def label_weights(graph: Graph) -> Formula | None:
    """Return v, if the noiseless label y0 is the teachers' network Σ_r v_r σ*(z_r), and if v stays
    the same during a run."""
    label = network_weights(graph, "y0")
    if label is None or label.students != ZERO:
        return None
    return label.teachers if label.teachers.symbols <= graph.parameters.keys() else None


@functools.lru_cache(maxsize=1024)
def label_formula(graph: Graph) -> Formula | None:
    """Return the label y0, if it is a formula in the symbols z1, z2, … and zeta."""

    def name_field(node: Formula) -> Formula:
        match node:
            case Symbol("z") if graph.k == 1:  # The graph takes no index into a single entry.
                return Symbol("z1")
            case Call("index", (Symbol("z"), Constant(index))):
                return Symbol(f"z{index + 1:.0f}")
        return node

    if "y0" not in graph or not algebra.is_short(graph.line("y0")):
        return None
    formula = map_nodes(graph.line("y0"), name_field)
    has_only_fields = graph.line("y0").symbols <= {"z", "zeta"} and "z" not in formula.symbols
    return formula if has_only_fields and arrays.is_scalar(formula) else None


class OutputFunction(NamedTuple):
    """A number times a function of the output f. The function is written as an activation is."""

    factor: float
    function: str


class LabelMeasure(NamedTuple):
    """The measure A(f) + B(f)·y0 + c·y0², where f is the students' network and the label y0 is a
    formula or a network. Its mean needs the label together with only one field at a time.

    That holds in two cases. For the squared error (y0 − f)², B is linear, and so the label meets
    each student apart. And if σ is linear, then f is itself one normal field.
    """

    is_squared_error: bool
    alone: OutputFunction  # A.
    times_label: OutputFunction  # B.
    times_square: float  # c.


def _output_function(formula: Formula) -> OutputFunction | None:
    factor, product = factors(formula, {_OUTPUT.name})
    function = substitute(algebra.product_of(product), _OUTPUT, _X)
    if not _is_regular(function):
        return None
    return OutputFunction(arrays.constant_value(factor), printing.as_text(function))


@functools.lru_cache(maxsize=1024)
def label_measure(graph: Graph, line: str) -> LabelMeasure | None:
    """Return the line of this name as a `LabelMeasure`. It must be linear in y0, or be the square
    of a line in which y0 has a constant coefficient."""
    if not (output_weights(graph) and (label_formula(graph) or label_weights(graph))):
        return None
    formula = graph.line(line, _LABEL.name, _OUTPUT.name)  # Those two stay as symbols.
    gaps = call("-", _LABEL, _OUTPUT), call("-", _OUTPUT, _LABEL)
    is_squared_error = formula in [call("^", gap, 2) for gap in gaps]
    if not (is_squared_error or graph.activations["sigma"] == "linear"):
        return None
    reads_only_those = formula.symbols <= {_LABEL.name, _OUTPUT.name}
    if not (reads_only_those and arrays.is_scalar(formula) and algebra.is_short(formula)):
        return None
    linear_part, is_square = formula, False
    match formula:
        case Call("^", (base, Constant(2))):
            linear_part, is_square = base, True
    terms = summands(linear_part, {_LABEL.name})
    intercept, slope = terms.pop((), ZERO), terms.pop((_LABEL,), ZERO)
    if terms or (is_square and slope.symbols):
        return None
    times_square = 0.0
    if is_square:
        number = arrays.constant_value(slope)
        times_square = number**2
        intercept, slope = call("^", intercept, 2), multiply(Constant(2 * number), intercept)
    alone, times_label = _output_function(intercept), _output_function(slope)
    if alone is None or times_label is None:
        return None
    return LabelMeasure(is_squared_error, alone, times_label, times_square)


def has_factored_step(model: Model) -> bool:
    """Return whether the step's means come from averages of activations, and not from samples."""
    return factored_step(graph_of(model)) is not None


@functools.lru_cache(maxsize=1024)
def _is_reducible(graph: Graph) -> bool:
    step = factored_step(graph)
    if step is None or not treats_students_alike(graph) or "norm2" in graph.step.reads:
        return False
    # A change that reads no sample is evaluated for all p students, and not for the kept ones.
    if any(change.factor == ZERO for change in step.changes.values()):
        return False
    if graph.step.along_students or graph.step.along_teachers:
        return False
    coefficients = [x for x in (graph.step.decay, graph.step.along_self) if x]
    for line in step.dw, *step.changes.values():
        coefficients += [line.offset, line.factor, *line.combination]
    # A sum in a coefficient would count the students that are kept, and not all of them.
    if any(isinstance(node, Call) and node.name == "sum" for node in nodes(coefficients)):
        return False
    return all([*variable_dims(graph, name)] == ["student"] for name in graph.first_values)


def is_reducible(model: Model) -> bool:
    """Return whether a few students can stand, in the ODE, for others that start like them."""
    return _is_reducible(graph_of(model))


def has_network_risk(model: Model) -> bool:
    """Return whether the risk, and any other measure, is a `SquaredCombination`."""
    return all(squared_combination(graph_of(model), name) for name in measure_names(model))


def _activation_set(model: Model) -> set[AnyActivation]:
    return set(activations_of(graph_of(model)))


def _has_exact_averages(model: Model) -> bool:
    """Return whether both activations are erf, or both are polynomials."""
    both = _activation_set(model)
    return both == {"erf"} or all(map(activations.coefficients, both))


def has_factored_erf_step(model: Model) -> bool:
    return _activation_set(model) == {"erf"} and has_factored_step(model)


def has_closed_drift(model: Model) -> bool:
    """Return whether the ODE's right side is exact. If not, it needs quadrature or samples."""
    return _has_exact_averages(model) and has_factored_step(model)


def has_closed_risk(model: Model) -> bool:
    """Return whether the risk, and any other measure, is exact."""
    is_closed = _has_exact_averages(model) or _activation_set(model) <= {"relu", "linear"}
    return is_closed and has_network_risk(model)
