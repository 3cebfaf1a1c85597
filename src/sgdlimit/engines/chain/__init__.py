"""The engine `overlaps`: SGD itself in law, at a cost for each step that does not depend on d."""

import math

from sgdlimit.engines.cpu import own_activation_seconds
from sgdlimit.engines.protocol import BatchLimits, Runs, Setup
from sgdlimit.problem.model import Model


class Chain:
    name = "overlaps"
    device = "cpu"
    group = 8  # One seed in each lane.
    batch_limits = BatchLimits()

    def refusal(self, model: Model, d: int) -> str | None:
        if model.inputs != "gaussian":
            return f"engine 'overlaps' needs Gaussian inputs, not {model.inputs!r}; use 'weights'"
        units = model.p + model.k
        if d < units:
            return f"engine 'overlaps' needs d ≥ p+k = {units}, not d = {d}; use 'weights'"
        return None

    def start(self, setup: Setup) -> Runs:
        from sgdlimit.engines.chain.runs import ChainRuns

        return ChainRuns(setup)

    def busy_runs(self, seeds: int) -> int:
        return math.ceil(seeds / self.group) * self.group

    def step_seconds(self, model: Model, d: int) -> float:
        p, k = model.p, model.k
        beyond_cache = min(1 + p / 600, 2.5) if p > 150 else 1
        nanoseconds = 4 + 5.5 * (p + k) + 0.18 * p * k + 0.22 * p * p * beyond_cache
        return own_activation_seconds(model) + 1e-9 * nanoseconds

    def record_seconds(self, model: Model, d: int) -> float:
        products_a_nanosecond = 20 if model.p < 500 else 6
        return 1e-9 * model.p**3 / products_a_nanosecond

    def state_bytes(self, model: Model, d: int) -> int:
        return 8 * (model.p + model.k) ** 2
