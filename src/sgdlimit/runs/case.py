"""A case: one model, start and dimension, run for several seeds and recorded at given steps.

Consecutive seeds of a case.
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
from sgdlimit.problem.starts.overlaps import Overlaps, Weights
from sgdlimit.problem.state import Array
from sgdlimit.runs import observables
from sgdlimit.runs.identity import Identity
from sgdlimit.runs.passage import Passage, quantity
from sgdlimit.theory.means import recognition, risk

MAX_STEPS = 2**62


def nearest_steps(t: Array, dt: float) -> tuple[int, ...]:
    last = float(t[-1])
    if last / dt > MAX_STEPS:
        raise ValueError(f"t = {last:g} is {last / dt:.2g} steps of δt = {dt:.2g}: too many")
    return tuple(np.rint(t / dt).astype(np.int64).tolist())


def _given(**settings: Any) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value}


@dataclass(frozen=True, kw_only=True, eq=False)
class Case:
    """Seeds 0 to `seeds`-1 are held against each of `odes`; the first `keep` keep their states.

    `predictions` name the laws of the fluctuations that are stored beside the ODEs. Each
    samples `prediction_paths`, or by default as many as are cheap.
    With `bands`, kept states hold each band's overlaps. A `passage` is watched for at every step.
    `observables` are formulas by their names. A `resumable` case's runs are cached with all that it
    takes to go on. Each `replicate` has random streams of its own.

    The rest have no effect on its runs. `labels` tell a study what the case is for. `analyses` is
    how often its seeds may be judged as they are added to. `resampled` are those of the bootstrap's
    resamples in which its seeds are drawn again, if that is not all of them.
    """

    model: Model
    start: starts.AnyStart
    d: int
    steps: tuple[int, ...]
    engine: str = "auto"
    device: str = "cpu"
    seeds: int = 1
    keep: int = 1
    odes: tuple[str, ...] = ("full",)
    predictions: tuple[str, ...] = ()
    prediction_paths: int | None = None
    bands: bool = False
    passage: Passage | None = None
    observables: dict[str, str] = field(default_factory=dict)
    resumable: bool = False
    diffusion_step: float | None = None
    replicate: int = 0
    labels: dict[str, float | str] = field(default_factory=dict)
    analyses: int = 1
    resampled: range | None = None

    def __post_init__(self) -> None:
        checks.set_frozen(self, model=in_dimension(self.model, self.d))
        bands = observables.kept_bands(self.model, self.bands, self.observables)
        checks.set_frozen(self, bands=bands)
        checks.set_frozen(self, start=starts.validate(self.start, self.model, self.d))
        if self.passage:
            of = quantity(
                self.passage.of, self.model, starts.initial_variables(self.start, self.model)
            )
            checks.set_frozen(self, passage=replace(self.passage, of=of))
        check_dimension(self.model, self.d)
        if graph_of(self.model).has_schedule:  # This refuses one that fails on the way.
            some_steps = np.linspace(0, max(self.steps[-1] - 1, 0), 257).round()
            schedules.factors(self.model, self.alpha_at(some_steps))
        checks.set_frozen(self, engine=self.backend.name, device=self.backend.device)
        if isinstance(given := self.start, Weights) and self.engine != "weights":
            checks.set_frozen(
                self, start=Overlaps(given.Q, given.M, given.P, variables=given.variables)
            )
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
        problem = {"model": describe(self.model), "start": starts.describe(self.start), "d": self.d}
        passage = self.passage and asdict(self.passage)
        return Identity(
            problem=problem | _given(replicate=self.replicate),
            engine=self.engine if self.device == "cpu" else f"{self.engine} on {self.device}",
            course=_given(bands=self.bands, passage=passage, diffusion_step=self.diffusion_step),
            measuring=_given(observables=self.observables, prediction_paths=self.prediction_paths),
            steps=self.steps,
            odes=self.odes,
            predictions=self.predictions,
            is_compact=self.is_compact,
            labels=self.labels,
            short_name=f"p{self.model.p}_g{self.model.gamma_eff:.4g}_d{self.d}".replace("+", ""),
        )

    @cached_property
    def dt(self) -> float:
        return self.model.dt(self.d)

    @property
    def time(self) -> Array:
        return np.asarray(np.array(self.steps) * self.dt)

    @property
    def samples(self) -> Array:
        """The samples that have been used, at each record."""
        return np.multiply(self.steps, float(self.model.batch))

    @property
    def alpha(self) -> Array:
        """The same over d."""
        return self.alpha_at(self.steps)

    def alpha_at(self, steps: ArrayLike) -> Array:
        """The samples that these steps take, over d."""
        return np.asarray(np.multiply(steps, float(self.model.batch)) / self.d)

    def check_schedule(self) -> None:
        """Refuse one that fails between two steps, where the theory needs it too."""
        schedules.check(self.model, self.alpha_at(self.steps[-1] - 1).item())

    @property
    def has_random_start(self) -> bool:
        """Whether each seed has a start, and so ODEs, of its own."""
        return starts.is_random(self.start)

    @property
    def shares_odes(self) -> bool:
        return bool(self.odes) and not self.has_random_start

    @property
    def is_checked(self) -> bool:
        """Whether its runs are held against the ODE between the records too."""
        return "full" in self.odes

    @property
    def compared_variables(self) -> tuple[str, ...]:
        """The variables whose distances from the ODEs are recorded: all that a step changes."""
        return tuple(graph_of(self.model).changes) if self.odes else ()

    @property
    def is_compact(self) -> bool:
        """Whether nothing of the size of Q is stored: the ODE's is by the students' kinds."""
        return self.keep == 0

    @property
    def teacher_overlaps(self) -> Array:
        return starts.teacher_overlaps(self.start, self.model)

    @cached_property
    def teachers_for_measures(self) -> Array:
        if measures_need_bands(self.model):
            return risk.teacher_overlaps(self.model, self.first_overlaps(0))
        return self.teacher_overlaps

    @property
    def has_sampled_odes(self) -> bool:
        """If so, their last digits depend on the horizon."""
        return bool(self.odes) and not recognition.has_factored_step(self.model)

    def first_overlaps(self, seed: int) -> Overlaps:
        if self.has_random_start:
            return starts.resolve(self.start, self.model, self.d, self.identity.stream(seed))
        return self._shared_overlaps

    @cached_property
    def _shared_overlaps(self) -> Overlaps:
        return starts.resolve(self.start, self.model)

    def __str__(self) -> str:
        model = self.model
        return f"d={self.d}, p={model.p}, k={model.k}, gamma={model.gamma:g}, noise={model.noise:g}"

    def __getstate__(self) -> dict[str, Any]:
        """What is sent to a worker: not the cached p×p matrices."""
        return {each.name: getattr(self, each.name) for each in fields(self)}


class Span(NamedTuple):
    """Seeds `first` to `stop`-1, and whether their states are kept."""

    first: int
    stop: int
    kept: bool

    @property
    def seeds(self) -> range:
        return range(self.first, self.stop)
