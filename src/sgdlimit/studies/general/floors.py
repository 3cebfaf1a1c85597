"""The kind `floors`, a sweep that reads each case's risk floor, as Veiga et al. do in their
experiments.

With noisy labels of variance Δ, the risk stops falling at a *floor*, which is measured as its mean
over the last quarter of a run. It is proportional to Δ and to the effective learning rate γ_eff. So
if γ_eff·Δ falls as a power of the dimension d, the floor falls as that same power. A floor is
judged only once the risk is shown to have stopped moving.

A *case* is one combination of the config's listed values. A *control* is a claim that is false on
purpose, and shows that the runs can refute one.
"""

import math
from collections.abc import Iterator

from sgdlimit.analysis import bootstrap, learning_curves
from sgdlimit.analysis.claims import Claim, judge
from sgdlimit.analysis.result import Result
from sgdlimit.figures.charts import Chart, Panel, estimates, from_theory, log_y_if_positive
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.model import Model
from sgdlimit.studies.base import Results, group_by
from sgdlimit.studies.general.sweep import Sweep
from sgdlimit.values.types import NotNegative, Positive

_TOLERANCE = 0.03  # How far a floor may be from what is expected, as a share of that.


def _has_noisy_labels(model: Model) -> bool:
    """Return whether Δ > 0, or the model's equations use the labels' standard normal `zeta`
    without `noise`, and so give it a size of their own."""
    reads = graph_of(model).step.reads
    return model.noise > 0 or ("zeta" in reads and "noise" not in reads)


def _noise_then_d(result: Result) -> tuple[bool, float, int]:
    model = result.case.model
    return _has_noisy_labels(model), model.noise, result.case.d


class Floors(Sweep):
    """A sweep that also measures each case's *floor*, the risk at which learning ends.

    If d varies and the labels are noisy, it claims that the floor scales with d as γ_eff·Δ does.
    """

    min_seeds = 2
    has_laws_of_the_ode = True  # So a failed claim is inconclusive if the ODE itself fails it too.

    horizon: Positive = 1000
    expected: dict[NotNegative, Positive] = {}  # noqa: RUF012
    """The floor to expect for each value of `noise`. It is tested to within 3%."""

    def _groups_along_d(self, results: Results) -> dict[str, list[Result]]:
        """Return each group of two or more noisy results that differ only in d, by its title."""
        noisy = (result for result in results if _has_noisy_labels(result.case.model))
        groups = group_by(noisy, lambda case: self.label_without(case, "d"))
        return {title: group for title, group in groups.items() if len(group) > 1}

    def _expected_floor_claims(self, results: Results) -> Iterator[Claim]:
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

    def _exponent_claims(self, results: Results) -> Iterator[Claim]:
        for title, group in self._groups_along_d(results).items():
            if any(learning_curves.ode_floor(result) < 0 for result in group):
                continue  # Such a risk is counted from some other level, and follows no power.
            d = [result.case.d for result in group]
            models = (result.case.model for result in group)
            # Where Δ is 0, the equations give the labels' noise a size of their own.
            scales = [model.gamma_eff * (model.noise or 1) for model in models]
            exponent = bootstrap.deterministic_exponent(scales, d)
            yield judge(
                f"floor_exponent({title})",
                f"At {title}, the floor changes with d as γ_eff·Δ does.",
                bootstrap.exponent([learning_curves.floor(result) for result in group], d),
                group,
                expected=round(exponent, 6) + 0.0,  # Adding 0.0 turns -0.0 into 0.0.
                tolerance=0.05,
                note="The ODE's risk over the same times has the exponent "
                f"{learning_curves.ode_floor_exponent(group, d):.3f}.",
                **learning_curves.if_stationary(learning_curves.stationarity(group)),
            )

    def claims(self, results: Results) -> Iterator[Claim]:
        """Yield any claims on floors, with a control at the noisiest and largest case."""
        claims = [*self._expected_floor_claims(results), *self._exponent_claims(results)]
        yield from claims
        if claims:
            result = max(results, key=_noise_then_d)
            yield judge(
                "control_halved",
                f"At {result.case}, the floor is half of the ODE's.",
                learning_curves.floor(result) / learning_curves.ode_floor(result),
                [result],
                expected=0.5,
                tolerance=0.5 * _TOLERANCE,
                control=True,
            )

    def why_inconclusive(self, claim: Claim, results: Results, ode_value: float) -> str:
        """Return why a failed claim is no evidence against the theory, or "". That the ODE fails it
        too does not excuse a floor that the user expected, so its value is passed on as unknown."""
        is_users_floor = claim.name.startswith("floor(")
        return super().why_inconclusive(claim, results, math.nan if is_users_floor else ode_value)

    def charts(self, results: Results) -> Iterator[Chart]:
        yield from super().charts(results)
        series = []
        for colour, (title, group) in enumerate(self._groups_along_d(results).items()):
            d = [result.case.d for result in group]
            ode = [learning_curves.ode_floor(result) for result in group]
            floors = [learning_curves.floor(result) for result in group]
            series.append(estimates(title, d, floors, group, colour))
            series.append(from_theory(title, d, ode, colour))
        if series:
            log = "x" + log_y_if_positive(series)
            yield Chart(
                "floor",
                f"The mean risk over the last quarter of the runs, with {self.confidence} "
                "intervals, against d. The ODE's is dashed.",
                [Panel("dimension d", "risk floor", series, log=log, key=[("dashed", "ODE")])],
            )


STUDY = Floors
