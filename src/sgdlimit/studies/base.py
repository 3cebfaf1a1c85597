"""`Study`, the class that every kind of study extends, and how its claims are judged.

A kind has three methods: `make_cases` lists what to run, `claims` measures what the theory predicts
from the results, and `charts` says what to draw. Its keys come from `settings.py`, and the helpers
that make cases from `cases.py`.

A *claim* compares an interval with an expected value, and is confirmed, refuted or inconclusive. A
*control* is a claim that is false on purpose. A refuted claim or a confirmed control contradicts
the theory, so before one is reported, `Study.reported_claims` asks whether the law applies here.

The functions here sort results for the kinds' claims and charts. γ_eff is the effective learning
rate, and a case's *role* is a label that says which of its study's claims it serves.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import ClassVar, TypeVar

import numpy as np

from sgdlimit.analysis import bootstrap
from sgdlimit.analysis.claims import Claim, steps_too_long
from sgdlimit.analysis.result import Result
from sgdlimit.figures.charts import Chart, fraction
from sgdlimit.problem.keys import OPTIONS, steps_along_one_input
from sgdlimit.problem.model import changed_options
from sgdlimit.problem.state import OVERLAPS, Array
from sgdlimit.runs.case import Case
from sgdlimit.studies.cases import CaseBuilder

Results = Sequence[Result]
Key = TypeVar("Key", bound=Hashable)


def group_by(results: Iterable[Result], key: Callable[[Case], Key]) -> dict[Key, list[Result]]:
    """Return the results in groups whose cases share a key, in the order of first appearance."""
    groups: dict[Key, list[Result]] = {}
    for result in results:
        groups.setdefault(key(result.case), []).append(result)
    return groups


def with_role(results: Results, *roles: str) -> list[Result]:
    """Return the results whose cases have any of these roles."""
    return [result for result in results if result.case.labels["role"] in roles]


def gamma_eff(case: Case) -> float:
    """Return γ_eff to 12 digits, so that values that differ only by rounding compare as equal."""
    return float(f"{case.model.gamma_eff:.12g}")


def gamma_eff_label(case: Case) -> str:
    return f"γ_eff = {fraction(gamma_eff(case))}"


def mean_errors(
    results: Results, ode: str = "full", blocks: Sequence[str] = OVERLAPS
) -> list[Array]:
    """Return, for each result, the bootstrap's resamples of its mean error. A run's error is its
    largest distance from this ODE in these blocks of the state."""
    return [bootstrap.mean_error(result, ode, blocks) for result in results]


class Study(CaseBuilder):
    """Keys that every kind of study has. A kind may have other defaults."""

    # Whether the kind's claims and charts make sense for any selection of its cases.
    accepts_subsets: ClassVar[bool] = False
    # Whether its claims are laws that the ODE itself obeys wherever they apply.
    has_laws_of_the_ode: ClassVar[bool] = False
    # The options of a model with which its laws are known to hold.
    options_of_its_laws: ClassVar[Collection[str]] = OPTIONS

    @abstractmethod
    def claims(self, results: Results) -> Iterator[Claim]:
        """Yield the claims and controls, from the results of the study's cases."""

    @abstractmethod
    def charts(self, results: Results) -> Iterator[Chart]:
        """Yield the figures, from the results of the study's cases."""

    def is_needed(self, case: Case) -> bool:
        """Return whether the claims cannot be judged without this case. The store of an earlier
        release may lack any case that is not needed."""
        return True

    def reported_claims(self, results: Results) -> list[Claim]:
        """Return the claims as they are reported. One that fails only because it does not apply to
        these settings is made inconclusive, so that "refuted" always speaks against the theory."""
        claims, ode_values = list(self.claims(results)), {}
        has_odes = self.has_laws_of_the_ode and all(result.case.shares_odes for result in results)
        if has_odes and any(claim.contradicts_theory for claim in claims):
            on_the_ode = [result.with_runs_on_the_ode() for result in results]
            ode_values = {claim.name: claim.measured.value for claim in self.claims(on_the_ode)}
        for number, claim in enumerate(claims):
            diagnostic = claim.diagnostic
            if claim.contradicts_theory:
                ode_value = ode_values.get(claim.name, math.nan)
                diagnostic = self.why_inconclusive(claim, results, ode_value)
            claims[number] = replace(
                claim, diagnostic=diagnostic, confidence=bootstrap.confidence(self.analyses)
            )
        return claims

    def why_inconclusive(self, claim: Claim, results: Results, ode_value: float) -> str:
        """Return why a verdict that contradicts the theory is no evidence against it, or "" if it
        is.

        `ode_value` is what the claim would measure if every run followed the ODE, or NaN if that is
        unknown.
        """
        options = {name for result in results for name in changed_options(result.case.model)}
        if unsupported := sorted(options - {"measures", *self.options_of_its_laws}):
            return f"this law is not known to hold with {' and '.join(unsupported)}; leave that out"
        if math.isfinite(ode_value) and claim.allows(ode_value) == claim.control:
            return (
                f"the ODE itself gives {ode_value:.4g} here, so these settings are outside the "
                "law's range; go back towards the defaults, or to a longer horizon and smaller "
                "rates"
            )
        d_field = type(self).model_fields.get("d")
        if d_field and d_field.default and np.max(self.values_of("d")) < np.max(d_field.default):
            return "its tolerance allows only for the bias at the default d; raise d"
        # A kind with no `dt` has steps that suit its own model, unless a batch or momentum
        # lengthens them.
        if "dt" in type(self).model_fields or not steps_along_one_input(self):
            return steps_too_long(claim.sampling.cases if claim.sampling else [])
        return ""
