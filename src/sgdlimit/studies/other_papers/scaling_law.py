"""The kind `scaling_law`: a power law in the inputs' spectrum gives a power law in the risk.

The i-th eigenvalue of the inputs' covariance falls as i^(−b), and its product with the teacher's
squared weight as i^(−a). A linear student learns the modes in turn, so its risk falls as
samples^(−(a−1)/b).

The cases have three roles: `linear` tests that law, `nonlinear` compares another activation with
its own ODE, and `control` has a ≥ 2b, where SGD's noise falls no faster than the law.
"""

from collections.abc import Iterator, Sequence
from typing import Annotated

from sgdlimit.analysis import learning_curves
from sgdlimit.analysis.claims import Claim, judge
from sgdlimit.figures.charts import SGD_AND_ODE, Chart, Panel, Series, Style, power_law, risk_curves
from sgdlimit.problem.keys import time_of_alpha
from sgdlimit.problem.keys.spectrum import Spectrum
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.runs.case import Case
from sgdlimit.studies.base import Results, Study, with_role
from sgdlimit.values.types import ActivationSpec, Count, Pair, Pairs, Positive, Seeds, one_of

_TOLERANCE = 0.03  # The tolerance of the risk's exponent.
_DECADES = 1.5  # The exponent is fitted over this many of the last decades of samples.
_LEGEND_KEY: Sequence[tuple[Style, str]] = (*SGD_AND_ODE, ("dotted", "slope −(a−1)/b"))


def _known_exponent(case: Case) -> float:
    return -(float(case.labels["a"]) - 1) / float(case.labels["b"])


def _label(case: Case) -> str:
    return f"a = {case.labels['a']:g}, b = {case.labels['b']:g}"


class ScalingLaw(Study):
    """Tests the power law by which the risk falls when the inputs have a power-law spectrum.

    The i-th eigenvalue falls as i^(−b), and its product with the teacher's squared weight falls as
    i^(−a). Take a linear student that starts at 0, with no noise. If a < 2b, its risk should fall
    as samples^(−(a−1)/b). Students with the study's `activation` are compared with their ODE. The
    claims are about the last decade and a half of samples.
    """

    has_laws_of_the_ode = True  # So a failed claim is inconclusive if the ODE itself fails it too.

    exponents: Pairs = ((1.5, 1.25), (2, 1.5), (2.5, 2))
    """Pairs [a, b], with a and b above 1 and a below 2b."""
    control: Pair = (5, 1.5)
    """A pair with a above 2b, for which SGD's own noise falls more slowly than the law."""
    ratio: Positive | None = None
    """Eigenvalues are averaged in bands, and this is the ratio of i between the ends of successive
    bands. The default changes the risk by less than 1%."""
    d: Count = 10**9
    """The input dimension."""
    gamma: Positive = 0.2
    """The learning rate. The eigenvalues' mean is 1."""
    samples: Count = 10**6
    """The samples of a run. They must be far too few to learn the weakest direction."""
    activation: ActivationSpec = "erf"
    k: Count = 1
    spacing: Annotated[str, *one_of("spacing", ("linear", "log"))] = "log"
    seeds: Seeds = 16
    keep: Count | None = 1  # The seeds whose Q and M are stored. No claim reads those.

    def _case(self, a: float, b: float, role: str, **changes: str) -> Case:
        """Return the case with the exponents a and b, from zero weights. `changes` override keys of
        the model."""
        spectrum = Spectrum.power_law(b, a, self.ratio)
        model = self.model(p=1, gamma=self.gamma, noise=0, spectrum=spectrum, **changes)
        horizon = self.samples / self.d * time_of_alpha(model)
        labels = {"role": role, "a": a, "b": b}
        return self.case_for_model(model, self.d, horizon, start=Overlaps(Q=0, M=0), labels=labels)

    def make_cases(self) -> Iterator[Case]:
        self.refuse_keys("spectrum", "start", "k", "horizon", "horizon_alpha", "target", "loss")
        for a, b in *self.exponents, self.control:
            obeys_the_law = a < 2 * b
            is_control = (a, b) == self.control
            if min(a, b) <= 1 or obeys_the_law == is_control:
                raise ValueError("a and b must be above 1, and a below 2b except in the control")
        for a, b in self.exponents:
            yield self._case(a, b, "linear", activation="linear")
        for a, b in self.exponents:
            yield self._case(a, b, "nonlinear")
        yield self._case(*self.control, "control", activation="linear")

    def claims(self, results: Results) -> Iterator[Claim]:
        for result in with_role(results, "linear", "control"):
            case = result.case
            is_control = case.labels["role"] == "control"
            ode_exponent = learning_curves.ode_decay_exponent(result, _DECADES)
            yield judge(
                "control_past_the_limit" if is_control else f"exponent({_label(case)})",
                f"At {_label(case)}, a linear student's risk falls as samples^(−(a−1)/b).",
                learning_curves.decay_exponent(result, _DECADES),
                [result],
                _known_exponent(case),
                _TOLERANCE,
                control=is_control,
                note=f"The ODE's exponent is {ode_exponent:.3f}.",
            )
        for result in with_role(results, "nonlinear"):
            case = result.case
            yield judge(
                f"exponent_of_ode({_label(case)})",
                f"At {_label(case)} and with σ = {case.model.activation}, the risk falls with the "
                "exponent of its ODE.",
                learning_curves.decay_exponent(result, _DECADES),
                [result],
                learning_curves.ode_decay_exponent(result, _DECADES),
                _TOLERANCE,
                note=f"The linear student's law is {_known_exponent(case):.3f}.",
            )

    def charts(self, results: Results) -> Iterator[Chart]:
        panels = []
        for roles in ("linear", "control"), ("nonlinear",):
            curves = []
            for colour, result in enumerate(with_role(results, *roles)):
                case = result.case
                late = learning_curves.is_late(result.case, _DECADES)
                curves += risk_curves(_label(case), result, colour, case.samples)
                # The law's line is drawn a little above the risk, so that both can be seen.
                raised_curve = Series("", case.samples[late], 1.6 * result.risk_moments.mean[late])
                label = f"{_label(case)}, law"
                curves.append(power_law(label, raised_curve, _known_exponent(case), listed=False))
            title = f"σ = {case.model.activation}"
            panels.append(
                Panel("samples", "risk R", curves, log="xy", title=title, key=_LEGEND_KEY)
            )
        yield Chart(
            "scaling_law",
            f"The mean risk at d = {self.d:,}, with the middle 68% of runs, and the ODE dashed. "
            "The dotted lines have the law's slope, which is not meant to hold for the control.",
            panels,
        )


STUDY = ScalingLaw
