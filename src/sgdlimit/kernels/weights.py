"""SGD on the weights in R^d, as the algorithm is written. The lanes run along d."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from sgdlimit import activations, starts
from sgdlimit.activations import AnyActivation
from sgdlimit.kernels.engine import CpuEngine
from sgdlimit.kernels.random import (
    Generator,
    generator_states,
    load,
    next_bits,
    normal_pair,
    save,
    uniform,
)
from sgdlimit.kernels.rates import LEAST_RESIDUAL, Rates, rates
from sgdlimit.model import INPUTS, Array, Model
from sgdlimit.simd.compiler import inline, kernel
from sgdlimit.simd.lanes import WIDTH, Pointer, aligned, copysign, fma, lane, lanes, splat, total

_GAUSSIAN, _RADEMACHER = INPUTS.index("gaussian"), INPUTS.index("rademacher")


@inline
def draw(rng: Generator, x: Array, d: int, law: int) -> tuple[Generator, float]:
    """Fill `x` with d coordinates of variance 1 and then zeros. Returns a normal for the noise."""
    wide, flat = lanes(x, 0), x.flat
    if law == _GAUSSIAN:
        for i in range(0, len(x), 2):
            rng, wide[i], wide[i + 1] = normal_pair(rng)
        noise = flat[d]
    else:
        for i in range(len(x)):
            rng, bits = next_bits(rng)
            centred = uniform(bits) - (0.5 + 2.0**-53)
            wide[i] = copysign(1, centred) if law == _RADEMACHER else centred * math.sqrt(12)
        rng, normals, _ = normal_pair(rng)
        noise = lane(normals, 0)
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


@inline
def _scale(w: Pointer, factor: float, size: int) -> None:
    if factor != 1:
        for i in range(size):
            w[i] = w[i] * factor


@functools.cache
def _compiled(student: AnyActivation, teacher: AnyActivation) -> Callable[..., None]:
    evaluate, target = activations.find(student).evaluate, activations.find(teacher).evaluate

    def advance(
        state: Array,
        words: Array,
        inputs: Array,
        work: Array,
        gaps: Array,
        out: Array,
        d: int,
        law: int,
        teacher_layer: Array,
        rate: Rates,
    ) -> None:
        runs, _, size, _ = state.shape
        p, k = out.shape[2], len(teacher_layer)
        field, value, slope, push = work[0].flat, work[1].flat, work[2].flat, work[3].flat
        target_field, target_value = work[4].flat, work[5].flat
        for run in range(runs):
            W, layer = state[run], state[run, p + k :].flat
            rng = load(lanes(words[run], 0))
            for record in range(len(gaps)):
                side = 0  # w_j is yet to gain push[j]·inputs[side].
                for _ in range(gaps[record]):
                    last, x = lanes(inputs[side], 0), lanes(inputs[1 - side], 0)
                    side = 1 - side
                    rng, noise = draw(rng, inputs[side], d, law)
                    for r in range(k):
                        target_field[r] = _dot(lanes(W, r * size), x, size)
                    for j in range(p):
                        field[j] = _update_and_dot(lanes(W, (k + j) * size), push[j], last, x, size)
                        _scale(lanes(W, (k + j) * size), rate.first_kept, size)
                    for i in range(-(-k // WIDTH)):
                        lanes(work[5], 0)[i] = target(lanes(work[4], 0)[i])[0]
                    for i in range(-(-p // WIDTH)):
                        lanes(work[1], 0)[i], lanes(work[2], 0)[i] = evaluate(lanes(work, 0)[i])
                    label = output = 0.0
                    for r in range(k):
                        label += teacher_layer[r] * target_value[r]
                    for j in range(p):
                        output += layer[j] * value[j]
                    residual = label / k - output / p + rate.noise_sd * noise
                    residual = 0.0 if abs(residual) < LEAST_RESIDUAL else residual
                    for j in range(p):
                        push[j] = rate.first * residual * slope[j] * layer[j]
                        layer[j] = rate.second_kept * layer[j] + rate.second * residual * value[j]
                last = lanes(inputs[side], 0)
                for j in range(p):
                    _update_and_dot(lanes(W, (k + j) * size), push[j], last, last, size)
                    push[j] = 0.0
                for j in range(p if record < out.shape[1] else 0):
                    w, rows = lanes(W, (k + j) * size), out[run, record]
                    for i in range(j + 1):
                        rows[j, i] = rows[i, j] = _dot(w, lanes(W, (k + i) * size), size)
                    for r in range(k):
                        rows[j, p + r] = _dot(w, lanes(W, r * size), size)
                    rows[j, p + k] = layer[j]
            save(lanes(words[run], 0), rng)

    return kernel(advance, student, teacher)


class WeightSGD(CpuEngine):
    """A run's state is the rows w/√d, and then a."""

    def __init__(
        self, model: Model, d: int, factors: Array, a: Array | None, streams: Sequence[str]
    ) -> None:
        self._model, self._d = model, d
        runs, p, n = len(streams), model.p, model.p + model.k
        self._columns, size = n + (a is not None), 2 * (d // (2 * WIDTH) + 1)
        self.state = aligned(runs, n - (-p // (size * WIDTH)), size)
        each = np.broadcast_to(factors, (runs, n, n))
        for own, factor, stream in zip(self.state, each, streams, strict=True):
            used = factor[:, factor.any(axis=0)]
            # Gaussian inputs have no preferred direction, so the first axes do as well as any.
            # Other inputs would give fields that are far from Gaussian there.
            if model.inputs != "gaussian":
                used = used @ _random_frame(used.shape[1], d, stream)
            own[:n].reshape(n, -1)[:, : used.shape[1]] = used
            own[n:].flat[:p] = 1 if a is None else a
        names = (f"{stream}/{lane}" for stream in streams for lane in range(WIDTH))
        self.words = aligned(runs, 4, dtype=np.uint64)
        self.words[:] = generator_states(names).reshape(runs, WIDTH, 4).swapaxes(1, 2)

    def _run(self, gaps: Array, records: int) -> Array:
        model, d = self._model, self._d
        out = np.empty((len(self.state), records, model.p, model.p + model.k + 1))
        inputs, work = (
            aligned(2, self.state.shape[2]),
            aligned(6, -(-max(model.p, model.k) // WIDTH)),
        )
        constants = d, INPUTS.index(model.inputs), model.teacher_layer, rates(model, d)
        _compiled(model.activation, model.teacher)(
            self.state, self.words, inputs, work, gaps, out, *constants
        )
        return out[..., : self._columns]


def _random_frame(count: int, d: int, stream: str) -> Array:
    """Orthonormal rows, uniform among all such."""
    q, r = np.linalg.qr(starts.seeded(f"{stream}/frame").standard_normal((d, count)))
    return np.asarray(q * np.sign(r.diagonal())).T
