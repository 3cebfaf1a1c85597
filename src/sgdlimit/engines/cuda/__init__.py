"""The engine `overlaps` on an NVIDIA GPU, with the same step as on the CPU."""

import math

from sgdlimit.engines.chain import Chain
from sgdlimit.engines.cuda.runs import CudaRuns
from sgdlimit.engines.protocol import BatchLimits, Runs, Setup, own_activation_seconds
from sgdlimit.problem.model import Model

_MOST_UNITS = 80  # Each thread holds a whole run.
# Assumed, not measured: a GPU is worth this many cores once it has this many runs at once.
_CORES = 100
_RUNS_THAT_FILL_IT = 2**14


class CudaChain(Chain):
    device = "cuda"
    batch_limits = BatchLimits(seconds=math.inf, memory=2**30, seeds=8 * _RUNS_THAT_FILL_IT)

    def refusal(self, model: Model, d: int) -> str | None:
        if super().refusal(model, d):
            return "device 'cuda' runs only the engine 'overlaps': Gaussian inputs, and d ≥ p+k"
        if own_activation_seconds(model):
            return "device 'cuda' runs only the built-in activations and formulas"
        if model.p + model.k > _MOST_UNITS:
            return f"device 'cuda' takes p+k up to {_MOST_UNITS}"
        return None

    def start(self, setup: Setup) -> Runs:
        return CudaRuns(setup)

    def busy_runs(self, seeds: int) -> int:
        return max(seeds, _RUNS_THAT_FILL_IT)

    def step_seconds(self, model: Model, d: int) -> float:
        return super().step_seconds(model, d) / _CORES

    def record_seconds(self, model: Model, d: int) -> float:
        return 0.0  # Only the host's share of a record counts.
