"""What all studies share."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Annotated, Any, ClassVar, Self, TypeVar

import numpy as np
from pydantic import AfterValidator, model_validator

from sgdlimit import cost, starts
from sgdlimit.analysis.charts import Chart
from sgdlimit.analysis.claims import Claim
from sgdlimit.analysis.result import Result
from sgdlimit.case import DEVICES, ENGINES, Case, digest, nearest_steps
from sgdlimit.fields import (
    ActivationSpec,
    Count,
    NotNegative,
    Positive,
    Records,
    Row,
    Settings,
    StartSpec,
    one_of,
)
from sgdlimit.model import INPUTS, Model

Results = Sequence[Result]
K = TypeVar("K", bound=Hashable)


def grouped(results: Iterable[Result], key: Callable[[Case], K]) -> dict[K, list[Result]]:
    groups: dict[K, list[Result]] = {}
    for result in results:
        groups.setdefault(key(result.case), []).append(result)
    return groups


def with_role(results: Results, *roles: str) -> list[Result]:
    return [result for result in results if result.case.labels["role"] in roles]


def gamma_eff(case: Case) -> float:
    """γ/p without the rounding that dividing leaves, for grouping and comparing."""
    return float(f"{case.model.gamma_eff:.12g}")


class Study(Settings):
    """Keys that every kind of study has. A kind may have other defaults."""

    kind: Annotated[str, AfterValidator(lambda kind: kind.strip().lower())]
    """The kind of study."""
    description: str = ""
    """Text for the report."""
    k: Count = 2
    """Teacher units."""
    activation: ActivationSpec = "erf"
    """σ: `erf`, which is erf(x/√2), `linear`, `square`, `hermite3`, `relu` or `tanh`; or a `.py`
    file, relative to the config, that defines `sigma(x)` and `derivative(x)`."""
    teacher_activation: ActivationSpec | None = None
    """The teacher's σ, if it is not the student's."""
    gamma_second: NotNegative = 0
    """The learning rate of the student's second layer."""
    weight_decay: NotNegative = 0
    """A step takes `weight_decay`/d of every trained weight away."""
    teacher_second: Row | None = None
    """The teacher's second layer: k numbers, by default ones."""
    inputs: Annotated[str, *one_of("inputs", INPUTS)] = "gaussian"
    """The inputs' coordinates: `gaussian`, `rademacher` or `uniform`."""
    start: StartSpec = {"name": "fixed"}  # noqa: RUF012
    """`fixed`, `span` or `random`; or `{name: …, P: …, draw: …}`; or `{Q: …, M: …, P: …, a: …}`."""
    engine: Annotated[str, *one_of("engine", ENGINES)] = "auto"
    """`overlaps`, `weights`, or `auto`, which is `overlaps` wherever d ≥ p+k."""
    device: Annotated[str, *one_of("device", DEVICES)] = "cpu"
    """`cpu`, or `cuda` to run `overlaps` on NVIDIA GPUs."""
    horizon: Positive = 2
    """The time t at which runs stop, after at least one step."""
    records: Records = 65
    """How many times are recorded, 0 among them. Times that share a step count once."""
    spacing: Annotated[str, *one_of("spacing", ("linear", "log"))] = "linear"
    """`linear`, or `log` over the four decades up to the horizon."""
    seeds: Count = 32
    """Runs for each case."""
    keep: Count | None = None
    """Keep Q and M for only this many seeds, or for all. Errors and risks are kept for all."""

    # Intervals need a spread, so a study that makes claims needs two seeds.
    least_seeds: ClassVar[int] = 2
    # Whether its claims and charts make sense for only some of its cases.
    divisible: ClassVar[bool] = False

    @model_validator(mode="after")
    def _enough_seeds(self) -> Self:
        if self.seeds < self.least_seeds:
            raise ValueError(f"seeds must be at least {self.least_seeds}, to give an interval")
        return self

    def size(self) -> int:
        """About how many cases there are, found without listing them."""
        return sum(len(value) for value in vars(self).values() if isinstance(value, tuple))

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
        cases = self.make_cases()
        return list({digest([c.stream(0), c.steps, c.odes, c.labels]): c for c in cases}.values())

    @cached_property
    def _start(self) -> starts.AnyStart:
        return starts.from_description(self.start)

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
        shared = {
            key: getattr(self, key)
            for key in Model.__dataclass_fields__
            if key in Study.model_fields
        }
        model = Model(p=p, gamma=gamma, noise=noise, **shared)
        horizon = max(horizon or self.horizon, model.dt(d))
        if self.spacing == "log":
            t = horizon * np.r_[0, np.geomspace(1, 1e-4, self.records - 1)[::-1]]
        else:
            t = np.linspace(0, horizon, self.records)
        try:
            steps = tuple(dict.fromkeys(nearest_steps(t, model.dt(d))))
        except ValueError as error:
            raise ValueError(f"at d={d}, p={p}, gamma={gamma:g}, {error}") from None
        fields: dict[str, Any] = {
            "start": self._start,
            "engine": self.engine,
            "device": self.device,
            "seeds": self.seeds,
            "steps": steps,
        }
        fields |= changes
        keep = min(fields.pop("keep", self.keep) or fields["seeds"], fields["seeds"])
        if "predictions" in fields:
            cost.check_prediction(model, len(steps), horizon)
        return Case(model=model, d=d, keep=keep, **fields)

    def stored(self) -> dict[str, Any]:
        """The settings in canonical form, from which `studies.parse` makes the study again."""
        return {key: getattr(self, key) for key in type(self).model_fields}


def dimension(g: float, dt: float) -> int:
    """The d at which a step takes the time nearest `dt`."""
    if (d := max(g, g * g) / dt) > 2**53:
        raise ValueError(f"gamma_eff = {g:g} with dt = {dt:g} needs d = {d:.2g}; the limit is 2^53")
    return max(1, round(d))
