"""The kernels' random numbers: the generator's bits, and the laws of its normals and χ²."""

import numpy as np
import pytest
from scipy import stats

from sgdlimit.kernels import random
from sgdlimit.kernels.cpu import Kernel
from sgdlimit.kernels.lanes import aligned_zeros
from sgdlimit.kernels.primitives import loop, when

from helpers import SIGMAS, assert_mean


@Kernel
def _fill(states, bits, out, freedom):
    generator, wide = random.Generator(states.in_lanes()), out.in_lanes()
    for i in loop(bits.length):
        bits.in_lanes()[i] = generator.bits()
    for i in loop(0, out.length, 2):
        wide[i], wide[i + 1] = generator.normal_pair()
        with when(freedom >= 0):
            wide[i] = generator.chi_square(wide[i], freedom)


def sample(rows, freedom=-1.0, names="abcdefgh"):
    states, bits, out = (
        aligned_zeros(4, dtype=np.uint64),
        aligned_zeros(50, dtype=np.uint64),
        aligned_zeros(rows),
    )
    states[:] = random.generator_states(names).T
    _fill(states, bits, out, float(freedom))
    return bits, out


def assert_tail(hits, probability):
    assert abs(hits.mean() - probability) <= SIGMAS * np.sqrt(probability / hits.size)


def test_the_generator_is_xoshiro256_plus_plus():
    def rotate(x, k):
        return (x << k | x >> 64 - k) % 2**64

    s, expected = random.generator_states("c")[0].tolist(), []
    for _ in range(50):
        expected.append((rotate((s[0] + s[3]) % 2**64, 23) + s[0]) % 2**64)
        shifted = (s[1] << 17) % 2**64
        s[2] ^= s[0]
        s[3] ^= s[1]
        s[1] ^= s[2]
        s[0] ^= s[3]
        s[2] ^= shifted
        s[3] = rotate(s[3], 45)
    assert sample(2)[0][:, 2].tolist() == expected


def test_normals_have_the_right_moments_and_tails():
    z = sample(2**20)[1]
    for power, moment in enumerate([0, 1, 0, 3, 0, 15], 1):
        assert_mean(z.ravel() ** power, moment)
    for edge in 1, 2, 3, 4, 4.5:
        assert_tail(z > edge, stats.norm.sf(edge))
        assert_tail(z < -edge, stats.norm.sf(edge))


def test_normals_are_independent_along_and_across_lanes():
    z = sample(2**18)[1]
    for a, b in (z[::2], z[1::2]), (z[1:-1:2], z[2::2]), (z[:, :4], z[:, 4:]):
        assert_mean((a * b).ravel(), 0)
        assert_mean((a * a * b * b).ravel(), 1)


@pytest.mark.parametrize("freedom", [1, 2, 3, 4, 7, 50, 10**4, 10**9, 10**15])
def test_chi_square_has_its_law(freedom):
    x, law = sample(2**18, freedom)[1][::2].ravel(), stats.chi2(freedom)
    assert_mean((x - freedom) / np.sqrt(2 * freedom), 0)
    assert_mean((x - freedom) ** 2 / (2 * freedom), 1)
    # SciPy's own quantiles lose accuracy at the largest sizes, where the law is normal to 1e-4.
    law = law if freedom < 10**9 else stats.norm(freedom, np.sqrt(2 * freedom))
    for probability in 1e-4, 1e-2, 0.1, 0.3, 0.5:
        assert_tail(x < law.ppf(probability), probability)
        assert_tail(x > law.isf(probability), probability)


def test_chi_square_with_no_freedom_is_zero():
    assert not sample(64, 0)[1][::2].any()


def test_a_lane_ignores_its_neighbours_rejections():
    assert (sample(4000, 2)[1][:, 0] == sample(4000, 2, "astuvwxy")[1][:, 0]).all()
