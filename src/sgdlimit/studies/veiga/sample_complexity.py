"""The kind `sample_complexity`, which counts the samples that SGD needs to reach a target risk.

At a small effective learning rate γ_eff, the samples grow as 1/γ_eff, while the *floor* at which
the risk ends falls as γ_eff. So a lower floor costs proportionally more samples, and each target
has a best learning rate γ. Both are compared with the ODE. A run that never reaches a target needs
infinitely many samples.

An array of *resamples* has a statistic of the runs first, and then its bootstrap resamples.
"""

from collections.abc import Iterator

import numpy as np

from sgdlimit.analysis import bootstrap, learning_curves
from sgdlimit.analysis.claims import Claim, judge, judge_against_odes
from sgdlimit.analysis.learning_curves import interpolated_passage_steps
from sgdlimit.analysis.result import Result
from sgdlimit.figures.charts import Chart, Panel, Series, estimates, from_theory, risk_panel
from sgdlimit.problem.state import Array
from sgdlimit.runs.case import Case
from sgdlimit.studies.base import Results, Study, gamma_eff, gamma_eff_label
from sgdlimit.values.types import Count, Positive, Positives, Records, Seeds

_MAX_SMALL_GAMMA_EFF = 1 / 8  # Up to this γ_eff, the ODE is close to the gradient flow.


def _run_samples(result: Result, target: float) -> Array:
    """Return the samples that each run takes to reach the target."""
    return interpolated_passage_steps(result.risk(), result.case.samples, target)


def _median_samples(result: Result, target: float) -> Array:
    """Return resamples of the median of the runs' samples, which is finite only if most runs reach
    the target."""
    return bootstrap.median(result.case, _run_samples(result, target))


def _ode_samples(result: Result, target: float) -> float:
    """Return the samples that the ODE takes to reach the target."""
    as_one_run = result.ode("risk")[None]
    return float(interpolated_passage_steps(as_one_run, result.case.samples, target)[0])


def _describe_best(results: Results, samples: Array) -> str:
    """Return text that names the γ with the fewest of these samples, of which each result has
    one."""
    if not np.isfinite(samples.min()):
        return "none: the target is not reached"
    best = results[int(samples.argmin())]
    return f"γ = {best.case.model.gamma:g}, with {samples.min():.4g} samples"


def _describe_failures(results: Results, target: float) -> str:
    """Return text that counts the runs at each γ that never reach the target."""
    counts = []
    for result in results:
        if count := int(np.isinf(_run_samples(result, target)).sum()):
            counts.append(f"{count} of {result.case.seeds} at γ = {result.case.model.gamma:g}")
    return ", ".join(counts) or "none"


class SampleComplexity(Study):
    """Measures how many samples SGD needs to reach each target risk.

    It also measures the trade-off between that number and the risk at which learning ends.
    """

    has_laws_of_the_ode = True  # So a failed claim is inconclusive if the ODE itself fails it too.

    p: Count = 2
    """Student units."""
    d: Count = 256
    """The input dimension."""
    noise: Positive = 0.01
    """The variance Δ of the labels' noise."""
    gamma_eff: Positives = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 2)
    """Effective learning rates, at least two of them 1/8 or less."""
    targets: Positives = (3e-4, 1.5e-3, 1e-2)
    """Risks to reach. The trade-off is measured at the highest."""
    horizon: Positive = 500
    records: Records = 1001
    seeds: Seeds = 48
    keep: Count | None = 1  # The seeds whose Q and M are stored. No claim reads those.

    def make_cases(self) -> Iterator[Case]:
        if sum(g <= _MAX_SMALL_GAMMA_EFF for g in self.gamma_eff) < 2:
            raise ValueError("gamma_eff needs two values of 1/8 or less, to fit an exponent")
        return (
            self.case(self.p, self.gamma_for(g, self.p), self.noise, self.d) for g in self.gamma_eff
        )

    def claims(self, results: Results) -> Iterator[Claim]:
        small = [result for result in results if gamma_eff(result.case) <= _MAX_SMALL_GAMMA_EFF]
        g = [gamma_eff(result.case) for result in small]
        highest_target = max(self.targets)
        samples_exponent = bootstrap.exponent(
            [_median_samples(result, highest_target) for result in small], g
        )
        ode_exponent = bootstrap.deterministic_exponent(
            [_ode_samples(result, highest_target) for result in small], g
        )
        statement = (
            f"For γ_eff ≤ 1/8, the samples to reach a risk of {highest_target:g} grow as 1/γ."
        )
        yield judge(
            "samples_exponent", statement, samples_exponent, small, expected=-1.0, tolerance=0.1
        )
        yield judge_against_odes("samples_exponent", samples_exponent, small, ode_exponent)

        floors = [learning_curves.floor(result) for result in small]
        exponent_in_floor = samples_exponent / bootstrap.exponent(floors, g)
        ode_exponent_in_floor = ode_exponent / learning_curves.ode_floor_exponent(small, g)
        if_stationary = learning_curves.if_stationary(learning_curves.stationarity(small))
        yield judge(
            "trade_off",
            "Halving the floor takes twice the samples: their exponent in the floor is −1.",
            exponent_in_floor,
            small,
            expected=-1.0,
            tolerance=0.15,
            **if_stationary,
        )
        yield judge_against_odes(
            "trade_off", exponent_in_floor, small, ode_exponent_in_floor, **if_stationary
        )
        yield judge(
            "control_variance_pace",
            "The samples grow as 1/γ², as they would if the variance set the pace.",
            samples_exponent,
            small,
            expected=-2.0,
            tolerance=0.1,
            control=True,
        )
        for target in self.targets:
            medians = np.array([_median_samples(result, target) for result in results])
            ode = np.array([_ode_samples(result, target) for result in results])
            yield judge(
                f"best_gamma({target:g})",
                f"To reach a risk of {target:g}, the best γ needs as many samples as the ODE's "
                "best does: their ratio is 1.",
                medians.min(axis=0) / ode.min(),
                results,
                expected=1.0,
                tolerance=0.1,
                note=f"SGD's best is {_describe_best(results, medians[:, 0])}; the ODE's is "
                f"{_describe_best(results, ode)}. "
                f"Runs that never got there: {_describe_failures(results, target)}.",
            )

    def why_inconclusive(self, claim: Claim, results: Results, ode_value: float) -> str:
        if claim.name.startswith("best_gamma") and claim.measured.value < 1:
            return "noise takes runs to a target near their floor early; raise it, or raise d"
        return super().why_inconclusive(claim, results, ode_value)

    def charts(self, results: Results) -> Iterator[Chart]:
        ends = [
            min(result.case.samples[1] for result in results),
            max(result.case.samples[-1] for result in results),
        ]
        targets = [Series("targets", ends, [target] * 2, "dotted") for target in self.targets]
        yield Chart(
            "risk",
            "The risk against samples: SGD's mean with the middle 68% of runs, and the ODE "
            "dashed. The dotted lines are the targets.",
            [risk_panel(results, gamma_eff_label, x="samples", log="xy", besides=targets)],
        )
        g = [gamma_eff(result.case) for result in results]
        floors = [result.window_mean().mean() for result in results]
        samples_series, failure_series, trade_off_series = [], [], []
        for colour, target in enumerate(self.targets):
            label = f"target {target:g}"
            medians = [_median_samples(result, target) for result in results]
            ode = [_ode_samples(result, target) for result in results]
            samples_series.append(estimates(label, g, medians, results, colour))
            samples_series.append(from_theory(label, g, ode, colour))
            failed_shares = [np.isinf(_run_samples(result, target)).mean() for result in results]
            failure_series.append(Series(label, g, failed_shares, "joined", colour))
            trade_off_series.append(estimates(label, floors, medians, results, colour, "joined"))
        yield Chart(
            "samples",
            f"The median samples to reach each target, with {self.confidence} intervals; the "
            "lowest point of a series is its best γ. A point is missing where half of the runs "
            "never arrive, which the second panel counts. The third sets the samples against the "
            "floor.",
            [
                Panel(
                    "γ_eff",
                    "samples to the target",
                    samples_series,
                    log="xy",
                    key=[("dashed", "ODE")],
                ),
                Panel("γ_eff", "share of runs that never arrive", failure_series, log="x"),
                Panel("risk floor", "samples to the target", trade_off_series, log="xy"),
            ],
        )


STUDY = SampleComplexity
