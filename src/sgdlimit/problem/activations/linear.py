"""σ(x) = x."""

from sgdlimit.problem.activations import Definition
from sgdlimit.simd.compiler import inline
from sgdlimit.simd.lanes import Real, splat


@inline
def evaluate(x: Real) -> tuple[Real, Real]:
    return x, splat(1)


DEFINITION = Definition(evaluate, coefficients=(0, 1))
