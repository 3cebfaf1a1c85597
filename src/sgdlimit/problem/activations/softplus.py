"""σ(x) = ln(1 + e^x), in a form that cannot overflow."""

from sgdlimit.problem.activations import Definition
from sgdlimit.simd.compiler import inline
from sgdlimit.simd.lanes import Real, fabs, where
from sgdlimit.simd.special import exp, log


@inline
def evaluate(x: Real) -> tuple[Real, Real]:
    e = where(fabs(x) > 200, 0, exp(fabs(x) * -1))
    return where(x < 0, 0, x) + log(1 + e), where(x < 0, e, 1) / (1 + e)


DEFINITION = Definition(evaluate)
