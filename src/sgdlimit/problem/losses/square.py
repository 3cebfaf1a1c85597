"""The loss ½(y − f̂)², with the label y = f + √Δ ζ. Its residual is E = y − f̂."""

from sgdlimit.problem.parts import Loss, Numbers
from sgdlimit.simd.elementwise import Value, fma


def residual(label: Value, output: Value, zeta: Value, numbers: Numbers) -> Value:
    return fma(zeta, numbers.noise_sd, label - output)


PART = Loss(residual=residual, output_weight=1, in_theorem=True)
