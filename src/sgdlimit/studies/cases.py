"""How a study turns its keys into cases.

A *case* is one model, start and dimension d, with the steps at which its runs are recorded. A kind
of study lists its cases in `make_cases`, and builds each with `case` or `case_for_model`, which
fill in what the study's keys say. `CaseBuilder` is the middle layer of `base.Study`.

γ_eff is the effective learning rate. One step with a batch of b samples takes the time
δt = b·max(γ_eff, γ_eff²)/d, and α is the number of samples over d.
"""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from sgdlimit.costs import refusals
from sgdlimit.problem import starts
from sgdlimit.problem.keys import OPTIONS, gamma_from_gamma_eff, time_of_alpha
from sgdlimit.problem.model import Model, in_dimension
from sgdlimit.problem.state import Array
from sgdlimit.problem.stored import stored_model
from sgdlimit.runs.case import Case, nearest_steps
from sgdlimit.storage import variables
from sgdlimit.storage.alignment import Alignment, Place
from sgdlimit.studies.settings import TIME_TOLERANCE, StudySettings, gap_count
from sgdlimit.theory import sizes, time_scales

MAX_DIMENSION = 2**53  # Beyond this, a float does not hold every whole number.


def dimension(batch: int, gamma_eff: float, dt: float) -> int:
    """Return the d at which a step of `batch` samples takes the time nearest `dt`."""
    d = batch * max(gamma_eff, gamma_eff * gamma_eff) / dt
    if d > MAX_DIMENSION:
        raise ValueError(
            f"gamma_eff = {gamma_eff:g} with dt = {dt:g} needs d = {d:.2g}; the limit is 2^53"
        )
    return max(1, round(d))


def is_quick_to_predict(case: Case, max_entries: int = 160) -> bool:
    """Return whether the theory can predict this case's error in seconds. That needs a built-in
    activation, one start for all seeds, and a state of at most `max_entries` numbers."""
    if not isinstance(case.model.activation, str) or case.has_random_start:
        return False
    return sizes.is_small_prediction(case.model, len(case.steps), case.time[-1], max_entries)


def _times_at_gap(gap: float, horizon: float) -> Array:
    """Return the multiples of the gap up to the horizon, and the horizon if it is not one."""
    times = gap * np.arange(gap_count(horizon, gap) + 1)
    if times[-1] > horizon * (1 + TIME_TOLERANCE):
        times[-1] = horizon
    return times


def _spaced_times(spacing: str, count: int, horizon: float) -> Array:
    """Return `count` ≥ 2 times from 0 to the horizon, evenly or over its last four decades."""
    if spacing == "linear":
        return np.linspace(0, horizon, count)
    fractions = np.geomspace(1, 1e-4, count - 1)[::-1]
    return np.asarray(horizon * np.concatenate([[0], fractions]))


def _distinct_steps(times: Array, dt: float) -> tuple[int, ...]:
    """Return the step nearest each time, without repeats."""
    return tuple(dict.fromkeys(nearest_steps(times, dt)))


class CaseBuilder(StudySettings):
    """A study's keys, with the methods that make models and cases from them."""

    _is_stored: bool = False  # Whether the keys were read from a finished result.

    @abstractmethod
    def make_cases(self) -> Iterator[Case]:
        """Yield the cases to run, or raise `ValueError` if the keys cannot make a study."""

    @cached_property
    def cases(self) -> list[Case]:
        """The study's distinct cases, with their first seeds."""
        distinct = {}
        for case in self.make_cases():
            labels = frozenset(case.labels.items())
            distinct[case.identity.stream(0), case.steps, case.odes, labels] = case
        return list(distinct.values())

    @cached_property
    def parsed_start(self) -> starts.AnyStart:
        """The start that the key `start` describes."""
        return starts.from_description(self.start)

    def gamma_for(self, gamma_eff: float, p: int) -> float:
        """Return the learning rate γ at which the study's model with p students has this γ_eff."""
        return gamma_from_gamma_eff(self, gamma_eff, p)

    def dimension(self, gamma_eff: float, dt: float) -> int:
        """Return the d at which a step with the study's batch takes the time nearest `dt`."""
        return dimension(self.batch, gamma_eff, dt)

    def horizon_of(self, model: Model) -> float:
        """Return the time t at which this model's runs stop, whichever key gave the horizon."""
        return self.horizon_alpha * time_of_alpha(model) if self.horizon_alpha else self.horizon

    def model(self, p: int, gamma: float, noise: float, **changes: Any) -> Model:
        """Return a model with the study's k, activation and options, except for `changes`."""
        options = {name: getattr(self, name) for name in ("k", "activation", *OPTIONS)}
        keywords: dict[str, Any] = options | changes | {"p": p, "gamma": gamma, "noise": noise}
        return stored_model(keywords) if self._is_stored else Model(**keywords)

    def as_stored(self) -> Self:
        """Return the study of a finished result, whose equations are not refused as ambiguous."""
        study = self.model_copy()
        study._is_stored = True
        return study

    def shorter_default_dt(self, given: Collection[str], models: Iterable[Model]) -> dict[str, Any]:
        """Return a shorter `dt` if the kind's default is too long for these models, or else {}.

        This serves as the `fitted_defaults` of a kind with a single `dt`. The default stays if `dt`
        was `given`, or the inputs' spectrum is a power law.
        """
        is_power_law = "exponent" in (self.values_of("spectrum")[0] or ())
        if "dt" in given or is_power_law:
            return {}
        longest = min(time_scales.longest_dt(model, self.horizon_of(model)) for model in models)
        dt = time_scales.floor_to_power_of_4(longest / 4)  # The 4 is a margin of safety.
        return {"dt": dt} if dt < type(self).model_fields["dt"].default else {}

    def _recorded_times(self, model: Model, d: int, horizon: float | None = None) -> Array:
        """Return the times t at which records are asked for. They span at least one step."""
        horizon = max(horizon or self.horizon_of(model), model.dt(d))
        if self.record_every:
            gap = self.record_every * (time_of_alpha(model) if self.horizon_alpha else 1)
            return _times_at_gap(gap, horizon)
        return _spaced_times(self.spacing, self.records, horizon)

    def case(
        self,
        p: int,
        gamma: float,
        noise: float,
        d: int,
        horizon: float | None = None,
        **changes: Any,
    ) -> Case:
        """Return a case of the study's model. `changes` override fields of `Case`."""
        return self.case_for_model(self.model(p, gamma, noise), d, horizon, **changes)

    def case_for_model(
        self, model: Model, d: int, horizon: float | None = None, **changes: Any
    ) -> Case:
        """Return a case of any model, with the study's start, engine, seeds and records.

        `horizon` is a time t that replaces the study's, and `changes` override fields of `Case`.
        """
        variables.check_model_names(model, self.observables or {}, self.layout == "grid")
        times = self._recorded_times(model, d, horizon)
        try:
            steps = _distinct_steps(times, model.dt(d))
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
            fields["start"] = self.parsed_start
        asked_keep = fields.pop("keep", self.keep)
        keep = fields["seeds"] if asked_keep is None else min(asked_keep, fields["seeds"])
        if "predictions" in fields:
            refusals.require_prediction(in_dimension(model, d), len(steps), times[-1])
        return Case(model=model, d=d, keep=keep, **fields)

    def with_seeds(self, case: Case, seeds: int) -> Case:
        """Return one of the study's cases with the seeds that `seeds: auto` has raised it to."""
        if seeds == case.seeds:
            return case
        keeps_all = self.keep is None and case.keep == case.seeds
        return replace(case, seeds=seeds, keep=seeds if keeps_all else case.keep)

    def place(self, case: Case) -> Place | None:
        """Return the case's value of each swept key, or None if the cases are not a grid."""
        return None

    def _nominal_times(self, case: Case) -> Array:
        """Return the times that were asked for, before they were rounded to steps. A case that has
        record times of its own gets the times of its steps."""
        times = self._recorded_times(case.model, case.d)
        return times if _distinct_steps(times, case.dt) == case.steps else case.time

    def alignment(self, cases: Sequence[Case]) -> Alignment:
        """Return where these cases, and their records, lie along the axes of one Dataset."""
        places = [self.place(case) for case in cases]
        return Alignment(cases, places, [self._nominal_times(case) for case in cases])
