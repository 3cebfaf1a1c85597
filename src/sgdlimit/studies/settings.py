"""The config keys that every kind of study has, with their defaults and their checks.

`StudySettings` is a pydantic model: each field is a key, and the field's docstring is that key's
entry in docs/config-reference.md. It is the first of a study's three layers. `cases.py` adds the
making of cases, and `base.py` the judging of claims. A kind of study adds fields of its own.

The time t is that of the ODE, α is the number of samples over the dimension d, and Q, M and P are
the overlaps among the students, between students and teachers, and among the teachers. A *line* is
one of a model's equations, and a *case* is one model, start and dimension that a study runs.
"""

import itertools
import math
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, ValidationInfo, field_validator, model_validator

from sgdlimit import checks
from sgdlimit.analysis import bootstrap
from sgdlimit.engines import DEVICES, ENGINES
from sgdlimit.problem.activations import Activation
from sgdlimit.problem.formulas import lines
from sgdlimit.problem.keys import ACTIVATION_KEYS, ModelKeys
from sgdlimit.problem.keys.parsing import MAX_LIST_LENGTH, entries_by_key, filled_entries
from sgdlimit.problem.language import equations
from sgdlimit.runs import observables
from sgdlimit.storage import variables
from sgdlimit.values.types import (
    MAX_RECORDS,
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

_MAX_ANALYSES = 5  # How often `seeds: auto` may judge the claims.
TIME_TOLERANCE = 1e-9  # Two times that differ by less than this share differ only by rounding.


def with_defaults(given: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Return the given keys, with a default in place of each that is missing or None."""
    return given | {key: value for key, value in defaults.items() if given.get(key) is None}


def gap_count(horizon: float, gap: float) -> int:
    """Return how many gaps between records it takes to reach the horizon, or refuse too many."""
    if horizon / gap >= MAX_RECORDS:
        raise ValueError(f"record_every gives over {MAX_RECORDS:,} records, which is the limit")
    return math.ceil(horizon / gap * (1 - TIME_TOLERANCE))


class _LeadingKeys(Settings):
    """The keys that come before the model's options."""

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
    _WithModelOptions = _LeadingKeys
else:  # Each option of a model, such as `momentum`, becomes a field.
    _WithModelOptions = with_model_options(_LeadingKeys)


class StudySettings(_WithModelOptions):
    """The checked keys of one study."""

    start: StartSpec = {"name": "fixed"}  # noqa: RUF012
    """`fixed`, `span` or `random`; or `{name: …, P: …, draw: …, scale: …}`; or
    `{Q: …, M: …, P: …}`. Either block may also have `a: …` and `variables: {b: …}`."""
    engine: Annotated[str, *one_of("engine", ENGINES)] = "auto"
    """How runs are made: `overlaps`, `blocks`, `weights`, or the approximation `diffusion`. If d ≥
    p+k, `auto` chooses `overlaps` for p below 512, and otherwise `blocks`."""
    diffusion_step: Positive | None = None
    """The longest step of the `diffusion`, in t. By default it is chosen from the ODE's speed."""
    device: Annotated[str, *one_of("device", DEVICES)] = "cpu"
    """`cpu`, or `cuda` to run `overlaps` on NVIDIA GPUs."""
    horizon: Positive = 2
    """The time t at which runs stop, after at least one step."""
    horizon_alpha: Positive | None = None
    """The horizon as α, the samples divided by d. Give this or `horizon`, but not both."""
    records: Records = 65
    """The number of times at which a run is recorded, including 0. Times that fall on one step
    count once."""
    record_every: Positive | None = None
    """The time between two records, in the unit of the horizon, in place of `records`. A longer
    horizon then goes on from the cached runs."""
    spacing: Annotated[str, *one_of("spacing", ("linear", "log"))] = "linear"
    """How the records are spaced: `linear`, or `log` over the four decades up to the horizon."""
    seeds: Seeds = 32
    """Runs for each case. `auto` adds runs where they help most, until the claims are decided."""
    first_seeds: Count | None = None
    """The runs that `seeds: auto` begins with. By default, the kind's usual `seeds`."""
    budget_minutes: Positive = 10
    """The CPU time that `seeds: auto` may spend on added runs. It is counted by fixed estimates,
    which are the same on every machine."""
    replicate: Whole = 0
    """Change this number to repeat the study with independent random numbers."""
    keep: Count | None = None
    """The number of seeds whose Q and M are stored, by default all. Every seed's error and risk are
    stored. With `seeds: auto`, it is at most `first_seeds`."""
    bands: Flag = False
    """With a spectrum, whether the kept seeds and the ODE also keep each band's overlaps."""
    observables: dict[str, str] | None = None
    """Named formulas in Q, M, P and the model's variables, such as `{size: trace(Q)}`. Each is
    recorded for every seed, and for the ODE."""
    layout: Annotated[str, *one_of("layout", ("cases", "grid"))] = "cases"
    """`cases` stores a group for each case. `grid` stores the one Dataset of `sl.dataset`, which
    suits hundreds of cases or more."""

    if TYPE_CHECKING:  # A type checker cannot see the fields that the model's options add.
        batch: int
        momentum: float
        readout: str

    # Intervals need a spread, so this is 2 in a kind that makes claims, and 1 in any other.
    min_seeds: ClassVar[int] = 2
    # Whether the kind may run the diffusion. One that tests SGD against the theory must not.
    takes_diffusion: ClassVar[bool] = False
    # Whether the kind takes a user's equations. The others test laws of particular models.
    takes_equations: ClassVar[bool] = False

    @model_validator(mode="wrap")
    @classmethod
    def _fit_defaults_to_the_model(cls, data: Any, validate: Callable[[Any], Self]) -> Self:
        """Validate the keys, and validate them again each time that their model adds defaults."""
        study = validate(data)
        while True:
            given = filled_entries(data, cls.fields_by_key())
            if not (defaults := study._zero_unread_noise(given) or study.fitted_defaults(given)):
                return study
            data = entries_by_key(data, cls.fields_by_key()) | defaults
            study = validate(data)

    def _zero_unread_noise(self, given: Collection[str]) -> dict[str, Any]:
        """Return `noise: 0` if the key was not given and some model's lines never read it. Such a
        model would refuse the kind's default noise."""
        pairs = itertools.product(self.values_of("equations"), self.values_of("measures"))
        # Which lines read the noise does not depend on p, k or γ, so any values serve.
        models = (
            ModelKeys(p=1, k=1, gamma=1, equations=text, measures=names) for text, names in pairs
        )
        return {} if "noise" in given or all(map(equations.reads_noise, models)) else {"noise": 0}

    def fitted_defaults(self, given: Collection[str]) -> dict[str, Any]:
        """Return values that suit the study's models, for some of the keys that were not `given`.

        A kind overrides this to choose sizes such as `dt`. It is called again with those keys among
        the given ones, until it returns nothing.
        """
        return {}

    @model_validator(mode="after")
    def _refuse_equations_in_a_fixed_model(self) -> Self:
        if not self.takes_equations and any(self.values_of("equations")):
            raise ValueError(
                "this kind of study tests a law of particular models; for your own equations use "
                "rate, sweep, floors, passage or fluctuations"
            )
        return self

    @field_validator("observables", mode="plain", json_schema_input_type=dict[str, str] | None)
    @classmethod
    def _parse_observables(cls, section: object, info: ValidationInfo) -> dict[str, str] | None:
        """Return each formula in its canonical spelling. It may read any variable of the lines."""
        if section is None:
            return None
        limit = observables.MAX_OBSERVABLES
        if not isinstance(section, Mapping) or len(section) > limit:
            raise ValueError(f"must be a block of up to {limit} 'name: formula' lines")
        variables.check_observable_names(list(section))
        texts = checks.as_list("equations", info.data.get("equations"), maximum=MAX_LIST_LENGTH)
        line_names = (name for text in texts for name in lines.read(text or ""))
        # A line such as `b(0) = 1` declares the variable b.
        declared = [name.removesuffix("(0)") for name in line_names if name.endswith("(0)")]
        formulas = {
            name: observables.canonical_text(formula, declared) for name, formula in section.items()
        }
        return formulas or None

    @model_validator(mode="after")
    def _refuse_the_diffusion_as_evidence(self) -> Self:
        if self.engine == "diffusion" and not self.takes_diffusion:
            raise ValueError(
                "the diffusion is derived from the theory, so it is no evidence of how near SGD "
                "is to that; this kind of study needs an exact engine"
            )
        return self

    @model_validator(mode="after")
    def _refuse_too_few_seeds(self) -> Self:
        if self.seeds == "auto" and self.min_seeds < 2:
            raise ValueError(
                "'seeds: auto' runs until the claims are decided, and this kind has none"
            )
        if self.seed_count < self.min_seeds:
            raise ValueError(f"seeds must be at least {self.min_seeds}, to give an interval")
        return self

    @model_validator(mode="before")
    @classmethod
    def _refuse_rival_keys(cls, data: Any) -> Any:
        given = filled_entries(data, cls.fields_by_key())
        for first, second in ("horizon", "horizon_alpha"), ("records", "record_every"):
            if first in given and second in given:
                raise ValueError(f"give one of {first} and {second}, not both")
        return data

    @model_validator(mode="after")
    def _refuse_uneven_record_every(self) -> Self:
        if self.record_every and self.spacing != "linear":
            raise ValueError("record_every spaces the records evenly; leave out spacing")
        return self

    @property
    def seed_count(self) -> int:
        """The number of runs of a case, or with `seeds: auto` the number that it begins with."""
        if isinstance(self.seeds, int):
            return self.seeds
        return self.first_seeds or int(type(self).model_fields["seeds"].default)

    @property
    def analyses(self) -> int:
        """The greatest number of times that the claims are judged as seeds are added."""
        return _MAX_ANALYSES if self.seeds == "auto" else 1

    @property
    def confidence(self) -> str:
        """The confidence level of the study's intervals, as text for a caption, such as "95%"."""
        return f"{bootstrap.confidence(self.analyses):.0%}"

    @property
    def spare_seconds(self) -> float:
        """The CPU seconds that `seeds: auto` may spend on runs beyond the first seeds."""
        return 60 * self.budget_minutes if self.analyses > 1 else 0

    def with_replicate(self, replicate: int) -> Self:
        """Return the study with the config's top-level `replicate`, unless it names its own."""
        if not replicate or "replicate" in self.model_fields_set:
            return self
        return type(self).model_validate(self.stored_settings() | {"replicate": replicate})

    def record_count(self) -> int:
        """Return how many record times are asked for, including t = 0."""
        if self.record_every is None:
            return self.records
        return 1 + gap_count(self.horizon_alpha or self.horizon, self.record_every)

    def values_of(self, key: str) -> list[Any]:
        """Return every value that the study gives this key. Only a swept key has several."""
        return [getattr(self, key)]

    def allow_own_code(self) -> None:
        """Allow the Python code of the study's activations to run.

        Only a caller whose user has asked to run this study may call this, since a study can also
        come from a stored result.
        """
        for key in ACTIVATION_KEYS:
            for value in self.values_of(key):
                if isinstance(value, dict):
                    Activation.from_source(value["source"])

    def estimated_case_count(self) -> int:
        """Return roughly how many cases there are, without listing them. This default counts one
        for each value of each key that is a list."""
        return sum(
            len(value) for value in self.stored_settings().values() if isinstance(value, tuple)
        )

    def refuse_keys(self, *keys: str) -> None:
        """Refuse any of these keys that is not at its default, since the kind sets it itself."""
        fields = type(self).model_fields
        if changed := [key for key in keys if getattr(self, key) != fields[key].default]:
            raise ValueError(f"this study sets {' and '.join(changed)} itself; leave that out")

    def stored_settings(self) -> dict[str, Any]:
        """Return the keys in canonical form, from which `studies.parse` makes the study again."""
        fields = type(self).model_fields.items()
        settings = {field.alias or name: getattr(self, name) for name, field in fields}
        if self.horizon_alpha:
            settings["horizon"] = None
        if self.record_every:
            settings["records"] = None
        return settings
