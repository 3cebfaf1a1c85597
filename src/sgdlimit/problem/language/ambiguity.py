"""Refusing lines that could stand for two different algorithms. Each error says how to write both.

The schedule and momentum act on dw alone. So a learning rate in any other line of the step does not
follow them, though a reader may well expect it to.
"""

from collections.abc import Container, Mapping
from typing import NamedTuple

from sgdlimit.problem.formulas.tree import Call, Formula, Symbol, nodes
from sgdlimit.problem.keys import Keys
from sgdlimit.problem.language import equations
from sgdlimit.problem.language.expansion import LineError
from sgdlimit.problem.language.graph import Graph

_DEFAULT_DW = "dw = -gamma*grad(loss, h)"
_SUMS = ("+", "-", "negative", "sum", "mean", "vector")


class _Use(NamedTuple):
    """How a formula uses a learning rate, and the *correction* (`schedule` or `momentum`) that
    makes it the rate which the weights feel."""

    has_bare_rate: bool = False  # Some term reads the rate with no correction.
    is_nonlinear: bool = False  # That rate is more than a factor on the term.
    is_corrected: bool = (
        False  # It is a function of the correction, or has a spare one as a factor.
    )


def _use_in_call(node: Call, operands: list[_Use]) -> _Use:
    bare = [place for place, each in enumerate(operands) if each.has_bare_rate]
    if node.name in ("*", "/") and any(each.is_corrected for each in operands):
        return _Use(is_corrected=not bare)  # One correction serves one rate.
    if node.name in ("/", "index", "grad"):
        is_linear = bare == [0]
    else:
        is_linear = node.name in _SUMS or (node.name == "*" and len(bare) == 1)
    varying = [use for use, each in zip(operands, node.operands, strict=True) if each.symbols]
    return _Use(
        has_bare_rate=bool(bare),
        is_nonlinear=bool(bare) and (not is_linear or any(x.is_nonlinear for x in operands)),
        is_corrected=bool(varying) and all(each.is_corrected for each in varying),
    )


def _uses(lines: Mapping[str, Formula], rate: str, correction: str) -> dict[str, _Use]:
    """Return each line's use of the rate, through all the lines that it reads."""
    named = {rate: _Use(has_bare_rate=True), correction: _Use(is_corrected=True)}
    for name, line in lines.items():
        uses: dict[Formula, _Use] = {}
        for node in nodes([line]):
            if isinstance(node, Call):
                uses[node] = _use_in_call(node, [uses[each] for each in node.operands])
            else:
                uses[node] = named.get(node.name, _Use()) if isinstance(node, Symbol) else _Use()
        named.setdefault(name, uses[line])
    return named


def _has_factor(formula: Formula, name: str, lines: Mapping[str, Formula]) -> bool:
    """Return whether the value of this name is a factor on the whole formula."""
    holders: set[Formula] = {Symbol(name)}
    for node in nodes([*lines.values(), formula]):
        match node:
            case Symbol(line) if line in lines:
                is_held = lines[line] in holders
            case Call("*", operands):
                is_held = not holders.isdisjoint(operands)
            case Call("/" | "index" | "grad", (first, *_)):
                is_held = first in holders
            case Call(function, operands) if function in _SUMS:
                is_held = holders.issuperset(operands)
            case _:
                is_held = False
        if is_held:
            holders.add(node)
    return formula in holders


def _unscheduled_lines(graph: Graph, own: Container[str]) -> list[str]:
    """Return the user's lines of the step on which neither the schedule nor momentum acts."""
    return [name for name in ("decay", *(f"d{x}" for x in graph.changes)) if name in own]


def _check_schedule(graph: Graph, own: Container[str]) -> None:
    for rate in "gamma", "gamma_second":
        uses = _uses(graph.lines, rate, "schedule")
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
    if "dw" in own and _has_factor(graph.lines["dw"], "schedule", graph.lines):
        raise LineError(
            "dw",
            "the schedule multiplies dw already, so this would apply it twice; leave it out of dw "
            "to apply it once, and square the schedule itself if you want its square",
        )


def _check_momentum(graph: Graph, own: Container[str]) -> None:
    uses = _uses(graph.lines, "gamma", "momentum")
    factor = "schedule*gamma" if graph.has_schedule else "gamma"
    for name in _unscheduled_lines(graph, own):
        if uses[name].has_bare_rate:
            raise LineError(
                name,
                f"{name} reads gamma, but momentum acts only on dw, which it makes 1/(1 - momentum)"
                f" times as strong; write {factor}/(1 - momentum) for a rate that keeps pace with "
                "dw, or a parameter in place of gamma for one that does not",
            )


def _check_default_dw(keys: Keys, graph: Graph, own: Container[str]) -> None:
    """The default step is the loss's whole gradient in the weights, or else it is refused."""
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
        kept = "weight_decay + " * bool(keys.weight_decay)
        raise LineError(
            "loss",
            "the loss depends on norm2, and momentum cannot carry that part of its gradient; add "
            f"the lines {_DEFAULT_DW}; decay = {kept}{term}/(1 - momentum) to apply it at once, "
            "which has the same ODE, or only the first to leave it out",
        )
    if "decay" in own:
        raise LineError(
            "decay",
            "the loss depends on norm2, and it is unclear whether this decay has that part of its "
            f"gradient; add the line {_DEFAULT_DW}, and then write decay = … + {term} for the "
            "whole gradient, or keep decay as it is to add nothing",
        )


def check(keys: Keys, own: Container[str]) -> None:
    """Raise a `LineError` if the user's `own` lines can be read in two ways beside these keys."""
    graph = equations.graph_of(keys)
    if keys.gamma and "dw" not in own:
        _check_default_dw(keys, graph, own)
    if graph.has_schedule:
        _check_schedule(graph, own)
    if keys.momentum:
        _check_momentum(graph, own)
