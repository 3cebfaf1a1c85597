"""The kind `annealing`: with a learning rate c/α, a linear student's risk R falls as 1/α.

Here α is the number of samples over the dimension d, and Δ is the variance of the labels' noise.
The law, R → c²Δ/((2c − 1) α), needs c > 1/2. The `main` cases test its exponent and its constant,
and the `control` has c < 1/2, where the risk falls more slowly.

The model has p = 1 student and k = 1 teacher, and its *schedule* is a factor on the learning rate.
An array of *resamples* has a statistic of the runs first, and then its bootstrap resamples.
"""

from collections.abc import Iterator

import numpy as np

from sgdlimit.analysis import bootstrap, learning_curves
from sgdlimit.analysis.claims import Claim, judge
from sgdlimit.analysis.result import Result
from sgdlimit.figures.charts import Chart, Panel, Series, estimates, risk_panel
from sgdlimit.problem import schedules
from sgdlimit.problem.model import changed_options
from sgdlimit.problem.state import Array
from sgdlimit.runs.case import Case
from sgdlimit.studies.base import Results, Study, with_role
from sgdlimit.studies.settings import with_defaults
from sgdlimit.values.types import Count, Positive, Positives, Seeds

_DEFAULTS = {"activation": "linear", "schedule": "1/(2 + alpha)", "spacing": "log"}


def _exponent_claim(name: str, statement: str, result: Result, control: bool = False) -> Claim:
    """Return the claim that the risk's exponent in α is −1, over the last decade of α."""
    fit = learning_curves.decay_exponent(result, decades=1)
    return judge(name, statement, fit, [result], expected=-1.0, tolerance=0.05, control=control)


def _constant(result: Result) -> Array:
    """Return resamples of the mean of α·R/Δ, over the last decade of α."""
    case = result.case
    scaled = (case.alpha * result.risk())[:, learning_curves.is_late(case, decades=1)]
    return bootstrap.mean(case, scaled.mean(axis=1) / case.model.noise)


def _known_constant(c: Array) -> Array:
    return np.asarray(c * c / (2 * c - 1))


class Annealing(Study):
    """Tests how the risk falls under a learning rate that decays as c/α.

    The student is linear, with p = k = 1. If c > 1/2, its risk tends to c²Δ/((2c − 1) α), which is
    least at c = 1. The learning rate is c times `schedule`, which is `1/(2 + alpha)` by default.
    Runs go on to α = 10⁵, and the claims are about the last decade of α.
    """

    has_laws_of_the_ode = True  # So a failed claim is inconclusive if the ODE itself fails it too.

    c: Positives = (0.75, 1, 1.5, 2)
    """At least two values of c above 1/2, of which one is 1."""
    control_c: Positive = 0.25
    """A value below 1/2, at which the risk falls only as α^(−2c)."""
    noise: Positive = 1
    """The variance Δ of the labels' noise."""
    d: Count = 32
    """The input dimension."""
    k: Count = 1
    seeds: Seeds = 512
    keep: Count | None = 1  # The seeds whose Q and M are stored. No claim reads those.

    @classmethod
    def with_dependent_defaults(cls, given: dict[str, object]) -> dict[str, object]:
        horizon = {} if "horizon" in given else {"horizon_alpha": 1e5}
        return with_defaults(given, _DEFAULTS | horizon)

    def make_cases(self) -> Iterator[Case]:
        if self.c[0] <= 0.5 or self.control_c >= 0.5 or 1 not in self.c or len(self.c) < 2:
            raise ValueError("c needs 1 and another value above 1/2, and control_c one below 1/2")
        for role, values in ("main", self.c), ("control", [self.control_c]):
            for c in values:
                case = self.case(p=1, gamma=c, noise=self.noise, d=self.d, labels={"role": role})
                model = case.model
                last_alpha = case.alpha[-1:]
                is_linear = model.activation == "linear" and model.k == 1
                if not is_linear or set(changed_options(model)) != {"schedule"}:
                    raise ValueError("this study needs the linear model at k = 1, with a schedule")
                if abs(last_alpha * schedules.factors(model, last_alpha) - 1) > 0.01:
                    raise ValueError("the schedule must be within 1% of 1/alpha at the horizon")
                yield case

    def claims(self, results: Results) -> Iterator[Claim]:
        main = {result.case.model.gamma: result for result in with_role(results, "main")}
        for c, result in main.items():
            statement = f"At c = {c:g}, the risk falls as 1/α."
            yield _exponent_claim(f"exponent(c = {c:g})", statement, result)
            known = float(_known_constant(np.array(c)))
            statement = f"At c = {c:g}, α·R/Δ tends to c²/(2c − 1)."
            name = f"constant(c = {c:g})"
            yield judge(name, statement, _constant(result), [result], known, 0.05 * known)
        others = [_constant(result) for c, result in main.items() if c != 1]
        yield judge(
            "best_c",
            "Over the last decade of α, every other c has a higher mean α·R than c = 1 has.",
            np.min(others, axis=0) / _constant(main[1]),
            list(main.values()),
            expected=1.0,
            tolerance=0.0,
            bound="lower",
        )
        (control,) = with_role(results, "control")
        statement = f"At c = {self.control_c:g}, the risk falls as 1/α too."
        yield _exponent_claim("control_small_c", statement, control, control=True)

    def charts(self, results: Results) -> Iterator[Chart]:
        main = with_role(results, "main")
        c = np.linspace((0.5 + self.c[0]) / 2, self.c[-1] + 0.1, 100)
        constants = [
            estimates("SGD", self.c, [_constant(result) for result in main], main),
            Series("c²/(2c − 1)", c, _known_constant(c), "dotted"),
        ]
        yield Chart(
            "annealing",
            "Left: the mean risk with the middle 68% of runs, and the ODE dashed. The law is 1/α "
            f"where c > 1/2. Right: its constant, with {self.confidence} intervals, and the law "
            "dotted.",
            [
                risk_panel(results, lambda case: f"c = {case.model.gamma:g}", x="alpha", log="xy"),
                Panel("c", "α·R/Δ", constants),
            ],
        )


STUDY = Annealing
