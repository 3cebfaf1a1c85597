"""The engine `weights`: SGD on the weights in R^d, as the algorithm is written."""

from sgdlimit.engines.cpu import own_activation_seconds
from sgdlimit.engines.protocol import BatchLimits, Runs, Setup
from sgdlimit.problem.model import Model


class Weights:
    name = "weights"
    device = "cpu"
    group = 1
    batch_limits = BatchLimits()

    def refusal(self, model: Model, d: int) -> str | None:
        return None

    def start(self, setup: Setup) -> Runs:
        from sgdlimit.engines.weights.runs import WeightRuns

        return WeightRuns(setup)

    def busy_runs(self, seeds: int) -> int:
        return seeds

    def step_seconds(self, model: Model, d: int) -> float:
        units = model.p + model.k
        for_each_weight = 0.2 if units * d < 2e5 else 0.6  # Past that, they leave the cache.
        nanoseconds = 90 + 4 * units + 1.2 * d + units * d * for_each_weight
        return own_activation_seconds(model) + 1e-9 * nanoseconds

    def record_seconds(self, model: Model, d: int) -> float:
        return 1e-9 * model.p * (model.p + model.k) * d / 8

    def state_bytes(self, model: Model, d: int) -> int:
        return 8 * (model.p + model.k + 2) * (d + 16)
