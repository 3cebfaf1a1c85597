"""What all studies share."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self, TypeVar

import numpy as np
from pydantic import AfterValidator, ValidationInfo, field_validator, model_validator

from sgdlimit import checks
from sgdlimit.analysis import bootstrap
from sgdlimit.analysis.claims import Claim, steps_too_long
from sgdlimit.analysis.result import Result
from sgdlimit.costs import refusals
from sgdlimit.engines import DEVICES, ENGINES
from sgdlimit.figures.charts import Chart, fraction
from sgdlimit.problem import starts
from sgdlimit.problem.activations import Activation
from sgdlimit.problem.formulas import lines
from sgdlimit.problem.keys import (
    ACTIVATION_KEYS,
    OPTIONS,
    Keys,
    gamma_from_gamma_eff,
    steps_along_one_input,
    time_of_alpha,
)
from sgdlimit.problem.keys.parsing import MAX_LIST_LENGTH, entries_by_key, filled_entries
from sgdlimit.problem.language import equations
from sgdlimit.problem.model import Model, changed_options, in_dimension
from sgdlimit.problem.state import Array
from sgdlimit.problem.stored import stored_model
from sgdlimit.runs import observables
from sgdlimit.runs.case import Case
from sgdlimit.storage import variables
from sgdlimit.storage.alignment import Alignment, Place
from sgdlimit.studies.cases import distinct_steps, every, gap_count, spaced
from sgdlimit.theory import sizes, time_scales
from sgdlimit.values.types import (
    ActivationSpec,
    Count,
    Flag,
    Positive,
    Records,
    Seeds,
    Settings,
    StartSpec,
    Whole,
    one_of,
    with_model_options,
)

Results = Sequence[Result]
K = TypeVar("K", bound=Hashable)

_MOST_ANALYSES = 5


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


def gamma_eff_label(case: Case) -> str:
    return f"γ_eff = {fraction(gamma_eff(case))}"


def is_quick_to_predict(case: Case, most_entries: int = 160) -> bool:
    """Whether its error can be predicted in seconds."""
    if not isinstance(case.model.activation, str) or case.has_random_start:
        return False
    return sizes.is_small_prediction(case.model, len(case.steps), case.time[-1], most_entries)


def dimension(samples: int, g: float, dt: float) -> int:
    """The d at which a step of so many samples takes the time nearest `dt`."""
    if (d := samples * max(g, g * g) / dt) > 2**53:
        raise ValueError(f"gamma_eff = {g:g} with dt = {dt:g} needs d = {d:.2g}; the limit is 2^53")
    return max(1, round(d))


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
    `{Q: …, M: …, P: …}`. Either block may also have `a: …` and `variables: {b: …}`."""
    engine: Annotated[str, *one_of("engine", ENGINES)] = "auto"
    """`overlaps`, `blocks`, `weights`, or the approximation `diffusion`. `auto` is `overlaps`
    wherever d ≥ p+k, and there `blocks` from p = 512 on."""
    diffusion_step: Positive | None = None
    """The longest step of the `diffusion`, in t. By default it is chosen from the ODE's speed."""
    device: Annotated[str, *one_of("device", DEVICES)] = "cpu"
    """`cpu`, or `cuda` to run `overlaps` on NVIDIA GPUs."""
    horizon: Positive = 2
    """The time t at which runs stop, after at least one step."""
    horizon_alpha: Positive | None = None
    """The same in samples over d. Give at most one of the two."""
    records: Records = 65
    """How many times are recorded, 0 among them. Times that share a step count once."""
    record_every: Positive | None = None
    """In place of `records`: the time between two, in the unit of the horizon. A longer horizon
    then goes on from the cached runs."""
    spacing: Annotated[str, *one_of("spacing", ("linear", "log"))] = "linear"
    """`linear`, or `log` over the four decades up to the horizon."""
    seeds: Seeds = 32
    """Runs for each case. `auto` adds runs where they help most, until the claims are decided."""
    first_seeds: Count | None = None
    """The runs that `auto` begins with. By default, the kind's usual `seeds`."""
    budget_minutes: Positive = 10
    """The CPU time that `auto` may fill with runs, by the fixed estimates that `sgdlimit plan`
    scales."""
    replicate: Whole = 0
    """Each number gives the study other random streams, independent of all the rest."""
    keep: Count | None = None
    """Keep Q and M for only this many seeds, or for all. Errors and risks are kept for all."""
    bands: Flag = False
    """With a spectrum, whether those seeds and the ODE also keep each band's overlaps."""
    observables: dict[str, str] | None = None
    """Formulas in Q, M, P, a and other variables, by their names, such as `{size: trace(Q)}`. Each
    is recorded for every seed, and for the ODE."""
    layout: Annotated[str, *one_of("layout", ("cases", "grid"))] = "cases"
    """The store has a group for each of the `cases`, or is one `grid`: the Dataset of `sl.dataset`.
    That is for studies of hundreds of cases or more."""

    if TYPE_CHECKING:  # A type checker cannot see the fields that the model's options add.
        batch: int
        momentum: float
        readout: str

    _is_stored: bool = False

    # Intervals need a spread, so a study that makes claims needs two seeds.
    min_seeds: ClassVar[int] = 2
    # Whether its claims and charts make sense for only some of its cases.
    accepts_subsets: ClassVar[bool] = False
    # Whether it may run the diffusion. One that holds SGD against the theory must not.
    takes_diffusion: ClassVar[bool] = False
    # Whether it takes a user's equations. The others test laws of particular models.
    takes_equations: ClassVar[bool] = False
    # Whether its claims are laws that the ODE must obey itself, where they apply.
    has_laws_of_the_ode: ClassVar[bool] = False
    # If its laws were derived for some models only: the options that those may have.
    options_of_its_laws: ClassVar[Collection[str]] = OPTIONS

    @model_validator(mode="wrap")
    @classmethod
    def _with_own_sizes(cls, data: Any, validate: Callable[[Any], Self]) -> Self:
        study = validate(data)
        while True:
            given = filled_entries(data, cls.fields_by_key())
            if not (found := study._noise_that_fits(given) or study.own_sizes(given)):
                return study
            data = entries_by_key(data, cls.fields_by_key()) | found
            study = validate(data)

    def _noise_that_fits(self, given: Collection[str]) -> dict[str, Any]:
        """A kind's default noise would be refused for equations that do not read it."""
        each = itertools.product(self.values_of("equations"), self.values_of("measures"))
        keys = (Keys(p=1, k=1, gamma=1, equations=x, measures=y) for x, y in each if x)
        return {} if "noise" in given or all(map(equations.reads_noise, keys)) else {"noise": 0}

    @model_validator(mode="after")
    def _has_a_model_of_its_kind(self) -> Self:
        if not self.takes_equations and any(self.values_of("equations")):
            raise ValueError(
                "this kind of study tests a law of particular models; for your own equations use "
                "rate, sweep, passage or fluctuations"
            )
        return self

    @field_validator("observables", mode="plain", json_schema_input_type=dict[str, str] | None)
    @classmethod
    def _observables(cls, block: object, info: ValidationInfo) -> dict[str, str] | None:
        if block is None:
            return None
        if not isinstance(block, Mapping) or len(block) > observables.MAX_OBSERVABLES:
            raise ValueError(
                f"must be a block of up to {observables.MAX_OBSERVABLES} 'name: formula' lines"
            )
        variables.check_observable_names(list(block))
        texts = checks.as_list("equations", info.data.get("equations"), MAX_LIST_LENGTH)
        own = [x[:-3] for typed in texts for x in lines.read(typed or "") if x.endswith("(0)")]
        return {
            name: observables.canonical_text(formula, own) for name, formula in block.items()
        } or None

    def own_sizes(self, given: Collection[str]) -> dict[str, Any]:
        """Values that suit its model, for some of the keys that were not `given`. It is asked again
        with those, until it has no more."""
        return {}

    def smaller_dt(self, given: Collection[str], models: Iterable[Model]) -> dict[str, Any]:
        """The `own_sizes` of a kind with one `dt`, if its default is too long for these models."""
        if "dt" in given or "exponent" in (self.values_of("spectrum")[0] or ()):
            return {}
        longest = min(time_scales.longest_dt(x, self.horizon_of(x)) for x in models)
        dt = time_scales.floor_to_power_of_4(longest / 4)
        return {"dt": dt} if dt < type(self).model_fields["dt"].default else {}

    @model_validator(mode="after")
    def _runs_sgd_itself(self) -> Self:
        if self.engine == "diffusion" and not self.takes_diffusion:
            raise ValueError(
                "the diffusion is derived from the theory, so it is no evidence of how near SGD "
                "is to that; this kind of study needs an exact engine"
            )
        return self

    @model_validator(mode="after")
    def _enough_seeds(self) -> Self:
        if self.seeds == "auto" and self.min_seeds < 2:
            raise ValueError(
                "'seeds: auto' runs until the claims are decided, and this kind has none"
            )
        if self.seed_count < self.min_seeds:
            raise ValueError(f"seeds must be at least {self.min_seeds}, to give an interval")
        return self

    @model_validator(mode="before")
    @classmethod
    def _one_horizon(cls, data: Any) -> Any:
        given = filled_entries(data, cls.fields_by_key())
        for first, second in ("horizon", "horizon_alpha"), ("records", "record_every"):
            if first in given and second in given:
                raise ValueError(f"give one of {first} and {second}, not both")
        return data

    @model_validator(mode="after")
    def _even_records(self) -> Self:
        if self.record_every and self.spacing != "linear":
            raise ValueError("record_every spaces the records evenly; leave out spacing")
        return self

    @property
    def seed_count(self) -> int:
        """The runs of a case, or those that it begins with."""
        if isinstance(self.seeds, int):
            return self.seeds
        return self.first_seeds or int(type(self).model_fields["seeds"].default)

    @property
    def analyses(self) -> int:
        """The most times that its claims are judged."""
        return _MOST_ANALYSES if self.seeds == "auto" else 1

    @property
    def confidence(self) -> str:
        """That of its intervals, for a caption."""
        return f"{bootstrap.confidence(self.analyses):.0%}"

    @property
    def spare_seconds(self) -> float:
        """The most that runs beyond those of `cases` may cost."""
        return 60 * self.budget_minutes if self.analyses > 1 else 0

    def with_seeds(self, case: Case, seeds: int) -> Case:
        """One of its cases at a later analysis."""
        if seeds == case.seeds:
            return case
        keeps_all = self.keep is None and case.keep == case.seeds
        return replace(case, seeds=seeds, keep=seeds if keeps_all else case.keep)

    def is_needed(self, case: Case) -> bool:
        """Whether it cannot be judged without this case. An earlier release's store may lack any
        of the others."""
        return True

    def with_replicate(self, replicate: int) -> Self:
        """The study in a config that has this `replicate` at its top."""
        if not replicate or "replicate" in self.model_fields_set:
            return self
        return type(self).model_validate(self.stored_settings() | {"replicate": replicate})

    def record_count(self) -> int:
        if self.record_every is None:
            return self.records
        return 1 + gap_count(self.horizon_alpha or self.horizon, self.record_every)

    def values_of(self, key: str) -> list[Any]:
        """Each value that the study gives this key."""
        return [getattr(self, key)]

    def allow_own_code(self) -> None:
        """Let its activations' Python code run. Only a caller who has asked to run this study may
        say so, since a study can also come from a stored result."""
        for key in ACTIVATION_KEYS:
            for value in self.values_of(key):
                if isinstance(value, dict):
                    Activation.from_source(value["source"])

    def estimated_case_count(self) -> int:
        """About how many cases there are, found without listing them."""
        return sum(
            len(value) for value in self.stored_settings().values() if isinstance(value, tuple)
        )

    @abstractmethod
    def make_cases(self) -> Iterator[Case]:
        """The cases to run. It raises `ValueError` if the settings cannot make a study."""

    @abstractmethod
    def claims(self, results: Results) -> Iterator[Claim]: ...

    @abstractmethod
    def charts(self, results: Results) -> Iterator[Chart]: ...

    def reported_claims(self, results: Results) -> list[Claim]:
        """Its claims as they are reported. One that fails only because it does not apply to these
        settings is inconclusive, so that "refuted" always speaks against the theory."""
        claims, ideal = list(self.claims(results)), {}
        has_odes = self.has_laws_of_the_ode and all(each.case.shares_odes for each in results)
        if has_odes and any(claim.contradicts_theory for claim in claims):
            on_the_ode = [result.with_runs_on_the_ode() for result in results]
            ideal = {claim.name: claim.measured.value for claim in self.claims(on_the_ode)}
        for number, claim in enumerate(claims):
            diagnostic = claim.diagnostic
            if claim.contradicts_theory:
                diagnostic = self.excuse(claim, results, ideal.get(claim.name, math.nan))
            claims[number] = replace(
                claim, diagnostic=diagnostic, confidence=bootstrap.confidence(self.analyses)
            )
        return claims

    def excuse(self, claim: Claim, results: Results, of_ode: float) -> str:
        """Why an unwelcome verdict is no evidence against the theory, or "". `of_ode` is what the
        claim measures of the ODE itself, or NaN."""
        options = {name for result in results for name in changed_options(result.case.model)}
        if others := sorted(options - {"measures", *self.options_of_its_laws}):
            return f"this law is not known to hold with {' and '.join(others)}; leave that out"
        if math.isfinite(of_ode) and claim.allows(of_ode) == claim.control:
            return (
                f"the ODE itself gives {of_ode:.4g} here, so these settings are outside the law's "
                "range; go back towards the defaults, or to a longer horizon and smaller rates"
            )
        field = type(self).model_fields.get("d")
        if field and field.default and np.max(self.values_of("d")) < np.max(field.default):
            return "its tolerance allows only for the bias at the default d; raise d"
        # A kind with no `dt` has steps that suit its own model, unless the user lengthens them.
        if "dt" in type(self).model_fields or not steps_along_one_input(self):
            return steps_too_long(claim.sampling.cases if claim.sampling else [])
        return ""

    @cached_property
    def cases(self) -> list[Case]:
        """Each case once, even if it was reached in two ways, and with its first seeds."""
        distinct = {}
        for case in self.make_cases():
            labels = frozenset(case.labels.items())
            distinct[case.identity.stream(0), case.steps, case.odes, labels] = case
        return list(distinct.values())

    @cached_property
    def _start(self) -> starts.AnyStart:
        return starts.from_description(self.start)

    def gamma_for(self, g: float, p: int) -> float:
        """The γ at which the study's model has γ_eff = g."""
        return gamma_from_gamma_eff(self, g, p)

    def dimension(self, g: float, dt: float) -> int:
        """The d at which a step takes the time nearest `dt`."""
        return dimension(self.batch, g, dt)

    def horizon_of(self, model: Model) -> float:
        """In t."""
        return self.horizon_alpha * time_of_alpha(model) if self.horizon_alpha else self.horizon

    def model(self, p: int, gamma: float, noise: float, **changes: Any) -> Model:
        """With the study's options, but for `changes`."""
        options = {name: getattr(self, name) for name in ("k", "activation", *OPTIONS)}
        keywords: dict[str, Any] = options | changes | {"p": p, "gamma": gamma, "noise": noise}
        return stored_model(keywords) if self._is_stored else Model(**keywords)

    def as_stored(self) -> Self:
        """Return the study of a finished result, whose lines are never refused as ambiguous."""
        study = self.model_copy()
        study._is_stored = True
        return study

    def refuse(self, *keys: str) -> None:
        """Raise if any of these keys, which the study sets itself, is not at its default."""
        fields = type(self).model_fields
        if given := [key for key in keys if getattr(self, key) != fields[key].default]:
            raise ValueError(f"this study sets {' and '.join(given)} itself; leave that out")

    def _recorded_times(self, model: Model, d: int, horizon: float | None = None) -> Array:
        horizon = max(horizon or self.horizon_of(model), model.dt(d))
        if self.record_every:
            gap = self.record_every * (time_of_alpha(model) if self.horizon_alpha else 1)
            return every(gap, horizon)
        return spaced(self.spacing, self.records, horizon)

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
        variables.check_model_names(model, self.observables or {}, self.layout == "grid")
        times = self._recorded_times(model, d, horizon)
        try:
            steps = distinct_steps(times, model.dt(d))
        except ValueError as error:
            raise ValueError(f"at d={d}, p={model.p}, gamma={model.gamma:g}, {error}") from None
        fields: dict[str, Any] = {
            "engine": self.engine,
            "device": self.device,
            "seeds": self.seed_count,
            "analyses": self.analyses,
            "steps": steps,
            "bands": self.bands,
            "diffusion_step": self.diffusion_step,
            "observables": self.observables or {},
            "resumable": self.record_every is not None,
            "replicate": self.replicate,
        }
        fields |= changes
        if "start" not in fields:
            fields["start"] = self._start
        asked = fields.pop("keep", self.keep)
        keep = fields["seeds"] if asked is None else min(asked, fields["seeds"])
        if "predictions" in fields:
            refusals.require_prediction(in_dimension(model, d), len(steps), times[-1])
        return Case(model=model, d=d, keep=keep, **fields)

    def place(self, case: Case) -> Place | None:
        """The case's value of each swept key. It is None if the cases are not a grid."""
        return None

    def _nominal_times(self, case: Case) -> Array:
        """The times that were asked for. A case with times of its own has only the exact ones."""
        times = self._recorded_times(case.model, case.d)
        return times if distinct_steps(times, case.dt) == case.steps else case.time

    def alignment(self, cases: Sequence[Case]) -> Alignment:
        """How these of its cases lie in one Dataset."""
        places = [self.place(case) for case in cases]
        return Alignment(cases, places, [self._nominal_times(case) for case in cases])

    def stored_settings(self) -> dict[str, Any]:
        """The settings in canonical form, from which `studies.parse` makes the study again."""
        fields = type(self).model_fields.items()
        settings = {field.alias or name: getattr(self, name) for name, field in fields}
        if self.horizon_alpha:
            settings["horizon"] = None
        if self.record_every:
            settings["records"] = None
        return settings
