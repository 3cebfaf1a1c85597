"""The engine `overlaps`: SGD itself in law, at a cost for each step that does not depend on d.

A step along one isotropic input has the geometry in `triangular`. Any other has that in `frames`.
"""

import math

from sgdlimit.engines.chain import frames, triangular
from sgdlimit.engines.compiled import CompiledRuns
from sgdlimit.engines.geometry import Geometry
from sgdlimit.engines.protocol import (
    BatchLimits,
    Engine,
    Runs,
    Setup,
    band_sizes,
    needs_frames,
    own_step_seconds,
)
from sgdlimit.kernels.lanes import WIDTH
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.model import Model
from sgdlimit.problem.state import Array, Arrays

_WORTH_A_KERNEL = 0.2  # Seconds of work. Each width is compiled once, and then kept on disk.
_WIDEST_IN_CACHE = 64  # Students.


def geometry_and_arrays(setup: Setup) -> tuple[type[Geometry], Arrays, tuple[Array, ...]]:
    """As `CompiledRuns` takes them."""
    if not needs_frames(setup.model):
        return triangular.Triangular, {"state": triangular.first_states(setup)}, ()
    reads_length = "xx" in graph_of(setup.model).step_reads
    geometry = frames.FramesOfWholeInputs if reads_length else frames.Frames
    return geometry, frames.first_state(setup), frames.shared_arrays(setup)


class Chain(Engine):
    name = "overlaps"
    device = "cpu"
    group = WIDTH  # One seed in each lane.
    batch_limits = BatchLimits()

    def refusal(self, model: Model, d: int) -> str | None:
        if model.inputs != "gaussian":
            return f"engine 'overlaps' needs Gaussian inputs, not {model.inputs!r}; use 'weights'"
        units = model.p + model.k
        if d < units and model.spectrum is None:
            return f"engine 'overlaps' needs d ≥ p+k = {units}, not d = {d}; use 'weights'"
        return None

    def start(self, setup: Setup) -> Runs:
        width = WIDTH if needs_frames(setup.model) else self.width(setup)
        return CompiledRuns(setup, *geometry_and_arrays(setup), width=width)

    def width(self, setup: Setup) -> int:
        """The lanes in a group of runs. Every width gives the same runs.

        With twice the usual number, one half works while the other waits for a square root.
        """
        model, runs = setup.model, len(setup.streams)
        seconds = max(runs, WIDTH) * setup.steps * self.step_seconds(model, setup.d)
        if seconds < _WORTH_A_KERNEL:
            return WIDTH
        if runs == 1:
            return 1
        fills_pairs_of_groups = math.ceil(runs / WIDTH) % 2 == 0
        return 2 * WIDTH if fills_pairs_of_groups and model.p <= _WIDEST_IN_CACHE else WIDTH

    def busy_runs(self, seeds: int) -> int:
        return math.ceil(seeds / self.group) * self.group

    def step_seconds(self, model: Model, d: int) -> float:
        p, k = model.p, model.k
        beyond_cache = min(1 + p / 600, 2.5) if p > 150 else 1
        nanoseconds = 4 + 5.5 * (p + k) + 0.18 * p * k + 0.22 * p * p * beyond_cache
        of_sample = own_step_seconds(model) + 1e-9 * nanoseconds
        if not needs_frames(model):
            return of_sample
        samples, rows, rooms = (
            model.batch,
            k + p * (2 if model.momentum else 1),
            frames.capacities(model, d),
        )
        room, new_columns = float(rooms.sum()), len(rooms) * min(samples, p)
        of_frames = 4 * room + 0.2 * rows * (room + rows * new_columns) * beyond_cache
        of_other_bands = samples * (room - rooms[0]) * (1.5 + 0.2 * p)
        return float(samples * of_sample + 1e-9 * (of_frames + of_other_bands))

    def record_seconds(self, model: Model, d: int) -> float:
        products_a_nanosecond = 20 if model.p < 500 else 6
        return 1e-9 * len(band_sizes(model, d)) * model.p**3 / products_a_nanosecond

    def state_bytes(self, model: Model, d: int) -> int:
        if not needs_frames(model):
            return 8 * (model.p + model.k) ** 2
        return 16 * frames.state_size(model, d)
