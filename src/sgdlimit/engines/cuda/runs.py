"""The chain's runs on a GPU: the CPU's streams and steps, and so the same runs."""

import functools
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numba import cuda

from sgdlimit.engines.chain.runs import first_states, places
from sgdlimit.engines.cuda.kernel import advance_kernel, measure_kernel
from sgdlimit.engines.protocol import Meter, Runs, Setup, Summary
from sgdlimit.problem import activations, algorithm, numbers
from sgdlimit.problem.model import update
from sgdlimit.problem.state import Array, Arrays
from sgdlimit.simd.random import generator_states

_THREADS_A_BLOCK = 64


@functools.cache
def _compiled(make: Callable[..., Any], *variant: Any) -> Any:
    return cuda.jit(make(*variant))


def _send(array: Array) -> Any:
    return cuda.to_device(np.array(array, order="C"))


class CudaRuns(Runs):
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._runs = len(setup.streams)
        self.load({"state": first_states(setup), "words": generator_states(setup.streams)})

    def save(self) -> Arrays:
        return {"state": self._states.copy_to_host().T, "words": self._words.copy_to_host().T}

    def load(self, saved: Arrays) -> None:
        self._states = _send(saved["state"].T)
        self._words = _send(saved["words"].T)

    def _launch(self, kernel: Any, *arguments: Any) -> None:
        blocks = math.ceil(self._runs / _THREADS_A_BLOCK)
        with warnings.catch_warnings():
            # A small batch leaves the GPU mostly idle, as the docs say.
            warnings.filterwarnings("ignore", ".*Grid size")
            kernel[blocks, min(_THREADS_A_BLOCK, self._runs)](*arguments)

    def _advance_on_device(self, gaps: Array, factors: Array) -> Any:
        """The states, over (gap, entry, run)."""
        setup, model = self._setup, self._setup.model
        variant = algorithm.of(model), setup.layered, model.p, model.k, places(setup)
        out = cuda.device_array((len(gaps), setup.layout.size, self._runs), np.float64)
        self._launch(
            _compiled(advance_kernel, *variant),
            self._states,
            self._words,
            _send(gaps),
            _send(factors if len(factors) else np.ones(1)),  # A GPU may refuse an empty array.
            out,
            _send(algorithm.target_table(model)),
            numbers.for_step(model, setup.d),
        )
        return out

    def skip(self, steps: int, factors: Array) -> None:
        self._advance_on_device(np.array([steps]), factors)
        cuda.synchronize()

    def advance(self, gaps: Array, factors: Array) -> Array:
        states: Array = self._advance_on_device(gaps, factors).copy_to_host()
        return np.moveaxis(states, 2, 0)

    def meter(self) -> Meter | None:
        """The GPU can find the risk of one closed-form σ whose units are averaged."""
        of = algorithm.of(self._setup.model)
        forms = activations.find(of.student).closed_forms
        correlation = forms.lane_correlation if forms else None
        same_network = of.has_network_risk and of.teacher == of.student
        averaged = not self._setup.layered and update(self._setup.model).divisor is float
        if correlation is None or not (same_network and averaged):
            return None
        return functools.partial(self._measure, correlation)

    def _measure(
        self,
        correlation: Callable[..., float],
        gaps: Array,
        factors: Array,
        odes: Mapping[str, Arrays],
        P: Array,
    ) -> Summary:
        model, layout = self._setup.model, self._setup.layout
        shape = len(gaps), self._runs
        largest = cuda.device_array(shape, np.float64)
        risks = cuda.device_array(shape, np.float64)
        distances_Q = cuda.device_array((len(odes), *shape), np.float64)
        distances_M = cuda.device_array((len(odes), *shape), np.float64)
        self._launch(
            _compiled(measure_kernel, correlation, model.p, model.k, layout.offsets["M"]),
            self._advance_on_device(gaps, factors),
            _send(np.array([layout.pack(blocks) for blocks in odes.values()])),
            _send(P),
            largest,
            risks,
            distances_Q,
            distances_M,
        )
        each_ode = zip(odes, distances_Q.copy_to_host(), distances_M.copy_to_host(), strict=True)
        distances = {ode: {"Q": of_Q.T, "M": of_M.T} for ode, of_Q, of_M in each_ode}
        return Summary(largest.copy_to_host().T, risks.copy_to_host().T, distances)
