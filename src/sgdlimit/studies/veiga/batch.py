"""The kind `batch`, which tests how a mini-batch of b samples changes SGD's error.

A run's *error*, its largest distance from the ODE, has two terms. The *theorem's term* is the noise
of the steps, of size C·√(δt/b), where δt is the time of one step. *Euler's term*, of order δt, is
what even a step with no noise would miss the ODE by. At a fixed learning rate γ, δt goes as 1/d for
the dimension d, and does not fall with b.

The effective learning rate of p students is γ_eff = γ/(pb).

The cases have three roles: `by_batch` varies b at one d, `proportional` has b = d, and `coarse` has
long steps and huge batches, at which Euler's term takes over. An array of *resamples* has a
statistic of the runs first, and then its bootstrap resamples.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from sgdlimit.analysis import bootstrap, expected_errors, exponents
from sgdlimit.analysis.claims import Claim, judge
from sgdlimit.analysis.result import Result
from sgdlimit.figures.charts import Chart, Panel, estimates, fraction, from_theory, power_law
from sgdlimit.problem import starts
from sgdlimit.problem.keys import OPTIONS
from sgdlimit.problem.state import Array
from sgdlimit.runs.case import Case
from sgdlimit.studies.base import Results, Study, group_by, mean_errors, with_role
from sgdlimit.values.types import Count, Counts, NotNegative, Positive, Records, Seeds

_TOLERANCE = 0.05  # The tolerance of the exponent of d where b = d.


def _batches(results: Results) -> list[float]:
    return [result.case.model.batch for result in results]


def _dimensions(results: Results) -> list[float]:
    return [result.case.d for result in results]


def _theorems_term(result: Result) -> float:
    """Return the mean error that the theory predicts, C·√(δt/b), up to the result's last record."""
    return float(result.predicted("running_error_mean")[-1]) * math.sqrt(result.case.dt)


def _worst_ratio(results: Results) -> Array:
    """Return resamples of the mean error over the theorem's term, for the result at which that is
    furthest from 1."""
    ratios = [
        bootstrap.mean_error(result)
        / expected_errors.error_constant(result).value
        / math.sqrt(result.case.dt)
        for result in results
    ]
    return max(ratios, key=lambda ratio: abs(ratio[0] - 1))


def _crossover(result: Result) -> Array:
    """Return resamples of the b·δt at which the two terms are equal, from a result whose batch is
    so large that Euler's term is all of its error."""
    case = result.case
    # The terms' ratio goes as 1/√(b·δt), so it is 1 at ratio² times this case's b·δt.
    ratio = _theorems_term(result) / bootstrap.mean_error(result)
    return np.asarray(ratio**2 * case.model.batch * case.dt)


class Batch(Study):
    """Tests how the error depends on the number b of samples in a step.

    The error has two terms. The first is the steps' noise, which falls as 1/√(bd) at a fixed γ. The
    second, *Euler's term*, comes from the finite time δt of a step, and does not fall with b. It
    dominates once b·δt is large. The study sets the model's `batch` itself.
    """

    # If a model has any optional key that is not among these, a failed claim is inconclusive.
    options_of_its_laws = frozenset(OPTIONS) - {"schedule", "momentum"}

    p: Count = 4
    """Student units."""
    gamma: Positive = 1
    """The learning rate, at every batch."""
    noise: NotNegative = 0.01
    """The variance Δ of the labels' noise."""
    d: Counts = (32, 64, 128, 256)
    """Dimensions for the runs with b = d. The largest is also run with each of `batches`."""
    batches: Counts = (4, 16, 64, 256)
    """At least two batch sizes b."""
    coarse_d: Counts = (8, 16)
    """At least two dimensions at which δt is long, for Euler's term."""
    coarse_batches: Counts = (2**6, 2**9, 2**12, 2**15, 2**18)
    """The batch sizes at each of `coarse_d`. At the largest, Euler's term should be nearly all of
    the error."""
    coarse_seeds: Count = 32
    """Runs for each case at `coarse_d`."""
    records: Records = 33
    seeds: Seeds = 512
    keep: Count | None = 1  # The seeds whose Q and M are stored. No claim reads those.

    def _case(self, batch: int, d: int, role: str, **changes: Any) -> Case:
        model = self.model(self.p, self.gamma, self.noise, batch=batch)
        return self.case_for_model(
            model, d, predictions=("prediction",), labels={"role": role}, **changes
        )

    def make_cases(self) -> Iterator[Case]:
        if min(len(self.d), len(self.batches), len(self.coarse_d), self.coarse_seeds) < 2:
            raise ValueError("d, batches and coarse_d need two values, and coarse_seeds 2 or more")
        if self.batch != 1 or starts.is_random(self.parsed_start):
            raise ValueError("this study takes `batches` in place of batch, and no random start")
        for batch in self.batches:
            yield self._case(batch, self.d[-1], "by_batch")
        for d in self.d:
            yield self._case(d, d, "proportional")
        for d in self.coarse_d:
            for batch in self.coarse_batches:
                yield self._case(batch, d, "coarse", seeds=self.coarse_seeds)

    def _at_largest_batch(self, results: Results) -> list[Result]:
        """Return the `coarse` results at the largest batch, one for each d."""
        coarse = with_role(results, "coarse")
        return [result for result in coarse if result.case.model.batch == self.coarse_batches[-1]]

    def claims(self, results: Results) -> Iterator[Claim]:
        by_batch, proportional = with_role(results, "by_batch"), with_role(results, "proportional")
        batch_exponent = bootstrap.exponent(mean_errors(by_batch), _batches(by_batch))
        statement = "At fixed γ and d, the error falls as b^(−1/2)."
        yield judge(
            "exponent_batch", statement, batch_exponent, by_batch, expected=-0.5, tolerance=0.02
        )
        fit = exponents.fit_limit(
            [result.case for result in proportional],
            [result.error() for result in proportional],
            _TOLERANCE,
        )
        yield judge(
            "exponent_proportional",
            "At fixed γ and with b = d, the error falls as 1/d.",
            fit.resamples,
            proportional,
            expected=-1.0,
            tolerance=_TOLERANCE,
            fit=fit.method,
            note=fit.note,
        )
        fine = [*by_batch, *proportional]
        statement = "In each of those cases, the error is the one predicted with γ_eff = γ/(pb)."
        yield judge(
            "predicted_error", statement, _worst_ratio(fine), fine, expected=1.0, tolerance=0.1
        )

        largest = self._at_largest_batch(results)
        crossover = bootstrap.interval(_crossover(largest[-1]), [largest[-1].case])
        yield judge(
            "euler_exponent",
            f"At b = {self.coarse_batches[-1]}, the error falls as δt, and so as 1/d.",
            bootstrap.exponent(mean_errors(largest), _dimensions(largest)),
            largest,
            expected=-1.0,
            tolerance=0.15,
            note=f"Euler's term equals the theorem's at b·δt = {crossover}.",
        )
        yield judge(
            "control_no_batch",
            "At fixed γ and d, the error does not depend on b, as if γ_eff were γ/p.",
            batch_exponent,
            by_batch,
            expected=0.0,
            tolerance=0.02,
            control=True,
        )
        statement = "At the largest batch, the theorem's term is still all of the error."
        ratio = _worst_ratio(largest)
        yield judge(
            "control_no_euler", statement, ratio, largest, expected=1.0, tolerance=0.1, control=True
        )

    def charts(self, results: Results) -> Iterator[Chart]:
        by_batch, proportional = with_role(results, "by_batch"), with_role(results, "proportional")
        groups = [*group_by(with_role(results, "coarse"), lambda case: case.d).values(), by_batch]
        against_batch = []
        for colour, group in enumerate(groups):
            label = f"δt = {fraction(group[-1].case.dt)}"
            batches = _batches(group)
            predicted = [_theorems_term(result) for result in group]
            against_batch += [
                estimates(label, batches, mean_errors(group), group, colour),
                from_theory(label, batches, predicted, colour, "predicted"),
            ]
        points = estimates(
            "b = d", _dimensions(proportional), mean_errors(proportional), proportional
        )
        error = "error, max ‖Ω − Ω̄‖∞"
        yield Chart(
            "batch",
            f"The mean error at a fixed γ, with {self.confidence} intervals. Left: the theorem's "
            "term is dashed, and Euler's term would level the points off above it. Right: with b "
            "= d, the law is 1/d, which is dotted.",
            [
                Panel(
                    "batch b", error, against_batch, log="xy", key=[("dashed", "theorem's term")]
                ),
                Panel("dimension d", error, [points, power_law("slope −1", points, -1)], log="xy"),
            ],
        )


STUDY = Batch
