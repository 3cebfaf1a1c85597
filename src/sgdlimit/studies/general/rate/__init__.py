"""The kind `rate`, which tests that SGD's distance from its ODE falls at the theorem's rate.

A run's *error* is its largest distance from the ODE. The theorem of Veiga et al. bounds it by
C·√δt, where δt = max(γ_eff, γ_eff²)/d is the time of one step, γ_eff the effective learning rate
and d the dimension. A *case* is one combination of the config's listed values. Those that differ
only in d are a *family*, and share the constant C. The true ODE is named "full", and a *control*
makes the claim of an ODE that is wrong on purpose.

This file has the keys and the cases. `default_sizes.py` chooses γ_eff and δt where the config gives
none, `exponent_of_d.py` and `exponent_of_gamma.py` make the claims, and `plots.py` the figures.
"""

import functools
import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from sgdlimit.analysis.claims import Claim
from sgdlimit.analysis.expected_seeds import PlannedEstimate
from sgdlimit.figures.charts import Chart, fraction
from sgdlimit.problem.keys import spectrum
from sgdlimit.problem.language.equations import reads_noise
from sgdlimit.problem.model import bands
from sgdlimit.runs import solutions
from sgdlimit.runs.case import Case
from sgdlimit.studies.base import Results, gamma_eff, group_by
from sgdlimit.studies.cases import is_quick_to_predict
from sgdlimit.studies.general.rate import default_sizes, plots
from sgdlimit.studies.general.rate.exponent_of_d import ClaimsInD, planned_exponents, wrong_odes
from sgdlimit.studies.general.rate.exponent_of_gamma import ClaimsInGamma, Family, Side
from sgdlimit.studies.grid import RIVAL_KEYS, Grid, Point
from sgdlimit.studies.step_structure import has_noisy_overlaps, has_random_variance_term
from sgdlimit.values.types import Positive, RatesOrZero, Seeds, Whole

_MAX_POINTS = 512  # How many of a grid's points are looked at to choose the default sizes.
# The risk at a record can cost more than the steps before it, and no claim reads it.
_FEW_RECORDS = 17
_POWER_LAW_REASON = (
    "a power law's first bands do not grow with d, so the theorem's limit is never reached; give "
    "the spectrum as values with their shares"
)


def _has_enough_dimensions(point: Point) -> bool:
    """Return whether d is at least p+k, as the start needs, and gives two coordinates to each
    eigenvalue, if the inputs' spectrum is a list of those."""
    model = point.model
    if model.spectrum is None or spectrum.is_power_law(model.spectrum):
        return point.d >= model.p + model.k
    return point.d >= max(model.p + model.k, 2 / float(bands(model).shares.min()))


class Rate(Grid):
    """Measures how the error scales with d and with γ_eff, and runs controls that must fail.

    Each variable that changes gets a claim of its own. A claim on γ_eff needs two values up to
    `small`, or two from `large` on.

    By default `gamma_eff` goes from 1/256 to 256 and `dt` from 2^-16 to 2^-8, by factors of 4. If a
    model needs it, the study takes smaller steps, and fewer or smaller learning rates. It tries
    γ_eff above 1 only for SGD on a two-layer network. A `dt` is left out if its d is below p+k, or
    if that d gives a listed eigenvalue fewer than two coordinates.

    If you give neither `d` nor `dt`, `seeds` is `auto` by default, and a model whose risk is
    sampled has 17 `records`.
    """

    noise: RatesOrZero = (0.01,)
    seeds: Seeds = 256
    # Errors are stored for every seed, and whole states for only this many. They serve to tell
    # whether a variable's runs lie on one side of the ODE.
    keep: Whole | None = 8
    small: Positive = 1 / 16
    """γ_eff up to this counts as far below 1."""
    large: Positive = 16
    """γ_eff from this on counts as far above 1."""

    @classmethod
    def with_dependent_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Add placeholder sizes, with which `fitted_defaults` can build the models."""
        if given.get("gamma") is None and given.get("gamma_eff") is None:
            given["gamma_eff"] = [1]
        if given.get("d") is None and given.get("dt") is None:
            given["dt"] = default_sizes.USUAL_DT[:1]
        return given

    def fitted_defaults(self, given: Collection[str]) -> dict[str, Any]:
        """Return `gamma_eff` if a grid has no learning rate. Otherwise, if one has no dimension,
        return `dt` with the `seeds` and `records` that suit it. This is called again with what it
        returned among the `given` keys, so a grid that has neither gets both in turn."""
        keys_of_grids = [{*given, *entry} for entry in self.entries or [{}]]
        needs_gamma, needs_dt = (
            any(keys.isdisjoint(pair) for keys in keys_of_grids) for pair in RIVAL_KEYS
        )
        if not (needs_gamma or needs_dt):
            return {}
        points = itertools.islice(self.points(ends_only=True), _MAX_POINTS)
        models = list(dict.fromkeys(point.model for point in points))
        if any(spectrum.is_power_law(model.spectrum) for model in models):
            # No size decides its claims, so it takes small ones for its figures.
            return {"gamma_eff": [1]} if needs_gamma else {"dt": default_sizes.USUAL_DT[:3]}
        if needs_gamma:
            unit_rate_models = [
                replace(model, gamma=model.gamma / model.gamma_eff) for model in models
            ]
            return {"gamma_eff": default_sizes.learning_rates(unit_rate_models, self.horizon_of)}
        seeds = self.first_seeds or type(self).model_fields["seeds"].default
        # The first seeds of the costliest case may take half of the budget.
        max_run_seconds = 60 * self.budget_minutes / 2 / seeds
        dt = default_sizes.step_times(models, self.horizon_of, max_run_seconds)
        sizes: dict[str, Any] = {"dt": dt} if "seeds" in given else {"dt": dt, "seeds": "auto"}
        has_records = "records" in given or "record_every" in given
        if not has_records and any(map(default_sizes.has_costly_records, models)):
            sizes["records"] = _FEW_RECORDS
        return sizes

    def _family(self, case: Case) -> Family:
        noise = case.labels.get("noise_rule", case.model.noise)
        others = tuple(self.option_labels(case).values())
        return Family(gamma_eff(case), case.model.p, noise, others)

    def make_cases(self) -> Iterator[Case]:
        yield from solutions.with_common_ode_targets(list(self._separate_cases()))

    def _separate_cases(self) -> Iterator[Case]:
        """Yield the grid's cases. Those at the γ_eff nearest 1 also solve the controls' wrong ODEs,
        and the largest d of each family gets a prediction of its error, if that is quick."""
        is_given_by_d = self.values_of("d") != [None]
        cases = [
            self.case_at(point)
            for point in self.points()
            if is_given_by_d or _has_enough_dimensions(point)
        ]
        dimensions: dict[Family, set[int]] = {}
        for case in cases:
            dimensions.setdefault(self._family(case), set()).add(case.d)
        fittable_rates = [family.gamma_eff for family, d in dimensions.items() if len(d) > 1]
        if not fittable_rates:
            needed = "d must give at least two values of d"
            if not is_given_by_d:
                needed = "dt must give at least two values of d (each large enough for the model)"
            raise ValueError(f"the grid is too thin to fit a rate: {needed} at one p and gamma_eff")
        control_rate = min(fittable_rates, key=lambda g: abs(math.log(g)))  # The one nearest 1.
        for case in cases:
            if case.dt > self.horizon_of(case.model):
                raise ValueError(
                    f"at {case} one step takes δt = {case.dt:g}, which is past the horizon; "
                    "raise d, or give dt in its place"
                )
            if case.model.gamma == 0:
                raise ValueError("gamma = 0 freezes Q and M, so they have no error to fit")
            controls = wrong_odes(case.model) if gamma_eff(case) == control_rate else []
            is_finest = case.d == max(dimensions[self._family(case)])
            is_predicted = (
                is_finest and has_noisy_overlaps(case.model) and is_quick_to_predict(case)
            )
            predictions = ("prediction",) if is_predicted else ()
            yield replace(case, odes=("full", *controls), predictions=predictions)

    def planned_estimates(self) -> Iterator[PlannedEstimate]:
        return planned_exponents(self.cases, self._family)

    def claims(self, results: Results) -> Iterator[Claim]:
        """Yield the claims, all of them inconclusive if any spectrum is a power law."""
        has_power_law = any(spectrum.is_power_law(result.case.model.spectrum) for result in results)
        for claim in self._all_claims(results):
            yield replace(claim, diagnostic=_POWER_LAW_REASON, parts=()) if has_power_law else claim

    def _all_claims(self, results: Results) -> Iterator[Claim]:
        family_of = functools.cache(self._family)
        in_d, in_gamma = ClaimsInD(family_of, results), ClaimsInGamma(family_of, results)
        yield from in_d.overlaps()
        yield from in_d.variables()
        small = Side(
            "exponent_gamma_small",
            f"≤ {fraction(self.small)}",
            lambda g: g <= self.small,
            law="√γ_eff",
            exponent=0.5,
            tolerance=0.03,
            has_its_noise=has_noisy_overlaps,
        )
        large = Side(
            "exponent_gamma_large",
            f"≥ {fraction(self.large)}",
            lambda g: g >= self.large,
            law="γ_eff",
            exponent=1.0,
            tolerance=0.05,
            has_its_noise=has_random_variance_term,
        )
        for side in small, large:
            yield from in_gamma.claims(side, has_horizon_in_t=not self.horizon_alpha)
        yield from in_d.controls()

    def charts(self, results: Results) -> Iterator[Chart]:
        def title(case: Case) -> str:
            family = self._family(case)
            return family.title if reads_noise(case.model) else family.title_without_noise

        return plots.charts(group_by(results, title), self.confidence)


STUDY = Rate
