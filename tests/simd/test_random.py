import numba
import numpy as np
import pytest
from scipy import stats

from sgdlimit.simd import random
from sgdlimit.simd.lanes import aligned, lanes

from helpers import SIGMAS, assert_mean


@numba.njit
def _fill(words, bits, out, freedom):
    rng, raw, wide = random.load(lanes(words, 0)), lanes(bits, 0), lanes(out, 0)
    for i in range(len(bits)):
        rng, raw[i] = random.next_bits(rng)
    for i in range(0, len(out), 2):
        rng, wide[i], wide[i + 1] = random.normal_pair(rng)
        if freedom >= 0:
            rng, wide[i] = random.chi_square(rng, wide[i], freedom)


def sample(rows, freedom=-1.0, names="abcdefgh"):
    words, bits, out = aligned(4, dtype=np.uint64), aligned(50, dtype=np.uint64), aligned(rows)
    words[:] = random.generator_states(names).T
    _fill(words, bits, out, float(freedom))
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
