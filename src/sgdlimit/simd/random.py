"""Random numbers, with one xoshiro256++ generator (Blackman and Vigna) in each lane."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from sgdlimit.simd.compiler import inline, kernel
from sgdlimit.simd.lanes import (
    WIDTH,
    Bits,
    Pointer,
    Real,
    aligned,
    anywhere,
    as_bits,
    as_real,
    fma,
    lanes,
    splat,
    sqrt,
    where,
    where_bits,
)
from sgdlimit.simd.special import ONE_BITS, log, sincos

Generator: TypeAlias = tuple[Bits, Bits, Bits, Bits]


def generator_states(names: Iterable[str]) -> NDArray[np.uint64]:
    """The four state words of each named stream: the name's SHA-256."""
    digests = b"".join(hashlib.sha256(name.encode()).digest() for name in names)
    return np.frombuffer(digests, "<u8").reshape(-1, 4)


def generators_in_lanes(names: Sequence[str]) -> NDArray[np.uint64]:
    """Over (name, word, lane), for streams that each take a generator in every lane."""
    of_lanes = (f"{name}/{lane}" for name in names for lane in range(WIDTH))
    words = aligned(len(names), 4, dtype=np.uint64)
    words[:] = generator_states(of_lanes).reshape(-1, WIDTH, 4).swapaxes(1, 2)
    return words


@inline
def load(words: Pointer) -> Generator:
    return words[0], words[1], words[2], words[3]


@inline
def save(words: Pointer, rng: Generator) -> None:
    words[0], words[1], words[2], words[3] = rng


@inline
def next_bits(rng: Generator) -> tuple[Generator, Bits]:
    a, b, c, d = rng
    mixed = a + d
    bits = ((mixed << 23) | (mixed >> 41)) + a
    c = c ^ a
    d = d ^ b
    return (a ^ d, b ^ c, c ^ (b << 17), (d << 45) | (d >> 19)), bits


@inline
def uniform(bits: Bits) -> Real:
    """Uniform on (0, 1], from the top 52 bits."""
    return 2 - as_real((bits >> 12) | ONE_BITS)


@inline
def normal_pair(rng: Generator) -> tuple[Generator, Real, Real]:
    """Two independent N(0, 1) by Box and Muller's method. The tails reach 8.49."""
    rng, first = next_bits(rng)
    rng, second = next_bits(rng)
    radius = sqrt(log(uniform(first)) * -2)
    sine, cosine = sincos(fma(uniform(second), math.pi / 2, -math.pi / 4))
    # The two lowest bits send that quarter of the circle to any of the four.
    x = as_real(as_bits(radius * cosine) ^ (second << 63))
    y = radius * sine
    swap = (second & 2) > 0
    return rng, where(swap, y, x), where(swap, x, y)


@kernel
def _fill(words: NDArray[np.uint64], out: NDArray[np.float64]) -> None:
    for group in range(len(words)):
        rng, normal = load(lanes(words[group], 0)), lanes(out[group], 0)
        for i in range(0, out.shape[1], 2):
            rng, normal[i], normal[i + 1] = normal_pair(rng)
        save(lanes(words[group], 0), rng)


def normals(words: NDArray[np.uint64], count: int) -> NDArray[np.float64]:
    """So many from each generator in `words`, which moves on. Over (group, number, lane)."""
    out = aligned(len(words), count + count % 2)
    _fill(words, out)
    return out[:, :count]


@inline
def chi_square(rng: Generator, normal: Real, freedom: float) -> tuple[Generator, Real]:
    """An exact χ² for any whole `freedom` ≥ 0, which uses up one fresh `normal`.

    This is Marsaglia and Tsang's rejection method. A lane's generator moves only while that lane
    is drawing, so its stream does not depend on its neighbours' rejections.
    """
    if freedom < 2:
        return rng, normal * normal * freedom
    shape = freedom / 2 - 1 / 3
    spread = 1 / math.sqrt(9 * shape)
    root = splat(0)  # Of the accepted draw; 0 until there is one.
    moved = rng
    while True:
        moved, bits = next_bits(moved)
        waiting = root <= 0
        rng = (
            where_bits(waiting, moved[0], rng[0]),
            where_bits(waiting, moved[1], rng[1]),
            where_bits(waiting, moved[2], rng[2]),
            where_bits(waiting, moved[3], rng[3]),
        )
        u, y = uniform(bits), normal * spread
        trial, square = y + 1, y * y
        # Accept if ln u < 3·shape·(ln(1+y) - y + y²/2 - y³/3). The bracket is at least
        # -y⁴/(4 min(1, 1+y)), which settles nearly every draw with no logarithm or cancellation.
        margin = (1 - u) * where(y < 0, trial, 1) - square * square * (0.75 * shape)
        root = where(waiting & (margin > 0), trial, root)
        if anywhere(root <= 0):
            bracket = log(trial) - y + square * (0.5 - y / 3)
            accept = (root <= 0) & (trial > 0) & (log(u) < bracket * (3 * shape))
            root = where(accept, trial, root)
        if not anywhere(root <= 0):
            return rng, root * root * root * (2 * shape)
        moved, normal, _ = normal_pair(moved)
