"""The kind `graded`: the plateaus of Saad and Solla's soft committee machine (Phys. Rev. E 52,
4225).

This file uses their units. K students learn from K teachers at the learning rate η, α is the number
of samples over the dimension, and the generalisation error ε_g is half of our risk. From small
weights the students stay alike for long, on a *plateau* of ε_g, before each specialises to one
teacher.

A case's role is `graded` or `isotropic`, after its teachers, or `slow` for isotropic teachers at a
smaller η. An array of *resamples* has a statistic of the runs first, and then its bootstrap
resamples.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from sgdlimit.analysis import bootstrap
from sgdlimit.analysis.claims import Claim, judge
from sgdlimit.analysis.result import Result
from sgdlimit.figures.charts import SGD_AND_ODE, Chart, Panel, Series, risk_curves
from sgdlimit.problem.keys import time_of_alpha
from sgdlimit.problem.model import changed_options
from sgdlimit.problem.starts import Start
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.problem.state import Array
from sgdlimit.runs.case import Case
from sgdlimit.studies.base import Results, Study, with_role
from sgdlimit.studies.settings import with_defaults
from sgdlimit.values.types import Count, Positive, Positives, Records, Seeds

# The `slow` case divides η by this, since a plateau is above its limit by about the share 0.7·η.
_SLOWDOWN = 10
_TOLERANCE = 0.02  # How far a plateau may be from its expected height, as a share of that.


def _halved(series: Series) -> Series:
    """Return a curve of the risk as one of ε_g."""
    halved = replace(series, y=np.divide(series.y, 2))
    if series.low is None or series.high is None:
        return halved
    return replace(halved, low=np.divide(series.low, 2), high=np.divide(series.high, 2))


class Graded(Study):
    """Tests Saad and Solla's plateaus, for teachers of equal and of unequal lengths.

    K erf students learn from K teachers, with outputs that are sums, from small random weights. The
    *graded* teachers have the squared lengths 1, 2, …, K, and the *isotropic* ones all have the
    length 1. Each run waits on a symmetric plateau, which is a fixed point of the ODE, and goes on
    to α = 12,000. The height of the isotropic plateau is known only as η → 0, so it is also
    measured at a tenth of η.
    """

    eta: Positive = 0.03
    """Saad and Solla's learning rate η, which is γ with the readout `sum`."""
    d: Count = 2000
    """The input dimension, which is their N."""
    scale: Positive = 1e-3
    """The standard deviation of the first weights."""
    plateau_alpha: Positives = (300, 600)
    """The first and the last α at which the plateau is read."""
    k: Count = 3  # This is their K.
    records: Records = 241
    seeds: Seeds = 16

    @classmethod
    def with_dependent_defaults(cls, given: dict[str, object]) -> dict[str, object]:
        horizon = {} if "horizon" in given else {"horizon_alpha": 12_000}
        return with_defaults(given, {"readout": "sum"} | horizon)

    @property
    def _graded_teachers(self) -> Array:
        """The overlaps P of orthogonal teachers with the squared lengths 1, 2, …, K."""
        return np.diag(np.arange(1.0, self.k + 1))

    def make_cases(self) -> Iterator[Case]:
        model = self.model(self.k, self.eta, noise=0)
        if self.activation != "erf" or changed_options(model) != {"readout": "sum"} or self.k < 2:
            raise ValueError("this study needs erf, k ≥ 2, the readout sum, and no other variant")
        if self.start != {"name": "fixed"}:
            raise ValueError("this study makes its own starts; leave start out, and see scale")
        for role, P in ("graded", self._graded_teachers), ("isotropic", None):
            start = Start("random", P=P, scale=self.scale)
            case = self.case_for_model(model, self.d, start=start, labels={"role": role})
            if not self._on_the_plateau(case).any():
                raise ValueError(
                    "plateau_alpha needs a record between its least and largest values"
                )
            yield case
        yield self.case_for_model(
            self.model(self.k, self.eta / _SLOWDOWN, noise=0),
            self.d,
            horizon=self.plateau_alpha[-1] * time_of_alpha(model),
            start=case.start,  # This is the isotropic one.
            odes=(),
            labels={"role": "slow"},
        )

    def _on_the_plateau(self, case: Case) -> Array:
        """Return, for each record, whether it lies within `plateau_alpha`. The `slow` case is read
        at the same times t as the others."""
        alpha = case.time / time_of_alpha(self.model(self.k, self.eta, noise=0))
        return np.asarray((alpha >= self.plateau_alpha[0]) & (alpha <= self.plateau_alpha[-1]))

    def _height(self, result: Result) -> Array:
        """Return resamples of the mean of ε_g on the plateau."""
        risk = result.risk()[:, self._on_the_plateau(result.case)]
        return bootstrap.mean(result.case, risk.mean(axis=1) / 2)

    @property
    def _isotropic_height(self) -> float:
        """Saad and Solla's ε_g on the plateau of isotropic teachers, as η → 0."""
        return self.k / math.pi * (math.pi / 6 - self.k * math.asin(1 / (2 * self.k)))

    @cached_property
    def _graded_height(self) -> float:
        """The ε_g of the fixed point that the ODE reaches from 0, with graded teachers."""
        from sgdlimit.theory.means.risk import risk
        from sgdlimit.theory.stability import fixed_points

        model = self.cases[0].model
        zeros = np.zeros((self.k, self.k))
        start = Overlaps(zeros, zeros, self._graded_teachers)
        if (saddle := fixed_points.reached_from(model, start)) is None:
            raise ValueError("the ODE comes to no plateau with these settings")
        return float(risk(model, self._graded_teachers, saddle.blocks).value) / 2

    def _height_claim(
        self, name: str, statement: str, result: Result, expected: float, **options: Any
    ) -> Claim:
        """Return the claim that the result's plateau has the expected height."""
        tolerance = _TOLERANCE * expected
        height = self._height(result)
        return judge(name, statement, height, [result], expected, tolerance, **options)

    def claims(self, results: Results) -> Iterator[Claim]:
        (graded,) = with_role(results, "graded")
        (isotropic,) = with_role(results, "isotropic")
        (slow,) = with_role(results, "slow")
        known = self._isotropic_height
        at_eta = bootstrap.interval(self._height(isotropic), [isotropic.case])
        yield self._height_claim(
            "plateau_isotropic",
            "As η → 0, isotropic teachers have their plateau at ε_g = (K/π)(π/6 − K asin(1/2K)).",
            slow,
            known,
            note=f"That is at η = {slow.case.model.gamma:g}. At η = {self.eta:g} it is {at_eta}.",
        )
        statement = "With graded teachers, it is at the ODE's symmetric fixed point."
        yield self._height_claim("plateau_graded", statement, graded, self._graded_height)
        end = bootstrap.mean(graded.case, graded.risk()[:, -1] / 2)
        yield judge(
            "specialises",
            "Then ε_g ends under a tenth of that plateau, as it does if the students specialise.",
            end / self._height(graded),
            [graded],
            expected=0.1,
            tolerance=0.0,
            bound="upper",
        )
        statement = "Graded teachers have the plateau of isotropic ones."
        yield self._height_claim("control_ungraded", statement, graded, known, control=True)

    def charts(self, results: Results) -> Iterator[Chart]:
        errors: list[Series] = []
        for colour, result in enumerate(with_role(results, "graded", "isotropic")):
            role = str(result.case.labels["role"])
            alpha = result.case.alpha
            errors += map(_halved, risk_curves(role, result, colour, alpha))
            height = self._graded_height if role == "graded" else self._isotropic_height
            errors.append(Series(f"{role} plateau", alpha[[0, -1]], [height] * 2, "dotted", colour))
        (graded,) = with_role(results, "graded")
        alpha = graded.case.alpha
        lengths = [
            Series(f"student {j + 1}", alpha, graded.kept("Q", j, j)[0], colour=j)
            for j in range(self.k)
        ]
        yield Chart(
            "graded",
            "Left: the generalisation error ε_g = R/2, with the middle 68% of runs and the mean of "
            "their ODEs. Right: the students' squared lengths, in the first run with graded "
            "teachers.",
            [
                Panel("α", "generalisation error", errors, log="y", key=SGD_AND_ODE),
                Panel("α", "squared length Q[j,j]", lengths),
            ],
        )


STUDY = Graded
