"""The accuracy of the kernels' special functions, against NumPy's and SciPy's."""

import numpy as np
import pytest
from scipy.special import erf

from sgdlimit.kernels import special
from sgdlimit.kernels.cpu import Kernel
from sgdlimit.kernels.lanes import aligned_zeros
from sgdlimit.kernels.primitives import loop


@Kernel
def _apply_every_function(arguments, out):
    for i in loop(arguments.length):
        x = arguments.in_lanes()[i]
        values = special.exp(x), special.log(x), special.asin(x), *special.sincos(x)
        values += special.normal_erf(x), special.bell(x), special.inverse_root(x)
        for place, value in enumerate(values):
            out.in_lanes()[i, place] = value


def apply(index, values):
    """Return the values of the function that has this place in `_apply_every_function`."""
    x, out = aligned_zeros(len(values) // 8), aligned_zeros(len(values) // 8, 8)
    x.flat = values
    _apply_every_function(x, out)
    return out[:, index].ravel()


@pytest.mark.parametrize(
    ("index", "exact", "x", "rtol", "atol"),
    [
        (0, np.exp, np.linspace(-700, 700, 80_000), 1e-15, 0),
        (1, np.log, np.geomspace(1e-300, 1e300, 80_000), 1e-15, 0),
        (1, np.log, np.linspace(2**-52, 2, 80_000), 1e-15, 0),
        (2, np.arcsin, np.linspace(-1, 1, 80_000), 2e-15, 0),
        (3, np.sin, np.linspace(-np.pi / 4, np.pi / 4, 8000), 1e-15, 0),
        (4, np.cos, np.linspace(-np.pi / 4, np.pi / 4, 8000), 3e-15, 0),
        (5, lambda x: erf(x / np.sqrt(2)), np.linspace(-30, 30, 800_000), 0, 2e-15),
        (6, lambda x: np.exp(-x * x / 2), np.linspace(-30, 30, 80_000), 1e-15, 1e-86),
        (7, lambda x: x**-0.5, np.geomspace(1e-300, 1e300, 800_000), 5e-16, 0),
    ],
)
def test_accuracy(index, exact, x, rtol, atol):
    np.testing.assert_allclose(apply(index, x), exact(x), rtol=rtol, atol=atol)


def test_erf_at_the_extremes():
    x = np.array([0, np.inf, -np.inf, np.nan, 1e200, -1e200, 40, -40])
    np.testing.assert_array_equal(apply(5, x), [0, 1, -1, np.nan, 1, -1, 1, -1])


def test_asin_does_not_depend_on_the_other_lanes():
    small = np.linspace(-0.5, 0.5, 8)
    assert (apply(2, small)[:7] == apply(2, np.r_[small[:7], 0.9])[:7]).all()
