"""A *case* is one model, start and dimension d, run for several seeds and recorded at given steps.

It is the unit of work: a study is a list of cases, and `sl.simulate` makes one. A case checks its
own settings, chooses its engine, and converts between the clocks. Those are the number of steps,
the ODE's time t, which grows by δt in a step, and α, the number of samples over d.

Q, M and P are the overlaps: among the students, between students and teachers, and among teachers.
A *variable* is any other value that steps change, such as a bias. If the inputs have a spectrum, a
*band* is those of their coordinates that share one variance.
"""

from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sgdlimit import checks, engines
from sgdlimit.engines.protocol import Engine
from sgdlimit.problem import schedules, starts
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.model import (
    Model,
    check_dimension,
    describe,
    in_dimension,
    measures_need_bands,
)
from sgdlimit.problem.starts.overlaps import Overlaps, Weights, without_weights
from sgdlimit.problem.state import Array
from sgdlimit.runs import observables
from sgdlimit.runs.identity import Identity
from sgdlimit.runs.passage import Passage, canonical_quantity
from sgdlimit.theory.means import risk, step_means

MAX_STEPS = 2**62  # Steps are counted in 64-bit integers.
_SCHEDULE_TESTS = 257  # A new case tries its schedule at this many steps. The number is arbitrary.


def nearest_steps(t: Array, dt: float) -> tuple[int, ...]:
    """Return the step that is nearest to each of these rising times."""
    last = float(t[-1])
    if last / dt > MAX_STEPS:
        raise ValueError(f"t = {last:g} is {last / dt:.2g} steps of δt = {dt:.2g}: too many")
    return tuple(np.rint(t / dt).astype(np.int64).tolist())


def _without_empty(**settings: Any) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value}


class OdeTarget(NamedTuple):
    """The runs that an ODE with sampled means is solved for. Its last digits depend on them."""

    horizon: float  # Their last time t.
    dt: float  # The time of their steps. The shorter that is, the more accurate the ODE must be.


@dataclass(frozen=True, kw_only=True, eq=False)
class Case:
    """What to run, and what to record of it. Its model, start and engine must fit together."""

    model: Model
    start: starts.AnyStart
    d: int
    steps: tuple[int, ...]  # The steps at which the runs are recorded, in rising order.
    engine: str = "auto"  # "auto" is replaced by the name of the engine that it chooses.
    device: str = "cpu"
    seeds: int = 1  # The runs are those of the seeds 0 to `seeds` − 1.
    keep: int = 1  # This many of the first seeds have their states stored.
    odes: tuple[str, ...] = ("full",)  # The ODEs to compare each run with. "full" is the true one.
    ode_target: OdeTarget | None = None  # With None, they are solved for this case's own runs.
    predictions: tuple[str, ...] = ()  # The predicted fluctuations that are stored beside them.
    prediction_paths: int | None = None  # Each samples this many paths, or as many as are cheap.
    bands: bool = False  # If true, kept states hold the overlaps of each band too.
    passage: Passage | None = None  # A level that every step is tested against.
    observables: dict[str, str] = field(default_factory=dict)  # Formulas, by their names.
    resumable: bool = False  # If true, results hold the engine's last state, so runs can go on.
    diffusion_step: float | None = None  # The longest step in t of the engine "diffusion".
    replicate: int = 0  # Each replicate of a study has random numbers of its own.

    # The remaining fields have no effect on the runs.
    labels: dict[str, float | str] = field(default_factory=dict)  # Its role in its study.
    analyses: int = 1  # How often its study may look at the results. More looks widen intervals.
    # To find its share of an estimate's variance, only these of a bootstrap's resamples draw its
    # seeds anew, and the others keep the actual ones. With None, all do.
    resampled: range | None = None

    def __post_init__(self) -> None:
        checks.set_frozen(self, model=in_dimension(self.model, self.d))
        bands = observables.should_keep_bands(self.model, self.bands, self.observables)
        checks.set_frozen(self, bands=bands)
        checks.set_frozen(self, start=starts.validate(self.start, self.model, self.d))
        if self.passage:
            shapes = starts.variable_shapes(self.start, self.model)
            quantity = canonical_quantity(self.passage.of, self.model, shapes)
            checks.set_frozen(self, passage=replace(self.passage, of=quantity))
        check_dimension(self.model, self.d)
        if graph_of(self.model).has_schedule:  # Refuse a schedule that fails on the way.
            some_steps = np.linspace(0, max(self.steps[-1] - 1, 0), _SCHEDULE_TESTS).round()
            schedules.factors(self.model, self.alpha_at(some_steps))
        checks.set_frozen(self, engine=self.backend.name, device=self.backend.device)
        if isinstance(weights := self.start, Weights) and self.engine != "weights":
            # Every other engine sees only the overlaps of the weights.
            checks.set_frozen(self, start=without_weights(weights))
        if self.diffusion_step is not None and self.backend.is_exact:
            raise ValueError(f"diffusion_step is for the engine 'diffusion', not {self.engine!r}")
        if self.is_compact and (self.bands or (self.has_random_start and self.odes)):
            raise ValueError("bands, and the ODEs of a random start, need keep to be at least 1")
        for formula in self.observables.values():
            observables.check(formula, self.model)

    @cached_property
    def backend(self) -> Engine:
        """The engine that `engine` and `device` name."""
        return engines.choose(self.engine, self.device, self.model, self.d)

    @cached_property
    def identity(self) -> Identity:
        """The names of the case's random numbers, and of its places in the cache and a store."""
        problem = {"model": describe(self.model), "start": starts.describe(self.start), "d": self.d}
        passage = self.passage and asdict(self.passage)
        return Identity(
            problem=problem | _without_empty(replicate=self.replicate),
            engine=self.engine if self.device == "cpu" else f"{self.engine} on {self.device}",
            run_settings=_without_empty(
                bands=self.bands, passage=passage, diffusion_step=self.diffusion_step
            ),
            measure_settings=_without_empty(
                observables=self.observables, prediction_paths=self.prediction_paths
            ),
            steps=self.steps,
            odes=self.odes,
            predictions=self.predictions,
            is_compact=self.is_compact,
            labels=self.labels,
            short_name=f"p{self.model.p}_g{self.model.gamma_eff:.4g}_d{self.d}".replace("+", ""),
            ode_target=self.ode_target or (),
        )

    @cached_property
    def dt(self) -> float:
        return self.model.dt(self.d)

    @property
    def time(self) -> Array:
        """The time t of each record."""
        return np.asarray(np.array(self.steps) * self.dt)

    @property
    def samples(self) -> Array:
        """The number of samples used by each record."""
        return np.multiply(self.steps, float(self.model.batch))

    @property
    def alpha(self) -> Array:
        """The number of samples used by each record, divided by d."""
        return self.alpha_at(self.steps)

    def alpha_at(self, steps: ArrayLike) -> Array:
        """Return the number of samples that these numbers of steps use, divided by d."""
        return np.asarray(np.multiply(steps, float(self.model.batch)) / self.d)

    def check_schedule(self) -> None:
        """Refuse a schedule that fails at any time up to the last step.

        SGD reads the schedule only at its steps, but an ODE also reads it between them.
        """
        schedules.check(self.model, self.alpha_at(self.steps[-1] - 1).item())

    @cached_property
    def has_random_start(self) -> bool:
        """True if each seed starts with its own overlaps or variables, and so has its own ODEs."""
        return starts.differs_by_seed(self.start, self.model)

    @property
    def seeds_share_odes(self) -> bool:
        """True if there are ODEs, and one solution of each serves every seed."""
        return bool(self.odes) and not self.has_random_start

    @property
    def is_checked(self) -> bool:
        """True if the runs are compared with the true ODE, which is done between records too."""
        return "full" in self.odes

    @property
    def compared_variables(self) -> tuple[str, ...]:
        """The variables whose distances from the ODEs are recorded: all that a step changes."""
        return tuple(graph_of(self.model).step.changes) if self.odes else ()

    @property
    def is_compact(self) -> bool:
        """True if no p × p matrix is stored: runs keep no Q, and ODEs only its distinct entries."""
        return self.keep == 0

    @property
    def teacher_overlaps(self) -> Array:
        """The matrix P, which is the same for every seed."""
        return starts.teacher_overlaps(self.start, self.model)

    @cached_property
    def teachers_for_measures(self) -> Array:
        """P in the form that the risk and the other measures need, which may be band by band."""
        if measures_need_bands(self.model):
            return risk.teacher_overlaps(self.model, self.first_overlaps(0))
        return self.teacher_overlaps

    @property
    def test_speedup(self) -> float:
        """How many times faster than one core a passage's test is, which is 1 on the host."""
        is_in_kernel = self.passage and self.backend.watches(self.model, self.passage.name)
        return self.backend.cores_worth(self.model) if is_in_kernel else 1

    @property
    def has_sampled_odes(self) -> bool:
        """True if the ODEs' means are sampled. Their last digits then depend on the horizon."""
        return bool(self.odes) and step_means.is_sampled(self.model)

    def first_overlaps(self, seed: int) -> Overlaps:
        """Return the overlaps from which this seed's run starts, with its drawn variables."""
        if self.has_random_start:
            return starts.resolve(self.start, self.model, self.d, self._start_identity.stream(seed))
        return self._shared_overlaps

    @cached_property
    def _start_identity(self) -> Identity:
        """The identity whose streams draw the starts. It has only the overlaps of any `Weights`,
        so that a seed starts alike on every engine and in the theory."""
        if not isinstance(self.start, Weights):
            return self.identity
        start = starts.describe(without_weights(self.start))
        return replace(self.identity, problem=self.identity.problem | {"start": start})

    @cached_property
    def _shared_overlaps(self) -> Overlaps:
        return starts.resolve(self.start, self.model)

    def __str__(self) -> str:
        model = self.model
        return f"d={self.d}, p={model.p}, k={model.k}, gamma={model.gamma:g}, noise={model.noise:g}"

    def __getstate__(self) -> dict[str, Any]:
        """Pickle only the fields, so that no cached p × p matrix is sent to a worker."""
        return {member.name: getattr(self, member.name) for member in fields(self)}


class Span(NamedTuple):
    """The seeds `first` to `stop` − 1 of a case, and whether their states are kept."""

    first: int
    stop: int
    kept: bool

    @property
    def seeds(self) -> range:
        return range(self.first, self.stop)
