"""A `rate` study's claims on how the error falls with d: in the overlaps, in each variable, and for
the controls.

The theorem is an upper bound in the limit of small steps. So an error that falls faster never
refutes it. One that falls more slowly does so only if the finest steps show that too, and nothing
about their size explains it.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sgdlimit.analysis import bootstrap, expected_errors, exponents
from sgdlimit.analysis.claims import Claim, judge, pooled_claim, steps_too_long
from sgdlimit.analysis.exponents import Fit
from sgdlimit.analysis.result import Result
from sgdlimit.figures.charts import fraction
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.problem.model import Model
from sgdlimit.problem.state import OVERLAPS, Array
from sgdlimit.runs import diagnostics
from sgdlimit.runs.case import Case
from sgdlimit.studies.base import Results, gamma_eff, group_by
from sgdlimit.studies.general.rate.default_sizes import is_sgd_on_a_network

_EXPONENT = -0.5
_STILL = 1e-6  # An error below this share of δt·√steps is only rounding.
NONLINEAR = 0.01  # A spread of the errors above this is too large for the limit's law.
_ABOVE_PREDICTION = 1.05
_VISIBLE = 2  # A wrong ODE can show if it is this many of SGD's errors from the right one.
_FAR_OFF = -0.4  # An exponent of d that no right ODE has.
_QUIET = 0.1  # Errors whose spread is under this share of their mean are not those of noise.
_ONE_SIDED = 4  # Standard errors by which the runs' mean must miss the ODE to show a bias.
SMALLER_STEPS = "use smaller values of dt"
STRAY_TOO_FAR = f"runs stray too far for the limit's law; {SMALLER_STEPS}, or a lower horizon"


class Subject(NamedTuple):
    """What a claim is about: the overlaps together, Q or M alone, or one variable."""

    claim_name: str
    symbol: str
    blocks: tuple[str, ...]

    @property
    def is_variable(self) -> bool:
        return self.blocks[0] not in OVERLAPS

    @property
    def tolerance(self) -> float:
        """A variable has few entries, so its error varies more from seed to seed."""
        return 0.05 if self.is_variable else 0.02


_OMEGA = Subject("exponent_d", "Ω", OVERLAPS)


def wrong_odes(model: Model) -> dict[str, str]:
    """The wrong ODEs that fit this model, each with its words."""
    doubled = "with γ doubled" if is_sgd_on_a_network(model) else "with dw doubled"
    controls = {"no_variance": "without its variance term", "doubled": doubled}
    if graph_of(model).changes:
        controls["fixed_variables"] = "with its variables held fixed"
    return controls


def moves(results: Results, blocks: Sequence[str] = OVERLAPS) -> bool:
    """Whether runs leave their ODE in these overlaps. A block may be held, as Q is for one student
    on the sphere, or nothing may learn."""
    return any(
        each.error(blocks=blocks).mean() > _STILL * each.case.dt * math.sqrt(each.case.steps[-1])
        for each in results
    )


def finest_pair(family: Results) -> list[Result]:
    """The results at the two largest d, with the largest last."""
    return sorted(family, key=lambda result: result.case.d)[-2:]


def _has_no_noise(result: Result, name: str) -> bool:
    errors = result.error(blocks=[name])
    rounding = expected_errors.rounding_allowance(result.case, result.ode(name))
    return bool(errors.std() <= _QUIET * errors.mean() + rounding)


def _is_within_a_few_steps(result: Result, name: str) -> bool:
    return bool(
        result.error(blocks=[name]).mean() <= expected_errors.variable_allowance(result, name)
    )


def _has_no_rate(family: Results, name: str) -> bool:
    """Whether a variable has only the errors of rounding and of single steps. Those need not follow
    any power of d."""
    return all(_has_no_noise(x, name) and _is_within_a_few_steps(x, name) for x in family)


def _is_clearly_slower(fit: Fit, subject: Subject) -> bool:
    """It takes twice the interval, since many families are looked at."""
    return fit.value - 2 * fit.half_width > _EXPONENT + subject.tolerance


def _can_show(family: Results, ode: str, subject: Subject) -> bool:
    """Whether a wrong ODE is far enough from the right one for these runs to tell them apart."""
    coarser, finest = finest_pair(family)
    names = subject.blocks
    if finest.case.is_compact and not subject.is_variable:
        names = ("Q_own", "Q_between", "M")
    gap = np.max([np.abs(finest.ode(x, ode=ode) - finest.ode(x)).max() for x in names])
    hidden_below = _VISIBLE * finest.error(blocks=subject.blocks).mean()
    if subject.is_variable:  # Its error may fall so fast that a gap shows only at the last d.
        hidden_below = _VISIBLE * max(
            coarser.error(blocks=subject.blocks).mean(),
            expected_errors.variable_allowance(finest, subject.symbol),
        )
    return bool(hidden_below <= gap < np.inf and gap > 0)


def _excuse_for_overlaps(finest: Result) -> str:
    if finest.case.predictions:
        predicted = expected_errors.error_constant(finest).value * math.sqrt(finest.case.dt)
        if finest.error().mean() < _ABOVE_PREDICTION * predicted:
            return f"the error is still rising to its predicted constant; {SMALLER_STEPS}"
    return ""


def _excuse_for_variable(finest: Result, name: str, exponent: float) -> str:
    """A wrong ODE makes a variable's error level off, with the runs all on one side of it."""
    if _is_within_a_few_steps(finest, name):
        return f"the error in {name} is only what a few steps move it by; {SMALLER_STEPS}"
    swing = np.ptp(finest.ode(name), axis=0).max()
    is_small = finest.error(blocks=[name]).mean() <= swing * math.sqrt(finest.case.dt)
    if is_small and _has_no_noise(finest, name):  # A short pulse can be far faster than it looks.
        return f"the error in {name} may be that of a jump between two steps; {SMALLER_STEPS}"
    if exponent < _FAR_OFF:
        return f"the error in {name} still falls, and may near its limit slowly; {SMALLER_STEPS}"
    if (count := finest.case.keep) > 1:
        deviations = finest.kept_deviations(name).reshape(count, -1)
        worst = deviations[:, np.abs(deviations.mean(axis=0)).argmax()]
        if abs(worst.mean()) < _ONE_SIDED * worst.std(ddof=1) / math.sqrt(count):
            return f"the kept runs of {name} lie on both sides of the ODE; {SMALLER_STEPS}"
    return ""


class ClaimsInD:
    """The claims on these results. `family_of` gives what a case has besides its d."""

    def __init__(self, family_of: Callable[[Case], Hashable], results: Results) -> None:
        self._family_of, self._results = family_of, results
        families = group_by(results, lambda case: str(family_of(case)))
        self._families = {words: each for words, each in families.items() if len(each) > 1}
        names = dict.fromkeys(x for family in self._families.values() for x in family[0].variables)
        self._variables = [Subject(f"exponent_d_{name}", name, (name,)) for name in names]

    def _data(
        self, results: Results, subject: Subject, ode: str
    ) -> tuple[list[Case], list[Array], list[Hashable]]:
        """The cases, each one's errors for its seeds, and each one's family."""
        cases = [result.case for result in results]
        errors = [result.error(ode, subject.blocks) for result in results]
        return cases, errors, [self._family_of(case) for case in cases]

    def _fit(self, results: Results, subject: Subject, ode: str) -> Fit:
        cases, errors, families = self._data(results, subject, ode)
        return exponents.fit_limit(cases, errors, subject.tolerance, families)

    def _fit_at_finest(self, results: Results, subject: Subject, ode: str, whole: Fit) -> Fit:
        """The exponent between each family's two largest d. It leaves out any slowing that the
        `whole` fit puts down to finite steps."""
        pairs = [
            x for each in group_by(results, self._family_of).values() for x in finest_pair(each)
        ]
        cases, errors, families = self._data(pairs, subject, ode)
        lowering = np.exp(min(whole.correction, 0) * np.sqrt([case.dt for case in cases]))
        fit = exponents.fit_power(cases, list(map(np.divide, errors, lowering)), families)
        note = "This is between the two largest d, where the error falls more slowly."
        return fit._replace(method=exponents.FINEST, note=note)

    def _claim(self, subject: Subject, results: Results, ode: str = "full") -> Claim:
        """The claim on the exponent of d, by the same steps for the right ODE and a wrong one."""
        fit = self._fit(results, subject, ode)
        is_faster = fit.value < _EXPONENT - max(fit.half_width, subject.tolerance - fit.half_width)
        if is_faster and subject == _OMEGA:  # Long steps would hide the rate that is asked for.
            families = group_by(results, self._family_of).values()
            is_faster = not any(steps_too_long([finest_pair(x)[0].case]) for x in families)
        is_a_bound = subject.is_variable or is_faster
        if fit.value - fit.half_width <= _EXPONENT + subject.tolerance:
            at_finest = self._fit_at_finest(results, subject, ode, fit)
            if _is_clearly_slower(at_finest, subject):  # A wrong ODE may show only there.
                fit = at_finest
        falls = "falls at least as fast as" if is_a_bound else "falls as"
        claim = judge(
            subject.claim_name,
            f"At fixed p and γ_eff, the error in {subject.symbol} {falls} d^(−1/2).",
            fit.resamples,
            results,
            _EXPONENT,
            subject.tolerance,
            reads=subject.blocks,
            bound="upper" if is_a_bound else None,
            fit=fit.method,
            note=fit.note,
        )
        if claim.allows(fit.value) or fit.too_wide is None:
            return claim
        # Finite steps may be why the plain fit is off, so the limit's fit asks for more seeds.
        is_narrow = fit.too_wide[0], exponents.MAX_RELATIVE_WIDTH * subject.tolerance
        part = judge("limit", "", fit.too_wide, results, *is_narrow, reads=subject.blocks)
        return replace(claim, parts=[part])

    def _excuse(self, subject: Subject, claim: Claim, family: Results) -> str:
        """Why a family's refutation is no evidence against the theory, or ""."""
        coarser, finest = finest_pair(family)
        if claim.measured.value < claim.expected:
            return (
                "the error falls faster than the theorem says, as it does while its terms of "
                f"order δt still matter; {SMALLER_STEPS}"
            )
        if reason := steps_too_long([coarser.case]):
            return reason
        fit = self._fit_at_finest(family, subject, "full", self._fit(family, subject, "full"))
        if not _is_clearly_slower(fit, subject):
            return f"the two largest d do not show that it is off; {SMALLER_STEPS}, or more seeds"
        stated = finest.stated_error(subject.blocks[0])
        if reason := diagnostics.large_ode_error(
            stated, finest.error(blocks=subject.blocks).mean()
        ):
            return reason
        if finest.error().std() > NONLINEAR:
            return STRAY_TOO_FAR
        if subject.is_variable:
            return _excuse_for_variable(finest, subject.symbol, fit.value)
        return _excuse_for_overlaps(finest)

    def _pooled(self, subject: Subject, families: Mapping[str, Results]) -> Claim:
        claim_of = functools.partial(self._claim, subject)
        return pooled_claim(claim_of, families, functools.partial(self._excuse, subject))

    def overlaps(self) -> Iterator[Claim]:
        """The claims for Q and M together, and for each that fluctuates."""
        for subject in _OMEGA, *(Subject(f"exponent_d_{x}", x, (x,)) for x in OVERLAPS):
            if moving := {x: y for x, y in self._families.items() if moves(y, subject.blocks)}:
                yield self._pooled(subject, moving)
            elif not self._families:
                yield self._claim(subject, self._results)
            elif subject == _OMEGA:
                diagnostic = (
                    "no run leaves its ODE, so there is no error to fit; does the student learn?"
                )
                yield replace(self._claim(subject, self._results), diagnostic=diagnostic)

    def variables(self) -> Iterator[Claim]:
        """A claim for each variable that changes: on its rate, or else on its distance itself."""
        for subject in self._variables:
            name = subject.symbol
            having = {x: y for x, y in self._families.items() if name in y[0].variables}
            if fitted := {x: y for x, y in having.items() if not _has_no_rate(y, name)}:
                yield self._pooled(subject, fitted)
            if others := [x for words in having if words not in fitted for x in having[words]]:
                shares = [
                    bootstrap.mean_error(x, blocks=[name])
                    / (expected_errors.variable_allowance(x, name) or 1)
                    for x in others
                ]
                yield judge(
                    f"follows_ode_{name}",
                    f"The variable {name} has no noise, and stays within a few steps of its ODE.",
                    max(shares, key=lambda share: share[0]),
                    others,
                    1.0,
                    0.0,
                    reads=subject.blocks,
                    bound="upper",
                    note="This is its largest error, over that of a few steps and of the solver.",
                )

    def _control(self, name: str, subject: Subject, ode: str) -> Claim | None:
        """The claim for a wrong ODE, on the families that can tell it from the right one."""

        def can_tell(family: Results) -> bool:
            if ode not in family[0].case.odes:
                return False
            if subject.is_variable:
                return subject.symbol in family[0].variables and _can_show(family, ode, subject)
            # A gap that is small beside the error still shows if the range of d is short.
            return moves(family) and (
                _can_show(family, ode, subject)
                or exponents.fit_power(*self._data(family, subject, ode)).value > _FAR_OFF
            )

        shown = [x for family in self._families.values() if can_tell(family) for x in family]
        if not shown:
            return None
        case = shown[0].case
        statement = (
            f"At γ_eff = {fraction(gamma_eff(case))}, the distance in {subject.symbol} from the "
            f"ODE {wrong_odes(case.model)[ode]} falls as d^(−1/2)."
        )
        claim = self._claim(subject, shown, ode)
        return replace(claim, name=name, statement=statement, control=True, parts=())

    def controls(self) -> Iterator[Claim]:
        """Each wrong ODE that shows in the overlaps, and one that shows in each variable."""
        odes = dict.fromkeys(x for result in self._results for x in result.case.odes[1:])
        yield from filter(None, (self._control(f"control_{ode}", _OMEGA, ode) for ode in odes))
        for subject in self._variables:
            name = f"control_variable_{subject.symbol}"
            candidates = (self._control(name, subject, ode) for ode in reversed(odes))
            if control := next(filter(None, candidates), None):
                yield control
