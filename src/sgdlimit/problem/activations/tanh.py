"""σ(x) = tanh x."""

from sgdlimit.problem.activations import Definition
from sgdlimit.simd.compiler import inline
from sgdlimit.simd.lanes import Real, copysign, fabs, where
from sgdlimit.simd.special import exp


@inline
def evaluate(x: Real) -> tuple[Real, Real]:
    e = where(fabs(x) > 100, 0, exp(fabs(x) * -2))
    inverse = 1 / (1 + e)
    return copysign((1 - e) * inverse, x), e * inverse * inverse * 4


DEFINITION = Definition(evaluate)
