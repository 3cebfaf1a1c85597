"""One thread for each seed. The sizes are compiled in, so a small state can sit in registers."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from numba import cuda

from sgdlimit import activations
from sgdlimit.activations import AnyActivation
from sgdlimit.kernels import overlaps
from sgdlimit.kernels.cuda.scalars import Port
from sgdlimit.kernels.random import generator_states
from sgdlimit.kernels.rates import Rates, rates
from sgdlimit.model import Array, Arrays, Model

_BLOCK = 64


def _port() -> Port:
    inlined = {} if numba.config.ENABLE_CUDASIM else {"forceinline": True}
    return Port(cuda.jit(device=True, **inlined))


def advance_kernel(
    student: AnyActivation, teacher: AnyActivation, layered: bool, p: int, k: int
) -> Any:
    """The run is the last axis of every array, so neighbouring threads read neighbouring words."""
    port, n, real = _port(), p + k, np.float64
    step, record = port(overlaps.stepper(student, teacher, layered)), port(overlaps.record)
    at_A, at_B = k * k, n * k
    at_layer = at_B + p * (p + 1) // 2
    size, columns, draws = at_layer + p * layered, n + layered, n + 3
    entries = p * columns

    def advance(
        state: Array,
        words: Array,
        gaps: Array,
        out: Array,
        labels: Array,
        rate: Rates,
        freedom: float,
    ) -> None:
        run = cuda.grid(1)
        if run >= state.shape[1]:
            return
        own, rows = cuda.local.array(size, real), cuda.local.array(entries, real)
        u, shrink, slope = (
            cuda.local.array(p, real),
            cuda.local.array(p, real),
            cuda.local.array(p, real),
        )
        field, z = cuda.local.array(n, real), cuda.local.array(draws, real)
        for i in range(size):
            own[i] = state[i, run]
        weights, work = (
            (own, own[at_A:], own[at_B:], own[at_layer:]),
            (u, shrink, slope, field, z, z[k:]),
        )
        rng = words[0, run], words[1, run], words[2, run], words[3, run]
        for index in range(len(gaps)):
            for _ in range(gaps[index]):
                rng = step(rng, weights, work, p, k, labels, rate, freedom)
            record(weights, rows, p, k, layered)
            for i in range(entries):
                out[index, i, run] = rows[i]
        for i in range(size):
            state[i, run] = own[i]
        words[0, run], words[1, run], words[2, run], words[3, run] = rng

    return advance


def reduce_kernel(activation: AnyActivation, p: int, k: int) -> Any:
    """For each run and record: its largest entry, its risk, and its distances from each ODE."""
    correlation, n = _port()(activations.find(activation).lane_correlation), p + k

    def reduce(rows: Array, odes: Array, P: Array, out: Array) -> None:
        run = cuda.grid(1)
        if run >= rows.shape[2]:
            return
        for index in range(len(rows)):
            own, largest, risk = rows[index, :, run], 0.0, 0.0
            for r in range(k):
                for s in range(k):
                    risk += correlation(P[r, s], P[r, r], P[s, s]) / (k * k)
            for j in range(p):
                for l in range(n):
                    x = own[j * n + l]
                    if x != x or abs(x) > largest:
                        largest = abs(x)
                    if l < p:
                        risk += correlation(x, own[j * n + j], own[l * n + l]) / (p * p)
                    else:
                        risk -= 2 * correlation(x, own[j * n + j], P[l - p, l - p]) / (p * k)
            out[0, index, run], out[1, index, run] = largest, max(risk, 0.0)
            for ode in range(len(odes)):
                of_Q = of_M = 0.0
                for i in range(p * n):
                    gap = abs(own[i] - odes[ode, index, i])
                    if i % n < p and (gap != gap or gap > of_Q):
                        of_Q = gap
                    if i % n >= p and (gap != gap or gap > of_M):
                        of_M = gap
                out[2 + 2 * ode, index, run], out[3 + 2 * ode, index, run] = of_Q, of_M

    return reduce


@functools.cache
def _compiled(make: Any, *variant: Any) -> Any:
    return cuda.jit(make(*variant))


class CudaChain:
    """`OverlapChain` on the GPU: the same streams and steps, and so the same runs."""

    def __init__(
        self, model: Model, d: int, factors: Array, a: Array | None, streams: Sequence[str]
    ) -> None:
        self._model, self._d, self._layered = model, d, a is not None
        self._runs = len(streams)
        self.load(
            {
                "state": overlaps.packed(model, factors, a, len(streams)).T,
                "words": generator_states(streams).T,
            }
        )
        self.reduces = (
            not self._layered
            and model.activation == model.teacher
            and hasattr(activations.find(model.activation), "lane_correlation")
        )

    def save(self) -> Arrays:
        return {"state": self._state.copy_to_host(), "words": self._words.copy_to_host()}

    def load(self, saved: Arrays) -> None:
        self._state, self._words = self._send(saved["state"]), self._send(saved["words"])

    def _send(self, array: Array) -> Any:
        return cuda.to_device(np.array(array, order="C"))

    def _launch(self, kernel: Any, *arguments: Any) -> None:
        with (
            warnings.catch_warnings()
        ):  # A small batch leaves the GPU mostly idle, as the docs say.
            warnings.filterwarnings("ignore", ".*Grid size")
            kernel[-(-self._runs // _BLOCK), min(_BLOCK, self._runs)](*arguments)

    def _rows(self, gaps: Array) -> Any:
        model = self._model
        p, k = model.p, model.k
        out = cuda.device_array((len(gaps), p * (p + k + self._layered), self._runs), np.float64)
        kernel = _compiled(advance_kernel, model.activation, model.teacher, self._layered, p, k)
        constants = self._send(model.teacher_layer), rates(model, self._d), float(self._d - p - k)
        self._launch(kernel, self._state, self._words, self._send(gaps), out, *constants)
        return out

    def skip(self, steps: int) -> None:
        self._rows(np.array([steps]))
        cuda.synchronize()

    def advance(self, gaps: Array) -> Array:
        rows = np.moveaxis(self._rows(gaps).copy_to_host(), 2, 0)
        return np.asarray(rows).reshape(self._runs, len(gaps), self._model.p, -1)

    def reduce(self, gaps: Array, odes: Array, P: Array) -> Array:
        """`advance`, but only `reduce_kernel`'s numbers leave the GPU, over (number, run, gap).

        `odes` holds [Q M] over (ODE, gap, entry).
        """
        model = self._model
        out = cuda.device_array((2 + 2 * len(odes), len(gaps), self._runs), np.float64)
        kernel = _compiled(reduce_kernel, model.activation, model.p, model.k)
        self._launch(kernel, self._rows(gaps), self._send(odes), self._send(P), out)
        return np.asarray(out.copy_to_host()).swapaxes(1, 2)
