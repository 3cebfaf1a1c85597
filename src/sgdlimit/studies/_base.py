"""What all studies share."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self, TypeVar

import numpy as np
from pydantic import AfterValidator, model_validator

from sgdlimit.analysis.claims import Claim
from sgdlimit.analysis.result import Result
from sgdlimit.engines import DEVICES, ENGINES
from sgdlimit.figures.charts import Chart
from sgdlimit.problem import starts
from sgdlimit.problem.catalogue import OPTIONS
from sgdlimit.problem.model import Model, in_dimension, time_of_alpha, update_of
from sgdlimit.problem.state import Array
from sgdlimit.runs.case import Case, nearest_steps
from sgdlimit.runs.identity import digest
from sgdlimit.theory import effort
from sgdlimit.values.blocks import Settings, filled
from sgdlimit.values.kinds import (
    ActivationSpec,
    Count,
    Flag,
    Positive,
    Records,
    StartSpec,
    one_of,
)
from sgdlimit.values.options import with_model_options

Results = Sequence[Result]
K = TypeVar("K", bound=Hashable)


def grouped(results: Iterable[Result], key: Callable[[Case], K]) -> dict[K, list[Result]]:
    groups: dict[K, list[Result]] = {}
    for result in results:
        groups.setdefault(key(result.case), []).append(result)
    return groups


def with_role(results: Results, *roles: str) -> list[Result]:
    return [result for result in results if result.case.labels["role"] in roles]


def with_defaults(given: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """A kind's own defaults, for those of its keys that are missing or empty."""
    return given | {key: value for key, value in defaults.items() if given.get(key) is None}


def gamma_eff(case: Case) -> float:
    """γ_eff without the rounding that dividing leaves, for grouping and comparing."""
    return float(f"{case.model.gamma_eff:.12g}")


class _Subject(Settings):
    kind: Annotated[str, AfterValidator(lambda kind: kind.strip().lower())]
    """The kind of study."""
    description: str = ""
    """Text for the report."""
    k: Count = 2
    """Teacher units."""
    activation: ActivationSpec = "erf"
    """σ: a name such as `erf`, which is erf(x/√2), or `relu`; a formula in x, such as `x^2 - 1`; or
    a `.py` file, relative to the config, that defines `sigma(x)` and `derivative(x)`."""


if TYPE_CHECKING:
    _WithOptions = _Subject
else:
    _WithOptions = with_model_options(_Subject)


class Study(_WithOptions):
    """Keys that every kind of study has. A kind may have other defaults."""

    start: StartSpec = {"name": "fixed"}  # noqa: RUF012
    """`fixed`, `span` or `random`; or `{name: …, P: …, draw: …, scale: …}`; or
    `{Q: …, M: …, P: …, a: …}`."""
    engine: Annotated[str, *one_of("engine", ENGINES)] = "auto"
    """`overlaps`, `weights`, or `auto`, which is `overlaps` wherever d ≥ p+k."""
    device: Annotated[str, *one_of("device", DEVICES)] = "cpu"
    """`cpu`, or `cuda` to run `overlaps` on NVIDIA GPUs."""
    horizon: Positive = 2
    """The time t at which runs stop, after at least one step."""
    horizon_alpha: Positive | None = None
    """The same in samples over d. Give at most one of the two."""
    records: Records = 65
    """How many times are recorded, 0 among them. Times that share a step count once."""
    spacing: Annotated[str, *one_of("spacing", ("linear", "log"))] = "linear"
    """`linear`, or `log` over the four decades up to the horizon."""
    seeds: Count = 32
    """Runs for each case."""
    keep: Count | None = None
    """Keep Q and M for only this many seeds, or for all. Errors and risks are kept for all."""
    bands: Flag = False
    """With a spectrum, whether those seeds and the ODE also keep each band's overlaps."""

    # Intervals need a spread, so a study that makes claims needs two seeds.
    least_seeds: ClassVar[int] = 2
    # Whether its claims and charts make sense for only some of its cases.
    divisible: ClassVar[bool] = False

    @model_validator(mode="after")
    def _enough_seeds(self) -> Self:
        if self.seeds < self.least_seeds:
            raise ValueError(f"seeds must be at least {self.least_seeds}, to give an interval")
        return self

    @model_validator(mode="before")
    @classmethod
    def _one_horizon(cls, data: Any) -> Any:
        given = filled(data, cls.model_fields)
        if "horizon" in given and "horizon_alpha" in given:
            raise ValueError("give one of horizon and horizon_alpha, not both")
        return data

    def size(self) -> int:
        """About how many cases there are, found without listing them."""
        return sum(len(value) for value in self.stored().values() if isinstance(value, tuple))

    @abstractmethod
    def make_cases(self) -> Iterator[Case]:
        """The cases to run. It raises `ValueError` if the settings cannot make a study."""

    @abstractmethod
    def claims(self, results: Results) -> Iterator[Claim]: ...

    @abstractmethod
    def charts(self, results: Results) -> Iterator[Chart]: ...

    @cached_property
    def cases(self) -> list[Case]:
        """Each case once, even if it was reached in two ways."""
        distinct = {}
        for case in self.make_cases():
            distinct[digest([case.identity.stream(0), case.steps, case.odes, case.labels])] = case
        return list(distinct.values())

    @cached_property
    def _start(self) -> starts.AnyStart:
        return starts.from_description(self.start)

    def gamma_for(self, g: float, p: int) -> float:
        """The γ at which the study's model has γ_eff = g."""
        return update_of(self).gamma(g, p)

    def dimension(self, g: float, dt: float) -> int:
        """The d at which a step takes the time nearest `dt`."""
        if (d := update_of(self).samples * max(g, g * g) / dt) > 2**53:
            raise ValueError(
                f"gamma_eff = {g:g} with dt = {dt:g} needs d = {d:.2g}; the limit is 2^53"
            )
        return max(1, round(d))

    def horizon_of(self, model: Model) -> float:
        """In t."""
        return self.horizon_alpha * time_of_alpha(model) if self.horizon_alpha else self.horizon

    def model(self, p: int, gamma: float, noise: float, **changes: Any) -> Model:
        """With the study's options, but for `changes`."""
        options = {name: getattr(self, name) for name in ("k", "activation", *OPTIONS)}
        return Model(p=p, gamma=gamma, noise=noise, **options | changes)

    def refuse(self, *keys: str) -> None:
        """Raise if any of these keys, which the study sets itself, is not at its default."""
        fields = type(self).model_fields
        if given := [key for key in keys if getattr(self, key) != fields[key].default]:
            raise ValueError(f"this study sets {' and '.join(given)} itself; leave that out")

    def _recorded_times(self, horizon: float) -> Array:
        if self.spacing == "linear":
            return np.linspace(0, horizon, self.records)
        fractions = np.geomspace(1, 1e-4, self.records - 1)[::-1]
        return np.asarray(horizon * np.concatenate([[0], fractions]))

    def case(
        self,
        p: int,
        gamma: float,
        noise: float,
        d: int,
        horizon: float | None = None,
        **changes: Any,
    ) -> Case:
        """A case with the study's settings, but for `changes` to the fields of `Case`."""
        return self.case_of(self.model(p, gamma, noise), d, horizon, **changes)

    def case_of(self, model: Model, d: int, horizon: float | None = None, **changes: Any) -> Case:
        """The same for any model."""
        horizon = max(horizon or self.horizon_of(model), model.dt(d))
        try:
            steps = tuple(dict.fromkeys(nearest_steps(self._recorded_times(horizon), model.dt(d))))
        except ValueError as error:
            raise ValueError(f"at d={d}, p={model.p}, gamma={model.gamma:g}, {error}") from None
        fields: dict[str, Any] = {
            "start": self._start,
            "engine": self.engine,
            "device": self.device,
            "seeds": self.seeds,
            "steps": steps,
            "bands": self.bands,
        }
        fields |= changes
        asked = fields.pop("keep", self.keep)
        keep = fields["seeds"] if asked is None else min(asked, fields["seeds"])
        if "predictions" in fields:
            effort.check_prediction(in_dimension(model, d), len(steps), horizon)
        return Case(model=model, d=d, keep=keep, **fields)

    def stored(self) -> dict[str, Any]:
        """The settings in canonical form, from which `studies.parse` makes the study again."""
        settings = {key: getattr(self, key) for key in type(self).model_fields}
        return settings | {"horizon": None} if self.horizon_alpha else settings
