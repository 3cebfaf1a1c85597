"""The theorem's rate: error ∝ √δt, with δt = max(γ_eff, γ_eff²)/d."""

import functools
import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from sgdlimit.analysis.claims import Claim
from sgdlimit.figures.charts import Chart, fraction
from sgdlimit.problem.keys import spectrum
from sgdlimit.problem.model import bands
from sgdlimit.runs.case import Case
from sgdlimit.studies.base import Results, gamma_eff, group_by
from sgdlimit.studies.cases import is_quick_to_predict
from sgdlimit.studies.general.rate import default_sizes, plots
from sgdlimit.studies.general.rate.exponent_of_d import ClaimsInD, wrong_odes
from sgdlimit.studies.general.rate.exponent_of_gamma import ClaimsInGamma, Family, Side
from sgdlimit.studies.grid import ONE_OF_EACH, Grid, Point
from sgdlimit.theory.means import recognition
from sgdlimit.values.types import Positive, RatesOrZero, Seeds, Whole

_MOST_POINTS = 512  # That the default sizes are chosen from.
# Sampling the risk at a record can cost more than the steps before it, and no claim reads it.
_RECORDS_OF_A_SAMPLED_RISK = 17
_POWER_LAW = (
    "a power law's first bands do not grow with d, so the theorem's limit is never reached; give "
    "the spectrum as values with their shares"
)


def _fits(point: Point) -> bool:
    """Whether its d has room for the start, and for every band."""
    model = point.model
    if model.spectrum is None or spectrum.is_power_law(model.spectrum):
        return point.d >= model.p + model.k
    return point.d >= max(model.p + model.k, 2 / float(bands(model).shares.min()))


class Rate(Grid):
    """Fits the exponents of d and of γ_eff in the error, and runs controls that must fail. Each
    variable that changes has a claim of its own.

    By default `gamma_eff` goes from 1/256 to 256 and `dt` from 2^-16 to 2^-8, by factors of 4. For
    a model that needs them, the study takes smaller steps, and fewer or smaller learning rates.
    With no `d` or `dt`, `seeds` is `auto` by default, and a model whose risk is sampled has 17
    `records`. A `dt` that would need d < p+k is left out. A claim on γ_eff needs two values on its
    side of 1.
    """

    noise: RatesOrZero = (0.01,)
    seeds: Seeds = 256
    keep: Whole | None = 8
    small: Positive = 1 / 16
    """γ_eff up to this counts as far below 1."""
    large: Positive = 16
    """γ_eff from this on counts as far above 1."""

    @classmethod
    def with_dependent_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Sizes that stand in until `own_sizes` has seen the models."""
        if given.get("gamma") is None and given.get("gamma_eff") is None:
            given["gamma_eff"] = [1]
        if given.get("d") is None and given.get("dt") is None:
            given["dt"] = default_sizes.USUAL_DT[:1]
        return given

    def fitted_defaults(self, given: Collection[str]) -> dict[str, Any]:
        each_grid = [{*given, *entry} for entry in self.entries or [{}]]
        needs_gamma, needs_dt = (any(x.isdisjoint(pair) for x in each_grid) for pair in ONE_OF_EACH)
        if not (needs_gamma or needs_dt):
            return {}
        points = itertools.islice(self.points(ends_only=True), _MOST_POINTS)
        models = list(dict.fromkeys(point.model for point in points))
        if any(spectrum.is_power_law(model.spectrum) for model in models):
            # No size decides its claims, so it takes small ones for its figures.
            return {"gamma_eff": [1]} if needs_gamma else {"dt": default_sizes.USUAL_DT[:3]}
        if needs_gamma:
            at_one = [replace(x, gamma=x.gamma / x.gamma_eff) for x in models]
            return {"gamma_eff": default_sizes.learning_rates(at_one, self.horizon_of)}
        seeds = self.first_seeds or type(self).model_fields["seeds"].default
        dt = default_sizes.steps(models, self.horizon_of, 60 * self.budget_minutes / 2 / seeds)
        sizes: dict[str, Any] = {"dt": dt} if "seeds" in given else {"dt": dt, "seeds": "auto"}
        has_records = "records" in given or "record_every" in given
        if not (has_records or all(map(recognition.has_network_risk, models))):
            sizes["records"] = _RECORDS_OF_A_SAMPLED_RISK
        return sizes

    def _family(self, case: Case) -> Family:
        noise = case.labels.get("noise_rule", case.model.noise)
        others = tuple(self.other_words(case).values())
        return Family(gamma_eff(case), case.model.p, noise, others)

    def make_cases(self) -> Iterator[Case]:
        by_d = self.values_of("d") != [None]
        cases = [self.case_at(x) for x in self.points() if by_d or _fits(x)]
        sizes: dict[Family, set[int]] = {}
        for case in cases:
            sizes.setdefault(self._family(case), set()).add(case.d)
        fitted = [family.gamma_eff for family, d in sizes.items() if len(d) > 1]
        if not fitted:
            needed = "d must give at least two values of d"
            if not by_d:
                needed = "dt must give at least two values of d (each at least p+k)"
            raise ValueError(f"the grid is too thin to fit a rate: {needed} at one p and gamma_eff")
        nearest = min(fitted, key=lambda g: abs(math.log(g)))
        for case in cases:
            if case.dt > self.horizon_of(case.model):
                raise ValueError(
                    f"at {case} one step takes δt = {case.dt:g}, which is past the horizon; "
                    "raise d, or give dt in its place"
                )
            if case.model.gamma == 0:
                raise ValueError("gamma = 0 freezes Q and M, so they have no error to fit")
            odes = ("full", *wrong_odes(case.model)) if gamma_eff(case) == nearest else ("full",)
            is_finest = case.d == max(sizes[self._family(case)])
            predictions = ("prediction",) if is_finest and is_quick_to_predict(case) else ()
            yield replace(case, odes=odes, predictions=predictions)

    def claims(self, results: Results) -> Iterator[Claim]:
        has_power_law = any(spectrum.is_power_law(x.case.model.spectrum) for x in results)
        for claim in self._claims(results):
            yield replace(claim, diagnostic=_POWER_LAW, parts=()) if has_power_law else claim

    def _claims(self, results: Results) -> Iterator[Claim]:
        family_of = functools.cache(self._family)
        in_d, in_gamma = ClaimsInD(family_of, results), ClaimsInGamma(family_of, results)
        yield from in_d.overlaps()
        yield from in_d.variables()
        words = f"≤ {fraction(self.small)}, the error grows as √γ_eff"
        small = Side("exponent_gamma_small", words, lambda g: g <= self.small, 0.5, 0.03)
        words = f"≥ {fraction(self.large)}, the error grows as γ_eff"
        large = Side("exponent_gamma_large", words, lambda g: g >= self.large, 1.0, 0.05)
        for side in small, large:
            yield from in_gamma.claims(side, has_horizon_in_t=not self.horizon_alpha)
        yield from in_d.controls()

    def charts(self, results: Results) -> Iterator[Chart]:
        by_title = group_by(results, lambda case: self._family(case).title)
        return plots.charts(by_title, self.confidence)


STUDY = Rate
