"""σ(x) = x³ − 3x."""

from sgdlimit.problem.activations import Definition
from sgdlimit.simd.compiler import inline
from sgdlimit.simd.lanes import Real


@inline
def evaluate(x: Real) -> tuple[Real, Real]:
    return x * (x * x - 3), x * x * 3 - 3


DEFINITION = Definition(evaluate, coefficients=(0, -3, 0, 1))
