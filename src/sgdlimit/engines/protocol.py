"""What an engine is."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from sgdlimit.engines.stops import PASS, RECORD, Stops, peaks_of_states
from sgdlimit.problem.formulas.lowering import FUNCTION_COST, cost_in_additions
from sgdlimit.problem.formulas.tree import nodes
from sgdlimit.problem.keys import teacher_activation
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.model import Model, bands
from sgdlimit.problem.starts import band_overlaps
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.problem.state import Array, Arrays, Layout

# In t. It is the longest step that the diffusion chooses, and estimates of cost assume it.
USUAL_DIFFUSION_STEP = 0.5


@dataclass(frozen=True)
class Setup:
    """Some runs before their first step."""

    model: Model
    d: int
    streams: Sequence[str]  # The name of each run's random numbers.
    starts: Sequence[Overlaps]  # One for each run, or one for all.
    variables: Arrays  # The first values of those that the runs hold.
    keeps_bands: bool = False  # Whether a record holds each band's overlaps.
    is_checked: bool = False  # Whether they will be checked against their ODE.
    steps: int = 0  # That each run will take. An engine may work harder to prepare for many.
    weights: Array | None = None  # The rows w/√d themselves, teachers first, if the user gave them.
    diffusion_step: float | None = None
    common_start: Overlaps | None = None  # Seed 0's, for choices that all seeds must share.

    @cached_property
    def factors(self) -> Array:
        """The starts' triangular factors, teachers first. With a spectrum, one for every band."""
        return np.array(
            [band_overlaps.triangular_factors(start, bands(self.model)) for start in self.starts]
        )

    @property
    def is_checked_alike(self) -> bool:
        """Whether they are all checked against one ODE."""
        return self.is_checked and len(self.starts) == 1

    @property
    def layout(self) -> Layout:
        kept_bands = len(bands(self.model).shares) if self.keeps_bands else 0
        shapes = tuple((name, values.shape) for name, values in self.variables.items())
        return Layout(self.model.p, self.model.k, shapes, kept_bands)


def band_sizes(model: Model, d: int) -> Array:
    sizes = bands(model).sizes
    return np.array([d]) if sizes is None else sizes


def own_activation_seconds(model: Model) -> float:
    """What a user's σ adds to a step. It is called lane by lane."""
    layers = (model.activation, model.p), (teacher_activation(model), model.k)
    return 2e-8 * sum(units for sigma, units in layers if not isinstance(sigma, str))


def own_step_seconds(model: Model) -> float:
    """What a user's σ and a user's lines add to a sample."""
    if model.equations is None:
        return own_activation_seconds(model)
    graph = graph_of(model)
    usual = FUNCTION_COST * (2 * model.p + model.k) + 8 * model.p
    drawn = sum(each.size for each in graph.draws_in(graph.step))
    nanoseconds = 0.06 * max(cost_in_additions(nodes(graph.step)) - usual, 0) + 2 * drawn
    return own_activation_seconds(model) + 1e-9 * nanoseconds


def needs_frames(model: Model) -> list[str]:
    """What keeps a step from being along one isotropic input, in words for a refusal."""
    is_set = {"batch": model.batch > 1, "momentum": model.momentum, "a spectrum": model.spectrum}
    return [name for name, value in is_set.items() if value]


class Summary(NamedTuple):
    """What is measured of some states. Each array is over (run, record)."""

    has_diverged: Array
    distances: dict[str, Arrays]  # By the ODE, and then by the block.
    risk: Array | None = None


class Meter(Protocol):
    """Advances runs and measures them where they are, so that their states need not be moved."""

    def __call__(
        self, stops: Stops, step_times: Array, odes: Mapping[str, Arrays], P: Array, whole: bool
    ) -> tuple[Summary, Array | None, Array]:
        """Visit the stops. `odes` holds each ODE's blocks at each record.

        Returns a summary of the records, their states, and the checks' peaks. The states are None
        if the summary has every measure and they were not asked for `whole`.
        """


class Runs(Protocol):
    """Runs of SGD, one for each stream, that take their steps together.

    An engine's class derives from this one, for the defaults.
    """

    stride: int = 1  # The steps from one state to the next that is worth looking at.
    checks_in_kernel: bool = False  # Whether it checks them with no copy of the states.

    def advance(self, gaps: Array, step_times: Array) -> Array:
        """The flat state after each gap's steps, over (run, gap, entry of the `Layout`).

        `step_times` is over (step, each of the graph's `of_time`), and is empty if it has none.
        """

    def skip(self, steps: int, step_times: Array) -> None:
        """Take steps with no record, which for a wide student costs as much as hundreds of them."""

    def visit(self, stops: Stops, step_times: Array) -> tuple[Array, Array]:
        """The states at the records, and the peaks of the checks before each and after the last.
        Those are over (run, interval, Q or M)."""
        if stops.actions.tolist() == [PASS]:
            self.skip(int(stops.gaps[0]), step_times)
            return np.empty((1, 0, 0)), np.zeros((1, 1, 2))
        states = self.advance(stops.gaps, step_times)
        is_record = stops.actions == RECORD
        return states if is_record.all() else states[:, is_record], peaks_of_states(states, stops)

    def meter(self) -> Meter | None:
        """A faster way to measure these runs than `advance`, if there is one."""
        return None

    def save(self) -> Arrays:
        """All that `load` needs to go on as if there had been no stop, by run."""

    def load(self, saved: Arrays) -> None: ...


class Moves(NamedTuple):
    """Where runs would be some `steps` later, under the drift alone and under the noise alone."""

    after_drift: Array
    after_noise: Array
    steps: float


@runtime_checkable
class Paths(Runs, Protocol):
    """Runs of an approximation, which are drawn a piece at a time and cover many steps of SGD."""

    @property
    def reach(self) -> int:
        """The last step of SGD in the present piece."""

    def extend(self) -> None:
        """Draw the next piece."""

    def states_at(self, steps: Array) -> Array:
        """Over (run, entry of the `Layout`), at a step of the present piece for each run."""

    def moves_at(self, steps: Array) -> Moves:
        """Where the states of `states_at` would move to."""

    def step_errors(self) -> Array:
        """For each run, an estimate of the error that its pieces have left so far."""


class BatchLimits(NamedTuple):
    seconds: float = 4
    memory: float = 2**26
    seeds: float = math.inf


class Engine(Protocol):
    """A way to run SGD. Only `start` may import SciPy or compile, so that a config is checked at
    once.

    An engine's class derives from this one, for the defaults.
    """

    name: str
    device: str
    group: int  # A batch holds a multiple of this many seeds.
    batch_limits: BatchLimits
    is_exact: bool = True  # Whether it takes SGD's own steps.

    def suits(self, model: Model, d: int) -> bool:
        """Whether "auto" may take it. That must not depend on the seeds."""
        return True

    def refusal(self, model: Model, d: int) -> str | None:
        """Why it cannot run this model in this dimension, or None if it can."""

    def start(self, setup: Setup) -> Runs: ...

    def busy_runs(self, seeds: int) -> int:
        """The number of runs that a step of this many seeds costs as much as."""

    def step_seconds(self, model: Model, d: int) -> float:
        """One step of one seed, on the reference machine of `costs`."""

    def record_seconds(self, model: Model, d: int) -> float:
        """Finding one seed's overlaps, on that same machine."""

    def state_bytes(self, model: Model, d: int) -> int:
        """What it holds for one run."""
