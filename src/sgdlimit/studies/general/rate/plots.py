"""The figures of a `rate` study.

A run's error is its largest distance ‖Ω − Ω̄‖∞ from the ODE, where Ω are its overlaps and Ω̄ the
ODE's. The theorem says that this is about C·√δt, with δt = max(γ_eff, γ_eff²)/d the time of one
step. Each panel shows results that differ only in the dimension d and the effective learning rate
γ_eff. A *variable* is a further part of the state, such as a bias. A *control* is an ODE that is
wrong on purpose, and is solved at only one γ_eff. The right ODE is named "full".
"""

import math
from collections.abc import Iterator, Mapping

from sgdlimit.analysis import expected_errors
from sgdlimit.analysis.result import Result
from sgdlimit.figures.charts import (
    Chart,
    Panel,
    Series,
    Style,
    capped_chart,
    constant_curves,
    constant_key,
    estimates,
    fraction,
    power_law,
)
from sgdlimit.figures.typesetting import Verbatim
from sgdlimit.studies.base import Results, gamma_eff, gamma_eff_label, group_by, mean_errors
from sgdlimit.studies.general.rate.exponent_of_d import fault_of

_ByGammaEff = Mapping[float, list[Result]]


def _variable_panel(title: str, name: str, groups: _ByGammaEff) -> Panel:
    """Plot a variable's error against d, beside its distance from the ODE that holds it fixed."""
    series = []
    for colour, (g, group) in enumerate(groups.items()):
        d = [result.case.d for result in group]
        label = f"γ_eff = {fraction(g)}"
        points = estimates(label, d, mean_errors(group, blocks=[name]), group, colour, "joined")
        series += [points, power_law(f"{label}, slope −1/2", points, -0.5, listed=False)]
        if "fixed_variables" in group[0].case.odes:
            distances = [result.error("fixed_variables", [name]).mean() for result in group]
            series.append(Series(f"{label}, control", d, distances, "dashed", colour, listed=False))
    key: list[tuple[Style, str]] = [("dotted", "slope −1/2"), ("dashed", "control")]
    return Panel(
        "dimension d", Verbatim(f"error in {name}"), series, log="xy", title=title, key=key
    )


def _error_panel(title: str, groups: _ByGammaEff) -> Panel:
    """Plot the mean error against d, with lines of the theorem's slope."""
    series = []
    for colour, (g, group) in enumerate(groups.items()):
        d = [result.case.d for result in group]
        points = estimates(f"γ_eff = {fraction(g)}", d, mean_errors(group), group, colour)
        series += [points, power_law(f"{points.label}, slope −1/2", points, -0.5, listed=False)]
    key: list[tuple[Style, str]] = [("dotted", "slope −1/2")]
    return Panel("dimension d", "error, max ‖Ω − Ω̄‖∞", series, log="xy", title=title, key=key)


def _collapse_panels(title: str, groups: _ByGammaEff) -> list[Panel]:
    """Plot the mean error over √δt against δt, and again against γ_eff with any prediction."""
    by_dt, by_g = [], []
    for colour, (g, group) in enumerate(groups.items()):
        dt = [result.case.dt for result in group]
        label = f"γ_eff = {fraction(g)}"
        scaled = [
            error / math.sqrt(step) for error, step in zip(mean_errors(group), dt, strict=True)
        ]
        by_dt.append(estimates(label, dt, scaled, group, colour, "joined"))
        by_g.append(estimates(label, [g] * len(group), scaled, group, colour))
    predicted = {
        g: expected_errors.error_constant(result).value
        for g, group in sorted(groups.items())
        for result in group
        if result.case.predictions
    }
    if predicted:
        by_g.append(Series("predicted", list(predicted), list(predicted.values()), "dashed"))
    return [
        Panel("step δt", "error / √δt", by_dt, log="x", title=title),
        Panel("γ_eff", "error / √δt", by_g, log="x", title=title),
    ]


def _constant_panel(title: str, groups: _ByGammaEff) -> Panel:
    """Plot C(t), the mean distance at time t over √δt, at each γ_eff's shortest step."""
    finest = [min(group, key=lambda result: result.case.dt) for group in groups.values()]
    series = [
        curve
        for colour, result in enumerate(finest)
        for curve in constant_curves(gamma_eff_label(result.case), result, colour)
    ]
    key = constant_key(finest)
    return Panel("time t", "C(t) = mean ‖Ω − Ω̄‖∞ / √δt", series, title=title, key=key)


def _controls_panel(title: str, group: Results) -> Panel:
    """Plot the same runs' distances from the right ODE and from each wrong one, against d."""
    d = [result.case.d for result in group]
    case = group[0].case  # Its first ODE is the right one.
    labels = ["ODE", *(f"ODE {fault_of(ode, case.model)}" for ode in case.odes[1:])]
    series = [
        estimates(label, d, mean_errors(group, ode), group, colour, "joined")
        for colour, (ode, label) in enumerate(zip(case.odes, labels, strict=True))
    ]
    title = f"{title}, {gamma_eff_label(case)}"
    return Panel("dimension d", "largest distance from the ODE", series, log="xy", title=title)


def charts(by_title: Mapping[str, Results], confidence: str) -> Iterator[Chart]:
    """Yield the figures. The results under each title differ only in d and γ_eff, and `confidence`
    is the intervals' level as text."""
    by_d, collapse, constant, controls, variables = [], [], [], [], []
    for title, results in by_title.items():
        groups = group_by(results, gamma_eff)
        by_d.append(_error_panel(title, groups))
        collapse += _collapse_panels(title, groups)
        constant.append(_constant_panel(title, groups))
        variables += [_variable_panel(title, name, groups) for name in results[0].variables]
        if controlled := [result for result in results if len(result.case.odes) > 1]:
            controls.append(_controls_panel(title, controlled))
    yield Chart(
        "error_vs_d",
        f"The mean error against d, with {confidence} intervals. It falls at the theorem's rate "
        "where the points follow the dotted lines, whose slope is −1/2.",
        by_d,
    )
    yield Chart(
        "collapse",
        "The error over √δt. Left: against δt, where the theorem's rate makes a line flat. Right: "
        "the same points against γ_eff, with any prediction dashed. A flat part there means "
        "the exponent 1/2 of γ_eff below 1, or 1 above it.",
        collapse,
    )
    yield Chart(
        "constant",
        "The measured C(t): the mean distance from the ODE at time t over √δt, at the smallest "
        f"δt of each γ_eff, with its {confidence} interval. Any dashed line is the theory's "
        "prediction.",
        constant,
    )
    if variables:
        yield capped_chart(
            "variables",
            f"Each variable's mean error against d, with {confidence} intervals. It is within the "
            "theorem's rate where the points fall at least as fast as the dotted lines, or are at "
            "the level of rounding. Any control is the distance from an ODE whose variables are "
            "held fixed.",
            variables,
        )
    if controls:
        yield Chart(
            "controls",
            "The same runs against the right ODE and some wrong ones. The distance from a wrong "
            "one levels off once the error is below the gap between the ODEs. Only where that "
            "happens is it judged as a control.",
            controls,
        )
