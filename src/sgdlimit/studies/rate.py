"""The theorem's rate: error ∝ √δt, with δt = max(γ_eff, γ_eff²)/d."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from sgdlimit.analysis import bootstrap, predictions
from sgdlimit.analysis.claims import SHARP, Claim, judge
from sgdlimit.analysis.result import Result
from sgdlimit.figures.charts import (
    MEASURED_AND_PREDICTED,
    Chart,
    Panel,
    Series,
    constant_curves,
    estimates,
    fraction,
    power_law,
)
from sgdlimit.problem.state import Array
from sgdlimit.runs.case import Case
from sgdlimit.studies._base import Results, gamma_eff, grouped, is_quick_to_predict
from sgdlimit.studies._grid import Grid
from sgdlimit.values.kinds import Positive, RatesOrZero, Seeds, Whole

_CONTROLS = {"no_variance": "without its variance term", "doubled": "with γ doubled"}


class _Family(NamedTuple):
    """Cases that differ only in d share the theorem's constant."""

    gamma_eff: float
    p: int
    noise: float | str
    others: tuple[str, ...]  # The values of any other swept keys, as text.

    @property
    def title(self) -> str:
        noise = self.noise if isinstance(self.noise, str) else f"{self.noise:g}"
        return ", ".join([f"p = {self.p}", f"Δ = {noise}", *self.others])


def _errors(results: Results, ode: str = "full", blocks: str = "QM") -> list[Array]:
    return [bootstrap.mean_error(result, ode, blocks) for result in results]


class Rate(Grid):
    """Fits the exponents of d and of γ_eff in the error, and runs two controls that must fail.

    By default `gamma_eff` goes from 1/256 to 256 and `dt` from 2^-16 to 2^-8, by factors of 4.
    A `dt` that would need d < p+k is left out. A claim on γ_eff needs two values on its side of 1.
    """

    noise: RatesOrZero = (0.01,)
    seeds: Seeds = 256
    keep: Whole | None = 8
    small: Positive = 1 / 16
    """γ_eff up to this counts as far below 1."""
    large: Positive = 16
    """γ_eff from this on counts as far above 1."""

    @classmethod
    def completed(cls, given: dict[str, Any]) -> dict[str, Any]:
        if given.get("gamma") is None and given.get("gamma_eff") is None:
            given["gamma_eff"] = [4.0**i for i in range(-4, 5)]
        if given.get("d") is None and given.get("dt") is None:
            given["dt"] = [4.0**-i for i in range(4, 9)]
        return given

    def _family(self, case: Case) -> _Family:
        noise = case.labels.get("noise_rule", case.model.noise)
        others = tuple(self.other_words(case).values())
        return _Family(gamma_eff(case), case.model.p, noise, others)

    def _exponent_of_d(self, results: Results, ode: str = "full", blocks: str = "QM") -> Array:
        d = [result.case.d for result in results]
        groups = [self._family(result.case) for result in results]
        return bootstrap.exponent(_errors(results, ode, blocks), d, groups=groups)

    def _exponent_of_gamma(
        self, name: str, words: str, side: Results, expected: float, tolerance: float
    ) -> Iterator[Claim]:
        """The limit's exponent, and then the one that is predicted at these very γ_eff."""
        g = [gamma_eff(result.case) for result in side]
        if len(set(g)) < 2:
            return
        d = [result.case.d for result in side]
        families = [self._family(result.case) for result in side]
        groups = [family._replace(gamma_eff=0) for family in families]
        fit = bootstrap.exponent(_errors(side), g, d, groups=groups)
        yield judge(name, f"At fixed d and for γ_eff {words}.", fit, side, expected, tolerance)

        predicting = {self._family(each.case): each for each in side if each.case.predictions}
        if predicting.keys() == set(families):
            sources = [predicting[family] for family in families]
            dt = [result.case.dt for result in side]
            value, numerical = predictions.exponent(sources, dt, g, d, groups=groups)
            statement = "That exponent is the one predicted at these γ_eff, where C still changes."
            yield judge(f"{name}_predicted", statement, fit, side, value, SHARP, numerical)

    def make_cases(self) -> Iterator[Case]:
        by_d = self.values_of("d") != [None]
        cases = [self.case_at(x) for x in self.points() if by_d or x.d >= x.model.p + x.model.k]
        sizes: dict[_Family, set[int]] = {}
        for case in cases:
            sizes.setdefault(self._family(case), set()).add(case.d)
        fitted = [family.gamma_eff for family, d in sizes.items() if len(d) > 1]
        if not fitted:
            needed = "d must give at least two values of d"
            if not by_d:
                needed = "dt must give at least two values of d (each at least p+k)"
            raise ValueError(f"the grid is too thin to fit a rate: {needed} at one p and gamma_eff")
        nearest = min(fitted, key=lambda g: abs(math.log(g)))
        for case in cases:
            if case.dt > self.horizon_of(case.model):
                raise ValueError(
                    f"at {case} one step takes δt = {case.dt:g}, which is past the horizon; "
                    "raise d, or give dt in its place"
                )
            if case.model.gamma == 0:
                raise ValueError("gamma = 0 freezes Q and M, so they have no error to fit")
            odes = ("full", *_CONTROLS) if gamma_eff(case) == nearest else ("full",)
            is_finest = case.d == max(sizes[self._family(case)])
            predictions = ("prediction",) if is_finest and is_quick_to_predict(case) else ()
            yield replace(case, odes=odes, predictions=predictions)

    def claims(self, results: Results) -> Iterator[Claim]:
        for name, symbol, blocks in (
            ("exponent_d", "Ω", "QM"),
            ("exponent_d_Q", "Q", "Q"),
            ("exponent_d_M", "M", "M"),
        ):
            yield judge(
                name,
                f"At fixed p and γ_eff, the error in {symbol} falls as d^(−1/2).",
                self._exponent_of_d(results, blocks=blocks),
                results,
                -0.5,
                0.02,
            )
        small = [r for r in results if gamma_eff(r.case) <= self.small]
        large = [r for r in results if gamma_eff(r.case) >= self.large]
        words = f"≤ {fraction(self.small)}, the error grows as √γ_eff"
        yield from self._exponent_of_gamma("exponent_gamma_small", words, small, 0.5, 0.03)
        words = f"≥ {fraction(self.large)}, the error grows as γ_eff"
        yield from self._exponent_of_gamma("exponent_gamma_large", words, large, 1.0, 0.05)
        if controlled := [r for r in results if len(r.case.odes) > 1]:
            for ode, words in _CONTROLS.items():
                yield judge(
                    f"control_{ode}",
                    f"At γ_eff = {fraction(gamma_eff(controlled[0].case))}, the distance from the "
                    f"ODE {words} falls as d^(−1/2).",
                    self._exponent_of_d(controlled, ode),
                    controlled,
                    -0.5,
                    0.02,
                    control=True,
                )

    def charts(self, results: Results) -> Iterator[Chart]:
        by_d, collapse, constant, controls = [], [], [], []
        families = grouped(results, lambda case: self._family(case).title)
        for title, family in families.items():
            groups = grouped(family, gamma_eff)
            by_d.append(_against_d(title, groups))
            collapse += _collapse(title, groups)
            constant.append(_constant(title, groups))
            if controlled := [r for r in family if len(r.case.odes) > 1]:
                controls.append(_controls(title, controlled))
        yield Chart(
            "error_vs_d",
            "The mean error against d, with 95% intervals mostly smaller than the markers. "
            "The theorem holds where the points follow the dotted lines, whose slope is −1/2.",
            by_d,
        )
        yield Chart(
            "collapse",
            "The error over √δt. Left: it does not depend on δt, so each line is flat. Right: the "
            "same points against γ_eff, with any prediction dashed. They level off on each side of "
            "1, which is what gives the exponents 1/2 and 1, at two different heights.",
            collapse,
        )
        yield Chart(
            "constant",
            "The measured C(t): the mean distance from the ODE at time t over √δt, at the smallest "
            "δt of each γ_eff, with its 95% interval. Dashed lines are the theory's prediction.",
            constant,
        )
        if controls:
            yield Chart(
                "controls",
                "The same runs against the right ODE and two wrong ones. Only the distance from "
                "the right one keeps falling, so the test can fail.",
                controls,
            )


_Groups = Mapping[float, list[Result]]


def _against_d(title: str, groups: _Groups) -> Panel:
    series = []
    for colour, (g, group) in enumerate(groups.items()):
        d = [result.case.d for result in group]
        points = estimates(f"γ_eff = {fraction(g)}", d, _errors(group), group, colour)
        series += [points, power_law(f"{points.label}, slope −1/2", points, -0.5, listed=False)]
    return Panel(
        "dimension d", "error, max ‖Ω − Ω̄‖∞", series, "xy", title, [("dotted", "slope −1/2")]
    )


def _collapse(title: str, groups: _Groups) -> list[Panel]:
    by_dt, by_g = [], []
    for colour, (g, group) in enumerate(groups.items()):
        dt = [result.case.dt for result in group]
        label = f"γ_eff = {fraction(g)}"
        scaled = [error / math.sqrt(step) for error, step in zip(_errors(group), dt, strict=True)]
        by_dt.append(estimates(label, dt, scaled, group, colour, "joined"))
        by_g.append(estimates(label, [g] * len(group), scaled, group, colour))
    predicted = {
        g: predictions.constant(result).value
        for g, group in sorted(groups.items())
        for result in group
        if result.case.predictions
    }
    if predicted:
        by_g.append(Series("predicted", list(predicted), list(predicted.values()), "dashed"))
    return [
        Panel("step δt", "error / √δt", by_dt, "x", title),
        Panel("γ_eff", "error / √δt", by_g, "x", title),
    ]


def _constant(title: str, groups: _Groups) -> Panel:
    finest = [min(group, key=lambda result: result.case.dt) for group in groups.values()]
    series = [
        curve
        for colour, result in enumerate(finest)
        for curve in constant_curves(f"γ_eff = {fraction(gamma_eff(result.case))}", result, colour)
    ]
    key = MEASURED_AND_PREDICTED if any(result.case.predictions for result in finest) else ()
    return Panel("time t", "C(t) = mean ‖Ω − Ω̄‖∞ / √δt", series, title=title, key=key)


def _controls(title: str, group: Results) -> Panel:
    d = [result.case.d for result in group]
    series = [
        estimates(f"ODE {words}".strip(), d, _errors(group, ode), group, colour, "joined")
        for colour, (ode, words) in enumerate(({"full": ""} | _CONTROLS).items())
    ]
    title = f"{title}, γ_eff = {fraction(gamma_eff(group[0].case))}"
    return Panel("dimension d", "largest distance from the ODE", series, "xy", title)


STUDY = Rate
