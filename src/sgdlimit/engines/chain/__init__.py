"""The engine `overlaps`: SGD itself in law, at a cost for each step that does not depend on d.

A step along one isotropic input keeps a triangular factor, in `kernel`. Any other keeps a `frame`
for each band.
"""

import math

import numpy as np

from sgdlimit.engines.cpu import own_activation_seconds
from sgdlimit.engines.protocol import BatchLimits, Engine, Runs, Setup, band_sizes
from sgdlimit.problem.model import Model, update
from sgdlimit.problem.state import Array


def _has_frames(model: Model) -> bool:
    return model.spectrum is not None or not update(model).is_one_input


def frame_sizes(model: Model, d: int) -> tuple[int, Array]:
    """Their rows, and the columns that each has room for. These are part of what a run is."""
    form = update(model)
    moving = model.p * (2 if form.memory else 1)
    rows = model.k + moving
    return rows, np.minimum(
        rows + max(min(form.samples, model.p), moving // 2), band_sizes(model, d)
    )


class Chain(Engine):
    name = "overlaps"
    device = "cpu"
    group = 8  # One seed in each lane.
    batch_limits = BatchLimits()

    def refusal(self, model: Model, d: int) -> str | None:
        if model.inputs != "gaussian":
            return f"engine 'overlaps' needs Gaussian inputs, not {model.inputs!r}; use 'weights'"
        units = model.p + model.k
        if d < units and model.spectrum is None:
            return f"engine 'overlaps' needs d ≥ p+k = {units}, not d = {d}; use 'weights'"
        return None

    def start(self, setup: Setup) -> Runs:
        from sgdlimit.engines.chain.frame_runs import FrameRuns
        from sgdlimit.engines.chain.runs import ChainRuns

        return FrameRuns(setup) if _has_frames(setup.model) else ChainRuns(setup)

    def busy_runs(self, seeds: int) -> int:
        return math.ceil(seeds / self.group) * self.group

    def step_seconds(self, model: Model, d: int) -> float:
        p, k = model.p, model.k
        beyond_cache = min(1 + p / 600, 2.5) if p > 150 else 1
        nanoseconds = 4 + 5.5 * (p + k) + 0.18 * p * k + 0.22 * p * p * beyond_cache
        of_sample = own_activation_seconds(model) + 1e-9 * nanoseconds
        if not _has_frames(model):
            return of_sample
        samples, (rows, rooms) = update(model).samples, frame_sizes(model, d)
        room, new_columns = float(rooms.sum()), len(rooms) * min(samples, p)
        of_frames = 4 * room + 0.2 * rows * (room + rows * new_columns) * beyond_cache
        of_other_bands = samples * (room - rooms[0]) * (1.5 + 0.2 * p)
        return float(samples * of_sample + 1e-9 * (of_frames + of_other_bands))

    def record_seconds(self, model: Model, d: int) -> float:
        products_a_nanosecond = 20 if model.p < 500 else 6
        return 1e-9 * len(band_sizes(model, d)) * model.p**3 / products_a_nanosecond

    def state_bytes(self, model: Model, d: int) -> int:
        if not _has_frames(model):
            return 8 * (model.p + model.k) ** 2
        rows, rooms = frame_sizes(model, d)
        return 16 * rows * int(rooms.sum())
