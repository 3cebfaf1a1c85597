"""σ(x) = x³ − 3x."""

from sgdlimit.simd.compiler import inline
from sgdlimit.simd.lanes import Real

COEFFICIENTS = (0, -3, 0, 1)


@inline
def evaluate(x: Real) -> tuple[Real, Real]:
    return x * (x * x - 3), x * x * 3 - 3
