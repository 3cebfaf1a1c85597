"""σ(x) = x."""

from sgdlimit.simd.compiler import inline
from sgdlimit.simd.lanes import Real, splat

COEFFICIENTS = (0, 1)


@inline
def evaluate(x: Real) -> tuple[Real, Real]:
    return x, splat(1)
