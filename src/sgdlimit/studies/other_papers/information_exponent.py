"""The samples to weak recovery (Ben Arous, Gheissari and Jagannath, JMLR 22, 106)."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from sgdlimit.analysis import bootstrap
from sgdlimit.analysis.claims import Claim, judge
from sgdlimit.analysis.learning_curves import never_crossed_note
from sgdlimit.figures.charts import Chart, Panel, crossed_share, estimates, power_law
from sgdlimit.problem.keys import time_of_alpha
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.problem.state import Array
from sgdlimit.runs.case import Case
from sgdlimit.runs.passage import Passage
from sgdlimit.studies.base import Results, Study, group_by
from sgdlimit.values.types import Count, Counts, Positive, Records, Seeds

_TOLERANCE = 0.1
_PATIENCE = 2  # A run's length, over the samples that the mean drift alone would take.


class _Degree(NamedTuple):
    activation: str
    gamma: float  # At d = 1. Much more would let the noise of the steps undo their drift.
    gamma_power: float  # Of d.
    law: str
    exponent: float  # Of d, once any ln d is divided out.


_DEGREES = {
    1: _Degree("linear", 0.1, 0, "d", 1),
    2: _Degree("hermite2", 0.02, 0, "d ln d", 1),
    3: _Degree("hermite3", 0.02, -0.5, "d²", 2),
}


def _without_logarithm(degree: int, d: int) -> float:
    return math.log(d) if degree == 2 else 1.0


def _medians(degree: int, results: Results) -> list[Array]:
    return [
        bootstrap.median(each.case, each.passage_samples())
        / _without_logarithm(degree, each.case.d)
        for each in results
    ]


def _by_degree(results: Results) -> dict[int, Results]:
    return dict(group_by(results, lambda case: int(case.labels["degree"])))


class InformationExponent(Study):
    """One student on the sphere learns one teacher, with the correlation loss, and σ is the Hermite
    polynomial of degree ℓ. From M = 1/√d, the median samples to reach M = `level` grow as d, d ln d
    and d² for ℓ = 1, 2 and 3. For ℓ = 3, γ falls as 1/√d."""

    options_of_its_laws = ("spherical", "loss", "inputs")

    d: Counts = (1000, 4000, 16_000, 64_000)
    """At least two dimensions, for ℓ = 1 and 2."""
    cubic_d: Counts = (120, 240, 480, 960)
    """The same for ℓ = 3, whose runs are far longer."""
    cubic_seeds: Count = 768
    """Their seeds."""
    level: Positive = 0.5
    """The overlap that counts as weak recovery. It must be below 1, and far above 1/√d."""
    k: Count = 1
    records: Records = 2
    seeds: Seeds = 64
    keep: Count | None = 1

    def _case(self, degree: int, d: int) -> Case:
        of, first = _DEGREES[degree], d**-0.5
        if not first < self.level < 1:
            raise ValueError(f"level must be below 1, and above 1/√d = {first:.3g}")
        gamma = of.gamma * d**of.gamma_power
        model = self.model(
            1, gamma, 0, activation=of.activation, spherical=True, loss="correlation"
        )
        # At small M, dM/dα = γ ℓ ℓ! M^(ℓ−1).
        integrals = self.level - first, math.log(self.level / first), 1 / first - 1 / self.level
        alpha = _PATIENCE * integrals[degree - 1] / (gamma * degree * math.factorial(degree))
        return self.case_for_model(
            model,
            d,
            alpha * time_of_alpha(model),
            start=Overlaps(1, first),
            passage=Passage(of="M[0,0]", above=self.level),
            seeds=self.cubic_seeds if degree == 3 else self.seed_count,
            odes=(),
            labels={"degree": degree},
        )

    def make_cases(self) -> Iterator[Case]:
        self.refuse_keys(
            "activation", "spherical", "loss", "start", "k", "horizon", "horizon_alpha"
        )
        if min(len(self.d), len(self.cubic_d), self.cubic_seeds) < 2:
            raise ValueError("d and cubic_d need two values, and cubic_seeds 2 or more")
        for degree in _DEGREES:
            for d in self.cubic_d if degree == 3 else self.d:
                yield self._case(degree, d)

    def claims(self, results: Results) -> Iterator[Claim]:
        for degree, group in _by_degree(results).items():
            of = _DEGREES[degree]
            fit = bootstrap.exponent(_medians(degree, group), [each.case.d for each in group])
            statement = f"For ℓ = {degree}, the samples to weak recovery grow as {of.law}."
            name, note = f"exponent(ℓ = {degree})", never_crossed_note(group)
            yield judge(name, statement, fit, group, of.exponent, _TOLERANCE, note=note)
            if degree == 3:
                statement = "For ℓ = 3, they grow only as d."
                yield judge("control_linear", statement, fit, group, 1.0, _TOLERANCE, control=True)

    def charts(self, results: Results) -> Iterator[Chart]:
        medians, groups = [], _by_degree(results)
        for colour, (degree, group) in enumerate(groups.items()):
            label = f"ℓ = {degree}, over ln d" if degree == 2 else f"ℓ = {degree}"
            d = [each.case.d for each in group]
            points = estimates(label, d, _medians(degree, group), group, colour)
            medians += [
                points,
                power_law(f"{label}, law", points, _DEGREES[degree].exponent, False),
            ]
        shares = [
            crossed_share(f"d = {each.case.d}", each, colour, each.case.d**2)
            for colour, each in enumerate(groups[3])
        ]
        yield Chart(
            "information_exponent",
            f"Left: the median samples to reach M = {self.level:g}, with {self.confidence} "
            "intervals, and dotted lines with the law's slopes. Right: for ℓ = 3, the share of "
            "runs that have got there.",
            [
                Panel("dimension d", "samples", medians, "xy", key=[("dotted", "slope 1 or 2")]),
                Panel("samples / d²", "share that have crossed", shares, "x", "ℓ = 3"),
            ],
        )


STUDY = InformationExponent
