"""The engine `weights`: SGD on the weights in R^d, as the algorithm is written."""

import math

from sgdlimit.engines.protocol import BatchLimits, Engine, Runs, Setup, own_step_seconds
from sgdlimit.engines.weights.runs import row_count, start_runs
from sgdlimit.problem.model import Model
from sgdlimit.problem.state import Arrays


def matrices(saved: Arrays, model: Model, d: int) -> Arrays:
    """The students' and the teachers' weights over (run, coordinate, unit), from saved runs."""
    units = saved["state"][:, : model.k + model.p]
    columns = math.sqrt(d) * units.reshape(*units.shape[:2], -1)[:, :, :d].swapaxes(1, 2)
    return {"W": columns[:, :, model.k :], "W_teacher": columns[:, :, : model.k]}


class OnWeights(Engine):
    name = "weights"
    device = "cpu"
    group = 1
    batch_limits = BatchLimits()

    def refusal(self, model: Model, d: int) -> str | None:
        return None

    def start(self, setup: Setup) -> Runs:
        return start_runs(setup)

    def busy_runs(self, seeds: int) -> int:
        return seeds

    def step_seconds(self, model: Model, d: int) -> float:
        units = row_count(model)
        for_each_weight = 0.2 if units * d < 2e5 else 0.6  # Past that, they leave the cache.
        nanoseconds = 90 + 4 * units + 1.2 * d + units * d * for_each_weight
        return model.batch * (own_step_seconds(model) + 1e-9 * nanoseconds)

    def record_seconds(self, model: Model, d: int) -> float:
        return 1e-9 * model.p * (model.p + model.k) * d / (8 if model.spectrum is None else 1)

    def state_bytes(self, model: Model, d: int) -> int:
        return 8 * (row_count(model) + 2) * (d + 16)
