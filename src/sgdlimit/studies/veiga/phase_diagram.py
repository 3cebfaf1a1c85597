"""The kind `phase_diagram`, which tests the regimes that Veiga et al. predict as d grows.

Let the learning rate be γ ∝ d^(−δ) and the number of students p ∝ d^κ, in dimension d. The
effective learning rate is then γ_eff ∝ d^(−s), with s = κ + δ. Learning is perfect for s > 0, ends
at a *floor* of the risk for s = 0, is dominated by the steps' variance for −1/2 < s < 0, and has no
ODE below that.

A *cell* is one pair (δ, κ). It is run on a *ladder* of three values of d, and is classed by which
of four quantities vanish along that. Its cases have four roles: `step` takes one step, `short`
measures the error, which is the largest distance from the ODE, and how far the overlaps M with the
teachers move; `long` reads the floor; and `predicted` holds the theory's prediction of the error.
The true ODE is named `full`. The one named `frozen` stays at the start, so the distance from it is
how far a run has moved. δt is the time of one step, and k the number of teachers.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sgdlimit.analysis import bootstrap, expected_errors, learning_curves
from sgdlimit.analysis.bootstrap import Estimate
from sgdlimit.analysis.claims import Claim, Sampling, engine_names, judge
from sgdlimit.analysis.exponents import POWER_ONLY, fit_limit, fit_power
from sgdlimit.analysis.result import Result
from sgdlimit.figures.charts import Chart, Panel, Series, Style
from sgdlimit.problem.state import Array
from sgdlimit.runs.case import Case
from sgdlimit.runs.description import outside_theorem
from sgdlimit.studies.base import Results, Study, group_by, with_role
from sgdlimit.studies.cases import is_quick_to_predict
from sgdlimit.values.types import Count, NotNegatives, Numbers, Positive, Seeds

PERFECT = "perfect learning"
FLOOR = "learning to a floor"
VARIANCE = "variance dominates"
NO_ODE = "no ODE"
UNDECIDED = "undecided"
_CLASSES = PERFECT, FLOOR, VARIANCE, NO_ODE, UNDECIDED

_RUNGS = 3  # The values of d in a ladder, each 4 times the last.
_MAX_D = 2**36  # The search for a ladder's largest d begins here, and halves it.
_STEP_SEEDS_FACTOR = 16  # A run of one step is cheap, so those cases have so many times the seeds.
_MAX_DT = 64  # The longest time of one step at the top of a ladder.
_VANISHING_EXPONENT = -0.1  # A quantity whose exponent in d is below this vanishes.
_FIGURE_MARGIN = 0.1  # How far the predicted regions are drawn beyond the cells.
_SHARP_TOLERANCE = 0.03  # The tolerance of an exponent that is predicted at a cell's own sizes.
_PREDICTION_PATHS = 4096  # So many paths predict an exponent to a tenth of that tolerance.
_MAX_PREDICTED_ENTRIES = 320  # The most entries of Q and M for which the error is predicted.
# How far a floor's last two quarters may differ. That moves its exponent by 0.05.
_FLOOR_DRIFT_TOLERANCE = 0.15


class _Quantity(NamedTuple):
    """Something whose exponent in d is fitted in every cell."""

    role: str  # The role of the cases in which it is measured.
    label: str
    per_seed: Callable[[Result], Array]  # It returns the quantity for each seed.


_QUANTITIES = {
    "step": _Quantity("step", "one step's size", lambda result: result.error("frozen")),
    "error": _Quantity("short", "the error", lambda result: result.error()),
    "movement": _Quantity("short", "M's movement", lambda result: result.error("frozen", "M")),
    "floor": _Quantity("long", "the floor", lambda result: result.window_mean()),
}


def classify(exponents: Mapping[str, Estimate], stationary: bool) -> str:
    """Return a cell's class from the measured exponents in d of its `_QUANTITIES`. `stationary`
    says whether its floors have stopped moving, and so can be read."""
    shrinks = {name: exponent.high < _VANISHING_EXPONENT for name, exponent in exponents.items()}
    stays = {name: exponent.low > _VANISHING_EXPONENT for name, exponent in exponents.items()}
    if stays["step"] and stays["error"]:
        return NO_ODE
    if shrinks["step"] and shrinks["error"]:
        if shrinks["movement"]:
            return VARIANCE
        if stays["movement"] and stationary and shrinks["floor"]:
            return PERFECT
        if stays["movement"] and stationary and stays["floor"]:
            return FLOOR
    return UNDECIDED


class Prediction(NamedTuple):
    regime: str
    exponent: float  # The error's exponent in d.


def predict_regime(s: float) -> Prediction:
    """Return the class, and the error's exponent in d, that the theory gives for s = κ + δ."""
    if s > 0:
        return Prediction(PERFECT, -(1 + s) / 2)
    if s == 0:
        return Prediction(FLOOR, -1 / 2)
    if s > -0.5:
        return Prediction(VARIANCE, -(1 + 2 * s) / 2)
    return Prediction(NO_ODE, math.nan)


def _is_beside_a_border(s: float) -> bool:
    """Return whether a quantity should vanish at this s = κ + δ, but too slowly for `classify`."""
    return 0 < abs(s) <= -_VANISHING_EXPONENT or 0 < s + 0.5 <= -_VANISHING_EXPONENT


class _Cell(NamedTuple):
    """One pair (δ, κ), with what was measured there."""

    delta: float
    kappa: float
    results: Results
    resamples: dict[str, Array]  # The bootstrap's resamples of each quantity's exponent in d.
    exponents: dict[str, Estimate]
    measured_class: str
    evidence: list[Claim]  # The claims that its class is read from.

    @property
    def s(self) -> float:
        return round(self.delta + self.kappa, 9)  # Rounded, so that 0 and −1/2 are met exactly.

    @property
    def name(self) -> str:
        return f"delta={self.delta:g}, kappa={self.kappa:g}"

    @property
    def label(self) -> str:
        return f"δ = {self.delta:g} and κ = {self.kappa:g}"


def _exponent_in_d(runs: Results, per_seed: Callable[[Result], Array]) -> Array:
    """Return the bootstrap's resamples of the exponent in d of a quantity's mean over the seeds."""
    means = [bootstrap.mean(result.case, per_seed(result)) for result in runs]
    return bootstrap.exponent(means, [result.case.d for result in runs])


def _measure_cells(results: Results) -> Iterator[_Cell]:
    """Yield each cell, with its fitted exponents and its class."""
    places = group_by(
        results, lambda case: (float(case.labels["delta"]), float(case.labels["kappa"]))
    )
    for (delta, kappa), group in places.items():
        resamples, vanishing = {}, {}
        for name, quantity in _QUANTITIES.items():
            runs = with_role(group, quantity.role)
            resamples[name] = _exponent_in_d(runs, quantity.per_seed)
            sampling = Sampling(resamples[name], [result.case for result in runs])
            vanishing[name] = Claim(
                name,
                "It vanishes.",
                sampling.estimate,
                expected=_VANISHING_EXPONENT,
                tolerance=0,
                bound="upper",
                sampling=sampling,
            )
        exponents = {name: claim.measured for name, claim in vanishing.items()}
        stationarity = learning_curves.stationarity(
            with_role(group, "long"), _FLOOR_DRIFT_TOLERANCE
        )
        measured = classify(exponents, stationarity.verdict == "confirmed")
        if _is_beside_a_border(round(delta + kappa, 9)):
            measured = UNDECIDED
        evidence = [*vanishing.values(), stationarity]
        yield _Cell(delta, kappa, group, resamples, exponents, measured, evidence)


def _misclassed_claim(cells: list[_Cell], parts: Sequence[Claim]) -> Claim:
    """Return the claim that none of these cells is in another class than predicted."""
    undecided = sum(cell.measured_class == UNDECIDED for cell in cells)
    wrong = sum(
        cell.measured_class not in (UNDECIDED, predict_regime(cell.s).regime) for cell in cells
    )
    classes = [cell.measured_class for cell in cells]
    counts = ", ".join(f"{classes.count(name)} {name}" for name in _CLASSES)
    return Claim(
        "misclassed_cells",
        "No cell is in another class than κ + δ predicts.",
        Estimate(wrong, wrong, wrong + undecided),
        expected=0,
        tolerance=0,
        diagnostic=f"{undecided} of the cells are undecided" if undecided and not wrong else "",
        note=f"Cells: {counts}. The interval's top counts the undecided ones as wrong.",
        outside_theorem=outside_theorem(cells[0].results[0].case),
        engines=engine_names(result for cell in cells for result in cell.results),
        parts=parts,
    )


def _exponent_of_log_p(runs: Results) -> float:
    """Return the exponent in d of the theorem's factor ln p along a ladder. At p = 1 that factor
    stands for a constant."""
    log_p = np.log([max(result.case.model.p, 2) for result in runs])
    exponent = bootstrap.deterministic_exponent(log_p, [result.case.d for result in runs])
    return round(exponent, 9) + 0.0  # Adding 0.0 turns -0.0 into 0.0.


def _error_claims(cell: _Cell) -> Iterator[Claim]:
    """Yield the claim that the error obeys the theorem's bound, and then, if the cell has
    predictions, that its exponent is the one predicted at these sizes."""
    runs = with_role(cell.results, "short")
    power = predict_regime(cell.s).exponent
    log_p_exponent = _exponent_of_log_p(runs)
    cases, errors = [run.case for run in runs], [run.error() for run in runs]
    # Where p grows with d, so does the constant, which a term in √δt would mistake for its own.
    fit = fit_power(cases, errors) if cell.kappa else fit_limit(cases, errors, _SHARP_TOLERANCE)
    yield judge(
        f"error_exponent({cell.name})",
        f"At {cell.label}, the error falls at least as fast as ln(p)·d^({power:g}).",
        fit.resamples,
        runs,
        expected=power + log_p_exponent,
        tolerance=0.1,
        bound="upper",
        fit=fit.method,
        note=f"Measured class: {cell.measured_class}. The factor ln p adds {log_p_exponent:.2f} "
        f"here. {fit.note}".strip(),
    )
    # The rungs are evenly spaced in ln d, so the fit's slope is that between its two ends.
    if len(ends := with_role(cell.results, "predicted")) == 2:
        dt, d = [end.case.dt for end in ends], [end.case.d for end in ends]
        value, numerical = expected_errors.error_exponent(ends, dt, d)
        yield judge(
            f"error_exponent_predicted({cell.name})",
            "That exponent is the one predicted at these sizes, with C's growth in p.",
            cell.resamples["error"],
            runs,
            value,
            _SHARP_TOLERANCE,
            numerical,
            fit=POWER_ONLY,
        )


class PhaseDiagram(Study):
    """Tests the regimes of learning when the learning rate scales as d^(−δ) and the width as d^κ.

    A *cell* is one pair (δ, κ), and is run at three values of d. Its regime is read from the
    exponents in d of four quantities: the size of one step, the error, the distance that M moves,
    and the final risk, or *floor*. A cell is left undecided if κ + δ is not 0 but within 0.1 of it,
    or is above −1/2 by at most 0.1.

    The first three quantities come from runs up to `horizon` at most, where each cell takes the
    largest d that `steps` allows. The floor comes from runs up to `long_horizon`, where every cell
    starts from the same d and γ_eff. The error's exponent is compared with the theorem's bound. It
    is also compared with its prediction at those sizes, if computing that takes only seconds.
    """

    # If a model has any optional key that is not among these, a failed claim is inconclusive.
    options_of_its_laws = ("batch", "momentum", "inputs", "readout")

    delta: Numbers = (-1, -0.75, -0.5, -0.25, 0, 0.25)
    """Exponents δ in γ ∝ d^(−δ)."""
    kappa: NotNegatives = (0, 0.25, 0.5)
    """Exponents κ in p ∝ d^κ."""
    p: Count = 4
    """The width at a cell's smallest d."""
    noise: Positive = 0.25
    """The variance Δ of the labels' noise."""
    gamma_eff: Positive = 0.5
    """The scale in γ_eff = `gamma_eff` · d^(−δ−κ), for the runs up to `horizon`."""
    steps: Count = 2**15
    """The most steps that a run up to `horizon` may take, at a cell's largest d."""
    long_horizon: Positive = 100
    """The horizon of the runs for the floor."""
    long_d: Count = 32
    """The smallest d of the runs for the floor."""
    long_gamma_eff: Positive = 1 / 8
    """The γ_eff at `long_d`. Keep γ_eff Δ near 0.03. Far below that, slow transients hide the
    floor. Far above it, the floor falls with p even at a fixed γ_eff."""
    long_seeds: Count = 32
    """Runs for each case that measures the floor."""
    k: Count = 1
    seeds: Seeds = 256
    keep: Count | None = 1  # The seeds whose Q and M are stored. No claim reads those.

    def estimated_case_count(self) -> int:
        cases_per_cell = 3 * _RUNGS + 2  # Three roles at each rung, and `predicted` at the ends.
        return cases_per_cell * len(self.delta) * len(self.kappa)

    def _ladder(self, delta: float, kappa: float, d: int, g: float) -> list[dict[str, Any]]:
        """Return p, γ and d at each rung of a ladder whose first rung has this d and γ_eff = g."""
        return [
            {
                "p": round(self.p * growth**kappa),
                "gamma": self.gamma_for(g, self.p) * growth**-delta,
                "d": d * growth,
            }
            for growth in (4**i for i in range(_RUNGS))
        ]

    def _highest_ladder(self, delta: float, kappa: float) -> list[dict[str, Any]]:
        """Return the ladder with the largest d whose top rung takes at most `steps` steps up to the
        horizon, with δt ≤ `_MAX_DT` there and d ≥ p + k. Refuse a cell that has none."""
        for top in (_MAX_D >> i for i in range(_MAX_D.bit_length())):
            first = top // 4 ** (_RUNGS - 1)
            g = self.gamma_eff * top ** -(delta + kappa)
            dt = self.batch * max(g, g * g) / top
            if self.horizon / self.steps <= dt <= _MAX_DT and first >= self.p + self.k:
                return self._ladder(delta, kappa, first, self.gamma_eff * first ** -(delta + kappa))
        raise ValueError(
            f"at delta = {delta:g} and kappa = {kappa:g}, no d has δt ≤ {_MAX_DT} and runs "
            f"of at most {self.steps:,} steps; raise steps, or leave that cell out"
        )

    def make_cases(self) -> Iterator[Case]:
        if max(self.kappa) > 1 or max(map(abs, self.delta)) > 4 or self.long_seeds < 2:
            raise ValueError("kappa must be at most 1, delta within ±4, and long_seeds at least 2")
        # s = κ + δ needs γ_eff ∝ γ/p, which holds where the output is the mean of the units.
        divides_by_p = self.gamma_for(1, p=2) == 2 * self.gamma_for(1, p=1)
        if self.horizon_alpha or (any(self.kappa) and not divides_by_p):
            raise ValueError(
                "this study needs a horizon in t, and for kappa above 0 the readout mean"
            )
        for kappa, delta in itertools.product(self.kappa, self.delta):
            place = {"delta": delta, "kappa": kappa}
            shorts = []
            for rung in self._highest_ladder(delta, kappa):
                labels = place | {"role": "short"}
                short = self.case(**rung, noise=self.noise, odes=("full", "frozen"), labels=labels)
                shorts.append(short)
                yield short
                yield replace(
                    short,
                    steps=(0, 1),
                    seeds=_STEP_SEEDS_FACTOR * self.seed_count,
                    labels=place | {"role": "step"},
                )
            ends = shorts[0], shorts[-1]
            has_ode = predict_regime(round(delta + kappa, 9)).regime != NO_ODE
            if has_ode and all(is_quick_to_predict(end, _MAX_PREDICTED_ENTRIES) for end in ends):
                for end in ends:
                    labels = place | {"role": "predicted"}
                    yield replace(
                        end,
                        predictions=("prediction",),
                        prediction_paths=_PREDICTION_PATHS,
                        seeds=self.min_seeds,  # Only the prediction is read.
                        keep=1,
                        labels=labels,
                    )
            for rung in self._ladder(delta, kappa, self.long_d, self.long_gamma_eff):
                labels = place | {"role": "long"}
                yield self.case(
                    **rung,
                    noise=self.noise,
                    horizon=self.long_horizon,
                    seeds=self.long_seeds,
                    labels=labels,
                )

    def is_needed(self, case: Case) -> bool:
        """Return whether a stored result must have this case. It may lack the predictions."""
        return case.labels["role"] != "predicted"

    def claims(self, results: Results) -> Iterator[Claim]:
        cells = list(_measure_cells(results))
        yield _misclassed_claim(
            cells, parts=[_misclassed_claim([cell], cell.evidence) for cell in cells]
        )
        for cell in cells:
            if predict_regime(cell.s).regime != NO_ODE:
                yield from _error_claims(cell)
        cell = min(cells, key=lambda cell: abs(cell.s))
        runs = with_role(cell.results, "short")
        yield judge(
            "control_no_drift",
            f"At {cell.label}, the distance from the start falls as d^(−1/2), as if ψ were 0.",
            _exponent_in_d(runs, lambda result: result.error("frozen")),
            runs,
            expected=-0.5,
            tolerance=0.1,
            bound="upper",
            control=True,
        )

    def why_inconclusive(self, claim: Claim, results: Results, ode_value: float) -> str:
        if self.p < self.k:
            return "with p < k no student can learn perfectly; raise p"
        return super().why_inconclusive(claim, results, ode_value)

    def _regions(self) -> Iterator[Series]:
        """Yield the regions of the (δ, κ) plane that the theory predicts, and their borders."""
        kappa = np.linspace(self.kappa[0] - _FIGURE_MARGIN, self.kappa[-1] + _FIGURE_MARGIN, 101)
        left, right = self.delta[0] - _FIGURE_MARGIN, self.delta[-1] + _FIGURE_MARGIN
        for name, low, high in (PERFECT, 0, np.inf), (VARIANCE, -0.5, 0), (NO_ODE, -np.inf, -0.5):
            outline = np.concatenate([low - kappa, high - kappa[::-1]]).clip(left, right)
            heights = [*kappa, *kappa[::-1]]
            colour = _CLASSES.index(name)
            yield Series(f"{name}, predicted", outline, heights, "region", colour, listed=False)
        borders: list[tuple[str, float, Style]] = [("0", 0, "dashed"), ("−1/2", -0.5, "dotted")]
        for value, s, style in borders:
            inside = (left <= s - kappa) & (s - kappa <= right)
            yield Series(f"κ + δ = {value}", (s - kappa)[inside], kappa[inside], style)

    def charts(self, results: Results) -> Iterator[Chart]:
        cells = list(_measure_cells(results))
        series = [
            Series(
                name,
                [cell.delta for cell in members],
                [cell.kappa for cell in members],
                "cells",
                colour,
            )
            for colour, name in enumerate(_CLASSES)
            if (members := [cell for cell in cells if cell.measured_class == name])
        ]
        yield Chart(
            "plane",
            "Each marker is a cell's class, as measured. The shading is the class that κ + δ "
            "predicts, with learning to a floor on the dashed line.",
            [Panel("δ, in γ ∝ d^(−δ)", "κ, in p ∝ d^κ", [*series, *self._regions()])],
        )
        s = np.linspace(min(cell.s for cell in cells), max(cell.s for cell in cells), 141)
        theory = {
            "step": -1 - np.minimum(s, 2 * s),
            "error": np.array([predict_regime(value).exponent for value in s]),
            "movement": np.where(s > -0.5, np.minimum(s, 0), np.nan),
            "floor": np.where(s >= 0, -s, np.nan),
        }
        panels = []
        for name, quantity in _QUANTITIES.items():
            series = []
            for colour, kappa in enumerate(self.kappa):
                row = [cell for cell in cells if cell.kappa == kappa]
                y, low, high = np.transpose([cell.exponents[name] for cell in row])
                x = [cell.s for cell in row]
                series.append(Series(f"κ = {kappa:g}", x, y, "points", colour, low, high))
            series += [
                Series("predicted", s, theory[name], "dashed"),
                Series("threshold", s[[0, -1]], [_VANISHING_EXPONENT] * 2, "dotted"),
            ]
            panels.append(Panel("κ + δ", "exponent in d", series, title=quantity.label))
        yield Chart(
            "exponents",
            f"The plain fits that the classes come from, with {self.confidence} intervals. A "
            "quantity vanishes if its interval is below the threshold. If steps and error do "
            "not, there is no ODE; if M's movement does, the variance dominates; otherwise the "
            "floor decides.",
            panels,
        )


STUDY = PhaseDiagram
