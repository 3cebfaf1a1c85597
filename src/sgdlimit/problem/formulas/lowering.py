"""A formula's values in a kernel, for the CPU or for the GPU."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from sgdlimit.kernels import special
from sgdlimit.kernels.lanes import WIDTH
from sgdlimit.kernels.primitives import (
    Buffer,
    Operand,
    Value,
    Variable,
    equal,
    local,
    loop,
    maximum,
    minimum,
    real,
    sqrt,
    where,
)
from sgdlimit.problem.formulas import arrays
from sgdlimit.problem.formulas.tree import Call, Constant, Formula, nodes

FUNCTION_COST = 30
_HIGHEST_WHOLE_POWER = 1000


@dataclass(frozen=True, eq=False)
class Repeated:
    """A number, or a vector whose entries are all that number."""

    value: Any

    def __getitem__(self, index: object) -> Any:
        return self.value


Vector: TypeAlias = Buffer | Repeated
Functions: TypeAlias = Mapping[str, Callable[..., Value]]

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "negative": operator.neg,
}


def _keeping_nan(choose: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    """Make `minimum` or `maximum` give NaN if its second operand is NaN, as for its first."""
    return lambda x, y: where(equal(y, y), choose(x, y), y)


# Each is NaN if an operand is, so that a line which has lost its value cannot go unnoticed.
_FUNCTIONS: Functions = {
    "/": operator.truediv,
    "^": special.any_power,
    "coin": lambda chance, uniform: where(uniform <= chance, 1, where(uniform > chance, 0, chance)),
    "chain": lambda x, y: where(equal(x, 0) | equal(y, 0), 0, x * y),
    "exp": special.any_exp,
    "log": special.any_log,
    "sqrt": sqrt,
    "abs": abs,
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, abs(x))),
    "step": lambda x: where(x > 0, 1, where(x <= 0, 0, x)),
    "relu": lambda x: where(x < 0, 0, x),
    "softplus": special.softplus,
    "log_softplus": special.log_softplus,
    "tanh": special.tanh,
    "sech2": special.sech2,
    "sigmoid": special.sigmoid,
    "erf": lambda x: special.normal_erf(x * math.sqrt(2)),
    "normal_erf": special.normal_erf,
    "bell": special.bell,
    "sin": lambda x: special.any_sincos(x)[0],
    "cos": lambda x: special.any_sincos(x)[1],
    "arctan": special.arctan,
    "min": _keeping_nan(minimum),
    "max": _keeping_nan(maximum),
    "larger": maximum,
}
_REDUCTIONS: Functions = {"sum": operator.add, "largest": maximum}
_OF_WHOLE_VECTORS = (*_REDUCTIONS, "index", "vector", "ones")


def cost_in_additions(parts: Iterable[Formula]) -> int:
    """About how many additions it is worth to compute these parts from their operands."""
    choices = "chain", "coin", "step", "sign", "relu", "min", "max", "larger"
    cheap = *_ARITHMETIC, *_OF_WHOLE_VECTORS, *choices
    total = 0
    for part in parts:
        if isinstance(part, Call):
            is_cheap = part.name in cheap or isinstance(part.operands[-1], Constant)
            entries = part.operands[0].size if part.name in _REDUCTIONS else part.size
            total += entries * (1 if is_cheap else FUNCTION_COST)
    return total


def _whole_power(x: Value, power: int) -> Operand:
    """Unlike other powers, it has a value for a negative x."""
    if power <= 0:
        return 1 / _whole_power(x, -power) if power else 1.0
    half = _whole_power(x, power // 2)
    return half * half * x if power % 2 else half * half


def _entry(node: Call, operands: Sequence[Operand], functions: Functions) -> Operand:
    """One entry of the node, from the same entry of its operands."""
    first, last = operands[0], operands[-1]
    if node.name in _ARITHMETIC:
        return _ARITHMETIC[node.name](*operands)  # type: ignore[no-any-return]
    if node.name == "/" and not isinstance(last, Value) and last != 0:
        return first * (1 / last)
    if node.name == "hermite":
        order = int(arrays.constant_value(node.operands[0]))
        return special.polynomial(arrays.hermite_coefficients(order), real(last))
    if node.name == "^":
        power = arrays.whole_number(node.operands[1])
        if power is not None and abs(power) <= _HIGHEST_WHOLE_POWER:
            return _whole_power(real(first), power)
    return {**_FUNCTIONS, **functions}[node.name](*map(real, operands))


class _Computation:
    """Each vector is found in the first loop that can have it. So σ and σ′ share one loop, and the
    compiler shares their work."""

    def __init__(
        self, known: Mapping[Formula, Vector], functions: Functions, lanes_are_units: bool
    ) -> None:
        self.found = dict(known)
        self._functions, self._lanes_are_units = functions, lanes_are_units

    def _new_vector(self, size: int) -> Buffer:
        return local("vector", size, is_wide=not self._lanes_are_units)

    def without_a_loop_over_entries(self, node: Call) -> Vector:
        operands = [self.found[each] for each in node.operands]
        if node.name in _REDUCTIONS:
            total = Variable(node.name, real(operands[0][0]))
            for i in loop(1, node.operands[0].size):
                total.value = _REDUCTIONS[node.name](total.value, operands[0][i])
            return Repeated(total.value)
        if node.name == "index":
            return Repeated(operands[0][int(operands[1][0])])
        if node.name == "ones":
            return Repeated(1.0)
        if node.name == "vector":
            vector = self._new_vector(node.size)
            for i, entry in enumerate(operands):
                vector[i] = entry[0]
            return vector
        return Repeated(_entry(node, [each[0] for each in operands], self._functions))

    def in_one_loop(self, group: Sequence[Call], wanted: set[Formula]) -> None:
        """For vectors of one size, of which only those that are `wanted` later are stored."""
        size = group[0].size
        count = math.ceil(size / WIDTH) if self._lanes_are_units else size

        def by_turn(vector: Any, of_size: int = size) -> Any:
            """What the loop takes of it in each turn."""
            if isinstance(vector, Repeated) or of_size == 1:
                return Repeated(vector[0])
            return vector.reshape(count, WIDTH).in_lanes() if self._lanes_are_units else vector

        stored = {node: self._new_vector(size) for node in group if node in wanted}
        for i in loop(count):
            entries: dict[Formula, Operand] = {}
            for node in group:
                operands = [
                    entries[x] if x in entries else by_turn(self.found[x], x.size)[i]
                    for x in node.operands
                ]
                entries[node] = _entry(node, operands, self._functions)
                if node in stored:
                    by_turn(stored[node])[i] = entries[node]
        self.found.update(stored.items())


def compute(
    formulas: Sequence[Formula],
    known: Mapping[Formula, Vector],
    functions: Functions | None = None,
    lanes_are_units: bool = False,
) -> list[Vector]:
    """`known` has the symbols, and any other node that need not be computed again.

    With `lanes_are_units`, vectors are not wide, and are computed a group of entries at a time.
    """
    computation = _Computation(known, functions or {}, lanes_are_units)
    found, waiting = computation.found, []
    for node in nodes(formulas, known):
        if not node.symbols and arrays.is_scalar(node):
            found[node] = Repeated(arrays.constant_value(node))
        elif isinstance(node, Call):
            waiting.append(node)
        else:
            raise KeyError(node)
    while waiting:
        group: dict[Call, None] = {}
        for node in waiting:
            if node.size == 1 or node.name in _OF_WHOLE_VECTORS:
                if all(each in found for each in node.operands):
                    found[node] = computation.without_a_loop_over_entries(node)
            elif all(each in found or each in group for each in node.operands):
                group |= {node: None} if node.size == next(iter(group), node).size else {}
        waiting = [node for node in waiting if node not in found and node not in group]
        if group:
            later = (operand for node in waiting for operand in node.operands)
            computation.in_one_loop(list(group), {*formulas, *later})
    return [found[formula] for formula in formulas]
