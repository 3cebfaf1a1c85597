"""The kind `phase_retrieval`: the time to leave the saddle of phase retrieval on the sphere
(Arnaboldi et al., arXiv 2305.18502).

With the activation x², a random start has overlaps M of order 1/√d with the teacher, in dimension
d. They grow as exp(ωt), so a run escapes after a time of about ln(d)/(2ω). The rate ω is 4 for the
gradient flow, and the steps' noise lowers it by an amount that depends on the effective learning
rate γ_eff, the number of students p and the variance Δ of the labels' noise.
"""

import math
from collections.abc import Iterator

import numpy as np

from sgdlimit.analysis import bootstrap
from sgdlimit.analysis.claims import Claim, judge
from sgdlimit.analysis.expected_seeds import ESCAPE_SPREAD, PlannedEstimate, slope_in_log_d
from sgdlimit.analysis.learning_curves import never_crossed_note
from sgdlimit.figures.charts import Chart, Panel, Series, estimates
from sgdlimit.problem.model import changed_options
from sgdlimit.problem.state import Array
from sgdlimit.runs.case import Case
from sgdlimit.runs.passage import Passage
from sgdlimit.studies.base import Results, Study, group_by
from sgdlimit.values.types import Count, Counts, NotNegative, Positive, Records, Seeds, StartSpec

_TOLERANCE = 0.05  # How far a slope may be from the law's, as a share of that.
_HORIZON_MARGIN = 12  # A run lasts (ln d + this)/(2ω), by when nearly all have left.


def _median_times(results: Results) -> list[Array]:
    """Return, for each result, the bootstrap's resamples of the median time t to escape."""
    return [
        bootstrap.median(result.case, result.passage_steps() * result.case.dt) for result in results
    ]


def _slope(results: Results) -> Array:
    """Return the bootstrap's resamples of the median time's slope in ln d."""
    return bootstrap.slope(_median_times(results), np.log([result.case.d for result in results]))


class PhaseRetrieval(Study):
    """Tests how long students with σ = x² take to find one teacher from a random start.

    The p students are on the sphere. Their overlaps with the teacher grow at the rate ω = 4(1 −
    γ_eff(1 + 1/p + 4/p² + Δ/2)). So the median time for the largest overlap to reach `level` should
    grow as ln(d)/(2ω). That slope is judged to within 5%.
    """

    p: Counts = (1, 2, 8)
    """Student units."""
    d: Counts = (2**8, 2**11, 2**14)
    """At least two values of the input dimension."""
    gamma_eff: Positive = 0.1
    """The effective learning rate. Choose it so that ω is well below 4 at the smallest p."""
    noise: NotNegative = 0
    """The variance Δ of the labels' noise."""
    level: Positive = 0.5
    """The size of an overlap M at which a run has escaped."""
    k: Count = 1
    start: StartSpec = {"name": "random"}  # noqa: RUF012
    records: Records = 2  # Only the step at which a run reaches the level is read.
    seeds: Seeds = 4096
    """Runs for each d at p = 1. A wider student gets 1/p as many, since its times vary less."""
    keep: Count | None = 1  # The seeds whose Q and M are stored. No claim reads those.

    def _growth_rate(self, p: int) -> float:
        """Return ω for p students."""
        return 4 * (1 - self.gamma_eff * (1 + 1 / p + 4 / p**2 + self.noise / 2))

    def make_cases(self) -> Iterator[Case]:
        self.refuse_keys("activation", "spherical", "start", "k", "horizon", "horizon_alpha")
        if len(self.d) < 2 or self._growth_rate(self.p[0]) <= 0:
            raise ValueError("this study needs two values of d, and a gamma_eff at which ω > 0")
        for p in self.p:
            gamma = self.gamma_for(self.gamma_eff, p)
            model = self.model(p, gamma, self.noise, activation="square", spherical=True)
            if set(changed_options(model)) - {"spherical", "batch", "momentum", "inputs"}:
                raise ValueError(
                    "this study knows ω with no variant but batch, momentum and inputs"
                )
            for d in self.d:
                yield self.case_for_model(
                    model,
                    d,
                    (math.log(d) + _HORIZON_MARGIN) / (2 * self._growth_rate(p)),
                    passage=Passage(of="M", above=self.level),
                    seeds=max(self.seed_count // p, self.min_seeds),
                    odes=(),
                )

    def planned_estimates(self) -> Iterator[PlannedEstimate]:
        """Yield each width's slope, in units of 1/ω. The first of p students to leave has a time
        that varies less, by about √p."""
        for p in self.p:
            cases = [case for case in self.cases if case.model.p == p]
            yield slope_in_log_d(cases, [ESCAPE_SPREAD / math.sqrt(p)] * len(cases), _TOLERANCE / 2)

    def claims(self, results: Results) -> Iterator[Claim]:
        groups = group_by(results, lambda case: case.model.p)
        for p, group in groups.items():
            known = 1 / (2 * self._growth_rate(p))
            statement = f"At p = {p}, the median time to escape grows as ln(d)/(2ω)."
            name = f"escape_slope(p = {p})"
            note = never_crossed_note(group)
            yield judge(name, statement, _slope(group), group, known, _TOLERANCE * known, note=note)
        group = groups[self.p[0]]  # The least p, at which ω is furthest from 4.
        statement = f"At p = {self.p[0]}, it grows as ln(d)/8, as it does for the gradient flow."
        name = "control_gradient_flow"
        tolerance = _TOLERANCE / 8
        yield judge(name, statement, _slope(group), group, 1 / 8, tolerance, control=True)

    def charts(self, results: Results) -> Iterator[Chart]:
        series = []
        for colour, (p, group) in enumerate(group_by(results, lambda case: case.model.p).items()):
            d = [result.case.d for result in group]
            points = estimates(f"p = {p}", d, _median_times(group), group, colour)
            line = np.log(d) / (2 * self._growth_rate(p))
            line += np.mean(np.subtract(points.y, line))  # The law gives only the slope.
            series += [points, Series(f"p = {p}, law", d, line, "dotted", listed=False)]
        yield Chart(
            "phase_retrieval",
            f"The median time for an overlap to reach {self.level:g}, with {self.confidence} "
            "intervals. The dotted lines have the slope 1/(2ω) in ln d.",
            [Panel("dimension d", "time t to escape", series, log="x", key=[("dotted", "1/(2ω)")])],
        )


STUDY = PhaseRetrieval
