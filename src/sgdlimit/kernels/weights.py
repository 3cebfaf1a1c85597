"""SGD on the weights in R^d, as the algorithm is written. The lanes run along d."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from sgdlimit import activations
from sgdlimit.kernels.overlaps import LEAST_RESIDUAL
from sgdlimit.kernels.random import Generator, generator_states, load, normal_pair, save
from sgdlimit.model import Array, Model
from sgdlimit.simd.compiler import inline, kernel
from sgdlimit.simd.lanes import WIDTH, Pointer, aligned, fma, lanes, splat, total


@inline
def draw(rng: Generator, x: Array, d: int) -> tuple[Generator, float]:
    """Fill `x` with d normals and then zeros. Returns one more normal, for the label's noise."""
    wide, flat = lanes(x, 0), x.flat
    for i in range(0, len(x), 2):
        rng, wide[i], wide[i + 1] = normal_pair(rng)
    noise = flat[d]
    for i in range(d, x.size):
        flat[i] = 0.0
    return rng, noise


@inline
def _dot(w: Pointer, x: Pointer, size: int) -> float:
    even, odd = splat(0), splat(0)
    for i in range(0, size, 2):
        even = fma(w[i], x[i], even)
        odd = fma(w[i + 1], x[i + 1], odd)
    product: float = total(even + odd)
    return product


@inline
def _update_and_dot(w: Pointer, a: float, last: Pointer, x: Pointer, size: int) -> float:
    """Finish the last step, w += a·last, in the same pass over w that finds w·x."""
    even, odd = splat(0), splat(0)
    for i in range(0, size, 2):
        first, second = fma(a, last[i], w[i]), fma(a, last[i + 1], w[i + 1])
        w[i], w[i + 1] = first, second
        even = fma(first, x[i], even)
        odd = fma(second, x[i + 1], odd)
    product: float = total(even + odd)
    return product


@functools.cache
def _compiled(activation: str) -> Callable[..., None]:
    evaluate = activations.find(activation).evaluate

    def advance(
        state: Array,
        words: Array,
        inputs: Array,
        work: Array,
        gaps: Array,
        out: Array,
        d: int,
        rate: float,
        noise_sd: float,
    ) -> None:
        runs, n, size, _ = state.shape
        p = out.shape[2]
        k = n - p
        fields, slopes = lanes(work[0], 0), lanes(work[1], 0)
        field, a = work[0].flat, work[1].flat
        for run in range(runs):
            W = state[run]
            rng = load(lanes(words[run], 0))
            for record in range(len(gaps)):
                side, push = 0, 0.0  # w_j is yet to gain push·a[j]·inputs[side].
                for _ in range(gaps[record]):
                    last, x = lanes(inputs[side], 0), lanes(inputs[1 - side], 0)
                    side = 1 - side
                    rng, noise = draw(rng, inputs[side], d)
                    for r in range(k):
                        field[r] = _dot(lanes(W, r * size), x, size)
                    for j in range(k, n):
                        field[j] = _update_and_dot(lanes(W, j * size), push * a[j], last, x, size)
                    for i in range(work.shape[1]):
                        fields[i], slopes[i] = evaluate(fields[i])
                    label = output = 0.0
                    for r in range(k):
                        label += field[r]
                    for j in range(k, n):
                        output += field[j]
                    for j in range(n, work.shape[1] * WIDTH):
                        field[j] = 0.0
                    residual = label / k - output / p + noise_sd * noise
                    push = 0.0 if abs(residual) < LEAST_RESIDUAL else rate * residual
                last = lanes(inputs[side], 0)
                for j in range(p):
                    w = lanes(W, (k + j) * size)
                    _update_and_dot(w, push * a[k + j], last, last, size)
                    out[run, record, j, j] = _dot(w, w, size)
                    for i in range(j):
                        q = _dot(w, lanes(W, (k + i) * size), size)
                        out[run, record, j, i] = out[run, record, i, j] = q
                    for r in range(k):
                        out[run, record, j, p + r] = _dot(w, lanes(W, r * size), size)
                for j in range(n):  # A diverged run must leave no NaN to the next.
                    a[j] = 0.0
            save(lanes(words[run], 0), rng)

    return kernel(advance, activation)


class WeightSGD:
    """Runs of SGD, one for each stream, from the factors of their Ω⁰ (teachers first).

    The state holds w/√d. A factor's non-zero columns become the first coordinates, which loses
    nothing because Gaussian inputs have no preferred direction.
    """

    def __init__(self, model: Model, d: int, factors: Array, streams: Sequence[str]) -> None:
        self._model, self._d = model, d
        runs, n = len(streams), model.p + model.k
        self.state = aligned(runs, n, 2 * (d // (2 * WIDTH) + 1))
        rows = self.state.reshape(runs, n, -1)
        for own, factor in zip(rows, np.broadcast_to(factors, (runs, n, n)), strict=True):
            used = factor[:, factor.any(axis=0)]
            own[:, : used.shape[1]] = used
        names = (f"{stream}/{lane}" for stream in streams for lane in range(WIDTH))
        self.words = aligned(runs, 4, dtype=np.uint64)
        self.words[:] = generator_states(names).reshape(runs, WIDTH, 4).swapaxes(1, 2)

    def advance(self, gaps: Array) -> Array:
        """Take each gap's steps in turn. Returns [Q M] after each, over (run, gap, p, p+k)."""
        model, d = self._model, self._d
        runs, n, size, _ = self.state.shape
        out = np.empty((runs, len(gaps), model.p, n))
        inputs, work = aligned(2, size), aligned(2, -(-n // WIDTH))
        constants = model.gamma_eff / d, math.sqrt(model.noise)
        _compiled(model.activation)(self.state, self.words, inputs, work, gaps, out, d, *constants)
        return out
