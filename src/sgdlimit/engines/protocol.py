"""What an engine must do, and the facts about a model that several engines need.

An `Engine` says what it can run and at what cost. Given a `Setup`, it starts some `Runs`, which
`runs/batch.py` then takes through their steps and reads at the records. A run's state is *flat*:
its overlaps Q and M and its *variables* (what steps change beside the weights, such as a bias) lie
end to end, as its `Layout` says. A model's *graph* holds its equations, which are called *lines*. A
*band* is a set of the input's coordinates that share one variance, and a *spectrum* lists the
bands. Times in seconds are rough fits for the reference machine of `sgdlimit.costs`.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from sgdlimit.engines.geometry import overlaps_read, reads_input_products
from sgdlimit.engines.rewriting import kernel_step
from sgdlimit.engines.stops import RECORD, Stops, peaks_of_states
from sgdlimit.problem.formulas.lowering import FUNCTION_COST, cost_in_additions
from sgdlimit.problem.formulas.tree import Call, nodes
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.language.graph import Graph
from sgdlimit.problem.model import Model, bands
from sgdlimit.problem.starts import band_overlaps
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.problem.state import Array, Arrays, Layout

# The longest step that the diffusion chooses, in the ODE's time t. Estimates of cost assume it.
USUAL_DIFFUSION_STEP = 0.5


@dataclass(frozen=True)
class Setup:
    """All that an engine is told about some runs before their first step."""

    model: Model
    d: int
    streams: Sequence[str]  # For each run, the name that seeds its random numbers.
    starts: Sequence[Overlaps]  # One for each run, or one for all.
    variables: Arrays  # The first values of the variables that the runs store.
    keeps_bands: bool = False  # If true, a record holds each band's overlaps.
    is_checked: bool = False  # If true, the runs' distance from their ODE is found between records.
    steps: int = 0  # How many each run will take. An engine may work harder to prepare for many.
    weights: Array | None = None  # The rows w/√d themselves, teachers first, if the user gave them.
    diffusion_step: float | None = None  # The user's step in t, for the engine `diffusion`.
    common_start: Overlaps | None = None  # Seed 0's, from which the diffusion chooses its steps.

    @functools.cached_property
    def factors(self) -> Array:
        """The triangular factors of all the units' overlaps, with the teachers first. Each start
        has one, or with a spectrum one for every band."""
        return np.array(
            [band_overlaps.triangular_factors(start, bands(self.model)) for start in self.starts]
        )

    @property
    def is_checked_against_one_ode(self) -> bool:
        return self.is_checked and len(self.starts) == 1

    @property
    def layout(self) -> Layout:
        kept_bands = len(bands(self.model).shares) if self.keeps_bands else 0
        shapes = tuple((name, values.shape) for name, values in self.variables.items())
        return Layout(self.model.p, self.model.k, shapes, kept_bands)


class Summary(NamedTuple):
    """What has been measured of some recorded states. Each array is over (run, record)."""

    has_diverged: Array
    distances: dict[str, Arrays]  # From each ODE by its name, in "Q" and in "M".
    risk: Array | None = None


class Meter(Protocol):
    """Advances runs and measures them where they are, so that their states need not leave a GPU."""

    def __call__(
        self,
        stops: Stops,
        time_inputs: Array,
        odes: Mapping[str, Arrays],
        P: Array,
        needs_states: bool,
    ) -> tuple[Summary, Array | None, Array]:
        """Visit the stops, and return a summary of the records, the states there, and the peaks.

        `odes` has each ODE's Q and M at each record, and P is the teachers' overlaps. The states
        and the peaks are those of `Runs.visit`. The states are None if the summary has all that
        the model measures, unless the caller `needs_states`.
        """


class Watch(NamedTuple):
    """A test of whether `sign` times a quantity is at least `sign` times a `level`."""

    name: str  # A measure or a block of the state.
    entry: tuple[int, ...]  # With none, Q or M stands for the largest of its absolute values.
    sign: float
    level: float
    stops: bool  # If true, the states of a run that has met the level or diverged are not read.
    P: Array  # The teachers' overlaps.


class Watcher(Protocol):
    """Advances runs, and tests them after every step where they are."""

    def __call__(
        self, gaps: Array, time_inputs: Array, is_waiting: Array
    ) -> tuple[Array, Array, Array]:
        """Return the states of `Runs.advance`, and then for each waiting run the number of steps
        after which it met the level or diverged, or else infinity, and its flat state there."""


class Runs(Protocol):
    """Runs of SGD, one for each stream, that take their steps together.

    In each method, `time_inputs` has a row for each step, with what the step reads of the time,
    such as a schedule's factor. It is empty if a step reads nothing.
    """

    stride: int = 1  # A hint: states fewer steps apart than this show little that is new.
    checks_in_kernel: bool = False  # If true, `visit` makes its checks with no copy of the states.
    max_call_states: int | None = None  # For one call, if that is not limited by the CPU's cache.

    def advance(self, gaps: Array, time_inputs: Array) -> Array:
        """Take each gap's number of steps in turn, and return the flat states after each, over
        (run, gap, entry)."""

    def visit(self, stops: Stops, time_inputs: Array) -> tuple[Array, Array]:
        """Take the runs through the stops, and return their states and their peaks.

        A stop may *record* the state, or *check* its distance from the ODE, whose entries `stops`
        holds. A peak is the largest distance at the checks before a record, or after the last. The
        states are over (run, record, entry), and the peaks over (run, interval, Q or M).
        """
        states = self.advance(stops.gaps, time_inputs)
        is_record = stops.actions == RECORD
        recorded = states if is_record.all() else states[:, is_record]  # Indexing makes a copy.
        return recorded, peaks_of_states(states, stops)

    def meter(self) -> Meter | None:
        """Return a faster way to measure these runs than `visit`, if there is one."""
        return None

    def watcher(self, watch: Watch) -> Watcher | None:
        """Return a faster way to make this test than to read every state, if there is one."""
        return None

    def save(self) -> Arrays:
        """Return all that `load` needs to go on as if there had been no pause. Each array has the
        run as its first axis, and may change with the next step unless it is copied."""

    def load(self, saved: Arrays) -> None:
        """Put the runs back where they were when `save` returned these arrays."""


class Moves(NamedTuple):
    """The flat states that runs would have some `steps` later, under the ODE's drift alone and
    under SGD's noise alone."""

    after_drift: Array
    after_noise: Array
    steps: float


@runtime_checkable
class Paths(Runs, Protocol):
    """Runs of an approximation to SGD. They are drawn a *piece* at a time, and each piece covers
    many of SGD's steps."""

    @property
    def reach(self) -> int:
        """The last step of SGD in the present piece."""

    def extend(self) -> None:
        """Draw the next piece."""

    def states_at(self, steps: Array) -> Array:
        """Return each run's flat state at its own one of the `steps`, in the present piece."""

    def moves_at(self, steps: Array) -> Moves:
        """Return where the states of `states_at` would move to."""

    def step_errors(self) -> Array:
        """Return an estimate of the error that each run's pieces have left so far."""


class BatchLimits(NamedTuple):
    """The most time, bytes and seeds for one batch of runs that step together."""

    seconds: float = 4
    memory: float = 64 * 2**20
    seeds: float = math.inf


class Engine(Protocol):
    """A way to run SGD. Only `start` may import SciPy or compile, so a config is quick to check."""

    name: str
    device: str = "cpu"
    group: int = 1  # A batch holds a multiple of this many seeds.
    batch_limits: BatchLimits = BatchLimits()
    is_exact: bool = True  # An exact engine takes SGD's own steps.

    def suits(self, model: Model, d: int) -> bool:
        """Return whether "auto" may choose this engine. That must not depend on the seeds."""
        return True

    def refusal(self, model: Model, d: int) -> str | None:
        """Return why the engine cannot run this model in this dimension, or None if it can."""
        return None

    def start(self, setup: Setup) -> Runs: ...

    def busy_runs(self, seeds: int) -> int:
        """Return how many runs a step of this many seeds pays for, with those that lie idle."""
        return seeds

    def cores_worth(self, model: Model) -> float:
        """Return how many times faster than one core the engine's kernels are."""
        return 1

    def watches(self, model: Model, name: str) -> bool:
        """Return whether the engine's runs have a `watcher` for the quantity of this name."""
        return False

    def step_seconds(self, model: Model, d: int) -> float:
        """Return the time of one step of one seed."""

    def record_seconds(self, model: Model, d: int) -> float:
        """Return the time that it takes to find one seed's overlaps."""

    def state_bytes(self, model: Model, d: int) -> int:
        """Return the memory that the engine holds for one run."""


def band_sizes(model: Model, d: int) -> Array:
    """Return the number of coordinates in each band. With no spectrum, one band has all d."""
    sizes = bands(model).sizes
    return np.array([d]) if sizes is None else sizes


def options_needing_frames(model: Model) -> list[str]:
    """Return what keeps the model's step from being along one isotropic input, the teachers and
    each student's own weights, in words for a refusal. With any of those options, the chain needs
    the geometry of `chain/frames.py`."""
    step = graph_of(model).exact_step
    is_set = {
        "several inputs in a sample": step.input_count > 1,
        "a step of one student along another": step.along_students is not None,
        "batch": model.batch > 1,
        "momentum": model.momentum > 0,
        "a spectrum": model.spectrum is not None,
    }
    return [name for name, value in is_set.items() if value]


@functools.lru_cache(maxsize=1024)
def extra_sample_seconds(graph: Graph) -> float:
    """Return how much longer a sample's lines take than the default lines with a built-in σ.

    That is the time of any further operations, of the random draws, and of an activation σ that is
    a user's own code, which is called for one number at a time.
    """
    formulas = kernel_step(graph).formulas
    parts = [part for part in nodes(formulas) if part.symbols]  # Constants cost nothing.
    # The engines' own estimates include σ, σ′ and the default lines for both layers, which cost
    # about this many additions.
    usual_operations = FUNCTION_COST * (2 * graph.p + graph.k + 2) + 9 * graph.p + graph.k
    operations = max(cost_in_additions(parts) - usual_operations, 0)
    draws = sum(draw.size for draw in graph.draws_in(formulas))
    user_code = {name for name, sigma in graph.activations.items() if not isinstance(sigma, str)}
    user_arguments = {
        part.operands[0]
        for part in parts
        if isinstance(part, Call) and part.name.rstrip("'") in user_code  # σ or a derivative.
    }
    user_calls = sum(argument.size for argument in user_arguments)
    return 1e-9 * (0.06 * operations + 2 * draws + 20 * user_calls)


@functools.lru_cache(maxsize=1024)
def matrix_entries(graph: Graph) -> int:
    """Return how many numbers a run holds in a step's arrays, leaving out any that have at most
    one for each unit."""
    sizes = (part.size for part in nodes(kernel_step(graph).formulas))
    return sum(size for size in sizes if size > max(graph.p, graph.k))


@functools.lru_cache(maxsize=1024)
def further_products(graph: Graph, batch: int) -> float:
    """Return about how many inner products of two rows a step is worth, beyond its inputs' fields
    and updates. They go on the overlaps Q, on the inputs' own products, and on mixing students."""
    step, p = graph.exact_step, graph.p
    reads_Q = any(read.block == "Q" and not read.entry for read in overlaps_read(graph))
    between_inputs = batch * step.input_count**2 / 2 if reads_input_products(graph) else 0
    return between_inputs + p * p * (reads_Q / 2 + (step.along_students is not None))
