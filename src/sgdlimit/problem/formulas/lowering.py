"""Lowering formulas into a kernel: computing them in code that is traced for the CPU or the GPU.

A kernel is *traced* by running Python once, to record the operations that are then compiled.
`compute` records those of each node of a formula. Its results agree up to rounding with those of
`arrays.py`, which evaluates in NumPy. A vector becomes a loop over its entries.

A kernel's value has `WIDTH` *lanes*, which the processor computes at once. Usually each lane is
another run or another sample, so each entry of a vector is a whole value. With `lanes_are_units`,
a vector belongs to one run, and its entries are spread over the lanes.
"""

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
from sgdlimit.problem.formulas.singularities import BERNOULLI
from sgdlimit.problem.formulas.tree import Call, Constant, Formula, nodes

FUNCTION_COST = 30  # About how many additions a function such as exp is worth.
_MAX_WHOLE_POWER = 1000  # A whole power up to this is computed by repeated squaring.


@dataclass(frozen=True, eq=False)
class Repeated:
    """A number, or a vector whose entries are all that number. Any index gives it."""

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


# A comparison that users write, such as step or max, passes NaN on. An equation of the model that
# has no value then shows in the run. `special`'s functions that begin with `any_` take every x.
_FUNCTIONS: Functions = {
    "/": operator.truediv,
    "^": special.any_power,
    BERNOULLI: lambda q, uniform: where(uniform <= q, 1, where(uniform > q, 0, q)),
    # The chain rule's product, in which a slope of 0 stays 0 beside an infinite one.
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
    "larger": maximum,  # The shift in a log-sum-exp. It cancels, so it is given the slope 0.
}
_REDUCTIONS: Functions = {"sum": operator.add, "largest": maximum}
_VECTOR_OPERATIONS = (*_REDUCTIONS, "index", "vector", "ones")


def cost_in_additions(parts: Iterable[Formula]) -> int:
    """Return about how many additions it costs to compute these nodes from their operands."""
    comparisons = ("chain", BERNOULLI, "step", "sign", "relu", "min", "max", "larger")
    cheap = (*_ARITHMETIC, *_VECTOR_OPERATIONS, *comparisons)
    total = 0
    for part in parts:
        if isinstance(part, Call):
            # With a constant on the right, x/2 and x^3 become products.
            is_cheap = part.name in cheap or isinstance(part.operands[-1], Constant)
            entries = part.operands[0].size if part.name in _REDUCTIONS else part.size
            total += entries * (1 if is_cheap else FUNCTION_COST)
    return total


def _whole_power(x: Value, power: int) -> Operand:
    """Return x^power by repeated squaring. Unlike a general power, it takes a negative x."""
    if power <= 0:
        return 1 / _whole_power(x, -power) if power else 1.0
    half = _whole_power(x, power // 2)
    return half * half * x if power % 2 else half * half


def _entry(node: Call, operands: Sequence[Operand], functions: Functions) -> Operand:
    """Return one entry of the node, from the same entry of its operands."""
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
        if power is not None and abs(power) <= _MAX_WHOLE_POWER:
            return _whole_power(real(first), power)
    return {**_FUNCTIONS, **functions}[node.name](*map(real, operands))


class _Computation:
    """The values of the nodes that have been computed so far, and the two ways to compute more."""

    def __init__(
        self, known: Mapping[Formula, Vector], functions: Functions, lanes_are_units: bool
    ) -> None:
        self.values = dict(known)
        self._functions, self._lanes_are_units = functions, lanes_are_units

    def _new_vector(self, size: int) -> Buffer:
        return local("vector", size, is_wide=not self._lanes_are_units)

    def compute_alone(self, node: Call) -> Vector:
        """Return a number, or the result of an operation on whole vectors, such as a sum."""
        operands = [self.values[operand] for operand in node.operands]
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
        return Repeated(_entry(node, [operand[0] for operand in operands], self._functions))

    def compute_in_one_loop(self, group: Sequence[Call], wanted: set[Formula]) -> None:
        """Compute vectors of one size entry by entry, and store only those `wanted` later."""
        size = group[0].size
        count = math.ceil(size / WIDTH) if self._lanes_are_units else size

        def by_iteration(vector: Any, vector_size: int = size) -> Any:
            """Return a view of the vector whose item i is what iteration i of the loop takes."""
            if isinstance(vector, Repeated) or vector_size == 1:
                return Repeated(vector[0])
            return vector.reshape(count, WIDTH).in_lanes() if self._lanes_are_units else vector

        stored = {node: self._new_vector(size) for node in group if node in wanted}
        for i in loop(count):
            entries: dict[Formula, Operand] = {}
            for node in group:
                operands = [
                    entries[x] if x in entries else by_iteration(self.values[x], x.size)[i]
                    for x in node.operands
                ]
                entries[node] = _entry(node, operands, self._functions)
                if node in stored:
                    by_iteration(stored[node])[i] = entries[node]
        self.values.update(stored.items())


def compute(
    formulas: Sequence[Formula],
    known: Mapping[Formula, Vector],
    functions: Functions | None = None,
    lanes_are_units: bool = False,
) -> list[Vector]:
    """Return the formulas' values in the kernel that is being traced.

    `known` has the values of the symbols, and of any other node that need not be computed again.
    `functions` has any that the formulas call beyond the usual ones, such as σ.

    Each vector is computed in the first loop that can have it. So σ and σ′ share one loop, and the
    compiler shares their work.
    """
    computation = _Computation(known, functions or {}, lanes_are_units)
    values = computation.values
    waiting = []
    for node in nodes(formulas, known):
        if arrays.is_constant(node):
            values[node] = Repeated(arrays.constant_value(node))
        elif isinstance(node, Call):
            waiting.append(node)
        else:
            raise KeyError(node)
    while waiting:
        group: dict[Call, None] = {}  # The vectors for the next loop, which all have one size.
        for node in waiting:
            if node.size == 1 or node.name in _VECTOR_OPERATIONS:
                if all(operand in values for operand in node.operands):
                    values[node] = computation.compute_alone(node)
            elif all(operand in values or operand in group for operand in node.operands):
                fits_the_loop = not group or node.size == next(iter(group)).size
                if fits_the_loop:
                    group[node] = None
        waiting = [node for node in waiting if node not in values and node not in group]
        if group:
            read_later = (operand for node in waiting for operand in node.operands)
            computation.compute_in_one_loop(list(group), wanted={*formulas, *read_later})
    return [values[formula] for formula in formulas]
