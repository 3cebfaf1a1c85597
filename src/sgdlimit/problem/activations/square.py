"""σ(x) = x²."""

from sgdlimit.problem.activations import Definition
from sgdlimit.simd.compiler import inline
from sgdlimit.simd.lanes import Real


@inline
def evaluate(x: Real) -> tuple[Real, Real]:
    return x * x, x * 2


DEFINITION = Definition(evaluate, coefficients=(0, 0, 1))
