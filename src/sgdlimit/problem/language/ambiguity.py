"""Refusing lines that could stand for two different algorithms. Each error says how to write both.

A *line* is one of a model's equations. A step adds dw_j·x/√d to student j's weights, for the input
x, and the line `decay` shrinks them. The *schedule* is a factor on the learning rates over time.

There are two sources of doubt. First, the schedule and momentum act on the line dw alone. So a
learning rate in any other line of the step does not follow them, though a reader may well expect it
to. Second, the default dw is the loss's gradient in the students' fields h, which is not its whole
gradient in the weights if the loss also reads an overlap or a squared length `norm2`.

In this file `own` holds the names of the lines that the user wrote. `validation` calls `check`.
"""

from collections.abc import Container, Mapping
from typing import NamedTuple

from sgdlimit.problem.formulas.tree import Call, Formula, Symbol, nodes
from sgdlimit.problem.keys import ModelKeys
from sgdlimit.problem.language import equations
from sgdlimit.problem.language.expansion import LineError
from sgdlimit.problem.language.graph import Graph

_DEFAULT_DW = "dw = -gamma*grad(loss, h)"
_LINEAR_OPERATIONS = ("+", "-", "negative", "sum", "mean", "vector")


class _RateUse(NamedTuple):
    """How a formula uses a learning rate, and the *correction* (`schedule` or `momentum`) that
    turns it into the rate which the weights feel."""

    # Some term reads the rate with no correction.
    has_bare_rate: bool = False
    # That bare rate is more than a factor on its term.
    is_nonlinear: bool = False
    # The formula is a function of the correction, or has a factor of it that no rate has used up.
    is_corrected: bool = False


def _use_in_call(node: Call, operands: list[_RateUse]) -> _RateUse:
    """Return how an operation uses the rate, from how its operands do."""
    bare_places = [place for place, use in enumerate(operands) if use.has_bare_rate]
    if node.name in ("*", "/") and any(use.is_corrected for use in operands):
        return _RateUse(is_corrected=not bare_places)  # A bare rate uses the correction up.
    if node.name in ("/", "index", "grad"):
        is_linear = bare_places == [0]
    else:
        is_linear = node.name in _LINEAR_OPERATIONS or (node.name == "*" and len(bare_places) == 1)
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


def has_factor(formula: Formula, name: str, lines: Mapping[str, Formula]) -> bool:
    """Return whether the value of this name is a factor on every term of the formula.

    The search goes through any of `lines` that the formula reads. Each may read only earlier ones.
    """
    multiples: set[Formula] = {Symbol(name)}
    for node in nodes([*lines.values(), formula]):
        match node:
            case Symbol(line) if line in lines:
                is_multiple = lines[line] in multiples
            case Call("*" | "chain", operands):  # Only a line with grad worked out has "chain".
                is_multiple = not multiples.isdisjoint(operands)
            case Call("/" | "index" | "grad", (first, *_)):
                is_multiple = first in multiples
            case Call(function, operands) if function in _LINEAR_OPERATIONS:
                is_multiple = multiples.issuperset(operands)
            case _:
                is_multiple = False
        if is_multiple:
            multiples.add(node)
    return formula in multiples


def _unscheduled_lines(graph: Graph, own: Container[str]) -> list[str]:
    """Return which of `decay`, and of the changes dv of variables v, are the user's own lines."""
    return [name for name in ("decay", *(f"d{x}" for x in graph.changes)) if name in own]


def _check_schedule(graph: Graph, own: Container[str]) -> None:
    """Refuse a learning rate that the schedule would miss, or would multiply twice."""
    for rate in "gamma", "gamma_second":
        uses = _rate_uses(graph.lines, rate, correction="schedule")
        advice = (
            f"write schedule*{rate} for a rate that follows the schedule, or a parameter in place "
            f"of {rate} for one that does not"
        )
        for name in _unscheduled_lines(graph, own):
            if uses[name].has_bare_rate:
                raise LineError(
                    name, f"{name} reads {rate}, but the schedule multiplies only dw; {advice}"
                )
        if "dw" in own and uses["dw"].is_nonlinear:
            raise LineError(
                "dw",
                f"the schedule multiplies dw as a whole, but {rate} is more than a factor on it; "
                f"inside dw, {advice}",
            )
    if "dw" in own and has_factor(graph.lines["dw"], "schedule", graph.lines):
        raise LineError(
            "dw",
            "the schedule multiplies dw already, so this would apply it twice; leave it out of dw "
            "to apply it once, and square the schedule itself if you want its square",
        )


def _check_momentum(graph: Graph, own: Container[str]) -> None:
    """Refuse γ in a line that momentum does not strengthen as it does dw."""
    uses = _rate_uses(graph.lines, "gamma", correction="momentum")
    factor = "schedule*gamma" if graph.has_schedule else "gamma"
    for name in _unscheduled_lines(graph, own):
        if uses[name].has_bare_rate:
            raise LineError(
                name,
                f"{name} reads gamma, but momentum acts only on dw, which it makes 1/(1 - momentum)"
                f" times as strong; write {factor}/(1 - momentum) for a rate that keeps pace with "
                "dw, or a parameter in place of gamma for one that does not",
            )


def _check_default_dw(keys: ModelKeys, graph: Graph, own: Container[str]) -> None:
    """Refuse the default step where it cannot be the loss's whole gradient in the weights."""
    for overlap in graph.overlaps:
        if graph.has_slope("loss", overlap):
            raise LineError(
                "loss",
                f"the loss depends on {overlap.name}, whose gradient would move a student along "
                f"other weights, and a step cannot; add the line {_DEFAULT_DW} to hold the "
                "overlaps fixed in the gradient, or write norm2 for a student's own squared length",
            )
    if not graph.has_slope("loss", Symbol("norm2", graph.p)):
        return
    term = equations.NORM2_DECAY
    if keys.momentum:
        decay_key = "weight_decay + " if keys.weight_decay else ""
        raise LineError(
            "loss",
            "the loss depends on norm2, and momentum cannot carry that part of its gradient; add "
            f"the lines {_DEFAULT_DW}; decay = {decay_key}{term}/(1 - momentum) to apply it at "
            "once, which has the same ODE, or only the first to leave it out",
        )
    if "decay" in own:
        raise LineError(
            "decay",
            "the loss depends on norm2, and it is unclear whether this decay has that part of its "
            f"gradient; add the line {_DEFAULT_DW}, and then write decay = … + {term} for the "
            "whole gradient, or keep decay as it is to add nothing",
        )


def check(keys: ModelKeys, own: Container[str]) -> None:
    """Raise a `LineError` if the user's `own` lines can be read in two ways beside these keys."""
    graph = equations.graph_of(keys)
    if keys.gamma and "dw" not in own:
        _check_default_dw(keys, graph, own)
    if graph.has_schedule:
        _check_schedule(graph, own)
    if keys.momentum:
        _check_momentum(graph, own)
