"""The kind `fluctuations`, which tests the predicted law of SGD's deviations from its ODE.

Let Ω be a run's overlaps Q and M, Ω̄ the ODE's, and δt the time of one step. As δt → 0, the
deviation (Ω − Ω̄)/√δt tends to a Gaussian process, which the steps' noise drives and Dψ, the
derivative of the ODE's right side, feeds back. A run's *error* is its largest |Ω − Ω̄|.

The cases have three roles. The `main` ones test the process's mean error, standard deviations and
quantiles. A `long` one is the control: if Dψ matters there, a prediction without it must fail. The
`bias` ones have long steps and many runs, and test that the runs' mean is only order δt off.

γ_eff is the effective learning rate. A *variable* is a further part of the state, such as a second
layer. An array of *resamples* has a statistic of the runs first, and then its bootstrap resamples.
"""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from sgdlimit.analysis import bootstrap, expected_errors
from sgdlimit.analysis.claims import Claim, judge
from sgdlimit.analysis.result import Result
from sgdlimit.figures.charts import (
    Chart,
    Panel,
    Series,
    constant_curves,
    constant_key,
    estimates,
    power_law,
)
from sgdlimit.problem.state import Array
from sgdlimit.runs.case import Case
from sgdlimit.studies.base import Results, Study, gamma_eff_label, mean_errors, with_role
from sgdlimit.studies.general.rate import default_sizes
from sgdlimit.studies.step_structure import has_noisy_overlaps, moves_along_students
from sgdlimit.theory import time_scales
from sgdlimit.values.types import Count, Counts, NotNegative, Positive, Positives, Records, Seeds

_TOLERANCE = 0.05  # How far a mean error may be from its prediction, as a share of that.
_MIN_STD_SHARE = 1e-6  # Below this share of the largest standard deviation, one counts as 0.
_FAINT_SHARE = 1 / 20  # Below this share of the largest in Q, or in M, one is not judged.
_MIN_BIAS_SIGMAS = 3  # A smaller bias, in standard errors, is lengthened by the noise of the mean.


def _label(case: Case) -> str:
    return f"p = {case.model.p}, {gamma_eff_label(case)}"


def _distinct_entries(Q: Array, M: Array) -> Array:
    """Return Q's lower triangle and all of M, side by side along the last axis."""
    rows, columns = np.tril_indices(p := Q.shape[-1])
    triangle = Q.reshape(*Q.shape[:-2], -1).take(rows * p + columns, axis=-1)
    return np.concatenate([triangle, M.reshape(*M.shape[:-2], -1)], axis=-1)


def _deviations(result: Result) -> Array:
    """Return (Ω − Ω̄)/√δt, over (seed, time after 0, entry)."""
    gaps = _distinct_entries(*map(result.kept, "QM"))
    gaps -= _distinct_entries(*map(result.ode, "QM"))
    gaps /= math.sqrt(result.case.dt)
    return gaps[:, np.searchsorted(result.case.time, 0, side="right") :]


def _unless_faint(std: Array) -> Array:
    """Return a block's standard deviations, over (time, row, column), with NaN for any that is far
    below the block's largest so far."""
    largest_so_far = np.maximum.accumulate(std.max(axis=(1, 2), keepdims=True))
    return np.where(std >= _FAINT_SHARE * largest_so_far, std, np.nan)


def _predicted_std(result: Result) -> Array:
    """Return the deviations' predicted standard deviations, over (time after 0, entry).

    An entry has NaN where it does not fluctuate, as Q_jj on the sphere, or where its noise is
    faint, as that of a student's length becomes under Oja's rule. What is left of its deviation
    there is of order δt, and the Gaussian process does not predict that.
    """
    std = _distinct_entries(*(_unless_faint(result.predicted(f"{name}_std")) for name in "QM"))[1:]
    return np.where(std > _MIN_STD_SHARE * np.nanmax(std), std, np.nan)


def _judged_entries_note(results: Results) -> str:
    """Return a note on which entries have a `_predicted_std`, and their share of all entries at all
    times. Each result counts alike, as it does in the claims."""
    share = np.mean([np.isfinite(_predicted_std(result)).mean() for result in results])
    return (
        f"It judges {share:.1%} of the entries over time, and leaves out those predicted to be "
        f"under 1/{1 / _FAINT_SHARE:.0f} of the largest so far in Q, or in M, or not to fluctuate."
    )


def _squared_ratios(result: Result) -> Array:
    """Return the squares of deviation over predicted, over (seed, time after 0, entry)."""
    return np.asarray((_deviations(result) / _predicted_std(result)) ** 2)


def _std_ratios(result: Result) -> Array:
    """Return root mean square deviation over predicted, over (time after 0, entry)."""
    return np.asarray(np.sqrt(_squared_ratios(result).mean(axis=0)))


def _mean_square_misfit(result: Result) -> Array:
    """Return resamples of the mean of (ratio − 1)², over all times and fluctuating entries."""
    squares = _squared_ratios(result)[:, np.isfinite(_predicted_std(result))]
    ratios = np.sqrt(bootstrap.mean(result.case, squares))
    return np.asarray(((ratios - 1) ** 2).mean(axis=1))


def _mean_error_claim(result: Result, prediction: str) -> Claim:
    """Return the claim that the mean error is as predicted. It is a control if the prediction is
    the one without Dψ."""
    place = f"{_label(result.case)}, t ≤ {result.case.time[-1]:.3g}"
    is_control = prediction != "prediction"
    name = "control_no_feedback" if is_control else "mean_error"
    against = "its prediction without Dψ" if is_control else "its prediction"
    predicted = expected_errors.error_constant(result, prediction)
    ratio = bootstrap.mean_error(result) / math.sqrt(result.case.dt) / predicted.value
    return judge(
        f"{name}({place})",
        f"At {place}, the mean error over {against} is 1.",
        ratio,
        [result],
        expected=1.0,
        tolerance=_TOLERANCE,
        numerical=ratio[0] * predicted.numerical / predicted.value,
        control=is_control,
    )


def _entries_covered(result: Result) -> Array:
    """Return, for each seed, the share of its entries within 1.96 predicted standard deviations."""
    inside = np.abs(_deviations(result)) < 1.96 * _predicted_std(result)
    return np.asarray(inside[:, np.isfinite(_predicted_std(result))].mean(axis=1))


def _run_covered(result: Result) -> Array:
    """Return 1 for each seed whose error is below the predicted 95% quantile, and 0 for others."""
    quantile = math.sqrt(result.case.dt) * result.predicted_quantile(0.95)
    return (result.error() < quantile).astype(float)


def _coverage_claim(
    name: str, statement: str, covered: Callable[[Result], Array], main: Results, note: str = ""
) -> Claim:
    """Return the claim that `covered`, averaged over the seeds and the results, is 95%."""
    shares = [bootstrap.mean(result.case, covered(result)) for result in main]
    return judge(
        name, statement, np.mean(shares, axis=0), main, expected=0.95, tolerance=0.015, note=note
    )


def _variable_misfit(result: Result, name: str) -> Array:
    """Return resamples of the root mean square of a variable's distance from its ODE, in units of
    what is allowed: its largest predicted standard deviation so far, plus what the solver's
    error, rounding and a few steps could move it by."""
    predicted = result.predicted(f"{name}_std").reshape(len(result.case.steps), -1)
    allowed = np.maximum.accumulate(predicted) * math.sqrt(result.case.dt)
    allowed += expected_errors.variable_allowance(result, name)
    shares = (result.kept_deviations(name) / np.where(allowed > 0, allowed, 1))[:, 1:]
    return np.sqrt(bootstrap.mean(result.case, (shares**2).mean(axis=(1, 2))))


def _variable_claim(main: Results, name: str) -> Claim:
    """Return the claim that a variable strays no more than predicted, at its worst result."""
    return judge(
        f"deviation_{name}",
        f"The variable {name} strays from its ODE by no more than is predicted.",
        max((_variable_misfit(result, name) for result in main), key=lambda misfit: misfit[0]),
        main,
        expected=1.0,
        tolerance=2 * _TOLERANCE,
        reads=[name],
        bound="upper",
    )


def _sampling_misfit(results: Results) -> float:
    """Return the relative error of a standard deviation from n normal samples, which is 1/√(2n)."""
    return math.sqrt(np.mean([1 / (2 * result.case.seeds) for result in results]))


def _bias(result: Result) -> Array:
    """Return resamples of the length of the runs' mean of Ω − Ω̄, at the last time."""
    mean = bootstrap.mean(result.case, _deviations(result)[:, -1]) * math.sqrt(result.case.dt)
    return np.asarray(np.linalg.norm(mean, axis=1))


def _shows_bias(result: Result) -> bool:
    """Return whether the runs' mean is clearly further from the ODE than its own noise puts it. A
    model whose drift is linear may have next to no bias."""
    last = _deviations(result)[:, -1]
    standard_error = math.sqrt(last.var(axis=0, ddof=1).sum() / len(last))
    return bool(np.linalg.norm(last.mean(axis=0)) > _MIN_BIAS_SIGMAS * standard_error)


class Fluctuations(Study):
    """Tests SGD against the Gaussian process that its deviations from the ODE tend to."""

    takes_equations = True

    p: Counts = (4, 8)
    """Student units."""
    gamma_eff: Positives = (1 / 16, 1, 16)
    """Effective learning rates."""
    noise: NotNegative = 0.01
    """The variance Δ of the labels' noise."""
    dt: Positive = 2**-12
    """The time of one step, which sets d."""
    long_horizon: Positive = 20
    """The horizon of the control, which has the first `p` and the γ_eff nearest 1."""
    bias_dt: Positives = (2**-7, 2**-6, 2**-5, 2**-4)
    """Step times at which the gap between the mean run and the ODE is measured, in the control's
    model. Only long steps show this bias."""
    bias_seeds: Count = 2**18
    """Runs for each of `bias_dt`."""
    records: Records = 33
    seeds: Seeds = 2048

    def estimated_case_count(self) -> int:
        return len(self.p) * len(self.gamma_eff) + 1 + len(self.bias_dt)  # main, long and bias.

    def fitted_defaults(self, given: Collection[str]) -> dict[str, Any]:
        """Return a shorter default `dt`, if the widest model needs one when it has no noise.

        A step along the students may blow up at the default learning rates, or at the long steps of
        the bias. So `gamma_eff` and `bias_dt` are first fitted to such a model.
        """
        # A stored study gives all of these, and must open even if its lines are now refused.
        if {"gamma_eff", "bias_dt", "dt"} <= {*given}:
            return {}
        p = self.p[-1]
        unit_rate_model = self.model(p, self.gamma_for(1, p), noise=0)
        if moves_along_students(unit_rate_model):
            if "gamma_eff" not in given:
                stable = default_sizes.learning_rates([unit_rate_model], self.horizon_of)
                return {"gamma_eff": [g for g in self.gamma_eff if g in stable] or stable[-1:]}
            if "bias_dt" not in given:
                return {"bias_dt": self._shortened_bias_dt()}
        ends = (self.gamma_eff[0], self.gamma_eff[-1])
        models = (self.model(p, self.gamma_for(g, p), noise=0) for g in ends)
        return self.shorter_default_dt(given, models)

    @property
    def _control_rate(self) -> float:
        """The γ_eff of the control and of the bias, which is the one nearest 1."""
        return min(self.gamma_eff, key=lambda g: abs(math.log(g)))

    def _shortened_bias_dt(self) -> list[float]:
        """Return `bias_dt`, shorter by as much as the model's small steps are shorter than those of
        vanilla SGD, and short enough for d to be at least p+k."""
        p = self.p[0]
        model = self.model(p, self.gamma_for(self._control_rate, p), noise=0)
        speed_factor = (
            time_scales.longest_dt(model, self.horizon_of(model)) / time_scales.VANILLA_DT
        )
        size_factor = model.dt(p + model.k) / self.bias_dt[-1]
        factor = time_scales.floor_to_power_of_4(min(speed_factor, size_factor, 1))
        return [factor * dt for dt in self.bias_dt]

    def _case(self, role: str, p: int, g: float, dt: float, **changes: Any) -> Case:
        """Return the case with p students, γ_eff = g and the step time nearest `dt`."""
        gamma = self.gamma_for(g, p)
        d = self.dimension(g, dt)
        case = self.case(p, gamma, self.noise, d, labels={"role": role}, **changes)
        if self.keep or case.has_random_start:
            raise ValueError(
                "this study needs every Q and M: leave out keep, and use no random start"
            )
        if not has_noisy_overlaps(case.model):
            raise ValueError("no sample changes this model's step, so it has no fluctuations")
        return case

    def make_cases(self) -> Iterator[Case]:
        if len(self.bias_dt) < 2 or self.bias_seeds < 2:
            raise ValueError("bias_dt needs two values, and bias_seeds must be at least 2")
        for p in self.p:
            for g in self.gamma_eff:
                yield self._case("main", p, g, self.dt, predictions=("prediction",))
        p = self.p[0]
        g = self._control_rate
        both = "prediction", "prediction_no_feedback"
        yield self._case("long", p, g, self.dt, horizon=self.long_horizon, predictions=both)
        for dt in self.bias_dt:
            case = self._case("bias", p, g, dt, seeds=self.bias_seeds)
            yield replace(case, steps=case.steps[-1:])

    def claims(self, results: Results) -> Iterator[Claim]:
        main, bias = with_role(results, "main"), with_role(results, "bias")
        for result in with_role(results, "main", "long"):
            right = expected_errors.error_constant(result).value
            for name in result.case.predictions:
                # A control can be refuted only where Dψ moves C, the mean error over √δt, by well
                # over the tolerance. "not <" also lets a gap of NaN through.
                gap = abs(right / expected_errors.error_constant(result, name).value - 1)
                if name == "prediction" or not gap < 3 * _TOLERANCE:
                    yield _mean_error_claim(result, name)
        misfit = np.mean([_mean_square_misfit(result) for result in main], 0)
        judged = _judged_entries_note(main)
        yield judge(
            "standard_deviations",
            "The standard deviations of the entries whose noise is not faint follow the prediction "
            "along the trajectory: the root mean square of their relative gap is under 5%.",
            np.sqrt(misfit),
            main,
            expected=0.05,
            tolerance=0.0,
            bound="upper",
            note=f"Sampling alone gives about {_sampling_misfit(main):.3f}. {judged}",
        )
        statement = (
            "The band of ±1.96 predicted deviations holds 95% of the entries whose noise is not "
            "faint."
        )
        yield _coverage_claim("coverage_of_entries", statement, _entries_covered, main, judged)
        statement = "The predicted 95% quantile of the error holds 95% of the whole runs."
        yield _coverage_claim("coverage_of_runs", statement, _run_covered, main)
        yield from (_variable_claim(main, name) for name in main[0].variables)
        dt = [result.case.dt for result in bias]
        error_exponent = bootstrap.exponent(mean_errors(bias), dt)[0]
        yield judge(
            "bias_exponent",
            "The bias of the mean over seeds falls as δt, where the error falls as √δt.",
            bootstrap.exponent([_bias(result) for result in bias], dt),
            bias,
            expected=1.0,
            tolerance=0.15,
            note=f"The error's exponent in the same runs is {error_exponent:.3f}.",
        )

    def why_inconclusive(self, claim: Claim, results: Results, ode_value: float) -> str:
        if claim.name == "standard_deviations":
            # The misfit that is allowed and that of sampling add in quadrature.
            sampling = _sampling_misfit(with_role(results, "main"))
            if claim.measured.low <= math.hypot(claim.expected, sampling):
                return f"sampling alone gives a gap of about {sampling:.3f}; add seeds"
        if claim.name == "bias_exponent" and not all(map(_shows_bias, with_role(results, "bias"))):
            return "the bias is too small to tell from the noise of the mean; raise bias_seeds"
        return super().why_inconclusive(claim, results, ode_value)

    def charts(self, results: Results) -> Iterator[Chart]:
        constants, spreads = [], []
        main = with_role(results, "main")
        for colour, result in enumerate(main):
            constants += constant_curves(_label(result.case), result, colour)
            ratio = _std_ratios(result)
            moving = np.isfinite(ratio).any(axis=1)
            t, ratio = result.case.time[1:][moving], ratio[moving]
            low, high = np.nanquantile(ratio, [0.05, 0.95], axis=1)
            spreads.append(
                Series(_label(result.case), t, np.nanmean(ratio, axis=1), "band", colour, low, high)
            )
        yield Chart(
            "prediction",
            f"Left: the measured C(t), with its {self.confidence} interval, and the prediction, "
            "which has no free parameter. Right: the judged entries' measured over predicted "
            "standard deviations: their mean, in a band that holds nine tenths of them.",
            [
                Panel("time t", "C(t) = mean ‖Ω − Ω̄‖∞ / √δt", constants, key=constant_key(main)),
                Panel("time t", "measured / predicted deviation", spreads),
            ],
        )
        (long,) = with_role(results, "long")
        bias = with_role(results, "bias")
        wrong = long.predicted("distance_mean", "prediction_no_feedback")
        control = [
            *constant_curves("SGD", long, 0),
            Series("without Dψ", long.case.time, wrong, "dotted"),
        ]
        dt = [result.case.dt for result in bias]
        biases = estimates("bias", dt, [_bias(result) for result in bias], bias)
        errors = estimates("error", dt, mean_errors(bias), bias, 1)
        laws = [
            power_law("slopes 1 and 1/2", biases, 1),
            power_law("slopes 1 and 1/2", errors, 0.5),
        ]
        yield Chart(
            "control_and_bias",
            "Left: C(t) over a longer horizon, with its prediction, and one that leaves Dψ out. "
            "Right: the distance from the ODE of a single run, and of the runs' mean. The dotted "
            "lines have their predicted slopes.",
            [
                Panel(
                    "time t",
                    "C(t)",
                    control,
                    title=_label(long.case),
                    key=[("dashed", "predicted")],
                ),
                Panel("step δt", "distance from the ODE", [biases, errors, *laws], log="xy"),
            ],
        )


STUDY = Fluctuations
