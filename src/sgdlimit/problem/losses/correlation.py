"""The loss −y·f̂. Its residual is the label itself, so no student feels another."""

from sgdlimit.problem.parts import Loss, Numbers
from sgdlimit.simd.elementwise import Value, fma


def residual(label: Value, output: Value, zeta: Value, numbers: Numbers) -> Value:
    return fma(zeta, numbers.noise_sd, label)


PART = Loss(residual=residual, output_weight=0)
