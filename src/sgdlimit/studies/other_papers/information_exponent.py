"""The kind `information_exponent`: the samples that SGD needs to find a teacher's direction (Ben
Arous, Gheissari and Jagannath, JMLR 22, 106).

One student on the sphere starts with the overlap M = 1/√d with one teacher, in dimension d. *Weak
recovery* is M reaching a fixed level. If the activation is the Hermite polynomial of degree ℓ,
which is its *information exponent*, that takes of order d samples for ℓ = 1, d ln d for ℓ = 2, and
d^(ℓ−1) beyond. Below, γ is the learning rate and α the number of samples over d.
"""

import math
from collections.abc import Iterator, Mapping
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

_TOLERANCE = 0.1  # The tolerance of an exponent of d.
_HORIZON_FACTOR = 2  # A run's length, over the samples that the mean drift alone would take.


class _Setting(NamedTuple):
    """The model that is run for one degree ℓ, and the law that is expected of it."""

    activation: str
    gamma: float  # γ at d = 1. Much more would let the noise of the steps undo their drift.
    gamma_power: float  # The exponent of d in γ.
    law: str  # What the samples grow as.
    exponent: float  # The samples' exponent in d, once any ln d is divided out.


_SETTINGS_BY_DEGREE = {
    1: _Setting("linear", 0.1, 0, "d", 1),
    2: _Setting("hermite2", 0.02, 0, "d ln d", 1),
    3: _Setting("hermite3", 0.02, -0.5, "d²", 2),
}


def _logarithmic_factor(degree: int, d: int) -> float:
    return math.log(d) if degree == 2 else 1.0


def _median_samples(degree: int, results: Results) -> list[Array]:
    """Return, for each result, the bootstrap's resamples of the median samples to weak recovery,
    divided by any ln d in the law."""
    return [
        bootstrap.median(result.case, result.passage_samples())
        / _logarithmic_factor(degree, result.case.d)
        for result in results
    ]


def _by_degree(results: Results) -> Mapping[int, Results]:
    return group_by(results, lambda case: int(case.labels["degree"]))


class InformationExponent(Study):
    """Tests how the samples that learning needs depend on the degree ℓ of the activation.

    One student on the sphere learns one teacher with the correlation loss, and σ is the Hermite
    polynomial of degree ℓ. Runs start at M = 1/√d. The median number of samples to reach M =
    `level` should grow as d, d ln d and d² for ℓ = 1, 2 and 3. For ℓ = 3, the learning rate falls
    as 1/√d.
    """

    # If a model has any optional key that is not among these, a failed claim is inconclusive.
    options_of_its_laws = ("spherical", "loss", "inputs")

    d: Counts = (1000, 4000, 16_000, 64_000)
    """At least two dimensions, for ℓ = 1 and 2."""
    cubic_d: Counts = (120, 240, 480, 960)
    """At least two dimensions for ℓ = 3, whose runs are far longer."""
    cubic_seeds: Count = 768
    """Runs for each of `cubic_d`."""
    level: Positive = 0.5
    """The overlap that counts as weak recovery. It must be below 1, and far above 1/√d."""
    k: Count = 1
    records: Records = 2  # Only the step at which a run reaches the level is read.
    seeds: Seeds = 64
    keep: Count | None = 1  # The seeds whose Q and M are stored. No claim reads those.

    def _case(self, degree: int, d: int) -> Case:
        """Return the case of this degree and dimension, whose runs stop at weak recovery."""
        setting = _SETTINGS_BY_DEGREE[degree]
        first_overlap = d**-0.5
        if not first_overlap < self.level < 1:
            raise ValueError(f"level must be below 1, and above 1/√d = {first_overlap:.3g}")
        gamma = setting.gamma * d**setting.gamma_power
        model = self.model(
            p=1,
            gamma=gamma,
            noise=0,
            activation=setting.activation,
            spherical=True,
            loss="correlation",
        )
        # At small M, dM/dα = γ ℓ ℓ! M^(ℓ−1). These are ∫dM/M^(ℓ−1) up to the level, for each ℓ.
        integrals = (
            self.level - first_overlap,
            math.log(self.level / first_overlap),
            1 / first_overlap - 1 / self.level,
        )
        alpha = _HORIZON_FACTOR * integrals[degree - 1] / (gamma * degree * math.factorial(degree))
        return self.case_for_model(
            model,
            d,
            alpha * time_of_alpha(model),
            start=Overlaps(Q=1, M=first_overlap),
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
        for degree in _SETTINGS_BY_DEGREE:
            for d in self.cubic_d if degree == 3 else self.d:
                yield self._case(degree, d)

    def claims(self, results: Results) -> Iterator[Claim]:
        for degree, group in _by_degree(results).items():
            setting = _SETTINGS_BY_DEGREE[degree]
            fit = bootstrap.exponent(
                _median_samples(degree, group), [result.case.d for result in group]
            )
            statement = f"For ℓ = {degree}, the samples to weak recovery grow as {setting.law}."
            name = f"exponent(ℓ = {degree})"
            note = never_crossed_note(group)
            yield judge(name, statement, fit, group, setting.exponent, _TOLERANCE, note=note)
            if degree == 3:
                yield judge(
                    "control_linear",
                    "For ℓ = 3, they grow only as d.",
                    fit,
                    group,
                    expected=1.0,
                    tolerance=_TOLERANCE,
                    control=True,
                )

    def charts(self, results: Results) -> Iterator[Chart]:
        medians = []
        groups = _by_degree(results)
        for colour, (degree, group) in enumerate(groups.items()):
            label = f"ℓ = {degree}, over ln d" if degree == 2 else f"ℓ = {degree}"
            d = [result.case.d for result in group]
            points = estimates(label, d, _median_samples(degree, group), group, colour)
            exponent = _SETTINGS_BY_DEGREE[degree].exponent
            medians += [points, power_law(f"{label}, law", points, exponent, listed=False)]
        shares = [
            crossed_share(f"d = {result.case.d}", result, colour, unit=result.case.d**2)
            for colour, result in enumerate(groups[3])
        ]
        yield Chart(
            "information_exponent",
            f"Left: the median samples to reach M = {self.level:g}, with {self.confidence} "
            "intervals, and dotted lines with the law's slopes. Right: for ℓ = 3, the share of "
            "runs that have got there.",
            [
                Panel(
                    "dimension d", "samples", medians, log="xy", key=[("dotted", "slope 1 or 2")]
                ),
                Panel("samples / d²", "share that have crossed", shares, log="x", title="ℓ = 3"),
            ],
        )


STUDY = InformationExponent
