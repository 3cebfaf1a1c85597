"""`Study`, the class that every kind of study extends, and how its claims are judged.

A kind has three methods. `make_cases` lists the *cases* to run, each of which is one model, start
and dimension d. `claims` measures what the theory predicts from their results, and `charts` says
what to draw. `Study` inherits its config keys from `settings.py`, and its case makers from
`cases.py`.

A *claim* compares an interval with an expected value, and is confirmed, refuted or inconclusive. A
*control* is a claim that is false on purpose. A refuted claim or a confirmed control contradicts
the theory, so before one is reported, `Study.reported_claims` asks whether the law applies here. If
it may not, the reason becomes the claim's `diagnostic`, and any such text makes it inconclusive.

The functions here sort results for the kinds' claims and charts. γ_eff is the effective learning
rate, and a case's *role* is a label that says which of its study's claims it serves.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import ClassVar, TypeVar

import numpy as np

from sgdlimit.analysis import bootstrap, expected_seeds
from sgdlimit.analysis.claims import Claim, steps_too_long
from sgdlimit.analysis.expected_seeds import PlannedEstimate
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
    largest distance from this ODE in these blocks of the state. The ODE "full" is the true one."""
    return [bootstrap.mean_error(result, ode, blocks) for result in results]


class Study(CaseBuilder):
    """Keys that every kind of study has. A kind may have other defaults."""

    # That docstring heads the inherited keys in docs/config-reference.md.

    # Whether the kind's claims and charts make sense for any selection of its cases.
    accepts_subsets: ClassVar[bool] = False
    # Whether its claims are laws that the ODE itself obeys wherever they apply.
    has_laws_of_the_ode: ClassVar[bool] = False
    # The model's optional keys, such as `momentum`, with which its laws are known to hold.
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

    def planned_estimates(self) -> Iterator[PlannedEstimate]:
        """Yield the estimates that need the most seeds, for the plan to count what `auto` adds.

        A kind that does not know their spreads has this default: its usual `seeds` were chosen to
        decide its claims with some to spare, so about half as many are needed.
        """
        needed = type(self).model_fields["seeds"].default / 2
        for case in self.cases:
            if case.seeds == self.seed_count:
                yield expected_seeds.decided_by(case, needed)

    def reported_claims(self, results: Results) -> list[Claim]:
        """Return the claims with their confidence level. One that contradicts the theory is made
        inconclusive if `why_inconclusive` has a reason to doubt that it applies."""
        claims = list(self.claims(results))
        # With a random start each run has an ODE of its own, so no one curve can replace the runs.
        has_one_ode_per_case = all(result.case.seeds_share_odes for result in results)
        has_contradiction = any(claim.contradicts_theory for claim in claims)
        ode_values = {}
        if has_contradiction and self.has_laws_of_the_ode and has_one_ode_per_case:
            on_the_ode = [result.with_runs_on_the_ode() for result in results]
            ode_values = {claim.name: claim.measured.value for claim in self.claims(on_the_ode)}
        # The more often `seeds: auto` may judge the claims, the higher the level that each needs.
        confidence = bootstrap.confidence(self.analyses)
        reported = []
        for claim in claims:
            diagnostic = claim.diagnostic
            if claim.contradicts_theory:
                ode_value = ode_values.get(claim.name, math.nan)
                diagnostic = self.why_inconclusive(claim, results, ode_value)
            reported.append(replace(claim, diagnostic=diagnostic, confidence=confidence))
        return reported

    def why_inconclusive(self, claim: Claim, results: Results, ode_value: float) -> str:
        """Return why a verdict that contradicts the theory may be no evidence against it, or "".

        Most reasons say only that the settings are outside those at which the law is known to hold.
        They do not show that this is why the claim failed.

        `ode_value` is what the claim would measure if every run followed the ODE, or NaN if that is
        unknown.
        """
        options = {name for result in results for name in changed_options(result.case.model)}
        # The option `measures` only records further means, and changes no run.
        if unsupported := sorted(options - {"measures", *self.options_of_its_laws}):
            return f"this law is not known to hold with {' and '.join(unsupported)}; leave that out"
        # The ODE contradicts the law too if it misses a claim, or if it satisfies a control.
        if math.isfinite(ode_value) and claim.allows(ode_value) == claim.control:
            return (
                f"the ODE itself gives {ode_value:.4g} here, so these settings are outside the "
                "law's range; go back towards the defaults, or to a longer horizon and smaller "
                "rates"
            )
        d_field = type(self).model_fields.get("d")  # It always has a default, None in a grid.
        if d_field and d_field.default and np.max(self.values_of("d")) < np.max(d_field.default):
            return "its tolerance allows only for the bias at the default d; raise d"
        # The law is a limit of small steps. The user can lengthen the steps through `dt`, the time
        # of one step, or through a batch or momentum. Otherwise the kind has chosen them itself.
        has_batch_or_momentum = not steps_along_one_input(self)
        if "dt" in type(self).model_fields or has_batch_or_momentum:
            return steps_too_long(claim.sampling.cases if claim.sampling else [])
        return ""
