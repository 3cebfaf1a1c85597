"""σ as a formula in x."""

import functools

import numpy as np

from sgdlimit import checks
from sgdlimit.problem.activations._definition import Definition
from sgdlimit.problem.formulas import arrays, syntax, text, tree
from sgdlimit.simd.elementwise import Value

_VARIABLES = ("x",)
_HIGHEST_DEGREE = 12  # Of a polynomial whose averages are exact.


@functools.lru_cache(maxsize=256)
def spelling(name: str, typed: str) -> str:
    """The formula's one spelling, once it is known to be an activation."""
    formula = syntax.parse(name, typed, _VARIABLES)
    if not tree.variables(formula):
        raise ValueError(f"{name} {checks.shown(typed)} does not depend on x")
    x = np.linspace(-4, 4, 161)
    finite = np.isfinite(arrays.evaluate(formula, {"x": x + np.pi / 1000}))
    if not finite.all():
        raise ValueError(
            f"{name} {checks.shown(typed)} has no finite value near x = {x[~finite][-1]:.2g}, "
            "and a field can be any number"
        )
    return text.written(formula)


def coefficients(typed: str) -> tuple[float, ...]:
    return arrays.coefficients(syntax.parse("activation", typed, _VARIABLES), _HIGHEST_DEGREE)


@functools.cache
def from_formula(typed: str) -> Definition:
    from sgdlimit.problem.formulas.lanes import compiled
    from sgdlimit.simd.compiler import inline
    from sgdlimit.simd.lanes import splat

    @inline
    def variable(x: Value) -> tuple[Value, Value]:
        return x, splat(1)

    evaluate = compiled(syntax.parse("activation", typed, _VARIABLES), lambda name: variable)
    return Definition(evaluate, coefficients(typed))
