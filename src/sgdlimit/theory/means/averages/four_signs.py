"""The mean product of the signs of four normal variables, inside a kernel (Plackett, 1954)."""

import math

import numpy as np

from sgdlimit.kernels import special
from sgdlimit.kernels.primitives import Value, Variable, local, loop, splat, sqrt

# Plackett's integral is of an even function of t, from 0 to 1. It is taken by the midpoint rule in
# s, where t = tanh(4 sinh(s/4)). The nodes then crowd towards t = 1, where nearly dependent
# variables make the integrand steep. The step and the 26 nodes keep within `FOUR_SIGNS_ERROR`.
FOUR_SIGNS_ERROR = 1e-11
_S_STEP = 0.36
_S = (np.arange(26) + 0.5) * _S_STEP
_COMPLEMENTS = np.cosh(4 * np.sinh(_S / 4)) ** -2.0  # 1 − t².
_PLACKETT_NODES = np.column_stack([_COMPLEMENTS, _S_STEP * _COMPLEMENTS * np.cosh(_S / 4)])


def plackett(
    correlation: Value, sine: Value, with_w: Value, with_z: Value, between: Value
) -> Value:
    """Return the term for v in the mean of sign u · sign v · sign w · sign z, for centred normals.

    If u's covariances with the other three are multiplied by t, that mean is 0 at t = 0. Its
    derivative in t has a term for each of those three, and this is the integral of the term for v.
    `correlation` is the correlation ρ of u and v, and `sine` is √(1 − ρ²). The other arguments are
    correlations given that v is 0: `with_w` of u and w, `with_z` of u and z, and `between` of w and
    z.
    """
    total = Variable("total", splat(0))
    nodes = local("nodes", _PLACKETT_NODES.size, is_wide=False)
    for place, number in enumerate(_PLACKETT_NODES.ravel().tolist()):
        nodes[place] = number
    for row in loop(len(_PLACKETT_NODES)):
        complement, weight = nodes[2 * row], nodes[2 * row + 1]
        # Up to a factor, these are the second moments of w and z, given the other two variables.
        shared = sine * sine * (1 - complement)
        covariance = (shared + complement) * between - shared * with_w * with_z
        w_variance = shared * abs(1 - with_w * with_w) + complement
        z_variance = shared * abs(1 - with_z * with_z) + complement
        arcsine = special.asin(covariance / sqrt(w_variance * z_variance))
        total.value += arcsine * weight / sqrt(shared + complement)
    return splat(total.value * correlation * (2 / math.pi) ** 2)
