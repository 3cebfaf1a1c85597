"""The engine `overlaps`: SGD itself in law, at a cost for each step that does not depend on d.

A step along one input keeps a triangular factor, in `kernel`. Any other keeps a `frame`.
"""

import math

from sgdlimit.engines.cpu import own_activation_seconds
from sgdlimit.engines.protocol import BatchLimits, Runs, Setup
from sgdlimit.problem.model import Model, update


def frame_size(model: Model, d: int) -> tuple[int, int]:
    """Its rows, and the columns that it has room for. These are part of what a run is."""
    form = update(model)
    moving = model.p * (2 if form.memory else 1)
    rows = model.k + moving
    return rows, min(rows + max(min(form.samples, model.p), moving // 2), d)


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
        from sgdlimit.engines.chain.frame_runs import FrameRuns
        from sgdlimit.engines.chain.runs import ChainRuns

        return ChainRuns(setup) if update(setup.model).is_one_input else FrameRuns(setup)

    def busy_runs(self, seeds: int) -> int:
        return math.ceil(seeds / self.group) * self.group

    def step_seconds(self, model: Model, d: int) -> float:
        p, k = model.p, model.k
        beyond_cache = min(1 + p / 600, 2.5) if p > 150 else 1
        nanoseconds = 4 + 5.5 * (p + k) + 0.18 * p * k + 0.22 * p * p * beyond_cache
        of_sample = own_activation_seconds(model) + 1e-9 * nanoseconds
        form = update(model)
        if form.is_one_input:
            return of_sample
        rows, room = frame_size(model, d)
        new_columns = min(form.samples, p)
        of_frame = 4 * room + 0.2 * rows * (room + rows * new_columns) * beyond_cache
        return form.samples * of_sample + 1e-9 * of_frame

    def record_seconds(self, model: Model, d: int) -> float:
        products_a_nanosecond = 20 if model.p < 500 else 6
        return 1e-9 * model.p**3 / products_a_nanosecond

    def state_bytes(self, model: Model, d: int) -> int:
        if update(model).is_one_input:
            return 8 * (model.p + model.k) ** 2
        return 16 * math.prod(frame_size(model, d))
