"""A formula as a function that kernels can call, on the CPU and on the GPU."""

from collections.abc import Callable
from typing import Any, TypeAlias

from sgdlimit.problem.formulas import arrays, operations
from sgdlimit.problem.formulas.operations import Dual, chained
from sgdlimit.problem.formulas.tree import Call, Formula, Variable, variables
from sgdlimit.simd.compiler import inline
from sgdlimit.simd.lanes import Real, polynomial, splat

# From whatever holds the variables' values, to the formula's value and its slope.
Compiled: TypeAlias = Callable[[Any], Dual]

_HIGHEST_WHOLE_POWER = 1000


def compiled(formula: Formula, variable: Callable[[str], Compiled]) -> Compiled:
    """`variable` gives the function that reads the variable of each name."""
    if not variables(formula):
        return _constant(arrays.constant(formula))
    match formula:
        case Variable(name):
            return variable(name)
        case Call("hermite", (degree, x)):
            coefficients = arrays.hermite_coefficients(int(arrays.constant(degree)))
            return _of_one(_polynomial(coefficients), compiled(x, variable))
        case Call("^", (x, power)) if _is_whole(power):
            return _of_one(_whole_power(int(arrays.constant(power))), compiled(x, variable))
        case Call(name, (x,)):
            return _of_one(operations.OF_ONE[name], compiled(x, variable))
        case Call(name, (x, y)):
            return _of_two(operations.OF_TWO[name], compiled(x, variable), compiled(y, variable))
    raise TypeError(formula)


def _is_whole(power: Formula) -> bool:
    if variables(power):
        return False
    value = arrays.constant(power)
    return value.is_integer() and abs(value) <= _HIGHEST_WHOLE_POWER


def _constant(value: float) -> Compiled:
    @inline
    def constant(values: Any) -> Dual:
        return splat(value), splat(0)

    return constant


def _of_one(function: Callable[[Real], Dual], operand: Compiled) -> Compiled:
    @inline
    def of_one(values: Any) -> Dual:
        inner, inner_slope = operand(values)
        value, slope = function(inner)
        return value, chained(slope, inner_slope)

    return of_one


def _of_two(function: Callable[[Dual, Dual], Dual], left: Compiled, right: Compiled) -> Compiled:
    @inline
    def of_two(values: Any) -> Dual:
        return function(left(values), right(values))

    return of_two


def _polynomial(coefficients: tuple[float, ...]) -> Callable[[Real], Dual]:
    value = polynomial(coefficients)
    slope = polynomial(tuple(power * c for power, c in enumerate(coefficients))[1:] or (0.0,))

    @inline
    def evaluate(x: Real) -> Dual:
        return value(x), slope(x)

    return evaluate


def _whole_power(power: int) -> Callable[[Real], Dual]:
    @inline
    def evaluate(x: Real) -> Dual:
        if power == 0:
            return splat(1), splat(0)
        one_lower = splat(1)
        for _ in range(abs(power - 1)):
            one_lower = one_lower * x
        if power < 0:
            one_lower = 1 / one_lower
        return one_lower * x, one_lower * power

    return evaluate
