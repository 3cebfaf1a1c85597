"""σ(x) = x²."""

from sgdlimit.simd.compiler import inline
from sgdlimit.simd.lanes import Real

COEFFICIENTS = (0, 0, 1)


@inline
def evaluate(x: Real) -> tuple[Real, Real]:
    return x * x, x * 2
