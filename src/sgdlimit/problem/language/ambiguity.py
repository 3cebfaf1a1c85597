"""Refusing lines that could stand for two different algorithms. Each error says how to write both.

A *line* is one of a model's equations. The line dW, or else dw, moves the students' weights, and
the line `decay` shrinks them. The *schedule* is a factor on the learning rates over time.

There are three sources of doubt. First, the schedule and momentum act on the line dW or dw alone.
So a learning rate in any other line of the step does not follow them, though a reader may well
expect it to. Second, a loss that reads an overlap or a squared length `norm2` has a gradient along
the weights, which a user's own `decay` may or may not be meant to supply. Third, the default lines
read the input x, though the user's may read another.

In this file `own` holds the names of the lines that the user wrote. `validation` calls `check`.
"""

from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

from sgdlimit.problem.formulas.algebra import ZERO
from sgdlimit.problem.formulas.lines import LineError
from sgdlimit.problem.formulas.tree import Call, Formula, Symbol, nodes
from sgdlimit.problem.keys import ModelKeys
from sgdlimit.problem.language import equations
from sgdlimit.problem.language.graph import Graph

_DEFAULT_DW = "dw = -gamma*grad(loss, h)"
# A line as it was written has more functions than `structural.is_linear` knows.
_LINEAR_OPERATIONS = ("+", "-", "negative", "sum", "mean", "vector", "concatenate")
# These are linear in their first operand.
_LINEAR_IN_FIRST = {"/", "index", "grad", ".T", "transpose", "diag", "trace", "tril", "triu"}
_LINEAR_IN_FIRST |= {"cumsum", "roll", "stop_gradient", "take", "add_at"}
_PRODUCTS = ("*", "@", "outer", "chain")  # Only a line with grad worked out has "chain".


class _RateUse(NamedTuple):
    """How a formula uses a learning rate, and the *correction* (`schedule` or `momentum`) that
    turns it into the rate which the weights feel."""

    # Some term reads the rate with no correction.
    has_bare_rate: bool = False
    # That bare rate is more than a factor on its term.
    is_nonlinear: bool = False
    # The formula is a function of the correction, or has a spare factor of it, with no rate.
    is_corrected: bool = False


def _use_in_call(node: Call, operands: list[_RateUse]) -> _RateUse:
    """Return how an operation uses the rate, from how its operands do."""
    bare_places = [place for place, use in enumerate(operands) if use.has_bare_rate]
    if node.name in (*_PRODUCTS, "/") and any(use.is_corrected for use in operands):
        return _RateUse(is_corrected=not bare_places)  # schedule*gamma is neither bare nor spare.
    if node.name in _LINEAR_IN_FIRST:
        is_linear = bare_places == [0]
    elif node.name == "where":
        is_linear = 0 not in bare_places
    else:
        is_linear = node.name in _LINEAR_OPERATIONS or (
            node.name in _PRODUCTS and len(bare_places) == 1
        )
    is_nonlinear = not is_linear or any(use.is_nonlinear for use in operands)
    varying = [use for use, operand in zip(operands, node.operands, strict=True) if operand.symbols]
    return _RateUse(
        has_bare_rate=bool(bare_places),
        is_nonlinear=bool(bare_places) and is_nonlinear,
        is_corrected=bool(varying) and all(use.is_corrected for use in varying),
    )


def _rate_uses(lines: Mapping[str, Formula], rate: str, correction: str) -> dict[str, _RateUse]:
    """Return each line's use of the rate, through all the lines that it reads."""
    by_name = {rate: _RateUse(has_bare_rate=True), correction: _RateUse(is_corrected=True)}
    for name, line in lines.items():
        uses: dict[Formula, _RateUse] = {}
        for node in nodes([line]):
            if isinstance(node, Call):
                uses[node] = _use_in_call(node, [uses[operand] for operand in node.operands])
            elif isinstance(node, Symbol):
                uses[node] = by_name.get(node.name, _RateUse())
            else:
                uses[node] = _RateUse()
        by_name.setdefault(name, uses[line])
    return by_name


def _are_multiples(terms: Iterable[Formula], multiples: Container[Formula]) -> bool:
    """Return whether there are terms, apart from zeros and an axis, and all are such multiples."""
    counted = [
        x for x in terms if x != ZERO and not (isinstance(x, Call) and x.name in ("zeros", "axis"))
    ]
    return bool(counted) and all(term in multiples for term in counted)


def has_factor(formula: Formula, name: str, lines: Mapping[str, Formula]) -> bool:
    """Return whether the value of this name is a factor on every term of the formula.

    The search goes through any of `lines` that the formula reads. Each may read only earlier ones.
    """
    multiples: set[Formula] = {Symbol(name)}
    for node in nodes([*lines.values(), formula]):
        match node:
            case Symbol(line) if line in lines:
                is_multiple = lines[line] in multiples
            case Call(function, operands) if function in _PRODUCTS:
                is_multiple = not multiples.isdisjoint(operands)
            case Call(function, (first, *_)) if function in _LINEAR_IN_FIRST:
                is_multiple = first in multiples
            case Call(function, operands) if function in _LINEAR_OPERATIONS:
                is_multiple = _are_multiples(operands, multiples)
            case Call("where", (_, *choices)):
                is_multiple = _are_multiples(choices, multiples)
            case _:
                is_multiple = False
        if is_multiple:
            multiples.add(node)
    return formula in multiples


def _unscheduled_lines(graph: Graph, own: Container[str]) -> list[str]:
    """Return which of `decay`, and of the changes dv of variables v, are the user's own lines."""
    return [name for name in ("decay", *(f"d{x}" for x in graph.step.changes)) if name in own]


def _check_schedule(graph: Graph, own: Container[str]) -> None:
    """Refuse a learning rate that the schedule would miss, or would multiply twice."""
    step = graph.step_line
    for rate in "gamma", "gamma_second":
        uses = _rate_uses(graph.lines, rate, correction="schedule")
        advice = (
            f"write schedule*{rate} for a rate that follows the schedule, or a parameter in place "
            f"of {rate} for one that does not"
        )
        for name in _unscheduled_lines(graph, own):
            if uses[name].has_bare_rate:
                raise LineError(
                    name, f"{name} reads {rate}, but the schedule multiplies only {step}; {advice}"
                )
        if step in own and uses[step].is_nonlinear:
            raise LineError(
                step,
                f"the schedule multiplies {step} as a whole, but {rate} is more than a factor on "
                f"it; inside {step}, {advice}",
            )
    if step in own and has_factor(graph.lines[step], "schedule", graph.lines):
        raise LineError(
            step,
            f"the schedule multiplies {step} already, so this would apply it twice; leave it out "
            f"of {step} to apply it once, and square the schedule itself if you want its square",
        )


def _check_momentum(graph: Graph, own: Container[str]) -> None:
    """Refuse γ in a line that momentum does not strengthen as it does dw."""
    uses = _rate_uses(graph.lines, "gamma", correction="momentum")
    factor = "schedule*gamma" if graph.has_schedule else "gamma"
    for name in _unscheduled_lines(graph, own):
        if uses[name].has_bare_rate:
            raise LineError(
                name,
                f"{name} reads gamma, but momentum acts only on {graph.step_line}, which it makes "
                f"1/(1 - momentum) times as strong; write {factor}/(1 - momentum) for a rate that "
                "keeps pace with it, or a parameter in place of gamma for one that does not",
            )


def _check_default_step(keys: ModelKeys, graph: Graph, own: Container[str]) -> None:
    """Refuse the default step where it may not be meant as the loss's whole gradient, or cannot."""
    names = [name for name in ("norm2", "Q", "M") if graph.loss_has_slope_in(name)]
    if graph.step_line == "dw" and (names or "W" in equations.weights_in_loss(keys)):
        name = names[0] if names else "W"
        raise LineError(
            "loss",
            f"the loss depends on {name}, so the default step is dW = {equations.GRADIENT_STEP}, "
            f"but W or dW is a name of your own; rename it, or add the line {_DEFAULT_DW} to "
            f"hold {name} fixed in the gradient",
        )
    if names and "decay" in own:
        raise LineError(
            "decay",
            f"the loss depends on {names[0]}, and it is unclear whether this decay has that part "
            f"of its gradient; add the line dW = {equations.GRADIENT_STEP} for the whole gradient "
            f"beside the decay, or {_DEFAULT_DW} to add nothing to it",
        )


def _check_one_input(graph: Graph, own: Container[str]) -> None:
    """Refuse a default label beside an output on another input than x, and the reverse. The two
    would be independent, which is far more often a slip than meant."""
    for line, default in ("f", "y0"), ("y0", "f"):
        if not (line in own and default not in own and line in graph and default in graph):
            continue
        first, second = (set(graph.inputs_in([graph.line(name)])) for name in (line, default))
        if first and second and first.isdisjoint(second):
            raise LineError(
                line,
                f"{line} reads another input than the default line {default} does, which reads x; "
                f"call that input x, or write a line {default} to say which it reads",
            )


def check(keys: ModelKeys, own: Container[str]) -> None:
    """Raise a `LineError` if the user's `own` lines can be read in two ways beside these keys."""
    graph = equations.graph_of(keys)
    if keys.gamma and graph.step_line not in own:
        _check_default_step(keys, graph, own)
    _check_one_input(graph, own)
    if graph.has_schedule:
        _check_schedule(graph, own)
    if keys.momentum:
        _check_momentum(graph, own)
