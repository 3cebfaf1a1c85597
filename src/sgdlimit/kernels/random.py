"""Random numbers for kernels, with one xoshiro256++ generator (Blackman and Vigna) in each lane.

A *lane* is one place in the processor's vectors. A *stream* is the sequence of one generator, and
its name decides its first state. A lane's numbers never depend on the other lanes, so a seed gives
the same run in any company. `Generator` and the functions of `Value`s are kernel code, as
`primitives` describes, and the others are called from ordinary Python.
"""

import hashlib
import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from sgdlimit.kernels.cpu import Kernel
from sgdlimit.kernels.lanes import WIDTH, aligned_zeros
from sgdlimit.kernels.linear_algebra import copy
from sgdlimit.kernels.primitives import (
    Buffer,
    Index,
    Value,
    Variable,
    any_lane,
    as_bits,
    as_real,
    break_if,
    fma,
    forever,
    local,
    loop,
    splat,
    when,
    where,
)
from sgdlimit.kernels.special import ONE_BITS, log, quotient, root, sincos

_STATE_SIZE = 4  # Words of 64 bits.


def generator_states(names: Iterable[str]) -> NDArray[np.uint64]:
    """Return each named stream's first state, over (name, word). It is the name's SHA-256."""
    digests = b"".join(hashlib.sha256(name.encode()).digest() for name in names)
    return np.frombuffer(digests, "<u8").reshape(-1, _STATE_SIZE)


def generators_in_lanes(names: Sequence[str]) -> NDArray[np.uint64]:
    """Return first states over (name, word, lane), for runs that each use a generator in every
    lane."""
    lane_names = (f"{name}/{lane}" for name in names for lane in range(WIDTH))
    states = aligned_zeros(len(names), _STATE_SIZE, dtype=np.uint64)
    states[:] = generator_states(lane_names).reshape(-1, WIDTH, _STATE_SIZE).swapaxes(1, 2)
    return states


def _from_one_to_two(bits: Value) -> Value:
    """Return the number in [1, 2) whose mantissa is the top 52 bits."""
    return as_real((bits >> 12) | ONE_BITS)


def uniform(bits: Value) -> Value:
    """Return a uniform number in (0, 1], from the top 52 of some random bits."""
    return 2 - _from_one_to_two(bits)


def _squared_radius(bits: Value) -> Value:
    """Return −2 ln u for a uniform u, which has the law of a normal pair's squared length."""
    return log(uniform(bits)) * -2


def _on_circle(squared_radius: Value, bits: Value) -> tuple[Value, Value]:
    """Return a point with this squared length, at a uniform angle that the bits decide."""
    radius = root(squared_radius)
    # The angle is within ±π/4. The two lowest bits then send that quarter of the circle to any of
    # the four: one flips the sign of x, and the other swaps x and y.
    sine, cosine = sincos(fma(_from_one_to_two(bits), -math.pi / 2, 3 * math.pi / 4))
    x = as_real(as_bits(radius * cosine) ^ (bits << 63))
    y = radius * sine
    swap = (bits & 2) > 0
    return where(swap, y, x), where(swap, x, y)


class Generator:
    """A generator in each lane. It works on a copy of a stored state, which `save` writes back."""

    def __init__(self, stored: Buffer) -> None:
        self._stored = stored
        self._state = local("generator", _STATE_SIZE, kind="bits")
        copy(stored, self._state, _STATE_SIZE)

    def save(self) -> None:
        copy(self._state, self._stored, _STATE_SIZE)

    def _save_where(self, condition: Value) -> None:
        for i in range(_STATE_SIZE):
            self._stored[i] = where(condition, self._state[i], self._stored[i])

    def bits(self) -> Value:
        """Return the next 64 random bits. The shifts and rotations are xoshiro256++'s own."""
        state = self._state
        a, b, c, d = (state[i] for i in range(_STATE_SIZE))
        mixed = a + d
        bits: Value = ((mixed << 23) | (mixed >> 41)) + a
        c, d = c ^ a, d ^ b
        state[0], state[1], state[2], state[3] = a ^ d, b ^ c, c ^ (b << 17), (d << 45) | (d >> 19)
        return bits

    def normal_pair(self) -> tuple[Value, Value]:
        """Return two independent N(0, 1), by Box and Muller's method. The smallest uniform number
        is 2⁻⁵², so the tails end at 8.49."""
        return _on_circle(_squared_radius(self.bits()), self.bits())

    def fill_with_normals(self, out: Buffer, count: Index) -> None:
        """Write `count` standard normals to `out`, which needs room for one more if that is odd.

        The two passes each have a shorter chain of operations than one would, so the processor
        works on more pairs at once.
        """
        for i in loop(0, count, 2):
            out[i] = _squared_radius(self.bits())
            out[i + 1] = as_real(self.bits())
        for i in loop(0, count, 2):
            out[i], out[i + 1] = _on_circle(out[i], as_bits(out[i + 1]))

    def chi_square(self, normal: Value, freedom: Value) -> Value:
        """Return an exact χ² with any whole `freedom` ≥ 0. It uses up one fresh `normal`."""
        result = Variable("chi_square", normal * normal * freedom)  # This is right for 0 and 1.
        with when(freedom >= 2):
            result.value = 2 * self._gamma(normal, freedom / 2)
        draw: Value = result.value
        return draw

    def _gamma(self, first_normal: Value, shape: Value) -> Value:
        """Return a gamma variable of a `shape` ≥ 1, by Marsaglia and Tsang's rejection method.

        The draw is centre·(1 + y)³ for a scaled normal y. A lane's generator moves only while that
        lane is drawing, so its stream does not depend on its neighbours' rejections.
        """
        centre = shape - 1 / 3
        spread = quotient(1, root(9 * centre))
        normal = Variable("normal", first_normal)
        cube_root = Variable("cube_root", splat(0))  # The accepted 1 + y, or 0 until there is one.
        trials = Generator(self._state)  # A copy that moves in every lane.
        for _ in forever():
            u = uniform(trials.bits())
            y = normal.value * spread
            is_waiting = cube_root.value <= 0
            trials._save_where(is_waiting)
            trial = y + 1
            square = y * y
            # Accept if ln u < 3·centre·(ln(1+y) - y + y²/2 - y³/3). The bracket is at least
            # -y⁴/(4 min(1, 1+y)), which settles nearly every draw with no logarithm.
            margin = (1 - u) * where(y < 0, trial, 1) - square * square * (0.75 * centre)
            cube_root.value = where(is_waiting & (margin > 0), trial, cube_root.value)
            with when(any_lane(cube_root.value <= 0)):
                bracket = log(trial) - y + square * (0.5 - y / 3)
                accept = (cube_root.value <= 0) & (trial > 0) & (log(u) < bracket * (3 * centre))
                cube_root.value = where(accept, trial, cube_root.value)
            break_if(~any_lane(cube_root.value <= 0))
            normal.value, _ = trials.normal_pair()
        accepted: Value = cube_root.value
        return accepted * accepted * accepted * centre


@Kernel
def _fill_with_normals(states: Buffer, out: Buffer) -> None:
    for group in loop(states.length):
        generator = Generator(states.in_lanes()[group])
        generator.fill_with_normals(out.in_lanes()[group], out.shape[1])
        generator.save()


def normals(states: NDArray[np.uint64], count: int) -> NDArray[np.float64]:
    """Return `count` standard normals from each generator, over (group, number, lane). `states` is
    over (group, word, lane), and is moved on in place."""
    out = aligned_zeros(len(states), count + count % 2)  # They are drawn in pairs.
    _fill_with_normals(states, out)
    return out[:, :count]
