"""A sweep that reads the risk floor of each case, as the paper's experiments do."""

import math
from collections.abc import Iterator

from sgdlimit.analysis import bootstrap, learning_curves
from sgdlimit.analysis.claims import Claim, judge
from sgdlimit.analysis.result import Result
from sgdlimit.figures.charts import Chart, Panel, estimates, from_theory
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.model import Model
from sgdlimit.studies.base import Results, group_by
from sgdlimit.studies.general.sweep import Sweep
from sgdlimit.values.types import NotNegative, Positive

_TOLERANCE = 0.03


def _has_noisy_labels(model: Model) -> bool:
    """Return whether Δ > 0, or the step reads the labels' noise ζ with a size of its own."""
    reads = graph_of(model).step_reads
    return model.noise > 0 or ("zeta" in reads and "noise" not in reads)


class Floors(Sweep):
    """A sweep that also reads each case's floor. Where d varies and Δ > 0, it claims that the floor
    has the same exponent in d as γ_eff has."""

    min_seeds = 2
    has_laws_of_the_ode = True

    horizon: Positive = 1000
    expected: dict[NotNegative, Positive] = {}  # noqa: RUF012
    """Floors to compare with, within 3%, by the value of `noise`."""

    def _series(self, results: Results) -> dict[str, list[Result]]:
        noisy = (result for result in results if _has_noisy_labels(result.case.model))
        groups = group_by(noisy, lambda case: self.words_without(case, "d"))
        return {title: group for title, group in groups.items() if len(group) > 1}

    def _expected_floors(self, results: Results) -> Iterator[Claim]:
        for result in results:
            if expected := self.expected.get(result.case.model.noise):
                yield judge(
                    f"floor({result.case})",
                    f"The floor at {result.case} is {expected:g}.",
                    learning_curves.floor(result),
                    [result],
                    expected,
                    _TOLERANCE * expected,
                    note=f"The ODE gives {learning_curves.ode_floor(result):.4g}.",
                    **learning_curves.if_stationary(learning_curves.stationarity([result])),
                )

    def _exponents(self, results: Results) -> Iterator[Claim]:
        for title, group in self._series(results).items():
            d = [result.case.d for result in group]
            of_g = bootstrap.deterministic_exponent(
                [result.case.model.gamma_eff for result in group], d
            )
            yield judge(
                f"floor_exponent({title})",
                f"At {title}, the floor changes with d as γ_eff does.",
                bootstrap.exponent([learning_curves.floor(result) for result in group], d),
                group,
                round(of_g, 6) + 0.0,
                0.05,
                note="The ODE's risk over the same times has the exponent "
                f"{learning_curves.ode_floor_exponent(group, d):.3f}.",
                **learning_curves.if_stationary(learning_curves.stationarity(group)),
            )

    def claims(self, results: Results) -> Iterator[Claim]:
        claims = [*self._expected_floors(results), *self._exponents(results)]
        yield from claims
        if claims:
            result = max(results, key=lambda each: (each.case.model.noise, each.case.d))
            yield judge(
                "control_halved",
                f"At {result.case}, the floor is half of the ODE's.",
                learning_curves.floor(result) / learning_curves.ode_floor(result),
                [result],
                0.5,
                0.5 * _TOLERANCE,
                control=True,
            )

    def why_inconclusive(self, claim: Claim, results: Results, ode_value: float) -> str:
        """A floor that the user expects is no law. If the ODE does not have it, it is wrong."""
        return super().why_inconclusive(
            claim, results, math.nan if "floor(" in claim.name else ode_value
        )

    def charts(self, results: Results) -> Iterator[Chart]:
        yield from super().charts(results)
        series = []
        for colour, (title, group) in enumerate(self._series(results).items()):
            d = [result.case.d for result in group]
            ode = [learning_curves.ode_floor(result) for result in group]
            series.append(
                estimates(title, d, [learning_curves.floor(r) for r in group], group, colour)
            )
            series.append(from_theory(title, d, ode, colour))
        if series:
            yield Chart(
                "floor",
                f"The mean risk over the last quarter of the runs, with {self.confidence} "
                "intervals, against d. The ODE's is dashed.",
                [Panel("dimension d", "risk floor", series, "xy", key=[("dashed", "ODE")])],
            )


STUDY = Floors
