"""The engine `blocks`: SGD itself in law, for wide students, with its work in matrix products."""

from sgdlimit.engines.blocks.geometry import block_length
from sgdlimit.engines.protocol import BatchLimits, Engine, Runs, Setup, needs_frames
from sgdlimit.problem.model import Model

_WIDE = 512  # From this p on, it is quicker than the chain even when that has all its lanes full.


class Blocks(Engine):
    name = "blocks"
    device = "cpu"
    group = 1
    batch_limits = BatchLimits()

    def suits(self, model: Model, d: int) -> bool:
        return model.p >= _WIDE and d >= model.p + model.k

    def refusal(self, model: Model, d: int) -> str | None:
        if model.inputs != "gaussian":
            return f"engine 'blocks' needs Gaussian inputs, not {model.inputs!r}; use 'weights'"
        if options := needs_frames(model):
            return f"engine 'blocks' cannot run {' or '.join(options)}; use 'overlaps'"
        return None

    def start(self, setup: Setup) -> Runs:
        from sgdlimit.engines.blocks.runs import BlockRuns

        return BlockRuns(setup)

    def busy_runs(self, seeds: int) -> int:
        return seeds

    def step_seconds(self, model: Model, d: int) -> float:
        n = model.p + model.k
        return 1e-9 * (4000 + 30 * n + 0.11 * n * n)

    def record_seconds(self, model: Model, d: int) -> float:
        return 1e-4 + 1e-8 * (model.p + model.k) ** 2

    def state_bytes(self, model: Model, d: int) -> int:
        n, length = model.p + model.k, block_length(model)
        return 8 * (n * n + length * (2 * n + length))
