"""The loss √(1 + (y − f̂)²), which is square near 0 and absolute far from it."""

from sgdlimit.problem.parts import Loss, Numbers
from sgdlimit.simd.elementwise import Value, square_root


def residual(label: Value, output: Value, zeta: Value, numbers: Numbers) -> Value:
    gap = label + zeta * numbers.noise_sd - output
    return gap / square_root(1 + gap * gap)


PART = Loss(residual=residual)
