"""The engine `overlaps` on an NVIDIA GPU, with one run in each thread.

It has the CPU's step, geometries and random streams, and so the CPU's runs up to rounding. Copying
states to the host is slow. So the kernels in `measures.py` and `passage.py` measure and test them
where they are. Q, M and P are the overlaps among students, between students and teachers, and among
teachers, of which there are p and k. A *group* is a block of threads. The speeds here were measured
on an H100, as docs/gpu.md describes.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from sgdlimit.engines import step
from sgdlimit.engines.chain import Chain, geometry_and_arrays, triangular
from sgdlimit.engines.compiled import CompiledRuns
from sgdlimit.engines.cuda import measures, passage
from sgdlimit.engines.protocol import (
    BatchLimits,
    Meter,
    Runs,
    Setup,
    Summary,
    Watch,
    Watcher,
    matrix_entries,
    options_needing_frames,
)
from sgdlimit.engines.stops import Stops
from sgdlimit.kernels import gpu
from sgdlimit.kernels.lanes import FLOAT_BYTES
from sgdlimit.problem.language.equations import graph_of, measure_names
from sgdlimit.problem.model import Model
from sgdlimit.problem.state import OVERLAPS, Array, Arrays

_MAX_UNITS = 80  # The limit on p + k, since each thread holds a whole run.
_MAX_ENTRIES = 2**15  # The limit on a step's arrays, for the same reason.
_RUNS_TO_FILL_A_GPU = 2**15
_CALL_BYTES = 2**27  # The most that the states of one launch may take, unless it has only one.
# How many cores a full GPU is worth, by the most numbers in a run's state. Most of the first fits
# in a thread's registers, and half of the second. Any other is read from memory at every step.
_CORES_BY_STATE_SIZE = {150: 600, 256: 130, math.inf: 20}


def _is_watched_in_kernel(model: Model, name: str) -> bool:
    """Return whether the GPU can find this quantity: a block of the state, or a closed risk."""
    return name not in measure_names(model) or (
        name == "risk" and bool(measures.closed_risk(model))
    )


class CudaRuns(CompiledRuns):
    """The chain's runs, with their arrays in the GPU's memory."""

    def __init__(self, setup: Setup) -> None:
        self._model, self._layout = setup.model, setup.layout
        self._groups = math.ceil(len(setup.streams) / gpu.THREADS_A_BLOCK)
        super().__init__(setup, *geometry_and_arrays(setup), width=gpu.THREADS_A_BLOCK)
        state_bytes = FLOAT_BYTES * self._groups * gpu.THREADS_A_BLOCK * setup.layout.size
        self.max_call_states = max(1, _CALL_BYTES // state_bytes)

    def _to_groups(self, by_run: Array) -> Any:
        return gpu.to_device(super()._to_groups(by_run))

    def _to_runs(self, grouped: Any) -> Array:
        return gpu.to_host(grouped, self._run_count)

    def _zeros(self, *shape: int) -> Any:
        return gpu.zeros(self._groups, *shape)

    def _kernel(self) -> Callable[..., None]:
        return functools.partial(gpu.launch, step.advance, self._groups)

    def watcher(self, watch: Watch) -> Watcher | None:
        if not _is_watched_in_kernel(self._model, watch.name):
            return None
        return functools.partial(self._advance_and_watch, watch)

    def _advance_and_watch(
        self, watch: Watch, gaps: Array, time_inputs: Array, is_waiting: Array
    ) -> tuple[Array, Array, Array]:
        model, layout = self._model, self._layout
        is_risk = watch.name in measure_names(model)
        quantity = (
            measures.closed_risk(model) if is_risk else passage.Entries.watched(watch, layout)
        )
        test = quantity, watch.sign, watch.level, watch.stops, np.array(watch.P, order="C")
        work, states = self._zeros(model.p + model.k), self._zeros(len(gaps), layout.size)
        endings = self._to_groups(np.where(is_waiting, np.inf, 0)[:, None])
        end_states = self._zeros(layout.size)
        arrays = gaps, time_inputs.ravel(), work, states, endings, end_states
        arguments = *self._model_arguments, *test, *arrays, *self._state.values(), *self._shared
        gpu.launch(passage.advance_and_watch, self._groups, *arguments)
        return self._to_runs(states), self._to_runs(endings)[:, 0], self._to_runs(end_states)

    def meter(self) -> Meter:
        return self._visit_and_measure

    def _visit_and_measure(
        self,
        stops: Stops,
        time_inputs: Array,
        odes: Mapping[str, Arrays],
        P: Array,
        needs_states: bool,
    ) -> tuple[Summary, Array | None, Array]:
        """Return a summary of the records, their states if the host needs them, and the *peaks*,
        which are the largest distances from the ODE between records."""
        variant, *_, parameters = self._model_arguments
        p, k = self._model.p, self._model.k
        records_only_risk = len(measure_names(self._model)) == 1
        square = measures.closed_risk(self._model) if records_only_risk else None
        states, peaks = self._call_kernel(stops, time_inputs)
        records = states.shape[1]
        flat_odes = np.empty((len(odes), records, p * (p + k)))
        for flat, blocks in zip(flat_odes, odes.values(), strict=True):
            flat[:] = np.hstack([blocks[name].reshape(records, -1) for name in OVERLAPS])
        work = self._zeros(p + k)
        out = self._zeros(records, 2 + 2 * len(odes))  # `measure` says what a row holds.
        arrays = parameters, np.array(P, order="C"), flat_odes, states, work, out
        gpu.launch(measures.measure, self._groups, variant, square, *arrays)

        diverged_parts, risks, *distances = np.moveaxis(self._to_runs(out), -1, 0)
        pairs = zip(odes, distances[::2], distances[1::2], strict=True)
        by_ode = {ode: {"Q": in_Q, "M": in_M} for ode, in_Q, in_M in pairs}
        summary = Summary(diverged_parts > 0, by_ode, risks if square else None)
        host_states = self._to_runs(states) if needs_states or not square else None
        return summary, host_states, self._to_runs(peaks)


class CudaChain(Chain):
    device = "cuda"
    # A batch may fill the GPU several times over, in up to 1 GiB. Both numbers are choices.
    batch_limits = BatchLimits(seconds=math.inf, memory=2**30, seeds=4 * _RUNS_TO_FILL_A_GPU)

    def refusal(self, model: Model, d: int) -> str | None:
        if super().refusal(model, d):
            return "device 'cuda' runs only the engine 'overlaps': Gaussian inputs, and d ≥ p+k"
        if not all(isinstance(sigma, str) for sigma in graph_of(model).activations.values()):
            return "device 'cuda' runs only the built-in activations and formulas"
        if model.p + model.k > _MAX_UNITS:
            return f"device 'cuda' takes p+k up to {_MAX_UNITS}"
        if (entries := matrix_entries(graph_of(model))) > _MAX_ENTRIES:
            return (
                f"device 'cuda' takes a step whose arrays have up to {_MAX_ENTRIES:,} entries in "
                f"all, and this one's have {entries:,}"
            )
        return None

    def start(self, setup: Setup) -> Runs:
        return CudaRuns(setup)

    def busy_runs(self, seeds: int) -> int:
        return max(seeds, _RUNS_TO_FILL_A_GPU)

    def cores_worth(self, model: Model) -> float:
        size = (
            math.inf if options_needing_frames(model) else triangular.state_size(model.p, model.k)
        )
        size += matrix_entries(graph_of(model))
        return next(cores for limit, cores in _CORES_BY_STATE_SIZE.items() if size <= limit)

    def watches(self, model: Model, name: str) -> bool:
        return _is_watched_in_kernel(model, name)

    def step_seconds(self, model: Model, d: int) -> float:
        return super().step_seconds(model, d) / self.cores_worth(model)

    def record_seconds(self, model: Model, d: int) -> float:
        return 0.0  # Only the host's share of a record counts.
